import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import adapted, close, pipeline_of, quick_layer
from matplotlib.text import Text
from sklearn.calibration import calibration_curve

import keras_nntrf as nntrf
from keras_nntrf import plots

AWKWARD = ["$\\bad{$", "_hidden", "US$ 5 to US$ 9"]


def texts(items):
    return [item.get_text() for item in items]


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="png")


def test_embedding_finds_the_doughnut_among_noise(rng):
    x, y = nntrf.datasets.make_doughnut(1000, num_noise=4, seed=0)
    x = x[:, [2, 0, 3, 4, 1, 5]] * [9, 1, 9, 9, 1, 9]
    _, given = plt.subplots()
    ax = plots.embedding(x, y, ax=given)
    assert (ax, ax.get_xlabel(), ax.get_ylabel()) == (given, "output 1", "output 4")
    points, colors = ax.collections[0].get_offsets(), ax.collections[0].get_facecolors()
    radius = np.linalg.norm(points - 0.5, axis=1)
    ring = ax.get_legend().legend_handles[1].get_color()
    np.testing.assert_array_equal((colors[:, :3] == ring).all(1), abs(radius - 0.3) < 0.1)


def test_embedding_with_a_colour_scale(rng):
    z = rng.normal(size=(300, 3))
    ax = plots.embedding(z, pd.Series(z[:, 0] * z[:, 2], name=AWKWARD[0]))
    dots = ax.collections[0]
    close(dots.get_array(), dots.get_offsets().prod(axis=1))
    assert dots.colorbar.ax.get_ylabel() == AWKWARD[0]
    render(ax)


@pytest.mark.parametrize("width", [1, 2])
def test_embedding_names_26_classes_literally(width, rng):
    labels = sorted([*AWKWARD, *"abcdefghijklmnopqrstuvw"])
    ax = plots.embedding(rng.normal(size=(260, width)), labels * 10)
    assert texts(ax.get_legend().get_texts()) == [f"{i}  {n}" for i, n in enumerate(labels, 1)]
    assert texts(ax.texts) == [str(number) for number in range(1, 27)]
    assert len(np.unique(ax.collections[0].get_facecolors(), axis=0)) == 26
    render(ax)


@pytest.mark.slow
def test_the_tags_of_77_classes_do_not_overlap(rng):
    labels = [f"a class with the long name {i}" for i in range(77)]
    ax = plots.embedding(rng.normal(size=(770, 2)), labels * 10)
    render(ax)
    boxes = [Text.get_window_extent(tag) for tag in ax.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 77
    assert ax.figure.bbox.contains(*ax.get_legend().get_window_extent().min)


def test_an_outlier_is_drawn_at_the_edge_but_a_rare_class_is_not(rng):
    z, y = rng.normal(size=(500, 2)), np.arange(500) % 2
    z[0, 0] = 1000
    ax = plots.embedding(z, y)
    assert ax.get_xlim()[1] < 6
    assert "1 of the rows" in ax.get_xlabel()
    y[0] = 2
    assert plots.embedding(z, y).get_xlim()[1] > 1000


@pytest.mark.parametrize("labels", [["a", "b", "new"], [0.5, 1.5, 2.5]])
def test_held_out_rows_lie_over_pale_ones(labels, rng):
    z, more = rng.random((40, 2)), rng.random((3, 2))
    ax = plots.embedding(z, labels[:2] * 20, held_out=(more, labels))
    seen, held = ax.collections
    assert seen.get_alpha() < 0.5
    close(np.sort(held.get_offsets(), axis=0), np.sort(more, axis=0))
    render(ax)
    assert len(np.unique(held.get_facecolors(), axis=0)) == 3
    with pytest.raises(ValueError, match="needs 2 outputs"):
        plots.embedding(z, labels[:2] * 20, held_out=(more[:, :1], labels))


def test_one_repeated_direction_is_pointed_out(rng):
    z = rng.normal(size=(50, 2))
    assert "NonlinearLayer" not in plots.embedding(z).get_xlabel()
    assert "NonlinearLayer" in plots.embedding(z[:, :1] * [1, -2]).get_xlabel()


def test_losses_show_the_validation_loss(rows):
    layer = adapted(nntrf.NNTrfLayer(2, iterations=5), *rows, validation_data=rows)
    close(plots.losses(layer).lines[-1].get_ydata(), layer.training_result.val_loss_curve)


def test_losses_and_importances(rows):
    frame = pd.DataFrame(rows[0], columns=[*AWKWARD, "d"])
    layer = adapted(nntrf.NNTrfLayer(2, seed=0), frame, rows[1])
    result, ax = layer.training_result, plots.losses(layer)
    for line, curve in zip(ax.lines, result.loss_curves, strict=True):
        close(line.get_ydata(), curve)
    assert f"restart {result.best_restart} (kept)" in texts(ax.get_legend().get_texts())
    ax, top = plots.importances(layer, top=3), layer.feature_importances.nlargest(3)
    assert texts(ax.get_yticklabels()) == list(top.index)
    close([bar.get_width() for bar in ax.patches], top)
    render(ax)
    with pytest.raises(ValueError, match="trained by `adapt`"):
        plots.losses(nntrf.NNTrfLayer())


def test_search_shows_each_values_best_score():
    results = pd.DataFrame(
        [[2, 50, 0.1, 0.9, 0.02], [2, 50, "auto", 0.5, 0.1], [1, 50, 0.1, 0.6, 0.05], [3, 50, 0.1]],
        columns=["size", "iterations", "decay", "knn_score", "std"],
    )
    ax = plots.search(results)
    assert texts(ax.get_yticklabels()) == ["size = 1", "size = 2", "decay = auto", "decay = 0.1"]
    assert texts(ax.texts) == ["0.6000", "0.9000", "0.5000", "0.9000"]
    close(ax.collections[0].get_segments()[0], [[0.55, 0], [0.65, 0]])


def test_search_names_the_score_and_shows_every_k(rows):
    space = nntrf.NNTrfHyperModel(size=2, iterations=10, k=[1, 9], scoring="f1_macro")
    tuner = nntrf.NNTrfTuner(space)
    tuner.search(*rows, verbose=0)
    ax = plots.search(tuner)
    assert {"k = 1", "k = 9", "hidden_size = None"} < set(texts(ax.get_yticklabels()))
    assert "f1_macro" in ax.get_xlabel()


def test_calibration_agrees_with_scikit_learn(rng):
    chances = rng.random(500)
    y = np.where(rng.random(500) < chances**2, "$yes$", "$no$")
    ax = nntrf.plots.calibration(np.column_stack([1 - chances, chances]), y, bins=5)
    came_true, stated = calibration_curve(y, chances, pos_label="$yes$", n_bins=5)
    close(ax.collections[-1].get_offsets(), np.column_stack([stated, came_true]))
    assert ax.get_ylabel() == "share of $yes$"
    assert not ax.yaxis.label.get_parse_math()


def test_calibration_of_many_classes_and_of_several_labels():
    found = np.array([[0.1, 0.1, 0.8]] * 4)
    ax = nntrf.plots.calibration(found, ["c", "c", "c", "new"], classes=["a", "b", "c"])
    close(ax.collections[-1].get_offsets(), [[0.8, 0.75]])
    ax = nntrf.plots.calibration([[0.9, 0.9], [0.2, 0.9]], [[1, 1], [0, 0]])
    close(ax.collections[-1].get_offsets(), [[0.2, 0], [0.9, 2 / 3]])
    with pytest.raises(ValueError, match="Pass the predictor's `classes`"):
        nntrf.plots.calibration(found, ["c", "c", "c", "a"])
    with pytest.raises(ValueError, match="between 0 and 1"):
        nntrf.plots.calibration(5 * found, list("abcc"))


@pytest.mark.parametrize("wrap", [lambda z: z, lambda z: (z, None)])
def test_rows_without_labels_are_drawn_over_the_others(wrap, rng):
    y = np.arange(90) % 3
    z = rng.normal(size=(90, 2)) + 4 * np.eye(3, 2)[y]
    ax = plots.embedding(z, np.array(["a", "b", "c"])[y], held_out=wrap(z[:7] + 0.1))
    assert [len(dots.get_offsets()) for dots in ax.collections] == [90, 7]
    close(ax.collections[1].get_facecolor()[0], [0, 0, 0, 1])
    assert sorted(texts(ax.texts)) == ["a", "b", "c"]


def test_a_model_is_drawn_at_its_held_out_places_and_no_tag_covers_a_point(rows):
    (x, y), weights = rows, np.arange(120) >= 10
    model = pipeline_of([quick_layer(), nntrf.KNNLayer()], x, y, sample_weight=weights)
    ax = plots.embedding(model, np.array(["first", "second", "third"])[y])
    points = ax.collections[0].get_offsets()
    close(np.sort(points, axis=0), np.sort(model.held_out_embedding[10:], axis=0))
    assert (
        ax.get_title()
        == f"110 of 120 training rows, as held out: accuracy {model.held_out_score:.3f}"
    )
    render(ax)
    pixels = ax.transData.transform(points)
    assert [Text.get_window_extent(tag).count_contains(pixels) for tag in ax.texts] == [0] * 3
    with pytest.raises(ValueError, match="has 5 labels, but the model has 120"):
        plots.embedding(model, y[:5])
    with pytest.raises(ValueError, match="no held-out places"):
        plots.embedding(pipeline_of([quick_layer()], x, y), y)

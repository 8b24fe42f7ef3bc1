import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import adapted, close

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
    assert texts(ax.get_legend().get_texts()) == sorted(texts(ax.texts)) == labels
    assert len(np.unique(ax.collections[0].get_facecolors(), axis=0)) == 26
    render(ax)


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


def test_search():
    results = pd.DataFrame(
        [[2, 50, True, 0.9], [2, 50, True, 0.5], [1, 10, False, 0.6], [2, 10, False, np.nan]],
        columns=["size", "iterations", "sigmoid", "knn_score"],
    )
    ax = plots.search(results)
    np.testing.assert_array_equal(
        ax.images[0].get_array().filled(0), [[0.6, 0, 0, 0], [0, 0, 0, 0.9]]
    )
    assert texts(ax.texts) == ["sigmoid=False", "sigmoid=True"]
    assert ax.lines[-1].get_xydata().tolist() == [[3, 1]]

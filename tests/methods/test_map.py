"""The map: each stage on a problem that needs it, and the honesty of the training rows' places."""

import dataclasses
import functools
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import X, Y, adapted, close, pipeline_of
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import scale

import keras_nntrf as nntrf
from keras_nntrf.backend import NUMPY
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.layers.nonlinear import stored_map
from keras_nntrf.methods.map import layout, unfolding

DIGITS, DIGIT = load_digits(return_X_y=True)
NOISY_DIGITS = np.hstack([DIGITS, np.random.default_rng(0).normal(size=(1797, 3)).repeat(8, 1)])


def knn_score(z, truth, known):
    kind = KNeighborsRegressor if truth.dtype.kind == "f" else KNeighborsClassifier
    return kind(10).fit(z[:known], truth[:known]).score(z[known:], truth[known:])


def outputs(x, y, size, known, **settings):
    layer = adapted(nntrf.NonlinearLayer(size, seed=0, **settings), x[:known], y[:known])
    return layer.transform_array(x, "float32")


@pytest.fixture
def change(monkeypatch):
    def changing(**changes):
        monkeypatch.setattr(layout, "SETTINGS", dataclasses.replace(layout.SETTINGS, **changes))

    return changing


@functools.cache
def parity_picture():
    steps = [nntrf.NonlinearLayer(2, seed=0), nntrf.KNNLayer()]
    return pipeline_of(steps, NOISY_DIGITS[:600], DIGIT[:600] % 2)


def test_unfolding_shows_the_digits_within_two_classes(change):
    unfolded = parity_picture().embed(NOISY_DIGITS)
    change(most_unfolded=0)
    flat = outputs(NOISY_DIGITS, DIGIT % 2, 2, 600)
    assert knn_score(unfolded, DIGIT, 600) > 0.7 > 0.6 > knn_score(flat, DIGIT, 600)
    assert knn_score(unfolded, DIGIT % 2, 600) > 0.92


@pytest.mark.every_backend
def test_a_new_row_lies_at_a_weighted_mean_of_places_in_a_graph_too():
    model, new = pickle.loads(pickle.dumps(parity_picture())), NOISY_DIGITS[600:650]
    points, places, softening = function = stored_map(model.reducer.weight_values()).unfolding
    shares = (cdist(points[:9] + 0.1, points, "sqeuclidean") + softening) ** -24.0
    close(function.apply(points[:9] + 0.1), shares @ places / shares.sum(1)[:, None], 1e-3)
    graph = keras.Sequential([keras.Input(new.shape[1:]), model.reducer])
    close(graph.predict(new, verbose=0), parity_picture().embed(new), 2e-3)


def test_the_metric_gives_a_ring_its_two_flat_coordinates(change):
    x, y = nntrf.datasets.make_doughnut(1500, num_noise=4, seed=0)
    rotated = x @ np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]

    def kept():
        z = outputs(rotated, y, 2, 900)[900:]
        return LinearRegression().fit(z, x[900:, :2]).score(z, x[900:, :2])

    assert kept() > 0.9
    change(exponent=0)
    assert kept() < 0.6


@pytest.mark.slow
def test_the_pull_keeps_more_classes_than_outputs_apart(rng, change):
    y = np.arange(900) % 30
    x = rng.normal(size=(30, 30))[y] + 0.8 * rng.normal(size=(900, 30))
    pulled = knn_score(outputs(x, y, 4, 600), y, 600)
    change(pulls=(0,))
    assert pulled > 0.9 > 0.8 > knn_score(outputs(x, y, 4, 600), y, 600)


def test_one_strong_direction_leaves_room_for_the_others(rng, change):
    x = rng.normal(size=(400, 1)) + rng.normal(size=(400, 12))
    y = x.mean(axis=1) + 0.2 * np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=400)
    others = outputs(x, y, 5, 400)[:, 1:].var(axis=0).sum()
    change(least_factor=1)
    assert others > 3 * outputs(x, y, 5, 400)[:, 1:].var(axis=0).sum()


def test_classes_that_were_not_in_training_stay_apart(rng):
    y = np.concatenate([np.arange(450) % 30, 30 + np.arange(750) % 10])
    x = (rng.normal(size=(40, 8)) @ rng.normal(size=(8, 30)))[y] + 2 * rng.normal(size=(1200, 30))
    assert knn_score(outputs(x, y, 8, 450)[450:], y[450:], 300) > 0.95


def test_the_target_weight_leads_from_principal_components_to_the_prediction(rng):
    x = rng.normal(size=(400, 6)) @ rng.normal(size=(6, 6))
    y = np.sin(scale(x)[:, :3] + [0, 1, 2]).sum(axis=1) + 0.05 * rng.normal(size=400)
    none, usual, most = (outputs(x, y, 4, 400, target_weight=weight) for weight in (0, 0.5, 1))
    assert np.corrcoef(pdist(none), pdist(PCA(4).fit_transform(scale(x))))[0, 1] > 0.999
    assert most[:, 0].var() > 0.98 > 0.9 > usual[:, 0].var()
    assert abs(np.corrcoef(most[:, 0], y)[0, 1]) > 0.98
    with pytest.raises(ValueError, match="`target_weight` must be a number from 0 to 1"):
        nntrf.NonlinearLayer(target_weight=1.5)


@pytest.mark.filterwarnings("ignore:The layer has learned")
def test_shuffled_labels_give_the_map_of_the_columns_alone(rng):
    z = outputs(X, rng.permutation(Y), 4, 120)
    assert np.corrcoef(pdist(z), pdist(scale(X)))[0, 1] > 0.999


@pytest.mark.parametrize("size", [2, 10])
@pytest.mark.slow
def test_held_out_places_show_the_accuracy_of_new_rows(size):
    gaps = []
    for seed in range(3):
        rng, y = np.random.default_rng(seed), np.arange(150) % 2
        x = rng.normal(size=(150, 80)) + 0.25 * y[:, None]
        model = pipeline_of([nntrf.NonlinearLayer(size, seed=0), nntrf.KNNLayer("auto")], x, y)
        pictures = model.held_out_embedding, model.embed(x)
        shown = [cross_val_score(KNeighborsClassifier(10), z, y).mean() for z in pictures]
        gaps.append(np.array(shown) - model.held_out_score)
    held, own = np.mean(gaps, axis=0)
    assert abs(held) < 0.05 < own


def test_held_out_places_are_in_the_frame_of_the_embedding():
    weights = np.arange(120) > 4
    for reducer in (
        nntrf.NonlinearLayer(2, seed=0),
        nntrf.NNTrfLayer(2, seed=0),
        nntrf.PCALayer(2),
    ):
        model = pipeline_of([reducer, nntrf.KNNLayer()], X, Y, sample_weight=weights)
        places, own = pickle.loads(pickle.dumps(model)).held_out_embedding, model.embed(X)
        assert np.isnan(places).any(axis=1).tolist() == (~weights).tolist()
        assert ((places - own)[weights] ** 2).mean() < 0.2 * own.var(axis=0).mean()
    assert pipeline_of([nntrf.KNNLayer()], X, Y).held_out_embedding is None


@pytest.mark.usefixtures("quick_members")
def test_neighbours_agree_in_the_columns_that_matter_whatever_the_size(rng):
    x = rng.normal(size=(400, 12))
    y = x[:300, 0] + x[:300, 1] ** 2
    found = [
        nntrf.auto_pipeline(x[:300], y, size=s, seed=0, verbose=0).neighbors(x[300:])
        for s in (1, 6)
    ]
    np.testing.assert_array_equal(found[0][1], found[1][1])
    gaps = ((x[found[0][1]] - x[300:, None]) ** 2).mean(axis=(0, 1))
    assert gaps[:2].max() < 0.5 * gaps[2:].min()


def test_without_rows_each_point_of_the_unfolding_is_a_mean_of_five():
    x, y = pd.DataFrame(DIGITS[:300]), DIGIT[:300] % 2
    stack = nntrf.StackedLayer(2, members=[nntrf.MLPLayer(4, restarts=1, decay=1)], seed=0)
    weights = adapted(stack, x, y).weight_values()
    points, places, _ = stored_map(weights).unfolding
    rows = stored_map(weights).space.apply(
        *stack._map_inputs(NUMPY, stack.schema, weights, DIGITS[:300])
    )
    assert not stack.holds_rows and 30 <= places.any(axis=1).sum() <= 60
    assert cdist(points, rows).min() > 0.02


@pytest.mark.slow
def test_an_update_keeps_an_unfolded_picture():
    earlier, x = parity_picture(), NOISY_DIGITS
    steps = [nntrf.NonlinearLayer(2, seed=1), nntrf.KNNLayer()]
    later = pipeline_of(steps, x[:660], DIGIT[:660] % 2, align_to=earlier)
    before = earlier.embed(x[:600])
    assert ((later.embed(x[:600]) - before) ** 2).mean() < 0.1**2 * before.var(axis=0).mean()
    assert ((later.held_out_embedding[:600] - before) ** 2).mean() < 0.3 * before.var(axis=0).mean()


def test_few_groups_are_unfolded_and_a_single_column_needs_no_unfolding():
    layer = nntrf.NonlinearLayer(2, seed=0)
    adapted(layer, DIGITS[:150], DIGIT[:150] % 2, groups=np.arange(150) % 15)
    assert layer.weight_values()["unfolding_places"].any()
    assert np.isfinite(outputs(X[:, :1], Y == 0, 3, 120)).all()


def test_a_rare_class_is_among_the_unfolded_points(rng, monkeypatch):
    few = dataclasses.replace(unfolding.SETTINGS, num_rows=(30, 80))
    monkeypatch.setattr(unfolding, "SETTINGS", few)
    y, x = 1 * (np.arange(400) % 50 == 49), rng.normal(size=(400, 4))
    rows = Table(x, Classes(y, np.arange(2)), np.ones(400))
    points = unfolding.Unfolded(x, rows, 2, may_hold_rows=True).function.points
    assert cdist(x[y == 1], points).min(axis=1).max() < 1e-6


def test_a_rare_class_keeps_its_distance_where_the_common_ones_fill_the_outputs():
    y = np.where(np.arange(1600) % 51, np.arange(1600) % 5, 5)

    def distance(seed):
        x = np.random.default_rng(seed).normal(size=(1600, 8))
        x += np.eye(8)[y] * np.where(y == 5, 6, 1.5)[:, None]
        z, is_rare = outputs(x, y, 4, 600)[600:], y[600:] == 5
        return np.linalg.norm(z[is_rare].mean(axis=0) - z[~is_rare].mean(axis=0))

    assert np.median([distance(seed) for seed in range(3)]) > 0.95  # and 0.7 without its scale


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_rare_class_of_random_labels_does_not_stand_apart():
    def auc(seed):
        rng = np.random.default_rng(seed)
        x, y = rng.normal(size=(400, 8)), rng.permutation(np.repeat([0, 1, 2], [185, 185, 30]))
        layers = [nntrf.NonlinearLayer(4, seed=0), nntrf.KNNLayer("auto")]
        z = pipeline_of(layers, x, y).held_out_embedding
        return cross_val_score(KNeighborsClassifier(10), z, y == 2, scoring="roc_auc").mean()

    assert abs(np.mean([auc(seed) for seed in range(4)]) - 0.5) < 0.1


def with_categories(rng, count):
    codes = rng.integers(count, size=(400, 3))
    return pd.DataFrame(codes).map("level {}".format).assign(size=rng.normal(size=400)), codes


@pytest.mark.usefixtures("quick_members")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_without_a_target_weight_no_label_reaches_the_map_through_its_means(rng):
    x, y = with_categories(rng, 100)[0], rng.integers(2, size=400)
    z = nntrf.auto_pipeline(x, y, target_weight=0, seed=0, verbose=0).embed(x)
    assert knn_score(z, y, 200) < 0.62


@pytest.mark.usefixtures("quick_members")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_update_keeps_rows_with_target_means_in_place(rng):
    x, codes = with_categories(rng, 40)
    y = rng.normal(size=40)[codes].sum(axis=1) + x["size"]
    earlier = nntrf.auto_pipeline(x, y, seed=0, verbose=0)
    later = nntrf.auto_pipeline(x, y, align_to=earlier, seed=1, verbose=0)
    before = earlier.embed(x)
    assert ((later.embed(x) - before) ** 2).mean() < 0.12**2 * before.var(axis=0).mean()


@pytest.mark.usefixtures("quick_members")
def test_every_question_reads_one_row_of_a_frame_by_its_names(rng):
    x = pd.DataFrame(rng.normal(size=(150, 3)), columns=["a", "b", "c"])
    model, row = nntrf.auto_pipeline(x, 5 * x.a + x.b, seed=0, verbose=0), x.iloc[0] + [2, 0, 0]
    for ask in (model.explain, model.neighbors, model.interval, model.novelty):
        close(ask(row[::-1]), ask(row))

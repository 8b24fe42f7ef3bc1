"""Which large values are taken for errors, and which are true."""

import warnings

import numpy as np
import pytest
import scipy.sparse
from helpers import adapted, deep_layer, pipeline_of
from sklearn.metrics import r2_score

import keras_nntrf as nntrf
from keras_nntrf.data.outliers import cap_outliers
from keras_nntrf.data.reading import stream_if_needed
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*a few outliers")


def caps_of(x, y, form="dense"):
    x = scipy.sparse.csr_array(x) if form == "sparse" else x
    rows = Table(x, Numbers(y[:, None]), np.ones(len(y)))
    return cap_outliers(stream_if_needed(rows, 2000) if form == "stream" else rows).caps


def orders(rng, num_rows=800):
    """One order in eighty is wholesale."""
    x = rng.uniform(1, 20, (num_rows, 4))
    x[::80, 0] = rng.uniform(900, 3000, num_rows // 80)
    return x, x[:, 0] * (5 + x[:, 1] / 10)


@pytest.mark.parametrize("form", ["dense", "sparse", "stream"])
@pytest.mark.parametrize("sign", [1, -1])
def test_values_that_explain_each_other_are_true(form, sign, rng):
    x, y = orders(rng)
    caps = caps_of(x, sign * y, form)
    assert caps.inputs is None and caps.targets is None


def test_two_categories_can_explain_a_target_together(rng):
    x = np.column_stack([rng.random((1500, 2)) < 0.11, rng.normal(size=(1500, 3))])
    y = x[:, 2] + x[:, 0] * x[:, 1] * rng.uniform(500, 900, 1500)
    assert caps_of(x, y).targets is None


def test_an_error_beyond_the_true_values_is_capped_at_those(rng):
    x, y = orders(rng)
    highest = y.max()
    y[7] = 1e9
    assert caps_of(x, y).targets[1, 0] == highest


@pytest.mark.parametrize("kind", ["typo", "sentinels", "copies"])
def test_what_nothing_explains_is_an_error(kind, rng):
    x = rng.normal(size=(800, 4))
    y = 50 + 5 * x[:, 0]
    wrong = np.arange(1 if kind == "typo" else 12)
    y[wrong] = 9999
    if kind == "copies":
        x[wrong] = x[0]
    assert caps_of(x, y).targets[1, 0] == y[len(wrong) :].max()


def test_errors_in_a_column_stay_errors_beside_a_long_tail(rng):
    x, y = orders(rng)
    x[1:4, 2] = 9999
    assert np.isfinite(caps_of(x, y).inputs).tolist() == [[False] * 4, [False, False, True, False]]


def test_a_long_tail_is_seldom_cut(rng):
    x = rng.normal(size=(1000, 2))
    assert sum(caps_of(x, rng.pareto(1, 1000)).targets is not None for _ in range(40)) <= 2


def test_nor_is_one_of_rounded_values(rng):
    levels = np.array([1, 5, 10, 50, 100, 500, 1000, 5000, 10_000, 50_000.0])
    y = np.repeat(levels, [700, 600, 500, 400, 300, 200, 150, 80, 70, 20])
    x = rng.normal(size=(len(y), 2))
    assert caps_of(x, y).targets is None
    y[0] = 5e7
    assert caps_of(x, y).targets[1, 0] == 50_000


@pytest.mark.parametrize("kind", ["skewed", "mostly zero", "losses", "repeated"])
@pytest.mark.slow
def test_predictions_add_up_to_the_total(kind, rng):
    x = rng.normal(size=(500, 3))
    y = np.exp(x[:, 0] + 1.5 * rng.normal(size=500))
    y = {"mostly zero": y * (x[:, 1] > 1), "losses": -y}.get(kind, y)
    if kind == "repeated":
        rows = np.append(np.arange(500), np.argsort(y)[-30:].repeat(2))
        x, y = x[rows], y[rows]
    found = np.asarray(nntrf.auto_pipeline(x, y, seed=0, verbose=0)(x))
    assert found.sum() == pytest.approx(y.sum(), rel=0.01)
    assert (found * np.sign(y.sum()) >= 0).all()


@pytest.mark.parametrize(("make", "num_rows"), [(nntrf.KernelRidgeLayer, 500), (deep_layer, 5000)])
@pytest.mark.slow
def test_scores_are_against_the_targets_as_given(make, num_rows, rng):
    x = rng.normal(size=(num_rows, 2))
    y = x[:, 0].copy()
    y[::55] = 1000
    assert adapted(make(seed=0), x, y).held_out_score < 0.2


def test_a_typing_error_does_no_harm_but_shows_in_the_score(rng):
    x = rng.normal(size=(400, 2))
    y = np.where(np.arange(400) == 9, 5000, x[:, 0])
    model = pipeline_of([nntrf.KernelRidgeLayer(seed=0)], x, y)
    assert r2_score(x[:, 0], model(x)) > 0.95
    assert model.held_out_score == pytest.approx(r2_score(y, model.held_out_predictions), abs=1e-4)


@pytest.mark.parametrize("kind", ["one odd row", "some odd rows", "jitter"])
@pytest.mark.slow
def test_a_column_that_hardly_varied_may_move(kind, rng):
    x, new = rng.normal(size=(2, 400, 4))
    moves = {"one odd row": np.arange(400) == 3, "some odd rows": x[:, 3] > 2, "jitter": x[:, 3]}
    x[:, 3], new[:, 3] = 12 + 1e-3 * moves[kind], 12.5
    model = nntrf.auto_pipeline(x, 2 * x[:, 0] + np.sin(2 * x[:, 1]), seed=0, verbose=0)
    assert r2_score(2 * new[:, 0] + np.sin(2 * new[:, 1]), model(new)) > 0.8


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.slow
def test_a_network_stops_following_a_column_that_hardly_varied(reduces, rng):
    x, new = rng.normal(size=(2, 400, 4))
    x[:, 3], new[:, 3] = 0.3 + 1e-4 * x[:, 3], 0.35
    y = 3 * x[:, 0] + x[:, 1] + 0.2 * rng.normal(size=400)
    layers = [nntrf.NNTrfLayer(seed=0), nntrf.KNNLayer()] if reduces else [nntrf.MLPLayer(seed=0)]
    model = nntrf.adapt_pipeline(layers, x, y, verbose=0)
    assert r2_score(3 * new[:, 0] + new[:, 1], model(new)) > 0.9


def test_a_column_is_followed_for_three_deviations_beyond_the_rows(rng):
    x = rng.normal(size=(200, 2)) + np.array([20, 0])
    layer = nntrf.NNTrfLayer(1, iterations=10, restarts=1, seed=0)
    layer.adapt(x, x[:, 0], verbose=0)
    low, high = x[:, 0].min() - 3 * x[:, 0].std(), x[:, 0].max() + 3 * x[:, 0].std()
    rows = np.array([[high - 0.1, 0], [high + 0.1, 0], [0, 0]])
    within = np.clip(rows, [low, -1], [high, 1])
    mean, scale, kernel, bias = (
        layer.weight_values()[name] for name in ("mean", "scale", "kernel", "bias")
    )
    for given in (rows, scipy.sparse.csr_array(rows)):
        np.testing.assert_allclose(layer(given), (within - mean) / scale @ kernel + bias, 1e-4)


def test_the_counts_of_categories_are_not_reported_as_outliers(rng, quick_members):
    shops = np.append(np.arange(297) % 20, [20, 21, 22])
    x = {"shop": [f"s{shop}" for shop in shops], "size": rng.uniform(size=300)}
    y, weights = x["size"] + shops % 3, np.full(300, 500)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*a few outliers")
        nntrf.auto_pipeline(x, y, sample_weight=weights, seed=0, verbose=0)

"""A repeat is evidence, but flatters no score, and the order of the rows decides nothing."""

import numpy as np
import pandas as pd
import pytest
from helpers import PIPELINES, adapted, close, predictions
from hypothesis import given
from hypothesis import strategies as st
from searches import one_trial, search_with
from sklearn.metrics import log_loss

import keras_nntrf as nntrf


def table_of_counts(rng, is_grid):
    """Thirty distinct rows, each with a rate of its own that its neighbours say nothing about."""
    cells = np.indices((5, 3, 2)).reshape(3, -1).T if is_grid else rng.normal(size=(30, 3))
    rates, sizes = rng.uniform(0.1, 0.9, 30), rng.integers(80, 400, 30)
    positives = rng.binomial(sizes, rates)
    counts = np.column_stack([sizes - positives, positives]).ravel()
    return cells.astype(float), np.arange(60) % 2, counts, rates


@pytest.mark.parametrize("name", ["kernel_ridge", "nonlinear", "knn"])
@pytest.mark.parametrize(("is_grid", "as_weights"), [(True, False), (False, True)])
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.slow
def test_a_table_of_counts_gives_each_rows_rate(name, is_grid, as_weights, rng):
    cells, y, counts, rates = table_of_counts(rng, is_grid)
    x, keywords = cells.repeat(2, 0), {"sample_weight": counts}
    if not as_weights:
        x, y, keywords = x.repeat(counts, 0), y.repeat(counts), {}
    found = predictions(PIPELINES[name](), x, y, cells, **keywords)[:, 1]
    assert np.abs(found - rates).mean() < 0.04


def test_its_score_is_that_on_rows_never_seen(rng):
    cells, y, counts, rates = table_of_counts(rng, is_grid=False)
    layer = adapted(nntrf.KernelRidgeLayer(seed=0), cells.repeat(2, 0), y, sample_weight=counts)
    assert layer.held_out_score < np.maximum(rates, 1 - rates).mean() - 0.05


def test_counts_that_are_noise_are_no_evidence(rng):
    with pytest.warns(UserWarning, match="next to nothing"):
        adapted(
            nntrf.NonlinearLayer(seed=0),
            rng.integers(3, size=(4000, 3)),
            rng.integers(2, size=4000),
        )


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.slow
def test_a_rule_over_a_few_binary_columns_is_learned(name, width, rng):
    x = rng.integers(2, size=(2000, width))
    y = x[:, :3].sum(axis=1) % 2
    assert predictions(PIPELINES[name](), x, y, x)[np.arange(2000), y].min() > 0.9


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("share_of_ones", [0, 0.2])
@pytest.mark.slow
def test_blank_rows_do_not_ruin_the_others(name, share_of_ones, rng):
    x = rng.normal(size=(900, 12))
    y = x[:, 0] + x[:, 1] > 0
    rows = np.vstack([x[:400], np.full((600, 12), np.nan)])
    labels = np.append(y[:400], rng.random(600) < share_of_ones)
    clean, found = (
        predictions(PIPELINES[name](), a, b, x[400:])
        for a, b in ((x[:400], y[:400]), (rows, labels))
    )
    assert (found.argmax(axis=1) == y[400:]).mean() > (
        clean.argmax(axis=1) == y[400:]
    ).mean() - 0.08


@given(st.integers(0, 1000), st.sampled_from([1, 7, "auto"]))
def test_knn_ignores_the_order_of_tied_rows(seed, k):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(-2, 3, size=(128, 2)), rng.integers(3, size=128)
    order = np.argsort(y)
    close(
        adapted(nntrf.KNNLayer(k), x[order], y[order])(x[:20]),
        adapted(nntrf.KNNLayer(k), x, y)(x[:20]),
    )


def test_tied_neighbours_have_the_classes_in_their_shares():
    x, y = np.arange(2.0).repeat(500)[:, None], np.repeat([0, 1, 0, 1], [100, 400, 450, 50])
    close(adapted(nntrf.KNNLayer(20), x, y)([[0.0], [1.0]])[:, 1], [0.8, 0.1], 0.051)


def test_a_search_on_rows_sorted_by_label_scores_as_on_shuffled_ones(rng):
    x = rng.integers(2, size=(900, 2))
    y = rng.random(900) < 0.1 + 0.8 * x[:, 0]
    order = np.argsort(y)
    assert search_with(one_trial(k=15), x[order], y[order]).results().knn_score[0] > 0.85


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow
def test_a_frequent_row_is_predicted_from_its_own_copies(name, rng):
    x = np.vstack([np.zeros((300, 4)), rng.normal(size=(400, 4))])
    y = np.append(np.arange(300) < 60, x[300:, 0] > -1)
    close(predictions(PIPELINES[name](), x, y, x[:1]), [[0.8, 0.2]], 0.01)
    close(predictions(PIPELINES[name](), x, np.where(x[:, 0], x[:, 0], 3), x[:1]), [[3]], 0.01)


@pytest.mark.parametrize("weight", [10, np.arange(300) % 40 + 1])
def test_whole_weights_on_a_continuous_column_are_no_table_of_counts(weight, rng):
    x = rng.normal(size=(600, 1))
    y = x[:, 0] + rng.normal(size=600) > 0
    found = predictions(
        PIPELINES["knn"](), x[:300], y[:300], x[300:], sample_weight=np.ones(300) * weight
    )
    assert log_loss(y[300:], found) < 0.62


def test_noisy_replicates_flatter_no_score(rng):
    x, y = (
        rng.normal(size=(60, 6)).repeat(5, 0),
        rng.normal(size=60).repeat(5) + 0.4 * rng.normal(size=300),
    )
    frame = pd.DataFrame(x).assign(kind="a")
    methods = {"reducers": {"none": None}, "predictors": {"knn": nntrf.KNNLayer(3)}}
    assert nntrf.compare(frame, y, **methods, verbose=0).score.mean() < 0.1
    with pytest.warns(UserWarning, match="next to nothing"):
        adapted(nntrf.NonlinearLayer(seed=0), x, y)


def test_the_pnn_takes_counts_as_weights(rng):
    cells, y, counts, rates = table_of_counts(rng, is_grid=True)
    layer = adapted(nntrf.PNNLayer(), cells.repeat(2, 0), y, sample_weight=counts)
    assert np.abs(np.asarray(layer(cells))[:, 1] - rates).mean() < 0.04

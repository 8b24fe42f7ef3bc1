import numpy as np
import pytest
from helpers import PIPELINES, adapted, close, predictions
from sklearn.metrics import roc_auc_score

import keras_nntrf as nntrf


def with_a_rare_class(rng, num_rows=3000):
    """Two common classes that overlap, and twelve rows far from both."""
    x = rng.normal(size=(num_rows, 6))
    y = (x[:, 0] + rng.normal(size=num_rows) > 0).astype(int)
    shift = np.array([0, 0, 0, 0, 5, -5])
    x[:12], y[:12] = x[:12] + shift, 2
    return x, y, rng.normal(size=(200, 6)) + shift


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.slow
def test_a_rare_class_that_stands_apart_is_found(name, class_weight, rng):
    x, y, rare = with_a_rare_class(rng)
    found = predictions(
        PIPELINES[name](), x, y, np.vstack([rare, x[12:512]]), class_weight=class_weight
    )
    is_rare = found.argmax(axis=1) == 2
    assert is_rare[:200].mean() > 0.85
    assert is_rare[200:].mean() < 0.03


@pytest.mark.slow
def test_it_gets_its_own_place_among_many_classes_in_two_outputs(rng):
    y = np.append(np.arange(1500) % 6, [6] * 10)
    centers = 6 * np.eye(7)
    layer = adapted(nntrf.NonlinearLayer(2, seed=0), centers[y] + rng.normal(size=(1510, 7)), y)
    new = np.arange(700) % 7
    z = np.asarray(layer(centers[new] + rng.normal(size=(700, 7))))
    places = np.array([np.median(z[new == label], axis=0) for label in range(7)])
    assert (np.linalg.norm(z[new == 6, None] - places, axis=2).argmin(axis=1) == 6).mean() > 0.85


@pytest.mark.filterwarnings("ignore:The data is not all held")
def test_a_sample_of_a_stream_keeps_it_and_its_share(rng):
    x, y, rare = with_a_rare_class(rng, 8000)
    layer = adapted(nntrf.KernelRidgeLayer(seed=0), x, y, memory_budget=1000)
    assert (layer.decode(layer(rare)) == 2).mean() > 0.85
    assert np.asarray(layer(x[12:2000]))[:, 2].mean() < 0.002


@pytest.mark.parametrize("name", ["kernel_ridge", "knn"])
def test_class_weights_change_the_odds_and_not_the_ranking(name, rng):
    x = rng.normal(size=(600, 3))
    y = x[:, 0] + rng.normal(size=600) > 2
    plain, weighted = (
        predictions(PIPELINES[name](), x, y, x + 0.3, class_weight=w) for w in (None, {True: 9})
    )
    close(weighted, plain * [1, 9] / (plain @ [1, 9])[:, None], 1e-3)


@pytest.mark.slow
def test_few_positives_in_many_columns_are_ranked_as_by_the_class_means(rng):
    y = np.arange(6000) % 60 == 0
    x = rng.normal(size=(6000, 150)) + 0.25 * y[:, None] * rng.normal(size=150)
    by_means = roc_auc_score(y[1500:], x[1500:] @ x[:1500][y[:1500]].mean(axis=0))
    found = predictions(PIPELINES["nonlinear"](), x[:1500], y[:1500], x[1500:])
    assert roc_auc_score(y[1500:], found[:, 1]) > by_means - 0.04

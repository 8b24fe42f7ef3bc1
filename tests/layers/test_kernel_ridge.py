import numpy as np
import pandas as pd
import pytest
from helpers import X, Y, adapted, close
from scipy.special import expit, softmax
from sklearn.metrics import r2_score

import keras_nntrf as nntrf


def test_its_probabilities_are_those_that_drew_the_classes(rng):
    x = rng.normal(size=(1500, 3))
    chances = softmax(
        np.column_stack([2 * np.sin(2 * x[:, 0]), x[:, 1] ** 2 - 1, 0 * x[:, 0]]), axis=1
    )
    y = np.array(list("abc"))[(chances.cumsum(axis=1) < rng.random((1500, 1))).sum(axis=1)]
    layer = adapted(nntrf.KernelRidgeLayer(seed=0), x[:1000], y[:1000])
    found = np.asarray(layer(x[1000:]))
    close(found.sum(axis=1), np.ones(500))
    assert np.abs(found - chances[1000:]).mean() < 0.06
    assert layer.classes.tolist() == list("abc")
    assert layer.held_out_score == pytest.approx(chances.max(axis=1).mean(), abs=0.08)


def test_several_labels(rng):
    x = rng.normal(size=(1100, 3))
    chances = expit(np.column_stack([3 * x[:, 0], 2 - 3 * x[:, 1] ** 2]))
    y = pd.DataFrame(rng.random((1100, 2)) < chances, columns=["red", "round"])
    layer = adapted(nntrf.KernelRidgeLayer(seed=0), x[:700], y[:700])
    assert np.abs(layer(x[700:]) - chances[700:]).mean() < 0.06
    assert layer.classes.tolist() == ["red", "round"]


def test_numbers_come_in_their_own_units(rng):
    frame = pd.DataFrame(rng.uniform(-2, 2, (600, 3)), columns=list("abc"))
    y = np.column_stack([1000 + 50 * np.sin(2 * frame.a), 0.01 * frame.b**2])
    layer = adapted(nntrf.KernelRidgeLayer(seed=0), frame[:300], y[:300])
    assert r2_score(y[300:], layer(frame[300:])) > 0.98
    assert layer.feature_importances["c"] < 0.05


def test_it_is_the_predictor_inside_the_reducer():
    predictor, reducer = (
        adapted(layer, X, Y)
        for layer in (nntrf.KernelRidgeLayer(seed=3), nntrf.NonlinearLayer(4, seed=3))
    )
    assert predictor.held_out_score == reducer.held_out_score
    anchors, directions = reducer.layout_anchors.numpy(), reducer.layout_directions.numpy()
    placed = np.asarray(predictor(X)) @ anchors + (X - X.mean(0)) / X.std(0) @ directions
    close(reducer(X), placed - reducer.layout_origin.numpy(), 1e-3)


def test_no_class_is_ruled_out_even_far_away_or_without_weight():
    layer = adapted(nntrf.KernelRidgeLayer(seed=0), X, Y, sample_weight=Y > 0)
    found = np.asarray(layer(np.vstack([X, 1e20 * X])))
    assert found.min() > 0
    assert found[:120, 0].max() < 0.05


@pytest.mark.parametrize(
    "kind",
    [nntrf.NonlinearLayer, nntrf.KernelRidgeLayer, nntrf.RBFLayer, nntrf.KNNLayer, nntrf.PNNLayer],
)
def test_another_shape_is_refused_and_changes_nothing(kind):
    layer, reducer = adapted(kind(), X, Y), nntrf.NNTrfLayer(4, decay=1)
    before = np.asarray(layer(X))
    with pytest.raises(ValueError, match="rows, but this data needs") as caught:
        adapted(layer, X[:90], Y[:90])
    assert len(str(caught.value)) < 200
    if kind in (nntrf.KNNLayer, nntrf.PNNLayer):
        with pytest.raises(ValueError, match="120 stored rows, but this data needs 90"):
            nntrf.adapt_pipeline([reducer, layer], X[:90], Y[:90], verbose=0)
        assert not reducer.built
    close(layer(X), before)

import pickle

import numpy as np
import pytest
from helpers import adapted, close, make_rows
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.neighbors import KernelDensity

import keras_nntrf as nntrf
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.validation.votes import LeaveOneOut

X, Y = make_rows()
Z = (X - X.mean(0)) / X.std(0)
TARGETS = np.column_stack([100 + 10 * X[:, 0], np.sin(Z[:, 1])])
PREDICTORS = [
    lambda: nntrf.MLPLayer(2, decay=0.1, seed=0),
    lambda: nntrf.RBFLayer(seed=0),
    nntrf.PNNLayer,
]


@pytest.mark.parametrize("make", PREDICTORS)
def test_predict_new_rows(make):
    x, y = make_rows(seed=1)
    for names in (np.array(["c", "a", "b"]), np.array([True, False, False])):
        layer = adapted(make(), X, names[Y])
        assert layer.classes.tolist() == sorted(set(names))
        assert (layer.decode(layer(x)) == names[y]).mean() > 0.75
        close(np.sum(layer(x), axis=1), np.ones(120), 1e-3)
    layer = adapted(make(), X, TARGETS[:, 0])
    assert layer.classes is None
    assert r2_score(100 + 10 * x[:, 0], np.asarray(layer(x))) > 0.8


@pytest.mark.parametrize(
    ("y", "outputs", "task"),
    [(Y % 2, 2, "classification"), (Y, 3, "classification"), (TARGETS, 2, "regression")],
)
def test_mlp_is_the_trained_model(y, outputs, task):
    model = nntrf.build_mlp(4, outputs, size=2, task=task)
    nntrf.fit_with_restarts(model, X, y, decay=1, seed=0, verbose=0)
    close(adapted(nntrf.MLPLayer(2, decay=1, seed=0), X, y)(X), model(X))


def test_rbf_by_hand():
    weights = Y + 1.0
    layer = adapted(
        nntrf.RBFLayer(size=6, ridge=0.1, standardize=False, seed=0),
        Z,
        TARGETS,
        sample_weight=weights,
    )
    centers = KMeans(6, random_state=0).fit(Z, sample_weight=weights).cluster_centers_
    widths = np.sqrt((np.sort(cdist(centers, centers))[:, 1:4] ** 2).mean(axis=1))
    bumps = np.exp(-((cdist(Z, centers) / widths) ** 2) / 2)
    close(layer(Z), Ridge(0.1).fit(bumps, TARGETS, weights).predict(bumps), 1e-4)


def test_rbf_on_few_distinct_rows():
    x, y = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (10, 1)), np.tile([0, 1, 1, 0], 10)
    layer = adapted(nntrf.RBFLayer(seed=0), x, y)
    np.testing.assert_array_equal(layer.decode(layer(x)), y)
    with pytest.raises(ValueError, match="`x` has 4"):
        adapted(nntrf.RBFLayer(size=5), x, y)


@pytest.mark.parametrize(
    ("priors", "expected"), [(None, [2, 1]), ("uniform", [1, 1]), ({0: 0.1, 1: 0.9}, [1, 9])]
)
def test_pnn_is_bayes_rule_over_kernel_densities(priors, expected):
    y = Y % 2
    layer = pickle.loads(pickle.dumps(nntrf.PNNLayer(smoothing=0.6, priors=priors)))
    densities = [KernelDensity(bandwidth=0.6).fit(Z[y == c]).score_samples(Z) for c in (0, 1)]
    close(adapted(layer, X, y)(X), softmax(np.transpose(densities) + np.log(expected), axis=1))


def test_pnn_regression_is_the_kernel_weighted_mean():
    kernel = np.exp(-(cdist(Z, Z) ** 2) / (2 * 0.5**2))
    close(
        adapted(nntrf.PNNLayer(smoothing=0.5), X, TARGETS)(X),
        kernel @ TARGETS / kernel.sum(1)[:, None],
    )


def test_pnn_gives_a_far_query_its_nearest_class():
    layer = adapted(nntrf.PNNLayer(smoothing=0.01), [[0], [1]], ["a", "b"])
    close(layer([[-1e3], [1e3]]), [[1, 0], [0, 1]])


def by_hand(x, y, weights, smoothing):
    logits = np.log(weights) - cdist(x, x) ** 2 / (2 * smoothing**2) - np.diag([np.inf] * len(x))
    truth = np.eye(3)[y]
    return np.average(((softmax(logits, axis=1) @ truth - truth) ** 2).sum(1) / 2, weights=weights)


@given(st.integers(0, 1000), st.sampled_from([0.02, 0.5, 5]))
def test_leave_one_out_error_by_hand(seed, smoothing):
    weights = np.random.default_rng(seed).uniform(0.1, 2, 120)
    judge = LeaveOneOut(Table(Z, Classes(Y, np.arange(3)), weights), 120)
    close(judge.errors(Z, Z, [smoothing])[0], by_hand(Z, Y, weights, smoothing))


def test_pnn_chooses_the_best_smoothing():
    chosen = adapted(nntrf.PNNLayer(), X, Y).width.numpy().item()
    errors = [by_hand(Z, Y, np.ones(120), chosen * factor) for factor in (1, 0.5, 0.7, 1.42, 2)]
    assert np.argmin(errors) == 0


def test_bad_priors():
    with pytest.raises(ValueError, match="`priors` must be"):
        nntrf.PNNLayer(priors="equal")
    with pytest.raises(ValueError, match=r"priors\[2\]"):
        adapted(nntrf.PNNLayer(priors={0: 1, 1: 1}), X, Y)
    with pytest.raises(ValueError, match="needs class labels"):
        adapted(nntrf.PNNLayer(priors="uniform"), X, TARGETS)

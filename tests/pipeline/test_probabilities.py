"""A later layer is judged on out-of-fold outputs, so its confidence holds for new rows."""

import keras
import numpy as np
import pytest
from helpers import predictions
from scipy.special import expit
from sklearn.datasets import make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss, r2_score

import keras_nntrf as nntrf
from keras_nntrf.pipeline import layer_step

REDUCERS = {
    "nonlinear": lambda: [nntrf.NonlinearLayer(seed=0)],
    "nntrf": lambda: [nntrf.NNTrfLayer(4, decay=1, restarts=1, seed=0)],
    "through_others": lambda: [
        nntrf.NNTrfLayer(4, decay=1, restarts=1, seed=0),
        keras.layers.Rescaling(3.0),
        nntrf.PCALayer(2, standardize=False),
    ],
}
PREDICTORS = {
    "knn": lambda: nntrf.KNNLayer("auto"),
    "pnn": nntrf.PNNLayer,
    "rbf": lambda: nntrf.RBFLayer(seed=0),
    "mlp": lambda: nntrf.MLPLayer(4, restarts=1, seed=0),
    "kernel_ridge": lambda: nntrf.KernelRidgeLayer(seed=0),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*next to nothing")


def wide(seed):
    return make_classification(1000, 120, n_informative=6, n_classes=3, random_state=seed)


def overconfidence(reducer, predictor):
    gaps = []
    for x, y in map(wide, range(2)):
        steps = [*REDUCERS[reducer](), PREDICTORS[predictor]()]
        found = predictions(steps, x[:200], y[:200], x[200:])
        gaps.append(found.max(axis=1).mean() - (found.argmax(axis=1) == y[200:]).mean())
    return np.mean(gaps)


@pytest.mark.parametrize(
    ("reducer", "predictor"),
    [
        *((reducer, name) for reducer in ("nonlinear", "nntrf") for name in PREDICTORS),
        ("through_others", "knn"),
    ],
)
@pytest.mark.slow
def test_confidence_matches_accuracy_on_wide_data(reducer, predictor):
    assert abs(overconfidence(reducer, predictor)) < 0.1


def test_without_out_of_fold_outputs_it_does_not(monkeypatch):
    monkeypatch.setattr(layer_step, "cross_fit", lambda *args: None)
    assert overconfidence("nntrf", "knn") > 0.25


def test_compare_does_the_same_for_a_scikit_learn_reducer():
    x, y = wide(0)
    reducers = {"lda": LinearDiscriminantAnalysis(), "nonlinear": nntrf.NonlinearLayer()}
    settings = {"predictors": {"knn": nntrf.KNNLayer("auto")}, "scoring": "neg_log_loss"}
    results = nntrf.compare(x[:300], y[:300], reducers=reducers, **settings, verbose=0)
    assert -results.groupby("reducer").score.mean().min() < np.log(3) + 0.05


def test_a_row_between_two_clusters_is_in_doubt(rng):
    """Every training row is fitted, so votes alone would be unanimous nearly everywhere."""
    x = rng.normal(size=(2300, 40))
    chances = expit(x @ rng.normal(size=40))
    y = rng.random(2300) < chances
    steps = [nntrf.NonlinearLayer(seed=0), nntrf.KNNLayer("auto")]
    found = predictions(steps, x[:300], y[:300], x[300:])
    direct = predictions([nntrf.KernelRidgeLayer(seed=0)], x[:300], y[:300], x[300:])
    assert log_loss(y[300:], found) < 1.1 * log_loss(y[300:], direct)


@pytest.mark.parametrize("reducer", ["nonlinear", "nntrf"])
@pytest.mark.slow
def test_several_labels_and_numbers_that_are_noise_are_not_believed(reducer, rng):
    x, y = rng.normal(size=(650, 100)), rng.normal(size=(650, 2))
    steps = [*REDUCERS[reducer](), nntrf.KNNLayer("auto")]
    assert r2_score(y[150:], predictions(steps, x[:150], y[:150], x[150:])) > -0.08
    steps = [*REDUCERS[reducer](), nntrf.KNNLayer("auto")]
    found = predictions(steps, x[:150], y[:150] > 0, x[150:])
    assert np.abs(found - 0.5).mean() < 0.12


@pytest.mark.parametrize("decay", ["auto", 0.1])
def test_a_network_that_has_only_memorised_says_so(decay, rng):
    x, y = rng.normal(size=(50, 900)), np.arange(50) % 2
    with pytest.warns(UserWarning, match="next to nothing"):
        nntrf.NNTrfLayer(2, decay=decay, restarts=2, seed=0).adapt(x, y, verbose=0)


@pytest.mark.filterwarnings("error")
def test_a_real_pattern_in_wide_data_gives_no_such_warning(rng):
    y = np.arange(50) % 2
    x = rng.normal(size=(50, 900)) + 0.4 * y[:, None] * rng.normal(size=900)
    layer = nntrf.NNTrfLayer(2, restarts=2, seed=0)
    layer.adapt(x, y, verbose=0)
    assert layer.is_adapted()

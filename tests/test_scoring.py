import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from keras_nntrf.validation.scores import BY_TASK

PEERS = {
    "accuracy": lambda y, p, **w: metrics.accuracy_score(y, p.argmax(1), **w),
    "balanced_accuracy": lambda y, p, **w: metrics.balanced_accuracy_score(y, p.argmax(1), **w),
    "f1_macro": lambda y, p, **w: metrics.f1_score(y, p.argmax(1), average="macro", **w),
    "roc_auc": lambda y, p, **w: metrics.roc_auc_score(
        y, p[:, 1] if p.shape[1] == 2 else p, multi_class="ovr", **w
    ),
}


@pytest.mark.parametrize("name", PEERS)
@given(seed=st.integers(0, 1000), classes=st.integers(2, 5))
def test_class_scores_match_scikit_learn(name, seed, classes):
    rng = np.random.default_rng(seed)
    y, p, weights = np.arange(20) % classes, rng.dirichlet([1] * classes, 20), rng.random(20)
    expected = PEERS[name](y, p, sample_weight=weights)
    assert BY_TASK["classification"][name](y, p, weights) == pytest.approx(expected)


@given(st.integers(0, 1000), st.integers(1, 3))
def test_regression_scores_match_scikit_learn(seed, width):
    rng = np.random.default_rng(seed)
    (y, p), weights = rng.normal(size=(2, 20, width)), rng.random(20)
    r2 = metrics.r2_score(y, p, sample_weight=weights)
    rmse = metrics.root_mean_squared_error(y, p, sample_weight=weights)
    assert BY_TASK["regression"]["r2"](y, p, weights) == pytest.approx(r2)
    name = "neg_root_mean_squared_error"
    assert BY_TASK["regression"][name](y, p, weights) == pytest.approx(-rmse)

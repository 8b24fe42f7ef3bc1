import functools

import numpy as np
import pytest
from helpers import X, Y, close
from hypothesis import given
from hypothesis import strategies as st
from searches import SPLITS, one_trial, search_with
from sklearn import metrics
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import keras_nntrf as nntrf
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


ANSWERS = np.where(Y == 1, "yes", "no")


SEVERAL = np.column_stack([Y == 1, Y > 0]).astype(int)


class InSampleTransformer(nntrf.NNTrfTransformer):
    """The tuner's KNN stores the layer's own outputs, and not the out-of-fold ones."""

    def fit_transform(self, X, y):
        return self.fit(X, y).transform(X)


@pytest.mark.parametrize(
    ("scoring", "y"),
    [
        ("average_precision", Y % 2),
        ("neg_log_loss", Y),
        ("roc_auc_ovo", Y),
        ("matthews_corrcoef", ANSWERS),
        ("f1_micro", SEVERAL),
        ("average_precision", SEVERAL),
        ("neg_mean_absolute_error", X[:, 0] * X[:, 3]),
        (metrics.make_scorer(metrics.fbeta_score, beta=2, pos_label="no"), ANSWERS),
    ],
)
@pytest.mark.slow
def test_any_scorer_matches_scikit_learn(scoring, y):
    knn = KNeighborsRegressor() if y.dtype == float else KNeighborsClassifier()
    run = functools.partial(cross_val_score, X=X, y=y, cv=SPLITS, scoring=scoring)
    methods = {"reducers": {"none": None}, "predictors": {"ours": nntrf.KNNLayer(), "peer": knn}}
    found = nntrf.compare(X, y, cv=SPLITS, scoring=scoring, verbose=0, **methods)
    close(found.score, run(make_pipeline(StandardScaler(), knn)).repeat(2))
    reducer = InSampleTransformer(2, iterations=10, restarts=1, decay=1, random_state=0)
    best = search_with(one_trial(k=5, cv=SPLITS, scoring=scoring), y=y).results().knn_score[0]
    assert best == pytest.approx(run(make_pipeline(reducer, knn)).mean(), abs=1e-5)


def test_a_name_takes_the_last_text_class_as_positive_and_ranks_by_margins():
    methods = {"reducers": {"none": None}, "predictors": {"svm": LinearSVC()}}
    found = nntrf.compare(X, ANSWERS, cv=SPLITS, scoring="average_precision", verbose=0, **methods)
    peer = make_pipeline(StandardScaler(), LinearSVC())
    close(found.score, cross_val_score(peer, X, Y == 1, cv=SPLITS, scoring="average_precision"))


def test_unfit_scorers_are_refused_before_training():
    with pytest.raises(ValueError, match="make_scorer"):
        one_trial(scoring=metrics.f1_score)
    with pytest.raises(ValueError, match="`scoring=f1` fails on this `y`"):
        search_with(one_trial(scoring="f1"))

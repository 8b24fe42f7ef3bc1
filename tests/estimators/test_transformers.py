import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import adapted, close, make_rows, make_table, slow_if
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import keras_nntrf as nntrf

X, Y = make_rows()
FRAME = pd.DataFrame(X, columns=list("abcd"), index=np.arange(120)[::-1])


EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{kind}_data": (
        "Training sums in float32, so weights match repeated rows to about 1e-6, not the check's "
        "1e-7. test_contract.py checks the same at float32's precision."
    )
    for kind in ("dense", "sparse")
}


def with_checks(*estimators):
    return parametrize_with_checks(estimators, expected_failed_checks=lambda _: EXPECTED_FAILURES)


@with_checks(
    nntrf.NNTrfTransformer(2, iterations=5, restarts=1, decay=1), nntrf.NonlinearTransformer(2)
)
@pytest.mark.slow
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@with_checks(nntrf.DeepMetricTransformer(2, hidden_size=4, iterations=1))
def test_scikit_learns_checks_on_the_deep_transformer(estimator, check):
    check(estimator)


def test_is_the_layer():
    settings = {"sigmoid": True, "iterations": 9, "decay": 0.3, "rescale_output": True}
    transformer = nntrf.NNTrfTransformer(2, random_state=4, **settings)
    z = transformer.fit(FRAME, Y, sample_weight=Y + 1).transform(FRAME)
    close(z, adapted(nntrf.NNTrfLayer(2, seed=4, **settings), X, Y, sample_weight=Y + 1)(X))
    close(transformer.layer_(FRAME[list("dcba")]), z)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(transformer)).transform(FRAME), z)
    assert not hasattr(clone(transformer), "layer_")


@pytest.mark.parametrize(
    "transformer",
    [
        nntrf.NNTrfTransformer(restarts=1, decay=0.1, random_state=0),
        nntrf.NonlinearTransformer(random_state=0),
        slow_if(True, nntrf.DeepMetricTransformer(iterations=60, hidden_size=32, random_state=0)),
    ],
    ids=["nntrf", "nonlinear", "deep_metric"],
)
def test_training_rows_look_no_easier_than_new_rows(transformer, rng):
    x = rng.normal(size=(1200, 60))
    y = x[:, :4].sum(axis=1) + rng.normal(size=1200) > 0
    out_of_fold = transformer.fit_transform(x[:200], y[:200])
    own, new = transformer.transform(x[:200]), transformer.transform(x[200:])

    def ease(z, labels):
        return cross_val_score(LogisticRegression(), z, labels, scoring="roc_auc").mean()

    assert ease(out_of_fold, y[:200]) < ease(new, y[200:]) + 0.08 < ease(own, y[:200])


@pytest.mark.parametrize(("noise", "is_own"), [(0.01, True), (1, False)])
def test_outputs_that_folds_hardly_change_stay_the_layers_own(noise, is_own, rng):
    transformer = nntrf.NonlinearTransformer(1, random_state=0)
    found = transformer.fit_transform(X, X[:, 0] + 2 * noise * rng.normal(size=120))
    assert np.allclose(found, transformer.transform(X), atol=1e-4) == is_own


def test_training_rows_do_not_get_their_own_target_means(rng):
    shops = pd.DataFrame({"shop": [f"s{n % 200}" for n in range(600)], "w": rng.normal(size=600)})
    y = rng.normal(size=600)
    found = nntrf.NNTrfTransformer(2, restarts=1, decay=1, random_state=0).fit_transform(shops, y)
    assert LinearRegression().fit(found, y).score(found, y) < 0.05


def test_pandas_output_in_a_column_transformer():
    frame, y = make_table()
    numbers = ("nntrf", nntrf.NNTrfTransformer(2, random_state=0), ["Age", "net income", "区"])
    text = ("text", OneHotEncoder(sparse_output=False), ["class"])
    both = ColumnTransformer([numbers, text]).set_output(transform="pandas")
    out = both.fit_transform(frame.set_axis(FRAME.index), y)
    assert list(out.columns[:2]) == ["nntrf__nntrftransformer0", "nntrf__nntrftransformer1"]
    assert list(out.columns) == list(both.get_feature_names_out())
    assert out.index.equals(FRAME.index)


@pytest.mark.subprocess
def test_grid_search_in_two_processes():
    pipeline = make_pipeline(nntrf.NNTrfTransformer(2, random_state=0), KNeighborsClassifier())
    grid = {"nntrftransformer__decay": [1.0, 0.1]}
    two, one = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n).fit(X, Y) for n in (2, 1))
    close(two.cv_results_["mean_test_score"], one.cv_results_["mean_test_score"])
    assert two.best_score_ > 0.7


def test_a_failed_fit_changes_nothing():
    transformer = nntrf.NNTrfTransformer(2, random_state=0).fit(FRAME, Y)
    before = transformer.transform(FRAME)
    with pytest.raises(ValueError, match="one class"):
        transformer.fit(X[:, :2], 0 * Y)
    with pytest.raises(ValueError, match="'price' mixes decimal points"):
        transformer.fit(FRAME.assign(price=np.where(Y, "1.5", "2,5")), Y)
    np.testing.assert_array_equal(transformer.transform(FRAME), before)


def test_a_frame_with_text_and_dates_is_the_pipeline():
    frame, y = make_table()
    frame["when"] = pd.date_range("2024-01-01", periods=120)
    transformer = nntrf.NonlinearTransformer(2, random_state=0).set_output(transform="pandas")
    z = pickle.loads(pickle.dumps(transformer.fit(frame, y))).transform(frame)
    steps = [nntrf.TableEncoder(missing_indicators=True), nntrf.NonlinearLayer(2, seed=0)]
    close(z, nntrf.adapt_pipeline(steps, frame, y, verbose=0)(frame), 1e-3)
    assert list(transformer.feature_names_in_) == list(frame)
    assert list(transformer.layer_.column_importances.index) == list(frame)


def test_masked_cells_and_dates_are_treated_as_the_layers_do():
    masked = np.ma.masked_equal(np.where(np.eye(120, 4), -999, X), -999)
    transformer = nntrf.NNTrfTransformer(2, random_state=0)
    expected = clone(transformer).fit_transform(masked.filled(np.nan), Y)
    close(transformer.fit_transform(masked, Y), expected)
    dated = FRAME.apply(pd.to_datetime, unit="D")
    for given in (dated, dated.to_numpy()):
        with pytest.raises(ValueError, match="hold dates"):
            transformer.fit(FRAME, Y).transform(given)

"""`AutoClassifier` and `AutoRegressor` in scikit-learn's checks and tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import X, Y, close, make_patients, make_table
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from sklearn.utils.estimator_checks import parametrize_with_checks

import keras_nntrf as nntrf

FRAME, ANSWERS = make_table()
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_sparse_data": (
        "Sparse rows train a network, whose float32 sums do not match to the check's 1e-7."
    )
}


@pytest.mark.slow
@parametrize_with_checks(
    [nntrf.AutoClassifier(), nntrf.AutoRegressor()],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learns_checks(estimator, check, quick_members):
    check(estimator)


@pytest.mark.usefixtures("quick_members")
def test_it_is_auto_pipeline_on_a_raw_table():
    weights = np.arange(120) % 3
    fitted = nntrf.AutoClassifier(2, random_state=3).fit(FRAME, ANSWERS, weights)
    model = nntrf.auto_pipeline(FRAME, ANSWERS, size=2, seed=3, sample_weight=weights, verbose=0)
    loaded, new = pickle.loads(pickle.dumps(fitted)), make_table(seed=1)[0]
    close(loaded.predict_proba(new.iloc[:, ::-1]), model(new), 1e-4)
    close(loaded.transform(new.to_numpy()), model.embed(new), 1e-4)
    assert loaded.predict(new).tolist() == model.predictor.decode(model(new)).tolist()
    for row in (new.iloc[0], new.iloc[0].to_dict()):
        close(loaded.predict_proba(row), loaded.predict_proba(new[:1]))
    assert loaded.classes_.tolist() == ["no", "yes"] and list(loaded.feature_names_in_) == [*FRAME]


@pytest.mark.slow
def test_cross_validation_and_a_search(quick_members):
    assert cross_val_score(nntrf.AutoClassifier(), FRAME, ANSWERS, cv=2).mean() > 0.8
    search = GridSearchCV(nntrf.AutoRegressor(random_state=0), {"size": [1, 2]}, cv=2)
    assert search.fit(FRAME, FRAME.Age * 2).best_score_ > 0.9
    assert search.transform(FRAME).shape == (120, search.best_params_["size"])


def test_scikit_learn_inspects_it(quick_members):
    frame = FRAME.astype({"Age": float})
    y = 2 * frame.Age + 10 * (frame["año/colour"] == "red")
    fitted = nntrf.AutoRegressor(keep_rows=False, random_state=0).fit(frame, y)
    found = permutation_importance(fitted, frame, y, n_repeats=2, random_state=0).importances_mean
    assert np.argsort(-found)[:2].tolist() == [0, 1]
    curve = partial_dependence(fitted, frame, ["Age"], grid_resolution=4)
    close(np.polyfit(curve.grid_values[0], curve.average[0], 1)[0], 2, 0.1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_groups_are_routed(quick_members):
    x, y, groups = make_patients()
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = nntrf.AutoClassifier(random_state=0).set_fit_request(groups=True)
        found = cross_validate(
            estimator, x, y, cv=GroupKFold(2), params={"groups": groups}, return_estimator=True
        )
    assert max(fitted.model_.held_out_score for fitted in found["estimator"]) < 0.85


def test_whole_numbers_several_labels_and_plain_texts(quick_members):
    assert len(set(nntrf.AutoRegressor().fit(X, Y).predict(X))) > 3
    labels = pd.DataFrame({"wide": X[:, 0] > 1, "tall": X[:, 1] > 55})
    assert nntrf.AutoClassifier(random_state=0).fit(X, labels).score(X, labels) > 0.85
    texts = [f"order {n} was {['late', 'fine'][n % 2]}" for n in range(60)]
    fitted = nntrf.AutoClassifier(random_state=0).fit(texts, ["bad", "good"] * 30)
    assert fitted.predict(["it was late"]).tolist() == ["bad"]


def test_a_failed_fit_changes_nothing(quick_members):
    fitted = nntrf.AutoRegressor(random_state=0).fit(FRAME, FRAME.Age * 2)
    before = fitted.predict(FRAME)
    with pytest.raises(ValueError, match="constant"):
        fitted.fit(X, np.ones((120, 2)))
    np.testing.assert_array_equal(fitted.predict(FRAME), before)


@pytest.mark.parametrize("names", [[4, 3, 2, 1, 0], [*FRAME]])
def test_an_array_has_the_columns_of_the_frame_in_order(names, quick_members):
    frame = FRAME.set_axis(names, axis=1)
    reducer = nntrf.NNTrfTransformer(2, iterations=5, decay=1)
    for estimator in (nntrf.AutoClassifier(), reducer):
        estimator.fit(frame, ANSWERS)
        close(estimator.transform(frame.to_numpy()), estimator.transform(frame))
        with pytest.raises(ValueError, match="X has 4 columns"):
            estimator.transform(frame.to_numpy()[:, 1:])


@pytest.mark.parametrize("num_labels", [2, 3])
def test_scikit_learn_scores_several_labels(num_labels, quick_members):
    labels = pd.DataFrame(np.median(X, axis=0) < X, columns=[*"abcd"]).iloc[:, :num_labels]
    fitted = nntrf.AutoClassifier(random_state=0).fit(X, labels)
    expected = roc_auc_score(labels, fitted.predict_proba(X))
    assert get_scorer("roc_auc")(fitted, X, labels) == expected
    assert get_scorer("f1_macro")(fitted, X, labels) > 0.7
    assert cross_val_predict(fitted, X, labels, cv=2, method="predict_proba").shape == labels.shape

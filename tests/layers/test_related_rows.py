"""`groups` and `cv` reach the folds inside every layer, from every entry point."""

import numpy as np
import pytest
import sklearn
import tensorflow as tf
from helpers import LAYERS, PIPELINES, X, Y, adapted, make_patients, predictions
from searches import one_trial, search_with
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, TimeSeriesSplit, cross_validate
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import keras_nntrf as nntrf
from keras_nntrf.validation.inner_folds import InnerFolds

ROWS, LABELS, PATIENTS = make_patients()
pytestmark = pytest.mark.filterwarnings("ignore:.*next to nothing")


@pytest.fixture
def inner_samples(monkeypatch):
    """The rows of every set of inner folds that is made."""
    seen, make = [], InnerFolds.__init__
    monkeypatch.setattr(
        InnerFolds,
        "__init__",
        lambda self, rows, *a, **k: seen.append(rows) or make(self, rows, *a, **k),
    )
    return seen


@pytest.mark.parametrize(
    "keywords", [{}, {"cv": 5}, {"cv": GroupKFold(3)}, {"memory_budget": 1000}]
)
@pytest.mark.slow
def test_labels_that_are_random_per_patient_score_as_chance(keywords):
    with pytest.warns(UserWarning, match="next to nothing"):
        layer = adapted(nntrf.NonlinearLayer(2, seed=0), ROWS, LABELS, groups=PATIENTS, **keywords)
    assert layer.held_out_score < 0.72


def test_without_groups_they_look_perfect():
    assert adapted(nntrf.KernelRidgeLayer(seed=0), ROWS, LABELS).held_out_score > 0.95


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow
def test_a_pipeline_is_unsure_about_new_patients(name):
    new = make_patients(200, 1, seed=1)[0]
    sure = predictions(PIPELINES[name](), ROWS, LABELS, new).max(axis=1).mean()
    unsure = predictions(PIPELINES[name](), ROWS, LABELS, new, groups=PATIENTS).max(axis=1).mean()
    assert unsure < 0.7 < 0.8 < sure


def test_the_other_choices_follow_the_groups():
    def both(make):
        return [adapted(make(), ROWS, LABELS, groups=groups) for groups in (None, PATIENTS)]

    plain, grouped = both(lambda: nntrf.MLPLayer(restarts=1, seed=0))
    assert plain.training_result.decay < 1 <= grouped.training_result.decay
    plain, grouped = both(nntrf.PNNLayer)
    assert grouped.width.numpy() > 2 * plain.width.numpy()
    plain, grouped = both(lambda: nntrf.RBFLayer(seed=0))
    assert np.abs(grouped.kernel.numpy()).max() < np.abs(plain.kernel.numpy()).max() / 10


@pytest.mark.filterwarnings("error")
def test_two_groups_can_show_a_real_pattern():
    layer = adapted(nntrf.KernelRidgeLayer(seed=0), X, Y, groups=np.arange(120) < 60)
    assert layer.held_out_score > 0.7


def test_a_time_series_is_scored_on_its_future(rng):
    x, y = rng.normal(size=(300, 5)).cumsum(axis=0), rng.normal(size=300).cumsum()
    assert adapted(nntrf.KernelRidgeLayer(seed=0), x, y).held_out_score > 0.85
    assert adapted(nntrf.KernelRidgeLayer(seed=0), x, y, cv=TimeSeriesSplit(3)).held_out_score < 0.6


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("keywords", [{"groups": np.arange(120) // 5}, {"cv": TimeSeriesSplit(3)}])
@pytest.mark.slow
def test_every_layer_takes_them(name, keywords):
    weights = np.arange(120) % 7 > 0
    layer = adapted(LAYERS[name](), X, Y, sample_weight=weights, **keywords)
    assert np.isfinite(layer(X)).all()


def test_scikit_learn_routes_groups_to_a_transformer():
    with sklearn.config_context(enable_metadata_routing=True):
        reducer = nntrf.NonlinearTransformer(2, random_state=0).set_fit_request(groups=True)
        settings = {"cv": GroupKFold(2), "params": {"groups": PATIENTS}, "return_estimator": True}
        found = cross_validate(
            make_pipeline(reducer, KNeighborsClassifier()), ROWS, LABELS, **settings
        )
    assert max(fitted[0].layer_.held_out_score for fitted in found["estimator"]) < 0.85


@pytest.mark.parametrize("keywords", [{"groups": np.arange(120) // 5}, {"cv": TimeSeriesSplit(2)}])
@pytest.mark.slow
def test_compare_and_the_tuner_pass_them_on(keywords, inner_samples):
    methods = {
        "reducers": {"a": nntrf.NonlinearLayer(2)},
        "predictors": {"b": nntrf.KNNLayer("auto")},
    }
    assert nntrf.compare(X, Y, **methods, **keywords, verbose=0).error.isna().all()
    from_compare = len(inner_samples)
    search_with(one_trial(decay="auto", cv=keywords.get("cv", 3)), groups=keywords.get("groups"))
    assert len(inner_samples) > from_compare > 0
    field = "groups" if "groups" in keywords else "sides"
    without = [rows for rows in inner_samples if getattr(rows.relations, field) is None]
    assert len(without) == ("cv" in keywords)  # the winner's novelty follows no splitter


def test_bad_groups_and_folds_are_named():
    groups = np.arange(120) // 5
    cases = {
        "each of the 120 rows": {"groups": groups[1:]},
        "missing for 5 rows": {"groups": np.where(groups == 0, np.nan, groups)},
        "`groups` has 1": {"groups": 0 * groups},
        "30 folds need": {"groups": groups, "cv": 30},
        "`cv` ignores `groups`": {"groups": groups % 7, "cv": KFold(3)},
        "up to 100": {"cv": LeaveOneOut()},
        "`cv` must be": {"cv": "time"},
    }
    for message, keywords in cases.items():
        with pytest.raises(ValueError, match=message):
            adapted(nntrf.NonlinearLayer(), X, Y, **keywords)
    with pytest.raises(ValueError, match="rows of a dataset"):
        adapted(nntrf.KNNLayer(), tf.data.Dataset.from_tensors((X, Y)), groups=groups)

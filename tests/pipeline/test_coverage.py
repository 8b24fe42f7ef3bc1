"""Intervals and sets of classes, against the coverage that new rows really get."""

import pickle

import keras
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from helpers import ROOT, X, Y, close, make_patients, make_rows, pipeline_of
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import TimeSeriesSplit

import keras_nntrf as nntrf
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.answers.conformal import Scores
from keras_nntrf.methods.answers.error_sizes import Unseen


def network(**settings):
    return nntrf.MLPLayer(2, restarts=1, iterations=30, decay=0.1, seed=0, **settings)


def prices(num_rows, seed):
    """The noise is skewed, and grows with a column that says nothing about the mean."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"size": rng.normal(size=num_rows), "age": rng.random(num_rows)})
    frame["town"] = rng.choice(["Aarau", "Bern"], num_rows)
    noise = (rng.exponential(size=num_rows) - 1) * np.where(frame.age > 0.5, 1, 0.2)
    return frame, 1e5 * (frame["size"] + (frame.town == "Bern") + noise).to_numpy()


@pytest.fixture(scope="module")
def regressor():
    return pipeline_of([nntrf.TableEncoder(), network(task="regression")], *prices(2000, 0))


@pytest.fixture(scope="module")
def classifier():
    return pipeline_of([network()], *make_rows(2000))


def are_inside(model, x, y, *coverage):
    low, high = model.interval(x, *coverage)
    return (low <= y) & (y <= high)


@given(st.integers(19, 900), st.sampled_from([0.5, 0.8, 0.9]))
def test_the_ends_are_the_order_statistics_of_split_conformal_prediction(count, coverage):
    scores = np.random.default_rng(count).permutation(count)[:, None] + 1.0
    rows = Table(scores, Numbers(scores), np.ones(count))
    rank = (count + 1) * round(100 * (1 - coverage)) // 200
    found = Scores.of(scores, rows).thresholds(coverage, has_two_ends=True)
    assert found.ravel().tolist() == [rank, count + 1 - rank]


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_both_quiet_and_noisy_rows(regressor, coverage):
    new, y = prices(6000, 1)
    by_age = pd.Series(are_inside(regressor, new, y, coverage)).groupby(new.age > 0.5).mean()
    assert abs(by_age.mean() - coverage) < 0.04 and (abs(by_age - coverage) < 0.1).all()


def test_intervals_follow_the_noise_and_its_skew(regressor):
    new = {"size": [0, 0], "age": [0.2, 0.8], "town": ["Aarau"] * 2}
    (low, high), middle = regressor.interval(new), np.ravel(regressor(new))
    assert 3 < (high - low)[1] / (high - low)[0] < 7
    assert (high - middle > 1.5 * (middle - low)).all()


def test_several_targets_have_their_own_ends_and_keep_their_sign(rng):
    x = rng.normal(size=(3000, 2))
    y = np.column_stack([np.exp(x[:, 0]) * rng.random(3000), 1e-5 * rng.normal(x[:, 1])])
    model = pipeline_of([network()], x[:1000], y[:1000])
    close(are_inside(model, x[1000:], y[1000:]).mean(axis=0), [0.9, 0.9], 0.03)
    assert (model.interval(x)[0].min(axis=0) >= 0).tolist() == [True, False]


@pytest.mark.parametrize(("width", "follows_rows"), [(10, True), (11, False)])
@pytest.mark.slow
def test_very_many_targets_get_one_width(width, follows_rows, rng):
    x = rng.normal(size=(120, 1))
    low, high = pipeline_of([nntrf.KNNLayer(20)], x, x * rng.normal(size=(120, width))).interval(x)
    assert (np.ptp(high - low, axis=0).max() > 0.01) == follows_rows


def test_sets_cover_as_asked_and_grow_with_the_coverage(classifier):
    new, y = make_rows(6000, seed=1)
    sets = [classifier.label_sets(new, coverage) for coverage in (0.7, 0.9, 0.99)]
    close([found[np.arange(6000), y].mean() for found in sets], [0.7, 0.9, 0.99], 0.02)
    assert sets[0].dtype == bool and (sets[0] <= sets[1]).all() and (sets[1] <= sets[2]).all()


def test_class_weights_do_not_change_the_coverage(rng):
    y = rng.random(6000) < 0.1
    x = rng.normal(y[:, None], size=(6000, 2))
    model = pipeline_of([network()], x[:2000], y[:2000], class_weight="balanced")
    close(model.label_sets(x[2000:])[np.arange(4000), 1 * y[2000:]].mean(), 0.9, 0.02)


def test_a_set_has_all_of_several_labels(rng):
    x = rng.normal(size=(4000, 2))
    y = rng.normal(x) > 0
    model = pipeline_of([network()], x[:1500], y[:1500])
    close((model.label_sets(x[1500:]) >= y[1500:]).all(axis=1).mean(), 0.9, 0.02)


def test_groups_give_the_coverage_of_new_groups():
    x, _, groups = make_patients(400)
    y, is_new = np.random.default_rng(0).normal(size=400)[groups], groups >= 200
    covered = [
        are_inside(pipeline_of([nntrf.KNNLayer(3)], x[~is_new], y[~is_new], groups=given), x, y)
        for given in (None, groups[~is_new])
    ]
    assert covered[0][is_new].mean() < 0.5 and covered[1][is_new].mean() > 0.8


def test_a_time_splitter_gives_that_of_later_rows(rng):
    x = np.arange(1200.0)[:, None]
    y = np.sin(x[:, 0] / 9) + 0.05 * rng.normal(size=1200)
    covered = [
        are_inside(pipeline_of([nntrf.KNNLayer(3)], x[:1000], y[:1000], cv=cv), x, y)[1000:].mean()
        for cv in (None, TimeSeriesSplit(19))
    ]
    assert covered[0] < 0.5 and covered[1] > 0.65


def test_the_sign_comes_from_all_training_rows(rng):
    x = np.append(rng.uniform(0, 10, 75), rng.uniform(5, 10, 225))[:, None]
    model = pipeline_of([nntrf.KNNLayer(3)], x, x[:, 0] - 4, cv=TimeSeriesSplit(3))
    assert model.interval([[1.0]])[1] < -2


def test_too_few_rows_are_refused_with_the_number_needed(classifier):
    few = pipeline_of([nntrf.KNNLayer(2)], X[:19], X[:19, 0] + 0.5)
    assert few.interval(X)[0].shape == (120,)
    with pytest.raises(ValueError, match="0.95 needs 39 held-out rows, but this model had 19"):
        few.interval(X, 0.95)
    with pytest.raises(ValueError, match="needs 9,999"):
        classifier.label_sets(X, 0.9999)


def test_the_wrong_question_is_named(regressor, classifier):
    released = keras.saving.load_model(ROOT / "tests/released/0.2.0/several_labels.keras")
    cases = {
        "Ask for its `label_sets`": lambda: classifier.interval(X),
        "Ask for its `interval`": lambda: regressor.label_sets(X),
        "between 0 and 1": lambda: classifier.label_sets(X, 90),
        "ends in a predictor": lambda: pipeline_of([nntrf.PCALayer(2)], X).interval(X),
        "could hold none": lambda: pipeline_of([network()], Y[:, None], Y > 0).label_sets([[0]]),
        "Adapt again": lambda: released.label_sets(X),
    }
    for message, ask in cases.items():
        with pytest.raises(ValueError, match=message):
            ask()


@pytest.mark.also_on_jax
def test_a_saved_model_without_rows_gives_the_same(regressor, classifier):
    new, loaded = prices(20, 1)[0], pickle.loads(pickle.dumps(regressor))
    assert loaded.held_out_predictions is None
    close(loaded.interval(new.iloc[:, ::-1]), regressor.interval(new))
    close(loaded.interval(new.iloc[3]), np.array(regressor.interval(new))[:, 3])
    assert loaded.interval(new[:0])[0].shape == (0,)
    assert (pickle.loads(pickle.dumps(classifier)).label_sets(X) == classifier.label_sets(X)).all()


@pytest.mark.every_backend
@pytest.mark.slow
def test_exports_serve_them(regressor, classifier, tmp_path):
    new = prices(20, 1)[0]
    regressor.export(tmp_path / "m", outputs=["scores", "interval"], coverage=0.8, verbose=False)
    inputs = nntrf.to_inputs(new, regressor, format="onnx")
    loaded = tf.saved_model.load(tmp_path / "m")
    served = loaded.serve(keras.tree.map_structure(tf.constant, inputs))
    close(served["interval"] / 1e5, np.column_stack(regressor.interval(new, 0.8)) / 1e5, 1e-4)

    classifier.export(tmp_path / "m.onnx", "onnx", outputs=["label_sets"], verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (sets,) = session.run(["label_sets"], {"features": np.float32(X)})
    assert sets.dtype == bool and (sets == classifier.label_sets(X)).all()
    assert sets[np.arange(120), Y].mean() > 0.8


def test_each_class_is_covered_and_the_rarest_share_a_threshold(rng):
    y = rng.choice(4, 12_000, p=[0.9, 0.094, 0.003, 0.003])
    x = rng.normal(y[:, None] > 0, size=(12_000, 2))
    sets = pipeline_of([network()], x[:2000], y[:2000]).label_sets(x[2000:])
    is_covered = pd.Series(sets[np.arange(10_000), y[2000:]]).groupby(y[2000:].clip(0, 2)).mean()
    assert (abs(is_covered[:2] - 0.9) < 0.05).all() and is_covered[2] > 0.7


@pytest.mark.parametrize("change", [{"size": np.nan}, {"town": "Chur"}, {"size": 12.0}])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_the_model_has_not_seen_widens_the_interval(regressor, change):
    new, y = prices(2000, 1)
    new, y = new[new.age < 0.5], y[new.age < 0.5]
    if change == {"size": 12.0}:
        y = y + 1e5 * (12 - new["size"])
    usual, wider = (
        np.diff(regressor.interval(x), axis=0).mean() for x in (new, new.assign(**change))
    )
    assert wider > 1.8 * usual and are_inside(regressor, new.assign(**change), y).mean() > 0.75


def test_a_far_value_widens_linearly_up_to_the_bend_and_then_by_its_logarithm():
    one, none = np.ones(1), np.zeros(1)
    unseen = Unseen(np.array([[-1.0], [1.0]]), one, none, np.zeros((1, 1)), none, one)
    added = unseen.added_variance(1 + np.array([[0], [2], [5], [5 * np.e]]))
    close(np.sqrt(added), [[0], [2], [5], [10]])


def test_one_typing_error_leaves_the_intervals_alone(rng):
    x = rng.normal(size=(2600, 2))
    y = 50 + 5 * x[:, 0] + rng.normal(size=2600)
    with pytest.warns(UserWarning):
        model = pipeline_of([network()], x[:600], np.append(5e6, y[1:600]))
    assert 0.86 < are_inside(model, x[600:], y[600:]).mean() < 0.95
    assert np.diff(model.interval(x[600:]), axis=0).mean() < 4.2


def test_a_heavy_weight_or_few_groups_leave_too_few_effective_rows(rng):
    x, groups = rng.normal(size=(400, 2)), np.arange(400) // 20
    y = rng.normal(size=20)[groups] + 0.1 * rng.normal(size=400)
    for keywords in ({"groups": groups}, {"sample_weight": np.append(1000.5, np.ones(399))}):
        with pytest.raises(ValueError, match="needs 199 held-out rows"):
            pipeline_of([nntrf.KNNLayer(20)], x, y, **keywords).interval(x, 0.99)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_table_of_categories_is_calibrated_on_rows_that_repeat(rng):
    cells = rng.integers(5, size=(3000, 2))
    y = rng.normal(0, 30, (5, 5))[tuple(cells.T)] + rng.normal(size=3000)
    x = np.eye(5)[cells].reshape(3000, 10)
    model = pipeline_of([nntrf.KNNLayer("auto")], x[:1000], y[:1000])
    assert np.diff(model.interval(x[1000:]), axis=0).mean() < 4.5
    assert 0.85 < are_inside(model, x[1000:], y[1000:]).mean() < 0.96

import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.spatial.distance
from helpers import adapted, close, make_rows, make_table
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.metrics import silhouette_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import keras_nntrf as nntrf

DIGITS, DIGIT = load_digits(return_X_y=True)


def knn_score(layer, x, y, num_train, kind=KNeighborsClassifier):
    z = np.asarray(layer(x))
    return kind().fit(z[:num_train], y[:num_train]).score(z[num_train:], y[num_train:])


@pytest.fixture(scope="module")
def picture():
    return adapted(nntrf.NonlinearLayer(2, seed=0), DIGITS[:700], DIGIT[:700])


@pytest.mark.slow
def test_two_outputs_hold_ten_classes(picture):
    assert knn_score(picture, DIGITS, DIGIT, 700) > 0.9
    assert picture.held_out_score > 0.95


def test_outputs_are_centred_uncorrelated_and_ordered():
    x, y = make_rows()
    z = np.asarray(adapted(nntrf.NonlinearLayer(4, seed=0), x, y)(x))
    close(z.mean(axis=0), np.zeros(4), 1e-3)
    close(np.corrcoef(z.T), np.eye(4), 1e-2)
    assert (np.diff(z.var(axis=0)) < 0).all()


def test_the_map_is_continuous(picture):
    def longest_step(count):
        path = np.linspace(DIGITS[0], DIGITS[1], count)
        return np.linalg.norm(np.diff(picture(path), axis=0), axis=1).max()

    assert longest_step(3000) < longest_step(300) / 8


def test_rows_keep_their_place_within_a_class():
    layer = adapted(nntrf.NonlinearLayer(seed=0), DIGITS[:700], DIGIT[:700] % 2)
    assert knn_score(layer, DIGITS, DIGIT, 700) > 0.83


def test_classes_that_differ_only_in_spread(rng):
    y = np.arange(900) % 2
    x = rng.normal(size=(900, 20)) * (1 + y[:, None])
    assert knn_score(adapted(nntrf.NonlinearLayer(2, seed=0), x[:400], y[:400]), x, y, 400) > 0.93


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_shuffled_labels_give_one_cloud(seed):
    x, y = DIGITS[:300], np.random.default_rng(seed).permutation(DIGIT[:300] % 3)
    with pytest.warns(UserWarning, match="next to nothing"):
        layer = adapted(nntrf.NonlinearLayer(2, seed=seed), x, y)
    assert silhouette_score(np.asarray(layer(x)), y) < 0.02
    assert layer.held_out_score < 0.47


def test_copies_of_a_row_do_not_vouch_for_each_other(rng):
    x, y = rng.normal(size=(100, 5)), rng.integers(2, size=100)
    with pytest.warns(UserWarning, match="next to nothing"):
        adapted(nntrf.NonlinearLayer(2, seed=0), np.tile(x, (4, 1)), np.tile(y, 4))


def test_regression_and_importances(rng):
    frame = pd.DataFrame(rng.uniform(-2, 2, (700, 4)), columns=list("abcd"))
    y = (np.sin(2 * frame.a) * frame.c).to_numpy()
    layer = adapted(nntrf.NonlinearLayer(2, seed=0), frame[:400], y[:400])
    found = knn_score(layer, frame, y, 400, KNeighborsRegressor)
    assert found > 0.9
    assert layer.held_out_score == pytest.approx(found, abs=0.06)
    assert layer.feature_importances[["a", "c"]].sum() > 0.9


@pytest.mark.slow
def test_several_labels(rng):
    x = rng.normal(size=(700, 4))
    y = np.column_stack([abs(x[:, 0]) > 0.7, x[:, 1] * x[:, 2] > 0, x[:, 3] > 0]).astype(int)
    assert knn_score(adapted(nntrf.NonlinearLayer(3, seed=0), x[:500], y[:500]), x, y, 500) > 0.8


def test_after_an_encoder():
    frame, y = make_table(300)
    encoder = adapted(nntrf.TableEncoder(), frame)
    layer = adapted(nntrf.NonlinearLayer(seed=0), encoder.transform_table(frame), y)
    assert set(layer.column_importances.nlargest(2).index) == {"Age", "año/colour"}


def test_above_the_budget_it_says_that_it_samples():
    x, y = make_rows(3000)
    with pytest.warns(UserWarning, match="sample of about 1,000 of its 3,000 rows"):
        layer = adapted(nntrf.NonlinearLayer(2, seed=0), x, y, memory_budget=1000)
    assert knn_score(layer, x, y, 2000) > 0.78


def test_limits_are_named():
    x, y = make_rows()
    with pytest.raises(ValueError, match="`NNTrfLayer` first"):
        adapted(nntrf.NonlinearLayer(), scipy.sparse.csr_array(x), y)
    with pytest.raises(ValueError, match="up to 5,000 columns"):
        adapted(nntrf.NonlinearLayer(), np.tile(x, 1300), y)


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(2, 30), st.integers(1, 4), st.integers(1, 6))
@pytest.mark.filterwarnings("ignore:The layer has learned")
def test_any_small_table_gives_finite_outputs_in_any_order(seed, num_rows, width, size):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(num_rows, width)), np.arange(num_rows) % 3
    order = rng.permutation(num_rows)
    z = nntrf.NonlinearTransformer(size, random_state=0).fit_transform(x, y)
    other = nntrf.NonlinearTransformer(size, random_state=0).fit(x[order], y[order]).transform(x)
    assert z.shape == (num_rows, size)
    close(scipy.spatial.distance.pdist(other), scipy.spatial.distance.pdist(z), 1e-2)


def test_a_call_on_many_rows_works_in_blocks(picture):
    many, expected = np.tile(DIGITS, (12, 1)), picture.transform_array(DIGITS, "float32")
    close(picture(many)[-len(DIGITS) :], expected, 1e-3)
    tracemalloc.start()
    picture.transform_array(many, "float32")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(many) * 700 * 4 / 3  # a third of one matrix of rows by centres


def test_a_traced_model_follows_a_second_adapt_that_uses_other_feature_maps(rng):
    x = rng.normal(size=(300, 6))
    layer = adapted(nntrf.NonlinearLayer(2, seed=0), x, x @ rng.normal(size=6))
    model = keras.Sequential([keras.Input((6,)), layer])
    model.predict(x, verbose=0)
    adapted(layer, x, (x[:, 0] > 0.3) + 0.5)
    close(model.predict(x, verbose=0), layer(x), 2e-3)

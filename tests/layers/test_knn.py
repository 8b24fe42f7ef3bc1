import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import adapted, close
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import keras_nntrf as nntrf
from keras_nntrf.validation import neighbors


@given(st.integers(0, 1000), st.integers(1, 9), st.sampled_from([0, 1e6]))
def test_agrees_with_scikit_learn(seed, k, offset):
    rng = np.random.default_rng(seed)
    x, queries = np.float32(rng.normal(size=(2, 60, 3)) * [1, 1000, 5] + offset)
    labels, targets = rng.choice(["b", "a", "c"], 60), rng.normal(size=(60, 2))
    layer, peer = adapted(nntrf.KNNLayer(k), x, labels), KNeighborsClassifier(k).fit(x, labels)
    close(layer(queries), peer.predict_proba(queries))
    np.testing.assert_array_equal(layer.decode(layer(queries)), peer.predict(queries))
    layer = adapted(nntrf.KNNLayer(k), x, targets)
    close(layer.decode(layer(queries)), KNeighborsRegressor(k).fit(x, targets).predict(queries))


def test_weights_are_votes():
    x, y = [[0], [1], [2], [3], [9]], list("aabbb")
    layer = adapted(nntrf.KNNLayer(3), x, y, sample_weight=[1, 0, 2, 1, 1], class_weight={"a": 5})
    close(layer([[1]]), [[5 / 8, 3 / 8]])


def test_standardize(rows):
    x, y = rows
    scaled = (x - x.mean(0)) / x.std(0)
    close(
        adapted(nntrf.KNNLayer(standardize=True), x, y)(x),
        adapted(nntrf.KNNLayer(), scaled, y)(scaled),
    )


@pytest.mark.parametrize("count", [0, 1, 20, 23])
@pytest.mark.slow
def test_chunks_give_the_same_answer_and_stay_small(rows, count, monkeypatch):
    x, y = rows
    layer = adapted(nntrf.KNNLayer(), x, y)
    expected = np.asarray(layer(x))[:count]
    monkeypatch.setattr(neighbors, "CHUNK_CELLS", 120 * 4)
    close(layer(x[:count]), expected)
    free = tf.data.Dataset.from_generator(
        lambda: [x[:count]], output_signature=tf.TensorSpec((None, 4))
    )
    close(next(iter(free.map(layer))), expected)
    seen = []
    queries, stored = (keras.ops.convert_to_tensor(part, "float32") for part in (x[:count], x))
    neighbors.over_distances(
        keras.ops, queries, stored, lambda d: seen.append(d.shape[0]) or d[:, :1]
    )
    assert max(seen) <= 4


def test_errors(rows):
    x, y = rows
    with pytest.raises(ValueError, match="only 3 rows"):
        adapted(nntrf.KNNLayer(5), x[:3], y[:3])
    with pytest.raises(ValueError, match="before putting it in a model"):
        keras.Sequential([keras.Input((4,)), nntrf.KNNLayer()])
    layer = adapted(nntrf.KNNLayer(), x, y)
    with pytest.raises(ValueError, match="adapt a new KNNLayer"):
        adapted(layer, x[:50], y[:50])
    with pytest.raises(ValueError, match="3 outputs"):
        layer.decode(x)


def test_k_follows_the_noise_in_the_labels(rng):
    x = rng.random((3000, 2))
    chessboard = (x * 10).astype(int).sum(axis=1) % 2
    assert adapted(nntrf.KNNLayer("auto"), x, chessboard).chosen_k <= 10
    noisy = rng.random(3000) < 0.3 + 0.4 * x[:, 0]
    knn = adapted(nntrf.KNNLayer("auto"), x, noisy)
    assert knn.chosen_k >= 100
    queries = rng.random((20, 2))
    peer = KNeighborsClassifier(knn.chosen_k, weights=knn.chosen_weights).fit(x, noisy)
    close(knn(queries), peer.predict_proba(queries), 0.02)
    assert adapted(nntrf.KNNLayer(), x, noisy).chosen_k == 5


@given(st.integers(0, 1000), st.integers(1, 9), st.sampled_from([20, 120]))
def test_votes_by_distance_agree_with_scikit_learn(seed, k, num_queries):
    rng = np.random.default_rng(seed)
    x, y = np.float32(rng.normal(size=(60, 3))), rng.integers(3, size=60)
    queries = np.vstack([x[:5], np.float32(rng.normal(size=(num_queries, 3)))])
    layer = adapted(nntrf.KNNLayer(k, weights="distance"), x, y)
    close(
        layer(queries),
        KNeighborsClassifier(k, weights="distance").fit(x, y).predict_proba(queries),
        1e-4,
    )
    assert layer.get_config()["weights"] == "distance"


def test_auto_weighs_by_distance_where_that_helps_and_it_may(rng):
    x = rng.random((500, 2))
    y = np.sin(6 * x[:, 0]) + x[:, 1]
    assert adapted(nntrf.KNNLayer("auto"), x, y).chosen_weights == "distance"
    assert adapted(nntrf.KNNLayer("auto", weights="uniform"), x, y).chosen_weights == "uniform"
    with pytest.raises(ValueError, match="`weights` must be"):
        nntrf.KNNLayer(weights="gaussian")


def test_auto_rules_no_class_out_and_gives_the_same_in_a_graph(rng):
    y = np.arange(300) % 3
    x = rng.normal(size=(300, 2)) + 50 * y[:, None]
    layer = adapted(nntrf.KNNLayer("auto"), x, y)
    found = np.asarray(layer(x + 0.1))
    assert found.min() > 0
    assert found[np.arange(300), y].min() > 0.99
    close(keras.Sequential([keras.Input((2,)), layer]).predict(x + 0.1, verbose=0), found)


def test_a_second_adapt_keeps_k_whatever_the_repeats(rng):
    x = rng.random((600, 2))
    layer = adapted(nntrf.KNNLayer("auto"), x, rng.random(600) < 0.5)
    model, k = keras.Sequential([keras.Input((2,)), layer]), layer.chosen_k
    model.predict(x, verbose=0)
    coarse = np.floor(x * 4)
    y = coarse.sum(axis=1) % 2 > 0
    adapted(layer, coarse, y)
    assert layer.chosen_k == k > 32
    close(model.predict(coarse, verbose=0), layer(coarse), 1e-4)
    assert (layer.decode(layer(coarse)) == y).all()
    with pytest.warns(UserWarning, match=f"keeps its k={k}"):
        adapted(layer, x, y)

import tracemalloc

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import LAYERS, adapted, close, make_rows, quick_layer, same_training
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import keras_nntrf as nntrf
from keras_nntrf.data.moments import Moments

DENSE, CLASSES = make_rows()


def make_texts(num_rows=300, num_words=400):
    """Rows of length 1 with ten words each, three of them typical of the class."""
    rng = np.random.default_rng(0)
    y = np.arange(num_rows) % 3
    words = rng.integers(num_words, size=(num_rows, 10))
    words[:, :3] = 10 * y[:, None] + rng.integers(10, size=(num_rows, 3))
    rows = np.repeat(np.arange(num_rows), 10)
    data = np.full(words.size, 10**-0.5, np.float32)
    return scipy.sparse.csr_array((data, (rows, words.ravel())), (num_rows, num_words)), y


X, Y = make_texts()


def as_tensor(x):
    return tf.sparse.from_dense(x.toarray())


@pytest.mark.parametrize(
    "make",
    [
        lambda: quick_layer(decay="auto"),
        lambda: quick_layer(size=1, hidden_size=5, rescale_output=True),
        lambda: nntrf.MLPLayer(2, iterations=8, restarts=2, seed=0),
    ],
)
def test_a_full_matrix_trains_as_it_does_dense(make):
    x, weights = DENSE.copy(), np.arange(120) % 3
    x[::7, 1], x[::5, 0], x[:, 3] = np.nan, 0, 0
    expected = adapted(make(), x, CLASSES % 2, sample_weight=weights + CLASSES % 2)
    found = adapted(
        make(), scipy.sparse.csr_array(x), CLASSES % 2, sample_weight=weights + CLASSES % 2
    )
    same_training(found, expected, x)
    close(expected(scipy.sparse.csr_array(x)), expected(x), 1e-4)
    close(expected(tf.sparse.from_dense(x)), expected(x), 1e-4)


@given(st.integers(0, 1000), st.floats(0, 1))
def test_statistics_match_the_dense_ones(seed, density):
    rng = np.random.default_rng(seed)
    x, weights = (
        rng.integers(-1, 4, (20, 5)) * (rng.random((20, 5)) < density) * 1.0,
        rng.random(20),
    )
    x[rng.integers(20), rng.integers(5)] = np.nan
    found, expected = Moments.of(scipy.sparse.csr_array(x), weights), Moments.of(x, weights)
    for name in ("mean", "deviation", "low", "high", "zeros", "non_binary"):
        close(getattr(found, name), getattr(expected, name), 1e-7)


FORMATS = [
    f"{kind}_{base}" for kind in ("csr", "csc", "coo", "dok", "lil") for base in ("array", "matrix")
]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow
def test_every_format_gives_the_same_or_a_clear_refusal(name):
    x, expected = getattr(scipy.sparse, name)(X), adapted(quick_layer(), X, Y)
    close(adapted(quick_layer(), x, Y)(x), expected(X), 0)
    close(nntrf.adapt_pipeline([quick_layer()], x, Y, verbose=0)(x), expected(X))
    with pytest.raises(ValueError, match="sparse, which PCALayer cannot take"):
        nntrf.PCALayer().adapt(x)


@pytest.mark.parametrize(
    "name", [name for name in LAYERS if not name.startswith(("nntrf", "mlp", "deep"))]
)
def test_other_layers_say_that_they_cannot(name):
    x, fitted = scipy.sparse.dok_array(DENSE), adapted(LAYERS[name](), DENSE, CLASSES)
    uses = [
        lambda: adapted(LAYERS[name](), x, CLASSES),
        lambda: fitted(x),
        lambda: fitted(as_tensor(x)),
    ]
    for use in [*uses, lambda: fitted(keras.Input((4,), sparse=True))]:
        with pytest.raises(ValueError, match="is sparse.*NNTrfLayer"):
            use()


@pytest.mark.slow
def test_the_defaults_classify_texts_and_rare_words_are_not_inflated():
    layers = [nntrf.NNTrfLayer(seed=0), nntrf.KNNLayer()]
    model = nntrf.adapt_pipeline(layers, X[:200], Y[:200], verbose=0)
    assert np.mean(model.predict(X[200:], verbose=0).argmax(axis=1) == Y[200:]) > 0.95
    assert layers[0].scale.numpy().min() >= X.data.min()
    assert set(layers[0].feature_importances.nlargest(20).index) <= set(range(30))
    transformer = nntrf.NNTrfTransformer(random_state=0).fit(X[:200], Y[:200])
    close(transformer.transform(X), layers[0](X), 1e-4)


@pytest.mark.parametrize("budget", [None, 100])
@pytest.mark.slow
def test_datasets_streams_and_backups(budget, tmp_path):
    rows = tf.data.Dataset.from_tensor_slices((as_tensor(X), Y))
    expected = adapted(quick_layer(), X, Y)
    for data in ((rows,), (rows.shuffle(300).batch(70),), (X, Y)):
        same_training(
            adapted(quick_layer(), *data, memory_budget=budget, backup_dir=tmp_path), expected, X
        )
    for mapped in (rows.map(expected).batch(300), rows.batch(300).map(expected)):
        close(next(iter(mapped))[0], expected(X), 1e-4)


@pytest.mark.also_on_jax
def test_a_keras_model_trains_on_it():
    fitted = adapted(quick_layer(), X, Y)
    inputs = keras.Input((400,), sparse=True)
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(fitted(inputs)))
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    losses = model.fit(scipy.sparse.csr_matrix(X), Y, 100, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.tensorflow
def test_a_pipeline_saves_and_serves_sparse_and_dense_rows(tmp_path):
    model = nntrf.adapt_pipeline([quick_layer()], X, Y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    for rows in (nntrf.to_inputs(X, loaded), X.toarray()):
        close(served.serve(rows), model(X), 1e-4)


def test_search_and_compare(tmp_path):
    space = nntrf.NNTrfHyperModel(size=[1, 2], iterations=20, decay=1, hidden_size=[None, 4])
    tuner = nntrf.NNTrfTuner(space, directory=tmp_path)
    tuner.search(X[:200], Y[:200], validation_data=(X[200:], Y[200:]), verbose=0)
    accuracy = np.mean(np.argmax(tuner.get_best_models()[0](X[200:]), axis=1) == Y[200:])
    assert tuner.results().knn_score[0] == pytest.approx(accuracy) and accuracy > 0.9
    with pytest.raises(ValueError, match="other data"):
        tuner.search(2 * X[:200], Y[:200], validation_data=(X[200:], Y[200:]), verbose=0)
    reducers, predictors = (
        {"ours": quick_layer(iterations=30), "none": None},
        {"a": LogisticRegression()},
    )
    assert (
        nntrf.compare(X, Y, reducers=reducers, predictors=predictors, verbose=0).score.min() > 0.9
    )


def test_memory_follows_the_non_zeros():
    x, y = make_texts(16_000, 16_000)
    adapted(quick_layer(), X, Y)
    tracemalloc.start()
    adapted(quick_layer(size=1, hidden_size=3, iterations=2), x, y)(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * x.shape[0] * x.shape[1] / 8


@pytest.mark.tensorflow
def test_unsorted_entries_and_single_rows(rng):
    x = scipy.sparse.random_array(
        (90, 12), density=0.4, format="coo", random_state=rng, dtype="float32"
    )
    model = nntrf.adapt_pipeline([quick_layer()], x.tocsr(), np.arange(90) % 2, verbose=0)
    order, expected = rng.permutation(x.nnz), np.asarray(model(x.toarray()))
    unsorted = tf.SparseTensor(np.column_stack(x.coords)[order], x.data[order], x.shape)
    close(model.predict(unsorted, verbose=0), expected)
    close(model.reducer(scipy.sparse.coo_array(x.toarray()[3])), expected[3])
    close(model.reducer(tf.sparse.from_dense(x.toarray()[3])), expected[3])

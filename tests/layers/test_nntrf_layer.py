import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import LETTERED, X, Y, adapted, close, make_rows, quick_layer
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf


def fitted(x, y, **settings):
    return adapted(nntrf.NNTrfLayer(**{"size": 2, "decay": 1, "seed": 0, **settings}), x, y)


def knn_accuracy(layer, x, y, k=1):
    z, cut = np.asarray(layer(x)), int(0.6 * len(x))
    return KNeighborsClassifier(k).fit(z[:cut], y[:cut]).score(z[cut:], y[cut:])


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("standardize", [False, True])
def test_is_the_affine_map_of_its_weights(rows, sigmoid, standardize):
    x, y = rows
    layer = fitted(x, y, sigmoid=sigmoid, standardize=standardize)
    close(layer.mean, x.mean(0) * standardize)
    close(layer.scale, x.std(0) if standardize else np.ones(4))
    mean, scale, kernel, bias = map(np.asarray, (layer.mean, layer.scale, layer.kernel, layer.bias))
    z = (x - mean) / scale @ kernel + bias
    close(layer(x), expit(z) if sigmoid else z)


def test_recovers_the_rotated_noisy_doughnut():
    x, y = nntrf.datasets.make_doughnut(num_noise=8, rotate=True, seed=0)
    layers = [fitted(x[:6000], y[:6000], size=3, seed=seed, decay="auto") for seed in range(5)]
    assert np.median([knn_accuracy(layer, x, y) for layer in layers]) > 0.95
    assert knn_accuracy(lambda x: x, x, y) < 0.65


@pytest.mark.parametrize("sigmoid", [False, True])
def test_rescaled_outputs_span_0_to_1(rows, sigmoid):
    z = np.asarray(fitted(*rows, sigmoid=sigmoid)(rows[0]))
    rescaled = fitted(*rows, sigmoid=sigmoid, rescale_output=True)(rows[0])
    close(rescaled, (z - z.min(0)) / np.ptp(z, axis=0))


@pytest.mark.parametrize(("columns", "size"), [(4, 4), (30, 10)])
def test_default_size(columns, size):
    assert nntrf.NNTrfLayer()(keras.Input((columns,))).shape == (None, size)


def test_can_be_composed_before_adapt(rows):
    layer = nntrf.NNTrfLayer(2, seed=0)
    model = keras.Sequential([keras.Input((4,)), layer])
    assert layer.training_result is None
    adapted(layer, *rows)
    close(model(rows[0]), fitted(*rows)(rows[0]))


def test_gradients_reach_earlier_layers(rows):
    x, y = rows
    encoder = keras.layers.Dense(4)
    layer = fitted(encoder(x), y)
    before = encoder.kernel.numpy()
    model = keras.Sequential([keras.Input((4,)), encoder, layer, keras.layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, verbose=0)
    assert (np.abs(encoder.kernel.numpy() - before) > 0).all()


@given(st.integers(-12, 12), st.sampled_from([0, 1e3, -1e5]))
def test_a_columns_units_do_not_matter(power, offset):
    x, y = make_rows()
    moved = (x + np.array([offset, 0, 0, 0])) * [10.0**power, 1, 1, 1]
    tolerance = 2e-3 if keras.backend.backend() == "tensorflow" else 3e-2
    close(fitted(moved, y, iterations=8)(moved), fitted(x, y, iterations=8)(x), tolerance)


@pytest.mark.tensorflow
def test_an_offset_beyond_float32_works_and_warns(rows):
    x, y = rows
    with pytest.warns(UserWarning, match="subtract the offset"):
        layer = fitted(x + 1e9, y, iterations=8)
    close(layer(x + 1e9), fitted(x, y, iterations=8)(x), 2e-3)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("value", [7.1, np.nan])
def test_a_constant_or_empty_column_is_ignored_for_good(rows, value, standardize):
    x, y = rows
    layer = fitted(np.where([0, 0, 0, 1], value, x), y, decay=0, standardize=standardize)
    close(layer(x), layer(np.where([0, 0, 0, 1], value, x)))
    assert layer.feature_importances[3] == 0


def test_integers_booleans_and_a_class_of_one_row(rows):
    x, y = rows
    y = np.minimum(y, 1)
    y[0] = 9
    for given_x in (x.astype(int), x > x.mean(0)):
        close(fitted(given_x, y)(given_x), fitted(1.0 * given_x, y)(1.0 * given_x))
        tensor = keras.ops.convert_to_tensor(given_x)
        close(fitted(given_x, y)(tensor), fitted(given_x, y)(given_x))


def test_more_columns_than_rows(rng):
    y = np.arange(50) % 2
    x = rng.normal(size=(50, 300)) + y[:, None] * (np.arange(300) < 100)
    assert knn_accuracy(fitted(x[:30], y[:30]), x, y) > 0.9


def test_the_training_result_is_saved(rows, tmp_path):
    layer = fitted(rows[0], np.array(["x", "y", "z"])[rows[1]], decay=0.5)
    keras.Sequential([keras.Input((4,)), layer]).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").layers[0].training_result
    np.testing.assert_equal(vars(loaded), vars(layer.training_result))
    assert (loaded.classes.tolist(), loaded.decay) == (["x", "y", "z"], 0.5)


def test_callbacks_in_adapt(rows):
    history = keras.callbacks.History()
    layer = adapted(nntrf.NNTrfLayer(2, iterations=5, seed=0), *rows, callbacks=[history])
    assert history.history["loss"] == np.min(layer.training_result.loss_curves, axis=0).tolist()
    np.testing.assert_array_equal(layer.kernel, fitted(*rows, iterations=5).kernel)


def test_seeds(rows):
    def kernel(seed):
        return fitted(*rows, iterations=2, seed=seed).kernel.numpy()

    assert (kernel(0) == kernel(0)).all()
    assert (kernel(0) != kernel(1)).all()
    assert (kernel(None) != kernel(None)).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", 0),
        ("size", 2.0),
        ("size", True),
        ("iterations", 0),
        ("restarts", -1),
        ("decay", -1),
        ("decay", np.nan),
        ("decay", "none"),
        ("sigmoid", "yes"),
        ("task", "ranking"),
        ("seed", -1),
        ("dtype", "float16"),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        nntrf.NNTrfLayer(**{name: value})


def test_a_dict_needs_names_from_adapt(rows):
    with pytest.raises(ValueError, match="not adapted on named columns"):
        fitted(*rows)({"a": [1.0]})


@pytest.mark.tensorflow
def test_onnx_export(rows, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    x = np.float32(rows[0])
    x[0, 0] = np.nan
    model = keras.Sequential([keras.Input((4,), name="features"), fitted(*rows, sigmoid=True)])
    expected = model(x)
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count in (1, 120):
        close(session.run(None, {"features": x[:count]})[0], expected[:count])


def test_importances_single_out_the_doughnuts_columns():
    x, y = nntrf.datasets.make_doughnut(6000, num_noise=8, seed=0)
    shares = fitted(pd.DataFrame(x, columns=list("xyabcdefgh")), y, size=3).feature_importances
    assert set(shares.nlargest(2).index) == {"x", "y"}
    assert shares[["x", "y"]].sum() > 0.9
    close(shares.sum(), 1.0)


@pytest.mark.tensorflow
@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_importances_match_automatic_differentiation(rows, outputs):
    x = rows[0]
    y, task = (
        (x[:, 0] * x[:, 1], "regression") if outputs == 1 else (rows[1] % outputs, "classification")
    )
    model = nntrf.build_mlp(4, outputs, size=2, task=task)
    nntrf.fit_with_restarts(model, x, y, seed=0, verbose=0)
    inputs = tf.constant(x, "float32")
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        p = model(inputs)
    slopes = tape.batch_jacobian(p, inputs, experimental_use_pfor=False).numpy()
    information = slopes**2 / (1 if outputs == 1 else p.numpy()[:, :, None])
    effects = np.sqrt(information.sum(axis=(0, 1))) * x.std(0)
    close(fitted(x, y).feature_importances, effects / effects.sum(), 1e-4)


@pytest.mark.slow
def test_a_noise_column_of_many_levels_has_little_importance(rng):
    x, y = make_rows(6000)
    table = pd.DataFrame(x, columns=list("abcd")).assign(noise=rng.integers(300, size=6000))
    reducer = nntrf.NNTrfLayer(seed=0)
    nntrf.adapt_pipeline([nntrf.TableEncoder(categorical=["noise"]), reducer], table, y, verbose=0)
    shares = reducer.column_importances
    assert shares.index.tolist() == table.columns.tolist()
    close(shares.sum(), 1.0)
    assert shares["noise"] < 0.05
    assert len(nntrf.plots.importances(reducer).patches) == 5


def test_a_row_with_integer_names_goes_by_name():
    fitted = adapted(quick_layer(), pd.DataFrame(X), Y)
    close(fitted(pd.DataFrame(X).iloc[3, ::-1]), fitted(X[3]))
    close(adapted(quick_layer(), LETTERED, Y)(pd.Series(X[3])), fitted(X[3]))

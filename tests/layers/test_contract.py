"""What holds for every layer that takes numbers.

What the base class does is tested on three layers. What rests on a layer's own `_learn` or
`_transform` is tested on all of them.
"""

import functools
import pickle
import random

import keras
import numpy as np
import polars as pl
import pytest
import tensorflow as tf
from helpers import FRAME, LAYERS, X, Y, adapted, close, run_python, slow_if, wrap
from scipy.spatial.distance import pdist

import keras_nntrf as nntrf
from keras_nntrf.backend import to_numpy

THREE = ["nntrf", "knn", "kernel_ridge"]
three_layers = pytest.mark.parametrize("name", THREE)
every_layer = pytest.mark.parametrize("name", [slow_if(n == "deep_metric", n) for n in LAYERS])
# For tests that train again: the three are quick, and run on every backend.
every_training = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.every_backend if name in THREE else pytest.mark.slow)
        for name in LAYERS
    ],
)


@functools.cache
def fitted(name):
    return adapted(LAYERS[name](), FRAME, Y)


@pytest.fixture
def make(name):
    return LAYERS[name]


@pytest.fixture
def layer(name):
    """Tests share it, so none may change it."""
    return fitted(name)


class Parent(keras.Model):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def call(self, x):
        return self.inner(x)

    def get_config(self):
        return {"inner": keras.saving.serialize_keras_object(self.inner)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["inner"]))


@pytest.mark.slow
@pytest.mark.every_backend
@three_layers
def test_composes_in_every_kind_of_model(layer):
    inputs = keras.Input((4,))
    for model in (wrap(layer), keras.Model(inputs, layer(inputs)), Parent(layer)):
        close(model.predict(X, batch_size=50, verbose=0), layer(X))


@pytest.mark.every_backend
@every_layer
def test_acts_on_the_last_axis(layer):
    expected = np.asarray(layer(X))
    close(layer.transform_array(X, "float32"), expected, 1e-4)  # NumPy's answer
    close(layer(X[0]), expected[0])
    close(layer(X.reshape(2, 6, 10, 4)), expected.reshape(2, 6, 10, -1))
    assert tuple(layer(X[:0]).shape) == (0, expected.shape[1])
    model = keras.Sequential([keras.Input((None, 4)), layer])
    assert model.output_shape == (None, None, expected.shape[1])
    close(model.predict(X.reshape(12, 10, 4), verbose=0), expected.reshape(12, 10, -1))


@pytest.mark.every_backend
@three_layers
def test_takes_named_columns_in_any_order(layer):
    shuffled = FRAME[FRAME.columns[::-1]].assign(extra="text")
    for given in (shuffled, pl.from_pandas(shuffled), shuffled.to_dict("list")):
        close(layer(given), layer(X))
    close(layer(shuffled.iloc[3]), layer(X[3]))
    tensors = {name: keras.ops.convert_to_tensor(FRAME[[name]].to_numpy()) for name in FRAME}
    close(layer(tensors), layer(X))


@every_layer
def test_wrong_columns_are_named(layer):
    with pytest.raises(ValueError, match="takes 4 columns"):
        layer(X[:, :1])
    with pytest.raises(ValueError, match="takes 4 columns"):
        layer(keras.Input((5,)))
    with pytest.raises(ValueError, match="missing: 'año'"):
        layer(FRAME.drop(columns="año"))


@pytest.mark.every_backend
@every_layer
def test_a_missing_value_is_the_training_mean(layer):
    incomplete, filled = X.copy(), X.copy()
    incomplete[::2, 1], filled[::2, 1] = np.nan, X[:, 1].mean()
    close(layer(incomplete), layer(filled), 1e-4)


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("name", "parts", "batched"),
    [
        *(("nntrf", parts, batched) for parts in (1, 2, 3) for batched in (False, True)),
        *(slow_if(name not in THREE, name, 2, False) for name in LAYERS if name != "nntrf"),
    ],
)
def test_maps_over_a_dataset(layer, parts, batched):
    given = (X, Y, Y / 2)[:parts]
    data = tf.data.Dataset.from_tensor_slices(given if parts > 1 else X)
    data = (data.batch(50) if batched else data).map(layer, num_parallel_calls=2)
    result = next(iter((data.unbatch() if batched else data).batch(120)))
    for actual, expected in zip(keras.tree.flatten(result), (layer(X), *given[1:]), strict=True):
        close(actual, expected)


@pytest.mark.every_backend
@three_layers
def test_maps_over_a_dataset_of_dicts(layer):
    data = tf.data.Dataset.from_tensor_slices(dict(FRAME))
    close(next(iter(data.batch(120).map(layer))), layer(X))
    close(next(iter(data.map(layer))), layer(X[0]))


@pytest.mark.slow
@pytest.mark.every_backend
@three_layers
def test_stays_frozen(layer):
    before = layer.get_weights()
    model = wrap(layer, keras.layers.Dense(3, "softmax"))
    model.trainable = True
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(X, Y, verbose=0)
    assert len(model.trainable_weights) == 2
    np.testing.assert_equal(layer.get_weights(), before)


@pytest.mark.every_backend
@three_layers
def test_use_before_adapt_is_an_error(make, layer):
    with pytest.raises(ValueError, match="`adapt`"):
        make()(X)
    clone = keras.models.clone_model(wrap(layer))
    with pytest.raises(ValueError, match="not been adapted"):
        clone(X)
    with pytest.raises(ValueError, match="not been adapted"):
        tf.data.Dataset.from_tensor_slices(X).map(clone.layers[0])
    with pytest.raises(Exception, match="not been adapted"):
        clone.predict(X, verbose=0)
    clone.set_weights(layer.get_weights())
    close(clone.predict(X, verbose=0), layer(X))


@three_layers
@pytest.mark.tensorflow
def test_export_and_xla_before_adapt_are_errors(layer, tmp_path):
    clone = keras.models.clone_model(wrap(layer))
    with pytest.raises(ValueError, match="not been adapted"):
        clone.export(tmp_path / "served", verbose=False)
    with pytest.raises(ValueError, match="not been adapted"):
        tf.function(clone, jit_compile=True)(X)


@pytest.mark.every_backend
@three_layers
def test_a_failed_adapt_changes_nothing(make, monkeypatch):
    layer = adapted(make(), FRAME, Y)
    before, config, learn = layer(X), layer.get_config(), type(layer)._learn

    def interrupted(self, rows, options):
        learn(self, rows, options)
        raise KeyboardInterrupt

    def overflowing(self, rows, options):
        learned = learn(self, rows, options)
        last = max(learned.weights)
        learned.weights[last] = np.full(learned.weights[last].shape, 1e300)
        return learned

    for fault, error in ((interrupted, KeyboardInterrupt), (overflowing, ValueError)):
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(type(layer), "_learn", fault)
            adapted(layer, X + 3, Y)
    with pytest.raises(ValueError, match="infinite"):
        adapted(layer, X + np.inf, Y)
    with pytest.raises(ValueError, match="adapt a new"):
        adapted(layer, X[:, :3], Y)
    np.testing.assert_array_equal(layer(X), before)
    assert layer.get_config() == config


@every_training
def test_adapting_again_starts_afresh(make, layer):
    again = adapted(make(), X + 3, Y)
    model = wrap(again)
    model.predict(X, verbose=0)
    adapted(again, tf.data.Dataset.from_tensor_slices((X, Y)).batch(32))
    # These two keep the members and the number of trees that their first rows called for.
    keeps_choices = isinstance(again, nntrf.BoostedTreesLayer | nntrf.StackedLayer)
    close(model.predict(X, verbose=0), (again if keeps_choices else layer)(X), 1e-4)
    if keeps_choices:
        assert np.corrcoef(pdist(to_numpy(again(X))), pdist(to_numpy(layer(X))))[0, 1] > 0.9


@every_training
def test_weights_count_as_repeated_rows(make, rng):
    if isinstance(make(), nntrf.KNNLayer | nntrf.RBFLayer | nntrf.GeneticSelectionLayer):
        pytest.skip("copies of a row are separate neighbours, and separate k-means seeds")
    counts = rng.integers(0, 3, size=120)
    weighted = adapted(make(), X, Y, sample_weight=counts)
    close(weighted(X), adapted(make(), X.repeat(counts, 0), Y.repeat(counts))(X), 5e-3)


@every_training
def test_leaves_inputs_and_global_state_alone(make, capfd):
    x = X.copy()
    x[0, 0] = np.nan
    x.flags.writeable = False
    layer = make()
    states = random.getstate(), pickle.dumps(np.random.get_state())  # noqa: NPY002
    adapted(layer, x, Y)
    assert states == (random.getstate(), pickle.dumps(np.random.get_state()))  # noqa: NPY002
    assert capfd.readouterr().out == ""


@every_training
def test_ignores_a_global_mixed_policy(make, layer, mixed_policy):
    close(adapted(make(), X, Y)(X), layer(X))
    assert keras.config.dtype_policy().name == "mixed_float16"


@every_training
@pytest.mark.tensorflow
def test_float64(make, layer):
    outputs = adapted(make(dtype="float64"), X, Y)(X)
    assert outputs.dtype == "float64"
    close(outputs, layer(X), 1e-4)


@pytest.mark.every_backend
@every_layer
@pytest.mark.filterwarnings("error:.*build")
def test_loads_inside_a_subclassed_model(layer, tmp_path):
    model = Parent(layer)
    model(X)
    model.save(tmp_path / "parent.keras")
    loaded = keras.saving.load_model(tmp_path / "parent.keras", {"Parent": Parent})
    np.testing.assert_array_equal(loaded(X), model(X))


@pytest.mark.subprocess
def test_round_trips_in_a_fresh_process(tmp_path):
    for name in LAYERS:
        layer = fitted(name)
        model = wrap(layer)
        model.save(tmp_path / f"{name}.keras")
        model.save_weights(tmp_path / f"{name}.weights.h5")
        (tmp_path / f"{name}.pickle").write_bytes(pickle.dumps(layer))
        np.save(tmp_path / name, layer(np.float32(X)))
    code = """
        import pickle, keras, numpy as np
        from helpers import FRAME, LAYERS, Y, adapted
        x = np.float32(FRAME)
        for name, make in LAYERS.items():
            loaded = keras.saving.load_model(f"{name}.keras")
            clone = keras.models.clone_model(loaded)
            clone.load_weights(f"{name}.weights.h5")
            unpickled = pickle.load(open(f"{name}.pickle", "rb"))
            for found in (loaded, clone, unpickled, adapted(make(), FRAME, Y)):
                np.testing.assert_array_equal(found(x), np.load(f"{name}.npy"), name)
            np.testing.assert_array_equal(unpickled(FRAME.iloc[:, ::-1]), unpickled(FRAME))
    """
    run_python(code, cwd=tmp_path)


@pytest.mark.tensorflow
@pytest.mark.subprocess
def test_savedmodel_runs_without_the_package(tmp_path):
    x = np.float32(X)
    x[1, 1] = np.nan
    np.save(tmp_path / "x", x)
    for name in LAYERS:
        model = wrap(fitted(name))
        model.export(tmp_path / name, verbose=False)
        np.save(tmp_path / name, model(x))
    code = """
        import sys
        sys.modules["keras_nntrf"] = None
        import numpy as np, tensorflow as tf
        for name in sys.argv[1:]:
            serve = tf.saved_model.load(name).signatures["serving_default"]
            for rows in (1, 120):
                (found,) = serve(features=np.load("x.npy")[:rows]).values()
                np.testing.assert_allclose(found, np.load(f"{name}.npy")[:rows], atol=1e-5)
    """
    run_python(code, *LAYERS, cwd=tmp_path)


@every_training
def test_a_constant_column_is_ignored_for_good(make):
    layer = adapted(make(), np.where([0, 0, 0, 1], 7.1, X), Y)
    close(layer(X), layer(np.where([0, 0, 0, 1], 7.1, X)))


@every_training
def test_rows_of_zero_weight_do_not_count(make, layer):
    x, y, weights = np.vstack([X + 50, X]), np.tile(Y, 2), np.repeat([0, 1], 120)
    close(adapted(make(), x, y, sample_weight=weights)(X), layer(X), 1e-4)


@every_layer
def test_bad_input(make):
    cases = {
        "no rows": (X[:0], Y[:0]),
        "'d' hold text": (FRAME.assign(d="a"), Y),
        "is endless": (tf.data.Dataset.from_tensors((X, Y)).repeat(),),
    }
    if make().task is not None:
        cases |= {"no labels": (X,), "one class": (X, 0 * Y), "differ in length": (X, Y[1:])}
    for message, data in cases.items():
        with pytest.raises(ValueError, match=message):
            adapted(make(), *data)


@every_training
def test_a_column_that_is_ticked_or_blank_counts_as_ones_and_zeros(make):
    ticked, filled = (
        np.column_stack([np.where(Y == 1, 1, blank), X[:, 1:]]) for blank in (np.nan, 0)
    )
    layer = adapted(make(), ticked, Y)
    close(layer(ticked), layer(filled))
    assert not np.allclose(layer(ticked), layer(np.nan_to_num(ticked, nan=1)), atol=0.01)


@pytest.mark.every_backend
@three_layers
def test_half_precision_from_a_subclassed_parent_is_named(make):
    with pytest.warns(UserWarning, match="float16"):
        Parent(adapted(make(), X + 20_000, Y), dtype="mixed_float16")(np.float32(X + 20_000))

"""Training in threads, in forked processes, and where nothing can be written."""

import concurrent.futures
import gc
import multiprocessing

import keras
import numpy as np
import pytest
import tensorflow as tf
import threadpoolctl
from helpers import LAYERS, adapted, close, make_rows, run_python

import keras_nntrf as nntrf
from keras_nntrf.backend import parallel

X, Y = make_rows()
MANY = np.tile(X, (200, 1))  # enough for TensorFlow to hand the work to its threads


def weights(num_rows):
    x, y = make_rows(num_rows)
    layer = nntrf.NNTrfLayer(1, hidden_size=40, iterations=3, restarts=2, decay=0.3, seed=0)
    return adapted(layer, np.tile(x, 100), y).get_weights()


@pytest.mark.parametrize("num_rows", [120, 5000])  # a thread per run, and per segment of rows
@pytest.mark.slow
def test_the_number_of_threads_does_not_change_a_bit(num_rows, monkeypatch):
    expected = weights(num_rows)
    for count in (1, 7):
        monkeypatch.setattr(parallel, "num_cores", lambda count=count: count)
        with threadpoolctl.threadpool_limits(min(count, 2)):
            np.testing.assert_equal(weights(num_rows), expected)


def test_fits_in_threads_agree_and_put_the_blas_limit_back():
    def blas_threads():
        return sorted(library["num_threads"] for library in threadpoolctl.threadpool_info())

    expected, before = weights(120), blas_threads()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(weights, [120] * 8)), [expected] * 8)
    assert blas_threads() == before


def outputs(name):
    return np.asarray(adapted(LAYERS[name](), X, Y)(MANY))


def predict(_):
    return nntrf.adapt_pipeline([nntrf.PCALayer(2)], X).predict(MANY, verbose=0)


def train_with_keras(_):
    outputs("deep_metric")


def read_dataset(_):
    nntrf.PCALayer(2).adapt(tf.data.Dataset.from_tensors(X))


@pytest.mark.also_on_jax
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_a_forked_pool_works_or_says_to_spawn():
    on_tensorflow = keras.backend.backend() == "tensorflow"
    names = [name for name in LAYERS if name != "deep_metric"] if on_tensorflow else ["nntrf"]
    expected = [outputs(name) for name in names]
    gc.collect()  # a child that frees an earlier test's dataset iterator crashes in TensorFlow
    with multiprocessing.get_context("fork").Pool(2) as pool:
        refused = [predict, read_dataset, train_with_keras]
        if on_tensorflow:
            for found, wanted in zip(
                pool.map_async(outputs, names).get(120), expected, strict=True
            ):
                close(found, wanted, 1e-4)
        else:
            refused = [outputs]
        for job in refused:
            with pytest.raises(RuntimeError, match="spawn"):
                pool.apply_async(job, ["nntrf"]).get(120)


@pytest.mark.tensorflow
@pytest.mark.subprocess
def test_trains_where_no_cache_can_be_written_and_announces_the_compiling_once():
    code = """
        import sys, tempfile
        import helpers, keras_nntrf as nntrf
        x, y = helpers.make_rows()
        helpers.adapted(nntrf.PCALayer(2), x)(x)
        assert "numba" not in sys.modules

        def read_only(*args, **kwargs):
            raise PermissionError

        tempfile.TemporaryFile = read_only  # how Numba tries a folder; root could write to any
        for size in (2, 3):
            layer = nntrf.NNTrfLayer(size, seed=0)
            layer.adapt(x[size:], y[size:], verbose=2)
        print(layer.training_result.losses.tolist())
    """
    lines = run_python(code).splitlines()
    assert [line.startswith("Compiling") for line in lines] == [True, False, False, False]
    here = adapted(nntrf.NNTrfLayer(3, seed=0), X[3:], Y[3:])
    assert lines[-1] == str(here.training_result.losses.tolist())


@pytest.mark.parametrize(("reducer", "loads"), [(nntrf.NNTrfLayer, [2]), (nntrf.PCALayer, [])])
def test_compare_announces_the_compiling_only_if_a_network_trains(reducer, loads, monkeypatch):
    verbosities = []
    monkeypatch.setattr("keras_nntrf.comparison.load_training_code", verbosities.append)
    nntrf.compare(X, Y, reducers={"r": reducer(2)}, predictors={"k": nntrf.KNNLayer()}, verbose=2)
    assert verbosities[:1] == loads


def test_another_backend_is_named(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "openvino")
    for use in (nntrf.NNTrfLayer, nntrf.TableEncoder, lambda: nntrf.build_mlp(4, 2)):
        with pytest.raises(RuntimeError, match="JAX and PyTorch backends.*'openvino'"):
            use()

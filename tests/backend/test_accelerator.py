"""The accelerator's code paths, as far as a CPU can run them."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import adapted, close, make_rows, same_training

import keras_nntrf as nntrf
from keras_nntrf import backend
from keras_nntrf.backend import compiling
from keras_nntrf.methods.network import engines

X, Y = make_rows()
tf32_is_on = tf.config.experimental.tensor_float_32_execution_enabled


@pytest.fixture
def pretended(monkeypatch):
    """Takes the processor for a GPU. Lists the shapes of the matrices that are put on it."""
    if keras.backend.backend() == "tensorflow":
        device = "CPU:0"
    else:
        device = sys.modules["jax"].devices("cpu")[0]
    monkeypatch.setattr(compiling, "accelerator_in_use", lambda _: device)
    shapes, padded = [], engines._padded
    monkeypatch.setattr(engines, "_padded", lambda v: shapes.append(padded(v).shape) or padded(v))
    return shapes


def fit(x=X, y=Y, **keywords):
    return adapted(nntrf.NNTrfLayer(2, iterations=8, restarts=3, decay=1, seed=0), x, y, **keywords)


@pytest.mark.also_on_jax
@pytest.mark.slow
def test_large_work_goes_to_the_accelerator_and_gives_the_same_training(pretended, monkeypatch):
    expected = fit()
    assert not pretended
    monkeypatch.setattr(engines, "MIN_WORK_PER_CALL", 0)
    monkeypatch.setattr(engines, "MIN_WORK", 0)
    same_training(fit(), expected, X)
    assert len(pretended) == 3
    same_training(fit(memory_budget=1), expected, X)
    pretended.clear()
    fit(np.tile(X[:100], 1250), Y[:100])
    assert pretended[0] == (104, 5000)


@pytest.mark.tensorflow
def test_a_device_scope_can_keep_a_fit_off_the_accelerator(monkeypatch):
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)
    with tf.device("CPU:0"):
        assert compiling.accelerator_in_use() is None
        assert compiling.accelerator_in_use("/device:GPU:1") == "/device:GPU:1"


@pytest.mark.tensorflow
@pytest.mark.parametrize(("platform", "with_xla"), [("linux", True), ("darwin", False)])
def test_programs_run_without_tf32_and_with_xla_where_there_is_one(platform, with_xla, monkeypatch):
    seen = []

    def square(point):
        seen.append((tf32_is_on(), tf.__internal__.get_enclosing_xla_context() is not None))
        return tf.reduce_sum(point * point)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        program = compiling.compile_with_gradient(square)
    close(program(tf.constant([1.0, 3.0]))[1], [2.0, 6.0])
    assert seen == [(False, with_xla)]
    with pytest.raises(TypeError):
        program()
    assert tf32_is_on()


@pytest.mark.tensorflow
def test_a_layer_multiplies_in_float64_where_tf32_would_apply(monkeypatch):
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)
    graph = tf.function(adapted(nntrf.PCALayer(2), X)).get_concrete_function(tf.zeros((5, 4))).graph
    products = [op.outputs[0].dtype for op in graph.get_operations() if "MatMul" in op.type]
    assert products == [tf.float64]

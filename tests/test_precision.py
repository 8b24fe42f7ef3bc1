"""The accelerator's code paths, as far as a CPU can run them."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import adapted, close, make_rows, same_training
from keras import ops

import keras_nntrf as nntrf
from keras_nntrf import backend
from keras_nntrf.backend.programs import compile_function

pytestmark = pytest.mark.tensorflow

tf32_is_on = tf.config.experimental.tensor_float_32_execution_enabled


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)


def test_programs_run_without_tf32_and_put_the_switch_back(accelerator):
    program, square = compile_function(lambda a: ops.matmul(a, a)), np.eye(8, dtype="float32")
    close(program(square), square)
    traced, precisions = program._traced, []

    def compiler_input(*tensors):
        function = tf.function(lambda *given: traced(*given), jit_compile=True)
        precisions.append(function.experimental_get_compiler_ir(*tensors)("hlo"))
        raise KeyboardInterrupt

    program._traced = compiler_input
    with pytest.raises(KeyboardInterrupt):
        program(square)
    assert "operand_precision={highest,highest}" in precisions[0]
    assert tf32_is_on()


def test_a_layer_multiplies_in_float64_where_tf32_would_apply(accelerator):
    x, _ = make_rows()
    graph = tf.function(adapted(nntrf.PCALayer(2), x)).get_concrete_function(tf.zeros((5, 4))).graph
    products = [op.outputs[0].dtype for op in graph.get_operations() if "MatMul" in op.type]
    assert products == [tf.float64]


def test_an_accelerators_blocks_and_stacks_give_the_same_training(request):
    def fit(**keywords):
        return adapted(nntrf.NNTrfLayer(2, iterations=8, restarts=3, seed=0), x, y, **keywords)

    x, y = make_rows()
    expected = fit()
    request.getfixturevalue("accelerator")
    same_training(fit(), expected, x)
    same_training(fit(memory_budget=1), expected, x)

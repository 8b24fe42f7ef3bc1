"""Finding the accelerator, and compiling for it with XLA at float32's full precision."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from keras_nntrf import backend
from keras_nntrf.backend import Tensor, forks
from keras_nntrf.backend.threads import SharedSetting

Device = Any  # TensorFlow's name for one, or JAX's object


def accelerator_in_use(device: Device = None) -> Device | None:
    """That device, or else the one that this thread computes on. None if it is the processor."""
    if not backend.has_accelerator():
        return None
    forks.refuse_if_forked("Training with a GPU in sight")
    if backend.on_tensorflow():
        import tensorflow as tf

        name = device or tf.identity(0.0).device
        return None if tf.DeviceSpec.from_string(name).device_type == "CPU" else name
    import jax

    (device,) = jax.numpy.zeros(()).devices()
    return None if device.platform == "cpu" else device


def on_device(device: Device) -> contextlib.AbstractContextManager[Any]:
    """A device's scope. It holds for one thread, so each thread must enter it."""
    if backend.on_tensorflow():
        return sys.modules["tensorflow"].device(device)
    return sys.modules["jax"].default_device(device)


@contextlib.contextmanager
def _tf32_off() -> Iterator[None]:
    config = sys.modules["tensorflow"].config.experimental
    was_enabled = config.tensor_float_32_execution_enabled()
    config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        config.enable_tensor_float_32_execution(was_enabled)


_without_tf32 = SharedSetting(_tf32_off)


def compile_with_gradient(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    """A program for the function's value, and its gradient with respect to the first argument."""
    if backend.on_tensorflow():
        return _for_tensorflow(function)
    import jax

    def at_full_precision(*arguments: Tensor) -> tuple[Tensor, Tensor]:
        with jax.default_matmul_precision("highest"):
            return jax.value_and_grad(function)(*arguments)

    return jax.jit(at_full_precision)


def _for_tensorflow(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    import tensorflow as tf

    has_xla = sys.platform != "darwin"  # Apple's GPUs have none

    @tf.function(jit_compile=has_xla, autograph=False)
    def with_gradient(point: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(point)
            value = function(point, *rest)
        return value, tape.gradient(value, point)

    def at_full_precision(*arguments: Tensor) -> tuple[Tensor, Tensor]:
        with _without_tf32:
            return with_gradient(*arguments)

    return at_full_precision

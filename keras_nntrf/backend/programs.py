"""Compiling with XLA, at float32's full precision."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_nntrf import backend
from keras_nntrf.backend import Tensor


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _FullPrecision:
    """Turns TensorFlow's TF32 products off while any thread runs a program, and then back on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._was_enabled = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        import tensorflow as tf

        config = tf.config.experimental
        with self._lock:
            if self._users == 0:
                self._was_enabled = config.tensor_float_32_execution_enabled()
                config.enable_tensor_float_32_execution(False)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    config.enable_tensor_float_32_execution(self._was_enabled)


_full_precision = _FullPrecision()


class _TensorFlowProgram:
    """Traced once, even if several threads make the first call, and called with little overhead."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traced: Any = None
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        import tensorflow as tf

        flat = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(args)]
        with self._lock:
            if self._traced is None:
                self._traced = self._trace(keras.tree.map_structure(lambda _: 0, args), flat)
        # XLA reads the switch when it compiles, which is at the first call on each device.
        with _full_precision() if backend.has_accelerator() else contextlib.nullcontext():
            return tf.nest.pack_sequence_as(self._outputs, self._traced(*flat))

    def _trace(self, inputs: Any, flat: list[Tensor]) -> Any:
        import tensorflow as tf

        def on_leaves(*leaves: Tensor) -> list[Tensor]:
            outputs = self._function(*tf.nest.pack_sequence_as(inputs, leaves))
            self._outputs = keras.tree.map_structure(lambda _: 0, outputs)
            return list(tf.nest.flatten(outputs))

        return tf.function(on_leaves, jit_compile=True, autograph=False).get_concrete_function(
            *flat
        )


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of nested tensors with XLA, for the shapes of its first call."""
    if backend.on_tensorflow():
        return _TensorFlowProgram(function)
    if keras.backend.backend() != "jax":
        raise RuntimeError(
            "keras_nntrf trains on the TensorFlow and JAX backends, but Keras is using "
            f"{keras.backend.backend()!r}. Set KERAS_BACKEND before importing Keras."
        )
    import jax

    def at_full_precision(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args)

    return jax.jit(at_full_precision)


def compiled_per_shape(make: Callable[..., Callable[..., Any]]) -> Any:
    """Compile the function that `make` returns, once for each of the 32 latest arguments."""
    cached = functools.lru_cache(maxsize=32)(lambda *shape: compile_function(make(*shape)))
    lock = threading.Lock()  # or threads that start together would each compile their own

    def program(*shape: Any) -> Callable[..., Any]:
        with lock:
            return cached(*shape)

    return program

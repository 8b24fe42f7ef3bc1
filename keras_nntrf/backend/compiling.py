"""Compilation with Numba for the CPU, and with XLA for an accelerator.

Numba is imported only once something trains, so that loading and calling a layer stay quick.
"""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from keras_nntrf import backend
from keras_nntrf.backend import Tensor, parallel
from keras_nntrf.backend.parallel import SharedSetting

_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


def compiled(signature: Any, **options: Any) -> Callable[[Any], Any]:
    """Return a decorator that has Numba compile for `signature` now, or load from its cache."""
    import numba

    if getattr(numba.config, "DISABLE_JIT", False):
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but training a network needs Numba: as plain Python its "
            "loops would take hours. Unset it. Loading and calling layers works without it."
        )

    def decorate(function: Any) -> Any:
        # Numba writes its index before the code, and reuses the code's file name. After a failed
        # write it would load older code, unless each version has names of its own.
        source = Path(inspect.getfile(function)).read_bytes() + numba.__version__.encode()
        name = f"{function.__name__}_{hashlib.sha256(source).hexdigest()[:12]}"
        function.__qualname__ = name
        jit = functools.partial(numba.njit, **_OPTIONS, **options)
        for _ in range(2):
            try:
                return jit(signature, cache=True)(function)
            except Exception:  # a damaged file can raise anything
                with contextlib.suppress(RuntimeError, OSError):  # no cache folder is writable
                    folder = Path(str(jit(cache=True)(function).stats.cache_path))
                    for file in folder.glob(f"*.{name}-*"):
                        file.unlink()
        return jit(signature)(function)

    return decorate


def inner(**options: Any) -> Callable[[Any], Any]:
    """Return a Numba decorator for a function that only other compiled functions call."""
    import numba

    return numba.njit(**_OPTIONS, **_NO_WRAPPERS, **options)


def announced(verbose: int) -> contextlib.AbstractContextManager[Any]:
    """Return a scope that prints one notice if Numba compiles in it, unless `verbose` is 0."""
    if not verbose:
        return contextlib.nullcontext()
    from numba.core import event

    class Announcer(event.Listener):
        is_due = True

        def on_start(self, started: event.Event) -> None:
            if self.is_due:
                self.is_due = False
                print("Compiling keras_nntrf for this processor, once per install.", flush=True)

        def on_end(self, ended: event.Event) -> None:
            pass

    return event.install_listener("numba:compile", Announcer())


Device = Any  # a TensorFlow device name or a JAX device


def accelerator_in_use(device: Device = None) -> Device | None:
    """Return the accelerator that `device` names or this thread uses, or None for a CPU."""
    if not backend.has_accelerator():
        return None
    parallel.refuse_if_forked("Training with a GPU in sight")
    if backend.on_tensorflow():
        import tensorflow as tf

        name = device or tf.identity(0.0).device
        return None if tf.DeviceSpec.from_string(name).device_type == "CPU" else name
    import jax

    (device,) = jax.numpy.zeros(()).devices()
    return None if device.platform == "cpu" else device


def on_device(device: Device) -> contextlib.AbstractContextManager[Any]:
    """Return a scope that places computations on `device`. Each thread must enter its own."""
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
    """Compile `function` to give its value and its gradient for the first argument."""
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

"""Compiling for the processor with Numba, which is imported only once something trains."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


def compiled(signature: Any, **options: Any) -> Callable[[Any], Any]:
    """Compile a function now, for these types alone, or load it from Numba's cache."""
    import numba

    def decorate(function: Any) -> Any:
        jit = functools.partial(numba.njit, signature, **_OPTIONS, **options)
        try:
            return jit(cache=True)(function)
        except (RuntimeError, OSError):  # no folder takes the cache, so each process compiles
            return jit()(function)

    return decorate


def inner(**options: Any) -> Callable[[Any], Any]:
    """Mark a function that compiled code calls."""
    import numba

    return numba.njit(**_OPTIONS, **_NO_WRAPPERS, **options)


def load(verbose: int) -> None:
    """Get the training code ready. If that takes compiling, say so unless `verbose` is 0."""
    from numba.core import event

    class Announcer(event.Listener):
        is_due = bool(verbose)

        def on_start(self, started: event.Event) -> None:
            if self.is_due:
                self.is_due = False
                print("Compiling keras_nntrf for this processor, once per install.")

        def on_end(self, ended: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", Announcer()):
        importlib.import_module("keras_nntrf.method.descent")

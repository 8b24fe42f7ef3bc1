"""Warnings that name the user's call, and can be silenced in one thread.

`warnings.catch_warnings` changes the whole process, and two threads can leave its filter in place.
"""

import contextlib
import contextvars
import inspect
import threading
import traceback
import warnings
from collections.abc import Iterator

_IS_QUIET = contextvars.ContextVar("is_quiet", default=False)
_FILTERS = threading.RLock()
# Calls from users reach the package through these.
_LIBRARIES = {"contextlib", "functools", "jax", "joblib", "sklearn", "tensorflow", "torch"}
_LIBRARIES |= {"keras", "keras_nntrf", "keras_tuner"}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's calling line, unless this thread is silenced."""
    if _IS_QUIET.get():
        return
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    levels = (level for level, name in enumerate(packages, 1) if name not in _LIBRARIES)
    warnings.warn(message, category, stacklevel=next(levels, 1))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence this package's warnings in this thread, and in its `thread_map` threads."""
    token = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


@contextlib.contextmanager
def ignoring_library_warnings() -> Iterator[None]:
    """Ignore all warnings inside a short block, under a lock so that no filter stays behind."""
    with _FILTERS, warnings.catch_warnings(action="ignore"):
        yield

"""A forked process inherits the backend's state but not its threads, so its computing can hang."""

import functools
import os

from keras_nntrf import backend


@functools.cache
def note_use() -> int:
    """Remember the first process that gave the backend work."""
    return os.getpid()


def is_forked() -> bool:
    """Whether this process was forked after that."""
    return bool(note_use.cache_info().currsize) and note_use() != os.getpid()


def must_avoid_backend() -> bool:
    """Whether NumPy must compute. TensorFlow still holds and copies values, but JAX does not."""
    if not backend.on_tensorflow():
        refuse_if_forked("On JAX, every layer")
    return is_forked()


def refuse_if_forked(what: str) -> None:
    if is_forked():
        raise RuntimeError(
            f"{what} needs Keras's backend, which does not survive a fork once it has been used. "
            'Start the processes with `multiprocessing.get_context("spawn")`. On TensorFlow, '
            "adapting layers on arrays and calling them directly does work after a fork."
        )

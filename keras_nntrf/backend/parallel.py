"""Thread pools, limits on BLAS threads, and the detection of forked processes."""

import collections
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import joblib
import threadpoolctl

from keras_nntrf import backend

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 16

num_cores = functools.cache(joblib.cpu_count)


def thread_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    min_threads: int = 1,
    exact_threads: int = 0,
) -> Iterator[Result]:
    """Map `function` over `items` in threads, and keep the order so that sums are reproducible.

    Unlike `Executor.map`, this reads only a few items ahead, so `items` can be larger than memory.
    """
    if isinstance(items, list) and len(items) == 1:
        yield function(items[0])
        return
    # More threads than cores, so that five equal jobs on two cores end together.
    threads = exact_threads or max(min_threads, min(2 * num_cores() + 1, _MAX_THREADS))
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(contextvars.copy_context().run, function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class SharedSetting:
    """A process-wide setting, applied by the first thread to enter and undone by the last."""

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._change, self._undo = change, contextlib.ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()


@functools.cache
def _blas_libraries() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401 (loads the library that compiled code calls)

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@functools.cache
def blas_is_quick_on_small_matrices() -> bool:
    """Tell whether OpenBLAS has its fast code for small matrices, which needs AVX-512."""
    processors = {library.get("architecture") for library in _blas_libraries().info()}
    return bool(processors & {"SkylakeX", "Cooperlake", "SapphireRapids"})


def in_new_thread(function: Callable[[], Result]) -> Result:
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def _limiting_blas() -> Iterator[None]:
    # threadpoolctl lets no thread undo a limit while the thread that set it is alive.
    libraries = _blas_libraries()
    with contextlib.ExitStack() as undo:
        limit = in_new_thread(lambda: libraries.limit(limits=1))
        undo.callback(in_new_thread, limit.restore_original_limits)
        if any(library["num_threads"] > 1 for library in libraries.info()):
            # The caller has set a limit of its own, which only its thread can change.
            undo.callback(libraries.limit(limits=1).restore_original_limits)
        yield


# BLAS's own threads would compete with ours, and their number could change the rounding.
one_blas_thread = SharedSetting(_limiting_blas)


@functools.cache
def note_use() -> int:
    """Record and return the id of the first process that computed with Keras's backend.

    A process that is forked from it inherits the backend's state but not its threads, and can hang.
    """
    return os.getpid()


def is_forked() -> bool:
    """Tell whether this process was forked after Keras's backend had been used."""
    return bool(note_use.cache_info().currsize) and note_use() != os.getpid()


def must_avoid_backend() -> bool:
    """Tell whether a forked process must use NumPy, not TensorFlow. On other backends, raise."""
    if not backend.on_tensorflow():
        refuse_if_forked("On JAX and PyTorch, every layer")
    return is_forked()


def refuse_if_forked(what: str) -> None:
    if is_forked():
        raise RuntimeError(
            f"{what} needs Keras's backend, which does not survive a fork once it has been used. "
            'Start the processes with `multiprocessing.get_context("spawn")`. On TensorFlow, '
            "adapting layers on arrays and calling them directly does work after a fork."
        )

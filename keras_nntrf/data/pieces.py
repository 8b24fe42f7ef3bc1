"""Working a piece at a time, so that memory stays small."""

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from keras_nntrf.backend.programs import num_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 16
_CHUNK_CELLS = 2**18


def row_chunks(num_rows: int, width: int, cells: int = _CHUNK_CELLS) -> Iterator[slice]:
    """Slices of rows that keep temporary arrays small."""
    step = max(1, cells // width)
    return (slice(start, start + step) for start in range(0, num_rows, step))


def side_by_side(
    function: Callable[[int, Item], Result], items: Iterable[Item], min_threads: int = 1
) -> Iterator[Result]:
    """Results in order, so that sums repeat. Unlike `Executor.map`, it reads few items ahead."""
    # More threads than cores, since they also wait for the GIL and for the backend.
    threads = max(min_threads, min(2 * num_cores(), _MAX_THREADS))
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for index, item in enumerate(items):
            pending.append(pool.submit(function, index, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

"""Batches of any size as checked chunks of a bounded size, worked on side by side."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from keras_nntrf.backend.programs import num_cores
from keras_nntrf.data import columns, sources
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.fingerprints import row_hashes
from keras_nntrf.data.sources import Batch
from keras_nntrf.data.table import read_matrix
from keras_nntrf.data.targets import read_labels
from keras_nntrf.data.weights import read_sample_weights

MAX_ROWS = 2**16
_MAX_CELLS = 2**21
_MAX_THREADS = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Rows whose labels are checked, but not yet known to be classes or targets."""

    features: Features
    labels: columns.Column | None
    weights: np.ndarray

    def hashes(self) -> np.ndarray:
        labels = None if self.labels is None else self.labels.values
        return row_hashes(self.features.values, labels, self.weights)


@dataclasses.dataclass(frozen=True)
class Reader:
    """How a source's batches become chunks."""

    labelled: bool
    names: tuple[str, ...] | None = None

    def read(self, batch: Batch, start: int) -> Chunk:
        x, y, weights = batch
        with _counting_from(start):
            features, row_shape = read_matrix(read_features(x, self.names))
            labels = read_labels(y, row_shape) if self.labelled else None
            weights = read_sample_weights(weights, len(features.values))
        return Chunk(Features(features.values, features.names or self.names), labels, weights)

    def map(
        self,
        function: Callable[[int, Chunk], Result],
        batches: Iterable[Batch],
        max_rows: int | None = None,
        min_threads: int = 1,
    ) -> Iterator[Result]:
        """The function of each chunk's index and content."""

        def work(index: int, placed: tuple[Batch, int]) -> Result:
            return function(index, self.read(*placed))

        return side_by_side(work, _regrouped(batches, max_rows or MAX_ROWS), min_threads)


@contextlib.contextmanager
def _counting_from(start: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if start == 0:
            raise
        raise ValueError(f"In the chunk that starts at row {start:,}: {error}") from error


def rows_per_chunk(num_features: int) -> int:
    return int(np.clip(_MAX_CELLS // num_features, 1, MAX_ROWS))


def side_by_side(
    function: Callable[[int, Item], Result], items: Iterable[Item], min_threads: int = 1
) -> Iterator[Result]:
    """Results in order, so that sums repeat. Unlike `Executor.map`, it reads few items ahead."""
    threads = max(min_threads, min(num_cores(), _MAX_THREADS))
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for index, item in enumerate(items):
            pending.append(pool.submit(function, index, item))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _regrouped(batches: Iterable[Batch], max_rows: int) -> Iterator[tuple[Batch, int]]:
    """Large batches cut and small ones joined, each with the number of rows before it."""
    pending: list[Batch] = []
    start = count = 0
    for batch in batches:
        length, step = _checked_length(batch), _step(batch[0], max_rows)
        for first in range(0, length, step):
            size = min(step, length - first)
            if count + size > step:
                yield sources.join(pending), start
                pending, start, count = [], start + count, 0
            pending.append(tuple(_cut(part, slice(first, first + step)) for part in batch))
            count += size
    if pending:
        yield sources.join(pending), start


def _checked_length(batch: Batch) -> int:
    expected = sources.length(batch[0])
    for name, part in zip(("y", "sample_weight"), batch[1:], strict=True):
        if part is not None and sources.length(part) != expected:
            raise ValueError(
                f"`x` and `{name}` differ in length: {expected} and {sources.length(part)} rows."
            )
    return expected


def _step(x: Any, max_rows: int) -> int:
    """How many entries of the first axis make a chunk."""
    arrays = list(x.values()) if isinstance(x, dict) else [x]
    cells = sum(array[:1].size for array in arrays) or 1
    width = len(arrays) if len(arrays) > 1 else arrays[0].shape[-1] or 1
    return max(1, min(max_rows, rows_per_chunk(width)) // max(1, cells // width))


def _cut(part: Any, rows: slice) -> Any:
    if isinstance(part, dict):
        return {name: column[rows] for name, column in part.items()}
    if not isinstance(part, np.memmap):
        return None if part is None else part[rows]
    copy, mapping = np.array(part[rows]), part.base
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    # Pages once read would count as this process's memory. With mode "c" they hold its edits.
    if isinstance(mapping, mmap.mmap) and part.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
    return copy

"""Batches of any size as checked chunks of a bounded size."""

import contextlib
import dataclasses
import itertools
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from keras_nntrf.backend import sparse
from keras_nntrf.backend.threads import Result, side_by_side
from keras_nntrf.data import batches as parts
from keras_nntrf.data.batches import Batch, cut
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.hashing import row_hashes
from keras_nntrf.data.table import Table, read_matrix
from keras_nntrf.data.task import read_labels
from keras_nntrf.data.weights import read_sample_weights

MAX_ROWS = 2**16
_MAX_CELLS = 2**21


def hashes_of(chunk: Table) -> np.ndarray:
    return row_hashes(chunk.x, None if chunk.targets is None else chunk.y.values, chunk.weights)


@dataclasses.dataclass(frozen=True)
class Reader:
    """How a source's batches become chunks: tables whose targets are still `Undecided`."""

    labelled: bool
    names: tuple[str, ...] | None = None
    checked: bool = False  # by an earlier pass, whose fingerprint this one must match

    def read(self, pieces: list[Batch], start: int) -> Table:
        x, y, weights = parts.join(pieces)
        with _counting_from(start):
            if self.checked and type(x) is np.ndarray and x.dtype in (np.float32, np.float64):
                x = Features(x)
            features, row_shape = read_matrix(read_features(x, self.names))
            weights = read_sample_weights(weights, features.values.shape[0])
            features, labels = Features(features.values, features.names or self.names), None
            if self.labelled:
                labels, is_labelled = read_labels(y, row_shape, weights)
                if not is_labelled.all():
                    features, weights = features.take(is_labelled), weights[is_labelled]
        return Table(features, labels, weights)

    def map(
        self,
        function: Callable[[int, Table], Result],
        batches: Iterable[Batch],
        max_rows: int | None = None,
        min_threads: int = 1,
    ) -> Iterator[Result]:
        """The function of each chunk's index and content."""

        def work(item: tuple[int, tuple[list[Batch], int]]) -> list[Result]:
            index, (pieces, start) = item
            chunk = self.read(pieces, start)
            return [function(index, chunk)] if len(chunk) else []

        placed = enumerate(_regrouped(batches, max_rows or MAX_ROWS))
        return itertools.chain.from_iterable(side_by_side(work, placed, min_threads))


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


def _regrouped(batches: Iterable[Batch], max_rows: int) -> Iterator[tuple[list[Batch], int]]:
    """Each chunk's pieces of batches, with the number of rows before it."""
    pending: list[Batch] = []
    start = count = 0
    for batch in batches:
        length, step, first = _checked_length(batch), _step(batch[0], max_rows), 0
        if step < length < 2 * step:  # two halves, so that no small rest is left
            step = -(-length // 2)
        while first < length:
            rows = slice(first, min(length, first + max(1, step - count)))
            pending.append(tuple(_cut(part, rows) for part in batch))
            count, first = count + rows.stop - first, rows.stop
            # Half a chunk at the end of a batch goes alone, which saves copying it to fill it up.
            if count >= step or (first == length and 2 * count >= step):
                yield pending, start
                pending, start, count = [], start + count, 0
    if pending:
        yield pending, start


def _checked_length(batch: Batch) -> int:
    expected = parts.length(batch[0])
    for name, part in zip(("y", "sample_weight"), batch[1:], strict=True):
        if part is not None and parts.length(part) != expected:
            raise ValueError(
                f"`x` and `{name}` differ in length: {expected} and {parts.length(part)} rows."
            )
    return expected


def _step(x: Any, max_rows: int) -> int:
    """How many entries of the first axis make a chunk."""
    arrays = parts.arrays_in(x)
    if sparse.is_sparse(x):
        return min(max_rows, rows_per_chunk(1 + x.size // max(1, x.shape[0])))
    cells = sum(array[:1].size for array in arrays) or 1
    width = len(arrays) if len(arrays) > 1 or arrays[0].ndim == 1 else arrays[0].shape[-1] or 1
    return max(1, min(max_rows, rows_per_chunk(width)) // max(1, cells // width))


def _cut(part: Any, rows: slice) -> Any:
    if not isinstance(part, np.memmap):
        return cut(part, rows)
    copy, mapping = np.array(part[rows]), part.base
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    # Pages once read would count as this process's memory. With mode "c" they hold its edits.
    if isinstance(mapping, mmap.mmap) and part.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
    return copy

"""Rows in chunks: data that exceeds the memory budget, or is spread over devices and workers.

A `Reader` regroups a source's batches into chunks of a bounded size and checks each. A `Stream`
makes such a pass whenever it is asked for something, and verifies that the data has not changed.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from keras_nntrf.backend import sparse
from keras_nntrf.backend.distribute import Team
from keras_nntrf.backend.parallel import Result, thread_map
from keras_nntrf.data import sources
from keras_nntrf.data.hashing import fingerprint, row_hashes
from keras_nntrf.data.moments import Moments, Summary
from keras_nntrf.data.sources import Batch, cut, finishing_pass_on_error
from keras_nntrf.data.table import Caps, Table, read_matrix, read_numeric
from keras_nntrf.data.targets import Classes, RawLabels, Targets, read_labels, read_sample_weights

MAX_ROWS = 2**16
_MAX_CELLS = 2**21


def chunk_hashes(chunk: Table) -> np.ndarray:
    return row_hashes(chunk.x, None if chunk.targets is None else chunk.y.values, chunk.weights)


@dataclasses.dataclass(frozen=True)
class Reader:
    """A converter of a dataset's batches to checked tables of bounded size, with raw labels."""

    labelled: bool
    names: tuple[str, ...] | None = None
    checked: bool = False  # whether an earlier pass has checked these rows

    def read(self, pieces: list[Batch], start: int) -> Table:
        x, y, weights = sources.join(pieces)
        with _counting_from(start):
            if self.checked and type(x) is np.ndarray and x.dtype in (np.float32, np.float64):
                x = Table(x, None, np.ones(math.prod(x.shape[:-1])))
            chunk, row_shape = read_matrix(read_numeric(x, self.names))
            weights = read_sample_weights(weights, len(chunk))
            numbers = start * math.prod(row_shape[1:]) + np.arange(len(chunk))
            chunk = Table(chunk.x, None, weights, chunk.names or self.names, row_numbers=numbers)
            if not self.labelled:
                return chunk
            labels, is_labelled = read_labels(y, row_shape, weights)
        return (chunk if is_labelled.all() else chunk.take(is_labelled)).replace(targets=labels)

    def map(
        self,
        function: Callable[[int, Table], Result],
        batches: Iterable[Batch],
        max_rows: int | None = None,
        min_threads: int = 1,
    ) -> Iterator[Result]:
        """Regroup `batches` into chunks, and yield `function(index, chunk)` for each."""

        def work(item: tuple[int, tuple[list[Batch], int]]) -> list[Result]:
            index, (pieces, start) = item
            chunk = self.read(pieces, start)
            return [function(index, chunk)] if len(chunk) else []

        placed = enumerate(_regrouped(batches, max_rows or MAX_ROWS))
        return itertools.chain.from_iterable(thread_map(work, placed, min_threads))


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
    """Yield the slices of batches that make up each chunk, with the number of rows before it."""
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
            # Half a chunk at the end of a batch is yielded alone, since filling it would copy it.
            if count >= step or (first == length and 2 * count >= step):
                yield pending, start
                pending, start, count = [], start + count, 0
    if pending:
        yield pending, start


def _checked_length(batch: Batch) -> int:
    expected = sources.length(batch[0])
    for name, part in zip(("y", "sample_weight"), batch[1:], strict=True):
        if part is not None and sources.length(part) != expected:
            raise ValueError(
                f"`x` and `{name}` differ in length: {expected} and {sources.length(part)} rows."
            )
    return expected


def _step(x: Any, max_rows: int) -> int:
    """Return how many entries along the first axis of `x` to read at a time, to bound memory."""
    arrays = sources.arrays_in(x)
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
    # Release the pages that were read. In mode "c" they must stay, as they hold the user's edits.
    if isinstance(mapping, mmap.mmap) and part.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
    return copy


@dataclasses.dataclass(frozen=True)
class Shard:
    """One worker process's part of the data in a distributed or streamed training."""

    batches: Iterable[Batch]
    reader: Reader
    fingerprint: np.ndarray
    budget: int  # in bytes
    fits: bool  # whether the rows fit in the budget
    copies: int = 1  # workers that were given these same rows, and divide them
    copy: int = 0  # this worker's index among the sharing workers


@dataclasses.dataclass(frozen=True)
class Stream:
    """Training rows that are read in chunks. `prototype` is an empty table of the same layout."""

    shard: Shard
    team: Team
    prototype: Table
    summary: Summary  # of all workers' rows
    classes: np.ndarray | None  # every label that occurs
    class_factors: np.ndarray | None
    present: np.ndarray | None  # the classes that have weight
    caps: Caps = dataclasses.field(default_factory=Caps)
    table: Table | None = None  # the same rows, if they are in memory or mapped into it

    @property
    def chunk_rows(self) -> int:
        """The rows per streamed chunk, chosen so that each device gets about as many chunks."""
        num_rows, devices = max(1, int(self.shard.fingerprint[0])), len(self.team.devices)
        width = 1 if self.prototype.is_sparse else self.prototype.x.shape[1]
        rounds = -(-num_rows // (devices * rows_per_chunk(width)))
        return -(-num_rows // (devices * rounds))

    def map(self, function: Callable[[int, Table], Result]) -> Iterator[Result]:
        """Pass once over this worker's rows, and yield `function(index, chunk)` per chunk."""
        shard, seen = self.shard, np.zeros_like(self.shard.fingerprint)

        def work(index: int, chunk: Table) -> tuple[np.ndarray, list[Result]]:
            hashes = chunk_hashes(chunk)
            # Workers with the same rows divide them by hash, since each may shuffle differently.
            table = self._to_table(chunk, shard.copies == 1 or hashes % shard.copies == shard.copy)
            return fingerprint(hashes), [function(index, table)] if len(table) else []

        devices = len(self.team.devices)
        with finishing_pass_on_error(shard.batches):
            for sums, results in shard.reader.map(work, shard.batches, self.chunk_rows, devices):
                seen += sums
                if seen[0] > shard.fingerprint[0]:
                    raise _changed(f"it had {shard.fingerprint[0]:,} rows, and now has more")
                yield from results
        if seen[0] < shard.fingerprint[0]:
            raise _changed(f"it had {shard.fingerprint[0]:,} rows, and now has {seen[0]:,}")
        if (seen != shard.fingerprint).any():
            raise _changed("its values, labels or weights are not the same")

    def _to_table(self, chunk: Table, mine: np.ndarray | bool) -> Table:
        if chunk.x.shape[1] != self.prototype.x.shape[1]:
            raise _changed("it has another number of columns")
        labels, wanted, weights = chunk.targets, self.prototype.targets, chunk.weights * mine
        targets: Targets | None = None
        if isinstance(labels, RawLabels) and self.classes is not None:
            assert self.class_factors is not None
            found = labels.as_classes().among(self.classes)
            if (found.values < 0).any():
                raise _changed("it has a new label")
            weights = weights * self.class_factors[found.values]
            targets = found.among(wanted.classes) if isinstance(wanted, Classes) else None
        elif isinstance(labels, RawLabels):
            targets = labels.as_numbers()
        table = chunk.replace(targets=targets, weights=weights, counts=chunk.observations)
        return table.without_weightless_rows().with_caps(self.caps)

    def total(
        self, function: Callable[[Table], np.ndarray], combine: Any = np.add, width: int = 1
    ) -> np.ndarray:
        """Reduce `function(chunk)` with `combine` over all chunks of all workers."""

        def on_this_worker() -> list[np.ndarray]:
            total: list[np.ndarray] = []  # stays empty on a worker without rows
            for part in self.map(lambda _, table: table.total(function, combine, width)):
                total = [functools.reduce(combine, total, part)]
            return total

        parts = [np.array(part) for found in self.team.gather(on_this_worker) for part in found]
        return functools.reduce(combine, parts)

    @functools.cached_property
    def class_sizes(self) -> np.ndarray:
        return self.total(lambda chunk: chunk.class_sizes)

    def with_caps(self, caps: Caps) -> "Stream":
        """Return the stream with outliers capped, taking one pass to update its statistics."""
        capped = dataclasses.replace(self, caps=caps)
        summary, num_columns = self.summary, self.prototype.x.shape[1]

        def on_chunk(chunk: Table) -> np.ndarray:
            parts = [chunk.x] if caps.targets is None else [chunk.x, chunk.y.values]
            return np.hstack([Moments.of(part, chunk.weights) for part in parts])

        total = capped.total(on_chunk, Moments.add_arrays)
        targets = summary.targets if caps.targets is None else Moments(*total[:, num_columns:])
        summary = summary._replace(columns=Moments(*total[:, :num_columns]), targets=targets)
        return dataclasses.replace(capped, summary=summary)

    def with_classes(self, classes: np.ndarray) -> "Stream":
        return dataclasses.replace(self, prototype=self.prototype.with_classes(classes))

    def of_this_worker(self) -> "Stream":
        """Return a stream of this worker's rows alone, which does not wait for other workers."""
        return dataclasses.replace(self, team=Team())

    def without_absent_classes(self) -> "Stream":
        return self if self.present is None else self.with_classes(self.present)


Rows = Table | Stream


def _changed(how: str) -> ValueError:
    return ValueError(
        f"The data changed between passes: {how}. Every pass must give the same rows, in any "
        "order. Remove random augmentation, and any `take`, `shard`, `steps` or `drop_remainder` "
        "after a shuffle. Or call `.cache(filename)` on the dataset."
    )

"""Reading a `tf.data.Dataset` or `PyDataset`, always x and y together so that they stay aligned."""

import collections
import contextlib
import copy
import itertools
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_nntrf import settings
from keras_nntrf.backend import datasets
from keras_nntrf.backend.team import Team, current_strategy
from keras_nntrf.backend.threads import side_by_side
from keras_nntrf.data import columns
from keras_nntrf.data.batches import Batch, join, length, num_bytes, read_part

DEFAULT_MEMORY_BUDGET = 2 * 2**30

# A generator may be endless. Past these counts it is taken to be.
MAX_UNCOUNTED_BATCHES = 100_000
MAX_UNCOUNTED_SINGLE_ROWS = 1_000_000
MAX_UNCOUNTED_BYTES = 8 * 2**30
_ROWS_PER_READ = 1000


def checked_budget(memory_budget: Any) -> int:
    return settings.optional_count("memory_budget", memory_budget) or DEFAULT_MEMORY_BUDGET


class DatasetBatches:
    """A dataset's batches as arrays, read anew by every loop."""

    def __init__(self, source: Any, steps: int | None) -> None:
        self._source, self._steps = source, steps
        self._is_tf = datasets.is_dataset(source)
        self.is_distributed = self._is_tf and datasets.is_distributed(source)
        self.unread: Iterator[Any] = iter(())  # the rest of the latest pass
        self._single = self._is_tf and datasets.yields_single_rows(source)
        self._ends = steps is not None or (
            datasets.ends(source) if self._is_tf else source.num_batches is not None
        )
        self._tuples_are_columns: bool | None = self._is_tf or None  # None until a batch shows
        # A generator or a PyDataset may hand out the same buffer again.
        self._copies = not (self._is_tf and self._ends and steps is None)
        if self._ends is False:
            raise ValueError("The dataset is endless. Pass `steps`, the number of batches to read.")
        if not self._is_tf:
            source.on_epoch_begin()

    def end_epoch(self, is_streamed: bool) -> None:
        """Tell a `PyDataset` that it has been read, unless its rows must stay as they are."""
        if self._is_tf:
            return
        if not is_streamed:
            self._source.on_epoch_end()
        elif type(self._source).on_epoch_end is not keras.utils.PyDataset.on_epoch_end:
            warnings.warn(
                "The `PyDataset`'s `on_epoch_end` is not called while it is streamed, since every "
                "pass must give the same rows.",
                stacklevel=2,
            )

    def _batches(self) -> Iterator[Batch]:
        source = self._source
        if self._is_tf:
            regroup = _ROWS_PER_READ if self._single else None
            self.unread = datasets.elements(source, self._steps, regroup)
            return map(self._to_batch, self.unread)

        def read(index: int) -> Batch:
            return self._to_batch(source[index])

        indices = itertools.islice(
            itertools.islice(itertools.count(), source.num_batches), self._steps
        )
        if source.workers > 1 and source.use_multiprocessing:
            message = "The `PyDataset` is read in this process: `use_multiprocessing` is not used."
            warnings.warn(message, stacklevel=2)
        elif source.workers > 1:
            return side_by_side(read, indices, exact_threads=source.workers)
        return map(read, indices)

    def __iter__(self) -> Iterator[Batch]:
        singles = MAX_UNCOUNTED_SINGLE_ROWS // _ROWS_PER_READ
        limit, num_rows, size = singles if self._single else MAX_UNCOUNTED_BATCHES, 0, 0
        max_size = math.inf if self.is_distributed else MAX_UNCOUNTED_BYTES
        spent, self.unread = [self.unread], iter(())
        # Freeing an iterator waits for its autotuner to wake, which can take half a pass.
        threading.Thread(target=spent.clear).start()
        for index, batch in enumerate(self._batches()):
            if not self._ends and (index == limit or size > max_size):
                raise ValueError(
                    "The dataset has no known length and looks endless: it had not ended after "
                    f"{num_rows:,} rows. Pass `steps`, the most elements to read."
                )
            num_rows, size = num_rows + length(batch[0]), size + num_bytes(batch)
            if length(batch[0]):
                yield batch

    def _to_batch(self, element: Any) -> Batch:
        if not isinstance(element, tuple | list):
            element = (element,)
        if len(element) > 3:
            raise ValueError(
                "A dataset must yield `x`, `(x, y)` or `(x, y, weight)`. "
                f"Received {len(element)} parts."
            )
        x, y, weights = keras.utils.unpack_x_y_sample_weight(element)
        if isinstance(x, tuple) and self._are_columns(x, y):
            x = _stacked(x)
        if isinstance(y, tuple) and self._is_tf:
            y = _stacked(y)
        batch = tuple(read_part(part, "The dataset") for part in (x, y, weights))
        batch = copy.deepcopy(batch) if self._copies else batch
        if self._is_tf and isinstance(batch[0], np.ndarray) and batch[0].ndim == 1:
            # A single row, from a generator that declares no shapes.
            return tuple(None if part is None else part[None] for part in batch)
        return batch

    def _are_columns(self, x: tuple[Any, ...], y: Any) -> bool:
        """Whether a tuple holds columns, as in `tf.data`. In a `PyDataset` it could hold rows."""
        if self._tuples_are_columns is None:
            num_rows = length(read_part(y, "The dataset"))
            if y is None or np.shape(x[0])[:1] == (len(x),):
                raise ValueError(
                    "The `PyDataset` gives a tuple that could hold rows or columns. Return an "
                    "array of shape (rows, columns), or a dict of columns."
                )
            self._tuples_are_columns = len(x) != num_rows
        return self._tuples_are_columns


def _stacked(parts: tuple[Any, ...]) -> np.ndarray:
    read = columns.read_columns({str(index): part for index, part in enumerate(parts)})
    if read[0].values.ndim > 1:
        raise ValueError("The dataset gives a tuple of matrices. Concatenate them into one.")
    return np.stack([column.values for column in read], axis=-1)


@contextlib.contextmanager
def in_step(source: Any) -> Iterator[None]:
    """Workers read a distributed dataset together, so one that fails must still finish the pass."""
    try:
        yield
    except Exception:
        if isinstance(source, DatasetBatches) and source.is_distributed:
            collections.deque(itertools.islice(source.unread, MAX_UNCOUNTED_BATCHES), maxlen=0)
        raise


def open_dataset(x: Any, y: Any, sample_weight: Any, steps: Any) -> DatasetBatches | None:
    """None if `x` is no dataset."""
    columns.warn_of_other_order(x, y=y, sample_weight=sample_weight)
    steps = settings.optional_count("steps", steps)
    if not (datasets.is_dataset(x) or isinstance(x, keras.utils.PyDataset)):
        if steps is not None:
            raise ValueError("`steps` applies to datasets only. Slice `x` and `y` instead.")
        return None
    if y is not None or sample_weight is not None:
        raise ValueError(
            "With a dataset, labels and weights must come in its elements, as `(x, y)` or "
            "`(x, y, weight)`. Passed separately they could not be matched to its rows."
        )
    return DatasetBatches(x, steps)


def read_ahead(source: DatasetBatches, budget: int) -> list[Batch] | Iterator[Batch]:
    """All batches in a list if they fit. Otherwise an iterator that goes on with the same pass."""
    rest, size = iter(source), 0
    held: collections.deque[Batch] = collections.deque()
    for batch in rest:
        held.append(batch)
        size += num_bytes(batch)
        if size > budget:
            source.end_epoch(is_streamed=True)
            return itertools.chain((held.popleft() for _ in range(len(held))), rest)
    source.end_epoch(is_streamed=False)
    return list(held)


def read_source(
    x: Any, y: Any, sample_weight: Any, steps: int | None, memory_budget: int | None = None
) -> Batch:
    """`(x, y, sample_weight)` for code that holds all rows. Only a dataset is changed."""
    budget, source = checked_budget(memory_budget), open_dataset(x, y, sample_weight, steps)
    if Team(current_strategy()).size > 1:
        raise ValueError(
            "This needs all rows in one process, so it cannot run under a multi-worker strategy. "
            "Create and run it outside the strategy's scope, on the same rows in each worker."
        )
    if source is None and not (isinstance(x, np.memmap) and num_bytes(x) > budget):
        return x, y, sample_weight
    batches = None if source is None else read_ahead(source, budget)
    if not isinstance(batches, list):
        raise ValueError(
            f"The data exceeds the memory budget of {budget:,} bytes, and this must hold all its "
            "rows. Pass a sample of them, or arrays that are in memory. `NNTrfLayer.adapt` and "
            "`fit_with_restarts` can stream the whole."
        )
    return join(batches)

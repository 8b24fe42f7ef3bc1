"""Reading a `tf.data.Dataset` or `PyDataset`, always x and y together so that they stay aligned."""

import collections
import contextlib
import copy
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf import settings
from keras_nntrf.backend import datasets
from keras_nntrf.backend.team import Team, current_strategy
from keras_nntrf.data import columns

DEFAULT_MEMORY_BUDGET = 2 * 2**30

# A generator may be endless. Past these counts it is taken to be.
MAX_UNCOUNTED_BATCHES = 100_000
MAX_UNCOUNTED_SINGLE_ROWS = 1_000_000
MAX_UNCOUNTED_BYTES = 8 * 2**30
_ROWS_PER_READ = 1000

Batch = tuple[Any, ...]  # x, y and weights: each None, an array or a dict of arrays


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
        # A generator or a PyDataset may hand out the same buffer again.
        self._copies = not (self._is_tf and self._ends and steps is None)
        if self._ends is False:
            raise ValueError("The dataset is endless. Pass `steps`, the number of batches to read.")

    def _elements(self) -> Iterator[Any]:
        if self._is_tf:
            regroup = _ROWS_PER_READ if self._single else None
            return datasets.elements(self._source, self._steps, regroup)
        indices = itertools.islice(itertools.count(), self._source.num_batches)
        return map(self._source.__getitem__, itertools.islice(indices, self._steps))

    def __iter__(self) -> Iterator[Batch]:
        singles = MAX_UNCOUNTED_SINGLE_ROWS // _ROWS_PER_READ
        limit, num_rows, size = singles if self._single else MAX_UNCOUNTED_BATCHES, 0, 0
        max_size = math.inf if self.is_distributed else MAX_UNCOUNTED_BYTES
        spent, self.unread = [self.unread], self._elements()
        # Freeing an iterator waits for its autotuner to wake, which can take half a pass.
        threading.Thread(target=spent.clear).start()
        for index, element in enumerate(self.unread):
            if not self._ends and (index == limit or size > max_size):
                raise ValueError(
                    "The dataset has no known length and looks endless: it had not ended after "
                    f"{num_rows:,} rows. Pass `steps`, the most elements to read."
                )
            batch = self._to_batch(element)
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
        batch = tuple(map(_to_arrays, keras.utils.unpack_x_y_sample_weight(element)))
        batch = copy.deepcopy(batch) if self._copies else batch
        if self._is_tf and isinstance(batch[0], np.ndarray) and batch[0].ndim == 1:
            # A single row, from a generator that declares no shapes.
            return tuple(None if part is None else part[None] for part in batch)
        return batch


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


def read_ahead(source: Iterable[Batch], budget: int) -> list[Batch] | Iterator[Batch]:
    """All batches in a list if they fit. Otherwise an iterator that goes on with the same pass."""
    rest, size = iter(source), 0
    held: collections.deque[Batch] = collections.deque()
    for batch in rest:
        held.append(batch)
        size += num_bytes(batch)
        if size > budget:
            return itertools.chain((held.popleft() for _ in range(len(held))), rest)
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


def _to_arrays(part: Any) -> Any:
    if part is None:
        return None
    named = columns.named_parts(part)
    if named is None:
        return np.atleast_1d(columns.to_array(part, "The dataset"))
    return {
        name: np.atleast_1d(columns.read_column(name, value).values)
        for name, value in named.items()
    }


def length(part: Any) -> int:
    return len(next(iter(part.values()), ()) if isinstance(part, dict) else part)


def num_bytes(part: Any) -> int:
    """The size of arrays, with narrow types counted as the float32 that they become."""
    if isinstance(part, dict | tuple):
        return sum(map(num_bytes, part.values() if isinstance(part, dict) else part))
    return 0 if part is None else part.size * max(4, part.itemsize)


def join(batches: Sequence[Batch]) -> Batch:
    if not batches:
        raise ValueError("The dataset has no rows.")
    return batches[0] if len(batches) == 1 else tuple(map(_join, zip(*batches, strict=True)))


def _join(parts: Any) -> Any:
    if parts[0] is None:
        return None
    if isinstance(parts[0], dict):
        picked = [columns.pick(part, list(parts[0])) for part in parts]
        return {name: _join([part[name] for part in picked]) for name in parts[0]}
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) > 1:
        raise ValueError(f"The dataset's rows differ in shape: {columns.listing(sorted(shapes))}.")
    return np.concatenate(parts)

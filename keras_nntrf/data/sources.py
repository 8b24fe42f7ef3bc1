"""Reading, slicing and joining of batches from a `tf.data.Dataset`, `PyDataset` or `DataLoader`.

A batch is `(x, y, weights)` as the user gave it, not yet checked. Each part is None, an array, a
sparse matrix, a column or a dict of columns. The three are always read together, because a
shuffled dataset would misalign them in separate passes.
"""

import collections
import contextlib
import copy
import dataclasses
import itertools
import math
import pickle
import re
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.sparse

from keras_nntrf.backend import is_torch_tensor, parallel, sparse
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.distribute import Team, current_strategy
from keras_nntrf.backend.parallel import thread_map
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import checks, columns

Batch = tuple[Any, ...]


def read_part(given: Any, what: str) -> Any:
    """Read `x`, `y` or the weights in a form that keeps names and types when sliced or joined."""
    if given is None:
        return None
    if sparse.is_sparse(given):
        return sparse.to_csr(given)
    if (named := columns.named_parts(given)) is not None:
        return {name: _read_column(name, value) for name, value in named.items()}
    if columns.is_series(given):
        return columns.read_column(what, given)
    return np.atleast_1d(columns.to_array(given, what))


def _read_column(name: str, value: Any) -> columns.Column:
    column = columns.read_column(name, value)
    return dataclasses.replace(column, values=np.atleast_1d(column.values))


def arrays_in(part: Any) -> list[Any]:
    if isinstance(part, dict | tuple):
        pieces = part.values() if isinstance(part, dict) else part
        return [array for piece in pieces for array in arrays_in(piece)]
    return [] if part is None else [part.values if isinstance(part, columns.Column) else part]


def length(part: Any) -> int:
    return next((array.shape[0] for array in arrays_in(part)), 0)


def num_bytes(part: Any) -> int:
    """Estimate the bytes of a batch's arrays: 4 or more per value, plus 4 per sparse index."""
    return sum(
        array.size * (max(4, array.dtype.itemsize) + 4 * sparse.is_sparse(array))
        for array in arrays_in(part)
    )


def cut(part: Any, rows: np.ndarray | slice) -> Any:
    if isinstance(part, dict):
        return {name: cut(piece, rows) for name, piece in part.items()}
    if isinstance(part, tuple):
        return tuple(cut(piece, rows) for piece in part)
    if isinstance(part, columns.Column):
        return part.take(rows)
    return None if part is None else part[rows]


def join(batches: Sequence[Batch]) -> Batch:
    if not batches:
        raise ValueError("The dataset has no rows.")
    return batches[0] if len(batches) == 1 else tuple(map(_join, zip(*batches, strict=True)))


def _join(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, dict):
        picked = [columns.pick(part, list(first)) for part in parts]
        return {name: _join([part[name] for part in picked]) for name in first}
    arrays = arrays_in(tuple(parts))
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) > 1:
        raise ValueError(f"The dataset's rows differ in shape: {columns.listing(sorted(shapes))}.")
    if any(map(sparse.is_sparse, arrays)):
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, arrays)), format="csr")
    if not isinstance(first, columns.Column):
        return np.concatenate(arrays)
    if first.kind == "vector":
        return dataclasses.replace(first, values=np.concatenate(arrays))
    joined = columns.read_column(first.name, np.concatenate(arrays))
    return dataclasses.replace(first, values=joined.values, kind=joined.kind)


_KEEPS_ENDLESS = (
    "(Parallel|Padded|Flat)?"
    "(Batch|Filter|Interleave|Map|Options|Prefetch|Repeat|Shuffle|Skip|Unbatch)Dataset"
)
_MAY_BE_ENDLESS = "(Generator|Repeat|ShuffleAndRepeat|Random|DataService)Dataset"


def is_dataset(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.data.Dataset | tf.distribute.DistributedDataset)


def is_loader(value: Any) -> bool:
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(value, module.DataLoader)


def has_batches(value: Any) -> bool:
    return is_dataset(value) or is_loader(value) or isinstance(value, keras.utils.PyDataset)


def is_distributed(dataset: Any) -> bool:
    return not isinstance(dataset, sys.modules["tensorflow"].data.Dataset)


def ends(dataset: Any) -> bool | None:
    """Tell whether a `tf.data` dataset is finite, or return None if only reading it can tell."""
    import tensorflow as tf

    length = int((dataset.cardinality or -2) if is_distributed(dataset) else dataset.cardinality())
    if length != tf.data.UNKNOWN_CARDINALITY:
        return length != tf.data.INFINITE_CARDINALITY
    if is_distributed(dataset):
        return None
    # Files, and steps such as `filter`, have no known length. Counting could not tell large files
    # from an endless `repeat`, but the dataset's graph shows which it is.
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
        )
    except tf.errors.OpError:  # not every source can be written as a graph
        return None
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    if not graph.node:  # its data is beyond the 2 GB that a graph can hold
        return None
    nodes = {node.name: node for node in graph.node}
    node = next(node for node in nodes.values() if node.op == "_Retval")
    while re.match(_KEEPS_ENDLESS, (node := nodes[node.input[0].split(":")[0]]).op):
        if (
            node.op == "RepeatDataset"
            and tf.make_ndarray(nodes[node.input[1]].attr["value"].tensor) < 0
        ):
            return False
    every = itertools.chain(graph.node, *(function.node_def for function in graph.library.function))
    return None if any(re.match(_MAY_BE_ENDLESS, node.op) for node in every) else True


def yields_single_rows(dataset: Any) -> bool:
    if is_distributed(dataset):
        return False
    spec = dataset.element_spec
    features = spec[0] if isinstance(spec, tuple) else spec
    if isinstance(features, dict | tuple):
        return any(column.shape.rank == 0 for column in keras.tree.flatten(features))
    return getattr(getattr(features, "shape", None), "rank", None) == 1


def elements(dataset: Any, steps: int | None, regroup: int | None) -> Iterator[Any]:
    """Iterate over a `tf.data` dataset's first `steps` elements, batched by `regroup` if set."""
    import tensorflow as tf

    parallel.refuse_if_forked("Reading a `tf.data.Dataset`")
    if is_distributed(dataset):
        if not tf.distribute.has_strategy():
            raise ValueError("A distributed dataset needs the scope of the strategy that made it.")
        local = tf.distribute.get_strategy().experimental_local_results
        return itertools.chain.from_iterable(map(local, itertools.islice(dataset, steps)))
    if steps is not None:
        dataset = dataset.take(steps)
    return iter(dataset.batch(regroup) if regroup else dataset)


DEFAULT_MEMORY_BUDGET = 2 * 2**30

# A generator may be endless. Past these counts it is taken to be.
MAX_UNCOUNTED_BATCHES = 100_000
MAX_UNCOUNTED_SINGLE_ROWS = 1_000_000
MAX_UNCOUNTED_BYTES = 8 * 2**30
_ROWS_PER_READ = 1000


class Source(NamedTuple):
    """A user's features, labels, weights and reading options for a fit, not yet read."""

    x: Any
    y: Any = None
    sample_weight: Any = None
    class_weight: Any = None
    steps: int | None = None
    memory_budget: int | None = None
    groups: Any = None
    cv: Any = None

    @property
    def budget(self) -> int:
        return checks.optional_count("memory_budget", self.memory_budget) or DEFAULT_MEMORY_BUDGET

    def holding(self, batch: Batch) -> "Source":
        """Return the fit's arguments with their dataset replaced by `batch`, its loaded rows."""
        x, y, weights = batch
        if isinstance(y, np.ndarray) and y.dtype == object:  # TensorFlow has made bytes of text
            y = dataclasses.replace(columns.read_column("y", y), given_as=None)
        return self._replace(x=x, y=y, sample_weight=weights, steps=None)


class ChunkedInputs:
    """Raw features that are too large for memory, read as chunks in a repeatable order."""

    _ROWS_PER_CHUNK = 20_000

    def __init__(self, chunks: Callable[[], Iterator[Any]]) -> None:
        self.chunks = chunks

    @classmethod
    def of(cls, x: Any) -> "ChunkedInputs":
        return cls(lambda: (cut(x, s) for s in row_chunks(length(x), 1, cls._ROWS_PER_CHUNK)))

    @classmethod
    def spool(cls, batches: Iterable[Batch]) -> Batch:
        """Copy a dataset's `x` to a temporary file, since its order may change at each reading."""
        file, labels = tempfile.TemporaryFile(), []  # noqa: SIM115 (it lives as long as the result)
        for x, y, weights in batches:
            pickle.dump(x, file)
            labels.append((y, weights))
        batches_per_chunk = max(1, cls._ROWS_PER_CHUNK // length(x))

        def chunks() -> Iterator[Any]:
            file.seek(0)
            saved = ((pickle.load(file),) for _ in labels)
            while group := list(itertools.islice(saved, batches_per_chunk)):
                yield join(group)[0]

        weakref.finalize(chunks, file.close)
        return cls(chunks), *join(labels)

    def masked_chunks(self, mask: np.ndarray) -> Iterator[Any]:
        start = 0
        for x in self.chunks():
            yield cut(x, np.flatnonzero(mask[start : start + length(x)]))
            start += length(x)

    def __getitem__(self, mask: np.ndarray) -> Any:
        return join([(x,) for x in self.masked_chunks(mask)])[0]


class DatasetBatches:
    """A dataset's batches as arrays, read anew by every loop."""

    def __init__(self, source: Any, steps: int | None) -> None:
        self._source, self._steps = source, steps
        self._is_tf, self._is_keras = is_dataset(source), isinstance(source, keras.utils.PyDataset)
        self.is_distributed = self._is_tf and is_distributed(source)
        self.unread: Iterator[Any] = iter(())  # the rest of the latest pass
        self._single = self._is_tf and yields_single_rows(source)
        self._ends = steps is not None or self._has_an_end()
        self._tuples_are_columns: bool | None = self._is_tf or None  # None until a batch shows
        # A generator or a PyDataset may hand out the same buffer again.
        self._copies = not (self._is_tf and self._ends and steps is None)
        if self._ends is False:
            raise ValueError("The dataset is endless. Pass `steps`, the number of batches to read.")
        if self._is_keras:
            source.on_epoch_begin()

    def _has_an_end(self) -> bool | None:
        if self._is_tf:
            return ends(self._source)
        if self._is_keras:
            return self._source.num_batches is not None
        return hasattr(self._source.dataset, "__len__") or None

    def end_epoch(self, is_streamed: bool) -> None:
        """Call a `PyDataset`'s `on_epoch_end`, unless it is streamed and must not change."""
        if not self._is_keras:
            return
        if not is_streamed:
            self._source.on_epoch_end()
        elif type(self._source).on_epoch_end is not keras.utils.PyDataset.on_epoch_end:
            warn(
                "The `PyDataset`'s `on_epoch_end` is not called while it is streamed, since every "
                "pass must give the same rows."
            )

    def _batches(self) -> Iterator[Batch]:
        source = self._source
        if self._is_tf:
            regroup = _ROWS_PER_READ if self._single else None
            self.unread = elements(source, self._steps, regroup)
            return map(self._to_batch, self.unread)
        if not self._is_keras:
            return map(self._to_batch, itertools.islice(source, self._steps))

        def read(index: int) -> Batch:
            return self._to_batch(source[index])

        all_indices = itertools.islice(itertools.count(), source.num_batches)
        indices = itertools.islice(all_indices, self._steps)
        if source.workers > 1 and source.use_multiprocessing:
            message = "The `PyDataset` is read in this process: `use_multiprocessing` is not used."
            warn(message)
        elif source.workers > 1:
            return thread_map(read, indices, exact_threads=source.workers)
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
        if is_loader(self._source) and _collates_by_default(self._source):
            x, y = map(_uncollated, (x, y))
        if isinstance(x, tuple) and self._are_columns(x, y):
            x = _stacked(x)
        if isinstance(y, tuple) and self._is_tf:
            y = _stacked(y)
        batch = tuple(read_part(part, "The dataset") for part in (x, y, weights))
        batch = copy.deepcopy(batch) if self._copies else batch
        if not self._is_keras and isinstance(batch[0], np.ndarray) and batch[0].ndim == 1:
            # A single row, from a generator that declares no shapes or a loader without batches.
            return tuple(None if part is None else part[None] for part in batch)
        return batch

    def _are_columns(self, x: tuple[Any, ...], y: Any) -> bool:
        """Tell whether the tuple `x` holds columns, as in `tf.data`, or a `PyDataset`'s rows."""
        if self._tuples_are_columns is None:
            num_rows = length(read_part(y, "The dataset"))
            if y is None or np.shape(x[0])[:1] == (len(x),):
                raise ValueError(
                    "The `PyDataset` gives a tuple that could hold rows or columns. Return an "
                    "array of shape (rows, columns), or a dict of columns."
                )
            self._tuples_are_columns = len(x) != num_rows
        return self._tuples_are_columns


def _collates_by_default(loader: Any) -> bool:
    return bool(loader.collate_fn is sys.modules["torch.utils.data"].default_collate)


def _uncollated(part: Any) -> Any:
    """Stack the per-column tensors that a `DataLoader` makes of rows that are Python lists."""
    is_list = isinstance(part, list | tuple) and len(part) > 0
    are_columns = is_list and all(is_torch_tensor(p) and p.ndim == 1 for p in part)
    return _stacked(tuple(part)) if are_columns else part


def _stacked(parts: tuple[Any, ...]) -> np.ndarray:
    read = columns.read_columns({str(index): part for index, part in enumerate(parts)})
    if read[0].values.ndim > 1:
        raise ValueError("The dataset gives a tuple of matrices. Concatenate them into one.")
    return np.stack([column.values for column in read], axis=-1)


@contextlib.contextmanager
def finishing_pass_on_error(source: Any) -> Iterator[None]:
    """Finish the pass over a distributed dataset on an error, or the other workers would hang."""
    try:
        yield
    except Exception:
        if isinstance(source, DatasetBatches) and source.is_distributed:
            collections.deque(itertools.islice(source.unread, MAX_UNCOUNTED_BATCHES), maxlen=0)
        raise


def open_dataset(source: Source) -> DatasetBatches | None:
    """Check a fit's data arguments. Return the batches if `source.x` is a dataset, else None."""
    x, y, sample_weight, *_ = source
    columns.warn_of_other_order(x, y=y, sample_weight=sample_weight, groups=source.groups)
    steps = checks.optional_count("steps", source.steps)
    if not has_batches(x):
        if steps is not None:
            raise ValueError("`steps` applies to datasets only. Slice `x` and `y` instead.")
        return None
    if y is not None or sample_weight is not None:
        raise ValueError(
            "With a dataset, labels and weights must come in its elements, as `(x, y)` or "
            "`(x, y, weight)`. Passed separately they could not be matched to its rows."
        )
    if source.groups is not None:
        raise ValueError("`groups` could not be matched to the rows of a dataset. Pass arrays.")
    return DatasetBatches(x, steps)


def read_ahead(source: DatasetBatches, budget: int) -> list[Batch] | Iterator[Batch]:
    """Return all batches as a list if they fit in `budget` bytes, and else as an iterator."""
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


class BeyondMemory(ValueError):
    """The error for data that must be held in memory but exceeds the budget."""


def read_source(source: Source) -> Source:
    """Load a fit's batched dataset into memory as `x`, `y` and weights. Arrays stay as given."""
    budget, dataset = source.budget, open_dataset(source)
    if Team(current_strategy()).size > 1:
        raise ValueError(
            "This needs all rows in one process, so it cannot run under a multi-worker strategy. "
            "Create and run it outside the strategy's scope, on the same rows in each worker."
        )
    if dataset is None and not (isinstance(source.x, np.memmap) and num_bytes(source.x) > budget):
        return source
    batches = None if dataset is None else read_ahead(dataset, budget)
    if not isinstance(batches, list):
        raise BeyondMemory(
            f"The data exceeds the memory budget of {budget:,} bytes, and this must hold all its "
            "rows. Pass a sample of them, or arrays that are in memory. `DeepMetricLayer` and "
            "`NNTrfLayer` can stream the whole, also as the first layer of a pipeline."
        )
    return source.holding(join(batches))

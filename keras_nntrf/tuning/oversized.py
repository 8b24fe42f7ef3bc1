"""Data above the memory budget: a sample of it for the search, and all of it for the winner."""

import collections
import itertools
import pickle
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.backend import sparse
from keras_nntrf.data import batches, columns, sources
from keras_nntrf.data.batches import Batch
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.pieces import row_chunks
from keras_nntrf.data.sampling import quotas_for
from keras_nntrf.data.table import Table
from keras_nntrf.data.tables.encodings import Codes
from keras_nntrf.data.task import read_targets
from keras_nntrf.data.weights import read_weights
from keras_nntrf.layers.table_encoder import TableEncoder

_FEWEST_SAMPLED, _MOST_SAMPLED = 300, 100_000
_ROWS_PER_PART = 20_000


def read(given: Batch, task: str, memory_budget: Any) -> "Batch | Oversized":
    """`(x, y, weights)` in memory, if they fit the budget."""
    x, y, weights = given
    budget, source = (
        sources.checked_budget(memory_budget),
        sources.open_dataset(x, y, weights, None),
    )
    if source is not None:
        found = sources.read_ahead(source, budget)
        return batches.join(found) if isinstance(found, list) else _spooled(found, task, budget)
    x = x if isinstance(x, np.ndarray | Features) else batches.read_part(x, "`x`")
    num_rows, is_flat = batches.length(x), isinstance(x, dict) or len(getattr(x, "shape", ())) == 2
    if not is_flat or batches.num_bytes(x) <= budget or num_rows <= _FEWEST_SAMPLED:
        return given
    slices = list(row_chunks(num_rows, 1, _ROWS_PER_PART))
    return Oversized(lambda: (batches.cut(x, s) for s in slices), y, weights, task, budget)


def _spooled(rest: Iterable[Batch], task: str, budget: int) -> "Oversized":
    """A dataset is copied to a temporary file, since it may change its order at each reading."""
    file, labels = tempfile.TemporaryFile(), []  # noqa: SIM115 (it lives as long as the result)
    for x, y, weights in rest:
        pickle.dump(x, file)
        labels.append((y, weights))

    def parts() -> Iterator[Any]:
        file.seek(0)
        batch_of = ((pickle.load(file),) for _ in labels)
        while group := list(itertools.islice(batch_of, per_part)):
            yield batches.join(group)[0]

    per_part = max(1, _ROWS_PER_PART // batches.length(x))
    weakref.finalize(parts, file.close)
    y, weights = batches.join(labels)
    return Oversized(parts, y, weights, task, budget)


class Oversized:
    """The labels and weights are in memory. `parts` gives the rows, always in the same order."""

    def __init__(
        self, parts: Callable[[], Iterator[Any]], y: Any, weights: Any, task: str, budget: int
    ) -> None:
        self._parts, self.budget = parts, budget
        num_rows = self._num_bytes = self.checksum = 0
        for x in parts():
            num_rows += batches.length(x)
            self._num_bytes += batches.num_bytes(x)
            self.checksum += sum(map(_checksum, batches.arrays_in(x)))
        self.targets = read_targets(y, task, (num_rows,), weights)
        self.weights = read_weights(weights, None, None, num_rows)
        self.checksum += _checksum(self.targets.values) + _checksum(self.weights)

    def _masked(self, mask: np.ndarray) -> Iterator[Any]:
        start = 0
        for x in self._parts():
            stop = start + batches.length(x)
            yield batches.cut(x, np.flatnonzero(mask[start:stop]))
            start = stop

    def sample(self, seed: int) -> tuple[Any, np.ndarray]:
        """Rows that fit the budget, with each class in proportion, and the mask that picks them."""
        num_rows, strata = len(self.weights), self.targets.strata()
        count = np.clip(self.budget * num_rows // self._num_bytes, _FEWEST_SAMPLED, _MOST_SAMPLED)
        order = np.random.default_rng(seed).permutation(np.flatnonzero(self.weights))
        ranks = pd.Series(order).groupby(strata[order]).cumcount().to_numpy()
        mask = np.zeros(num_rows, bool)
        mask[order] = ranks < quotas_for(np.bincount(strata[order]), count)[strata[order]]
        warnings.warn(
            f"The data exceeds the memory budget, so the search uses a seeded sample of "
            f"{mask.sum():,} of its {num_rows:,} rows. The winner is refitted on all of them.",
            stacklevel=2,
        )
        return batches.join([(x,) for x in self._masked(mask)])[0], mask

    def categorical_columns(self, encoder: TableEncoder) -> Iterator[columns.Column]:
        """The values of each such column, which are counted in one pass and made one at a time."""
        names = [name for name, found in encoder.encodings().items() if isinstance(found, Codes)]
        counts = {name: collections.Counter[Any]() for name in names}
        for x in self._masked(self.weights > 0):
            for name in names:
                values = x[name].values.ravel()
                counts[name].update(np.where(pd.isna(values), None, values.astype(object)))
        for name in names:
            distinct = np.array(list(counts[name]), object)
            yield columns.read_column(name, distinct.repeat(list(counts[name].values())))

    def table(self, encoder: TableEncoder | None) -> Table:
        """All rows as a matrix in a temporary file. Sparse ones are held in memory."""
        parts = map(read_features if encoder is None else encoder.transform_table, self._parts())
        first = next(parts)
        matrices = (part.values for part in itertools.chain([first], parts))
        if first.is_sparse:
            (matrix,) = batches.join([(values,) for values in matrices])
        else:
            dtype = first.values.dtype
            with tempfile.TemporaryFile() as file:
                for values in matrices:
                    values.astype(dtype).tofile(file)
                shape = len(self.weights), first.values.shape[1]
                matrix = np.memmap(file, dtype, "r", shape=shape)
        return Table(Features(matrix, first.names, first.sources), self.targets, self.weights)


def _checksum(values: Any) -> int:
    """Those of several parts add up to that of the whole."""
    flat = values.data if sparse.is_sparse(values) else np.asarray(values).ravel()
    return int((pd.util.hash_array(flat) >> 32).sum())

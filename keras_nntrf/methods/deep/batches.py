"""From rows in any order and of any number to the batches that the network trains on.

Batches are drawn at random from a pool, which is a sample of distinct rows that fits in memory.
Usually one pool holds all the rows. Otherwise a new one is drawn now and then, in a pass over the
data. So the order of the rows does not matter, and memory does not grow with their number.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.data.hashing import input_keys
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Labels
from keras_nntrf.methods.deep.settings import DeepSettings
from keras_nntrf.validation.repeats import Repeats

_FEWEST_IN_POOL = 4096
_MOST_SHARED_CELLS = 2**20  # that workers send each other
_COPIES_OF_POOL = 4  # that are in memory while the next one is drawn
_NUM_UNITS = 2**24  # which float32 holds exactly


def pool_size(rows: Rows, settings: DeepSettings, is_shared: bool = False) -> int:
    """The most rows in a pool. `is_shared` is for one that every worker gets."""
    if not isinstance(rows, Stream):
        return settings.max_pool_rows
    x, summary = rows.prototype.x, rows.summary
    cells = x.shape[1]
    if rows.prototype.is_sparse:  # a value and an index for each entry
        cells = 2 * (1 - summary.columns.zeros / summary.weight).sum() + 1
    fitting = rows.shard.budget / (_COPIES_OF_POOL * cells * x.dtype.itemsize)
    if is_shared and rows.team.size > 1:
        fitting = min(fitting, _MOST_SHARED_CELLS / cells)
    return int(np.clip(fitting, _FEWEST_IN_POOL, settings.max_pool_rows))


def as_observations(table: Table, most: int) -> Table:
    """A table of counts with a row for each observation, or for a share of them if they are many."""
    counts = np.ceil(table.repeats * min(1, most / table.repeats.sum())).astype(int)
    rows = table.replace(weights=table.weights / counts, counts=np.ones(len(table)))
    return rows.take(np.arange(len(table)).repeat(counts))


def _strata(table: Table) -> np.ndarray:
    """Each row's class or, with several labels, its rarest one."""
    if not isinstance(table.y, Labels):
        return table.y.strata()
    values = table.y.values
    rarity = values / (values.sum(axis=0) + 1)
    return np.where(values.any(axis=1), rarity.argmax(axis=1) + 1, 0)


class Pool:
    """Rows to draw batches from.

    A batch consists of blocks of classmates, so that a row has some even among a thousand classes.
    Classes get blocks in proportion to their weight, but a rare one gets more.

    Args:
        table: Distinct rows, with standardised targets.
        repeats_are_evidence: Whether equal rows are separate observations, which may predict each
            other.
    """

    def __init__(
        self, table: Table, repeats_are_evidence: bool, batch_size: int, settings: DeepSettings
    ) -> None:
        table = table.replace(weights=table.weights * Repeats(table).tempering())
        if repeats_are_evidence:
            table = as_observations(table, settings.max_pool_rows)
        units = table.relations.groups
        if units is None:
            units = np.arange(len(table)) if repeats_are_evidence else input_keys(table)
        self._x, self._batch_size, self._block_size = table.x, batch_size, settings.classmates
        self._y = np.column_stack([table.y.values, units % _NUM_UNITS]).astype(np.float32)

        strata = np.unique(_strata(table), return_inverse=True)[1]
        self._order, self._sizes = np.argsort(strata, kind="stable"), np.bincount(strata)
        self._starts = self._sizes.cumsum() - self._sizes
        totals = np.bincount(strata, table.weights)
        self._weights = (table.weights / (totals / self._sizes)[strata]).astype(np.float32)
        least = min(settings.least_class_share, 1 / len(totals))
        shares = np.maximum(totals / totals.sum(), np.minimum(least, self._sizes / batch_size))
        self._bounds = shares.cumsum()[:-1] / shares.sum()

    def draw(self, generator: np.random.Generator) -> tuple[Any, np.ndarray, np.ndarray]:
        """The inputs, the targets with each row's unit, and the weights."""
        num_blocks = math.ceil(self._batch_size / self._block_size)
        # Evenly spaced, so that a class which is due a block gets it in every batch.
        spots = (generator.permutation(num_blocks) + generator.random()) / num_blocks
        strata = np.searchsorted(self._bounds, spots).repeat(self._block_size)[: self._batch_size]
        chosen = self._order[self._starts[strata] + generator.integers(self._sizes[strata])]
        return self._x[chosen], self._y[chosen], self._weights[chosen]


class Batches(keras.utils.PyDataset):
    """An epoch's batches. Each follows from the seed and its number, so a training can resume."""

    def __init__(
        self, pool_of: Callable[[int], Pool], per_epoch: int, seed: list[int], keeps_sparse: bool
    ) -> None:
        super().__init__()
        self._pool_of, self._per_epoch, self._seed = pool_of, per_epoch, seed
        self._keeps_sparse = keeps_sparse

    def go_to(self, epoch: int) -> None:
        """Called from the main thread, since drawing a pool reads the user's dataset."""
        self._current = self._pool_of(epoch), epoch

    @property
    def num_batches(self) -> int:
        return self._per_epoch

    def __getitem__(self, index: int) -> tuple[Any, np.ndarray, np.ndarray]:
        pool, epoch = self._current
        x, y, weights = pool.draw(np.random.default_rng([*self._seed, epoch, index]))
        if scipy.sparse.issparse(x):
            x = _for_keras(x) if self._keeps_sparse else x.toarray()
        return x, y, weights


def _for_keras(x: scipy.sparse.csr_array) -> scipy.sparse.coo_matrix:
    entries = scipy.sparse.coo_matrix(x, dtype=np.float32)
    if backend.on_tensorflow():
        return entries
    # JAX compiles anew for each number of entries, so zeros fill them up to a power of two.
    padding = (0, 2 ** math.ceil(math.log2(entries.nnz + 1)) - entries.nnz)
    data, row, column = (np.pad(part, padding) for part in (entries.data, entries.row, entries.col))
    return scipy.sparse.coo_matrix((data, (row, column)), x.shape)

"""The batches that `DeepMetricLayer`'s network trains on, drawn at random from a pool of rows.

A batch consists of blocks, whose rows predict each other. For classes and labels the blocks are
balanced samples, and for numeric targets they are usually neighbourhoods.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.data.hashing import input_keys
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Labels
from keras_nntrf.methods.deep.network import Arrays, embed_array
from keras_nntrf.methods.deep.settings import DeepSettings, Run
from keras_nntrf.validation.equal_rows import EqualRows

# A row's unit is its group, or its set of equal rows. float32 holds this many numbers exactly.
_NUM_UNITS = 2**24

Sampler = Callable[[np.random.Generator], np.ndarray]  # draws the row indices of one batch


def _strata(table: Table) -> np.ndarray:
    """Return each row's stratum, `(rows,)`: its class or, with several labels, its rarest one."""
    if not isinstance(table.y, Labels):
        return table.y.strata()
    values = table.y.values
    rarity = values / (values.sum(axis=0) + 1)
    return np.where(values.any(axis=1), rarity.argmax(axis=1) + 1, 0)


def neighborhoods(points: np.ndarray, size: int, generator: np.random.Generator) -> np.ndarray:
    """Split points by a random projection tree. Return row indices, `(leaves, leaf size)`.

    A leaf has from `size` to twice as many points, or all of them if they are fewer.
    """
    depth = max(int(np.log2(len(points) / size)), 0)
    num_kept = len(points) - len(points) % 2**depth  # so that every split gives equal halves
    leaves = generator.permutation(len(points))[None, :num_kept]
    for _ in range(depth):
        members = points[leaves]
        places = np.einsum("lnd,ld->ln", members, members[:, 0] - members[:, 1])
        leaves = np.take_along_axis(leaves, places.argsort(axis=1), axis=1)
        leaves = generator.permuted(leaves.reshape(2 * len(leaves), -1), axis=1)
    return leaves


class Pool:
    """The distinct rows, with standardised targets, from which batches are drawn."""

    def __init__(self, table: Table, settings: DeepSettings) -> None:
        table = table.replace(weights=table.weights * EqualRows(table).tempering())
        units = input_keys(table) if table.relations.groups is None else table.relations.groups
        self._x, self._settings = table.x, settings
        self._y = np.column_stack([table.y.values, units % _NUM_UNITS]).astype(np.float32)

        strata = np.unique(_strata(table), return_inverse=True)[1]
        self._order, self._sizes = np.argsort(strata, kind="stable"), np.bincount(strata)
        self._totals = np.bincount(strata, table.weights)
        # A class's weight decides how often it is drawn, so a row keeps only its weight within it.
        self._weights = (table.weights / (self._totals / self._sizes)[strata]).astype(np.float32)

    def rows(self, positions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return the inputs, the targets with a last column of group ids, and the weights."""
        return self._x[positions], self._y[positions], self._weights[positions]

    def by_class(self, batch_size: int) -> Sampler:
        """Return a sampler that draws several rows per class, so that each row has classmates.

        Classes are drawn in proportion to their weight, but a rare one more often.
        """
        sizes, classmates = self._sizes, self._settings.classmates
        least = min(self._settings.least_class_share, 1 / len(sizes))
        shares = np.maximum(
            self._totals / self._totals.sum(), np.minimum(least, sizes / batch_size)
        )
        bounds, starts = shares.cumsum()[:-1] / shares.sum(), sizes.cumsum() - sizes
        count = math.ceil(batch_size / classmates)

        def draw(generator: np.random.Generator) -> np.ndarray:
            # Systematic sampling, so that each class gets its share of every batch.
            spots = (generator.permutation(count) + generator.random()) / count
            strata = np.searchsorted(bounds, spots).repeat(classmates)[:batch_size]
            return self._order[starts[strata] + generator.integers(sizes[strata])]

        return draw

    def by_neighborhood(
        self, batch_size: int, num_blocks: int, weights: Arrays, generator: np.random.Generator
    ) -> Sampler:
        """Return a sampler of blocks of rows that the current network places near each other.

        In a random block a row's nearest neighbour is much farther than it will be among all rows,
        so the network would not learn the fine structure that numeric targets often have.
        """
        size, num_rows = batch_size // num_blocks, len(self._y)
        count = min(max(self._settings.neighborhood_rows, batch_size), num_rows)
        chosen = generator.choice(num_rows, count, replace=False)
        points = embed_array(weights, self._x[chosen])
        leaves = chosen[neighborhoods(points, size, generator)]

        def draw(generator: np.random.Generator) -> np.ndarray:
            drawn = leaves[generator.integers(len(leaves), size=num_blocks)]
            return generator.permuted(drawn, axis=1)[:, np.arange(size) % drawn.shape[1]].ravel()

        return draw


class Batches(keras.utils.PyDataset):
    """An epoch's batches. Each depends only on the seed and its index, so a training can resume."""

    def __init__(self, pool_of: Callable[[int], Pool], run: Run) -> None:
        super().__init__()
        self._pool_of, self._run = pool_of, run

    def go_to(self, epoch: int, weights: Arrays) -> None:
        """Prepare an epoch's batches. Call it in the main thread, as it may read a dataset."""
        run, seed = self._run, [self._run.seed, self._run.team.rank, epoch]
        pool = self._pool_of(epoch)
        if run.has_neighborhoods:
            generator = np.random.default_rng(seed)
            draw = pool.by_neighborhood(run.batch_size, run.num_blocks, weights, generator)
        else:
            draw = pool.by_class(run.batch_size)
        self._current = pool, draw, seed

    @property
    def num_batches(self) -> int:
        return self._run.epoch_length

    def __getitem__(self, index: int) -> tuple[Any, np.ndarray, np.ndarray]:
        pool, draw, seed = self._current
        x, y, weights = pool.rows(draw(np.random.default_rng([*seed, 1 + index])))
        if scipy.sparse.issparse(x):
            x = _as_sparse_tensor(x) if self._run.keeps_sparse else x.toarray()
        return x, y, weights

    def for_fit(self) -> Any:
        """Return the batches for `fit`: on TensorFlow without prefetching, as it is slow to end."""
        if not backend.on_tensorflow():
            return self
        import tensorflow as tf

        def generate() -> Iterator[Any]:
            return (self[index] for index in range(self.num_batches))

        specs = tuple(map(_spec_of, self[0]))
        dataset = tf.data.Dataset.from_generator(generate, output_signature=specs)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.inject_prefetch = False
        return dataset.apply(
            tf.data.experimental.assert_cardinality(self.num_batches)
        ).with_options(options)


def _spec_of(value: Any) -> Any:
    import tensorflow as tf

    kind = tf.SparseTensorSpec if isinstance(value, tf.SparseTensor) else tf.TensorSpec
    return kind(value.shape, value.dtype)


def _as_sparse_tensor(x: scipy.sparse.csr_array) -> Any:
    entries = scipy.sparse.coo_matrix(x, dtype=np.float32)
    if backend.on_tensorflow():
        import tensorflow as tf

        places = np.column_stack([entries.row, entries.col]).astype(np.int64)
        return tf.SparseTensor(places, entries.data, x.shape)
    # JAX compiles anew for each number of entries, so zeros fill them up to a power of two.
    padding = (0, 2 ** math.ceil(math.log2(entries.nnz + 1)) - entries.nnz)
    data, row, column = (np.pad(part, padding) for part in (entries.data, entries.row, entries.col))
    return scipy.sparse.coo_matrix((data, (row, column)), x.shape)

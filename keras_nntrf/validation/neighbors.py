"""Distances, and the search for nearest neighbours.

The search is exact. It uses a k-d tree where the rows lie in few dimensions, which a few trial
queries reveal. Otherwise it compares all pairs by matrix products, in blocks that fit the cache.
Inside a model's graph, `over_distances` does the latter with the backend's operations.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.spatial
import scipy.spatial.distance
import scipy.stats

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, parallel
from keras_nntrf.backend.chunking import map_chunks, row_chunks
from keras_nntrf.backend.parallel import one_blas_thread, thread_map
from keras_nntrf.data import sampling
from keras_nntrf.data.hashing import sums_of_words

CHUNK_CELLS = 2**21
_FEW_PAIRS = 20_000  # so few query-row pairs are quicker to compare than to index
_FEW_COLUMNS = 20  # in more, a tree visits most rows anyway
_MANY_NEIGHBORS = 0.05  # as a share of the rows, above which no search beats comparing all
_TRIAL_QUERIES = 32
_MANY_ROWS = 4096  # fewer fit in the cache, and are too few to group
_ROWS_PER_BLOCK, _QUERIES_PER_BLOCK = 1024, 256

# Maps float64 queries and a count to the sorted smallest squared distances and their row indices.
Search = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


class Neighbors(NamedTuple):
    """The nearest rows of each query, nearest first. Both fields are `(queries, k)`."""

    positions: Tensor
    squares: Tensor  # the squared distances


def squared_distances(points: Tensor, centers: Tensor) -> Tensor:
    """Return squared distances, `(points, centers)`, by one product of arrays or tensors.

    The expansion `|a|² - 2 a·b + |b|²` loses digits for close points, unless they are near 0.
    """
    ops = backend.ops_for(points)
    squares = backend.matmul(ops, points, ops.transpose(-2 * centers))
    squares += ops.sum(points * points, axis=1, keepdims=True)
    squares += ops.sum(centers * centers, axis=1)
    in_place = {"out": squares} if ops is backend.NUMPY else {}
    return ops.maximum(squares, 0.0, **in_place)


def over_distances(
    ops: Ops, queries: Tensor, rows: Tensor, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply `reduce` to the squared distances, `(queries, rows)`, a few queries at a time."""
    num_rows, width = rows.shape
    if backend.widest_float() == "float64" and not backend.is_symbolic(queries):
        dtype, precise = keras.backend.standardize_dtype(rows.dtype), ops.cast(rows, "float64")

        def by_products(part: Tensor) -> Tensor:
            return reduce(ops.cast(squared_distances(ops.cast(part, "float64"), precise), dtype))

        return map_chunks(ops, by_products, queries, CHUNK_CELLS // num_rows)

    # A graph may be exported to LiteRT, which lacks float64. Float32 needs the differences.
    transposed = ops.transpose(rows)

    def by_differences(part: Tensor) -> Tensor:
        return reduce(ops.sum(ops.square(ops.expand_dims(part, -1) - transposed), axis=1))

    return map_chunks(ops, by_differences, queries, CHUNK_CELLS // (num_rows * width))


def _rounding(dtype: Any) -> float:
    """Return the relative difference up to which two distances count as equal."""
    return 8 * float(np.finfo(keras.backend.standardize_dtype(dtype)).eps)


def nearest_by_distances(ops: Ops, distances: Tensor, k: int) -> Neighbors:
    """Pick each query's `k` nearest rows from a tensor of distances, `(queries, rows)`."""
    kth = -ops.top_k(-distances, k)[0][:, k - 1 :]
    is_tied = ops.abs(distances - kth) <= _rounding(distances.dtype) * kth
    negated, positions = ops.top_k(-ops.where(is_tied, kth, distances), k)
    return Neighbors(positions, -negated)


def nearest(rows: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    return find_neighbors(rows, queries, k).positions


def find_neighbors(rows: np.ndarray, queries: np.ndarray, k: int) -> Neighbors:
    """Find each query's `k` nearest rows. Among ties up to rounding, earlier rows come first."""
    # No row after its k-th copy can be chosen. A tree cannot split copies, and there can be many.
    usable = np.flatnonzero(sampling.ranks_in_groups(sums_of_words(rows + 0.0)) < k)
    # Centring keeps the products' rounding small. An outlier would drag a plain mean away.
    center = scipy.stats.trim_mean(rows[:: 1 + len(rows) // 100].astype(np.float64), 0.1)
    points, queries = rows[usable] - center, queries - center
    result = Neighbors(np.empty((len(queries), k), int), np.empty((len(queries), k)))

    def settle(part: np.ndarray, count: int) -> np.ndarray:
        """Find `count` neighbours of the queries `part`. Return those whose ties need more."""
        squares, found = search(queries[part], count)
        is_further = np.diff(squares) > _rounding(rows.dtype) * squares[:, 1:]
        tied = ~is_further.all(axis=1)
        ranks = np.pad(is_further[tied], [(0, 0), (1, 0)]).cumsum(axis=1)
        found[tied] = np.take_along_axis(found[tied], np.lexsort((found[tied], ranks)), 1)
        result.positions[part], result.squares[part] = usable[found[:, :k]], squares[:, :k]
        # Where the last row found ties with the k-th, one that was not found may tie too.
        return part[~is_further[:, k - 1 :].any(axis=1) & (count < len(usable))]

    with one_blas_thread:
        count = min(k + 1, len(usable))
        search, pending, chunk_size = _choose_search(points, queries, count)
        while len(pending):
            parts = [pending[part] for part in row_chunks(len(pending), 1, chunk_size)]
            job = functools.partial(settle, count=count)
            unsure = thread_map(job, parts, exact_threads=parallel.num_cores())
            pending = np.concatenate(list(unsure))
            count, chunk_size = min(3 * count, len(usable)), 1 + chunk_size // 3
    return result


def _choose_search(
    rows: np.ndarray, queries: np.ndarray, count: int
) -> tuple[Search, np.ndarray, int]:
    """Choose the fastest neighbour search. Return it with the queries' order and the chunk size."""
    in_order = np.arange(len(queries))
    if len(rows) * len(queries) <= _FEW_PAIRS or _MANY_NEIGHBORS * len(rows) < count:
        return functools.partial(_compare_all, rows), in_order, 1 + CHUNK_CELLS // count
    if rows.shape[1] <= _FEW_COLUMNS and (tree := _Tree(rows)).is_selective(queries, count):
        chunk_rows = min(4096, 1 + CHUNK_CELLS // count)
        return tree.search, _order_by_place(queries @ tree.axes), chunk_rows
    # This size balances choosing among the groups with measuring the rows of the best ones.
    group_size = min(32, math.isqrt(4 * len(rows) // (count * (rows.shape[1] + 4))))
    if group_size >= 4 and len(rows) >= _MANY_ROWS:
        cells = len(rows) // group_size + count * group_size * rows.shape[1]  # for one query
        chunk_size = min(_QUERIES_PER_BLOCK, 1 + 2 * CHUNK_CELLS // cells)
        return _Groups(rows, group_size).search, in_order, chunk_size
    return functools.partial(_compare_all, rows), in_order, _QUERIES_PER_BLOCK


def _smallest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `count` smallest values in order, and their column indices."""
    found = np.argpartition(values, count - 1, axis=1)[:, :count]
    found = np.take_along_axis(found, np.argsort(np.take_along_axis(values, found, 1)), 1)
    return np.take_along_axis(values, found, 1), found


def _compare_all(
    rows: np.ndarray, queries: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    def measure(part: np.ndarray) -> np.ndarray:
        if rows.shape[1] > _FEW_COLUMNS:
            return squared_distances(part, rows)
        # In few columns differences are as quick as products, and keep close rows in order.
        return scipy.spatial.distance.cdist(part, rows, "sqeuclidean")

    parts = row_chunks(len(queries), len(rows), min(64 * len(rows), CHUNK_CELLS))
    results = [_smallest(measure(queries[part]), count) for part in parts]
    squares, found = map(np.concatenate, zip(*results, strict=True))
    return squares, found


def _order_by_place(points: np.ndarray) -> np.ndarray:
    """Order points so that near ones follow each other, which keeps a tree in the cache."""
    if len(points) < _MANY_ROWS:
        return np.arange(len(points))
    return scipy.spatial.KDTree(points, 256, compact_nodes=False, balanced_tree=False).indices


class _Tree:
    """A k-d tree along the rows' principal axes, where the boxes of correlated rows are tight."""

    def __init__(self, rows: np.ndarray) -> None:
        self.axes = np.linalg.eigh(rows.T @ rows)[1][:, ::-1]
        self._order = _order_by_place(rotated := rows @ self.axes)
        self._tree = scipy.spatial.KDTree(rotated[self._order], 24, balanced_tree=False)

    def is_selective(self, queries: np.ndarray, count: int) -> bool:
        """Tell whether a k-d tree pays off: the box around a query's neighbours holds few rows."""
        if len(self._order) < _MANY_ROWS:
            return True
        trials = queries[:: max(1, len(queries) // _TRIAL_QUERIES)] @ self.axes
        radii = self._tree.query(trials, [count])[0][:, 0]
        in_boxes = self._tree.query_ball_point(trials, radii, p=np.inf, return_length=True)
        return bool(np.median(in_boxes) <= 4 * count + len(self._order) / 150)

    def search(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        distances, found = self._tree.query(queries @ self.axes, range(1, count + 1))
        return distances**2, self._order[found]


class _Groups:
    """An exact neighbour search that screens groups of rows by their least float32 distance.

    The nearest rows lie in the nearest groups, so only those are measured exactly. A query for
    which float32's rounding could have hidden a nearer row is compared again in float64.
    """

    def __init__(self, rows: np.ndarray, size: int) -> None:
        self._rows, self._size, self._scale = rows, size, np.abs(rows).max() or 1.0
        self._slack = 1 - (rows.shape[1] + 4) * 2.0**-23  # bounds the rounding of a product
        per_block = _ROWS_PER_BLOCK // size
        num_blocks = -(-len(rows) // (size * per_block))
        # A row times `[query, 1]` is their squared distance, less the query's squared length.
        scaled = rows / self._scale
        terms = np.zeros((num_blocks * size * per_block, rows.shape[1] + 1), np.float32)
        terms[: len(rows)] = np.column_stack([-2 * scaled, self._slack * (scaled**2).sum(axis=1)])
        terms[len(rows) :, -1] = np.finfo(np.float32).max  # padding, which is never near
        self._blocks = terms.reshape(num_blocks, size * per_block, -1)
        # A group's rows lie evenly spaced in their block, which makes its minimum quick to take.
        positions = np.arange(len(terms)).reshape(num_blocks, size, per_block)
        self._members = positions.swapaxes(1, 2).reshape(-1, size)

    def search(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        scaled = queries / self._scale
        if 4 * count > len(self._members) or np.abs(scaled).max() > 1e15:
            return _compare_all(self._rows, queries, count)
        terms = np.vstack([scaled.T, np.ones(len(queries))]).astype(np.float32)
        by_group = (self._size, -1, len(queries))
        minima = [(block @ terms).reshape(by_group).min(axis=0) for block in self._blocks]
        bounds, groups = _smallest(np.concatenate(minima).T.copy(), count + 3)
        candidates = self._members[groups[:, :-1]].reshape(len(queries), -1)
        offsets = self._rows.take(candidates, axis=0, mode="clip")
        offsets -= queries[:, None]
        exact = np.einsum("ijk,ijk->ij", offsets, offsets)
        exact[candidates >= len(self._rows)] = np.inf
        squares, places = _smallest(exact, count)
        found = np.take_along_axis(candidates, places, 1)
        least_left_out = (bounds[:, -1] + self._slack * (scaled**2).sum(axis=1)) * self._scale**2
        if (unsure := squares[:, -1] > least_left_out).any():
            squares[unsure], found[unsure] = _compare_all(self._rows, queries[unsure], count)
        return squares, found

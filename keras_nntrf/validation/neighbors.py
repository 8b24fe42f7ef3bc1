"""Distances and nearest neighbours: in chunks inside a model, and by a tree on the host."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import scipy.spatial

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.data.targets import Classes, Numbers, Targets
from keras_nntrf.validation import calibration

CHUNK_CELLS = 2**21
_MAX_CHUNK = 1024
_ROWS_IN_CACHE = 5000
_MAX_TREE_WIDTH = 20  # in more columns, a tree visits most rows anyway

Search = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def over_distances(
    ops: Ops, queries: Tensor, rows: Tensor, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    """`reduce` of the squared distances from queries to rows, a few queries at a time."""
    num_rows, width = rows.shape
    dtype = keras.backend.standardize_dtype(rows.dtype)
    if backend.widest_float() == "float64" and not backend.is_symbolic(queries):
        # The fast expansion cancels digits, which only float64 can spare.
        columns = ops.transpose(ops.cast(rows, "float64"))
        norms = ops.sum(columns * columns, axis=0)

        def by_products(part: Tensor) -> Tensor:
            part = ops.cast(part, "float64")
            lengths = ops.sum(part * part, axis=1, keepdims=True)
            return reduce(ops.cast(ops.matmul(-2 * part, columns) + norms + lengths, dtype))

        return _in_chunks(ops, by_products, queries, CHUNK_CELLS // num_rows)

    # A graph may be exported to LiteRT, which has no float64.
    columns = ops.transpose(rows)

    def by_differences(part: Tensor) -> Tensor:
        return reduce(ops.sum(ops.square(ops.expand_dims(part, -1) - columns), axis=1))

    return _in_chunks(ops, by_differences, queries, CHUNK_CELLS // (num_rows * width))


def _in_chunks(ops: Ops, function: Callable[[Tensor], Tensor], x: Tensor, chunk: int) -> Tensor:
    """A function of rows, in a loop that bounds its memory and that every export can hold."""
    count, chunk = x.shape[0], int(np.clip(chunk, 1, _MAX_CHUNK))
    if isinstance(count, int) and count <= chunk:
        return function(x)
    if count is not None and not isinstance(count, int):  # JAX's symbol, which has no order
        return ops.map(lambda row: function(row[None])[0], x)
    size = chunk
    if count is None:
        count = ops.shape(x)[0]
        size = ops.minimum(count, chunk)

    def from_row(start: Tensor) -> Tensor:
        part = function(ops.take(x, ops.minimum(start + ops.arange(size), count - 1), axis=0))
        # LiteRT needs all steps of a loop to give one known shape.
        return ops.reshape(ops.pad(part, [[0, chunk - size], [0, 0]]), (chunk, part.shape[-1]))

    results = ops.map(from_row, ops.arange(0, ops.maximum(count, 1), chunk))
    return ops.reshape(results, (-1, results.shape[-1]))[:count]


def _rounding(dtype: Any) -> float:
    """The share by which two distances can differ and still count as equal."""
    return 8 * float(np.finfo(keras.backend.standardize_dtype(dtype)).eps)


def nearest_by_distances(ops: Ops, distances: Tensor, k: int) -> Tensor:
    """As `nearest`, inside a model."""
    kth = -ops.top_k(-distances, k)[0][:, k - 1 :]
    is_tied = ops.abs(distances - kth) <= _rounding(distances.dtype) * kth
    return ops.top_k(-ops.where(is_tied, kth, distances), k)[1]


def nearest(rows: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """The indices of each query's `k` nearest rows.

    Of rows whose distances are equal but for rounding, earlier ones come first.
    """
    # No row after the k-th copy can be chosen. A tree cannot split copies, and there can be many.
    usable = np.flatnonzero(_copy_numbers(rows) < k)
    search = _searcher(rows[usable].astype(np.float64))
    result, pending = np.empty((len(queries), k), int), np.arange(len(queries))
    count = k + 1
    while len(pending):
        count, unsure = min(count, len(usable)), []
        for part in (pending[chunk] for chunk in row_chunks(len(pending), count, CHUNK_CELLS)):
            squares, found = search(queries[part].astype(np.float64), count)
            is_further = np.diff(squares) > _rounding(rows.dtype) * squares[:, 1:]
            tied = ~is_further.all(axis=1)
            ranks = np.pad(is_further[tied], [(0, 0), (1, 0)]).cumsum(axis=1)
            found[tied] = np.take_along_axis(found[tied], np.lexsort((found[tied], ranks)), 1)
            result[part] = usable[found[:, :k]]
            unsure.append(part[~is_further[:, k - 1 :].any(axis=1)])
        # Where the last row found ties with the k-th, an earlier one may tie too.
        pending = np.concatenate(unsure) if count < len(usable) else pending[:0]
        count *= 3
    return result


def nearest_others(rows: np.ndarray, chosen: np.ndarray, k: int) -> np.ndarray:
    """As `nearest`, for the rows at the indices `chosen`, each of which leaves itself out."""
    found = nearest(rows, rows[chosen], k + 1)
    self_last = np.argsort(found == chosen[:, None], axis=1, kind="stable")
    return np.take_along_axis(found, self_last[:, :k], axis=1)


def _copy_numbers(rows: np.ndarray) -> np.ndarray:
    """For each row, how many equal ones come before it."""
    if len(np.unique(rows[:, 0])) == len(rows):
        return np.zeros(len(rows), int)
    as_bytes = np.ascontiguousarray(rows + 0.0).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
    groups = np.unique(as_bytes, return_inverse=True)[1]
    return pd.Series(groups).groupby(groups).cumcount().to_numpy()


def _searcher(rows: np.ndarray) -> Search:
    """A function that gives queries' smallest squared distances in order, and those rows."""
    if rows.shape[1] > _MAX_TREE_WIDTH:
        return functools.partial(_by_products, rows)
    # Learned outputs are correlated. Along their principal axes the tree's boxes are tight.
    centered = rows - rows.mean(axis=0)
    axes = np.linalg.eigh(centered.T @ centered)[1][:, ::-1]
    build = functools.partial(scipy.spatial.KDTree, balanced_tree=False)

    def by_place(points: np.ndarray) -> np.ndarray:
        """With nearby points next to each other in memory, the search takes under half the time."""
        is_large = len(rows) >= _ROWS_IN_CACHE
        return build(points, leafsize=256).indices if is_large else np.arange(len(points))

    order = by_place(rows @ axes)
    tree = build(rows[order] @ axes, leafsize=24)

    def search(queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        places = by_place(queries := queries @ axes)
        distances, found = (part.reshape(-1, count) for part in tree.query(queries[places], count))
        back = np.argsort(places)
        return distances[back] ** 2, order[found[back]]

    return search


def _by_products(
    rows: np.ndarray, queries: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    columns, norms, results = -2 * rows.T, (rows**2).sum(axis=1), []
    for part in (queries[chunk] for chunk in row_chunks(len(queries), len(rows), CHUNK_CELLS)):
        squares = part @ columns + norms + (part**2).sum(axis=1, keepdims=True)
        found = np.argpartition(squares, count - 1, axis=1)[:, :count]
        found = np.take_along_axis(found, np.argsort(np.take_along_axis(squares, found, 1)), 1)
        results.append((np.take_along_axis(squares, found, 1), found))
    squares, found = map(np.concatenate, zip(*results, strict=True))
    return squares, found


def votes(
    targets: Targets, row_weights: np.ndarray, found: np.ndarray, ks: Sequence[int]
) -> Iterator[np.ndarray]:
    """For each of the rising `ks`, the weighted mean target of the first k rows in `found`."""
    totals, mass = np.zeros((len(found), targets.width)), np.zeros((len(found), 1))
    for k, neighbor in enumerate(found.T, start=1):
        weight = row_weights[neighbor]
        mass[:, 0] += weight
        if isinstance(targets, Classes):
            totals[np.arange(len(found)), targets.values[neighbor]] += weight
        else:
            totals += targets.values[neighbor] * weight[:, None]
        if k in ks:
            yield totals / mass


_SMALLEST_EXPONENT = -60  # below this a float32 exponential nears the slow, denormal range
_KS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, 500)
_JUDGED_ROWS = 3000


def judged_rows(num_rows: int, count: int = _JUDGED_ROWS) -> np.ndarray:
    return np.random.default_rng(0).permutation(num_rows)[:count]


def knn_predictions(
    x: np.ndarray, targets: Targets, weights: np.ndarray, judged: np.ndarray, ks: Sequence[int]
) -> Iterator[np.ndarray]:
    """For each of the rising `ks`, the votes of the other rows on each judged row."""
    return votes(targets, weights, nearest_others(x, judged, ks[-1]), ks)


def choose_k(x: np.ndarray, targets: Targets, weights: np.ndarray) -> int:
    """The largest k whose loss is within a standard error of the least.

    More neighbours give finer probabilities, which rank rows better.
    """
    ks = [k for k in _KS if k <= len(x) // 3]
    if len(ks) < 2:
        return 1
    judged, targets = judged_rows(len(x)), calibration.comparable(targets, weights)
    predictions = knn_predictions(x, targets, weights, judged, ks)
    losses = [
        _proper_loss(targets.take(judged), p, k) for p, k in zip(predictions, ks, strict=True)
    ]
    best = min(losses, key=lambda loss: weights[judged] @ loss)
    gains = (calibration.Gain.of(best, loss, weights[judged]) for loss in losses)
    return max(k for k, gain in zip(ks, gains, strict=True) if not gain.exceeds(1))


def _proper_loss(targets: Targets, predictions: np.ndarray, k: int) -> np.ndarray:
    """Each row's squared error, or its log loss with one more vote that is spread evenly."""
    if isinstance(targets, Numbers):
        return calibration.squared_errors(targets, predictions)
    if isinstance(targets, Classes):
        right = np.take_along_axis(predictions, targets.values[:, None], axis=1)
        return -np.log((k * right[:, 0] + 1 / targets.width) / (k + 1))
    right = np.where(targets.values, predictions, 1 - predictions)
    return -np.log((k * right + 0.5) / (k + 1)).sum(axis=1)


class LeaveOneOut:
    """The error of a Gaussian kernel's prediction of each `judged` row from all the other rows.

    It is half the squared error of the class probabilities, which is the error rate when they are
    0 or 1, but tells near misses apart. For regression it is that of the standardised targets.
    """

    def __init__(self, targets: Targets, weights: np.ndarray, judged: np.ndarray) -> None:
        truth = calibration.comparable(targets, weights).matrix()
        if isinstance(targets, Numbers):
            truth = truth / np.sqrt(targets.width)
        weights = np.maximum(weights / weights.max(), 1e-10)
        self._votes = np.column_stack([truth, np.ones(len(truth))]) * weights[:, None]
        self._votes = self._votes.astype(np.float32)
        self._truth, self._judged = truth[judged], judged
        self._shares = weights[judged] / weights[judged].sum()

    def errors(self, x: np.ndarray, smoothings: Iterable[float]) -> np.ndarray:
        """The error for each kernel width, on centred rows."""
        smoothings = list(smoothings)
        # With this column, one product gives -|a - b|² / 2 up to a constant per row.
        rows = np.vstack([x.T, -np.einsum("ij,ij->i", x, x) / 2])
        totals = np.zeros(len(smoothings))
        for part in row_chunks(len(self._judged), len(x), cells=2**16 if len(x) < 4096 else 2**20):
            own = self._judged[part]
            closeness = np.column_stack([x[own], np.ones(len(own), x.dtype)]) @ rows
            closeness[np.arange(len(own)), own] = -np.inf
            closeness -= closeness.max(axis=1, keepdims=True)
            for index, smoothing in enumerate(smoothings):
                kernel = (closeness * float(smoothing) ** -2).astype(np.float32, copy=False)
                np.exp(np.maximum(kernel, _SMALLEST_EXPONENT, out=kernel), out=kernel)
                sums = kernel @ self._votes
                misses = sums[:, :-1] / sums[:, -1:] - self._truth[part]
                totals[index] += self._shares[part] @ np.einsum("ij,ij->i", misses, misses) / 2
        return totals

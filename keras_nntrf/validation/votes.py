"""Predicting a row from the votes of its neighbours, or of all rows under a Gaussian kernel."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.data import sampling
from keras_nntrf.data.relations import HELD_OUT
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.validation import scores
from keras_nntrf.validation.inner_folds import related_rows
from keras_nntrf.validation.neighbors import Neighbors, find_neighbors, squared_distances

_SMALLEST_EXPONENT = -60  # below this a float32 exponential nears the slow, denormal range
_LEAST_SQUARE, _GREATEST_SQUARE = 1e-30, 1e30
_RESOLUTION, _RESOLUTION_OF_OUTPUTS = 1e-6, 1e-3  # as shares of the rows' spread


Kernel = Callable[[np.ndarray], np.ndarray]


class Tally(NamedTuple):
    """The combined votes of each query's nearest neighbours, and their effective number."""

    shares: Tensor  # the weighted mean of the neighbours' targets
    num_votes: Tensor  # (queries, 1): the effective sample size


def closeness(squares: Tensor, resolution: Tensor = 0.0) -> Tensor:
    """Return inverse-distance weights, `(queries, k)`, relative to the nearest neighbour's.

    Distances are raised to at least `resolution`, so that rounding cannot decide their weights.
    """
    ops = backend.ops_for(squares)
    squares = ops.maximum(squares, resolution * resolution)
    distances = ops.sqrt(ops.clip(squares, _LEAST_SQUARE, _GREATEST_SQUARE))
    return distances[:, :1] / distances


def resolution_of(rows: Table) -> float:
    """Return the distance below which rows count as equal. It is larger after an earlier layer."""
    spread = np.median(np.linalg.norm(rows.x - np.median(rows.x, axis=0), axis=1))
    return float(spread * (_RESOLUTION_OF_OUTPUTS if rows.upstream else _RESOLUTION))


def tallies(
    train: Table, found: Neighbors, ks: Sequence[int], kernel: Kernel | None = None
) -> Iterator[Tally]:
    """Yield the votes of the k nearest neighbours found, for each k in the increasing `ks`.

    `kernel` gives the weights of the votes from the squared distances.
    """
    targets, num_queries = train.y, len(found.positions)
    votes = train.weights[found.positions] * (kernel(found.squares) if kernel else 1)
    squares = votes**2 / train.observations[found.positions]
    totals, (mass, noise) = np.zeros((num_queries, targets.width)), np.zeros((2, num_queries, 1))
    for part in map(slice, [0, *ks], ks):
        values = targets.values[found.positions[:, part]]
        if isinstance(targets, Classes):
            cells = values + targets.width * np.arange(num_queries)[:, None]
            added = np.bincount(cells.ravel(), votes[:, part].ravel(), totals.size)
            totals += added.reshape(totals.shape)
        else:
            totals += np.einsum("ij,ijk->ik", votes[:, part], values)
        mass += votes[:, part].sum(axis=1, keepdims=True)
        noise += squares[:, part].sum(axis=1, keepdims=True)
        yield Tally(totals / mass, mass**2 / noise)


def knn_predictions(train: Table, queries: np.ndarray, ks: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the KNN predictions, `(queries, targets)`, for each k in the increasing `ks`."""
    return (tally.shares for tally in tallies(train, find_neighbors(train.x, queries, ks[-1]), ks))


def leave_one_out_predictions(table: Table, ks: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the table's leave-one-out KNN predictions, `(rows, targets)`, for each k in `ks`."""
    found = find_neighbors(table.x, table.x, ks[-1] + 1)
    is_own = found.positions == np.arange(len(table))[:, None]
    others = np.argsort(is_own, axis=1, kind="stable")[:, :-1]
    found = Neighbors(*(np.take_along_axis(part, others, axis=1) for part in found))
    return (tally.shares for tally in tallies(table, found, ks))


class LeaveOneOut:
    """The leave-one-out error of Gaussian kernel regression, which also leaves related rows out.

    It is half the squared error of the class probabilities, which is the error rate when they are
    0 or 1, but tells near misses apart. For regression it is that of the standardised targets.
    """

    def __init__(self, table: Table, most_judged: int) -> None:
        truth = scores.standardized_targets(table.y, table.weights).matrix()
        if isinstance(table.y, Numbers):
            truth = truth / np.sqrt(table.y.width)
        weights = np.maximum(table.weights / table.weights.max(), 1e-10)
        self._votes = np.column_stack([truth, np.ones(len(truth))]) * weights[:, None]
        self._votes = self._votes.astype(np.float32)
        can_be_judged = table.can_be_judged
        if table.relations.sides is not None:
            can_be_judged = can_be_judged & (table.relations.sides == HELD_OUT).any(axis=1)
        order = sampling.tie_order(table)
        judged = order[can_be_judged[order]]
        factors = sampling.sample_factors(table.y.strata()[judged], most_judged)
        judged, shares = judged[factors > 0], (weights[judged] * factors)[factors > 0]
        self._truth, self._judged, self._shares = truth[judged], judged, shares / shares.sum()
        cells = 2**16 if len(table) < 4096 else 2**20
        self._parts = list(row_chunks(len(judged), len(table), cells))
        related = related_rows(table)
        self._related = [np.packbits(related(judged[part])) for part in self._parts]

    def errors(self, x: np.ndarray, queries: np.ndarray, smoothings: Iterable[float]) -> np.ndarray:
        """Return the leave-one-out error per kernel width. `queries` is centred `x`, as if new."""
        smoothings = list(smoothings)
        totals = np.zeros(len(smoothings))
        for part, related in zip(self._parts, self._related, strict=True):
            squares = squared_distances(queries[self._judged[part]], x)
            is_left_out = np.unpackbits(related, count=squares.size).view(bool)
            np.putmask(squares, is_left_out, _GREATEST_SQUARE)
            squares -= squares.min(axis=1, keepdims=True)  # so that the nearest row's kernel is 1
            for index, smoothing in enumerate(smoothings):
                kernel = (squares * (-0.5 / float(smoothing) ** 2)).astype(np.float32, copy=False)
                np.exp(np.maximum(kernel, _SMALLEST_EXPONENT, out=kernel), out=kernel)
                sums = kernel @ self._votes
                sums[:, -1] = np.maximum(sums[:, -1], 1e-30)  # a row can be related to all others
                misses = sums[:, :-1] / sums[:, -1:] - self._truth[part]
                totals[index] += self._shares[part] @ np.einsum("ij,ij->i", misses, misses) / 2
        return totals

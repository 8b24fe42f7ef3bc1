"""Predicting a row that was seen several times from its own copies too.

A row that was seen n times gets `(n · its own mean + a · the model's prediction) / (n + a)`. The
prior strength a is the one that best predicts each copy from the other copies. So where copies say
no more than the model does, a is large, and they change nothing.

A query is recognised as such a row by its place along a few random directions.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data.table import Table
from keras_nntrf.validation import scores
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.equal_rows import EqualRows
from keras_nntrf.validation.neighbors import find_neighbors, over_distances


@dataclasses.dataclass(frozen=True)
class CorrectionSettings:
    """The constants of the correction for repeated rows.

    Attributes:
        strengths: The candidate prior strengths. The least keeps a probability away from 0.
        most_rows, most_values: The most rows that are kept, and the most target means in all.
        num_directions: The number of random directions by which a row is recognised.
        tolerance, share_of_gap: A query matches a kept row within the smaller of two shares: of the
            rows' usual length, for rounding, and of the distance to the next distinct row.
    """

    strengths: tuple[float, ...] = (*(2.0**power for power in range(-1, 12)), np.inf)
    most_rows: int = 1000
    most_values: int = 2**18
    num_directions: int = 3
    tolerance: float = 1e-3
    share_of_gap: float = 0.02


SETTINGS = CorrectionSettings()


class CopyCorrection(NamedTuple):
    """Duplicated training rows and their mean targets, zero-padded, for correcting predictions."""

    directions: Tensor  # None if the points are whole rows
    points: Tensor
    targets: Tensor  # the mean of each one's copies
    shares: Tensor  # n / (n + a)
    reach: Tensor  # the squared distance within which a query is that row

    @classmethod
    def of(cls, rows: Table, held_out: HeldOut | None = None) -> "CopyCorrection":
        """Fit how far to move a duplicated row's prediction towards its copies' mean target."""
        before = rows.relations.copies
        rows = rows.replace(relations=rows.relations.replace(copies=None))
        equal, (num_rows, num_columns), width = EqualRows(rows), rows.x.shape, rows.y.width
        capacity = min(num_rows, SETTINGS.most_rows, max(1, SETTINGS.most_values // width))
        directions = np.random.default_rng(0).normal(size=(num_columns, SETTINGS.num_directions))
        points, targets = np.zeros((capacity, directions.shape[1])), np.zeros((capacity, width))
        shares, reach = np.zeros((2, capacity))

        sizes = np.bincount(equal.sets, equal.independent_counts)
        if before is not None:  # rows that a reducer has put together by their labels are no copies
            sizes[equal.sets[before != before[equal.leaders]]] = 0
        if rows.has_target_means:  # so no query would be recognised
            sizes[:] = 0
        kept = np.argsort(-sizes, kind="stable")[: min(capacity, (sizes > 1.5).sum())]
        if count := len(kept):
            means = equal.totals(rows.weights)[kept].toarray()
            targets[:count] = means / np.bincount(equal.sets, rows.weights)[kept, None]
            strength = _best_strength(rows, equal, kept, held_out)
            shares[:count] = sizes[kept] / (sizes[kept] + strength)
            places = rows.x[np.unique(equal.leaders)] @ directions
            points[:count], reach[:count] = places[kept], _reach(places, places[kept]) ** 2
        return cls(directions, points, targets, shares, reach)

    def correct(self, predictions: Tensor, queries: Tensor) -> Tensor:
        ops = backend.ops_for(queries)
        is_traced = backend.is_symbolic(queries) or backend.is_symbolic(self.shares)
        if not is_traced and not backend.to_numpy(self.shares).any():
            return predictions
        if self.directions is not None:
            queries = backend.matmul(ops, queries, self.directions)

        def own_part(squares: Tensor) -> Tensor:
            """Return a matching training row's weighted mean target and, last, its weight."""
            shares = ops.where(squares < self.reach, self.shares, 0 * self.shares)
            total = ops.sum(shares, axis=1, keepdims=True)
            return ops.concatenate([backend.matmul(ops, shares, self.targets), total], 1)

        own = over_distances(ops, queries, self.points, own_part)
        return own[:, :-1] + (1 - own[:, -1:]) * predictions


def leaving_one_out(
    rows: Table, equal: EqualRows, unseen: np.ndarray, fitted: np.ndarray
) -> np.ndarray:
    """Estimate each row's prediction by a fit that has seen its copies, but not the row itself.

    `unseen` are the predictions of fits without any of the copies, and `fitted` those of the fit on
    all rows. How far that has moved towards the copies' mean shows how much each one counts.
    """
    sizes, truth = equal.sizes[equal.sets, None], rows.y.matrix()
    means = equal.totals(rows.observations).toarray()[equal.sets] / sizes
    gaps = means - unseen
    moved = ((fitted - unseen) * gaps).sum(axis=1) / ((gaps**2).sum(axis=1) + 1e-30)
    own_part = moved.clip(0, 1)[:, None] * (truth - means) / np.maximum(sizes - 1, 1)
    return np.where(sizes > 1, fitted - own_part, unseen)


def _best_strength(
    rows: Table, equal: EqualRows, kept: np.ndarray, held_out: HeldOut | None
) -> float:
    """Choose by leave-one-out how many duplicate rows the model's prediction is worth."""
    judged = np.isin(equal.sets, kept)
    model = rows.y.mean(rows.weights)
    if held_out is not None:
        is_known, found = held_out.among(rows, equal.sets)
        if (judged & is_known).any():
            judged, model = judged & is_known, found[judged[is_known]]
    copies, sets, counts = rows.take(judged), equal.sets[judged], equal.independent_counts
    left_out = np.minimum(counts[judged], 1)
    num_others = (np.bincount(equal.sets, counts)[sets] - left_out)[:, None]
    weight, truth = (copies.weights * left_out / counts[judged])[:, None], copies.y.matrix()
    weight_of_others = np.bincount(equal.sets, rows.weights)[sets, None] - weight
    of_others = (equal.totals(rows.weights)[sets].toarray() - weight * truth) / weight_of_others
    scales = scores.target_scales(rows.y, rows.weights)

    def error(strength: float) -> float:
        share = num_others / (num_others + strength)
        misses = (share * of_others + (1 - share) * model - truth) * scales
        return float(copies.weights @ (misses**2).sum(axis=1))

    return min(SETTINGS.strengths, key=error)


def _reach(distinct: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the radius within which a query counts as a duplicate of each of the `points`."""
    gaps = np.sqrt(find_neighbors(distinct, points, min(2, len(distinct))).squares[:, -1])
    usual_length = np.median(np.linalg.norm(distinct, axis=1))
    return np.minimum(SETTINGS.tolerance * usual_length, SETTINGS.share_of_gap * gaps)

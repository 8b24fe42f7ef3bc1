"""Target encoding: a category becomes its count and the mean of its rows' targets.

The means are drawn towards the overall one, as far as a random-effects model finds that the
categories differ by chance (Micci-Barreca). They are stored less that overall mean, so an unseen
category gets 0.

A model could read a training row's label back from a mean that includes it, and also from one that
includes all rows but its fold. So the rows are put in one order, and a training row gets the mean
of the rows before it, as in CatBoost (Prokhorenkova et al.). Each fold computes these ordered means
anew from its own training rows, and gives the rows that it holds out the plain means.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse

from keras_nntrf.backend import sparse
from keras_nntrf.data.targets import Classes, Numbers, Targets, num_scores

_MOST_MEANS = 12  # more classes or targets are projected on this many random directions
_LEAST_STRENGTH, _MOST_STRENGTH = 0.1, 100  # the number of rows that the overall mean counts for


class Cells(NamedTuple):
    """A grouping of rows for target encoding: one cell per category and distinct row or group."""

    of_rows: np.ndarray  # each row's cell
    levels: np.ndarray  # each cell's level
    num_levels: int

    @classmethod
    def of(cls, levels: np.ndarray, num_levels: int, units: np.ndarray) -> "Cells":
        keys, of_rows = np.unique(levels.astype(np.int64) * len(units) + units, return_inverse=True)
        return cls(of_rows, keys // len(units), num_levels)


@dataclasses.dataclass(frozen=True)
class TargetMeans:
    """A target encoder's training data, which gives each category's count and mean target.

    Attributes:
        columns: The `Cells` of each target-encoded column.
        values: The `averaged_values` of the rows' targets, with shape `(rows, means)`.
        weights: Each row's weight. Nothing is learned from a row of weight 0.
        units: Each row's rank for ordered means, shared by duplicate rows and within a group.
        blocks: A number that rows share if a user's splitter treats them alike in every fold.
        total_weight: The weight of all rows, to which a fold's counts are scaled up.
    """

    columns: list[Cells]
    values: np.ndarray
    weights: np.ndarray
    units: np.ndarray
    blocks: np.ndarray
    total_weight: float

    def for_fold(self, train: np.ndarray, others: np.ndarray) -> Self:
        """Restrict target encoding to a fold's `train` rows, without the `others`' labels.

        A fold may split only a sample. Rows outside it count if they could be training rows too.
        """
        is_related = np.isin(self.units, self.units[others])
        could_train = np.isin(self.blocks, self.blocks[train]) & ~is_related
        return dataclasses.replace(self, weights=self.weights * could_train)

    def by_level(self, cells: Cells) -> np.ndarray:
        """Return each category's log count and target means, `(categories, 1 + means)`."""
        cell_totals, level_totals, strength = self._totals(cells)
        return self._encoded(_counts(cells, cell_totals), level_totals, strength)

    def by_row(self, cells: Cells, are_ordered: bool = True) -> np.ndarray:
        """Target-encode each row's category, without the labels of its own group or duplicates.

        A row with weight gets ordered means, and a row without gets the plain ones. Unless they
        `are_ordered`, every row gets the plain means of all rows, as a fitted encoder gives them.
        """
        if not are_ordered:
            return self.by_level(cells)[cells.levels[cells.of_rows]]
        cell_totals, level_totals, strength = self._totals(cells)
        running = np.vstack([0 * cell_totals[:1], np.cumsum(cell_totals[:-1], axis=0)])
        earlier = running - running[np.searchsorted(cells.levels, cells.levels)]
        known = np.where(cell_totals[:, :1] > 0, earlier, level_totals[cells.levels])
        counts = _counts(cells, cell_totals)[cells.levels] - (cell_totals[:, :1] > 0)
        return self._encoded(counts, known, strength)[cells.of_rows]

    def _encoded(self, counts: np.ndarray, totals: np.ndarray, strength: float) -> np.ndarray:
        counts = counts * self.total_weight / (self.weights.sum() or 1.0)
        return np.hstack([np.log1p(counts), totals[:, 1:] / (totals[:, :1] + strength)])

    def _totals(self, cells: Cells) -> tuple[np.ndarray, np.ndarray, float]:
        """Return sums of weights and centred targets by cell and category, and the prior weight."""
        deviations = self.values - self.weights @ self.values / (self.weights.sum() or 1.0)
        terms = np.column_stack([self.weights, self.weights[:, None] * deviations]).T
        by_cell = np.column_stack([np.bincount(cells.of_rows, term) for term in terms])
        by_level = np.column_stack(
            [np.bincount(cells.levels, term, cells.num_levels) for term in by_cell.T]
        )
        return by_cell, by_level, _strength(by_level, (self.weights @ deviations**2).sum())


def _counts(cells: Cells, cell_totals: np.ndarray) -> np.ndarray:
    """Count each category's distinct rows or groups. A sum of weights could reveal their labels."""
    return np.bincount(cells.levels, cell_totals[:, 0] > 0, cells.num_levels)[:, None]


def _strength(level_totals: np.ndarray, sum_of_squares: float) -> float:
    """Estimate target encoding's smoothing: within-category over between-category variance."""
    counts, sums = np.hsplit(level_totals[level_totals[:, 0] > 0], [1])
    total = counts.sum()
    if total <= len(counts) or len(counts) < 2:
        return _MOST_STRENGTH
    explained = (sums**2 / counts).sum()
    within = (sum_of_squares - explained) / (total - len(counts))
    between = (explained - (len(counts) - 1) * within) / (total - (counts**2).sum() / total)
    if between <= 0:
        return _MOST_STRENGTH
    return float(np.clip(within / between, _LEAST_STRENGTH, _MOST_STRENGTH))


def averaged_values(targets: Targets) -> np.ndarray:
    """Return what target encoding averages: the targets, or 12 random projections of more."""
    if targets.width <= _MOST_MEANS:
        return targets.matrix()[:, -num_scores(targets) :]
    directions = np.random.default_rng(0).normal(size=(targets.width, _MOST_MEANS))
    if isinstance(targets, Classes):
        return directions[targets.values]
    scales = targets.values.std(axis=0) if isinstance(targets, Numbers) else 1
    return targets.values / np.where(scales, scales, 1) @ directions


@dataclasses.dataclass(frozen=True)
class FoldInputs:
    """A target-encoded table's inputs, with what is needed to encode them again for each fold.

    Attributes:
        x: The encoder's outputs for all rows of the `means`.
        is_learned: Which columns of `x` are counts or means.
        places: The index in `x` of each row number.
        steps: The functions that have been applied to the rows since the encoder.
    """

    means: TargetMeans
    x: Any
    is_learned: np.ndarray
    places: np.ndarray
    steps: tuple[Callable[[Any], Any], ...] = ()

    def then(self, step: Callable[[Any], Any]) -> Self:
        return dataclasses.replace(self, steps=(*self.steps, step))

    def for_fold(self, train: np.ndarray, others: np.ndarray) -> Self:
        """Restrict target encoding to the row numbers `train`, without the `others`' labels."""
        means = self.means.for_fold(self.places[train], self.places[others])
        return dataclasses.replace(self, means=means)

    def of(self, row_numbers: np.ndarray, are_ordered: bool = True) -> Any:
        """Return the features of the given rows, with their target encoding computed anew."""
        x = self.with_means(self.x[self.places[row_numbers]], row_numbers, are_ordered)
        for step in self.steps:
            x = step(x)
        return x

    def with_means(self, x: Any, row_numbers: np.ndarray, are_ordered: bool = True) -> Any:
        """Write these rows' category counts and target means into `x`, in place if dense."""
        places = self.places[row_numbers]
        learned = np.hstack([self.means.by_row(c, are_ordered)[places] for c in self.means.columns])
        if not sparse.is_sparse(x):
            x[:, self.is_learned] = learned
            return x
        columns = scipy.sparse.eye_array(x.shape[1], format="csr")[self.is_learned]
        others = x.multiply(~self.is_learned)
        return sparse.to_csr(others + scipy.sparse.csr_array(learned) @ columns)

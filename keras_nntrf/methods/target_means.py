"""Target encoding: a category becomes its count and the mean of its rows' targets.

The means are drawn towards the overall one, as far as a random-effects model finds that the
categories differ by chance (Micci-Barreca). They are stored less that overall mean, so an unseen
category gets 0. A training row's own target is among its category's, and a model would learn to
read it back. So training rows get the values of folds that leave them out.
"""

import dataclasses

import numpy as np
import pandas as pd
import scipy.sparse

from keras_nntrf.data import sampling
from keras_nntrf.data.hashing import input_keys, label_keys
from keras_nntrf.data.relations import Relations
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers, Targets, num_scores
from keras_nntrf.validation.inner_folds import InnerFolds, Split


@dataclasses.dataclass(frozen=True)
class TargetMeanSettings:
    """The method's constants.

    Attributes:
        most_means: More classes or targets are projected on this many random directions.
        strengths: The least and the most rows that the overall mean counts for.
        num_folds: Their number, unless the user has given a splitter.
        differing_share: If the targets differ in more of the sets of equal rows, those rows are
            separate observations and no copies.
    """

    most_means: int = 12
    strengths: tuple[float, float] = (0.1, 100)
    num_folds: int = 10
    differing_share: float = 0.1


SETTINGS = TargetMeanSettings()


class TargetMeans:
    """For labelled rows. A column is given by each row's level, a number below `num_levels`."""

    def __init__(self, rows: Table) -> None:
        self._rows = rows
        self._weights = np.zeros(len(rows))
        weights = rows.without_weightless_rows().without_class_weights()[0].weights
        self._weights[rows.weights > 0] = weights
        values = _target_values(rows.y)
        self._deviations = values - np.average(values, 0, self._weights)

    @property
    def width(self) -> int:
        return self._deviations.shape[1]

    def by_level(self, levels: np.ndarray, num_levels: int) -> np.ndarray:
        """A row for each level, with the log of its count and then its means."""
        every = np.arange(len(levels))
        return self._learn(levels, num_levels, every, self._strength(levels, num_levels))

    def out_of_fold(self, levels: np.ndarray, num_levels: int, splits: list[Split]) -> np.ndarray:
        """The same for each row. One that no fold holds out is like one of an unseen level."""
        found, strength = (
            np.zeros((len(levels), 1 + self.width)),
            self._strength(levels, num_levels),
        )
        for train, held in splits:
            found[held] = self._learn(levels, num_levels, train, strength)[levels[held]]
        return found

    def _totals(
        self, levels: np.ndarray, num_levels: int, chosen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each level's weight among the chosen rows, as a column, and its weighted targets."""
        entries = self._weights[chosen], (levels[chosen], chosen)
        members = scipy.sparse.csr_array(entries, (num_levels, len(levels)))
        return members.sum(axis=1)[:, None], members @ self._deviations

    def _learn(
        self, levels: np.ndarray, num_levels: int, chosen: np.ndarray, strength: float
    ) -> np.ndarray:
        counts, sums = self._totals(levels, num_levels, chosen)
        sums -= counts * sums.sum(axis=0) / counts.sum()
        as_of_all_rows = counts * self._weights.sum() / counts.sum()
        return np.hstack([np.log1p(as_of_all_rows), sums / (counts + strength)])

    def _strength(self, levels: np.ndarray, num_levels: int) -> float:
        """The variance within the levels over that between them, by the analysis of variance."""
        counts, sums = self._totals(levels, num_levels, np.arange(len(levels)))
        counts, sums = counts[counts[:, 0] > 0], sums[counts[:, 0] > 0]
        total, (least, most) = counts.sum(), SETTINGS.strengths
        if total <= len(counts) or len(counts) < 2:
            return most
        explained = (sums**2 / counts).sum()
        left = (self._weights @ self._deviations**2).sum() - explained
        within = left / (total - len(counts))
        between = (explained - (len(counts) - 1) * within) / (total - (counts**2).sum() / total)
        return float(np.clip(within / between, least, most)) if between > 0 else most


def _target_values(targets: Targets) -> np.ndarray:
    """What is averaged. It never takes memory for all rows times all classes."""
    if targets.width <= SETTINGS.most_means:
        return targets.matrix()[:, -num_scores(targets) :]
    directions = np.random.default_rng(0).normal(size=(targets.width, SETTINGS.most_means))
    if isinstance(targets, Classes):
        return directions[targets.values]
    scales = targets.values.std(axis=0) if isinstance(targets, Numbers) else 1
    return targets.values / np.where(scales, scales, 1) @ directions


def splits_of(rows: Table) -> list[Split]:
    """Folds that hold out every row with weight, and follow the rows' `groups` and `cv`.

    The rows that a splitter only trains on, such as the earliest, get folds among themselves.
    """
    rows = rows.replace(row_numbers=np.arange(len(rows))).without_weightless_rows()
    copies = np.arange(len(rows)) if _are_observations(rows) else input_keys(rows)
    relations = Relations(rows.relations.groups, rows.relations.sides, copies=copies)
    rows = sampling.in_tie_order(rows.replace(relations=relations))
    splits = _splits(rows)
    rest = rows.take(~np.isin(rows.row_numbers, np.concatenate([[], *(h for _, h in splits)])))
    if len(rest) and relations.sides is not None:
        splits += _splits(rest.replace(relations=rest.relations.replace(sides=None)))
    return splits


def _splits(rows: Table) -> list[Split]:
    folds, numbers = InnerFolds(rows, SETTINGS.num_folds), rows.row_numbers
    return [(numbers[train], numbers[held]) for train, held in folds.splits]


def _are_observations(rows: Table) -> bool:
    """Copies must share a fold. But in a table of few columns, that can hold out whole levels."""
    labels = label_keys(rows.replace(relations=Relations()))
    by_set = pd.Series(labels).groupby(input_keys(rows)).agg(["size", "nunique"])
    differ = by_set["nunique"][by_set["size"] > 1] > 1
    return len(rows.x) == 1 or bool(len(differ) and differ.mean() > SETTINGS.differing_share)

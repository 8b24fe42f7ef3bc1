"""The cross-validation folds on which a method compares its own candidates.

They follow the rows' `groups` and `cv`, and keep equal rows together. After a supervised layer, the
held-out side has that layer's out-of-fold outputs. Target means are computed anew for each fold.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from keras_nntrf.data import sampling, sources
from keras_nntrf.data.checks import TooLittleData
from keras_nntrf.data.relations import HELD_OUT, TRAINING
from keras_nntrf.data.table import Table
from keras_nntrf.validation import scores
from keras_nntrf.validation.equal_rows import EqualRows

Split = tuple[np.ndarray, np.ndarray]  # the positions of the training rows and the held-out ones

_FEW_FOLDS, _MANY_ROWS, _HELD_IN_ONE_FOLD = 5, 20_000, (1000, 4000)


class InnerFolds:
    """Stratified folds of a shuffled `sample`, whose rows all have weight.

    Args:
        num_folds: The number of folds, unless the user has given `cv`.
        enough_rows: Only as many folds are used as it takes to hold out this many rows.
        most_judged: The most rows to hold out in all.

    Attributes:
        sample: The rows, with any huge set of equal ones down-weighted.
        splits: Each fold's training and held-out positions. Empty for very few rows. If the equal
            rows `are_exhaustive`, one fold both trains on and judges all rows.
    """

    def __init__(
        self,
        sample: Table,
        num_folds: int,
        enough_rows: int | None = None,
        most_judged: int | None = None,
    ) -> None:
        self.equal_rows, groups = EqualRows(sample), sample.relations.groups
        factors, leaders = self.equal_rows.tempering(), self.equal_rows.leaders
        self.sample = sample.replace(
            weights=sample.weights * factors, counts=sample.observations * factors
        )
        # A unit is a group or a set of equal rows, and is never split.
        self.units = leaders if groups is None else groups[leaders]
        train, held = self._masks(sample.relations.num_folds or num_folds, enough_rows)
        self._judging = sample.can_be_judged * held.any(axis=0).astype(float)
        if not sample.can_be_judged.all():
            # An earlier layer may have held out more of a rare class than its share.
            self._judging *= sampling.restoring_shares(sample, self._judging > 0)
        if most_judged is not None:
            judged = np.flatnonzero(self._judging)
            self._judging[judged] *= sampling.sample_factors(sample.y.strata()[judged], most_judged)
        pairs = zip(train, held & (self._judging > 0), strict=True)
        self.splits: list[Split] = [
            (np.flatnonzero(a), np.flatnonzero(b)) for a, b in pairs if a.any() and b.any()
        ]

    def _masks(self, num_folds: int, enough_rows: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of the training and the held-out rows, each `(folds, rows)`."""
        if self.equal_rows.are_exhaustive:
            every = np.ones((1, len(self.sample)), bool)
            return every, every
        if (sides := self.sample.relations.sides) is not None:
            by_fold = sides[self.equal_rows.leaders].T
            return by_fold == TRAINING, by_fold == HELD_OUT
        held = self._deal(num_folds)
        if enough_rows is not None and self.sample.can_be_judged.all():
            held = held[: math.ceil(num_folds * min(1, enough_rows / len(self.sample)))]
        return ~held, held

    def _deal(self, num_folds: int) -> np.ndarray:
        """Return held-out masks, `(folds, rows)`, that keep groups and duplicate rows together."""
        units, strata = pd.factorize(self.units)[0], self.sample.y.strata()
        # A unit counts for its rarest class, so that every fold gets some of that class.
        rarest_first = np.argsort(np.bincount(strata)[strata], kind="stable")
        unit_strata = strata[rarest_first[np.unique(units[rarest_first], return_index=True)[1]]]
        numbers = np.empty(len(unit_strata), int)
        numbers[np.lexsort((-np.bincount(units), unit_strata))] = np.arange(len(numbers))
        return numbers[units] % num_folds == np.arange(num_folds)[:, None]

    def mapped(self, function: Callable[[Table], Table]) -> "InnerFolds":
        """Copy the folds, with `function` applied to the sample. It must keep the rows' order."""
        folds = copy.copy(self)
        folds.sample = function(self.sample)
        for cached in ("held", "target_scales"):
            vars(folds).pop(cached, None)
        return folds

    def merged(self, parts: Sequence[slice]) -> "InnerFolds":
        """Merge each slice of folds into one. A user's splitter's folds are only selected."""
        folds = self.mapped(lambda sample: sample)
        if self.sample.relations.sides is not None or self.equal_rows.are_exhaustive:
            folds.splits = [split for part in parts for split in self.splits[part]]
            return folds
        sides = (np.concatenate([held for _, held in self.splits[part]]) for part in parts)
        folds.splits = [
            (np.flatnonzero(~np.isin(self.units, self.units[held])), held) for held in sides
        ]
        return folds

    @classmethod
    def all_held_out(cls, rows: Table) -> "InnerFolds":
        """Make one fold that holds out all `rows`, to score predictions for them."""
        folds, every = cls(rows, 2), np.arange(len(rows))
        folds.splits, folds._judging = [(every[:0], every)], np.ones(len(rows))
        return folds

    @classmethod
    def single(cls, sample: Table, share: float = 0.05) -> "InnerFolds":
        """Make one fold, for a method that is too costly to fit on several.

        It holds out a `share` of the rows, but from 1,000 to 4,000 of them, with more of a rare
        class. With a user's splitter, those come from its last fold.
        """
        relations, sides = sample.relations, sample.relations.sides
        num_folds = _FEW_FOLDS if len(sample) < _MANY_ROWS else 2 * _FEW_FOLDS
        num_folds = relations.num_folds or (num_folds if sides is None else sides.shape[1])
        share = 1 if num_folds == 1 else share  # such rows have been set aside for this
        wanted = int(np.clip(share * len(sample), *_HELD_IN_ONE_FOLD))
        wanted = sampling.rows_for_scores(wanted, sample.y.width)
        folds = cls(sample, num_folds, most_judged=wanted * num_folds)
        folds.require_some()
        return folds.merged([slice(-1, None)])

    def by_fold(self, values: np.ndarray) -> list[np.ndarray]:
        """Split an array with an entry per held-out row into a part for each fold."""
        return np.split(values, np.cumsum([len(held) for _, held in self.splits[:-1]], dtype=int))

    def require_some(self) -> None:
        if not self.splits:
            raise TooLittleData(
                "No fold is left with rows on both sides, since equal rows must share a fold. Pass "
                "another `cv` or `groups`, or more distinct rows."
            )

    def _as_judged(self, rows: Table, positions: np.ndarray) -> Table:
        return rows.replace(weights=rows.weights * self._judging[positions])

    def sides(self, fold: int) -> tuple[Table, Table]:
        """Return the training rows and the held-out rows of one fold."""
        return self.sample.training_side(self.splits[fold][0]), self.held_out(fold)

    def held_out(self, fold: int) -> Table:
        return self._as_judged(self.sample.held_out_side(*self.splits[fold]), self.splits[fold][1])

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def held_positions(self) -> np.ndarray:
        """The index in the sample of each held-out row, one fold after the other."""
        return np.concatenate([held for _, held in self.splits])

    @functools.cached_property
    def held(self) -> Table:
        """The held-out rows of all folds, one fold after the other."""
        rows = self.sample.as_new_rows().take(self.held_positions)
        if self.sample.fold_inputs is not None:
            (x,) = sources.join([(self.held_out(fold).x,) for fold in range(len(self))])
            rows = rows.replace(x=x)
        return self._as_judged(rows, self.held_positions)

    def losses(self, predictions: np.ndarray) -> np.ndarray:
        """Return each held-out row's squared error. Rare classes count as much as common ones."""
        errors = (predictions - self.held.y.matrix()) * self.target_scales
        return (errors**2).sum(axis=1)

    @functools.cached_property
    def target_scales(self) -> np.ndarray:
        return scores.target_scales(self.sample.y, self.sample.weights)

    def joined(self, predictions: Iterable[np.ndarray]) -> np.ndarray:
        """Concatenate the folds' held-out predictions, repeating a single row for a whole fold."""
        pairs = zip(self.splits, predictions, strict=True)
        shaped = (np.broadcast_to(p, (len(held), p.shape[-1])) for (_, held), p in pairs)
        return np.concatenate(list(shaped))

    def losses_of_mean(self) -> np.ndarray:
        """Return each held-out row's squared error when predicted by its fold's mean target."""
        held = map(self.held_out, range(len(self)))
        means = (rows.y.mean(rows.weights) for rows in held)
        return self.losses(self.joined(means))

    def standard_error(self, values: np.ndarray, variances: np.ndarray | None = None) -> float:
        """Return the standard error of held-out rows' mean value, clustered by group or duplicate.

        `variances` holds the variance of each single value, if that is known.
        """
        shares = self.held.weights / self.held.weights.sum()
        terms = shares * (values - shares @ values)
        single = terms**2 if variances is None else shares**2 * variances
        if self.equal_rows.are_exhaustive:  # then each observation counts
            return float(np.sqrt((single / np.maximum(self.held.observations, 1)).sum()))
        by_unit = np.bincount(self.units[self.held_positions], terms)
        return float(np.sqrt(single.sum() + max(0, by_unit @ by_unit - terms @ terms)))

    def gain(self, losses: np.ndarray, over: np.ndarray) -> scores.Gain:
        gains = over - losses
        mean = float(np.average(gains, weights=self.held.weights))
        return scores.Gain(mean, self.standard_error(gains))


def related_rows(table: Table) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that masks the rows to leave out with given rows: copies, group, fold."""
    relations, equal = table.relations, EqualRows(table)

    def mask(positions: np.ndarray) -> np.ndarray:
        if equal.are_exhaustive:
            return np.zeros((len(positions), len(table)), bool)
        is_related = equal.sets[positions, None] == equal.sets
        if relations.groups is not None:
            is_related |= relations.groups[positions, None] == relations.groups
        if relations.sides is not None:
            folds = (relations.sides[positions] == HELD_OUT).argmax(axis=1)
            is_related |= relations.sides.T[folds] != TRAINING
        return is_related

    return mask

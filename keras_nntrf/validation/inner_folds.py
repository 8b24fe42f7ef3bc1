"""The folds on which a method compares its own candidates.

They follow the `groups` and `cv` that travel with the rows, and keep equal rows together. Only
where those are evidence (see `repeats.py`) are their observations dealt out among the folds. So a
side of a fold has a share of each row's weight, which is usually all of it or none.

After a supervised layer, the held-out side has that layer's out-of-fold outputs as its inputs.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats

from keras_nntrf.data import sampling
from keras_nntrf.data.relations import HELD_OUT, TRAINING
from keras_nntrf.data.table import Table
from keras_nntrf.validation import scores
from keras_nntrf.validation.repeats import Repeats

_MOST_DEALT = 10**9


class Side(NamedTuple):
    positions: np.ndarray
    shares: np.ndarray  # of those rows' observations

    @classmethod
    def of(cls, shares: np.ndarray) -> "Side":
        positions = np.flatnonzero(shares > 0)
        return cls(positions, shares[positions].astype(np.float64))

    def rows(self, sample: Table) -> Table:
        rows = sample.take(self.positions)
        return rows.replace(weights=rows.weights * self.shares, counts=rows.repeats * self.shares)


class InnerFolds:
    """Stratified folds of rows that are in random order.

    Args:
        sample: The rows. They all have weight.
        num_folds: Their number, unless the user has given `cv`.
        enough_rows: Only as many folds are used as it takes to hold out this many rows.
        most_judged: Of more rows, only a sample of this many is held out.
        strict: Whether equal rows share a fold even where they are evidence.

    Attributes:
        sample: The rows, with the weight of any huge set of equal ones tempered.
        splits: The training side and the held-out side of each fold. With very few rows, none.
        divides_repeats: Whether equal rows can be on both sides.
    """

    def __init__(
        self,
        sample: Table,
        num_folds: int,
        enough_rows: int | None = None,
        most_judged: int | None = None,
        strict: bool = False,
    ) -> None:
        relations, leaders = sample.relations, np.arange(len(sample))
        self.sample, self.repeats, self.divides_repeats = sample, Repeats(sample), False
        if self.repeats.sizes.max() > 1:
            factors = self.repeats.tempering()
            self.sample = Side(leaders, factors).rows(sample)
            self.divides_repeats = self.repeats.are_evidence and not strict
            leaders = leaders if self.divides_repeats else self.repeats.leaders
        # The rows of a unit depend on each other.
        self.units = leaders if relations.groups is None else relations.groups[leaders]
        self._are_counts = self.divides_repeats and relations.groups is None
        train, held = self._shares(leaders, relations.num_folds or num_folds, enough_rows)
        self._judging = sample.can_be_judged * (held > 0).any(axis=0).astype(float)
        if not sample.can_be_judged.all():
            # An earlier layer may have held out more of a rare class than its share.
            strata = sample.y.strata()
            totals, judged = (np.bincount(strata, sample.weights * m) for m in (1, self._judging))
            shares = (totals / totals.sum())[strata] * judged.sum()
            self._judging *= shares / np.where(judged > 0, judged, 1)[strata]
        if most_judged is not None:
            judged = np.flatnonzero(self._judging)
            self._judging[judged] *= sampling.sample_factors(sample.y.strata()[judged], most_judged)
        pairs = zip(train, held * (self._judging > 0), strict=True)
        self.splits = [(Side.of(a), Side.of(b)) for a, b in pairs if a.any() and b.any()]

    def _shares(
        self, leaders: np.ndarray, num_folds: int, enough_rows: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each fold, the share of each row that it trains on, and that it holds out."""
        if (sides := self.sample.relations.sides) is not None:
            return sides[leaders].T == TRAINING, sides[leaders].T == HELD_OUT
        held = self._deal(num_folds)
        if enough_rows is not None and self.sample.can_be_judged.all():
            held = held[: math.ceil(num_folds * min(1, enough_rows / len(self.sample)))]
        return 1 - held, held

    def _deal(self, num_folds: int) -> np.ndarray:
        """For each fold, the share of each row that it holds out."""
        if self._are_counts:
            # At random. Equal parts would give both sides the same noise in their labels.
            counts = np.clip(np.round(self.sample.repeats), 1, _MOST_DEALT).astype(int)
            dealt = np.random.default_rng(0).multinomial(counts, [1 / num_folds] * num_folds)
            return dealt.T / counts
        units, strata = pd.factorize(self.units)[0], self.sample.y.strata()
        # A unit counts for its rarest class, so that every fold gets some of that class.
        rarest_first = np.argsort(np.bincount(strata)[strata], kind="stable")
        unit_strata = strata[rarest_first[np.unique(units[rarest_first], return_index=True)[1]]]
        numbers = np.empty(len(unit_strata), int)
        numbers[np.lexsort((-np.bincount(units), unit_strata))] = np.arange(len(numbers))
        return (numbers[units] % num_folds == np.arange(num_folds)[:, None]).astype(np.float32)

    def mapped(self, function: Callable[[Table], Table]) -> "InnerFolds":
        """The same folds, of rows whose inputs, targets or weights the function has changed."""
        folds = copy.copy(self)
        folds.sample = function(self.sample)
        for cached in ("held", "_target_scales"):
            vars(folds).pop(cached, None)
        return folds

    def last_only(self) -> "InnerFolds":
        """The last fold alone. It also trains on the units that it has no need to hold out."""
        folds, (train, held) = copy.copy(self), self.splits[-1]
        if self.sample.relations.sides is None and not self._are_counts:
            train = Side.of(~np.isin(self.units, self.units[held.positions]))
        folds.splits = [(train, held)]
        return folds

    @classmethod
    def all_held_out(cls, rows: Table) -> "InnerFolds":
        """A single fold without training rows, for judging predictions of a user's own rows."""
        folds, every = cls(rows, 2, strict=True), np.ones(len(rows))
        folds.splits, folds._judging = [(Side.of(0 * every), Side.of(every))], every
        return folds

    def require_some(self) -> None:
        if not self.splits:
            raise ValueError(
                "No fold is left with rows on both sides, since equal rows must share a fold. Pass "
                "another `cv` or `groups`, or more distinct rows."
            )

    def _held_rows(self, side: Side) -> Table:
        rows = side.rows(self.sample.as_new_rows())
        return rows.replace(weights=rows.weights * self._judging[side.positions])

    def sides(self, fold: int) -> tuple[Table, Table]:
        """The training rows and the held-out rows of one fold."""
        return self.splits[fold][0].rows(self.sample.replace(upstream=None)), self.held_out(fold)

    def held_out(self, fold: int) -> Table:
        return self._held_rows(self.splits[fold][1])

    def __len__(self) -> int:
        return len(self.splits)

    @functools.cached_property
    def _all_held(self) -> Side:
        return Side(*map(np.concatenate, zip(*(held for _, held in self.splits), strict=True)))

    @property
    def held_positions(self) -> np.ndarray:
        """The place in the sample of each row of `held`."""
        return self._all_held.positions

    @functools.cached_property
    def held(self) -> Table:
        """The held-out rows of all folds, one fold after the other."""
        return self._held_rows(self._all_held)

    def losses(self, predictions: np.ndarray) -> np.ndarray:
        """The squared error of each held-out row. Rare classes count as much as common ones."""
        errors = (predictions - self.held.y.matrix()) * self._target_scales
        return (errors**2).sum(axis=1)

    @functools.cached_property
    def _target_scales(self) -> np.ndarray:
        return scores.target_scales(self.sample.y, self.sample.weights)

    def joined(self, predictions: Iterable[np.ndarray]) -> np.ndarray:
        """Each fold's predictions, which can also be one row for all, in the order of `held`."""
        pairs = zip(self.splits, predictions, strict=True)
        shaped = (np.broadcast_to(p, (len(s.positions), p.shape[-1])) for (_, s), p in pairs)
        return np.concatenate(list(shaped))

    def losses_of_mean(self) -> np.ndarray:
        """The losses of predicting the mean target in every row."""
        held = map(self.held_out, range(len(self)))
        means = (rows.y.mean(rows.weights) for rows in held)
        return self.losses(self.joined(means))

    def _standard_error(self, values: np.ndarray, variances: np.ndarray | None = None) -> float:
        """That of the weighted mean of a value per held-out row, clustered by unit.

        `variances` are those of the single values, if they are known.
        """
        shares = self.held.weights / self.held.weights.sum()
        terms = shares * (values - shares @ values)
        single = terms**2 if variances is None else shares**2 * variances
        if self._are_counts:
            return float(np.sqrt((single / np.maximum(self.held.repeats, 1)).sum()))
        by_unit = np.bincount(self.units[self.held_positions], terms)
        return float(np.sqrt(single.sum() + max(0, by_unit @ by_unit - terms @ terms)))

    def gain(self, losses: np.ndarray, over: np.ndarray) -> scores.Gain:
        gains = over - losses
        mean = float(np.average(gains, weights=self.held.weights))
        return scores.Gain(mean, self._standard_error(gains))

    def significance(self, predictions: np.ndarray) -> float:
        """How far beyond chance the predictions follow the targets, as a normal deviate.

        It goes by the predictions' ranks, so that one lucky row of a rare class cannot decide.
        """
        shares = self.held.weights / self.held.weights.sum()
        ranks = scipy.stats.rankdata(predictions.astype(np.float32), axis=0)
        targets = self.held.y.matrix() * self._target_scales
        overall = self._covariance_ratio(ranks - shares @ ranks, targets - shares @ targets)
        if self.sample.relations.groups is None:
            return overall
        # The standard error comes from the groups, of which there may be few.
        groups = pd.factorize(self.units[self.held_positions])[0]
        across = scipy.stats.norm.isf(scipy.stats.t.sf(overall, max(groups.max(), 1)))
        # But telling the rows of one group apart is evidence, however few groups there are.
        members = scipy.sparse.csr_array((shares, (groups, np.arange(len(groups)))))
        found, wanted = (
            v - (members @ v / members.sum(axis=1)[:, None])[groups] for v in (ranks, targets)
        )
        return float(max(across, self._covariance_ratio(found, wanted, is_clustered=False)))

    def _covariance_ratio(
        self, found: np.ndarray, targets: np.ndarray, is_clustered: bool = True
    ) -> float:
        """The covariance of centred values over its standard error."""
        shares = self.held.weights / self.held.weights.sum()
        products = (found * targets).sum(axis=1)
        # What each product would vary by if the targets were shuffled.
        variances = ((found @ ((targets.T * shares) @ targets)) * found).sum(axis=1).clip(0)
        error = (
            self._standard_error(products, variances)
            if is_clustered
            else np.sqrt(shares**2 @ variances)
        )
        return float(shares @ products / (error + 1e-6))


def related_rows(table: Table) -> Callable[[np.ndarray], np.ndarray]:
    """For leave-one-out: given some positions, a mask of the rows that each may not learn from.

    A row of a table of counts may learn from its other observations, so it is not in its own mask.
    """
    relations, repeats = table.relations, Repeats(table)
    units = np.arange(len(table)) if repeats.are_evidence else repeats.sets
    stands_alone = (table.repeats <= 1) | (not repeats.are_evidence)

    def mask(positions: np.ndarray) -> np.ndarray:
        is_related = (units[positions, None] == units) & stands_alone
        if relations.groups is not None:
            is_related |= relations.groups[positions, None] == relations.groups
        if relations.sides is not None:
            folds = (relations.sides[positions] == HELD_OUT).argmax(axis=1)
            is_related |= relations.sides.T[folds] != TRAINING
        return is_related

    return mask

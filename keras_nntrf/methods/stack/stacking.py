"""Stacking: a weighted mean of several predictors, weighted by their out-of-fold predictions.

The weights are the likeliest for the members' out-of-fold predictions (Wolpert; Breiman), under a
mild prior that they are equal. The mean is then calibrated on the same predictions.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data import sampling
from keras_nntrf.data.relations import HELD_OUT, TRAINING, Upstream
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.validation import calibration
from keras_nntrf.validation.calibration import Calibration
from keras_nntrf.validation.inner_folds import InnerFolds


@dataclasses.dataclass(frozen=True)
class StackSettings:
    """The constants of stacking.

    Attributes:
        num_folds: The folds that the members share, unless the user has given `cv`.
        most_rows_in_folds: More rows share one set of held-out rows instead.
        num_quick_folds, quick_rows_in_folds: The same two for a quick fit.
        held_share: The share of the rows in that set, up to 4,000 rows.
        pull: The prior's factor on the squared distance from equal weights.
        least_weight: A member with less is not worth storing.
        least_probability: A member's probabilities count as at least this.
    """

    num_folds: int = 5
    most_rows_in_folds: int = 10_000
    num_quick_folds: int = 3
    quick_rows_in_folds: int = 5000
    held_share: float = 0.15
    pull: float = 5
    least_weight: float = 0.05
    least_probability: float = 1e-7


SETTINGS = StackSettings()
_TOTAL_FACTORS = 0.25, 2  # repeated large rows can inflate the predictions of the others far


def with_shared_folds(rows: Table, is_quick: bool = False) -> Table:
    """Attach to distinct, shuffled `rows` the folds that all models of a stacked ensemble share."""
    most_rows, num_folds = SETTINGS.most_rows_in_folds, SETTINGS.num_folds
    if is_quick:
        most_rows, num_folds = SETTINGS.quick_rows_in_folds, SETTINGS.num_quick_folds
    is_many = len(rows) > most_rows
    folds = InnerFolds.single(rows, SETTINGS.held_share) if is_many else InnerFolds(rows, num_folds)
    folds.require_some()
    sides = np.zeros((len(rows), len(folds)), np.int8)
    for fold, (train, held) in enumerate(folds.splits):
        sides[train, fold], sides[held, fold] = TRAINING, HELD_OUT
    upstream = (rows.upstream or Upstream()).replace(is_examined=True, projection=None)
    if is_many:  # so that any sample of the rows begins with those that are held out
        upstream = upstream.replace(is_judged=sides[:, 0] == HELD_OUT)
    relations = rows.relations
    if not folds.equal_rows.are_exhaustive:
        relations = relations.replace(sides=sides, num_folds=None)
    return rows.replace(relations=relations, upstream=upstream)


def judged_on(rows: Table, is_held: np.ndarray) -> InnerFolds:
    """Return a stacked ensemble's folds for a sample of `rows`, validating only where `is_held`."""
    assert rows.upstream is not None
    rows = rows.replace(upstream=rows.upstream.replace(is_judged=is_held))
    if len(rows) > SETTINGS.most_rows_in_folds:
        rows = sampling.sample_rows(rows, SETTINGS.most_rows_in_folds, 0, keep_shares=True)
    folds = InnerFolds(rows, SETTINGS.num_folds)
    folds.require_some()
    return folds


def best_weights(predictions: Sequence[np.ndarray], held: Table, drop: bool) -> np.ndarray:
    """Fit a stacked ensemble's weights on held-out rows. With `drop`, small ones become 0."""
    likelihood = _Likelihood(predictions, held)
    is_kept = np.ones(len(predictions), bool)
    while True:
        weights = _minimize(likelihood, is_kept)
        least = np.where(is_kept, weights, np.inf).argmin()
        if not drop or weights[least] >= min(SETTINGS.least_weight, 1 / len(weights)):
            return weights
        is_kept[least] = False


class _Likelihood:
    """The mean negative log likelihood of a stacked ensemble's weights, and its gradient."""

    def __init__(self, predictions: Sequence[np.ndarray], held: Table) -> None:
        self.num_rows, self._shares = len(held), held.weights / held.weights.sum()
        self._is_normal, truth = isinstance(held.y, Numbers), held.y.values
        if self._is_normal:
            scales = truth.std(axis=0) + 1e-300
            self._terms = np.stack([(found - truth) / scales for found in predictions], -1)
            return
        if isinstance(held.y, Classes):
            right = [np.take_along_axis(found, truth[:, None], 1) for found in predictions]
        else:
            right = [np.where(truth, found, 1 - found) for found in predictions]
        self._terms = np.stack(right, -1).clip(SETTINGS.least_probability, 1).astype(np.float64)

    def __call__(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixed = self._terms @ weights
        if self._is_normal:
            variance = self._shares @ (mixed**2).sum(axis=1) + 1e-30
            loss, slopes = np.log(variance) / 2, mixed / variance
        else:
            loss, slopes = -self._shares @ np.log(mixed).sum(axis=1), -1 / mixed
        return float(loss), np.einsum("i,ij,ijk->k", self._shares, slopes, self._terms)


def _minimize(likelihood: _Likelihood, is_kept: np.ndarray) -> np.ndarray:
    equal, pull = is_kept / is_kept.sum(), SETTINGS.pull / likelihood.num_rows

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = likelihood(weights)
        return loss + pull * ((weights - equal) ** 2).sum(), gradient + 2 * pull * (weights - equal)

    found = scipy.optimize.minimize(
        objective,
        equal,
        method="SLSQP",
        jac=True,
        bounds=[(1e-9 * kept, 1.0 * kept) for kept in is_kept],
        constraints=scipy.optimize.LinearConstraint(np.ones(len(equal)), 1, 1),
        tol=1e-10,
    ).x
    return found / found.sum()


class Blend(NamedTuple):
    """The weights and calibration that combine the predictions of a stacked ensemble's models."""

    weights: Tensor
    slopes: Tensor
    shifts: Tensor
    origins: Tensor  # this and the next standardise numeric targets for the layout
    units: Tensor

    @classmethod
    def of(
        cls, weights: np.ndarray, mean: np.ndarray, folds: InnerFolds, calibrate: bool
    ) -> "Blend":
        """Calibrate `mean`, a stacked ensemble's weighted mean of out-of-fold predictions."""
        held, sample = folds.held, folds.sample
        origins, units = np.zeros(held.y.width), np.ones(held.y.width)
        found = calibration.shared_slopes([1.0], held.y.width)
        if isinstance(held.y, Numbers):
            origins, units = sample.y.mean(sample.weights), sample.y.values.std(axis=0)
            if calibrate:
                slopes = calibration.shrinkage(
                    mean - origins, held.y.values - origins, held.weights
                )
                found = Calibration(slopes[None], (1 - slopes) * origins)
        elif calibrate:
            found = calibration.calibrate([_logits(mean, held.y.task)], held, [1.0], sample)
        return cls(weights, *found, origins, np.where(units > 0, units, 1))

    def calibrated(self, mean: Tensor, task: str) -> Tensor:
        found = Calibration(self.slopes, self.shifts)
        if task == "regression":
            return found.logits([mean])
        return found.probabilities([_logits(mean, task)], task)

    def coordinates(self, predictions: Tensor, task: str) -> Tensor:
        """Standardise predictions as inputs of an embedding, keeping one column for two classes."""
        is_binary = task == "classification" and predictions.shape[1] == 2
        return ((predictions - self.origins) / self.units)[:, int(is_binary) :]


class Sign(NamedTuple):
    """A correction that keeps predicted amounts, such as prices, at the targets' sign and total."""

    sides: Tensor  # for each target, 1 or -1 if its predictions must have that sign, or else 0
    factors: Tensor

    @classmethod
    def of(cls, predictions: np.ndarray, targets: np.ndarray) -> "Sign":
        """Find the targets to clip at 0: those of one sign whose training predictions cross 0.

        Otherwise 0 may be no bound at all, and a trend can go on through it.
        """
        sides = _common_signs(targets)
        return cls(sides * (predictions * sides < 0).any(axis=0), np.ones(len(sides)))

    def with_total(self, rows: Table, own: np.ndarray, from_copies: np.ndarray) -> "Sign":
        """Fit factors on the predictions `own`, so that `own + from_copies` totals the targets."""
        wanted, found = rows.weights @ (rows.y.values - from_copies), rows.weights @ own
        is_amount = (_common_signs(rows.y.values) != 0) & (wanted * found > 0)
        factors = np.divide(wanted, found, out=np.ones(len(found)), where=is_amount)
        return self._replace(factors=factors.clip(*_TOTAL_FACTORS))

    def kept(self, predictions: Tensor) -> Tensor:
        ops = backend.ops_for(predictions)
        return ops.where(predictions * self.sides < 0, 0 * predictions, predictions * self.factors)


def _common_signs(targets: np.ndarray) -> np.ndarray:
    return np.asarray(1.0 * (targets >= 0).all(axis=0) - (targets <= 0).all(axis=0))


def with_likeliest(probabilities: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Swap two probabilities in each row, so that the row's entry in `classes` is the likeliest."""
    rows, best, found = np.arange(len(classes)), probabilities.argmax(axis=1), probabilities.copy()
    found[rows, classes], found[rows, best] = found[rows, best], found[rows, classes]
    return found


def tempering(probabilities: np.ndarray, held: Table) -> Calibration:
    """Fit a temperature and class shifts that calibrate the probabilities of held-out rows."""
    return calibration.calibrate([_logits(probabilities, held.y.task)], held, [0.5])


def tempered(probabilities: Tensor, found: Calibration) -> Tensor:
    return found.probabilities([_logits(probabilities, "classification")], "classification")


def weighted_mean(predictions: Sequence[Tensor], weights: Tensor) -> Tensor:
    return sum(weights[place] * found for place, found in enumerate(predictions))


def _logits(mean: Tensor, task: str) -> Tensor:
    ops = backend.ops_for(mean)
    return calibration.log_odds(
        lambda shares: ops.log(ops.maximum(shares, SETTINGS.least_probability)), mean, task
    )

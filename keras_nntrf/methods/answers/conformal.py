"""Intervals and sets of classes that hold the truth as often as was asked (conformal prediction).

Each held-out row gets a score for how far its prediction missed. A new row is exchangeable with
those, so its own score stays below their quantile as often as that quantile says (Vovk, Gammerman
and Shafer).

For a class, the score is the probability that the true one got, and each class has a quantile of
its own (Sadinle, Lei and Wasserman). For several labels it is the least probability of a true one.

For a number, the score is the residual over its expected size (Papadopoulos), which is cross-fitted
too. Each end of the interval has its own quantile, so skewed residuals make it lopsided.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy.stats

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data.columns import FLOAT32_MAX
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.methods.answers.error_sizes import Unseen, expected_sizes, fit_sizes
from keras_nntrf.methods.trees.arrays import Trees
from keras_nntrf.validation.cross_fitting import Transform, cross_fit

_NUM_STEPS = 1000  # in which the scores' quantiles are kept
_MOST_TARGETS = 10  # the most targets whose error sizes are learned by trees
_LEAST_SIZE = 0.03  # is added to each residual's size, as a share of the usual one
_NUM_FOLDS = 4
_ROUNDING = 1e-6  # the share of a probability that another runtime's rounding may take
_STORED_PRECISION = 0.02  # of a residual, so that a file has no row's own


class Scores(NamedTuple):
    """The quantiles of held-out rows' conformal scores, and the effective number of rows."""

    quantiles: np.ndarray  # (steps, columns)
    num_rows: np.ndarray  # (1,), or (columns,) if each column has other rows

    @classmethod
    def of(cls, scores: np.ndarray, rows: Table, num_steps: int = _NUM_STEPS) -> "Scores":
        """Summarise conformal scores, `(rows, columns)`, by their weighted quantiles."""
        if not len(rows):
            return cls(np.zeros((num_steps + 1, scores.shape[1])), np.zeros(1))
        shares = np.linspace(0, 1, num_steps + 1)
        found = np.quantile(scores, shares, 0, weights=rows.weights, method="inverted_cdf")
        return cls(found, np.array([_effective_rows(scores, rows)]))

    def thresholds(self, coverage: float, has_two_ends: bool) -> np.ndarray:
        """Return the lowest and highest conformal scores within `coverage`, `(2, columns)`."""
        missed, count = (1 - coverage) / (1 + has_two_ends), int(self.num_rows[0])
        if not count:
            raise ValueError(
                "A coverage needs rows that the model has not learned from, but it could hold none "
                "out. Adapt on more rows that differ from each other."
            )
        if count < (needed := _rows_needed(missed)):
            raise ValueError(
                f"A coverage of {coverage:g} needs {needed:,} held-out rows, but this model had "
                f"{count:,}. Rows count for less if their weights differ much, or if those of a "
                "group miss alike. Ask for a lower coverage, or adapt on more distinct rows."
            )
        step = _step(missed, count, len(self.quantiles) - 1)
        return self.quantiles[[step, -1 - step]]

    def thresholds_by_class(self, coverage: float, overall: float) -> np.ndarray:
        """Return each class's lowest accepted conformal score. Rare classes share one."""
        missed, counts, num_steps = 1 - coverage, self.num_rows, len(self.quantiles) - 1
        steps = [_step(missed, count, num_steps) for count in counts]
        own, are_few = self.quantiles[steps, np.arange(len(counts))], counts < _rows_needed(missed)
        if total := counts[are_few].sum():
            pooled = self.quantiles[:, are_few]
            weights = np.broadcast_to(counts[are_few], pooled.shape)
            share = _step(missed, total, num_steps) / num_steps
            overall = np.quantile(pooled, share, weights=weights, method="inverted_cdf")
        return np.where(are_few, overall, own)


def _rows_needed(missed: float) -> int:
    return math.ceil(round(1 / missed, 6)) - 1


def _step(missed: float, count: float, num_steps: int) -> int:
    """Return the index of the conformal quantile with a miss rate of at most `missed`."""
    # The new row could be the most extreme of all, so it counts among them.
    rank = math.floor(round(missed * (count + 1), 6))
    return max(math.ceil(rank / max(count, 1) * num_steps) - 1, 0)


def _effective_rows(scores: np.ndarray, rows: Table) -> int:
    """Return Kish's effective sample size of conformal scores, given row weights and groups."""
    shares, groups = rows.weights / rows.weights.sum(), rows.relations.groups
    variance = shares @ shares
    if groups is not None:
        between = np.bincount(groups, shares) @ np.bincount(groups, shares)
        ranks = scipy.stats.rankdata(scores.astype(np.float32), axis=0)
        deviations = abs(ranks - ranks.mean())
        likeness = max(_likeness(v, shares, groups) for v in (*ranks.T, *deviations.T))
        variance += likeness * (between - variance)
    return round(1 / variance)


def _likeness(values: np.ndarray, shares: np.ndarray, groups: np.ndarray) -> float:
    """Estimate the share of the values' variance that lies between groups, from 0 to 1."""
    sizes = np.bincount(groups, shares)
    means = np.bincount(groups, shares * values)[groups] / sizes[groups]
    total, within = (shares @ (values - mean) ** 2 for mean in (shares @ values, means))
    freedom = 1 - shares**2 @ (1 / sizes[groups])
    if total * freedom < 1e-9:
        return 1.0
    return float(np.clip(1 - within / freedom / (total / (1 - shares @ shares)), 0, 1))


def fit_sets(held: Table, probabilities: np.ndarray) -> tuple[Scores, Scores | None]:
    """Calibrate conformal prediction sets: return score quantiles overall and, if any, by class."""
    if not isinstance(held.y, Classes):
        scores = np.where(held.y.values, probabilities, 1).min(axis=1, keepdims=True)
        return Scores.of(scores, held), None
    scores = np.take_along_axis(probabilities, held.y.values[:, None], axis=1)
    num_steps = min(_NUM_STEPS, 2 * held.class_sizes.max() + 2)
    members = (held.y.values == code for code in range(held.y.width))
    by_class = [Scores.of(scores[is_own], held.take(is_own), num_steps) for is_own in members]
    return Scores.of(scores, held), Scores(*map(np.hstack, zip(*by_class, strict=True)))


def label_sets(probabilities: Tensor, thresholds: Tensor) -> Tensor:
    return probabilities >= thresholds[0] * (1 - _ROUNDING)


def usual_sizes(residuals: np.ndarray) -> np.ndarray:
    """Return each target's mean absolute residual, in which an outlier counts for little."""
    if not len(residuals):
        return np.ones(residuals.shape[1])
    sizes = np.abs(residuals)
    usual = np.minimum(sizes, np.quantile(sizes, 0.98, axis=0, method="lower")).mean(axis=0)
    return np.where(usual > 0, usual, 1)


def fit_intervals(held: Table) -> tuple[Scores, Trees | None]:
    """Calibrate conformal prediction intervals on rows whose `x` begins with the predictions."""
    residuals, trees = held.y.values - held.x[:, : held.y.width], None
    if held.y.width <= _MOST_TARGETS and len(held):
        sizes = np.abs(residuals) / usual_sizes(residuals) + _LEAST_SIZE
        # A splitter may have held out only one set of rows, which then needs folds of its own.
        relations = held.relations.replace(sides=None)
        rows = held.replace(targets=Numbers(sizes), row_numbers=np.arange(len(held)))

        def fit(train: Table) -> Transform:
            return functools.partial(expected_sizes, fit_sizes(train))

        found = cross_fit(rows, fit, _NUM_FOLDS)
        if found := found or cross_fit(rows.replace(relations=relations), fit, _NUM_FOLDS):
            residuals = residuals[found.row_numbers] / found.outputs
            held, trees = held.take(found.row_numbers), fit_sizes(rows)
    scores = Scores.of(residuals, held)
    with np.errstate(divide="ignore"):
        logs = np.ceil(np.log(np.abs(scores.quantiles)) / _STORED_PRECISION) * _STORED_PRECISION
    return scores._replace(quantiles=np.sign(scores.quantiles) * np.exp(logs)), trees


def limits_of(targets: np.ndarray) -> np.ndarray:
    """Return bounds for prediction intervals, `(2, targets)`: 0 on a side that no target is on."""
    has_that_sign = [(targets < 0).any(axis=0), (targets > 0).any(axis=0)]
    return np.where(has_that_sign, [[-FLOAT32_MAX], [FLOAT32_MAX]], 0)


def interval(
    x: Tensor, thresholds: Tensor, limits: Tensor, trees: Trees | None, unseen: Unseen | None
) -> Tensor:
    """Return prediction intervals' lower, then upper ends. `x` begins with the predictions."""
    ops, width = backend.ops_for(x), thresholds.shape[1]
    predictions, sizes = x[:, :width], 1.0 if trees is None else expected_sizes(trees, x)
    ends = [predictions + sizes * thresholds[end] for end in (0, 1)]
    if unseen is None:
        return ops.concatenate([ops.minimum(ops.maximum(v, limits[0]), limits[1]) for v in ends], 1)
    # What is unseen can move the target either way, however lopsided the usual errors are.
    widening = ops.sqrt(sizes * sizes + unseen.added_variance(x[:, width:])) - sizes
    margin = widening * (thresholds[1] - thresholds[0]) / 2
    # A trend that has taken the whole interval through 0 shows that 0 is no limit.
    lowest, highest = (ops.where(margin > 0, end, 0 * end) for end in ends)
    low = ops.where(highest < limits[0], -FLOAT32_MAX + 0 * predictions, limits[0])
    high = ops.where(lowest > limits[1], FLOAT32_MAX + 0 * predictions, limits[1])
    ends = [ends[0] - margin, ends[1] + margin]
    return ops.concatenate([ops.minimum(ops.maximum(v, low), high) for v in ends], 1)

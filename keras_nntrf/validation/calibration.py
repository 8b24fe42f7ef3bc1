"""Calibration of a predictor's scores into probabilities, fitted on held-out rows.

This is Platt's scaling with several features: the logits are a weighted sum of them and of the
classes' log shares. A feature has a column per class or label, and one slope for all of those.

A predictor is often more timid about a rare class than about the others. So a second step, vector
scaling, stretches and shifts each class's logit. The rarer the class, the more freely it may.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Labels, Targets
from keras_nntrf.validation import scores

_LEAST_PROBABILITY = 1e-6  # for all classes together
_STEEPEST = 100
_FREEDOM = 0.3  # the prior deviation of a class's stretch, for each unit of its scale above 1


class Calibration(NamedTuple):
    """The slopes and shifts that turn a predictor's features into logits, as arrays or tensors."""

    slopes: Tensor  # a row per feature, and a column per class or label
    shifts: Tensor  # one per class or label

    def logits(self, features: Sequence[Tensor]) -> Tensor:
        return sum(self.slopes[i] * feature for i, feature in enumerate(features)) + self.shifts

    def probabilities(self, features: Sequence[Tensor], task: str) -> Tensor:
        """Return calibrated probabilities, `(rows, classes)`, which are never exactly 0."""
        ops, logits = backend.ops_for(features[0]), self.logits(features)
        if task == "multilabel":
            found, width = ops.sigmoid(logits), 2
        else:
            found, width = ops.softmax(logits), self.shifts.shape[0]
        return found * (1 - _LEAST_PROBABILITY) + _LEAST_PROBABILITY / width

    def with_class_weights(self, factors: np.ndarray) -> "Calibration":
        """Adjust by Bayes's rule for classes that are `factors` times as common."""
        return self._replace(shifts=self.shifts + np.log(factors))


def log_odds(function: Callable[[Tensor], Tensor], shares: Tensor, task: str) -> Tensor:
    """Return `function(shares)`, such as the log, minus `function(1 - shares)` if multilabel."""
    return function(shares) - function(1 - shares) if task == "multilabel" else function(shares)


def base_rates(targets: Targets, weights: np.ndarray) -> np.ndarray:
    """Return the weighted share of each class or label, smoothed by one evenly spread row."""
    even = 0.5 if isinstance(targets, Labels) else 1 / targets.width
    return (targets.mean(weights) * len(weights) + even) / (len(weights) + 1)


def log_loss(probabilities: np.ndarray, rows: Table) -> float:
    """Return the weighted sum of the rows' log losses."""
    return float(rows.weights @ losses_by_row(probabilities, rows))


def losses_by_row(predictions: np.ndarray, rows: Table) -> np.ndarray:
    """Return each row's log loss or, for numeric targets, its standardised squared error."""
    if isinstance(rows.y, Classes):
        return -np.log(np.take_along_axis(predictions, rows.y.values[:, None], axis=1))[:, 0]
    if isinstance(rows.y, Labels):
        return -np.log(np.where(rows.y.values, predictions, 1 - predictions)).sum(axis=1)
    spreads = rows.y.values.std(axis=0)
    return (((predictions - rows.y.values) / np.where(spreads, spreads, 1)) ** 2).sum(axis=1)


def shrinkage(found: np.ndarray, wanted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each column's least-squares slope of `wanted` on `found`, clipped to 0 to 1."""
    return np.clip((weights @ (found * wanted)) / (weights @ found**2 + 1e-300), 0, 1)


def shared_slopes(slopes: Sequence[float], width: int) -> Calibration:
    return Calibration(np.outer(slopes, np.ones(width)), np.zeros(width))


def calibrate(
    features: Sequence[np.ndarray], rows: Table, start: Sequence[float], among: Table | None = None
) -> Calibration:
    """Fit Platt scaling of `features`, with non-negative slopes, by log loss on held-out `rows`.

    Each feature is `(rows, classes)`. If `rows` is a part of the table `among`, that table gives
    the class shares, so that a class without held-out rows is not ruled out.
    """
    loss, among = _LogLoss(rows), among or rows
    prior = log_odds(np.log, base_rates(among.y, among.weights), rows.y.task)
    terms = np.array([*features, np.broadcast_to(prior, loss.truth.shape)], np.float64)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(np.tensordot(point, terms, 1))
        return value, np.tensordot(terms, gradient, 2)

    bounds = [(0, _STEEPEST)] * len(features) + [(-10, 10)]
    *slopes, factor = _minimize(objective, [*start, 0], bounds)
    found = shared_slopes(slopes, rows.y.width)._replace(shifts=factor * prior)
    freedom = _FREEDOM * (scores.target_scales(rows.y, rows.weights) - 1)
    return _vector_scaled(found, found.logits(features), loss, freedom) if freedom.any() else found


def _vector_scaled(
    shared: Calibration, logits: np.ndarray, loss: "_LogLoss", freedom: np.ndarray
) -> Calibration:
    """Add a slope and shift per class to a calibration, under a normal prior of std `freedom`."""
    # A stretch leaves a class's mean logit among its own and the other rows about where it was.
    own, others = (
        (side * logits).sum(axis=0) / side.sum(axis=0) for side in (loss.truth, 1 - loss.truth)
    )
    pivots = (own + others) / 2
    offsets = logits - pivots

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        stretches, shifts = point.reshape(2, -1) * freedom
        value, gradient = loss(logits + stretches * offsets + shifts)
        by_class = np.array([(gradient * offsets).sum(axis=0), gradient.sum(axis=0)]) * freedom
        return value * loss.num_rows + point @ point / 2, by_class.ravel() * loss.num_rows + point

    bounds = [(-0.5 / max(own, 1e-9), None) for own in freedom] + [(None, None)] * len(freedom)
    stretches, shifts = _minimize(objective, np.zeros(len(bounds)), bounds).reshape(2, -1) * freedom
    shifts += shared.shifts + stretches * (shared.shifts - pivots)
    return Calibration(shared.slopes * (1 + stretches), shifts)


def _minimize(objective: Callable[..., Any], start: Any, bounds: Any) -> np.ndarray:
    options = {"gtol": 1e-7, "maxiter": 100}
    return scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, options=options).x


class _LogLoss:
    """The weighted mean log loss of logits, and its gradient."""

    def __init__(self, rows: Table) -> None:
        self.rates = base_rates(rows.y, rows.weights)
        self.num_rows = np.minimum(rows.observations, np.median(rows.observations)).sum()
        # Label smoothing keeps the slopes finite on classes that do not overlap.
        doubt = 1 / (self.num_rows + 1)
        self.truth = (1 - doubt) * rows.y.matrix() + doubt * self.rates
        self._shares = rows.weights / rows.weights.sum()
        self._are_labels = isinstance(rows.y, Labels)

    def __call__(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        if self._are_labels:
            totals, found = np.logaddexp(0, logits).sum(axis=1), scipy.special.expit(logits)
        else:
            logits = logits - logits.max(axis=1, keepdims=True)
            found = np.exp(logits)
            sums = found.sum(axis=1)
            totals, found = np.log(sums), found / sums[:, None]
        losses = totals - np.einsum("ij,ij->i", self.truth, logits)
        return self._shares @ losses, (found - self.truth) * self._shares[:, None]

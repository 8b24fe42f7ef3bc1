"""Linear ridge regression for many penalties at the cost of one.

scikit-learn's `RidgeCV` takes several times as long on hundreds of columns, and on folds it fits
anew for each penalty.
"""

from collections.abc import Sequence

import numpy as np

from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.validation.inner_folds import InnerFolds


class RidgePath:
    """Ridge regressions for any penalty, solved along the inputs' principal axes."""

    def __init__(self, rows: Table) -> None:
        self._rows, weights, targets = rows, rows.weights, rows.y.matrix()
        self._mean = np.average(rows.x, axis=0, weights=weights)
        self._target_mean = np.average(targets, axis=0, weights=weights)
        weighted = (rows.x - self._mean) * np.sqrt(weights)[:, None]
        squares, self._axes = np.linalg.eigh(weighted.T @ weighted)
        self._squares = np.maximum(squares, 0)
        products = weighted.T @ ((targets - self._target_mean) * np.sqrt(weights)[:, None])
        self._products = self._axes.T @ products

    def solve(self, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients, `(columns, targets)`, and the unpenalised bias."""
        kernel = self._axes @ (self._products / (self._squares + ridge)[:, None])
        return kernel, self._target_mean - self._mean @ kernel

    def predict(self, x: np.ndarray, ridge: float) -> np.ndarray:
        kernel, bias = self.solve(ridge)
        return x @ kernel + bias

    def leave_one_out_errors(self, ridges: Sequence[float]) -> list[float]:
        rows, errors = self._rows, []
        along_axes = ((rows.x - self._mean) @ self._axes) ** 2
        for ridge in ridges:
            leverage = along_axes @ (1 / (self._squares + ridge)) + 1 / rows.weights.sum()
            residuals = self.predict(rows.x, ridge) - rows.y.matrix()
            residuals /= np.maximum(1 - rows.weights * leverage, 1e-12)[:, None]
            errors.append(float(rows.weights @ (residuals**2).sum(axis=1)))
        return errors


def choose_ridge(folds: InnerFolds, ridges: Sequence[float]) -> float:
    """Choose a ridge penalty by exact leave-one-out, or on the folds if rows are related."""
    sample = folds.sample
    is_related = sample.relations.restrict_folds or folds.equal_rows.exist
    has_seen_labels = sample.has_target_means or sample.follows_supervised_layer
    if not len(folds) or not (is_related or has_seen_labels):
        return ridges[int(np.argmin(RidgePath(sample).leave_one_out_errors(ridges)))]
    errors = np.zeros(len(ridges))
    for train, held in map(folds.sides, range(len(folds))):
        path, targets = RidgePath(train), held.y.matrix()
        errors += [
            held.weights @ ((path.predict(held.x, r) - targets) ** 2).sum(axis=1) for r in ridges
        ]
    return ridges[int(errors.argmin())]


def aligned(outputs: np.ndarray, own: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Map `outputs` to another model's coordinates, by a linear regression of `wanted` on `own`."""
    ridge = 1e-6 * len(own) * own.var(axis=0).sum() or 1.0
    return RidgePath(Table(own, Numbers(wanted), np.ones(len(own)))).predict(outputs, ridge)

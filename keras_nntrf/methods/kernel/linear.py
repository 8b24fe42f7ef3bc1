"""The linear model that is blended with the kernel ridge regressions.

A kernel misses a signal in a direction of low variance, as spectra have, but a ridge regression
finds it. For classes a calibrated softmax follows, so that it can compete on the Brier score.
"""

from typing import NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.data.table import Table
from keras_nntrf.methods.principal_axes import principal_axes
from keras_nntrf.methods.ridge import RidgePath, choose_ridge
from keras_nntrf.validation import calibration
from keras_nntrf.validation.inner_folds import InnerFolds


class Linear(NamedTuple):
    """A fitted linear model and its weight in a blend with kernel ridge regressions."""

    kernel: Tensor
    bias: Tensor
    share: Tensor  # of the blend

    def _linked(self, x: Tensor, task: str) -> Tensor:
        ops = backend.ops_for(x)
        return _link(backend.matmul(ops, x, self.kernel) + self.bias, task)

    def predict(self, x: Tensor, task: str) -> Tensor:
        return self.share * self._linked(x, task)

    def gradients(self, x: np.ndarray, signs: np.ndarray, task: str) -> np.ndarray:
        """Return the input gradients of the linear model's `(predictions * signs).sum(1)`."""
        found = self._linked(x, task)
        if task == "classification" and found.shape[1] > 1:
            signs = found * (signs - (found * signs).sum(axis=1, keepdims=True))
        elif task != "regression":
            signs = found * (1 - found) * signs
        return self.share * signs @ self.kernel.T


def _link(logits: Tensor, task: str) -> Tensor:
    ops = backend.ops_for(logits)
    if task == "regression":
        return logits
    is_multiclass = task == "classification" and logits.shape[1] > 1
    return ops.softmax(logits) if is_multiclass else ops.sigmoid(logits)


class LinearSearch:
    """The cross-validation of a linear ridge, whose out-of-fold predictions are in `held_out`."""

    def __init__(self, folds: InnerFolds, ridges: tuple[float, ...], max_rank: int) -> None:
        x, held = folds.sample.x, folds.held
        self._axes = principal_axes(x.astype(np.float64), min(max_rank, *x.shape))[0]
        folds = folds.mapped(lambda sample: sample.map_inputs(lambda x: x @ self._axes))
        self._ridge = choose_ridge(folds, ridges)
        sides = map(folds.sides, range(len(folds)))
        by_fold = [RidgePath(train).predict(side.x, self._ridge) for train, side in sides]
        found = np.concatenate(by_fold)
        self._calibration = calibration.shared_slopes([1.0], held.y.width)
        if held.y.task != "regression":
            # A large ridge leaves scores that hardly vary around the base rates.
            mean = held.y.mean(held.weights)
            spread = np.sqrt(np.mean((found - mean) ** 2)) or 1.0
            standardized = (found - mean) / spread
            slopes, shifts = calibration.calibrate([standardized], held, [1], folds.sample)
            shifts = shifts - slopes[0] * mean / spread
            self._calibration = calibration.Calibration(slopes / spread, shifts)
        self._has_two_classes = held.y.task == "classification" and held.y.width == 2
        self.held_out = _link(self._as_scores(self._calibration.logits([found])), held.y.task)

    def _as_scores(self, by_class: np.ndarray) -> np.ndarray:
        return np.diff(by_class) if self._has_two_classes else by_class

    def fit(self, rows: Table, share: float) -> Linear:
        kernel, bias = np.zeros((self._axes.shape[1], rows.y.width)), np.zeros(rows.y.width)
        if share:
            along_axes = np.concatenate([rows.x[part] @ self._axes for part in chunks_of(rows.x)])
            kernel, bias = RidgePath(rows.with_inputs(along_axes)).solve(self._ridge)
        kernel = self._axes @ kernel * self._calibration.slopes
        bias = self._calibration.logits([bias])
        return Linear(self._as_scores(kernel), self._as_scores(bias), np.array([share]))

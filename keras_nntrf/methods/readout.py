"""Reading a reducer's own prediction back from its outputs.

Where a layout has an output to spare for each class or target, the prediction is a linear function
of the outputs. A predictor that learned it anew from the labels would only add noise. So it takes
that function, and mixes in its own prediction only if held-out rows clearly gain by it.
"""

from typing import Any, NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.validation.calibration import losses_by_row
from keras_nntrf.validation.inner_folds import InnerFolds

_SHARES = 1.0, 0.75, 0.5, 0.25, 0.0
_CLEAR_GAIN = 2  # standard errors
_LEAST_PROBABILITY = 1e-6  # which is above the rounding of the outputs
_RCOND, _ROUNDS_FOR_TOTALS = 1e-5, 5


class Readout(NamedTuple):
    """On arrays or tensors."""

    kernel: Tensor
    bias: Tensor
    limits: Tensor  # a row of the lowest and one of the highest predictions
    share: Tensor  # of the predictor's outputs

    @classmethod
    def of(cls, rows: Table, scaling: Scaling | None = None) -> "Readout | None":
        """For training rows, or for what the `scaling` makes of them. None if they show none."""
        shown = None if rows.upstream is None else rows.upstream.shown
        if shown is None or shown.predictions.shape[1] != rows.y.width:
            return None
        outputs, x = (v if scaling is None else scaling.apply(v) for v in (shown.outputs, rows.x))
        outputs, predictions = outputs.astype(np.float64), shown.predictions.astype(np.float64)
        center, mean = outputs.mean(axis=0), predictions.mean(axis=0)
        kernel = np.linalg.lstsq(outputs - center, predictions - mean, rcond=_RCOND)[0]
        limits = np.outer([_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY], np.ones(len(mean)))
        found = cls(kernel, mean - center @ kernel, limits, np.ones(1))
        if not isinstance(rows.y, Numbers):
            return found
        found = found._replace(limits=rounded_outwards(rows.y.values.min(0), rows.y.values.max(0)))
        return found.keeping_totals(rows.with_inputs(x), rows.y.mean(rows.weights))

    def keeping_totals(
        self, rows: Table, wanted: np.ndarray, fixed: Any = 0.0, shares: Any = 1.0
    ) -> "Readout":
        """Numbers of one sign get a factor, with which the rows' mean prediction is `wanted`.

        A row's prediction is its `fixed` part, plus its `shares` of the readout.
        """
        found, has_one_sign = self, self.limits.prod(axis=0) >= 0
        shortfall = wanted - np.average(fixed + 0 * rows.y.values, 0, rows.weights)
        for _ in range(_ROUNDS_FOR_TOTALS):  # since the limits cut some of each step
            mean = np.average(shares * found.predict(rows.x, "regression"), 0, rows.weights)
            can_scale = has_one_sign & (mean * shortfall > 0)
            factors = np.divide(shortfall, mean, out=np.ones(len(mean)), where=can_scale)
            found = found._replace(kernel=found.kernel * factors, bias=found.bias * factors)
        return found

    def predict(self, x: Tensor, task: str) -> Tensor:
        ops = backend.ops_for(x)
        found = backend.matmul(ops, x, self.kernel) + self.bias
        found = ops.minimum(ops.maximum(found, self.limits[0]), self.limits[1])
        return found / ops.sum(found, axis=1, keepdims=True) if task == "classification" else found

    def mixed(self, own: Tensor, x: Tensor, task: str) -> Tensor:
        """With the predictor's `own` predictions."""
        return self.share * self.predict(x, task) + (1 - self.share) * own

    def with_best_share(self, own: np.ndarray, folds: InnerFolds) -> "Readout":
        """`own` are the predictor's predictions for `folds.held`."""
        held, options = folds.held, [self._replace(share=np.array([share])) for share in _SHARES]
        with np.errstate(divide="ignore"):
            losses = [
                losses_by_row(found.mixed(own, held.x, held.y.task), held) for found in options
            ]
        best = int(np.argmin([held.weights @ loss for loss in losses]))
        return options[best if folds.gain(losses[best], losses[0]).exceeds(_CLEAR_GAIN) else 0]


def rounded_outwards(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """To two digits of the range, so that a model without rows holds no row's exact value."""
    step = 10 ** np.floor(np.log10(np.where(high > low, high - low, 1)) - 1)
    return np.array([np.floor(low / step), np.ceil(high / step)]) * step

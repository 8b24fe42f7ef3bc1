"""Continuing a linear trend beyond the training rows, where trees and kernels level off.

A value beyond its column's range is split in two. The members of a stack get the end of the range,
and the rest is multiplied by a slope. That slope is the column's in a linear regression, as far as
the quarter of the rows nearest to that end confirms it.
"""

from typing import NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data import privacy
from keras_nntrf.data.columns import OutputKind
from keras_nntrf.data.table import Table

_CLEAR_SLOPE, _SLACK = 4, 2  # in standard errors
_OUTER_SHARE = 0.25
_FARTHEST = 20.0  # standard deviations beyond the range, since a farther value is likely an error
_MOST_ROWS, _ROWS_PER_TERM, _RIDGE = 10_000, 3, 1e-3


class Trend(NamedTuple):
    """The slopes by which a regression is extrapolated beyond each column's training range."""

    ends: Tensor  # (2, columns): the lowest and the highest training values, or means of a few
    slopes: Tensor  # (2, columns, targets): below and above those

    @classmethod
    def of(cls, rows: Table) -> "Trend":
        """Fit the slopes for extrapolating beyond each column's range, on shuffled, scaled rows."""
        ends = np.nan_to_num(privacy.quantiles(rows.x, [0, 1], rows.relations.fewest_holders))
        slopes, rows = np.zeros((*ends.shape, rows.y.width)), rows.take(slice(_MOST_ROWS))
        x = rows.x.astype(np.float64)
        low, high = np.quantile(x, [_OUTER_SHARE, 1 - _OUTER_SHARE], axis=0)
        can_go_on = ((x > ends[0]) & (x < ends[1])).any(axis=0)  # which a flag cannot
        can_go_on &= ~rows.are_of_kind(OutputKind.COUNT)  # its 0 only marks a new category
        count = np.count_nonzero(can_go_on)
        if not count or len(x) < _ROWS_PER_TERM * (x.shape[1] + 2 * count):
            return cls(ends, slopes)
        overall = _regression(x, rows)[0][can_go_on]
        # With a bend at each quartile, the outer terms' coefficients are the outer slopes.
        outer = np.minimum(x - low, 0)[:, can_go_on], np.maximum(x - high, 0)[:, can_go_on]
        inner = np.where(can_go_on, np.clip(x, low, high), x)
        found = _regression(np.hstack([*outer, inner]), rows)
        local, errors = (values[: 2 * count].reshape(2, count, -1) for values in found)
        is_clear = local * np.sign(overall) > _CLEAR_SLOPE * errors
        size = np.minimum(np.abs(overall), np.abs(local) + _SLACK * errors)
        slopes[:, can_go_on] = is_clear * np.sign(overall) * size
        return cls(ends, slopes)

    def within_range(self, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        """Clip raw values to the training range, at each end where a trend is extrapolated."""
        ops, dtype = backend.ops_for(x), backend.dtype_of(x)
        goes_on = ops.sum(ops.square(self.slopes), axis=2) > 0
        ends = ops.cast(mean, dtype) + ops.cast(self.ends * scale, dtype)
        x = ops.where(goes_on[0], ops.where(x < ends[0], ends[0], x), x)
        return ops.where(goes_on[1], ops.where(x > ends[1], ends[1], x), x)

    def beyond_range(self, standardized: Tensor) -> Tensor:
        """Return what extrapolating beyond the training range adds, `(rows, targets)`."""
        ops = backend.ops_for(standardized)
        below = ops.clip(standardized - self.ends[0], -_FARTHEST, 0.0)
        above = ops.clip(standardized - self.ends[1], 0.0, _FARTHEST)
        added = backend.matmul(ops, below, self.slopes[0])
        return added + backend.matmul(ops, above, self.slopes[1])


def _regression(x: np.ndarray, rows: Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares coefficients and their standard errors, `(terms, targets)` each."""
    shares = rows.weights / rows.weights.mean()
    x, y = ((v - np.average(v, 0, shares)) * np.sqrt(shares)[:, None] for v in (x, rows.y.values))
    inverse = np.linalg.inv(x.T @ x + _RIDGE * np.eye(x.shape[1]))
    coefficients = inverse @ (x.T @ y)
    variances = ((y - x @ coefficients) ** 2).sum(axis=0) / (len(x) - x.shape[1])
    return coefficients, np.sqrt(np.outer(np.diag(inverse), variances))

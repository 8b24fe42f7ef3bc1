"""Standardisation of columns, and the filling of their missing values."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import Ops, Tensor, sparse
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import columns, privacy
from keras_nntrf.data.moments import Moments
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table

# A column is nearly two-valued above this share of the most variance its mean and range allow.
_NEARLY_TWO_VALUES = 0.7
_WIDEST_STEP = 2.5  # the largest scaled distance between such a column's two values
_UNLIMITED = 1e30
_MARGIN = 3  # in standard deviations, how far beyond the training range a query is clipped


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The standardisation of columns: `(x - center) / scale`, with `fill` for missing values."""

    mean: np.ndarray
    spread: np.ndarray
    standardize: bool = True
    divisor: np.ndarray | None = None  # what standardising divides by, if not the spread
    blanks: np.ndarray | None = None  # what a missing value stands for. NaN where it is the mean

    @classmethod
    def from_moments(cls, moments: Moments, standardize: bool = True) -> "Scaling":
        mean, spread = moments.mean, moments.deviation
        # Variation at the level of float64 rounding, or too small to divide by, is none.
        floor = np.maximum(np.abs(mean) * 4 * np.finfo(np.float64).eps, np.finfo(np.float32).tiny)
        return cls(mean, np.where(spread > floor, spread, 0.0), standardize)

    @classmethod
    def of(cls, rows: Rows, standardize: bool = True) -> "Scaling":
        """Fit a scaling to variance 1, except for one-hot columns: rare ones would grow huge."""
        table = rows.prototype
        moments, blanks = _with_blanks_of_ticked_columns(rows)
        scaling = cls.from_moments(moments, standardize)
        spread = np.where(_is_only_rounding(moments), 0.0, scaling.spread)
        is_category = (moments.non_binary == 0) & (table.encoded is not None)
        scaling = cls(scaling.mean, spread, standardize, np.where(is_category, 1.0, spread), blanks)
        coarse = scaling.varies & (np.abs(scaling.mean) * np.finfo(np.float32).eps > scaling.spread)
        if coarse.any() and table.x.dtype == np.float64 and table.upstream is None:
            warn(
                f"Columns {table.column_listing(coarse)} vary too little around their offset for "
                "float32. A pipeline takes them as float64, but Keras's `fit` and `evaluate`, and "
                "your own model around this layer, will round the variation away. For those, "
                "subtract the offset first."
            )
        return scaling

    @classmethod
    def for_network(cls, rows: Rows, standardize: bool = True) -> "Scaling":
        """Fit a network's input scaling: 0/1 columns unscaled, rare sparse ones on one scale."""
        scaling, moments = cls.of(rows, standardize), rows.summary.columns
        divisor, is_rare = scaling.spread, scaling.varies & (2 * moments.zeros > moments.weight)
        if rows.prototype.is_sparse_by_nature and is_rare.any():
            # Scaled to variance 1, a rare word would outweigh the common ones.
            typical = np.median(np.maximum(moments.high, -moments.low)[is_rare])
            typical = _coarse(typical, rows)
            divisor = np.where(is_rare, np.maximum(divisor, typical), divisor)
        if scaling.blanks is not None:
            tick_sizes = abs(moments.high - scaling.blanks)
            divisor = np.where(np.isnan(scaling.blanks), divisor, tick_sizes)
        return dataclasses.replace(scaling, divisor=np.where(moments.non_binary == 0, 1.0, divisor))

    @classmethod
    def for_kernel(cls, rows: Rows) -> "Scaling":
        """Fit a kernel method's input scaling, which limits a nearly binary column's range."""
        scaling, moments = cls.for_network(rows), rows.summary.columns
        widest_variance = (moments.high - moments.mean) * (moments.mean - moments.low)
        has_two_values = scaling.spread**2 > _NEARLY_TWO_VALUES * widest_variance
        ranges = _coarse(moments.high - moments.low, rows)
        least = np.where(has_two_values, ranges / _WIDEST_STEP, 0)
        return dataclasses.replace(scaling, divisor=np.maximum(scaling.scale, least))

    @classmethod
    def centered(cls, rows: Rows, standardize: bool) -> "Scaling":
        """Fit a column scaling that subtracts the mean, and divides only if `standardize`."""
        scaling = cls.of(rows)
        if standardize:
            return scaling
        return cls(scaling.mean, scaling.varies.astype(float), blanks=scaling.blanks)

    @property
    def fill(self) -> np.ndarray:
        """The value that replaces each column's missing values."""
        if self.blanks is None:
            return self.mean
        return np.where(np.isnan(self.blanks), self.mean, self.blanks)

    @property
    def varies(self) -> np.ndarray:
        return self.spread > 0

    @property
    def center(self) -> np.ndarray:
        return self.mean if self.standardize else np.zeros_like(self.mean)

    @property
    def scale(self) -> np.ndarray:
        divisor = self.spread if self.divisor is None else self.divisor
        return np.where(self.varies & self.standardize, divisor, 1.0)

    def shares_a_unit(self, moments: Moments) -> bool:
        """Tell whether nearly all columns have about one range, as pixels and embeddings do."""
        if not self.varies.any():
            return False
        low, high = np.quantile((moments.high - moments.low)[self.varies], [0.1, 1])
        return bool(high <= 2 * low and moments.non_binary.any())

    @property
    def pooled_scale(self) -> np.ndarray:
        """The columns' standardising divisors, floored at their upper quartile, as for pixels."""
        return np.maximum(self.scale, np.quantile(self.scale[self.varies], 0.75))

    def apply(self, x: Any) -> Any:
        """Standardise `x`, `(rows, columns)`. Columns that did not vary in training become 0."""
        if sparse.is_sparse(x):
            filled = sparse.fill_missing(None, x, self.fill)
            return sparse.Standardized(filled, self.center, self.varies / self.scale).recentered()
        result = x.astype(np.float64)
        if (is_missing := np.isnan(x)).any():
            np.copyto(result, self.fill, where=is_missing)
        result -= self.center
        result *= self.varies / self.scale
        return result

    def weights(self, dtype: str) -> dict[str, np.ndarray]:
        """Return the column standardisation as the layer weights `mean`, `scale` and `fill`."""
        rounded = self.center.astype(dtype)
        return {"mean": rounded, "scale": self.scale, "fill": self.fill - rounded}

    def rounding_error(self, dtype: str) -> np.ndarray:
        """Return the shift in each standardised column from rounding its mean to `dtype`."""
        return (self.center - self.center.astype(dtype)) / self.scale

    def limits(self, rows: Rows, dtype: str) -> np.ndarray:
        """Return the bounds, `(2, columns)`, to which new rows are clipped after standardising.

        Queries are capped as the training rows were, or else somewhat beyond their range. Without
        bounds, a column that hardly varied would swamp all others as soon as it moved.
        """
        moments = rows.summary.columns
        low, high = np.fmin(moments.low, self.fill), np.fmax(moments.high, self.fill)
        margin = np.minimum(high - low, _MARGIN * np.maximum(self.scale, self.spread))
        limits = np.array([low - margin, high + margin])
        if rows.caps.inputs is not None:
            limits = np.clip(limits, *rows.caps.inputs)
        scaled = (limits - self.center.astype(dtype)) / self.scale
        return np.clip(np.where(self.varies, _coarse(scaled, rows), scaled), *no_limits(1))

    def fold(
        self, layers: Sequence[tuple[np.ndarray, np.ndarray]], dtype: str
    ) -> tuple[dict[str, np.ndarray], list[tuple[np.ndarray, np.ndarray]]]:
        """Return standardisation weights, and dense `layers` corrected for the means' rounding."""
        (kernel, bias), *rest = layers
        return self.weights(dtype), [(kernel, bias - self.rounding_error(dtype) @ kernel), *rest]


def _coarse(extremes: Any, rows: Rows) -> Any:
    """Round column extremes up to powers of two, if privacy forbids storing a row's value."""
    return privacy.rounded_up(extremes) if rows.prototype.relations.fewest_holders > 1 else extremes


def _with_blanks_of_ticked_columns(rows: Rows) -> tuple[Moments, np.ndarray | None]:
    """Fill the missing values of tick-box columns. Return the new moments and the fill values.

    A tick-box column has one value, and is missing elsewhere. Its mean would make it constant, so
    its missing values count as 0, or as 1 if the tick itself is 0.
    """
    moments, total = rows.summary.columns, rows.summary.weight
    is_ticked = (moments.low == moments.high) & (moments.weight < total * (1 - 1e-9))
    if not is_ticked.any():
        return moments, None
    blanks = np.where(is_ticked, moments.high == 0, np.nan)
    of_blanks = Moments.of(blanks[None], np.ones(1)).times(total - moments.weight)
    return moments.plus(of_blanks), blanks


def _is_only_rounding(moments: Moments) -> np.ndarray:
    """Flag the columns that vary only by float rounding, as sums that should be 1 do."""
    size, span = np.abs(moments.mean), moments.high - moments.low
    step = size * np.finfo(np.float32).eps
    # Float32 cannot vary by less than half a step, and large whole numbers are counts or codes.
    in_float32 = (span >= step / 4) & (span <= 8 * step) & (span < 1)
    return in_float32 | (span <= 32 * size * np.finfo(np.float64).eps)


def needs_float64(rows: Rows) -> bool:
    """Tell whether any column has real variation that is too fine for float32."""
    moments = rows.summary.columns
    steps = np.abs(moments.mean) * np.finfo(np.float32).eps
    is_fine = (steps > columns.NOTABLE_ROUNDING * moments.deviation) & ~_is_only_rounding(moments)
    if rows.prototype.x.dtype != np.float64 or not is_fine.any():
        return False

    def rounding(chunk: Table) -> np.ndarray:
        return columns.rounding_to_float32(chunk.x[:, is_fine])

    limits = columns.NOTABLE_ROUNDING * moments.deviation[is_fine]
    return bool((rows.total(rounding, np.maximum) > limits).any())


def scaling_shapes(num_features: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(("mean", "scale", "fill"), (num_features,))


def no_limits(num_features: int) -> np.ndarray:
    return np.outer([-_UNLIMITED, _UNLIMITED], np.ones(num_features))


def standardized(ops: Ops, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Compute `(x - mean) / scale` in the weights' dtype, with `fill` for a missing `x - mean`.

    If `weights` has `limits`, the result is clipped to them.
    """
    if sparse.is_sparse(x):
        filled = sparse.fill_missing(ops, x, weights["fill"] + weights["mean"])
        center = weights["mean"]
        if "limits" in weights:
            low, high = (center + weights["limits"][end] * weights["scale"] for end in (0, 1))
            filled, offset = sparse.clipped(ops, filled, low, high)
            center = center - offset
        return sparse.Standardized(filled, center, 1 / weights["scale"])
    dtype = keras.backend.standardize_dtype(weights["mean"].dtype)
    # Centre before narrowing float64, so that a large offset costs no digits.
    given = keras.backend.standardize_dtype(x.dtype)
    centered = ops.cast(x - ops.cast(weights["mean"], given), dtype)
    scaled = ops.where(ops.isnan(x), weights["fill"], centered) / weights["scale"]
    if "limits" not in weights:
        return scaled
    return ops.minimum(ops.maximum(scaled, weights["limits"][0]), weights["limits"][1])

"""Preparing columns for training: standardising them, filling missing values and capping outliers.

An outlier, such as a typing error or a 999 that means "unknown", would squeeze the other values of
its column into a point. A value counts as one if it is among the outer 2% of its column, lies
beyond an empty stretch of three times the range of the inner values, and adds a fifth or more to
the column's variance. So the values of a long tail do not.
"""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import keras
import numpy as np

from keras_nntrf.backend import Ops, Tensor, sparse
from keras_nntrf.data.moments import Moments
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Caps, Table
from keras_nntrf.data.targets import Numbers


@dataclasses.dataclass(frozen=True)
class Scaling:
    """How raw columns become a network's inputs: `(x - center) / scale`, missing ones at `mean`."""

    mean: np.ndarray
    spread: np.ndarray
    standardize: bool = True
    divisor: np.ndarray | None = None  # what standardising divides by, if not the spread

    @classmethod
    def from_moments(cls, moments: Moments, standardize: bool = True) -> "Scaling":
        mean, spread = moments.mean, moments.deviation
        # Variation at the level of float64 rounding, or too small to divide by, is none.
        floor = np.maximum(np.abs(mean) * 4 * np.finfo(np.float64).eps, np.finfo(np.float32).tiny)
        return cls(mean, np.where(spread > floor, spread, 0.0), standardize)

    @classmethod
    def of(cls, rows: Rows, standardize: bool = True) -> "Scaling":
        """Scale to variance 1, except an encoder's one-hot columns: rare ones would grow huge."""
        moments, table = rows.summary.columns, rows.prototype
        scaling = cls.from_moments(moments, standardize)
        if table.rules.scales_by_column_kind:
            spread = np.where(_is_only_rounding(moments), 0.0, scaling.spread)
            is_category = (moments.non_binary == 0) & (table.sources is not None)
            scaling = cls(scaling.mean, spread, standardize, np.where(is_category, 1.0, spread))
        coarse = scaling.varies & (np.abs(scaling.mean) * np.finfo(np.float32).eps > scaling.spread)
        if coarse.any() and table.x.dtype == np.float64:
            warnings.warn(
                f"Columns {table.column_listing(coarse)} vary too little around their offset for "
                "float32. Training is exact, but a model with float32 inputs will round the "
                "variation away. Subtract the offset first.",
                stacklevel=2,
            )
        return scaling

    @classmethod
    def for_network(cls, rows: Rows, standardize: bool = True) -> "Scaling":
        """As `of`, but no column of 0 and 1 is scaled, and sparse, rare ones share a scale."""
        scaling, moments = cls.of(rows, standardize), rows.summary.columns
        if not rows.prototype.rules.scales_by_column_kind:
            return scaling
        divisor, is_rare = scaling.spread, scaling.varies & (2 * moments.zeros > moments.weight)
        if rows.prototype.is_sparse and is_rare.any():
            # Scaled to variance 1, a rare word would outweigh the common ones.
            typical = np.median(np.maximum(moments.high, -moments.low)[is_rare])
            divisor = np.where(is_rare, np.maximum(divisor, typical), divisor)
        return dataclasses.replace(scaling, divisor=np.where(moments.non_binary == 0, 1.0, divisor))

    @classmethod
    def centered(cls, rows: Rows, standardize: bool) -> "Scaling":
        """A scaling that subtracts the mean even if it does not standardise."""
        scaling = cls.of(rows)
        return scaling if standardize else cls(scaling.mean, scaling.varies.astype(float))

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

    def apply(self, x: Any) -> Any:
        """Standardised rows. Columns that did not vary in training are zero."""
        if sparse.is_sparse(x):
            filled = sparse.fill_missing(None, x, self.mean)
            return sparse.Standardized(filled, self.center, self.varies / self.scale)
        result = x.astype(np.float64)
        if (is_missing := np.isnan(x)).any():
            np.copyto(result, self.mean, where=is_missing)
        result -= self.center
        result *= self.varies / self.scale
        return result

    def weights(self, dtype: str) -> dict[str, np.ndarray]:
        """The weights that `standardized` takes."""
        rounded = self.center.astype(dtype)
        return {"mean": rounded, "scale": self.scale, "fill": self.mean - rounded}

    def rounding_error(self, dtype: str) -> np.ndarray:
        """What `standardized` gives above `apply`, because a large mean was rounded to `dtype`."""
        return (self.center - self.center.astype(dtype)) / self.scale

    def fold(
        self, layers: Sequence[tuple[np.ndarray, np.ndarray]], dtype: str
    ) -> tuple[dict[str, np.ndarray], list[tuple[np.ndarray, np.ndarray]]]:
        """The `weights`, and dense layers whose first bias makes up for the `rounding_error`."""
        (kernel, bias), *rest = layers
        return self.weights(dtype), [(kernel, bias - self.rounding_error(dtype) @ kernel), *rest]


def _is_only_rounding(moments: Moments) -> np.ndarray:
    """Which columns span only a few steps of float32 or of float64, as sums that should be 1 do."""
    size, span = np.abs(moments.mean), moments.high - moments.low
    step = size * np.finfo(np.float32).eps
    # Float32 cannot vary by less than half a step, and large whole numbers are counts or codes.
    in_float32 = (span >= step / 4) & (span <= 8 * step) & (span < 1)
    return in_float32 | (span <= 32 * size * np.finfo(np.float64).eps)


def scaling_shapes(num_features: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(("mean", "scale", "fill"), (num_features,))


def standardized(ops: Ops, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """`(x - mean) / scale` in the weights' dtype, with `fill` for a missing `x - mean`."""
    if sparse.is_sparse(x):
        filled = sparse.fill_missing(ops, x, weights["fill"] + weights["mean"])
        return sparse.Standardized(filled, weights["mean"], 1 / weights["scale"])
    dtype = keras.backend.standardize_dtype(weights["mean"].dtype)
    # Centre before narrowing float64, so that a large offset costs no digits.
    given = keras.backend.standardize_dtype(x.dtype)
    centered = ops.cast(x - ops.cast(weights["mean"], given), dtype)
    return ops.where(ops.isnan(x), weights["fill"], centered) / weights["scale"]


AnyRows = TypeVar("AnyRows", bound=Table | Stream)

_MIN_ROWS = 20
_OUTER_SHARE, _MAX_OUTER_ROWS = 0.02, 2000
_GAP = 3
_ADDED_VARIANCE = 0.2
_MAX_SPARSE_SUSPECTS = 100  # every rare word is a suspect, and must be made dense to be checked


def cap_outliers(rows: AnyRows) -> AnyRows:
    """The rows with each outlier, of a column or a numeric target, at the edge of the others."""
    summary, prototype = rows.summary, rows.prototype
    if not prototype.rules.caps_outliers or summary.num_rows < _MIN_ROWS:
        return rows

    def columns_of(chunk: Table, chosen: np.ndarray) -> np.ndarray:
        return chunk.x[:, chosen].toarray() if chunk.is_sparse else chunk.x[:, chosen]

    for_inputs, for_targets = _find_caps(rows, summary.columns, columns_of), None
    if for_inputs is not None:
        is_capped = np.isfinite(for_inputs).any(axis=0)
        _warn_of_outliers(f"Columns {prototype.column_listing(is_capped)} hold")
    if summary.targets is not None and isinstance(prototype.targets, Numbers):
        for_targets = _find_caps(rows, summary.targets, lambda chunk, at: chunk.y.values[:, at])
        if for_targets is not None:
            _warn_of_outliers("The target `y` holds")
    if for_inputs is None and for_targets is None:
        return rows
    return cast(AnyRows, rows.with_caps(Caps(for_inputs, for_targets)))


def _warn_of_outliers(subject: str) -> None:
    warnings.warn(
        f"{subject} a few outliers, far from all the others. For training they are capped at "
        "the range of the others. If they are errors or mean 'unknown', correct them.",
        stacklevel=3,
    )


def _present(rows: Table | Stream, moments: Moments) -> np.ndarray:
    """About how many values each column has."""
    return np.round(rows.summary.num_rows * moments.weight / rows.summary.weight)


def _suspects(rows: Table | Stream, moments: Moments) -> np.ndarray:
    """The columns that reach as far from their mean as an outlier must."""
    reach = np.maximum(moments.high - moments.mean, moments.mean - moments.low)
    limit = min(5.0, 0.7 * rows.summary.num_rows**0.5)
    is_mostly_zero = moments.zeros > (1 - _OUTER_SHARE) * moments.weight
    is_well_filled = _present(rows, moments) >= _MIN_ROWS
    can_have_outliers = (moments.non_binary > 0) & ~is_mostly_zero & is_well_filled
    found = np.flatnonzero(can_have_outliers & (reach > limit * moments.deviation))
    if rows.prototype.is_sparse:
        return found[np.argsort(-reach[found], kind="stable")[:_MAX_SPARSE_SUSPECTS]]
    return found


def _find_caps(
    rows: Table | Stream, moments: Moments, read: Callable[[Table, np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """A row of lower and one of upper caps, infinite where none is needed. None if none is."""
    suspects = _suspects(rows, moments)
    if not len(suspects):
        return None
    counts = _present(rows, moments)[suspects]
    outer = np.clip(_OUTER_SHARE * counts, 1, _MAX_OUTER_ROWS).astype(int)

    def smallest(*parts: np.ndarray) -> np.ndarray:
        return np.sort(np.concatenate(parts), axis=0)[: outer.max() + 1]  # NaN sorts last

    def both_ends(chunk: Table) -> np.ndarray:
        values = read(chunk, suspects).astype(np.float64)
        return smallest(np.hstack([values, -values]))

    ends = rows.total(both_ends, smallest, 2 * len(suspects))
    # A sparsely filled column has fewer outer values. Its innermost one fills the other places.
    places = np.minimum(np.arange(len(ends))[:, None], np.tile(outer, 2))
    lowest, negated_highest = np.hsplit(np.take_along_axis(ends, places, axis=0), 2)
    caps = np.repeat([[-np.inf], [np.inf]], len(moments.weight), axis=1)
    caps[0, suspects] = _cap_below(lowest, -negated_highest[-1])
    caps[1, suspects] = -_cap_below(negated_highest, -lowest[-1])
    suspects = np.flatnonzero(np.isfinite(caps).any(axis=0))
    if not len(suspects):
        return None

    def moments_within(chunk: Table) -> np.ndarray:
        return np.array(
            Moments.of(np.clip(read(chunk, suspects), *caps[:, suspects]), chunk.weights)
        )

    within = rows.total(moments_within, Moments.add_arrays)
    added = (moments.deviation[suspects] / Moments(*within).deviation) ** 2 - 1
    caps[:, suspects[added < _ADDED_VARIANCE]] = [[-np.inf], [np.inf]]
    return caps if np.isfinite(caps).any() else None


def _cap_below(lowest: np.ndarray, far_side: np.ndarray) -> np.ndarray:
    """Given each column's lowest values in order, the one above the innermost wide gap."""
    inner, spans = lowest[1:], far_side - lowest[1:]
    # If nearly all of a column's values are equal, the few others are its signal, not outliers.
    is_wide = (np.diff(lowest, axis=0) > _GAP * spans) & (spans[-1] > 0)
    return np.where(is_wide, inner, -np.inf).max(axis=0)

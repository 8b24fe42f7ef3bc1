"""Standardising columns."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.moments import Moments
from keras_nntrf.data.streaming.stream import Rows


@dataclasses.dataclass(frozen=True)
class Scaling:
    """How raw columns become a network's inputs: `(x - center) / scale`, gaps at `mean`."""

    mean: np.ndarray
    spread: np.ndarray
    standardize: bool = True

    @classmethod
    def from_moments(cls, moments: Moments, standardize: bool = True) -> "Scaling":
        mean, spread = moments.mean, moments.deviation
        # Variation at the level of float64 rounding, or too small to divide by, is none.
        floor = np.maximum(np.abs(mean) * 4 * np.finfo(np.float64).eps, np.finfo(np.float32).tiny)
        return cls(mean, np.where(spread > floor, spread, 0.0), standardize)

    @classmethod
    def of(cls, rows: Rows, standardize: bool = True) -> "Scaling":
        scaling, table = cls.from_moments(rows.summary.columns, standardize), rows.layout
        coarse = scaling.varies & (np.abs(scaling.mean) * np.finfo(np.float32).eps > scaling.spread)
        if coarse.any() and table.x.dtype == np.float64:
            warnings.warn(
                f"Columns {table.features.labels(coarse)} vary too little around their offset for "
                "float32. Training is exact, but a model with float32 inputs will round the "
                "variation away. Subtract the offset first.",
                stacklevel=2,
            )
        return scaling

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
        return np.where(self.varies & self.standardize, self.spread, 1.0)

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Standardised rows. Columns that did not vary in training are zero."""
        result = x.astype(np.float64)
        if (gaps := np.isnan(x)).any():
            np.copyto(result, self.mean, where=gaps)
        result -= self.center
        result *= self.varies / self.scale
        return result

    def weights(self, dtype: str) -> dict[str, np.ndarray]:
        """The weights that `standardized` takes."""
        rounded = self.center.astype(dtype)
        return {"mean": rounded, "scale": self.scale, "fill": self.mean - rounded}

    def excess(self, dtype: str) -> np.ndarray:
        """What `standardized` gives above `apply`, because a large mean was rounded to `dtype`."""
        return (self.center - self.center.astype(dtype)) / self.scale

    def fold(
        self, layers: Sequence[tuple[np.ndarray, np.ndarray]], dtype: str
    ) -> tuple[dict[str, np.ndarray], list[tuple[np.ndarray, np.ndarray]]]:
        """`weights`, and dense layers trained on `apply` with their first bias corrected."""
        (kernel, bias), *rest = layers
        return self.weights(dtype), [(kernel, bias - self.excess(dtype) @ kernel), *rest]


def scaling_shapes(num_features: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(("mean", "scale", "fill"), (num_features,))


def standardized(ops: Ops, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """`(x - mean) / scale` in the weights' dtype, with `fill` for `x - mean` at gaps."""
    dtype = keras.backend.standardize_dtype(weights["mean"].dtype)
    # Centre before narrowing float64, so that a large offset costs no digits.
    given = keras.backend.standardize_dtype(x.dtype)
    centered = ops.cast(x - ops.cast(weights["mean"], given), dtype)
    return ops.where(ops.isnan(x), weights["fill"], centered) / weights["scale"]

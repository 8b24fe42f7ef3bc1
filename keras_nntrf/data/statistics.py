"""Column statistics, and standardising with them."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.table import Table

_CHUNK_CELLS = 2**18


def row_chunks(num_rows: int, width: int, cells: int = _CHUNK_CELLS) -> Iterator[slice]:
    """Slices of rows that keep temporary arrays small."""
    step = max(1, cells // width)
    return (slice(start, start + step) for start in range(0, num_rows, step))


def moments(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weighted mean and standard deviation of each column's present values; 0 and 0 if none."""
    # Measuring from one of the column's own values keeps a constant column exactly constant.
    origin = np.full(x.shape[1], np.nan)
    total, mean, squares = np.zeros((3, x.shape[1]))
    for rows in row_chunks(*x.shape):
        present = ~np.isnan(x[rows])
        first = x[rows][present.argmax(axis=0), np.arange(x.shape[1])]
        origin = np.where(np.isnan(origin), first, origin)
        values = np.where(present, x[rows] - origin, 0.0)
        mass = present * weights[rows, None]
        added = mass.sum(axis=0)
        chunk_mean = np.einsum("ij,ij->j", mass, values) / np.where(added > 0, added, 1)
        values -= chunk_mean
        share = added / np.where(added > 0, total + added, 1)
        squares += np.einsum("ij,ij,ij->j", mass, values, values)
        squares += (chunk_mean - mean) ** 2 * total * share
        mean += (chunk_mean - mean) * share
        total += added
    return np.nan_to_num(origin) + mean, np.sqrt(squares / np.where(total > 0, total, 1))


@dataclasses.dataclass(frozen=True)
class Scaling:
    """How raw columns become a network's inputs: `(x - center) / scale`, gaps at `mean`."""

    mean: np.ndarray
    spread: np.ndarray
    standardize: bool = True

    @classmethod
    def measure(cls, x: np.ndarray, weights: np.ndarray, standardize: bool = True) -> "Scaling":
        mean, spread = moments(x, weights)
        # Variation at the level of float64 rounding, or too small to divide by, is none.
        floor = np.maximum(np.abs(mean) * 4 * np.finfo(np.float64).eps, np.finfo(np.float32).tiny)
        return cls(mean, np.where(spread > floor, spread, 0.0), standardize)

    @classmethod
    def of(cls, table: Table, standardize: bool = True) -> "Scaling":
        scaling = cls.measure(table.x, table.weights, standardize)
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
    def centered(cls, table: Table, standardize: bool) -> "Scaling":
        """A scaling that subtracts the mean even if it does not standardise."""
        scaling = cls.of(table)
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
        filled = np.where(np.isnan(x), self.mean, x)
        return (filled - self.center) * (self.varies / self.scale)

    def weights(self, dtype: str) -> dict[str, np.ndarray]:
        """The weights that `standardized` takes."""
        rounded = self.center.astype(dtype)
        return {"mean": rounded, "scale": self.scale, "fill": self.mean - rounded}

    def excess(self, dtype: str) -> np.ndarray:
        """What `standardized` gives above `apply`, because a large mean was rounded to `dtype`."""
        return (self.center - self.center.astype(dtype)) / self.scale

    def fold(
        self, layers: list[tuple[np.ndarray, np.ndarray]], dtype: str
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

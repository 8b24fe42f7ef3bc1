"""Weighted means and variances that add up over chunks and workers without losing digits."""

import functools
from typing import NamedTuple

import numpy as np

from keras_nntrf.data.pieces import row_chunks


class Moments(NamedTuple):
    """Of each column's present values.

    They are measured from one of the column's own values, so a constant one stays exactly constant.
    """

    origin: np.ndarray  # NaN for an empty column
    weight: np.ndarray
    offset: np.ndarray  # of the mean
    squares: np.ndarray  # of the distances from the mean

    @classmethod
    def of(cls, x: np.ndarray, weights: np.ndarray) -> "Moments":
        parts = (cls._of_chunk(x[rows], weights[rows]) for rows in row_chunks(*x.shape))
        return functools.reduce(cls.plus, parts)

    @classmethod
    def _of_chunk(cls, x: np.ndarray, weights: np.ndarray) -> "Moments":
        present = ~np.isnan(x)
        origin = x[present.argmax(axis=0), np.arange(x.shape[1])].astype(np.float64)
        values = np.where(present, x - origin, 0.0)
        mass = present * weights[:, None]
        weight = mass.sum(axis=0)
        offset = np.einsum("ij,ij->j", mass, values) / np.where(weight > 0, weight, 1)
        values -= offset
        return cls(origin, weight, offset, np.einsum("ij,ij,ij->j", mass, values, values))

    def plus(self, other: "Moments") -> "Moments":
        origin = np.where(np.isnan(self.origin), other.origin, self.origin)
        gap = np.nan_to_num(other.origin - origin) + other.offset - self.offset
        weight = self.weight + other.weight
        share = other.weight / np.where(weight > 0, weight, 1)
        squares = self.squares + other.squares + gap**2 * self.weight * share
        return Moments(origin, weight, self.offset + gap * share, squares)

    def times(self, factor: float) -> "Moments":
        """With every row's weight multiplied."""
        return self._replace(weight=self.weight * factor, squares=self.squares * factor)

    @property
    def mean(self) -> np.ndarray:
        return np.nan_to_num(self.origin) + self.offset

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / np.where(self.weight > 0, self.weight, 1))


class Summary(NamedTuple):
    """What training needs to know in advance about rows of positive weight."""

    num_rows: int
    weight: float
    heaviest: float
    columns: Moments
    targets: Moments | None

    @classmethod
    def of(cls, x: np.ndarray, targets: np.ndarray | None, weights: np.ndarray) -> "Summary":
        numeric = None if targets is None else Moments.of(targets, weights)
        return cls(len(x), weights.sum(), weights.max(), Moments.of(x, weights), numeric)

    @classmethod
    def from_lists(cls, saved: list) -> "Summary":
        moments = (part and Moments(*map(np.array, part)) for part in saved[3:])
        return cls(*saved[:3], *moments)

    def plus(self, other: "Summary") -> "Summary":
        return Summary(
            self.num_rows + other.num_rows,
            self.weight + other.weight,
            max(self.heaviest, other.heaviest),
            self.columns.plus(other.columns),
            self.targets and other.targets and self.targets.plus(other.targets),
        )

    def times(self, factor: float) -> "Summary":
        return self._replace(
            weight=self.weight * factor,
            heaviest=self.heaviest * factor,
            columns=self.columns.times(factor),
        )

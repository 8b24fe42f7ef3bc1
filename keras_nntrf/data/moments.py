"""Weighted means and variances that add up over chunks and workers without losing digits."""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from keras_nntrf.backend.chunking import chunks_of


class Moments(NamedTuple):
    """Each column's weighted mean, variance, range and zero count, without missing values.

    Values are measured from one of the column's own, so a constant column's variance is exactly 0.
    """

    origin: np.ndarray  # NaN for an empty column
    weight: np.ndarray
    offset: np.ndarray  # the mean minus the origin
    squares: np.ndarray  # the sum of squared distances from the mean
    low: np.ndarray  # NaN for an empty column, as is `high`
    high: np.ndarray
    zeros: np.ndarray  # the weight of the values that are exactly 0
    non_binary: np.ndarray  # how many values are neither 0 nor 1

    @classmethod
    def of(cls, x: Any, weights: np.ndarray) -> "Moments":
        if scipy.sparse.issparse(x):
            return cls._of_sparse(x, weights)
        parts = (cls._of_chunk(x[rows], weights[rows]) for rows in chunks_of(x))
        return functools.reduce(cls.plus, parts)

    @classmethod
    def _of_chunk(cls, x: np.ndarray, weights: np.ndarray) -> "Moments":
        def total(terms: np.ndarray) -> np.ndarray:
            return np.einsum("i,ij->j", weights, terms)  # BLAS would round by its number of threads

        x = np.asfortranarray(x)  # column sums are fastest in column-major order
        present, is_zero = ~np.isnan(x), x == 0
        origin = x[present.argmax(axis=0), np.arange(x.shape[1])].astype(np.float64)
        values = np.where(present, x - origin, 0.0)
        weight = total(present)
        offset = total(values) / np.where(weight > 0, weight, 1)
        values -= offset
        values *= present
        low, high = (extreme.reduce(x).astype(np.float64) for extreme in (np.fmin, np.fmax))
        non_binary = (present & ~is_zero & (x != 1)).sum(axis=0)
        return cls(origin, weight, offset, total(values**2), low, high, total(is_zero), non_binary)

    @classmethod
    def _of_sparse(cls, x: scipy.sparse.csr_array, weights: np.ndarray) -> "Moments":
        def by_column(terms: np.ndarray) -> np.ndarray:
            return np.bincount(x.indices, terms, minlength=x.shape[1])

        is_missing, mass = np.isnan(x.data), np.repeat(weights, np.diff(x.indptr))
        data = np.where(is_missing, 0.0, x.data.astype(np.float64))
        weight = np.maximum(weights.sum() - by_column(mass * is_missing), 0)
        mass = mass * (data != 0)
        has_zeros = by_column(is_missing | (data != 0)) < x.shape[0]
        zeros = np.maximum(weight - by_column(mass), 0) * has_zeros
        mean = by_column(mass * data) / np.where(weight > 0, weight, 1)
        squares = by_column(mass * (data - mean[x.indices]) ** 2) + zeros * mean**2
        low, high = np.where([has_zeros] * 2, 0.0, np.nan)
        np.fmin.at(low, x.indices, x.data.astype(np.float64))
        np.fmax.at(high, x.indices, x.data.astype(np.float64))
        non_binary = by_column((data != 0) & (data != 1))
        return cls(0 * mean, weight, mean, squares, low, high, zeros, non_binary)

    def plus(self, other: "Moments") -> "Moments":
        origin = np.where(np.isnan(self.origin), other.origin, self.origin)
        shift = np.nan_to_num(other.origin - origin) + other.offset - self.offset
        weight = self.weight + other.weight
        share = other.weight / np.where(weight > 0, weight, 1)
        squares = self.squares + other.squares + shift**2 * self.weight * share
        extremes = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        counts = self.zeros + other.zeros, self.non_binary + other.non_binary
        return Moments(origin, weight, self.offset + shift * share, squares, *extremes, *counts)

    @classmethod
    def add_arrays(cls, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Merge the column statistics of two sets of rows, each given as `(fields, columns)`."""
        return np.array(cls(*first).plus(cls(*second)))

    def times(self, factor: float | np.ndarray) -> "Moments":
        """Return the column statistics as if every row's weight were multiplied by `factor`."""
        return self._replace(
            weight=self.weight * factor, squares=self.squares * factor, zeros=self.zeros * factor
        )

    @property
    def mean(self) -> np.ndarray:
        return np.nan_to_num(self.origin) + self.offset

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / np.where(self.weight > 0, self.weight, 1))


class Summary(NamedTuple):
    """A training set's row count, total and largest weight, and column and target statistics."""

    num_rows: int
    weight: float
    heaviest: float
    columns: Moments
    targets: Moments | None

    @classmethod
    def of(cls, x: np.ndarray, targets: np.ndarray | None, weights: np.ndarray) -> "Summary":
        numeric = None if targets is None else Moments.of(targets, weights)
        return cls(len(weights), weights.sum(), weights.max(), Moments.of(x, weights), numeric)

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
        weights = self.weight * factor, self.heaviest * factor
        return Summary(self.num_rows, *weights, self.columns.times(factor), self.targets)

"""How far a row lies outside the ranges of the training rows, as a part of its novelty.

A distance adds up all columns, so hundreds of ordinary ones hide one that is impossible. Here each
numeric column counts by itself. So does the length of each block of columns, both from their mean
and from zero. In a wide block all real rows have about the same length, and one that is too short
has been filled with means, or comes from an encoder that gave only zeros.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, sparse
from keras_nntrf.data import privacy
from keras_nntrf.data.columns import OutputKind
from keras_nntrf.data.scaling import standardized
from keras_nntrf.data.table import Table

_ROUNDING = 1e-4  # the share of a value by which it can move without having changed
_FARTHEST = 1e6  # in standard deviations


def blocks_of(rows: Table) -> np.ndarray:
    """Group numeric columns in a 0/1 `(columns, blocks)`: one per embedding, one for the rest."""
    is_number = np.full(rows.x.shape[1], not rows.is_sparse_by_nature)
    codes = np.zeros(len(is_number), int)
    if rows.sources is not None:
        is_number = rows.are_of_kind(OutputKind.NUMBER)
        sources = pd.Series(rows.sources)
        is_vector = pd.Series(is_number).groupby(sources).transform("sum") > 1
        codes = pd.factorize(sources.where(is_vector))[0] + 1
    return 1.0 * (is_number[:, None] & (codes[:, None] == np.arange(codes.max() + 1)))


class Ranges(NamedTuple):
    """The training ranges of standardised columns and of column blocks' norms, for novelty scores.

    `columns` and `lengths` have rows for the low ends, the high ends, and 1 over the widths.
    """

    columns: Tensor
    blocks: Tensor  # as from `blocks_of`
    lengths: Tensor

    @classmethod
    def of(cls, rows: Table, weights: Mapping[str, np.ndarray], blocks: np.ndarray) -> "Ranges":
        is_counted, mean, scale = blocks.any(axis=1), weights["mean"], weights["scale"]
        ends, count = np.zeros((2, len(blocks))), rows.relations.fewest_holders
        x = rows.x[:, is_counted].toarray() if rows.is_sparse else rows.x[:, is_counted]
        ends[:, is_counted] = privacy.quantiles(x, [0, 1], count)
        is_counted &= ~np.isnan(ends[0])
        low, high = np.nan_to_num(ends)
        ends = np.where(low < high, rounded_outwards(low, high), low)
        ends += np.outer([-1, 1], _ROUNDING * np.maximum(np.abs(low), np.abs(high)) + 1e-9)
        columns = _with_inverse_widths((ends - mean) / scale)
        columns[2] *= is_counted
        found = cls(np.float32(columns), np.float32(blocks), None)
        lengths = found._measure(backend.NUMPY, weights, rows.x)[1]
        ends = privacy.quantiles(lengths, [0, 1], count) + np.array([[-0.01], [0.01]])
        return found._replace(lengths=_with_inverse_widths(ends))

    def excess(self, ops: Ops, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """Sum each row's squared distances outside the training ranges, in range widths up to 1."""
        of_columns, lengths = self._measure(ops, weights, x)
        of_lengths = _excess(ops, lengths, *(self.lengths[row] for row in range(3)))
        return ops.sum(ops.concatenate([of_columns, of_lengths], 1), axis=1, keepdims=True)

    def _measure(self, ops: Ops, weights: Mapping[str, Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        """Return per column block the squared out-of-range distance, and log squared norms."""
        mean, scale = weights["mean"], weights["scale"]
        scaled = standardized(ops, weights, x)

        def block_sums(function: Callable[..., Tensor], *per_column: Tensor) -> Tensor:
            """Sum a function of standardised inputs by group of columns, `(rows, groups)`."""
            if not isinstance(scaled, sparse.Standardized):
                return backend.matmul(ops, function(scaled, *per_column), self.blocks)

            def of_entries(values: Tensor, columns: Tensor) -> Tensor:
                center, unit, *own = (ops.take(v, columns) for v in (mean, scale, *per_column))
                return function((ops.cast(values, "float32") - center) / unit, *own)

            return sparse.weighted_sums(ops, of_entries, scaled.matrix, self.blocks)

        def square(values: Tensor, shift: Tensor) -> Tensor:
            return ops.square(ops.clip(values + shift, -_FARTHEST, _FARTHEST))

        ends = (self.columns[row] for row in range(3))
        excess = block_sums(functools.partial(_excess, ops), *ends)
        squares = [block_sums(square, shift) for shift in (0 * mean, mean / scale)]
        return excess, ops.log(1 + ops.maximum(ops.concatenate(squares, 1), 0.0))


def _with_inverse_widths(ends: np.ndarray) -> np.ndarray:
    return np.vstack([ends, 1 / np.maximum(ends[1] - ends[0], 1e-9)])


def _excess(ops: Ops, values: Tensor, low: Tensor, high: Tensor, per_width: Tensor) -> Tensor:
    return ops.square(ops.clip(ops.maximum(low - values, values - high) * per_width, 0.0, 1.0))


def rounded_outwards(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Round ranges outwards to two digits of their width, so that no end is a row's exact value."""
    step = 10 ** np.floor(np.log10(np.where(high > low, high - low, 1)) - 1)
    return np.array([np.floor(low / step), np.ceil(high / step)]) * step

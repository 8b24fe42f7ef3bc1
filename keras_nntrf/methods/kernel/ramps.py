"""Each column as ramps from 0 to 1 between its quantiles.

Distances between such rows ignore long tails, and a weight per ramp can single out a threshold.
"""

from typing import NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor

_RAMPS_IN_ALL, _FEWEST_PER_COLUMN, _MOST_PER_COLUMN = 512, 2, 24


class Ramps(NamedTuple):
    """Each field has an entry per ramp."""

    columns: Tensor
    starts: Tensor
    widths: Tensor
    means: Tensor

    @classmethod
    def of(cls, x: np.ndarray) -> "Ramps":
        tallies = [np.unique(column, return_counts=True) for column in x.T]
        num_numeric = sum(len(values) > 2 for values, _ in tallies)
        count = np.clip(_RAMPS_IN_ALL // max(num_numeric, 1), _FEWEST_PER_COLUMN, _MOST_PER_COLUMN)
        knots = [_knots(values, counts, count) for values, counts in tallies]
        columns = np.repeat(np.arange(len(knots)), [len(own) - 1 for own in knots])
        starts = np.concatenate([own[:-1] for own in knots])
        # Values a rounding apart must not make a step.
        widths = np.maximum(np.concatenate([np.diff(own) for own in knots]), np.float32(1e-3))
        uncentered = cls(columns, starts, widths, np.zeros_like(starts))
        return uncentered._replace(means=uncentered.apply(x).mean(axis=0))

    def apply(self, x: Tensor) -> Tensor:
        ops = backend.ops_for(x)
        values = ops.take(x, ops.cast(self.columns, "int32"), axis=1)
        return ops.clip((values - self.starts) / self.widths, 0.0, 1.0) - self.means


def _knots(values: np.ndarray, counts: np.ndarray, num_ramps: int) -> np.ndarray:
    """Quantiles among the distinct values. A common value, such as 0, uses up only one ramp."""
    for _ in range(4):
        counts = np.minimum(counts, max(1, counts.sum() // num_ramps))
    ranks = counts.cumsum() - counts / 2
    wanted = np.linspace(ranks[0], ranks[-1], num_ramps + 1)
    return values[np.unique(np.searchsorted(ranks, wanted))]

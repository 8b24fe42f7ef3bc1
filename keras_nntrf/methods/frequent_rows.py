"""Predicting a row that is far more frequent than the others from its own copies.

A blank row, or one of default values, can make up much of a table. Its targets need not resemble
those of the rows around it, so fits temper its weight. But it is also the best known row of all.
"""

from typing import NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data.table import Table
from keras_nntrf.validation.repeats import Repeats

_MOST_KEPT, _FEWEST_COPIES = 3, 20
_TOLERANCE = 1e-3  # for rounding in an earlier layer, as a share of the rows' usual length


class FrequentRows(NamedTuple):
    """On arrays or tensors. Unused places have a trust of 0, so that shapes stay the same."""

    points: Tensor
    targets: Tensor  # the mean of each one's copies
    trust: Tensor
    reach: Tensor  # the squared distance within which a query is that row

    @classmethod
    def of(cls, rows: Table) -> "FrequentRows":
        repeats, found = Repeats(rows), np.zeros(0, int)
        points, targets = (
            np.zeros((_MOST_KEPT, width)) for width in (rows.x.shape[1], rows.y.width)
        )
        if repeats.sizes.max() >= _FEWEST_COPIES:
            tempered = np.unique(repeats.sets[repeats.tempering() < 1])
            found = tempered[np.argsort(-repeats.sizes[tempered], kind="stable")[:_MOST_KEPT]]
        trust, reach = np.zeros(_MOST_KEPT), 0.0
        for place, number in enumerate(found):
            copies, size = rows.take(repeats.sets == number), repeats.sizes[number]
            points[place], targets[place] = copies.x[0], copies.y.mean(copies.weights)
            trust[place] = size / (size + 1) * (size >= _FEWEST_COPIES)
        if trust.any():
            distinct = rows.x[np.unique(repeats.leaders)]
            reach = (_TOLERANCE * np.median(np.linalg.norm(distinct, axis=1))) ** 2
        return cls(points * (trust > 0)[:, None], targets, trust, np.array([reach]))

    def correct(self, predictions: Tensor, queries: Tensor) -> Tensor:
        ops = backend.ops_for(queries)
        for place in range(self.points.shape[0]):
            squares = ops.sum(ops.square(queries - self.points[place]), axis=1, keepdims=True)
            own = predictions + self.trust[place] * (self.targets[place] - predictions)
            predictions = ops.where(squares < self.reach, own, predictions)
        return predictions

"""Out-of-fold outputs: what each row gets from a fit that has not learned from it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_nntrf.backend.warning import quietly
from keras_nntrf.data import sampling
from keras_nntrf.data.checks import TooLittleData
from keras_nntrf.data.table import Table
from keras_nntrf.validation.inner_folds import InnerFolds

Transform = Callable[[Any], np.ndarray]


class HeldOut(NamedTuple):
    """The out-of-fold outputs of some rows."""

    row_numbers: np.ndarray
    outputs: np.ndarray

    def of(self, row_numbers: np.ndarray) -> np.ndarray:
        """The outputs of rows that have all been held out."""
        order = np.argsort(self.row_numbers)
        return self.outputs[order[np.searchsorted(self.row_numbers, row_numbers, sorter=order)]]

    def for_rows(self, rows: Table, sets: np.ndarray) -> np.ndarray:
        """A row of outputs for each of these rows, with NaN where it was not held out.

        A fit may have made one row of equal ones. So the rows of one of the `sets` share outputs.
        """
        is_held, outputs = self.among(rows, sets)
        found = np.full((len(rows), outputs.shape[1]), np.nan, outputs.dtype)
        found[is_held] = outputs
        return found

    def among(self, rows: Table, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `for_rows`, but as a mask of the rows that were held out, and only their outputs."""
        order = np.argsort(rows.row_numbers)
        places = order[np.searchsorted(rows.row_numbers, self.row_numbers, sorter=order)]
        by_set = np.full(sets.max() + 1, -1)
        by_set[sets[places]] = np.arange(len(places))
        own = by_set[sets]
        return own >= 0, self.outputs[own[own >= 0]]


def cross_fit(
    rows: Table, fit: Callable[[Table], Transform], num_folds: int, most_judged: int | None = None
) -> HeldOut | None:
    """Fit on each fold's training rows, and transform its held-out ones. None if no fold allows it.

    The rows must all have weight.
    """
    rows = sampling.in_tie_order(rows)
    row_numbers, outputs = [], []
    for train, held in _fewest_folds(rows, num_folds, most_judged).splits:
        # The fit on all rows has warned already, and a fold can be too small for what that one did.
        with quietly(), contextlib.suppress(TooLittleData):
            transform = fit(rows.training_side(train).for_training())
            outputs.append(transform(rows.held_out_side(train, held).x))
            row_numbers.append(rows.row_numbers[held])
    return HeldOut(np.concatenate(row_numbers), np.concatenate(outputs)) if outputs else None


def _fewest_folds(rows: Table, num_folds: int, most_judged: int | None) -> InnerFolds:
    """If only some rows can be judged, folds are merged until they are of the usual size again."""
    folds = InnerFolds(rows, num_folds, most_judged=most_judged)
    if not len(folds):
        return folds
    count = max(1, round(len(folds) * len(folds.held_positions) / len(rows)))
    return folds.merged([slice(start, None, count) for start in range(count)])

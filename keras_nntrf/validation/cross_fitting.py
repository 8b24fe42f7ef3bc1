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
        """Look up the out-of-fold outputs for `row_numbers`, which must all have been held out."""
        order = np.argsort(self.row_numbers)
        return self.outputs[order[np.searchsorted(self.row_numbers, row_numbers, sorter=order)]]

    def for_rows(self, rows: Table, sets: np.ndarray) -> np.ndarray:
        """Return out-of-fold outputs, `(rows, outputs)`, with NaN for rows never held out."""
        is_held, outputs = self.among(rows, sets)
        found = np.full((len(rows), outputs.shape[1]), np.nan, outputs.dtype)
        found[is_held] = outputs
        return found

    def among(self, rows: Table, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the held-out `rows`, and their out-of-fold outputs.

        Rows with the same number in `sets` share outputs, since a fit may have merged them.
        """
        order = np.argsort(rows.row_numbers)
        places = order[np.searchsorted(rows.row_numbers, self.row_numbers, sorter=order)]
        by_set = np.full(sets.max() + 1, -1)
        by_set[sets[places]] = np.arange(len(places))
        own = by_set[sets]
        return own >= 0, self.outputs[own[own >= 0]]


def cross_fit(
    rows: Table, fit: Callable[[Table], Transform], num_folds: int, most_judged: int | None = None
) -> HeldOut | None:
    """Return out-of-fold outputs, or None if no fold can be fitted. No row may have weight 0."""
    rows = sampling.in_tie_order(rows)
    row_numbers, outputs = [], []
    for train, held in _fewest_folds(rows, num_folds, most_judged).splits:
        # The fit on all rows has already warned, and a fold can be too small to fit.
        with quietly(), contextlib.suppress(TooLittleData):
            transform = fit(rows.training_side(train).for_training())
            outputs.append(transform(rows.held_out_side(train, held).x))
            row_numbers.append(rows.row_numbers[held])
    return HeldOut(np.concatenate(row_numbers), np.concatenate(outputs)) if outputs else None


def _fewest_folds(rows: Table, num_folds: int, most_judged: int | None) -> InnerFolds:
    """Make folds, and if only some rows can be held out, merge them back to the usual size."""
    folds = InnerFolds(rows, num_folds, most_judged=most_judged)
    if not len(folds):
        return folds
    count = max(1, round(len(folds) * len(folds.held_positions) / len(rows)))
    return folds.merged([slice(start, None, count) for start in range(count)])

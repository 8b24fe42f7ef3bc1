"""Ordered and per-fold target means, against a loop by hand."""

import numpy as np
from helpers import close
from hypothesis import given
from hypothesis import strategies as st

from keras_nntrf.data import target_means
from keras_nntrf.data.target_means import Cells, TargetMeans


def means_of(levels, y, units):
    cells = Cells.of(levels, 6, units)
    return TargetMeans([cells], y[:, None], np.ones(len(y)), units, 0 * units, len(y)), cells


@given(st.integers(0, 999), st.integers(1, 3))
def test_a_fold_uses_earlier_training_rows_and_no_held_out_label(seed, group_size):
    rng = np.random.default_rng(seed)
    levels, units = rng.integers(6, size=60), rng.permutation(60) // group_size
    y, is_held = rng.normal(levels), units % 3 == 0
    sides = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    means, cells = means_of(levels, y, units)
    found = means.for_fold(*sides).by_row(cells)

    deviations = y - y[~is_held].mean()
    totals = np.column_stack([np.bincount(levels, ~is_held * v, 6) for v in (1, deviations)])
    strength = target_means._strength(totals, (deviations[~is_held] ** 2).sum())
    for row in range(60):
        is_used = ~is_held & (levels == levels[row]) & (is_held[row] | (units < units[row]))
        close(found[row, 1], deviations[is_used].sum() / (is_used.sum() + strength))
    changed = means_of(levels, np.where(is_held, 99, y), units)[0]
    close(changed.for_fold(*sides).by_row(cells), found)

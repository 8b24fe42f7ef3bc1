"""Shapley values: each column's fair share of the gap between a row's score and a baseline.

A mixed row takes some columns from the row to be explained, and the others from a background row.
A column's value is what it adds to the score, averaged over the background and over all orders of
adding the columns. With many columns the orders are sampled in pairs, one the reverse of the other.
That is exact unless three columns interact, and the values always add up to the gap.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import comb, logit

from keras_nntrf.backend.chunking import row_chunks

Score = Callable[[np.ndarray], np.ndarray]  # from `(rows, inputs)` to `(rows,)`

_MOST_EXACT = 6  # columns
_MOST_PAIRS, _MOST_MIXED_ROWS = 30, 8000
_MARGIN = 1e-3  # keeps probabilities from 0 and 1


def num_pairs(num_columns: int) -> int:
    """Return how many pairs of column permutations to sample for estimating Shapley values."""
    return int(np.clip(_MOST_MIXED_ROWS // (2 * num_columns), 1, _MOST_PAIRS))


def shapley_values(
    score: Score, row: np.ndarray, background: np.ndarray, sources: np.ndarray
) -> np.ndarray:
    """Return each column's Shapley value and then the baseline, `(columns + 1,)`.

    `row` and each input's column in `sources` are `(inputs,)`. `background` is `(rows, inputs)`.
    """
    size, width = len(background), sources.max(initial=-1) + 1
    starts = score(background)

    def score_mixed(ranks: np.ndarray, *choices: np.ndarray) -> np.ndarray:
        """Score background rows whose first columns in a permutation are taken from `row`."""
        ranks, found = ranks[:, sources], [np.empty(0)]
        for part in row_chunks(len(choices[0]), max(len(row), 1), cells=2**19):
            orders, last, others = (choice[part] for choice in choices)
            found.append(score(np.where(ranks[orders] <= last[:, None], row, background[others])))
        return np.concatenate(found)

    if width <= _MOST_EXACT:
        is_own = np.arange(2**width)[:, None] >> np.arange(width) & 1  # all subsets of the columns
        subsets, others = np.indices((len(is_own), size)).reshape(2, -1)
        worth = score_mixed(1 - is_own, subsets, 0 * subsets, others).reshape(-1, size).mean(axis=1)
        weights = 1 / (width * comb(width - 1, is_own.sum(axis=1, keepdims=True) - is_own))
        return np.append(worth @ np.where(is_own, weights, -weights), starts.mean())

    count = size * max(num_pairs(width) // size, 1)
    forward = np.random.default_rng(0).permuted(np.tile(np.arange(width), (count, 1)), axis=1)
    columns, others = np.vstack([forward, forward[:, ::-1]]), np.arange(2 * count) % size
    # A column that the background row shares changes nothing, so that step needs no score.
    differs = np.zeros((size, width), bool)
    np.logical_or.at(differs.T, sources, (background != row).T)
    orders, ranks = np.nonzero(differs[others[:, None], columns])
    scores = score_mixed(columns.argsort(axis=1), orders, ranks, others[orders])
    before = np.where(np.diff(orders, prepend=-1), starts[others[orders]], np.roll(scores, 1))
    totals = np.bincount(columns[orders, ranks], scores - before, width)
    return np.append(totals / len(columns), starts.mean())


def from_log_odds(
    score: Score, row: np.ndarray, background: np.ndarray, sources: np.ndarray
) -> np.ndarray:
    """Estimate a probability's Shapley values from those of its log-odds, for one background row.

    A probability saturates, so a column gains much or nothing, depending on its place in an order.
    The log-odds do not. For many small shares, their values are proportional to the probability's.
    """

    def log_odds(x: np.ndarray) -> np.ndarray:
        return logit(_MARGIN + (1 - 2 * _MARGIN) * score(x).clip(0, 1))

    values = shapley_values(log_odds, row, background, sources)[:-1]
    if abs(values.sum()) < _MARGIN:  # too small to scale by
        return shapley_values(score, row, background, sources)
    baseline, own = score(np.vstack([background, row]))
    return np.append(values * (own - baseline) / values.sum(), baseline)

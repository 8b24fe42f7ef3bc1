"""Statistics for a model that must store no single row's value.

The rows of such a model carry `Relations.fewest_holders`. Values that fewer rows stand behind are
erased before any layer learns. What would be one row's value, such as an extreme, a quantile or a
threshold, comes from the means of that many neighbouring values, or is rounded coarsely.
"""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from keras_nntrf.backend import sparse

FEWEST_HOLDERS = 5


def holders_of(keys: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Return an id per row, shared within a group or, without groups, by rows with equal `keys`.

    Where most rows repeat another, as in a table of few levels, they are separate observations.
    """
    codes, distinct = pd.factorize(keys if groups is None else groups)
    return codes if groups is not None or 2 * len(distinct) > len(keys) else np.arange(len(keys))


def _count_holders(flags: Any, holders: np.ndarray) -> np.ndarray:
    """Count for each column the distinct row or group ids, `holders`, among its flagged rows."""
    rows = scipy.sparse.csr_array((np.ones(len(holders), bool), (holders, np.arange(len(holders)))))
    return (rows @ flags != 0).sum(axis=0)


def erasing_limits(x: Any, holders: np.ndarray) -> np.ndarray:
    """Return clip limits, `(2, columns)`, that hide values of under 5 rows or groups (privacy).

    `holders` has each row's id from `holders_of`. A column becomes constant if under 5 ids differ
    from its median, or missing if under 5 have that too. Even a mean would give such values away.
    """
    if holders.max() < 2 * FEWEST_HOLDERS - 1:  # so few groups that hardly a column would be left
        holders = np.arange(len(holders))
    is_sparse = sparse.is_sparse(x)
    sample = x[: 2 * FEWEST_HOLDERS].toarray() if is_sparse else x
    usual = np.nan_to_num(quantiles(sample, 0.5, 1)[0])
    gaps = x.data - usual[x.indices] if is_sparse else x - usual
    num_others, num_usual = (
        _count_holders(sparse.with_data(x, flags) if is_sparse else flags, holders)
        for flags in (np.abs(gaps) > 0, gaps == 0)
    )
    kept = np.where((num_usual >= FEWEST_HOLDERS) | (is_sparse & (usual == 0)), usual, np.nan)
    return np.where(num_others < FEWEST_HOLDERS, kept, [[-np.inf], [np.inf]])


def quantiles(x: np.ndarray, levels: Any, count: int = FEWEST_HOLDERS) -> np.ndarray:
    """Return quantiles, `(levels, columns)`, each the mean of `count` neighbouring values.

    They are NaN for a column with fewer values.
    """
    ordered = np.pad(np.sort(x, axis=0), ((0, count), (0, 0)), constant_values=np.nan)
    starts = np.outer(levels, np.maximum((~np.isnan(x)).sum(axis=0) - count, 0)).astype(int)
    runs = np.array([np.take_along_axis(ordered, starts + i, 0) for i in range(count)], np.float64)
    return runs[0] + (runs - runs[0]).mean(axis=0)  # which keeps a shared value exact


def pooled(values: np.ndarray, count: int) -> np.ndarray:
    """Anonymise a column: move each value to the nearest mean of `count` adjacent sorted ones."""
    if count == 1 or not (num_runs := np.count_nonzero(~np.isnan(values)) // count):
        return values
    means = quantiles(values[:, None], np.linspace(0, 1, num_runs), count)[:, 0]
    nearest = means[np.searchsorted((means[1:] + means[:-1]) / 2, values)]
    return np.where(np.isnan(values), values, nearest.astype(values.dtype))


def rounded_up(values: Any) -> np.ndarray:
    """Round numbers away from 0 to a power of two."""
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.sign(fractions) * np.ceil(np.abs(fractions) * 2), exponents - 1)


def near_rows(
    points: np.ndarray, units: np.ndarray, size: int = FEWEST_HOLDERS
) -> list[np.ndarray]:
    """Cluster `points`, with at least `size` distinct `units` ids each. Return row indices."""
    found, pending = [], [np.arange(len(points))]
    while pending:
        members = pending.pop()
        offsets = points[members] - points[members].mean(axis=0)
        farthest = offsets[(offsets**2).sum(axis=1).argmax()]
        along = offsets @ (offsets.T @ (offsets @ farthest))  # about the first principal axis
        members = members[np.argsort(along)]
        first = _rows_until(units[members], size)
        last = len(members) - _rows_until(units[members[::-1]], size)
        if first > last:
            found.append(members)
        else:
            pending += np.split(members, [np.clip((along < 0).sum(), first, last)])
    return found


def _rows_until(units: np.ndarray, count: int) -> int:
    """Count the leading ids needed to see `count` distinct ones, or return `len(units) + 1`."""
    firsts = np.sort(np.unique(units, return_index=True)[1])
    return int(firsts[count - 1]) + 1 if len(firsts) >= count else len(units) + 1

"""Capping wild values, such as a typing error or a 999 that means "unknown", for training.

Values are wild if they are among the outer 2% of their column, lie beyond a gap of three times the
range of the values within, and add a fifth or more to the column's variance. So a long tail is not.
"""

import warnings
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np

from keras_nntrf import editions
from keras_nntrf.data.moments import Moments
from keras_nntrf.data.streaming.stream import Stream
from keras_nntrf.data.table import Caps, Table

AnyRows = TypeVar("AnyRows", bound=Table | Stream)

_MIN_ROWS = 20
_OUTER_SHARE, _MAX_OUTER_ROWS = 0.02, 2000
_GAP = 3
_ADDED_VARIANCE = 0.2
_MAX_SPARSE_SUSPECTS = 100  # every rare word looks like one, and each is made dense for a moment


def capped(rows: AnyRows) -> AnyRows:
    """The rows with each wild value, of a column or a numeric target, at the edge of the others."""
    summary, features = rows.summary, rows.layout.features
    if editions.is_first() or summary.num_rows < _MIN_ROWS:
        return rows

    def columns_of(chunk: Table, chosen: np.ndarray) -> np.ndarray:
        return chunk.x[:, chosen].toarray() if features.is_sparse else chunk.x[:, chosen]

    for_inputs, for_targets = _find_caps(rows, summary.columns, columns_of), None
    if for_inputs is not None:
        _warn(f"Columns {features.labels(np.isfinite(for_inputs).any(axis=0))} hold")
    if summary.targets is not None and rows.layout.targets and rows.layout.y.task == "regression":
        for_targets = _find_caps(rows, summary.targets, lambda chunk, at: chunk.y.values[:, at])
        if for_targets is not None:
            _warn("The target `y` holds")
    if for_inputs is None and for_targets is None:
        return rows
    return cast(AnyRows, rows.with_caps(Caps(for_inputs, for_targets)))


def _warn(subject: str) -> None:
    warnings.warn(
        f"{subject} a few wild values, far from all the others. For training they are capped at "
        "the range of the others. If they are errors or stand for gaps, correct them.",
        stacklevel=3,
    )


def _present(rows: Table | Stream, moments: Moments) -> np.ndarray:
    """About how many values each column has."""
    return np.round(rows.summary.num_rows * moments.weight / rows.summary.weight)


def _suspects(rows: Table | Stream, moments: Moments) -> np.ndarray:
    """The columns that reach as far from their mean as a wild value must."""
    reach = np.maximum(moments.high - moments.mean, moments.mean - moments.low)
    limit = min(5.0, 0.7 * rows.summary.num_rows**0.5)
    is_mostly_zero = moments.zeros > (1 - _OUTER_SHARE) * moments.weight
    can_be_wild = (moments.others > 0) & ~is_mostly_zero & (_present(rows, moments) >= _MIN_ROWS)
    found = np.flatnonzero(can_be_wild & (reach > limit * moments.deviation))
    if rows.layout.features.is_sparse:
        return found[np.argsort(-reach[found], kind="stable")[:_MAX_SPARSE_SUSPECTS]]
    return found


def _find_caps(
    rows: Table | Stream, moments: Moments, read: Callable[[Table, np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """A row of lower and one of upper caps, infinite where nothing is wild. None if nothing is."""
    suspects = _suspects(rows, moments)
    if not len(suspects):
        return None
    counts = _present(rows, moments)[suspects]
    outer = np.clip(_OUTER_SHARE * counts, 1, _MAX_OUTER_ROWS).astype(int)

    def smallest(*parts: np.ndarray) -> np.ndarray:
        return np.sort(np.concatenate(parts), axis=0)[: outer.max() + 1]  # NaN sorts last

    def both_ends(chunk: Table) -> np.ndarray:
        values = read(chunk, suspects).astype(np.float64)
        return smallest(np.hstack([values, -values]))

    ends = rows.total(both_ends, smallest, 2 * len(suspects))
    # A column with gaps has fewer outer values, and repeats the next one in place of the rest.
    places = np.minimum(np.arange(len(ends))[:, None], np.tile(outer, 2))
    lowest, negated_highest = np.hsplit(np.take_along_axis(ends, places, axis=0), 2)
    caps = np.repeat([[-np.inf], [np.inf]], len(moments.weight), axis=1)
    caps[0, suspects] = _cap_below(lowest, -negated_highest[-1])
    caps[1, suspects] = -_cap_below(negated_highest, -lowest[-1])
    suspects = np.flatnonzero(np.isfinite(caps).any(axis=0))
    if not len(suspects):
        return None

    def moments_within(chunk: Table) -> np.ndarray:
        return np.array(
            Moments.of(np.clip(read(chunk, suspects), *caps[:, suspects]), chunk.weights)
        )

    within = rows.total(moments_within, Moments.add_arrays)
    added = (moments.deviation[suspects] / Moments(*within).deviation) ** 2 - 1
    caps[:, suspects[added < _ADDED_VARIANCE]] = [[-np.inf], [np.inf]]
    return caps if np.isfinite(caps).any() else None


def _cap_below(lowest: np.ndarray, far_side: np.ndarray) -> np.ndarray:
    """For columns of their lowest values in order, the value above the innermost wide gap."""
    inner, spans = lowest[1:], far_side - lowest[1:]
    # Where nearly all values are equal, the few others are what the column has to say.
    is_wide = (np.diff(lowest, axis=0) > _GAP * spans) & (spans[-1] > 0)
    return np.where(is_wide, inner, -np.inf).max(axis=0)

"""Capping outliers, which protects a fit from them.

An outlier, such as a typing error or a 999 that means "unknown", would squeeze the other values of
its column into a point. A value counts as one if it is among the outer 2% of its column, lies
beyond an empty stretch of three times the range of the inner values, and adds a fifth or more to
the column's variance. So the values of a long tail do not. Nor do values that mark a
small class.
"""

import warnings
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np

from keras_nntrf.data.columns import OutputKind
from keras_nntrf.data.moments import Moments
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Caps, Table
from keras_nntrf.data.targets import Classes, Labels, Numbers

AnyRows = TypeVar("AnyRows", bound=Table | Stream)

_MIN_ROWS = 20
_OUTER_SHARE, _MAX_OUTER_ROWS = 0.02, 2000
_GAP = 3
_ADDED_VARIANCE = 0.2
_FEWEST_IN_FAR_CLASS, _PURITY_OF_FAR_CLASS, _LARGEST_FAR_CLASS = 3, 0.8, 0.2
_OFTEN_ZERO, _MANY_COLUMNS, _FAR_ABOVE = 0.3, 100, 30
_MAX_SPARSE_SUSPECTS = 100  # every rare word is a suspect, and must be made dense to be checked


def cap_outliers(rows: AnyRows, *, inputs: bool = True, targets: bool = True) -> AnyRows:
    """The rows with each outlier, of a column or a numeric target, at the edge of the others."""
    prototype = rows.prototype
    if isinstance(rows, Table) and inputs:
        rows = cast(AnyRows, as_capped_upstream(rows))
    caps = Caps(_input_caps(rows) if inputs else None, _target_caps(rows) if targets else None)
    if caps.inputs is not None and prototype.upstream is None:
        is_odd = np.isfinite(caps.inputs).any(axis=0) & ~_is_long_tail(rows, caps.inputs)
        if is_odd.any():
            _warn_of_outliers(f"Columns {prototype.column_listing(is_odd)} hold")
    if caps.targets is not None:
        _warn_of_outliers("The target `y` holds")
    if caps.inputs is None and caps.targets is None:
        return rows
    return cast(AnyRows, rows.with_caps(caps))


def _is_long_tail(rows: Rows, caps: np.ndarray) -> np.ndarray:
    """The columns whose outliers are too ordinary for a warning, as in counts and pixels.

    Those have no negative values, and are often 0 or come by the hundred. Some column then always
    has a lone high value. It is odd only if it also lies far above the other columns.
    """
    moments = rows.summary.columns
    is_often_zero = moments.zeros > _OFTEN_ZERO * moments.weight
    is_count = (moments.low >= 0) & (is_often_zero | (len(moments.low) >= _MANY_COLUMNS))
    usual_top = np.nanmax(np.minimum(moments.high, caps[1])[is_count], initial=0)
    return is_count & (moments.high <= _FAR_ABOVE * usual_top)


def without_outlying_inputs(table: Table) -> Table:
    """The same for the columns alone and without a warning, for measuring their mean and scale."""
    caps = _input_caps(table)
    return as_capped_upstream(table) if caps is None else table.with_caps(Caps(caps))


def as_capped_upstream(table: Table) -> Table:
    capped = table.upstream and table.upstream.capped
    return table if capped is None else table.replace(x=capped)


def _can_have_outliers(rows: Rows) -> bool:
    return rows.summary.num_rows >= _MIN_ROWS


def _target_caps(rows: Rows) -> np.ndarray | None:
    if not isinstance(rows.prototype.targets, Numbers) or not _can_have_outliers(rows):
        return None
    assert rows.summary.targets is not None
    return _find_caps(rows, rows.summary.targets, lambda chunk, at: chunk.y.values[:, at])


def _input_caps(rows: Rows) -> np.ndarray | None:
    prototype = rows.prototype
    # What stands apart in a reducer's outputs is what it has learned, such as a rare class.
    if (prototype.upstream and prototype.upstream.is_examined) or not _can_have_outliers(rows):
        return None
    caps = _find_caps(rows, rows.summary.columns, _columns_of)
    if caps is not None:
        is_bounded = prototype.are_of_kind(OutputKind.CYCLE, OutputKind.RANK)
        caps[:, is_bounded] = [[-np.inf], [np.inf]]
        caps = caps if np.isfinite(caps).any() else None
    has_classes = isinstance(prototype.targets, Classes | Labels)
    if caps is None or not has_classes:
        return caps
    capped = np.flatnonzero(np.isfinite(caps).any(axis=0))
    marks_a_class = _marks_a_class(rows, capped, caps[:, capped])
    caps[:, capped] = np.where(marks_a_class, [[-np.inf], [np.inf]], caps[:, capped])
    return caps if np.isfinite(caps).any() else None


def _columns_of(chunk: Table, chosen: np.ndarray) -> np.ndarray:
    return chunk.x[:, chosen].toarray() if chunk.is_sparse else chunk.x[:, chosen]


def _marks_a_class(rows: Rows, chosen: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """For each cap of the chosen columns, whether the rows beyond it mark a class or a label.

    They do if they are most of that class, or if it is small and they are mostly of it.
    """

    def count_by_class(chunk: Table) -> np.ndarray:
        values, every = _columns_of(chunk, chosen), np.ones(len(chunk))
        flags = np.column_stack([values < caps[0], values > caps[1], every])
        return flags.T @ np.column_stack([chunk.y.matrix(), every])

    counts = rows.total(count_by_class, width=rows.prototype.y.width)
    beyond, sizes, totals = counts[:-1, :-1], counts[-1, :-1], counts[:, -1:]
    is_typical = (beyond >= _PURITY_OF_FAR_CLASS * totals[:-1]) & (
        sizes <= _LARGEST_FAR_CLASS * totals[-1]
    )
    marks = (beyond >= _FEWEST_IN_FAR_CLASS) & (is_typical | (2 * beyond > sizes))
    return marks.any(axis=1).reshape(caps.shape)


def _warn_of_outliers(subject: str) -> None:
    warnings.warn(
        f"{subject} a few outliers, far from all the others. For training they are capped at "
        "the range of the others. If they are errors or mean 'unknown', correct them.",
        stacklevel=3,
    )


def _present(rows: Table | Stream, moments: Moments) -> np.ndarray:
    """About how many values each column has."""
    return np.round(rows.summary.num_rows * moments.weight / rows.summary.weight)


def _suspects(rows: Table | Stream, moments: Moments) -> np.ndarray:
    """The columns that reach as far from their mean as an outlier must."""
    reach = np.maximum(moments.high - moments.mean, moments.mean - moments.low)
    limit = min(5.0, 0.7 * rows.summary.num_rows**0.5)
    is_mostly_zero = moments.zeros > (1 - _OUTER_SHARE) * moments.weight
    is_well_filled = _present(rows, moments) >= _MIN_ROWS
    can_have_outliers = (moments.non_binary > 0) & ~is_mostly_zero & is_well_filled
    found = np.flatnonzero(can_have_outliers & (reach > limit * moments.deviation))
    if rows.prototype.is_sparse:
        return found[np.argsort(-reach[found], kind="stable")[:_MAX_SPARSE_SUSPECTS]]
    return found


def _find_caps(
    rows: Table | Stream, moments: Moments, read: Callable[[Table, np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """A row of lower and one of upper caps, infinite where none is needed. None if none is."""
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
    # A sparsely filled column has fewer outer values. Its innermost one fills the other places.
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
    """Given each column's lowest values in order, the one above the innermost wide gap."""
    inner, spans = lowest[1:], far_side - lowest[1:]
    # If nearly all of a column's values are equal, the few others are its signal, not outliers.
    is_wide = (np.diff(lowest, axis=0) > _GAP * spans) & (spans[-1] > 0)
    return np.where(is_wide, inner, -np.inf).max(axis=0)

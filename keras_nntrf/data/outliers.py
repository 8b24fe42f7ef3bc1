"""Capping outliers, such as typing errors, which would squeeze a column's other values together.

A value is an outlier if it is among the outer 2% of its column, lies beyond a gap of three times
the range of the inner values, and adds a fifth or more to the column's variance.

Large values that look true are left alone. In a column, they are true if they mark a small class
or the most extreme targets. In a target, they are true if the columns predict them, or if the tail
of the other values leads up to them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import scipy.sparse
from sklearn.ensemble import RandomForestRegressor

from keras_nntrf.backend import sparse
from keras_nntrf.backend.warning import ignoring_library_warnings, warn
from keras_nntrf.data import sampling, sources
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
_FEWEST_TRUE, _EXTREME_TARGET = 2, 2.0  # rows that confirm each other, and standard deviations
_TAIL_ROWS, _TAIL_STEP = 30, 7  # a step of 7 times the tail's usual one has a chance of 0.1%
_ROUNDED_STEP = 1.5  # a step up to this many times the tail's widest can come from rounding
_ORDINARY_ROWS, _MOST_SUSPECT_ROWS, _ROWS_OF_STREAM = 1000, 100, 20_000
_NUM_TREES, _COLUMNS_PER_SPLIT, _EXPLAINED_SHARE = 30, 200, 0.4


def cap_outliers(rows: AnyRows, *, inputs: bool = True, targets: bool = True) -> AnyRows:
    """Clip outliers in the features and numeric targets to the other values' range, and warn."""
    prototype = rows.prototype
    if isinstance(rows, Table) and inputs:
        rows = cast(AnyRows, as_capped_upstream(rows))
    target_caps = functools.cache(functools.partial(_target_caps, rows))  # which fits a forest
    input_caps = _input_caps(rows, target_caps) if inputs else None
    caps = Caps(input_caps, target_caps() if targets else None)
    if caps.inputs is not None and prototype.upstream is None:
        is_odd = np.isfinite(caps.inputs).any(axis=0) & ~_is_long_tail(rows, caps.inputs)
        # The user cannot correct a count or a mean that an encoder has computed.
        is_odd &= ~prototype.are_of_kind(OutputKind.COUNT, OutputKind.TARGET_MEAN)
        if is_odd.any():
            _warn_of_outliers(f"Columns {prototype.column_listing(is_odd)} hold")
    if caps.targets is not None:
        _warn_of_outliers("The target `y` holds")
    if caps.inputs is None and caps.targets is None:
        return rows
    return cast(AnyRows, rows.with_caps(caps))


def _is_long_tail(rows: Rows, caps: np.ndarray) -> np.ndarray:
    """Flag the count-like columns whose outliers are too ordinary for a warning.

    Among counts or pixels a lone high value is odd only if it lies far above the other columns too.
    """
    moments = rows.summary.columns
    is_often_zero = moments.zeros > _OFTEN_ZERO * moments.weight
    is_count = (moments.low >= 0) & (is_often_zero | (len(moments.low) >= _MANY_COLUMNS))
    usual_top = np.nanmax(np.minimum(moments.high, caps[1])[is_count], initial=0)
    return is_count & (moments.high <= _FAR_ABOVE * usual_top)


def without_outlying_inputs(table: Table) -> Table:
    """Cap the columns' outliers without a warning, for measuring their mean and scale."""
    caps = _input_caps(table, functools.partial(_target_caps, table))
    return as_capped_upstream(table) if caps is None else table.with_caps(Caps(caps))


def as_capped_upstream(table: Table) -> Table:
    """Replace a table's features by earlier pipeline steps' outputs for outlier-clipped rows."""
    if table.upstream is None or table.upstream.capped is None:
        return table
    capped = table.upstream.capped
    inputs = table.fold_inputs and table.fold_inputs.then(
        lambda x: np.clip(x, np.fmin.reduce(capped), np.fmax.reduce(capped))
    )
    return table.replace(x=capped, fold_inputs=inputs)


def _can_have_outliers(rows: Rows) -> bool:
    return rows.summary.num_rows >= _MIN_ROWS


def _target_caps(rows: Rows) -> np.ndarray | None:
    if not isinstance(rows.prototype.targets, Numbers) or not _can_have_outliers(rows):
        return None
    assert rows.summary.targets is not None
    caps = _find_caps(rows, rows.summary.targets, _targets_of)
    if caps is None:
        return None
    sample = rows if isinstance(rows, Table) else sampling.sample_rows(rows, _ROWS_OF_STREAM, 0)
    sample = sample.without_weightless_rows().as_new_rows()
    trusted = caps.copy()
    for side, target in np.argwhere(np.isfinite(caps)):
        sign = 1 if side else -1
        values, cap = sign * sample.y.values[:, target], sign * caps[side, target]
        reach = max(_reach_of_tail(values, cap), _farthest_explained(sample, target, sign, cap))
        trusted[side, target] = sign * reach
    return _find_caps(rows, rows.summary.targets, _targets_of, trusted)


def _targets_of(chunk: Table, chosen: np.ndarray) -> np.ndarray:
    return chunk.y.values[:, chosen]


def _reach_of_tail(values: np.ndarray, cap: float) -> float:
    """Return the highest value that the tail below `cap` makes plausible, and so no outlier.

    In a Pareto tail, the step in logs down from the i-th highest value, times i, is exponentially
    distributed. Hill's estimator is the mean of these products.
    """
    middle = np.median(values)
    highest = np.sort(values[values > middle])[::-1]
    num_beyond = int((highest > cap).sum())
    num_within = (len(highest) - num_beyond) // 2
    if not num_beyond or not num_within:
        return cap
    steps = -np.diff(np.log(highest[: num_beyond + num_within + 1] - middle))
    by_rank = steps * np.arange(1, len(steps) + 1)
    is_unlikely = by_rank[:num_beyond] > _TAIL_STEP * by_rank[num_beyond:][:_TAIL_ROWS].mean()
    # Values that are rounded to 1, 5, 10, 50 and so on take wide steps all along.
    is_wide = steps[:num_beyond] > _ROUNDED_STEP * steps[num_beyond:].max()
    too_wide = np.flatnonzero(is_unlikely & is_wide)
    return float(highest[too_wide[-1] + 1 if len(too_wide) else 0])


def _farthest_explained(sample: Table, target: int, sign: int, cap: float) -> float:
    """Return the outlier limit `cap`, raised past extreme targets a random forest predicts."""
    is_beyond = sign * sample.y.values[:, target] > cap
    if is_beyond.sum() < _FEWEST_TRUE or sample.needs_encoder:
        return cap
    # These samples make one row of equal ones, since copies must not confirm each other.
    suspects = sampling.sample_rows(sample.take(is_beyond), _MOST_SUSPECT_ROWS, seed=0)
    ordinary = sampling.sample_rows(sample.take(~is_beyond), _ORDINARY_ROWS, seed=0)
    (x,) = sources.join([(suspects.x,), (ordinary.x,)])
    forest = RandomForestRegressor(
        _NUM_TREES, max_features=min(x.shape[1], _COLUMNS_PER_SPLIT), oob_score=True, random_state=0
    )
    with ignoring_library_warnings():  # of the odd row that no tree has left out
        forest.fit(_for_trees(x), np.arange(x.shape[0]) < len(suspects))
    values = sign * suspects.y.values[:, target]
    outwards = np.argsort(values)
    lead = np.cumsum(np.where(forest.oob_prediction_[outwards] > _EXPLAINED_SHARE, 1, -1))
    return float(values[outwards[lead.argmax()]]) if lead.max() >= _FEWEST_TRUE else cap


def _for_trees(x: Any) -> Any:
    """Give sparse rows 32-bit indices and no NaN, as scikit-learn's trees require."""
    if not sparse.is_sparse(x):
        return x
    parts = np.nan_to_num(x.data), x.indices.astype(np.int32), x.indptr.astype(np.int32)
    return scipy.sparse.csr_array(parts, x.shape)


def _input_caps(rows: Rows, target_caps: Callable[[], np.ndarray | None]) -> np.ndarray | None:
    prototype = rows.prototype
    # What stands apart in a reducer's outputs is what it has learned, such as a rare class.
    if (prototype.upstream and prototype.upstream.is_examined) or not _can_have_outliers(rows):
        return None
    caps = _find_caps(rows, rows.summary.columns, _columns_of)
    if caps is not None:
        is_bounded = prototype.are_of_kind(OutputKind.CYCLE, OutputKind.RANK)
        caps[:, is_bounded] = [[-np.inf], [np.inf]]
        caps = caps if np.isfinite(caps).any() else None
    if caps is None or prototype.targets is None:
        return caps
    capped = np.flatnonzero(np.isfinite(caps).any(axis=0))
    if isinstance(prototype.targets, Classes | Labels):
        are_true = _marks_a_class(rows, capped, caps[:, capped])
    else:
        found = target_caps()
        without_errors = rows if found is None else rows.with_caps(Caps(targets=found))
        are_true = _marks_extreme_targets(without_errors, capped, caps[:, capped])
    caps[:, capped] = np.where(are_true, [[-np.inf], [np.inf]], caps[:, capped])
    return caps if np.isfinite(caps).any() else None


def _columns_of(chunk: Table, chosen: np.ndarray) -> np.ndarray:
    return chunk.x[:, chosen].toarray() if chunk.is_sparse else chunk.x[:, chosen]


def _marks_a_class(rows: Rows, chosen: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Flag the features' clip limits, `(2, chosen)`, whose outliers indicate a class or label.

    They do if they are most of that class, or if it is small and they are mostly of it.
    """

    def count_by_class(chunk: Table) -> np.ndarray:
        values, every = _columns_of(chunk, chosen), np.ones(len(chunk))
        flags = np.column_stack([values < caps[0], values > caps[1], every])
        return flags.T @ np.column_stack([chunk.y.matrix(), every])

    counts = rows.total(count_by_class, width=rows.prototype.y.width)
    beyond, sizes, totals = counts[:-1, :-1], counts[-1, :-1], counts[:, -1:]
    is_small = sizes <= _LARGEST_FAR_CLASS * totals[-1]
    is_typical = is_small & (beyond >= _PURITY_OF_FAR_CLASS * totals[:-1])
    marks = (beyond >= _FEWEST_IN_FAR_CLASS) & (is_typical | (2 * beyond > sizes))
    return marks.any(axis=1).reshape(caps.shape)


def _marks_extreme_targets(rows: Rows, chosen: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Flag the features' clip limits whose outliers mostly have extreme regression targets."""
    moments = rows.summary.targets
    assert moments is not None

    def totals(chunk: Table) -> np.ndarray:
        values = _columns_of(chunk, chosen)
        squares = ((chunk.y.values - moments.mean) / (moments.deviation + 1e-300)) ** 2
        farthest = squares.max(axis=1)
        sums = np.ones(len(chunk)), farthest > _EXTREME_TARGET**2, farthest * chunk.weights
        return np.array(sums) @ np.column_stack([values < caps[0], values > caps[1]])

    num_beyond, num_extreme, variance = rows.total(totals)
    marks = (num_extreme >= _FEWEST_TRUE) & (2 * num_extreme > num_beyond)
    return (marks & (variance > _ADDED_VARIANCE * rows.summary.weight)).reshape(caps.shape)


def _warn_of_outliers(subject: str) -> None:
    warn(
        f"{subject} a few outliers, far from all the others. For training they are capped at "
        "the range of the others. If they are errors or mean 'unknown', correct them."
    )


def _present(rows: Table | Stream, moments: Moments) -> np.ndarray:
    """Estimate the number of non-missing values in each column."""
    return np.round(rows.summary.num_rows * moments.weight / rows.summary.weight)


def _suspects(rows: Table | Stream, moments: Moments) -> np.ndarray:
    """Return the indices of the columns whose extremes are far enough out to be outliers."""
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
    rows: Table | Stream,
    moments: Moments,
    read: Callable[[Table, np.ndarray], np.ndarray],
    trusted: np.ndarray | None = None,
) -> np.ndarray | None:
    """Return limits, `(2, columns)`, that clip outliers: infinite if unneeded, None if all are.

    `trusted` has the same shape, and gives a range whose values are known to be true.
    """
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
    low, high = (np.inf, -np.inf) if trusted is None else trusted[:, suspects]
    caps[0, suspects] = _cap_below(lowest, -negated_highest[-1], low)
    caps[1, suspects] = -_cap_below(negated_highest, -lowest[-1], -high)
    suspects = np.flatnonzero(np.isfinite(caps).any(axis=0))
    if not len(suspects):
        return None

    def moments_within(chunk: Table) -> np.ndarray:
        values = np.clip(read(chunk, suspects), *caps[:, suspects])
        return np.array(Moments.of(values, chunk.weights))

    within = rows.total(moments_within, Moments.add_arrays)
    added = (moments.deviation[suspects] / Moments(*within).deviation) ** 2 - 1
    caps[:, suspects[added < _ADDED_VARIANCE]] = [[-np.inf], [np.inf]]
    return caps if np.isfinite(caps).any() else None


def _cap_below(lowest: np.ndarray, far_side: np.ndarray, trusted: Any) -> np.ndarray:
    """Return each column's lower outlier limit: the value above its last wide gap, or -inf."""
    inner, spans = lowest[1:], far_side - lowest[1:]
    # If nearly all of a column's values are equal, the few others are its signal, not outliers.
    is_wide = (np.diff(lowest, axis=0) > _GAP * spans) & (spans[-1] > 0)
    return np.where(is_wide & (lowest[:-1] < trusted), inner, -np.inf).max(axis=0)

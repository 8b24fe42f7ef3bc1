"""The folds that a user's `cv` and `groups` ask for, and their record for inner folds."""

import contextlib
import dataclasses
import numbers
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import sklearn.model_selection as selection

from keras_nntrf.backend.warning import ignoring_library_warnings, warn
from keras_nntrf.data import checks, columns, sources
from keras_nntrf.data.reading import read_rows, stream_if_needed
from keras_nntrf.data.relations import HELD_OUT, TRAINING, Relations
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, read_table
from keras_nntrf.data.targets import Classes, Targets
from keras_nntrf.validation.equal_rows import EqualRows
from keras_nntrf.validation.inner_folds import Split

_MOST_FOLDS, _MOST_NESTED_FOLDS = 100, 10


def checked_cv(cv: Any) -> Any:
    if isinstance(cv, numbers.Integral):
        return checks.count("cv", cv, minimum=2)
    if hasattr(cv, "get_n_splits"):
        return cv
    pairs = list(cv) if isinstance(cv, Iterable) and not isinstance(cv, str) else []
    if not pairs or not all(hasattr(pair, "__len__") and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "`cv` must be a number of folds, a scikit-learn splitter, or a list of "
            f"(training indices, validation indices). Received: {cv!r}"
        )
    return pairs


def read_groups(groups: Any, num_rows: int) -> np.ndarray:
    values = columns.read_column("groups", groups).values
    if values.size != num_rows:
        raise ValueError(
            f"`groups` needs one value for each of the {num_rows} rows. "
            f"Received shape {values.shape}."
        )
    if num_missing := pd.isna(values).sum():
        raise ValueError(f"`groups` is missing for {num_missing} rows. Give each row a group.")
    return values.ravel()


def split(cv: Any, samples: Table, groups: Any, seed: int) -> list[Split]:
    """Return each fold's training and validation indices, without the rows of zero weight."""
    targets = samples.y
    if groups is not None:
        if isinstance(cv, list):
            raise ValueError("`groups` does not apply to a list of folds, which is used as it is.")
        groups = read_groups(groups, len(samples))
    joins_copies = isinstance(cv, int) and groups is None
    if isinstance(cv, int):
        cv = _default_splitter(cv, targets, groups is not None, seed)
    if not isinstance(cv, list):
        with ignoring_library_warnings():  # of rare classes, and of groups that are refused below
            cv = list(cv.split(np.empty((len(samples), 0)), targets.values, groups))
    splits = [(_indices(train, samples), _indices(test, samples)) for train, test in cv]
    if joins_copies:
        splits = _with_copies_together(splits, samples)
    if any(np.isin(test, train).any() for train, test in splits):
        raise ValueError("`cv` has a fold that trains on rows it is validated on.")
    if groups is not None and any(_share_a_group(groups, *sides) for sides in splits):
        raise ValueError(
            "`cv` ignores `groups`: it puts a group on both sides of a fold. Pass a number of "
            "folds, or a splitter such as `GroupKFold` or `StratifiedGroupKFold`."
        )
    return splits


def _with_copies_together(splits: list[Split], samples: Table) -> list[Split]:
    """Move each copy of a row to the fold of the original, unless a fold would be left empty."""
    positions, table = np.flatnonzero(samples.weights), samples.without_weightless_rows()
    equal = EqualRows(table)
    if not equal.exist or equal.are_exhaustive:
        return splits
    held = [np.isin(positions[equal.leaders], test) for _, test in splits]
    if not all(is_held.any() for is_held in held):
        return splits
    return [(positions[~is_held], positions[is_held]) for is_held in held]


def _share_a_group(groups: np.ndarray, train: np.ndarray, test: np.ndarray) -> bool:
    return bool(pd.Index(groups[test]).isin(groups[train]).any())


def _default_splitter(folds: int, targets: Targets, grouped: bool, seed: int) -> Any:
    if not isinstance(targets, Classes):
        kind = selection.GroupKFold if grouped else selection.KFold
    else:
        kind = selection.StratifiedGroupKFold if grouped else selection.StratifiedKFold
        counts = np.bincount(targets.values, minlength=targets.width)
        if (rare := (counts > 0) & (counts < folds)).any():
            warn(
                f"Classes {columns.listing(targets.classes[rare])} have fewer rows than the "
                f"{folds} folds, so some folds lack them. Merge them, or use fewer folds."
            )
    return kind(folds, shuffle=True, random_state=seed % 2**32)


def _indices(given: Any, samples: Table) -> np.ndarray:
    rows = np.asarray(given)
    if rows.dtype == bool and rows.shape == (len(samples),):
        rows = np.flatnonzero(rows)
    valid = (
        rows.ndim == 1 and rows.dtype.kind in "iu" and ((rows >= 0) & (rows < len(samples))).all()
    )
    if not valid or not samples.weights[rows].any():
        raise ValueError(
            f"Each side of a fold in `cv` needs row indices from 0 to {len(samples) - 1}, some "
            f"with a positive weight. Received: {rows}"
        )
    return rows[samples.weights[rows] > 0].astype(np.int64)


def with_relations(table: Table, groups: Any, cv: Any) -> Table:
    """Check the `groups` and `cv` of an `adapt`, and attach them to the table for inner folds."""
    cv = None if cv is None else checked_cv(cv)
    numbers = None if groups is None else pd.factorize(read_groups(groups, len(table)))[0]
    num_folds, fewest = cv if isinstance(cv, int) else None, table.relations.fewest_holders
    relations = Relations(numbers, num_folds=num_folds, fewest_holders=fewest)
    if table.targets is None or (groups is None and cv is None):
        return table
    if numbers is not None:
        num_groups, needed = len(np.unique(numbers[table.weights > 0])), relations.num_folds or 2
        if num_groups < needed:
            raise ValueError(f"{needed} folds need as many groups, but `groups` has {num_groups}.")
    if cv is not None and (num_folds := _count_folds(cv, table, groups)) > _MOST_FOLDS:
        raise ValueError(f"`cv` has {num_folds:,} folds, but a layer takes up to {_MOST_FOLDS}.")
    if cv is not None and not isinstance(cv, int):
        splits = split(cv, table, groups, seed=0)
        sides = np.zeros((len(table), len(splits)), np.int8)
        for fold, (train, test) in enumerate(splits):
            sides[train, fold], sides[test, fold] = TRAINING, HELD_OUT
        relations = relations.replace(sides=sides)
    return table.replace(relations=relations)


def _count_folds(cv: Any, table: Table, groups: Any) -> int:
    if isinstance(cv, int | list):
        return cv if isinstance(cv, int) else len(cv)
    return int(cv.get_n_splits(np.empty((len(table), 0)), table.y.values, groups))


def nested(train: Table, groups: Any, cv: Any) -> Table:
    """Attach `groups` and `cv` to an outer fold's training rows, for its inner folds to follow.

    A number of folds says nothing about the rows, and is not passed on. Nor is a splitter that
    makes many folds or cannot split these rows, or a list of indices.
    """
    is_splitter = not isinstance(cv, int | list | selection.PredefinedSplit)
    with contextlib.suppress(ValueError, IndexError):
        if is_splitter and _count_folds(cv, train, groups) <= _MOST_NESTED_FOLDS:
            return with_relations(train, groups, cv)
    with contextlib.suppress(ValueError):  # a side may have a single group
        return with_relations(train, groups, None)
    return train


def read_related(source: sources.Source, task: str | None, may_stream: bool) -> Rows:
    """Read training rows as a table or stream, with the user's `groups` and `cv` attached."""
    cv = None if source.cv is None else checked_cv(source.cv)
    if not may_stream:
        return with_relations(read_table(source, task), source.groups, cv)
    if source.groups is None and (cv is None or isinstance(cv, int)):
        rows = read_rows(source, task)
        prototype = with_relations(rows.prototype, None, cv)
        return (
            prototype if isinstance(rows, Table) else dataclasses.replace(rows, prototype=prototype)
        )
    # Groups and splitters go by position, so a memmap is read as a table before it is streamed.
    unlimited = {"memory_budget": sys.maxsize} if isinstance(source.x, np.memmap) else {}
    table = read_table(source._replace(**unlimited), task)
    return stream_if_needed(with_relations(table, source.groups, cv), source.budget)

"""Splitting rows into folds: as a user's `cv` asks, or for a choice that a layer makes itself."""

import math
import numbers
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import sklearn
import sklearn.model_selection as selection
from sklearn.utils import check_random_state

from keras_nntrf.data import checks, columns
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Targets
from keras_nntrf.validation import scores

Split = tuple[np.ndarray, np.ndarray]

_SHUFFLING_IS_FAULTY = sklearn.__version__.startswith(("1.6.", "1.7."))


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
    if values.shape != (num_rows,):
        raise ValueError(
            f"`groups` needs one value for each of the {num_rows} rows. "
            f"Received shape {values.shape}."
        )
    return values


def split(cv: Any, samples: Table, groups: Any, seed: int) -> list[Split]:
    """Training and validation indices, without the rows of zero weight."""
    targets = samples.y
    if groups is not None:
        if isinstance(cv, list):
            raise ValueError("`groups` does not apply to a list of folds, which is used as it is.")
        groups = read_groups(groups, len(samples))
    if isinstance(cv, int):
        cv = _default_splitter(cv, targets, groups is not None, seed)
    if not isinstance(cv, list):
        is_mended = samples.rules.stratifies_shuffled_groups
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            warnings.filterwarnings("ignore", "The groups parameter is ignored")  # an error below
            splitter, numbered = _stratifying(cv, groups) if is_mended else (cv, groups)
            cv = list(splitter.split(np.empty((len(samples), 0)), targets.values, numbered))
    splits = [(_indices(train, samples), _indices(test, samples)) for train, test in cv]
    if any(np.isin(test, train).any() for train, test in splits):
        raise ValueError("`cv` has a fold that trains on rows it is validated on.")
    if groups is not None and any(_share_a_group(groups, *sides) for sides in splits):
        raise ValueError(
            "`cv` ignores `groups`: it puts a group on both sides of a fold. Pass a number of "
            "folds, or a splitter such as `GroupKFold` or `StratifiedGroupKFold`."
        )
    return splits


def _share_a_group(groups: np.ndarray, train: np.ndarray, test: np.ndarray) -> bool:
    return bool(pd.Index(groups[test]).isin(groups[train]).any())


def _stratifying(splitter: Any, groups: Any) -> tuple[Any, Any]:
    """A splitter and groups that work around a fault of scikit-learn before 1.8.

    There, a shuffling `StratifiedGroupKFold` does not stratify. One that does not shuffle, on
    groups that are numbered at random, does what was meant.
    """
    is_affected = type(splitter) is selection.StratifiedGroupKFold and splitter.shuffle
    if not (is_affected and _SHUFFLING_IS_FAULTY) or groups is None:
        return splitter, groups
    codes, distinct = pd.factorize(groups)
    numbers = check_random_state(splitter.random_state).permutation(len(distinct))
    return selection.StratifiedGroupKFold(splitter.n_splits), numbers[codes]


def _default_splitter(folds: int, targets: Targets, grouped: bool, seed: int) -> Any:
    if not isinstance(targets, Classes):
        kind = selection.GroupKFold if grouped else selection.KFold
    else:
        kind = selection.StratifiedGroupKFold if grouped else selection.StratifiedKFold
        counts = np.bincount(targets.values, minlength=targets.width)
        if (rare := (counts > 0) & (counts < folds)).any():
            warnings.warn(
                f"Classes {columns.listing(targets.classes[rare])} have fewer rows than the "
                f"{folds} folds, so some folds lack them. Merge them, or use fewer folds.",
                stacklevel=2,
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


class InnerFolds:
    """Stratified folds of a shuffled sample, on which a method compares its own candidates.

    Only as many folds are used as it takes to hold out `enough_rows`.
    """

    def __init__(self, sample: Table, num_folds: int, enough_rows: int | None = None) -> None:
        numbers = np.empty(len(sample), int)
        numbers[np.argsort(sample.y.strata(), kind="stable")] = np.arange(len(sample)) % num_folds
        num_used = math.ceil(num_folds * min(1, (enough_rows or len(sample)) / len(sample)))
        self.sample = sample
        self.masks = [numbers == fold for fold in range(min(num_used, len(sample)))]
        self.weights = np.concatenate([sample.weights[is_held] for is_held in self.masks])

    def sides(self) -> list[tuple[Table, Table]]:
        """The training rows and the held-out rows of each fold."""
        return [(self.sample.take(~is_held), self.sample.take(is_held)) for is_held in self.masks]

    def losses(self, predictions: Iterable[np.ndarray]) -> np.ndarray:
        """The squared error of each held-out row, given each fold's predictions."""
        pairs = zip(self.masks, predictions, strict=True)
        return np.concatenate([scores.squared_errors(self.sample.y.take(m), p) for m, p in pairs])

    def losses_of_mean(self) -> np.ndarray:
        """The same for predicting the mean target in every row."""
        held = map(self.sample.take, self.masks)
        return self.losses(np.average(t.y.matrix(), axis=0, weights=t.weights) for t in held)

    def gain(self, losses: np.ndarray, over: np.ndarray) -> scores.Gain:
        return scores.Gain.of(losses, over, self.weights)

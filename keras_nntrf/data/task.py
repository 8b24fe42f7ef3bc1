"""Reading `y`, and the one rule that tells which kind of target it is."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_nntrf import editions
from keras_nntrf.data import columns
from keras_nntrf.data.features import FLOAT32_MAX
from keras_nntrf.data.tables import spelling
from keras_nntrf.data.targets import Classes, Labels, Numbers, Targets
from keras_nntrf.data.weights import read_sample_weights

# Whole numbers with this many values may be measurements: a warning, or with few rows an error.
_MAX_UNQUESTIONED_CLASSES = 30
_MAX_PLAIN_CLASSES, _MIN_ROWS_PER_CLASS = 50, 5


class Clues(NamedTuple):
    """What the task is told from. Those of several chunks add up."""

    num_columns: int
    names: Sequence[Any] | None  # of several columns
    is_text: bool
    is_categorical: bool
    has_fractions: bool = False
    is_binary: bool = False
    fewest_ones: int = 0  # in a row of several columns
    most_ones: int = 0

    def plus(self, other: "Clues") -> "Clues":
        return self._replace(
            has_fractions=self.has_fractions or other.has_fractions,
            is_binary=self.is_binary and other.is_binary,
            fewest_ones=min(self.fewest_ones, other.fewest_ones),
            most_ones=max(self.most_ones, other.most_ones),
        )

    def could_be_classes(self, task: str) -> bool:
        if task == "auto" and self.has_fractions and not self.is_categorical:
            return False
        is_one_hot = self.is_binary and self.fewest_ones == self.most_ones == 1
        return task in ("auto", "classification") and (self.num_columns == 1 or is_one_hot)

    def choose_task(self, task: str, classes: Sequence[Any], num_rows: int) -> str:
        """The task for these labels. `classes` are their distinct values, if they could be such."""
        if self.is_text and (task in ("regression", "multilabel") or self.num_columns > 1):
            raise ValueError("`y` is text, which can only be one column of class labels.")
        if self.could_be_classes(task):
            if self.is_text:
                _warn_of_similar_labels(classes)
            elif task == "auto" and self.num_columns == 1 and not self.is_categorical:
                _question_many_classes(len(classes), num_rows)
            return "classification"
        if task == "regression" or (task == "auto" and self.has_fractions):
            return "regression"
        if self.is_binary and (task == "multilabel" or (task == "auto" and self.most_ones > 1)):
            return "multilabel"
        if task == "multilabel":
            raise ValueError('For task="multilabel", `y` needs two or more columns of 0 and 1.')
        raise ValueError(
            f"`y` has {self.num_columns} columns, but its rows are not one-hot. Pass one column of "
            'class labels, task="multilabel" for labels of 0 and 1, or task="regression" for '
            "several numeric targets."
        )


def _question_many_classes(num_classes: int, num_rows: int) -> None:
    doubt = (
        f"`y` has {num_classes} different whole numbers in {num_rows} rows, which could be classes "
        'or measurements. Give the constructor task="classification" or task="regression".'
    )
    if num_classes > max(_MAX_PLAIN_CLASSES, num_rows / _MIN_ROWS_PER_CLASS):
        raise ValueError(doubt)
    if num_classes > _MAX_UNQUESTIONED_CLASSES:
        warnings.warn(f"{doubt} They are now taken as classes.", stacklevel=2)


def _warn_of_similar_labels(classes: Sequence[str]) -> None:
    counts = collections.Counter(map(spelling.folded, classes))
    if alike := [label for label in classes if counts[spelling.folded(label)] > 1]:
        warnings.warn(
            f"Labels {columns.listing(alike)} differ only by case, surrounding spaces or Unicode "
            "form, and are taken as different classes. Unify them if they are the same.",
            stacklevel=2,
        )


@dataclasses.dataclass(frozen=True)
class Undecided(Targets):
    """Checked labels whose task is not known yet, as in the first chunks of a stream."""

    columns: tuple[Any, ...] | None
    is_text: bool
    is_categorical: bool

    @functools.cached_property
    def clues(self) -> Clues:
        clues = Clues(self.width, self.columns, self.is_text, self.is_categorical)
        if self.is_text:
            return clues
        numbers = self.as_numbers().values
        clues = clues._replace(has_fractions=bool((numbers != np.round(numbers)).any()))
        if self.width == 1 or not np.isin(numbers, (0, 1)).all():
            return clues
        ones = numbers.sum(axis=1)
        return clues._replace(
            is_binary=True, fewest_ones=int(ones.min()), most_ones=int(ones.max())
        )

    def as_numbers(self) -> Numbers:
        return Numbers(self.values.astype(np.float64, copy=False))

    def as_classes(self) -> Classes:
        if self.width > 1:
            names = np.array(self.columns or range(self.width))
            return Classes(self.as_numbers().values.argmax(axis=1), names, were_columns=True)
        labels = self.values[:, 0]
        codes, distinct = pd.factorize(labels)
        plain = [c.decode() if isinstance(c, bytes) else c for c in distinct.tolist()]
        classes = np.array(plain, dtype=None if labels.dtype == object else labels.dtype)
        order = np.argsort(classes)
        return Classes(np.argsort(order)[codes], classes[order])

    def decided(self, task: str) -> Targets:
        classes = self.as_classes() if self.clues.could_be_classes(task) else None
        task = self.clues.choose_task(task, classes.names if classes else [], len(self.values))
        if task == "multilabel":
            return Labels(self.as_numbers().values, self.columns)
        return classes or self.as_numbers()


def read_targets(
    y: Any, task: str, row_shape: tuple[int, ...], sample_weight: Any = None
) -> Targets:
    """Read `y` for inputs whose axes before the last have `row_shape`."""
    if isinstance(y, Targets):
        return y
    labels, is_labelled = read_labels(y, row_shape, sample_weight)
    if not is_labelled.any():
        raise ValueError("All weights are zero, and all labels are missing.")
    targets = labels.decided(task)
    # A weightless row without a label borrows one, which then counts for nothing.
    return targets if is_labelled.all() else targets.take(np.maximum(is_labelled.cumsum() - 1, 0))


def read_labels(
    y: Any, row_shape: tuple[int, ...], sample_weight: Any
) -> tuple[Undecided, np.ndarray]:
    """The labels as a checked matrix, and which rows have them. Only weightless ones need not."""
    if y is None:
        raise ValueError(
            "There are no labels. Pass `y`, or a dataset of `(x, y)` or `(x, y, weight)`."
        )
    column, names = _label_column(y)
    _check_shape(column.values.shape, row_shape)
    values = column.values.reshape(math.prod(row_shape), -1)
    is_missing = pd.isna(values).any(axis=1)
    if column.kind in ("text", "mixed") and not editions.is_first():
        is_missing |= spelling.are_blank(values).any(axis=1)
    if is_missing.any():
        if (needed := is_missing & (read_sample_weights(sample_weight, len(values)) > 0)).any():
            raise ValueError(
                f"`y` has missing labels, in rows {columns.listing(np.flatnonzero(needed))}. A "
                "blank label is missing too. Drop those rows, or give them a `sample_weight` of 0."
            )
        values = values[~is_missing]
        column = dataclasses.replace(
            columns.read_column("y", values), categorical=column.categorical
        )
    if column.kind in ("date", "duration", "mixed"):
        raise ValueError(
            f"`y` must be all text, all booleans or all numbers. It holds {column.kind} values."
        )
    if column.kind != "text" and np.abs(column.numbers()).max(initial=0) > FLOAT32_MAX:
        raise ValueError("`y` holds infinite values or values beyond float32.")
    return Undecided(values, names, column.kind == "text", column.categorical), ~is_missing


def _check_shape(shape: tuple[int, ...], row_shape: tuple[int, ...]) -> None:
    if shape[: len(row_shape)] == row_shape and len(shape) <= len(row_shape) + 1 and all(shape):
        return
    advice = ""
    if len(row_shape) > 1 and shape[:1] == row_shape[:1]:
        advice = (
            " For one label per image or sequence, make each one row first: by pooling, such as "
            "`GlobalAveragePooling2D`, or by flattening with `x.reshape(len(x), -1)`."
        )
    raise ValueError(
        f"`x` and `y` differ in length: `x` has rows of shape {row_shape}, so `y` needs that "
        f"shape, with at most one more axis. Received: {shape}.{advice}"
    )


def _label_column(y: Any) -> tuple[columns.Column, tuple[Any, ...] | None]:
    """All of `y` as one column, and the names of its parts if it has several."""
    parts = columns.named_parts(y)
    if parts is None:
        return columns.read_column("y", y), None
    read = columns.read_columns(parts)
    if len(read) == 1:
        return read[0], None
    joined = columns.read_column("y", np.stack([column.values for column in read], axis=-1))
    if editions.is_first() or list(parts) == list(map(str, range(len(parts)))):
        return joined, None
    given = (
        y.columns.tolist()
        if isinstance(y, pd.DataFrame)
        else list(y if isinstance(y, dict) else parts)
    )
    return joined, tuple(given if all(isinstance(name, int | float) for name in given) else parts)

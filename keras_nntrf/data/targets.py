"""What a layer learns to predict: classes, several labels, or numbers, with a weight per row.

`y` is first checked and kept as `RawLabels`. One rule, `LabelStats.choose_task`, then tells which
kind of `Targets` it is, for rows in memory and for streams alike.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_nntrf.backend.warning import warn
from keras_nntrf.data import checks, columns
from keras_nntrf.data.checks import TooLittleData
from keras_nntrf.data.columns import FLOAT32_MAX, amounts, spreadsheets


@dataclasses.dataclass(frozen=True)
class Targets:
    """The base class of targets. `values` is `(rows, targets)` unless a subclass says otherwise."""

    values: np.ndarray
    task: ClassVar[str]

    @property
    def width(self) -> int:
        """The number of classes or targets."""
        return self.values.shape[1]

    @property
    def names(self) -> list[Any] | None:
        """The names of the classes or labels, or None for numeric targets."""
        return None

    def take(self, rows: np.ndarray | slice) -> Self:
        return dataclasses.replace(self, values=self.values[rows])

    def as_given(self) -> np.ndarray:
        """Return `y` in the form that scikit-learn takes."""
        return self.values[:, 0] if self.width == 1 else self.values

    def matrix(self) -> np.ndarray:
        """Return the targets as a matrix, `(rows, width)`, which is one-hot for classes."""
        return self.values

    def mean(self, row_weights: np.ndarray) -> np.ndarray:
        """Return the weighted mean of each class indicator or target, `(width,)`."""
        return np.average(self.values, axis=0, weights=row_weights)

    def strata(self) -> np.ndarray:
        """Return each row's stratum for stratified sampling, `(rows,)`."""
        return np.zeros(len(self.values), int)

    def require_variation(self) -> None:
        if not (self.values != self.values[0]).any():
            raise TooLittleData("`y` is constant, so there is nothing to learn.")


class Numbers(Targets):
    task = "regression"


@dataclasses.dataclass(frozen=True)
class Classes(Targets):
    """Class targets. `values` holds each row's index into `classes`, and has shape `(rows,)`."""

    classes: np.ndarray
    were_columns: bool = False  # whether `y` came as one-hot rows
    given_as: str | None = None  # as in `Column`
    task = "classification"

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def names(self) -> list[Any]:
        return list(self.classes.tolist())

    def among(self, classes: np.ndarray) -> "Classes":
        """Re-index the class labels into `classes`. A label that is not among them gets -1."""
        places = {columns.label_as_text(c): index for index, c in enumerate(classes.tolist())}
        moved = np.array([places.get(label, -1) for label in self.names])
        return dataclasses.replace(self, values=moved[self.values], classes=classes)

    def by_label(self, given: Any) -> Any:
        """Key a user's per-class dict by label. One-hot columns may be given by position."""
        if not isinstance(given, Mapping):
            return given
        if not self.were_columns or given.keys() <= {*self.names}:
            return {columns.label_as_text(label): value for label, value in given.items()}
        return {dict(enumerate(self.names)).get(key, key): value for key, value in given.items()}

    def totals(self, row_weights: np.ndarray) -> np.ndarray:
        """Return the total weight of each class, `(classes,)`."""
        return np.bincount(self.values, row_weights, minlength=self.width)

    def mean(self, row_weights: np.ndarray) -> np.ndarray:
        return self.totals(row_weights) / row_weights.sum()

    def as_given(self) -> np.ndarray:
        return self.classes[self.values]

    def matrix(self) -> np.ndarray:
        return (self.values[:, None] == np.arange(self.width)).astype(np.float64)

    def strata(self) -> np.ndarray:
        return self.values

    def require_variation(self) -> None:
        if not (self.values != self.values[0]).any():
            raise TooLittleData(
                f"`y` has only one class, {columns.listing(self.as_given()[:1])}, among the rows "
                "with weight. At least two classes are needed."
            )


@dataclasses.dataclass(frozen=True)
class Labels(Targets):
    """Multilabel targets: `values` is `(rows, labels)`, and holds 0 or 1."""

    columns: tuple[Any, ...] | None = None
    task = "multilabel"

    @property
    def is_named(self) -> bool:
        return self.columns is not None

    @property
    def names(self) -> list[Any]:
        return list(self.columns or range(self.width))

    def as_given(self) -> np.ndarray:
        return self.values.astype(int)


# Whole numbers with this many values may be measurements: a warning, or with few rows an error.
_MAX_UNQUESTIONED_CLASSES = 30
_MAX_PLAIN_CLASSES, _MIN_ROWS_PER_CLASS = 50, 5


class LabelStats(NamedTuple):
    """The statistics of `y` that tell classification, multilabel and regression apart."""

    num_columns: int
    names: Sequence[Any] | None  # the column names, if there are several
    is_text: bool
    is_categorical: bool
    has_fractions: bool = False
    is_binary: bool = False
    fewest_ones: int = 0  # the fewest ones in a row, with several columns
    most_ones: int = 0

    def plus(self, other: "LabelStats") -> "LabelStats":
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
        """Infer or check whether `y` is for classification, multilabel or regression."""
        if self.is_text and (task in ("regression", "multilabel") or self.num_columns > 1):
            raise ValueError("`y` is text, which can only be one column of class labels.")
        if self.could_be_classes(task):
            if self.is_text:
                _warn_of_similar_labels(classes)
                _warn_of_amounts_as_labels(classes)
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
        warn(f"{doubt} They are now taken as classes.")


def _warn_of_amounts_as_labels(classes: Sequence[str]) -> None:
    """Warn if many text labels look like amounts. Plain digits pass, since they may be codes."""
    if len(classes) <= _MAX_UNQUESTIONED_CLASSES:
        return
    found = amounts.parse_all(label for label in classes if not label.strip().isdigit())
    found = {label: amount for label, amount in found.items() if not amount.could_be_code}
    if 2 * len(found) > len(classes):
        warn(
            f"`y` is text such as {columns.listing(list(found)[:2])}, and is taken as "
            f"{len(classes):,} classes. If these are amounts, convert them to numbers first."
        )


def _warn_of_similar_labels(classes: Sequence[str]) -> None:
    counts = collections.Counter(map(columns.folded, classes))
    if alike := [label for label in classes if counts[columns.folded(label)] > 1]:
        warn(
            f"Labels {columns.listing(alike)} differ only by case, surrounding spaces or Unicode "
            "form, and are taken as different classes. Unify them if they are the same."
        )


@dataclasses.dataclass(frozen=True)
class RawLabels(Targets):
    """A validated `y` that is not yet known to hold classes, several labels or numbers."""

    columns: tuple[Any, ...] | None
    is_text: bool
    is_categorical: bool
    given_as: str | None = None

    @functools.cached_property
    def stats(self) -> LabelStats:
        stats = LabelStats(self.width, self.columns, self.is_text, self.is_categorical)
        if self.is_text:
            return stats
        numbers = self.as_numbers().values
        stats = stats._replace(has_fractions=bool((numbers != np.round(numbers)).any()))
        if self.width == 1 or not np.isin(numbers, (0, 1)).all():
            return stats
        ones = numbers.sum(axis=1)
        fewest, most = int(ones.min()), int(ones.max())
        return stats._replace(is_binary=True, fewest_ones=fewest, most_ones=most)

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
        return Classes(np.argsort(order)[codes], classes[order], given_as=self.given_as)

    def decided(self, task: str) -> Targets:
        classes = self.as_classes() if self.stats.could_be_classes(task) else None
        task = self.stats.choose_task(task, classes.names if classes else [], len(self.values))
        if task == "multilabel":
            return Labels(self.as_numbers().values, self.columns)
        if classes is None:
            return self.as_numbers()
        warn_of_unlabeled_class(classes.names, np.bincount(classes.values))
        return classes


class ReadLabels(NamedTuple):
    """The checked labels, which can be passed as `y` so that they are not read again."""

    labels: RawLabels
    is_labelled: np.ndarray  # which rows have a label


def num_scores(targets: Targets) -> int:
    """Count the outputs that a model needs: one per class or target, but one for two classes."""
    return 1 if isinstance(targets, Classes) and targets.width == 2 else targets.width


def warn_of_unlabeled_class(classes: Sequence[Any], sizes: np.ndarray) -> None:
    """Warn if most labels are -1, scikit-learn's mark for no label. `classes` must be sorted."""
    if len(classes) > 2 and classes[0] == -1 and 2 * sizes[0] > sizes.sum():
        warn(
            "Most labels in `y` are -1, which is a class here like any other. If it means that a "
            "row has no label, leave those rows out of `x` and `y`, and pass them as `unlabeled=`."
        )


def read_targets(
    y: Any, task: str, row_shape: tuple[int, ...], sample_weight: Any = None, x: Any = None
) -> Targets:
    """Read `y` as classes, multilabel flags or numbers. `x` is only for error messages."""
    if isinstance(y, ReadLabels):
        labels, is_labelled = y
    else:
        labels, is_labelled = read_labels(y, row_shape, sample_weight, x)
    if not is_labelled.any():
        raise ValueError("All weights are zero, and all labels are missing.")
    targets = labels.decided(task)
    # A row of weight 0 needs no label. It gets its neighbour's, which then counts for nothing.
    return targets if is_labelled.all() else targets.take(np.maximum(is_labelled.cumsum() - 1, 0))


def read_labels(
    y: Any, row_shape: tuple[int, ...], sample_weight: Any, x: Any = None
) -> ReadLabels:
    """Read and check `y` as a matrix of labels. Only rows of weight 0 may lack a label."""
    if y is None:
        raise ValueError(
            "There are no labels. Pass `y`, or a dataset of `(x, y)` or `(x, y, weight)`."
        )
    column, names = _label_column(y)
    _check_shape(column.values.shape, row_shape)
    values = column.values.reshape(math.prod(row_shape), -1)
    is_missing = pd.isna(values).any(axis=1)
    if column.kind in ("text", "mixed"):
        is_missing |= columns.are_blank(values).any(axis=1)
    if is_missing.any():
        if (needed := is_missing & (read_sample_weights(sample_weight, len(values)) > 0)).any():
            rows = np.flatnonzero(needed)
            advice = spreadsheets.advice_on_missing_labels(rows, len(values), x)
            raise ValueError(f"`y` has missing labels, in rows {columns.listing(rows)}. {advice}")
        values = values[~is_missing]
        column = dataclasses.replace(
            column, values=values, kind=columns.read_column("y", values).kind
        )
    if column.kind in ("date", "duration", "mixed"):
        raise ValueError(
            f"`y` must be all text, all booleans or all numbers. It holds {column.kind} values."
        )
    if column.kind != "text" and np.abs(column.numbers()).max(initial=0) > FLOAT32_MAX:
        raise ValueError("`y` holds infinite values or values beyond float32.")
    labels = RawLabels(values, names, column.kind == "text", column.categorical, column.given_as)
    return ReadLabels(labels, ~is_missing)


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
    """Read `y` as one `Column`, and return it with the names of its parts if it has several."""
    parts = columns.named_parts(y)
    if parts is None:
        return columns.read_column("y", y), None
    read = columns.read_columns(parts)
    if len(read) == 1:
        return read[0], None
    joined = columns.read_column("y", np.stack([column.values for column in read], axis=-1))
    if list(parts) == list(map(str, range(len(parts)))):
        return joined, None
    keys = y if isinstance(y, dict) else parts
    given = y.columns.tolist() if isinstance(y, pd.DataFrame) else list(keys)
    return joined, tuple(given if all(isinstance(name, int | float) for name in given) else parts)


NEEDS_CLASSES = "`class_weight` needs class labels. Use `sample_weight` instead."
ALL_ZERO = "All weights are zero. At least some rows need a positive weight."


def read_sample_weights(sample_weight: Any, num_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(num_rows)
    column = columns.read_column("sample_weight", sample_weight)
    if column.kind not in ("number", "boolean"):
        raise ValueError(f"`sample_weight` must be numbers. It holds {column.kind} values.")
    weights = column.numbers().ravel()
    if len(weights) != num_rows:
        raise ValueError(
            f"`x` and `sample_weight` differ in length: {num_rows} rows and shape "
            f"{column.values.shape}."
        )
    bad = ~((weights >= 0) & (weights <= FLOAT32_MAX))
    if bad.any():
        raise ValueError(
            "`sample_weight` is negative, missing or infinite in rows "
            f"{columns.listing(np.flatnonzero(bad))}."
        )
    return weights


def read_weights(sample_weight: Any, num_rows: int) -> np.ndarray:
    """Read the sample weights of all the data, `(rows,)`, and raise if all are zero."""
    weights = read_sample_weights(sample_weight, num_rows)
    if not weights.any():
        raise ValueError(ALL_ZERO)
    return weights


def class_factors(class_weight: Any, targets: Classes, totals: np.ndarray) -> np.ndarray:
    """Return each class's factor from `class_weight`, given the classes' total weights."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        share = totals.sum() / max(np.count_nonzero(totals), 1)
        return np.divide(share, totals, out=np.zeros(len(totals)), where=totals > 0)
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            '`class_weight` must be a dict from label to weight, or "balanced". '
            f"Received: {class_weight!r}"
        )
    return per_class("class_weight", class_weight, targets, default=1.0)


def per_class(
    name: str, given: Mapping[Any, float], targets: Classes, default: float | None
) -> np.ndarray:
    """Check a dict from label to number, and return its values in the order of the classes."""
    labels, given = targets.names, targets.by_label(given)
    if unknown := [label for label in given if label not in labels]:
        raise ValueError(
            f"`{name}` names labels that are not in `y`: {columns.listing(unknown)}. "
            f"The classes are {columns.listing(labels)}."
        )
    return np.array([checks.amount(f"{name}[{c!r}]", given.get(c, default)) for c in labels])

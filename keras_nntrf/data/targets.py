"""What a layer learns to predict, and the one rule that tells which kind of target `y` is."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_nntrf.data import columns
from keras_nntrf.data.features import FLOAT32_MAX

# Whole numbers with more values than this, and fewer rows per value, may be measurements.
_MAX_PLAIN_CLASSES = 50
_MIN_ROWS_PER_CLASS = 5


@dataclasses.dataclass(frozen=True)
class Targets:
    """The targets of some rows. Unless a kind says otherwise, `values` has a column for each."""

    values: np.ndarray
    task: ClassVar[str]

    @property
    def width(self) -> int:
        """The number of classes or targets."""
        return self.values.shape[1]

    @property
    def names(self) -> list[Any] | None:
        """What each column of `matrix` stands for, if that has a name."""
        return None

    def take(self, rows: np.ndarray | slice) -> Self:
        return dataclasses.replace(self, values=self.values[rows])

    def as_given(self) -> np.ndarray:
        """`y` as scikit-learn takes it."""
        return self.values[:, 0] if self.width == 1 else self.values

    def matrix(self) -> np.ndarray:
        """What a perfect predictor gives: a column per class or target."""
        return self.values

    def strata(self) -> np.ndarray:
        """A number per row, of which every sample of the rows should keep the proportions."""
        return np.zeros(len(self.values), int)

    def require_variation(self) -> None:
        if not (self.values != self.values[0]).any():
            raise ValueError("`y` is constant, so there is nothing to learn.")


class Numbers(Targets):
    task = "regression"


@dataclasses.dataclass(frozen=True)
class Classes(Targets):
    """`values` has one index into `classes` for each row."""

    classes: np.ndarray
    task = "classification"

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def names(self) -> list[Any]:
        return list(self.classes.tolist())

    def among(self, classes: np.ndarray) -> "Classes":
        """With indices into other classes. A label that is not among them gets -1."""
        places = {label: index for index, label in enumerate(classes.tolist())}
        moved = np.array([places.get(label, -1) for label in self.names])
        return Classes(moved[self.values], classes)

    def totals(self, row_weights: np.ndarray) -> np.ndarray:
        """Each class's weight."""
        return np.bincount(self.values, row_weights, minlength=self.width)

    def as_given(self) -> np.ndarray:
        return self.classes[self.values]

    def matrix(self) -> np.ndarray:
        return (self.values[:, None] == np.arange(self.width)).astype(np.float64)

    def strata(self) -> np.ndarray:
        return self.values

    def require_variation(self) -> None:
        if not (self.values != self.values[0]).any():
            raise ValueError(
                f"`y` has only one class, {columns.listing(self.as_given()[:1])}, among the rows "
                "with weight. At least two classes are needed."
            )


class Clues(NamedTuple):
    """What the task is told from. Those of several chunks add up."""

    num_columns: int
    is_text: bool
    is_categorical: bool
    has_fractions: bool
    is_one_hot: bool

    def plus(self, other: "Clues") -> "Clues":
        return self._replace(
            has_fractions=self.has_fractions or other.has_fractions,
            is_one_hot=self.is_one_hot and other.is_one_hot,
        )

    def could_be_classes(self, task: str) -> bool:
        if task == "auto" and self.has_fractions and not self.is_categorical:
            return False
        return task != "regression" and (self.num_columns == 1 or self.is_one_hot)

    def choose_task(self, task: str, num_classes: int, num_rows: int) -> str:
        """The task for these labels, which would make `num_classes` classes."""
        if self.is_text and (task == "regression" or self.num_columns > 1):
            raise ValueError("`y` is text, which can only be one column of class labels.")
        if self.could_be_classes(task):
            is_open = task == "auto" and not (self.is_text or self.is_categorical)
            if is_open and self.num_columns == 1:
                _refuse_sparse_classes(num_classes, num_rows)
            return "classification"
        if task == "regression" or (task == "auto" and self.has_fractions):
            return "regression"
        raise ValueError(
            f"`y` has {self.num_columns} columns, but its rows are not one-hot. Pass one column "
            'of class labels, or task="regression" for several numeric targets.'
        )


def _refuse_sparse_classes(num_classes: int, num_rows: int) -> None:
    if num_classes > max(_MAX_PLAIN_CLASSES, num_rows / _MIN_ROWS_PER_CLASS):
        raise ValueError(
            f"`y` has {num_classes} different whole numbers in {num_rows} rows, which could "
            'be classes or measurements. Give the constructor task="classification" or '
            'task="regression".'
        )


@dataclasses.dataclass(frozen=True)
class Undecided(Targets):
    """Checked labels whose task is not known yet, as in the first chunks of a stream."""

    is_text: bool
    is_categorical: bool

    @functools.cached_property
    def clues(self) -> Clues:
        has_fractions = is_one_hot = False
        if not self.is_text:
            numbers = self.as_numbers().values
            has_fractions = bool((numbers != np.round(numbers)).any())
            if self.width > 1:
                is_one_hot = bool(np.isin(numbers, (0, 1)).all() and (numbers.sum(1) == 1).all())
        return Clues(self.width, self.is_text, self.is_categorical, has_fractions, is_one_hot)

    def as_numbers(self) -> Numbers:
        return Numbers(self.values.astype(np.float64, copy=False))

    def as_classes(self) -> Classes:
        if self.width > 1:
            return Classes(self.as_numbers().values.argmax(axis=1), np.arange(self.width))
        labels = self.values[:, 0]
        codes, distinct = pd.factorize(labels)
        plain = [c.decode() if isinstance(c, bytes) else c for c in distinct.tolist()]
        classes = np.array(plain, dtype=None if labels.dtype == object else labels.dtype)
        order = np.argsort(classes)
        return Classes(np.argsort(order)[codes], classes[order])

    def decided(self, task: str) -> Targets:
        classes = self.as_classes() if self.clues.could_be_classes(task) else None
        self.clues.choose_task(task, classes.width if classes else 0, len(self.values))
        return classes or self.as_numbers()


def read_targets(y: Any, task: str, row_shape: tuple[int, ...]) -> Targets:
    """Read `y` for inputs whose axes before the last have `row_shape`."""
    return y if isinstance(y, Targets) else read_labels(y, row_shape).decided(task)


def read_labels(y: Any, row_shape: tuple[int, ...]) -> Undecided:
    """`y` as a checked matrix with a row for each row of `x`."""
    if y is None:
        raise ValueError(
            "There are no labels. Pass `y`, or a dataset of `(x, y)` or `(x, y, weight)`."
        )
    column = label_column(y)
    shape = column.values.shape
    if shape[: len(row_shape)] != row_shape or len(shape) > len(row_shape) + 1 or 0 in shape:
        raise ValueError(
            f"`x` and `y` differ in length: `x` has rows of shape {row_shape}, so `y` needs that "
            f"shape, with at most one more axis. Received: {shape}"
        )
    values = column.values.reshape(np.prod(row_shape), -1)
    missing = pd.isna(values).any(axis=1)
    if missing.any():
        raise ValueError(
            f"`y` has missing labels, in rows {columns.listing(np.flatnonzero(missing))}. "
            "Drop those rows."
        )
    if column.kind in ("date", "mixed"):
        raise ValueError(
            f"`y` must be all text, all booleans or all numbers. It holds {column.kind} values."
        )
    if column.kind != "text" and np.abs(column.numbers()).max() > FLOAT32_MAX:
        raise ValueError("`y` holds infinite values or values beyond float32.")
    return Undecided(values, column.kind == "text", column.categorical)


def label_column(y: Any) -> columns.Column:
    parts = columns.named_parts(y)
    if parts is None:
        return columns.read_column("y", y)
    read = columns.read_columns(parts)
    if len(read) == 1:
        return read[0]
    return columns.read_column("y", np.stack([column.values for column in read], axis=-1))

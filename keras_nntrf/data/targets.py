"""Labels and regression targets."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.data import columns
from keras_nntrf.data.features import FLOAT32_MAX

# Whole numbers with more values than this, and fewer rows per value, may be measurements.
_MAX_PLAIN_CLASSES = 50
_MIN_ROWS_PER_CLASS = 5


@dataclasses.dataclass(frozen=True)
class Targets:
    """Indices into `classes`, shape `(n,)`, or numbers, shape `(n, targets)`, if it is None."""

    values: np.ndarray
    classes: np.ndarray | None = None

    @property
    def task(self) -> str:
        return "regression" if self.classes is None else "classification"

    @property
    def width(self) -> int:
        """The number of classes or targets."""
        return self.values.shape[1] if self.classes is None else len(self.classes)

    def take(self, rows: np.ndarray | slice) -> "Targets":
        return Targets(self.values[rows], self.classes)

    def among(self, classes: np.ndarray) -> "Targets":
        """With indices into other classes. A label that is not among them gets -1."""
        assert self.classes is not None
        places = {label: index for index, label in enumerate(classes.tolist())}
        moved = np.array([places.get(label, -1) for label in self.classes.tolist()])
        return Targets(moved[self.values], classes)

    def labels(self) -> np.ndarray:
        """`y` as scikit-learn takes it."""
        if self.classes is not None:
            return self.classes[self.values]
        return self.values[:, 0] if self.width == 1 else self.values

    def matrix(self) -> np.ndarray:
        """One column per class or target."""
        if self.classes is None:
            return self.values
        return (self.values[:, None] == np.arange(self.width)).astype(np.float64)


def read_targets(y: Any, task: str, row_shape: tuple[int, ...]) -> Targets:
    """Read `y` for inputs whose axes before the last have `row_shape`."""
    if isinstance(y, Targets):
        return y
    labels = read_labels(y, row_shape)
    if are_measurements(labels, task):
        return Targets(labels.numbers())
    targets = as_classes(labels)
    if task == "auto" and may_be_measurements(labels):
        refuse_sparse_classes(targets.width, len(targets.values))
    return targets


def read_labels(y: Any, row_shape: tuple[int, ...]) -> columns.Column:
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
    return dataclasses.replace(column, values=values)


def are_measurements(labels: columns.Column, task: str) -> bool:
    if labels.kind == "text":
        if task == "regression" or labels.values.shape[1] > 1:
            raise ValueError("`y` is text, which can only be one column of class labels.")
        return False
    if task != "auto" or labels.categorical:
        return task == "regression"
    numbers = labels.numbers()
    return bool((numbers != np.round(numbers)).any())


def may_be_measurements(labels: columns.Column) -> bool:
    return labels.kind != "text" and not labels.categorical and labels.values.shape[1] == 1


def refuse_sparse_classes(num_classes: int, num_rows: int) -> None:
    if num_classes > max(_MAX_PLAIN_CLASSES, num_rows / _MIN_ROWS_PER_CLASS):
        raise ValueError(
            f"`y` has {num_classes} different whole numbers in {num_rows} rows, which could "
            'be classes or measurements. Give the constructor task="classification" or '
            'task="regression".'
        )


def label_column(y: Any) -> columns.Column:
    parts = columns.named_parts(y)
    if parts is None:
        return columns.read_column("y", y)
    read = columns.read_columns(parts)
    if len(read) == 1:
        return read[0]
    return columns.read_column("y", np.stack([column.values for column in read], axis=-1))


def as_classes(column: columns.Column) -> Targets:
    if column.values.shape[1] > 1:
        return _from_one_hot(column.numbers())
    labels = column.values[:, 0]
    codes, distinct = pd.factorize(labels)
    plain = [label.decode() if isinstance(label, bytes) else label for label in distinct.tolist()]
    classes = np.array(plain, dtype=None if labels.dtype == object else labels.dtype)
    order = np.argsort(classes)
    return Targets(np.argsort(order)[codes], classes[order])


def _from_one_hot(numbers: np.ndarray) -> Targets:
    if not (np.isin(numbers, (0, 1)).all() and (numbers.sum(axis=1) == 1).all()):
        raise ValueError(
            f"`y` has {numbers.shape[1]} columns, but its rows are not one-hot. Pass one column "
            'of class labels, or task="regression" for several numeric targets.'
        )
    return Targets(numbers.argmax(axis=1), np.arange(numbers.shape[1]))


def require_variation(targets: Targets) -> None:
    if (targets.values != targets.values[0]).any():
        return
    if targets.classes is None:
        raise ValueError("`y` is constant, so there is nothing to learn.")
    raise ValueError(
        f"`y` has only one class, {columns.listing(targets.classes[targets.values[:1]])}, among "
        "the rows with weight. At least two classes are needed."
    )

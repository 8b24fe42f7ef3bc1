"""What a layer learns to predict: classes, several labels, or numbers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from keras_nntrf.data import columns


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
    were_columns: bool = False  # of one-hot rows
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
        return dataclasses.replace(self, values=moved[self.values], classes=classes)

    def by_label(self, given: Any) -> Any:
        """A user's dict by class, in which one-hot columns may also go by their positions."""
        if not (self.were_columns and isinstance(given, Mapping)) or given.keys() <= {*self.names}:
            return given
        return {dict(enumerate(self.names)).get(key, key): value for key, value in given.items()}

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


@dataclasses.dataclass(frozen=True)
class Labels(Targets):
    """Several labels, each 0 or 1."""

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

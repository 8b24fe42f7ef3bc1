"""The relations and provenance of rows, which travel with a `Table` to a method's inner folds."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

TRAINING, HELD_OUT = 1, 2


@dataclasses.dataclass(frozen=True)
class _PerRow:
    """A dataclass whose array fields have an entry per row."""

    def take(self, rows: np.ndarray | slice) -> Self:
        cut = {name: value[rows] for name, value in vars(self).items() if np.ndim(value)}
        return self.replace(**cut) if cut else self

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Relations(_PerRow):
    """The constraints on how a table's rows are split into cross-validation folds.

    Attributes:
        groups: A number per row. No group may be on both sides of a fold.
        sides: A user's splitter as `(rows, folds)`, with `TRAINING`, `HELD_OUT` or 0.
        num_folds: A user's `cv`, if that is a number.
        copies: A key that rows share if they were equal before a supervised step.
        fewest_holders: The fewest distinct rows or groups that a stored value may come from.
    """

    groups: np.ndarray | None = None
    sides: np.ndarray | None = None
    num_folds: int | None = None
    copies: np.ndarray | None = None
    fewest_holders: int = 1

    @property
    def restrict_folds(self) -> bool:
        return self.groups is not None or self.sides is not None


@dataclasses.dataclass(frozen=True)
class Projection:
    """A PCA's loadings, `(columns, components)`, in standard deviations, and the columns' names."""

    loadings: np.ndarray
    names: tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class Upstream(_PerRow):
    """What is known of features that an earlier pipeline step has produced.

    Attributes:
        is_examined: Whether an earlier step has looked for outliers.
        capped: The outputs for the rows with their outliers capped, if there were any.
        held_out: A supervised step's out-of-fold outputs, which look like those of new rows.
        is_judged: A mask of the held-out rows. The others have in-sample outputs in `held_out`.
        projection: The loadings of a preceding `PCALayer`.
        has_target_means: Whether an earlier step's inputs had an encoder's target means.
    """

    is_examined: bool = False
    capped: np.ndarray | None = None
    held_out: np.ndarray | None = None
    is_judged: np.ndarray | None = None
    projection: Projection | None = None
    has_target_means: bool = False

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Apply a function to a pipeline step's outlier-clipped and out-of-fold outputs."""
        given = {"capped": self.capped, "held_out": self.held_out}
        return self.replace(**{name: function(x) for name, x in given.items() if x is not None})

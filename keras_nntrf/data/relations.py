"""What is known of rows besides their values: how they are related, and what made them.

Both travel with a `Table`, so that they reach the folds which a method makes deep inside a fit.
"""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

TRAINING, HELD_OUT = 1, 2


@dataclasses.dataclass(frozen=True)
class _PerRow:
    """Each array among the fields has an entry per row."""

    def take(self, rows: np.ndarray | slice) -> Self:
        cut = {name: value[rows] for name, value in vars(self).items() if np.ndim(value)}
        return self.replace(**cut) if cut else self

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Relations(_PerRow):
    """How folds are to be made.

    Attributes:
        groups: A number per row. No group may be on both sides of a fold.
        sides: From a user's splitter, a column per fold with `TRAINING`, `HELD_OUT` or 0.
        num_folds: From a user's `cv`, if that is a number.
        copies: After a supervised step, a key that rows share if they were equal before it.
        fewest_holders: The number of rows that a stored value must rest on. See `privacy`.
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
    """How principal components come from the user's columns.

    `loadings` has a row per column, with each component's change per change of that column. Both
    are in standard deviations.
    """

    loadings: np.ndarray
    names: tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class Upstream(_PerRow):
    """Goes with inputs that are not the user's own columns, but an earlier step's outputs.

    Attributes:
        is_examined: Whether an earlier step has looked for outliers.
        capped: If it has found some, the outputs for the rows with those capped.
        held_out: After a supervised step, the outputs that each row gets when that step has not
            learned from it. They are what new rows will look like.
        is_judged: The rows that were held out. The others have their usual outputs in `held_out`.
        projection: After a `PCALayer`, the way back to its inputs.
        has_target_means: Whether the inputs of an earlier step had those of an encoder.
    """

    is_examined: bool = False
    capped: np.ndarray | None = None
    held_out: np.ndarray | None = None
    is_judged: np.ndarray | None = None
    projection: Projection | None = None
    has_target_means: bool = False

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """With the function applied to both kinds of outputs."""
        given = {"capped": self.capped, "held_out": self.held_out}
        return self.replace(**{name: function(x) for name, x in given.items() if x is not None})

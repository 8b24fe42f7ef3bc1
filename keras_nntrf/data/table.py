"""Training data, checked and in memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from keras_nntrf.backend.team import Team
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.moments import Summary
from keras_nntrf.data.pieces import row_chunks
from keras_nntrf.data.sources import read_source
from keras_nntrf.data.targets import Targets, read_targets, require_variation
from keras_nntrf.data.weights import read_weights


@dataclasses.dataclass(frozen=True)
class Table:
    """A matrix of rows, each with a positive weight and, if supervised, a target.

    Training uses only what a `Stream` has too: `head`, `summary`, `team`, `total` and the classes.
    """

    features: Features
    targets: Targets | None
    weights: np.ndarray
    team: ClassVar[Team] = Team()

    @property
    def x(self) -> np.ndarray:
        return self.features.values

    @property
    def y(self) -> Targets:
        assert self.targets is not None
        return self.targets

    @property
    def head(self) -> "Table":
        return self

    @functools.cached_property
    def summary(self) -> Summary:
        numeric = self.targets is not None and self.targets.classes is None
        return Summary.of(self.x, self.y.values if numeric else None, self.weights)

    def total(
        self, function: Callable[["Table"], np.ndarray], combine: Any = np.add, width: int = 1
    ) -> np.ndarray:
        """The function's results on all chunks, combined. Its arrays may be `width` wide."""
        chunks = row_chunks(len(self.x), max(width, self.x.shape[1]))
        return functools.reduce(combine, (function(self.take(rows)) for rows in chunks))

    def with_classes(self, classes: np.ndarray) -> "Table":
        return dataclasses.replace(self, targets=self.y.among(classes))

    def without_absent_classes(self) -> "Table":
        classes = self.y.classes
        return self if classes is None else self.with_classes(classes[np.unique(self.y.values)])

    def take(self, rows: np.ndarray | slice) -> "Table":
        return Table(
            dataclasses.replace(self.features, values=self.x[rows]),
            None if self.targets is None else self.targets.take(rows),
            self.weights[rows],
        )


def read_matrix(x: Any) -> tuple[Features, tuple[int, ...]]:
    """`x` as rows and columns, and the shape that its rows had."""
    features = read_features(x)
    shape = features.values.shape
    if 0 in shape:
        raise ValueError(f"`x` has no {'columns' if shape[0] else 'rows'}: its shape is {shape}.")
    if len(shape) < 2:
        raise ValueError(
            f"`x` must have shape (rows, columns). Received: {shape}. "
            "For a single column, use `x.reshape(-1, 1)`."
        )
    matrix = features.values.reshape(-1, shape[-1])
    return dataclasses.replace(features, values=matrix), shape[:-1]


def read_table(
    x: Any,
    y: Any = None,
    *,
    task: str | None,
    sample_weight: Any = None,
    class_weight: Any = None,
    steps: int | None = None,
    memory_budget: int | None = None,
) -> Table:
    """Read what `adapt` was given. With `task=None`, labels serve only `class_weight`."""
    x, y, sample_weight = read_source(x, y, sample_weight, steps, memory_budget)
    features, row_shape = read_matrix(x)
    targets = None
    if task is not None or class_weight is not None:
        targets = read_targets(y, task or "auto", row_shape)
    weights = read_weights(sample_weight, class_weight, targets, len(features.values))
    table = Table(features, targets if task else None, weights)
    if not weights.all():
        table = table.take(weights > 0)
    if task is not None:
        require_variation(table.y)
    return table

"""Training data, checked and in memory."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from keras_nntrf.backend import sparse
from keras_nntrf.backend.team import Team
from keras_nntrf.data import columns
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.moments import Summary
from keras_nntrf.data.pieces import chunks_of
from keras_nntrf.data.sources import read_source
from keras_nntrf.data.targets import Classes, Numbers, Targets
from keras_nntrf.data.task import read_targets
from keras_nntrf.data.weights import read_weights


class Caps(NamedTuple):
    """For the columns and for numeric targets, a row of lower and one of upper limits."""

    inputs: np.ndarray | None = None
    targets: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows, each with a weight and, if supervised, a target.

    Training uses only what a `Stream` has too: `layout`, `summary`, `team`, `total`, the classes.
    """

    inputs: Features | dict[str, columns.Column]  # the latter still need an encoder
    targets: Targets | None
    weights: np.ndarray
    team: ClassVar[Team] = Team()

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def features(self) -> Features:
        assert isinstance(self.inputs, Features)
        return self.inputs

    @property
    def x(self) -> Any:
        return self.features.values

    @property
    def y(self) -> Targets:
        assert self.targets is not None
        return self.targets

    @property
    def layout(self) -> "Table":
        """A table that shows the columns and the kind of targets. Its rows are not to be used."""
        return self

    @functools.cached_property
    def summary(self) -> Summary:
        numbers = self.y.values if isinstance(self.targets, Numbers) else None
        return Summary.of(self.x, numbers, self.weights)

    def total(
        self, function: Callable[["Table"], np.ndarray], combine: Any = np.add, width: int = 1
    ) -> np.ndarray:
        """The function's results on all chunks, combined. Its arrays may be `width` wide."""
        chunks = chunks_of(self.x, width)
        return functools.reduce(combine, (function(self.take(rows)) for rows in chunks))

    def with_classes(self, classes: np.ndarray) -> "Table":
        assert isinstance(self.targets, Classes)
        return dataclasses.replace(self, targets=self.targets.among(classes))

    def with_caps(self, caps: Caps) -> "Table":
        x, targets = self.x, self.targets
        if caps.inputs is not None and self.features.is_sparse:
            x = sparse.with_data(x, np.clip(x.data, *caps.inputs[:, x.indices]))
        elif caps.inputs is not None:
            x = np.clip(x, *caps.inputs.astype(x.dtype))
        if caps.targets is not None:
            targets = Numbers(np.clip(self.y.values, *caps.targets))
        return Table(dataclasses.replace(self.features, values=x), targets, self.weights)

    def without_absent_classes(self) -> "Table":
        if not isinstance(self.targets, Classes):
            return self
        return self.with_classes(self.targets.classes[self.targets.totals(self.weights) > 0])

    def without_weightless_rows(self) -> "Table":
        return self if self.weights.all() else self.take(self.weights > 0)

    def take(self, rows: np.ndarray | slice) -> "Table":
        inputs = self.inputs
        return Table(
            inputs.take(rows)
            if isinstance(inputs, Features)
            else {name: column.take(rows) for name, column in inputs.items()},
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
    matrix = features.values if len(shape) == 2 else features.values.reshape(-1, shape[-1])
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
    """What `adapt` was given, less the weightless rows. Without a task, it has no targets."""
    x, y, sample_weight = read_source(x, y, sample_weight, steps, memory_budget)
    features, row_shape = read_matrix(x)
    targets = None
    if task is not None or class_weight is not None:
        targets = read_targets(y, task or "auto", row_shape, sample_weight)
    weights = read_weights(sample_weight, class_weight, targets, math.prod(row_shape))
    table = Table(features, targets if task else None, weights).without_weightless_rows()
    if task is not None:
        table.y.require_variation()
    return table


def read_for_folds(
    x: Any, y: Any, task: str, sample_weight: Any = None, keep_columns: bool = False
) -> Table:
    """Labelled rows to be split. A table that needs an encoder is kept as columns.

    Weightless rows stay, so that users' indices of rows stay right.
    """
    x, y, sample_weight = read_source(x, y, sample_weight, steps=None)
    parts = columns.named_parts(x)
    read = [] if parts is None else columns.read_columns(parts)
    inputs: Features | dict[str, columns.Column] = {column.name: column for column in read}
    if read and (keep_columns or any(map(_needs_encoder, read))):
        row_shape = columns.require_rows(read)
    else:
        inputs, row_shape = read_matrix(inputs if read else x)
    targets = read_targets(y, task, row_shape, sample_weight)
    return Table(inputs, targets, read_weights(sample_weight, None, None, math.prod(row_shape)))


def _needs_encoder(column: columns.Column) -> bool:
    return column.categorical or column.kind not in ("number", "boolean", "empty")

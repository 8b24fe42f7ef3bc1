"""Numeric inputs as one checked array."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from keras_nntrf.backend import sparse
from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.backend.distribute import Team
from keras_nntrf.data import columns
from keras_nntrf.data.columns import FLOAT32_MAX
from keras_nntrf.data.moments import Summary
from keras_nntrf.data.sources import read_source
from keras_nntrf.data.targets import Classes, Numbers, Targets, read_targets, read_weights


@dataclasses.dataclass(frozen=True)
class Features:
    """Floats with the columns on the last axis and NaN for gaps. May share the caller's memory."""

    values: Any  # an array, or SciPy's `csr_array`
    names: tuple[str, ...] | None = None
    sources: tuple[str, ...] | None = None  # the table column behind each, after an encoder

    @property
    def is_sparse(self) -> bool:
        return sparse.is_sparse(self.values)

    def take(self, rows: np.ndarray | slice) -> "Features":
        return dataclasses.replace(self, values=self.values[rows])

    def labels(self, mask: np.ndarray) -> str:
        """The flagged columns, for a message."""
        return columns.listing(self.names[i] if self.names else i for i in np.flatnonzero(mask))


def read_features(x: Any, names: Sequence[str] | None = None) -> Features:
    """Read arrays, lists, tensors, frames or dicts. Named columns are picked by `names`."""
    if isinstance(x, Features):
        return x
    parts = columns.named_parts(x)
    if sparse.is_sparse(x):
        features = Features(sparse.to_csr(x))
    elif parts is None:
        features = Features(_read_array(x))
    elif not names and len(parts) == 1 and _is_matrix(lone := next(iter(parts.values()))):
        features = read_features(lone.values if isinstance(lone, columns.Column) else lone)
    else:
        parts = columns.pick(parts, names) if names else parts
        features = Features(_stack(columns.read_columns(parts)), tuple(parts))
    refuse_huge(features)
    return features


def _is_matrix(part: Any) -> bool:
    """Whether a dict's only entry is a whole matrix, under the name of a model's input."""
    return bool(np.shape(part.values if isinstance(part, columns.Column) else part)[1:] > (1,))


def require_dense(x: Any, who: str) -> None:
    if sparse.is_sparse(x):
        raise ValueError(
            f"`x` is sparse, which {who} cannot take. Put an `NNTrfLayer` first, or make it dense "
            "with `.toarray()` or `tf.sparse.to_dense`."
        )


def _read_array(x: Any) -> np.ndarray:
    array = columns.to_array(x, "`x`")
    if array.ndim == 0:
        raise ValueError(
            "`x` must be an array, list, tensor, DataFrame, dict of columns, `tf.data.Dataset` "
            f"or `PyDataset`. Received: {type(x).__name__}"
        )
    if array.dtype in (np.float32, np.float64):
        return array
    if array.dtype.kind in "biuf" or array.size == 0:
        return array.astype(np.float32 if array.dtype.itemsize <= 2 else np.float64)
    return _stack([columns.read_column(str(i), array[..., i]) for i in range(array.shape[-1])])


def _stack(read: list[columns.Column]) -> np.ndarray:
    advice = {
        "date": "hold dates. Put a `TableEncoder` first, for example with `adapt_pipeline`",
        "duration": "hold durations. Put a `TableEncoder` first, or turn them into numbers",
        "text": "hold text. Put a `TableEncoder` first, for example with `adapt_pipeline`",
        "mixed": "hold values that are not real numbers. Convert or drop them",
    }
    problems = [
        f"Columns {columns.listing(names)} {message}."
        for kind, message in advice.items()
        if (names := [column.name for column in read if column.kind == kind])
    ]
    if problems:
        raise ValueError(" ".join(problems))
    return np.stack([column.numbers() for column in read], axis=-1)


def refuse_huge(features: Features) -> None:
    values = features.values.data if features.is_sparse else features.values
    if values.size == 0:
        return
    # These two skip NaN and allocate nothing.
    if max(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None)) > FLOAT32_MAX:
        width = features.values.shape[-1]
        huge = (abs(features.values) > FLOAT32_MAX).reshape(-1, width).sum(axis=0) > 0
        raise ValueError(
            f"Columns {features.labels(huge)} hold infinite values or values beyond float32 "
            f"(±{FLOAT32_MAX:.1e}). Rescale them, or replace those values with NaN."
        )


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

"""Checked rows in memory, and reading them from the containers that users have."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from keras_nntrf.backend import sparse
from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.backend.distribute import Team
from keras_nntrf.data import columns, sources
from keras_nntrf.data.columns import EncodedColumn, OutputKind, spreadsheets
from keras_nntrf.data.moments import Summary
from keras_nntrf.data.relations import Relations, Upstream
from keras_nntrf.data.sources import Source, read_source
from keras_nntrf.data.target_means import FoldInputs
from keras_nntrf.data.targets import (
    ALL_ZERO,
    NEEDS_CLASSES,
    Classes,
    Numbers,
    Targets,
    class_factors,
    read_targets,
    read_weights,
)


class Caps(NamedTuple):
    """The limits to which outlying features and targets are clipped: `(2, columns)` or None."""

    inputs: np.ndarray | None = None
    targets: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Table:
    """A validated dataset in memory: features, a weight per row and, if supervised, targets.

    `x` is a float array or SciPy `csr_array`, with NaN for missing values, and may share the
    caller's memory. Before encoding it can also be a dict of `Column`s. `row_numbers` are the rows'
    positions in the user's data, and survive every sample, fold and step.

    A `Stream` shares only `prototype`, `summary`, `team`, `total` and the class and cap methods.
    """

    x: Any
    targets: Targets | None
    weights: np.ndarray
    names: tuple[str, ...] | None = None
    encoded: tuple[EncodedColumn, ...] | None = None  # after an encoder, what each column is
    counts: np.ndarray | None = None  # see `observations`
    relations: Relations = dataclasses.field(default_factory=Relations)
    upstream: Upstream | None = None
    fold_inputs: FoldInputs | None = None  # if the inputs hold target means
    caps: Caps = dataclasses.field(default_factory=Caps)  # that have been applied
    row_numbers: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, int))
    team: ClassVar[Team] = Team()

    def __post_init__(self) -> None:
        if not len(self.row_numbers):
            object.__setattr__(self, "row_numbers", np.arange(len(self)))

    def __len__(self) -> int:
        return len(self.weights)

    def replace(self, **changes: Any) -> "Table":
        return dataclasses.replace(self, **changes)

    def take(self, rows: np.ndarray | slice) -> "Table":
        return self.replace(
            x=sources.cut(self.x, rows),
            targets=None if self.targets is None else self.targets.take(rows),
            weights=self.weights[rows],
            counts=sources.cut(self.counts, rows),
            row_numbers=self.row_numbers[rows],
            relations=self.relations.take(rows),
            upstream=self.upstream and self.upstream.take(rows),
        )

    @property
    def observations(self) -> np.ndarray:
        """How many samples each row stands for: by default its weight if an integer, else 1."""
        if self.counts is not None:
            return self.counts
        return np.where(self.weights == np.round(self.weights), self.weights, 1.0)

    @property
    def follows_supervised_layer(self) -> bool:
        return self.upstream is not None and self.upstream.held_out is not None

    @property
    def has_target_means(self) -> bool:
        """Whether the inputs use target encoding, which differs for training and new rows."""
        is_inherited = self.upstream is not None and self.upstream.has_target_means
        return is_inherited or self.fold_inputs is not None

    @property
    def can_be_judged(self) -> np.ndarray:
        """A mask of the rows that can be validated on, as their out-of-fold inputs are known."""
        is_judged = None if self.upstream is None else self.upstream.is_judged
        return np.ones(len(self), bool) if is_judged is None else is_judged

    @property
    def y(self) -> Targets:
        assert self.targets is not None
        return self.targets

    @property
    def sources(self) -> tuple[str, ...] | None:
        """The name of the user's column behind each encoded column, or None without an encoder."""
        return None if self.encoded is None else tuple(column.source for column in self.encoded)

    def are_of_kind(self, *kinds: OutputKind) -> np.ndarray:
        """Return a mask of the columns that are an encoder's outputs of any of the `kinds`."""
        if self.encoded is None:
            return np.zeros(self.x.shape[1], bool)
        return np.array([column.kind in kinds for column in self.encoded])

    @property
    def is_sparse(self) -> bool:
        return sparse.is_sparse(self.x)

    @property
    def is_sparse_by_nature(self) -> bool:
        """Whether the user's data is sparse, and not only an encoder's outputs."""
        return self.is_sparse and self.encoded is None

    @property
    def needs_encoder(self) -> bool:
        return isinstance(self.x, dict)

    @property
    def prototype(self) -> "Table":
        """A table with the data's columns and classes, but not necessarily its rows."""
        return self

    @functools.cached_property
    def summary(self) -> Summary:
        numbers = self.y.values if isinstance(self.targets, Numbers) else None
        return Summary.of(self.x, numbers, self.weights)

    @property
    def class_sizes(self) -> np.ndarray:
        """The number of rows in each class."""
        return np.bincount(self.y.strata(), minlength=self.y.width)

    def total(
        self, function: Callable[["Table"], np.ndarray], combine: Any = np.add, width: int = 1
    ) -> np.ndarray:
        """Reduce `function` over chunks of rows, sized for `width` temporary values per row."""
        chunks = chunks_of(self.x, width)
        return functools.reduce(combine, (function(self.take(rows)) for rows in chunks))

    def column_listing(self, mask: np.ndarray) -> str:
        """List the masked columns by the user's names, for a message."""
        names = self.sources or self.names
        flagged = (names[i] if names else i for i in np.flatnonzero(mask))
        return columns.listing(dict.fromkeys(flagged))

    def with_inputs(
        self,
        x: Any,
        names: tuple[str, ...] | None = None,
        encoded: tuple[EncodedColumn, ...] | None = None,
    ) -> "Table":
        """Return the table with the features `x`, dropping their out-of-fold and other forms."""
        names = names if encoded is None else tuple(column.name for column in encoded)
        return self.replace(x=x, names=names, encoded=encoded, upstream=None, fold_inputs=None)

    def map_inputs(self, function: Callable[[Any], Any]) -> "Table":
        """Apply a function to the features, and to their out-of-fold and outlier-clipped forms."""
        return self.replace(
            x=function(self.x),
            upstream=self.upstream and self.upstream.map(function),
            fold_inputs=self.fold_inputs and self.fold_inputs.then(function),
        )

    def as_new_rows(self) -> "Table":
        """Return the table with earlier pipeline steps' out-of-fold outputs, if any, as `x`."""
        held_out = self.upstream and self.upstream.held_out
        x = self.x if held_out is None else held_out
        return self.replace(x=x, upstream=None, fold_inputs=None)

    def training_side(self, train: np.ndarray) -> "Table":
        """Return a fold's training rows, `train`, with any target encoding refitted on them."""
        rows, inputs = self.replace(upstream=None).take(train), self._inputs_of_fold(train)
        return rows.replace(x=inputs.of(rows.row_numbers), fold_inputs=inputs) if inputs else rows

    def held_out_side(self, train: np.ndarray, held: np.ndarray) -> "Table":
        """Return a fold's validation rows, `held`, with any target encoding fitted on `train`."""
        rows, inputs = self.as_new_rows().take(held), self._inputs_of_fold(train)
        return rows.replace(x=inputs.of(rows.row_numbers)) if inputs else rows

    def _inputs_of_fold(self, train: np.ndarray) -> FoldInputs | None:
        numbers, inputs = self.row_numbers, self.fold_inputs
        return inputs and inputs.for_fold(numbers[train], np.delete(numbers, train))

    def with_classes(self, classes: np.ndarray) -> "Table":
        assert isinstance(self.targets, Classes)
        return self.replace(targets=self.targets.among(classes))

    def of_this_worker(self) -> "Table":
        return self

    def with_class_weight(self, class_weight: Any) -> "Table":
        if class_weight is None:
            return self
        if not isinstance(self.targets, Classes):
            raise ValueError(NEEDS_CLASSES)
        factors = class_factors(class_weight, self.targets, self.targets.totals(self.weights))
        weights = self.weights * factors[self.targets.values]
        if not weights.any():
            raise ValueError(ALL_ZERO)
        return self.replace(weights=weights, counts=self.observations)

    def without_class_weights(self) -> tuple["Table", np.ndarray]:
        """Rescale each class to a mean weight of 1 per observation, and return the factors too.

        A method can learn from these rows without overfitting rare ones, then apply Bayes's rule.
        """
        strata, counts = self.y.strata(), self.observations
        width = self.y.width if isinstance(self.targets, Classes) else 1
        weights, observations = (np.bincount(strata, v, width) for v in (self.weights, counts))
        factors = np.divide(weights, observations, out=np.zeros(width), where=observations > 0)
        plain = self.replace(weights=self.weights / factors[strata], counts=counts)
        return plain, np.where(factors > 0, factors, factors[factors > 0].min()) / factors.max()

    def with_class_factors(self, factors: np.ndarray) -> "Table":
        """Multiply each row's sample weight by the factor of its class."""
        return self.replace(weights=self.weights * factors[self.y.strata()])

    def with_caps(self, caps: Caps) -> "Table":
        rows = self.replace(caps=caps)
        if caps.inputs is not None:
            clip = functools.partial(clipped, limits=caps.inputs)
            rows = rows.replace(upstream=None).map_inputs(clip).replace(upstream=self.upstream)
        if caps.targets is not None:
            rows = rows.replace(targets=Numbers(np.clip(self.y.values, *caps.targets)))
        return rows

    def without_absent_classes(self) -> "Table":
        if not isinstance(self.targets, Classes):
            return self
        return self.with_classes(self.targets.classes[self.targets.totals(self.weights) > 0])

    def without_weightless_rows(self) -> "Table":
        return self if self.weights.all() else self.take(self.weights > 0)

    def for_training(self) -> "Table":
        """Drop the rows of weight 0, and raise if the targets leave nothing to learn."""
        table = self.without_weightless_rows()
        if table.targets is not None:
            table.targets.require_variation()
        return table


def clipped(x: Any, limits: np.ndarray) -> Any:
    """Clip each column of a dense or sparse matrix to its `limits`, of shape `(2, columns)`."""
    if sparse.is_sparse(x):
        return sparse.with_data(x, np.clip(x.data, *limits[:, x.indices]))
    return np.clip(x, *limits.astype(x.dtype))


def with_more_rows(rows: Table, unlabeled: Table | None) -> Table:
    """Append any unlabelled rows, for an unsupervised step. The joined table has no targets."""
    if unlabeled is None:
        return rows
    (x,) = sources.join([(rows.x,), (unlabeled.x,)])
    weights = np.pad(rows.weights, (0, len(unlabeled)), "mean")
    upstream = rows.upstream and Upstream()
    joined = Table(x, None, weights, rows.names, rows.encoded, upstream=upstream)
    # Any of the rows without a label could be of a group that is known, so they add no other.
    if (groups := rows.relations.groups) is not None:
        groups = np.pad(groups, (0, len(unlabeled)), "edge")
    return joined.replace(relations=Relations(groups, fewest_holders=rows.relations.fewest_holders))


def read_numeric(x: Any, names: Sequence[str] | None = None) -> Table:
    """Read arrays, lists, tensors, frames or dicts as a table without targets.

    Named columns are picked by `names`. The result keeps any further axes before the columns'.
    """
    if isinstance(x, Table):
        return x
    if isinstance(x, pd.Series) and names and _is_indexed_by_names(x, names):
        x = x.to_dict()  # one row of a frame
    parts, found_names = columns.named_parts(x), None
    if parts is None:
        values = sparse.to_csr(x) if sparse.is_sparse(x) else _read_array(x)
    elif not names and len(parts) == 1 and _is_matrix(lone := next(iter(parts.values()))):
        return read_numeric(lone.values if isinstance(lone, columns.Column) else lone)
    else:
        parts = columns.pick(parts, names) if names else parts
        values, found_names = _stack(columns.read_columns(parts)), tuple(parts)
    columns.refuse_huge(values, found_names)
    return Table(values, None, np.ones(math.prod(values.shape[:-1])), found_names)


def _is_indexed_by_names(row: pd.Series, names: Sequence[str]) -> bool:
    """Tell whether a row's index holds column names rather than integer positions."""
    return row.index.dtype.kind not in "iu" or set(map(str, row.index)) >= set(names)


def _is_matrix(part: Any) -> bool:
    """Tell whether a dict's only entry is a whole matrix, under the name of a model's input."""
    return bool(np.shape(part.values if isinstance(part, columns.Column) else part)[1:] > (1,))


def require_dense(x: Any, who: str) -> None:
    if sparse.is_sparse(x):
        raise ValueError(
            f"`x` is sparse, which {who} cannot take. Put a `DeepMetricLayer` or an "
            "`NNTrfLayer` first, or make it dense with `.toarray()` or `tf.sparse.to_dense`."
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
        "vector": "hold vectors. Put a `TableEncoder` first, for example with `adapt_pipeline`",
        "mixed": "hold values that are not real numbers. Convert or drop them",
    }
    problems = [
        f"Columns {columns.listing(names)} {message}."
        for kind, message in advice.items()
        if (names := [column.name for column in read if column.kind == kind])
    ]
    if problems:
        spreadsheets.refuse_extra_headers(read)
        raise ValueError(" ".join(problems))
    return np.stack([column.numbers() for column in read], axis=-1)


def read_matrix(x: Any) -> tuple[Table, tuple[int, ...]]:
    """Read `x` as a `(rows, columns)` table, and return the shape of its leading axes too."""
    table = read_numeric(x)
    shape = table.x.shape
    if 0 in shape:
        raise ValueError(f"`x` has no {'columns' if shape[0] else 'rows'}: its shape is {shape}.")
    if len(shape) < 2:
        raise ValueError(
            f"`x` must have shape (rows, columns). Received: {shape}. "
            "For a single column, use `x.reshape(-1, 1)`."
        )
    if len(shape) > 2:
        table = table.replace(x=table.x.reshape(-1, shape[-1]))
    return table, shape[:-1]


def read_raw_columns(parts: Mapping[str, Any]) -> Table:
    """Read named columns of any kind as a table that still needs an encoder."""
    read = columns.read_columns(parts)
    weights = np.ones(columns.require_rows(read))
    return Table({column.name: column for column in read}, None, weights, tuple(parts))


def read_inputs(x: Any, keep_columns: bool) -> tuple[Table, tuple[int, ...]]:
    """Read `x` as a table, with its leading shape. Columns stay raw if asked or not numeric."""
    parts = columns.named_parts(columns.named_if_text(x))
    if parts is None:
        return read_matrix(x)
    read = {column.name: column for column in columns.read_columns(parts)}
    needs_encoder = keep_columns or any(map(_needs_encoder, read.values()))
    if not (needs_encoder or columns.row_number_columns(list(read.values()))):
        matrix, shape = read_matrix(read)
        spreadsheets.refuse_totals(dict(zip(read, matrix.x.T, strict=False)))
        return matrix, shape
    table = read_raw_columns(read)
    return table, (len(table),)


def read_table(source: Source, task: str | None, read_x: Callable[..., Any] = read_matrix) -> Table:
    """Load a fit's data as a table, with class weights applied and targets if `task` is set."""
    source = read_source(source)
    inputs, row_shape = read_x(source.x)
    return with_labels(inputs, row_shape, source, task)


def with_labels(
    inputs: Table, row_shape: tuple[int, ...], source: Source, task: str | None
) -> Table:
    """Attach the user's targets and weights in `source` to the table of features `inputs`."""
    targets = None
    if task is not None or source.class_weight is not None:
        targets = read_targets(source.y, task or "auto", row_shape, source.sample_weight, source.x)
    table = inputs.replace(targets=targets, weights=read_weights(source.sample_weight, len(inputs)))
    return table.with_class_weight(source.class_weight).replace(targets=targets if task else None)


def read_for_folds(source: Source, task: str, keep_columns: bool) -> Table:
    """Load labelled rows for cross-validation, with raw columns if asked or if not numeric."""
    return read_table(source, task, lambda x: read_inputs(x, keep_columns))


def _needs_encoder(column: columns.Column) -> bool:
    is_plain = column.kind in columns.NUMERIC_KINDS and not column.categorical
    return not is_plain or columns.could_be_digit_dates(column)

"""`TableEncoder`, which turns named columns of any type into one numeric matrix."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, text
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.distribute import scope_of
from keras_nntrf.backend.warning import quietly, warn
from keras_nntrf.data import checks, columns, privacy, sources
from keras_nntrf.data.columns import EncodedColumn
from keras_nntrf.data.columns.encodings import Dates, Encoding, TargetEncoded, Words
from keras_nntrf.data.columns.input_names import signature_names
from keras_nntrf.data.columns.planning import Planner
from keras_nntrf.data.hashing import input_keys
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.sources import Source, read_source
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, read_raw_columns, with_labels
from keras_nntrf.layers import column_inputs, target_encoding
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import FrozenLayer, warn_of_half_precision
from keras_nntrf.layers.schema import Facts, Schema, TablePlan
from keras_nntrf.layers.target_encoding import columns_with_means, lacks_target_means

_CELLS_PER_BLOCK, _MOST_DENSE_CELLS = 2**20, 2**22
_WIDE = 8  # outputs per column, from which a sparse matrix pays
_RANGE, _MEANS = "date_range_{}", "category_means_{}"  # names of weights, by a column's position


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TableEncoder(FrozenLayer):
    """A layer that turns a table, as `pandas.read_csv` gives it, into one numeric matrix.

    Numbers and amounts such as "$4,000" become numbers, with NaN where they are missing. Text,
    categorical and boolean columns become one-hot, with a level for missing values if `adapt` saw
    any. Dates become the elapsed days and their yearly, weekly and daily cycles. Vectors are passed
    on. Ids are left out with a warning, and so is free text unless `text` asks for it. Columns that
    could be read in several ways are listed in one error.

    The layer takes a pandas or polars frame, or a dict of arrays or tensors of shape `(rows,)` or
    `(rows, 1)`. In tensors, a missing value is NaN or the empty string.

    Args:
        categorical: The names of columns to one-hot encode whatever they hold, such as integer
            codes. Text in such a column is taken exactly as it is spelled.
        max_categories: The most categories that a column may have. If it has more, the rare ones
            share one output. It also limits the words of a text.
        drop: The names of columns to leave out.
        min_frequency: Categories in fewer rows than this count, or this share of the rows, share
            one output. Unseen values then count as rare too. Otherwise they are all zeros. Words
            and notes that are so rare are not stored either.
        text: The names of columns to encode by their words, or `"auto"` for all free text.
        missing_indicators: Whether a numeric column with missing values gets a second output that
            marks them. With this or `text`, an ordered categorical also gives its rank.
        target_encoding: Whether a column of over 12 categories gives each one's count and mean
            target, and flags only for the commonest. `adapt` then needs `y`. A pipeline trains the
            later layers on ordered means, which omit a row's own target. A direct call does not.

    Example:

    >>> import keras_nntrf as nntrf
    >>> encoder = nntrf.TableEncoder()
    >>> encoder.adapt({"age": [31, 52, 47], "city": ["Lima", "Oslo", None]})
    >>> encoder.output_names
    ['age', 'city=Lima', 'city=Oslo', 'city=<missing>']
    """

    def __init__(
        self,
        *,
        categorical: Iterable[Any] | None = None,
        max_categories: int = 1000,
        drop: Iterable[Any] | None = None,
        min_frequency: int | float | None = None,
        text: Iterable[Any] | str | None = None,
        missing_indicators: bool = False,
        target_encoding: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.categorical = checks.names("categorical", categorical)
        self.max_categories = checks.count("max_categories", max_categories)
        self.drop = checks.names("drop", drop)
        self.min_frequency = checks.count_or_share("min_frequency", min_frequency)
        is_auto = isinstance(text, str) and text == "auto"
        self.text = "auto" if is_auto else checks.names("text", text)
        self.missing_indicators = checks.flag("missing_indicators", missing_indicators)
        self.target_encoding = checks.flag("target_encoding", target_encoding)
        if both := set(self._named_in("text")) & set(self._named_in("categorical")):
            raise ValueError(f"`text` and `categorical` both name {columns.listing(sorted(both))}.")
        self.supports_masking = False
        self._has_warned_of_dates = False

    def _named_in(self, setting: str) -> tuple[str, ...]:
        names = getattr(self, setting)
        return names if isinstance(names, tuple) else ()

    def get_settings(self) -> dict[str, Any]:
        given = super().get_settings()
        return {key: list(v) if isinstance(v, tuple) else v for key, v in given.items()}

    def _planner(self, groups: np.ndarray | None = None, is_private: bool = False) -> Planner:
        limits = self.max_categories, self.min_frequency
        flags = self.missing_indicators, self.target_encoding
        return Planner(self.categorical or (), *limits, self.text, *flags, groups, is_private)

    def _table_plan(self) -> TablePlan:
        plan = self.schema.facts.plan
        assert plan is not None
        return plan

    def encodings(self) -> dict[str, Encoding]:
        return dict(zip(self.schema.names or (), self._table_plan().encodings, strict=True))

    @property
    def dropped(self) -> list[str]:
        """The columns that the encoder leaves out: ids, free text, and any named in `drop`."""
        return list(self._table_plan().dropped)

    @property
    def input_names(self) -> dict[str, str]:
        """Each column's name in a model's inputs and in its SavedModel signature."""
        return dict(zip(self.schema.names or (), self._table_plan().input_names, strict=True))

    def encoded_columns(self) -> tuple[EncodedColumn, ...]:
        planned = self.encodings().items()
        return tuple(output for name, encoding in planned for output in encoding.outputs(name))

    @property
    def output_names(self) -> list[str]:
        """The name of each encoded feature, such as `"age"` or `"city=Oslo"`."""
        return [output.name for output in self.encoded_columns()]

    @property
    def output_sources(self) -> list[str]:
        """The name of the table column that each encoded feature comes from."""
        return [output.source for output in self.encoded_columns()]

    def _adapt(self, source: Source, options: FitOptions) -> None:
        with scope_of(self.strategy):
            source = read_source(source)
        table = self.read_columns(source.x)
        task = target_encoding.task_for_means(source, len(table)) if self.target_encoding else None
        source = source._replace(class_weight=None)
        self.fit_rows(with_labels(table, (len(table),), source, task), options)

    def read_columns(self, x: Any) -> Table:
        """Read a table's columns to fit the encoder on. Those in `drop` are named, but not read."""
        parts = _named(x)
        kept = {name: part for name, part in parts.items() if name not in (self.drop or ())}
        return read_raw_columns(kept).replace(names=tuple(parts))

    def learn(self, rows: Rows, options: FitOptions) -> Fit:
        """Choose each column's encoding, and fit any target encoding if the rows have targets."""
        self.require_free()
        table = rows.prototype.without_weightless_rows()
        parts, names = _named(table), table.names or ()
        for setting in ("categorical", "drop", "text"):
            if unknown := [name for name in self._named_in(setting) if name not in names]:
                raise ValueError(
                    f"`{setting}` names columns that are not in `x`: {columns.listing(unknown)}."
                )
        kept = [column for name, column in parts.items() if name not in (self.drop or ())]
        groups, is_private = table.relations.groups, table.relations.fewest_holders > 1
        groups = privacy.holders_of(input_keys(table), groups) if is_private else groups
        planned = self._planner(groups, is_private).plan_all(kept)
        if not planned:
            raise ValueError("No column of `x` is left: all look like ids or free text.")
        encoded = (c for c in kept if c.name in planned)
        complete = [c.name for c in encoded if column_inputs.is_complete(c, planned[c.name])]
        fit = self._following(planned, [name for name in names if name not in planned], complete)
        if table.targets is None and lacks_target_means(fit):
            return fit
        return self.with_target_means(fit, table)

    def with_target_means(self, fit: Fit, rows: Table) -> Fit:
        """Add each category's mean target over the labelled `rows` to a table encoder's `fit`."""
        plan, names = fit.schema.facts.plan, fit.schema.names or ()
        assert plan is not None
        planned, weights = dict(zip(names, plan.encodings, strict=True)), {}
        if lacks_target_means(fit):
            means = target_encoding.target_means(planned, rows)
            encoded = columns_with_means(planned).items()
            for (name, encoding), cells in zip(encoded, means.columns, strict=True):
                planned[name] = dataclasses.replace(encoding, num_means=means.values.shape[1])
                key = _MEANS.format(names.index(name))
                weights[key] = target_encoding.stored(means, cells, rows)
            complete = np.delete(np.array(names, object), fit.schema.facts.incomplete or [])
            fit = self._following(planned, plan.dropped, list(complete), weights)
        # A model's inputs, and the categories in its traced graphs, are fixed once it is built.
        if self._schema is not None and list(planned.items()) != list(self.encodings().items()):
            raise self._reshaping_error("its columns and categories", "others")
        self._require_same_shapes(fit.schema)
        return fit

    def _following(
        self,
        planned: Mapping[str, Encoding],
        dropped: Sequence[str],
        complete: Sequence[str] = (),
        means: Mapping[str, np.ndarray] | None = None,
    ) -> Fit:
        plan = TablePlan(list(planned.values()), signature_names(list(planned)), list(dropped))
        width = sum(len(encoding.outputs(name)) for name, encoding in planned.items())
        incomplete = [place for place, name in enumerate(planned) if name not in complete]
        weights = {**_weights_of(planned, unknown=0), **(means or {})}
        facts = Facts(plan=plan, incomplete=incomplete)
        return self.storable(Fit(width, weights, facts, len(planned), tuple(planned)))

    def with_categories_of(
        self, read: Iterable[columns.Column], labelled: Table, name: str | None = None
    ) -> "TableEncoder":
        """Return an encoder with the same column types, but only the categories found in `read`.

        Any target means come from the `labelled` rows.
        """
        planned = self.encodings()
        for column in read:
            if column.name in planned:
                planned[column.name] = self._planner().replan(column, planned[column.name])
        encoder = TableEncoder(**self.get_settings(), name=name or self.name)
        fit = encoder._following(planned, self.dropped)
        return encoder.install(encoder.with_target_means(fit, labelled))

    def build(self, input_shape: Any) -> None:
        self.supports_jit, planned = not self.takes_text(), self.encodings()
        if not self.weights:
            weights = _weights_of(planned, unknown=np.nan)
            self._add_weights({name: value.astype(self.dtype) for name, value in weights.items()})
        words = (encoding for encoding in planned.values() if isinstance(encoding, Words))
        self._vectorizers = [text.vectorizer(encoding.vocabulary) for encoding in words]

    def lookup_layers(self) -> list[keras.Layer]:
        """Return the Keras layers that hold the vocabularies of the `text` columns."""
        return list(self._vectorizers)

    def _assign(self, values: Mapping[str, np.ndarray], schema: Schema) -> None:
        super()._assign(values, schema)
        self._has_warned_of_dates = False

    def takes_text(self) -> bool:
        return "string" in self.input_dtypes()

    def _picked(self, x: Any) -> dict[str, Any]:
        """Pick the encoder's columns from `x`, where they can also have their `input_names`."""
        renamed = self.input_names
        if isinstance(x, pd.Series) and renamed.keys() <= set(map(str, x.index)):
            x = x.to_dict()  # one row of a frame
        if len(renamed) == 1 and columns.is_one_column_of_text(x):
            return dict.fromkeys(renamed, x)
        parts = _named(x)
        if all(name in parts for name in renamed.values()) and not renamed.keys() <= parts.keys():
            return {name: parts[signature] for name, signature in renamed.items()}
        return columns.pick(parts, list(renamed))

    def input_arrays(self, x: Any) -> dict[str, np.ndarray]:
        """Convert each column to a model's input, `(rows, input_width)`, without warnings."""
        with quietly():
            arrays = column_inputs.input_arrays(self._picked(x), self.encodings())
        return {name: values.reshape(-1, values.shape[-1]) for name, values in arrays.items()}

    def _checked_arrays(self, x: Any) -> dict[str, np.ndarray]:
        """Convert each column to `(..., input_width)`, and warn of far dates and empty columns."""
        arrays = column_inputs.input_arrays(self._picked(x), self.encodings())
        for name, encoding in self.encodings().items():
            if isinstance(encoding, Dates) and not self._has_warned_of_dates:
                self._warn_of_far_dates(name, encoding.describe_far_dates(arrays[name][..., 0]))
        is_empty = [v.size > 0 and column_inputs.are_missing(v).all() for v in arrays.values()]
        self._warn_of_empty_columns(np.array(is_empty))
        return arrays

    def _warn_of_far_dates(self, name: str, description: str | None) -> None:
        if description is not None:
            self._has_warned_of_dates = True
            warn(
                f"Column {name!r} has {description}. No trend is continued beyond those, and a "
                "season that they lack counts as an average one. Adapt on newer rows if you can."
            )

    def encode_inputs(
        self,
        ops: Ops,
        inputs: Mapping[str, Tensor],
        dtype: str,
        planned: Mapping[str, Encoding] | None = None,
    ) -> list[Tensor]:
        """Encode a model's inputs, keyed by column name, into one tensor per column."""
        parts, vectorizers = [], iter(self._vectorizers)
        for position, (name, encoding) in enumerate((planned or self.encodings()).items()):
            if isinstance(encoding, Words):
                flags = text.word_flags(next(vectorizers), inputs[name], encoding.has_ngrams)
                parts.append(ops.cast(flags, dtype))
                continue
            if isinstance(encoding, TargetEncoded):
                means = ops.cast(self._category_means(ops, position, inputs[name]), dtype)
                parts.append(encoding.encode_with(ops, inputs[name], means))
                continue
            outputs = encoding.encode(ops, inputs[name], dtype)
            if isinstance(encoding, Dates) and encoding.training_range is not None:
                key = _RANGE.format(position)
                known = getattr(self, key) if ops is keras.ops else encoding.training_range
                limits = ops.cast(ops.convert_to_tensor(known), dtype)
                outputs = encoding.within_range(ops, outputs, limits)
            parts.append(outputs)
        return parts

    def _category_means(self, ops: Ops, position: int, values: Tensor) -> Tensor:
        weight = getattr(self, _MEANS.format(position))
        if ops is not keras.ops:
            self._require_adapted()
            return ops.convert_to_tensor(weight.numpy())
        if not self._seen_adapted:
            backend.refuse_nan(weight, values, self._unadapted_message())
        return ops.convert_to_tensor(weight)

    def blocks(self, x: Any) -> Iterator[np.ndarray]:
        """Yield the encoded table a few rows at a time, so many categories take little memory."""
        arrays = self._checked_arrays(x)
        shape, planned = next(iter(arrays.values())).shape, self.encodings()
        parts = row_chunks(shape[0], self.schema.num_outputs, _CELLS_PER_BLOCK)
        for rows in parts if len(shape) == 2 and shape[0] else [slice(None)]:
            inputs = sources.cut(arrays, rows)
            yield np.concatenate(self.encode_inputs(backend.NUMPY, inputs, "float64", planned), -1)

    def prefers_sparse(self, num_rows: int) -> bool:
        """Tell whether `num_rows` encoded rows are many and wide enough for a sparse matrix."""
        num_outputs = self.schema.num_outputs
        is_wide = num_outputs >= _WIDE * self.schema.num_features
        return is_wide and num_rows * num_outputs > _MOST_DENSE_CELLS

    def transform_table(self, x: Any, as_sparse: bool = False) -> Table:
        if as_sparse:
            matrix = scipy.sparse.vstack(list(map(scipy.sparse.csr_array, self.blocks(x))), "csr")
        else:
            matrix = np.concatenate(list(self.blocks(x)))
        table = x if isinstance(x, Table) else Table(matrix, None, np.ones(matrix[..., 0].size))
        return table.with_inputs(matrix, encoded=self.encoded_columns())

    def transform_training_rows(self, rows: Table, as_sparse: bool = False) -> Table:
        """Encode labelled rows with ordered target means, which leave out each row's own target."""
        outputs, planned = self.transform_table(rows, as_sparse), self.encodings()
        if rows.targets is None or not columns_with_means(planned):
            return outputs
        return target_encoding.with_ordered_means(outputs, planned, rows)

    def model_inputs(self) -> dict[str, keras.KerasTensor]:
        pairs = zip(self.input_names.values(), self.encodings().values(), strict=True)
        return {
            key: keras.Input((e.input_width,), name=key, dtype=e.input_dtype(self.dtype))
            for key, e in pairs
        }

    def input_dtypes(self) -> set[str]:
        return {encoding.input_dtype(self.dtype) for encoding in self.encodings().values()}

    def as_model_input(self, x: Any, for_export: bool = False) -> Any:
        parts, renamed, planned = self._picked(x), self.input_names, self.encodings()
        if all(map(backend.is_symbolic, parts.values())):
            return {
                renamed[n]: column_inputs.input_tensor(n, planned[n], parts[n], self.dtype)
                for n in planned
            }
        inputs = {}
        for name, values in self._checked_arrays(parts).items():
            values = values.reshape(-1, planned[name].input_width)
            dtype = planned[name].input_dtype(self.dtype)
            is_narrowed = dtype == "int64" and not (backend.on_tensorflow() or for_export)
            if is_narrowed and (values.astype(np.int32) != values).any():
                raise ValueError(
                    f"Column {name!r} has dates outside 1902-2037, which Keras cuts to 32 bits on "
                    "this backend. A pipeline can `predict` them and be called on them. For an "
                    "export, give `to_inputs` its `format`."
                )
            is_text = dtype == "string"
            inputs[renamed[name]] = text.to_tensor(values) if is_text else values.astype(dtype)
        return inputs

    @backend.without_autograph
    def __call__(self, inputs: Any, *labels: Any, **kwargs: Any) -> Any:
        """Encode `inputs`, and pass on any labels and weights, as `dataset.map` needs."""
        parts = self._picked(inputs)
        if any(map(backend.needs_graph, parts.values())):
            return super().__call__(parts, *labels, **kwargs)
        for name, part in parts.items():
            if backend.is_tensor(part) and (given := backend.dtype_of(part)) in backend.HALF_FLOATS:
                warn_of_half_precision(f"Column {name!r}", given)
        outputs = backend.to_tensor(self.transform_table(parts).x.astype(self.compute_dtype))
        return (outputs, *labels) if labels else outputs

    def _to_tensors(self, inputs: Any) -> Any:
        # Keras gives meaning to some keys of a saved call, so users' names stay out of it.
        renamed = self.input_names
        return {renamed[name]: part for name, part in inputs.items()}

    @backend.without_autograph
    def call(self, inputs: Mapping[str, Tensor]) -> Tensor:
        ops, renamed = backend.ops_for(next(iter(inputs.values()))), self.input_names
        ready = {
            name: column_inputs.input_tensor(name, encoding, inputs[renamed[name]], self.dtype)
            for name, encoding in self.encodings().items()
        }
        outputs = self.encode_inputs(ops, ready, self.dtype)
        return ops.cast(ops.concatenate(outputs, -1), self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        name, encoding = next(iter(self.encodings().items()))
        shape = input_shape[self.input_names[name]]
        rows = shape[:-1] if len(shape) > 1 and shape[-1] == encoding.input_width else shape
        return (*rows, self.schema.num_outputs)


def _weights_of(planned: Mapping[str, Encoding], unknown: float) -> dict[str, np.ndarray]:
    """Return a table encoder's weights by name: date ranges, and target means set to `unknown`.

    Both are weights so that a traced graph follows a later `adapt`.
    """
    weights = {}
    for position, encoding in enumerate(planned.values()):
        if isinstance(encoding, Dates) and encoding.training_range is not None:
            weights[_RANGE.format(position)] = np.array(encoding.training_range)
        if isinstance(encoding, TargetEncoded):
            weights[_MEANS.format(position)] = np.full(encoding.shape_of_weight, unknown)
    return weights


def _named(x: Any) -> dict[str, Any]:
    x = x.x if isinstance(x, Table) else x
    parts = columns.named_parts(x)
    if parts is None:
        raise ValueError(
            "`TableEncoder` takes named columns: a DataFrame, a dict of arrays, or a dataset of "
            f"dicts. Arrays and sparse matrices need no encoder. Received: {type(x).__name__}"
        )
    return parts

"""`FrozenLayer`, which can be called on frames, arrays and tensors, in a model and in `tf.data`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, parallel, sparse
from keras_nntrf.backend.chunking import chunks_of, row_chunks
from keras_nntrf.backend.warning import warn
from keras_nntrf.compat import migrations
from keras_nntrf.data import columns
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.table import Table, read_numeric
from keras_nntrf.layers.base import AdaptableLayer
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.schema import Facts, Schema
from keras_nntrf.methods.copy_correction import CopyCorrection

Weights = Mapping[str, Tensor]

_ROWS_PER_CALL, _CELLS_PER_CALL = 8192, 2**21
_DIGIT = 2**20
_HARMLESS_ROUNDING = 0.02  # as a share of a column's scale


class FrozenLayer(AdaptableLayer):
    """The base of the layers that are fitted by `adapt`, then applied to frames or tensors."""

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        """Compute the layer's outputs for floats, `(rows, columns)`, with the backend's `ops`."""
        raise NotImplementedError

    def transform_table(self, x: Any) -> Table:
        """Apply the layer to data in memory. Return a `Table` with any targets and weights."""
        table = read_numeric(x, self._require_adapted().names)
        parts = (table.x[rows] for rows in chunks_of(table.x, cells=2**22))
        # JAX would compile each operation anew for every number of rows.
        is_quicker = backend.on_jax() and not backend.has_accelerator()
        if table.is_sparse or is_quicker or self._is_for_numpy(table.x):
            if table.is_sparse_by_nature:
                self._refuse_sparse(table.x)
            outputs = map(self._call_in_numpy, parts)
        else:
            outputs = map(self, map(backend.to_tensor, parts))
        return table.with_inputs(np.concatenate(list(map(backend.to_numpy, outputs))))

    def transform_array(self, x: Any, dtype: str) -> np.ndarray:
        """Apply the layer to a float matrix in NumPy, with its weights cast to `dtype`."""
        self._require_adapted()
        return self._transform_in_chunks(self.schema, self.weight_values(), x, dtype)

    def transform_with(self, fit: Fit, x: Any) -> np.ndarray:
        """Apply the layer to a float matrix in NumPy, with the weights in `fit`, not its own."""
        return self._transform_in_chunks(fit.schema, fit.weights, x, self.variable_dtype)

    def _transform_in_chunks(
        self, schema: Schema, values: Weights, x: Any, dtype: str
    ) -> np.ndarray:
        weights = {name: np.asarray(value, dtype) for name, value in values.items()}
        if sparse.is_sparse(x) and not self.takes_sparse:  # an encoder's outputs
            parts: Any = (x[rows].toarray() for rows in chunks_of(x, x.shape[1], _CELLS_PER_CALL))
        else:
            parts = [x[rows] for rows in row_chunks(x.shape[0], 1, _ROWS_PER_CALL)] or [x]
        return np.concatenate([self._transform(backend.NUMPY, schema, weights, p) for p in parts])

    def fit_on_fold(self, whole: Fit, rows: Table) -> Callable[[Any], np.ndarray]:
        """Refit the layer on a fold with the `whole` fit's settings, and return its transform."""
        if rows.is_sparse and not self.takes_sparse:
            rows = rows.map_inputs(lambda x: x.toarray())
        fit = (whole.refit or self._learn_with)(rows)
        return functools.partial(self.transform_with, self._described(fit, rows))

    def _learn_with(self, rows: Table, output_layer: Any = None, **changes: Any) -> Fit:
        """Fit a copy of the layer silently, with changed settings, and seed 0 if it has none."""
        seed = {"seed": 0} if getattr(self, "seed", 0) is None else {}
        options = FitOptions(output_layer=output_layer)
        return self.unadapted_copy(**seed, **changes)._learn(rows, options)

    def model_inputs(self) -> Any:
        shape, is_sparse = (self.schema.num_features,), self.schema.facts.is_sparse
        is_sparse = is_sparse and not backend.on_torch()  # where Keras has no sparse tensors
        return keras.Input(shape, name="features", dtype=self._input_dtype(), sparse=is_sparse)

    def _input_dtype(self) -> str:
        return "float64" if self.schema.facts.takes_float64 else self.dtype

    def input_dtypes(self) -> set[str]:
        return {self._input_dtype()}

    def _is_for_numpy(self, x: Any) -> bool:
        """Tell whether `x` needs float64, which it would lose as a tensor of this backend."""
        if self._schema is None or not self._schema.facts.takes_float64 or sparse.is_sparse(x):
            return False
        parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple) else [x]
        return not any(map(backend.is_tensor, parts)) and not backend.on_tensorflow()

    def read_rows(self, x: Any) -> Any:
        """Read data in memory as a matrix, with the columns in their training order."""
        matrix = read_numeric(x, self.schema.names).x
        has_dense_values = not sparse.is_sparse(matrix) and matrix.size
        if has_dense_values and matrix.shape[-1] == self.schema.num_features:
            rows = matrix.reshape(-1, matrix.shape[-1])
            if (is_empty := np.isnan(rows[0])).any():
                self._warn_of_empty_columns(is_empty & np.isnan(rows).all(axis=0))
        return matrix

    def _warn_of_empty_columns(self, is_empty: np.ndarray) -> None:
        incomplete, names = self.schema.facts.incomplete, self.schema.names
        if incomplete is None:
            return
        if len(odd := np.setdiff1d(np.flatnonzero(is_empty), incomplete)):
            warn(
                f"Columns {columns.listing(names[i] if names else i for i in odd)} have only "
                "missing values here, but had none in `adapt`. The outputs do without them, and "
                "can be far off. Check where these rows come from."
            )

    def as_model_input(self, x: Any, for_export: bool = False) -> Any:
        matrix = self.read_rows(x) if self._is_for_numpy(x) else self._to_tensors(x)
        if sparse.is_sparse(matrix) and not backend.is_symbolic(matrix):
            matrix = sparse.to_csr(matrix)  # Keras cuts batches from entries that are in order
        self._check_width(matrix.shape, self.schema.num_features)
        if scipy.sparse.issparse(matrix):
            matrix = matrix.astype(self.dtype)
            convert = sparse.to_tensorflow if backend.on_tensorflow() else scipy.sparse.csr_matrix
            return convert(matrix)
        matrix = backend.ops_for(matrix).cast(matrix, self._input_dtype())
        stays_a_tensor = backend.is_symbolic(matrix) or sparse.is_sparse(matrix)
        return matrix if stays_a_tensor else backend.to_numpy(matrix)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        if self._schema is None:
            self.build(input_shape)
        self._check_width(input_shape, self.schema.num_features)
        return (*input_shape[:-1], self.schema.num_outputs)

    def _check_width(self, shape: Any, width: int) -> None:
        if len(shape) == 0 or shape[-1] not in (None, width):
            raise ValueError(
                f"Layer {self.name!r} takes {width} columns on the last axis. "
                f"Received shape {tuple(shape)}."
            )

    @backend.without_autograph
    def __call__(self, inputs: Any, *labels: Any, **kwargs: Any) -> Any:
        """Transform `inputs`, and pass on any labels and weights, as `dataset.map` needs."""
        if self._is_for_numpy(inputs):
            outputs = self._call_in_numpy(self.read_rows(inputs))
            return (outputs, *labels) if labels else outputs
        is_one_row = sparse.is_sparse(inputs) and len(inputs.shape) == 1
        in_numpy, inputs = parallel.must_avoid_backend(), self._to_tensors(inputs)
        first = next(iter(inputs.values())) if isinstance(inputs, dict) else inputs
        if scipy.sparse.issparse(inputs):
            outputs = self._call_in_numpy(inputs)
            outputs = outputs[0] if is_one_row else outputs
        elif in_numpy and not backend.is_symbolic(first):
            outputs = self._call_in_numpy(read_numeric(inputs).x)
        elif backend.is_foreign_graph_tensor(first):
            outputs = self.call(inputs)
        else:
            outputs = super().__call__(inputs, **kwargs)
        return (outputs, *labels) if labels else outputs

    def _call_in_numpy(self, x: Any) -> Tensor:
        return backend.to_tensor(self.call_on_array(x))

    def call_on_array(self, x: Any) -> np.ndarray:
        """Apply the layer to checked rows, `(..., columns)`, in NumPy, to skip Keras's overhead."""
        self._check_width(x.shape, self.schema.num_features)
        matrix = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        outputs = self.transform_array(matrix, self.variable_dtype)
        outputs = outputs.reshape(*x.shape[:-1], outputs.shape[-1])
        return outputs.astype(self.compute_dtype)

    def _to_tensors(self, inputs: Any) -> Any:
        self._refuse_sparse(inputs)
        if backend.is_tensor(inputs) and not sparse.is_torchs(inputs):
            return inputs
        if isinstance(inputs, tuple) and inputs and all(map(backend.is_symbolic, inputs)):
            return _join_columns(dict(enumerate(inputs)), self.variable_dtype)  # of a dataset
        if sparse.is_sparse(inputs):
            return read_numeric(inputs).x
        names = self.schema.names
        given = columns.named_parts(inputs) if self.schema.facts.sources else None
        if given is not None and not given.keys() >= set(names or ()):
            raise ValueError(
                f"Layer {self.name!r} was adapted on a `TableEncoder`'s outputs. Apply that "
                "encoder first, or call the whole model."
            )
        if isinstance(inputs, Mapping):
            if names is None:
                raise ValueError(
                    f"Layer {self.name!r} was not adapted on named columns, so it cannot order a "
                    "dict. Pass a matrix."
                )
            parts = columns.pick({str(name): part for name, part in inputs.items()}, names)
            if all(map(backend.is_tensor, parts.values())):
                return _join_columns(parts, self.variable_dtype)
        return backend.to_tensor(self.read_rows(inputs))

    @backend.without_autograph
    def call(self, inputs: Tensor) -> Tensor:
        if backend.is_torch_tensor(inputs) and inputs.is_meta:  # Keras is asking for the shape
            outputs = inputs.new_zeros(self.compute_output_shape(inputs.shape))
        else:
            outputs = self._on_rows(self._transform, inputs, self.schema.num_features)
        return backend.ops_for(inputs).cast(outputs, self.compute_dtype)

    def _on_rows(self, function: Any, x: Tensor, width: int) -> Tensor:
        """Apply `function(ops, schema, weights, matrix)` along the last axis of `x`."""
        parallel.refuse_if_forked(f"Running layer {self.name!r} inside a model")
        self._check_width(x.shape, width)
        dtype = backend.dtype_of(x)
        if dtype == "string" or backend.is_ragged(x):
            raise ValueError(f"Layer {self.name!r} takes numbers, not text or ragged tensors.")
        if dtype in backend.HALF_FLOATS and not self._can_bear(dtype):
            warn_of_half_precision(f"Layer {self.name!r}", dtype)
        x, ops = backend.on_device_of(self.weights[0], x), backend.ops_for(x)
        if ops is not keras.ops:
            self._require_adapted()
            weights = {name: ops.convert_to_tensor(v) for name, v in self.weight_values().items()}
        else:
            # A JAX trace hides the weights, and a check at run time cannot be exported. So a
            # layer that is known to have been adapted is trusted there.
            if not (self._seen_adapted and backend.holds_nan(self.weights[0]) is None):
                backend.refuse_nan(self.weights[0], x, self._unadapted_message())
            weights = {
                name: ops.convert_to_tensor(v) for name, v in self._variables_by_name().items()
            }
        if sparse.is_sparse(x):
            outputs = function(ops, self.schema, weights, sparse.as_matrix(x))
            return outputs[0] if len(x.shape) == 1 else outputs
        if dtype != self.variable_dtype and dtype != "float64":
            wanted = backend.widest_float() if dtype.endswith("int64") else self.variable_dtype
            x = ops.cast(x, wanted)
        with backend.ignoring_autocast(x):
            if len(x.shape) == 2 and x.shape[1] is not None:
                return function(ops, self.schema, weights, x)
            outputs = function(ops, self.schema, weights, ops.reshape(x, (-1, width)))
        return ops.reshape(outputs, (*ops.shape(x)[:-1], outputs.shape[-1]))

    def _can_bear(self, dtype: str) -> bool:
        """Tell whether rounding the inputs to the half-precision `dtype` is surely harmless."""
        if "scale" not in self.schema.shapes:
            return False
        means, scales = backend.value_now(self.mean), backend.value_now(self.scale)
        if means is None or scales is None:
            return False
        step, largest = backend.HALF_FLOATS[dtype]
        is_fine = step * np.abs(means) <= _HARMLESS_ROUNDING * scales
        return bool((is_fine & (np.abs(means) + 10 * scales < largest)).all())


def in_numpy_if_eager(transform: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate a `_transform` to run eager calls in NumPy, which is quicker at small steps."""

    @functools.wraps(transform)
    def quicker(layer: Any, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        if ops is backend.NUMPY or any(map(backend.needs_graph, (x, *weights.values()))):
            return transform(layer, ops, schema, weights, x)
        arrays = {name: backend.to_numpy(weight) for name, weight in weights.items()}
        outputs = transform(layer, backend.NUMPY, schema, arrays, backend.to_numpy(x))
        return backend.on_device_with(x, outputs)

    return quicker


def holding_rows(layers: Sequence[keras.Layer]) -> list[FrozenLayer]:
    """Return the layers whose weights contain training rows."""
    return [layer for layer in layers if isinstance(layer, FrozenLayer) and layer.holds_rows]


def warn_of_half_precision(subject: str, dtype: str) -> None:
    warn(
        f"{subject} gets its inputs in {dtype}, which rounds them to about three digits or makes "
        "them infinite. A subclassed parent under a mixed policy casts its inputs so: give it "
        '`autocast=False` or `dtype="float32"`.'
    )


def _join_columns(parts: Mapping[Any, Tensor], dtype: str) -> Tensor:
    """Join tensors of shape `(...)` or `(..., 1)` into one of shape `(..., columns)`."""
    dtypes = {name: backend.dtype_of(part) for name, part in parts.items()}
    if text := [name for name, given in dtypes.items() if given == "string"]:
        raise ValueError(f"Columns {columns.listing(text)} hold text. Put a `TableEncoder` first.")
    for given in backend.HALF_FLOATS.keys() & dtypes.values():
        warn_of_half_precision("A layer", given)
    if any(given.endswith("64") for given in dtypes.values()):
        dtype = backend.widest_float()
    ops = backend.ops_for(next(iter(parts.values())))
    return ops.concatenate([as_column(ops, ops.cast(part, dtype)) for part in parts.values()], -1)


def as_column(ops: Ops, part: Tensor) -> Tensor:
    return part if len(part.shape) > 1 and part.shape[-1] == 1 else ops.expand_dims(part, -1)


class WithHeldOutScore(FrozenLayer):
    """A layer that scores its own fit on held-out rows."""

    @property
    def held_out_score(self) -> float:
        """The accuracy, R², or for several labels macro F1, on held-out rows."""
        score = self._require_adapted().facts.held_out_score
        assert score is not None
        return score

    @property
    def judges_held_out_rows(self) -> bool:
        return True

    def _warn_of_no_signal(self, outputs: str) -> None:
        warn(
            "The layer has learned next to nothing: on held-out rows it predicts `y` no better "
            f"than chance could. Its outputs are {outputs}. Check that `x` and `y` belong "
            "together, or add rows."
        )


class TrainableCopy(FrozenLayer):
    """The base class for copies of a fitted reducer whose weights train on in Keras's `fit`."""

    takes_sparse = True

    @classmethod
    def copy_of(cls, source: FrozenLayer, **settings: Any) -> Self:
        layer, schema = cls(**settings, dtype=source.dtype_policy), source.schema
        weights = source.weight_values()
        for unused in ("reliance", "relevance"):
            weights.pop(unused, None)
        facts = Facts(is_sparse=schema.facts.is_sparse, sources=schema.facts.sources)
        fit = Fit(schema.num_outputs, weights, facts, schema.num_features, schema.names)
        return layer.install(fit)

    def adapt(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(
            "This layer learns in `fit`. To start afresh, adapt the layer that it is a copy of."
        )


class RecordLayer(FrozenLayer):
    """A layer that only stores statistics of a pipeline's training rows, so Keras saves them."""

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()):  # weights from an earlier release have no such record
            super().load_own_variables(store)


def as_digits(row_numbers: np.ndarray) -> np.ndarray:
    """Split row numbers into two base-2**20 digits, `(rows, 2)`, which float32 holds exactly."""
    return np.column_stack(np.divmod(row_numbers, _DIGIT))


def from_digits(digits: np.ndarray) -> np.ndarray:
    return digits.astype(np.int64) @ [_DIGIT, 1]


def named_weights(groups: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Flatten a dict of named tuples into weights named `<group>_<field>`."""
    return {
        f"{group}_{field}": value
        for group, values in groups.items()
        if values is not None
        for field, value in values._asdict().items()
    }


def stored_group(weights: Weights, kind: Any, group: str) -> Any:
    """Rebuild a named tuple of type `kind` from weights named `<group>_<field>`, or give None."""
    names = [f"{group}_{field}" for field in kind._fields]
    return kind(*(weights[name] for name in names)) if names[0] in weights else None


def corrected_by_copies(weights: Weights, predictions: Tensor, queries: Tensor) -> Tensor:
    """Move predictions towards the targets of repeated training rows that the queries equal."""
    repeated = stored_group(weights, CopyCorrection, "repeated")
    if (fields := migrations.frequent_rows(weights)) is not None:
        repeated = CopyCorrection(*fields)
    return predictions if repeated is None else repeated.correct(predictions, queries)

"""Keras's own layers as steps of a pipeline: adapting them, and giving them data as it comes."""

import contextlib
import io
from typing import Any

import keras
import numpy as np
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, sparse, text
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.data import columns, sources
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, read_numeric, require_dense, with_more_rows
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import FrozenLayer, Weights
from keras_nntrf.layers.schema import Facts, Schema
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.layer_step import as_dense

_ROWS_PER_CALL, _CELLS_PER_CALL = 1024, 2**22
_TEXT_LAYERS = keras.layers.TextVectorization, keras.layers.StringLookup


def _needs_adapting(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.utils.FeatureSpace):
        return any(map(_needs_adapting, layer.preprocessors.values()))
    if isinstance(layer, keras.layers.Normalization):
        is_unset = all(np.isin(weight.numpy(), (0, 1)).all() for weight in layer.weights[:2])
        return layer.get_config()["mean"] is None and is_unset
    if isinstance(layer, keras.layers.Discretization):
        return layer.bin_boundaries is None or not len(layer.bin_boundaries)
    if hasattr(layer, "adapt") and hasattr(layer, "get_vocabulary"):
        return not len(layer.get_vocabulary(include_special_tokens=False))
    return hasattr(layer, "adapt")


def takes_raw_columns(layer: keras.Layer) -> bool:
    return isinstance(layer, (keras.utils.FeatureSpace, *_TEXT_LAYERS))


def model_inputs(layer: keras.Layer, x: Any) -> Any:
    """Make the Keras inputs of a model that starts with `layer` and is adapted on `x`."""
    if isinstance(layer, keras.utils.FeatureSpace):
        # A `FeatureSpace` has no inputs until it is adapted.
        dtypes = {name: feature.dtype for name, feature in layer.features.items()}
        return {name: keras.Input((1,), name=name, dtype=dtype) for name, dtype in dtypes.items()}
    if isinstance(layer, _TEXT_LAYERS) or _is_text(x):
        if not backend.on_tensorflow():
            raise ValueError(text.NEEDS_TENSORFLOW)
        return keras.Input((1,), name="text", dtype="string")
    require_dense(x, type(layer).__name__)
    # A backbone may take token numbers.
    dtype = next((given.dtype for given in getattr(layer, "inputs", None) or ()), "float32")
    return keras.Input(np.shape(x)[1:], name="features", dtype=dtype)


def _is_text(x: Any) -> bool:
    return np.ndim(x) == 1 and columns.read_column("x", x).kind == "text"


def as_model_input(x: Any, inputs: Any) -> Any:
    """Convert `x` for a model that starts with a Keras layer. Tensors and datasets pass through."""
    first = next(iter(x.values())) if isinstance(x, dict) and x else x
    if backend.is_tensor(first) or sources.is_dataset(x) or sources.is_loader(x):
        return x
    return _as_tensors(_as_arrays(x, inputs))


def _as_arrays(x: Any, inputs: Any) -> Any:
    """Convert a user's data to the types and shapes of a model's inputs, with text as objects."""
    parts = columns.named_parts(x)
    if isinstance(inputs, dict):
        if parts is None:
            raise ValueError(f"The model takes named columns. Received: {type(x).__name__}")
        read = columns.read_columns(columns.pick(parts, list(inputs)))
        return {column.name: _as_input(column, inputs[column.name].dtype) for column in read}
    if parts is not None and len(parts) > 1:
        raise ValueError(f"The model takes one array, but got columns {columns.listing(parts)}.")
    if parts is not None:
        (x,) = parts.values()
    if inputs.dtype == "string":
        return _as_input(columns.read_column("x", x), "string")
    return columns.to_array(x, "`x`")


def _as_input(column: columns.Column, dtype: str) -> np.ndarray:
    if column.values.shape[1:] not in ((), (1,)):
        raise ValueError(f"{column.name!r} must be one column. Received {column.values.shape}.")
    if dtype == "string":
        return columns.as_texts(column).reshape(-1, 1)
    numbers = read_numeric({column.name: column}).x
    if "int" in dtype and (numbers != np.round(numbers)).any():
        raise ValueError(
            f"Column {column.name!r} must hold integers, but has missing values or fractions."
        )
    return (column.values if "int" in dtype else numbers).astype(dtype).reshape(-1, 1)


def _as_tensors(arrays: Any) -> Any:
    """Convert to tensors where Keras needs them: for text, and for all columns of a dict."""
    if isinstance(arrays, dict):
        return {
            name: _as_tensors(v) if v.dtype == object else keras.ops.convert_to_tensor(v)
            for name, v in arrays.items()
        }
    return text.to_tensor(arrays) if arrays.dtype == object else arrays


def _adapt(layer: keras.Layer, arrays: Any) -> None:
    data = _as_tensors(arrays)
    if isinstance(layer, keras.utils.FeatureSpace):
        import tensorflow as tf

        data = tf.data.Dataset.from_tensor_slices(data).batch(_ROWS_PER_CALL)
    with contextlib.redirect_stdout(io.StringIO()):  # Keras's layers have no quiet `adapt`
        layer.adapt(data)


def _unadapted_copy(layer: keras.Layer) -> keras.Layer:
    saved = keras.saving.serialize_keras_object(layer)
    saved.pop("build_config", None)
    saved["config"].pop("vocabulary_size", None)  # or the copy would keep an empty vocabulary
    return keras.saving.deserialize_keras_object(saved)


class KerasStep:
    """A Keras layer as a pipeline step. A copy is adapted first, and the original at `commit`.

    Args:
        inputs: The model's inputs, if the layer comes first.
        following: The next layer.
        row_shape: The leading axes of the data, if the chain has flattened them.
        own_budget: A `memory_budget` that the user gave.
    """

    judges_held_out_rows = False

    def __init__(
        self,
        layer: keras.Layer,
        inputs: Any,
        following: keras.Layer | None,
        row_shape: tuple[int, ...],
        own_budget: int | None,
    ) -> None:
        self._original = self._layer = layer
        self._inputs, self._inner_axes, self._own_budget = inputs, row_shape[1:], own_budget
        is_vectorizer = isinstance(layer, keras.layers.TextVectorization)
        feeds_ours = is_vectorizer and isinstance(following, FrozenLayer)
        if feeds_ours and layer.get_config()["output_mode"] == "int":
            raise ValueError(
                "`TextVectorization` gives word numbers, which are no measurements. Pass it "
                '`output_mode="tf_idf"`, or put an embedding and a pooling after it.'
            )
        # As sparse rows, word counts take little memory, and rare words are not scaled up.
        self._as_sparse = feeds_ours and getattr(following, "takes_sparse", False)

    def fit(self, rows: Rows, options: FitOptions) -> FittedStep:
        assert isinstance(rows, Table)
        if _needs_adapting(self._original):
            self._arrays = self._read(with_more_rows(rows, options.unlabeled))
            self._layer = _unadapted_copy(self._original)
            _adapt(self._layer, self._arrays)
        return FittedStep(self._original, rows, options, self._transform, commit=self._commit)

    def _commit(self) -> None:
        if self._layer is not self._original:
            _adapt(self._original, self._arrays)

    def _transform(self, x: Any) -> Table:
        values = self._outputs(x)
        if self._inner_axes:
            values = values.reshape(-1, values.shape[-1])
        if isinstance(x, Table) and len(x) == values.shape[0]:
            return x.with_inputs(values)
        if isinstance(x, Table) and x.targets is not None:
            raise ValueError(
                f"Layer {self._original.name!r} pools rows that have labels of their own. Put it "
                "before the layers that learn from labels, and give one label per pooled row."
            )
        return Table(values, None, np.ones(values.shape[0]))

    def _read(self, x: Any) -> Any:
        if isinstance(x, Table) and x.is_sparse and x.encoded:
            x = as_dense(x, self._layer, self._own_budget)
        values = x.x if isinstance(x, Table) else x
        if self._inputs is not None:
            return _as_arrays(values, self._inputs)
        require_dense(values, type(self._layer).__name__)
        if not self._inner_axes:
            return values
        return values.reshape(-1, *self._inner_axes, values.shape[-1])

    def _outputs(self, x: Any) -> Any:
        arrays, name, parts = self._read(x), self._original.name, []
        row_cells = sources.num_bytes(sources.cut(arrays, slice(1))) // 4
        width = max(row_cells, _CELLS_PER_CALL // _ROWS_PER_CALL)
        for rows in row_chunks(sources.length(arrays), width, _CELLS_PER_CALL):
            part = self._layer(_as_tensors(sources.cut(arrays, rows)))
            if isinstance(part, dict | list | tuple):
                raise ValueError(f"Layer {name!r} must give one tensor, but gives several.")
            part = sources.read_part(part, name)
            if self._as_sparse:
                part = scipy.sparse.csr_array(part)
            parts.append((part,))
        if len({part.shape[1:] for (part,) in parts}) > 1:
            raise ValueError(
                f"Layer {name!r} gives rows of different lengths. For `TextVectorization`, set "
                "`output_sequence_length`."
            )
        (outputs,) = sources.join(parts)
        was_adapted = self._layer is not self._original
        if was_adapted and not sparse.is_sparse(outputs) and np.isnan(outputs).all(axis=0).any():
            raise ValueError(
                f"Layer {name!r} gives only NaN for a column, as Keras's layers do once they are "
                "adapted on a missing value. Fill those in, or leave them to this package's layers."
            )
        return outputs


@keras.saving.register_keras_serializable(package="keras_nntrf")
class NamedColumns(FrozenLayer):
    """A layer that gives a following Keras layer a frame's columns in the order of `adapt`."""

    def learn(self, rows: Rows, options: FitOptions) -> Fit:
        width = rows.prototype.x.shape[-1]
        fit = Fit(width, {"adapted": np.ones(1)}, Facts(), width, rows.prototype.names)
        return self.storable(fit)

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        return x

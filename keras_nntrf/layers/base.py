"""What all layers share: frozen weights, `adapt`, `tf.data` and the config."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import pandas as pd

from keras_nntrf import backend, settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.team import current_strategy, scope_of
from keras_nntrf.data import columns
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.pieces import row_chunks
from keras_nntrf.data.table import read_table
from keras_nntrf.layers.schema import Learned, Schema

Weights = Mapping[str, Tensor]


class FrozenLayer(keras.Layer):
    """A layer that learns in `adapt` and never in `fit`.

    Its weights are NaN until then, which stays true through cloning and `set_weights`.
    A subclass gives `_settings`, `_learn` and `_transform`, and `_plan` if its shapes follow from
    the number of columns.
    """

    task: str | None = None  # None for a layer that needs no labels
    _read: Any = staticmethod(read_table)  # or `read_rows`, if `_learn` can take a stream

    def __init__(self, *, name: str | None = None, dtype: Any = None, **kwargs: Any) -> None:
        # Raw columns overflow half precision, so a global mixed policy is not followed.
        super().__init__(name=name, dtype=dtype or "float32", autocast=False, **kwargs)
        if self.variable_dtype not in ("float32", "float64"):
            raise ValueError(
                f"`dtype` must be float32, float64 or a mixed policy. Received: {dtype!r}"
            )
        self.supports_masking = True
        self._schema: Schema | None = None
        self._seen_adapted = False
        self._strategy = current_strategy()

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments, without Keras's."""
        raise NotImplementedError

    def _attributes(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _plan(self, num_features: int) -> Schema | None:
        """The shapes that `adapt` will give, or None if they depend on the rows."""
        return None

    def _learn(self, table: Any, verbose: int, /, **options: Any) -> Learned:
        raise NotImplementedError

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        """The outputs for a float matrix, using only `ops`."""
        raise NotImplementedError

    def adapt(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        steps: int | None = None,
        verbose: int | str = "auto",
    ) -> None:
        """Learn the layer's weights afresh. If this fails, the layer stays as it was.

        Args:
            x: Rows of numbers, with NaN for gaps: an array, list, tensor, DataFrame or dict of
                columns. Or a `tf.data.Dataset` or `PyDataset` of `(x, y)` or `(x, y, weight)`.
            y: Labels (text, booleans, integers, one-hot rows) or numeric targets.
            sample_weight: A weight per row. A weight of 2 counts as the row given twice.
            class_weight: A dict from label to weight, or `"balanced"`.
            steps: The number of elements to read from a dataset. Needed if it is endless.
            verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.
        """
        self._adapt(
            x, y, verbose, sample_weight=sample_weight, class_weight=class_weight, steps=steps
        )

    def _adapt(
        self, x: Any, y: Any, verbose: Any, options: Mapping[str, Any] = {}, **reading: Any
    ) -> None:
        verbose = settings.verbosity(verbose)
        with scope_of(self._strategy):
            rows = self._read(x, y, task=self.task, **reading)
            rows.team.require_same(self._settings())
            features = rows.head.features
            num_features = features.values.shape[1]
            if self._schema is not None and num_features != self._schema.num_features:
                raise self._reshaping_error(f"{num_features} columns")
            learned = self._learn(rows, verbose, **options)
            if features.sources is not None:
                learned.facts["sources"] = list(features.sources)
            # Workers on unlike processors can differ in the last digits.
            learned = Learned(**rows.team.first(lambda: vars(learned)))
            self._commit(learned, num_features, features.names)

    def _commit(self, learned: Learned, num_features: int, names: Sequence[str] | None) -> None:
        with np.errstate(over="ignore"):
            values = {k: np.asarray(v, self.variable_dtype) for k, v in learned.weights.items()}
        if beyond := [name for name, value in values.items() if not np.isfinite(value).all()]:
            raise ValueError(
                f"The learned {columns.listing(beyond)} would be beyond {self.variable_dtype}. "
                "Rescale the data."
            )
        shapes = {name: value.shape for name, value in values.items()}
        names = None if names is None else tuple(names)
        schema = Schema(num_features, learned.num_outputs, shapes, names, learned.facts)
        self._check_replaceable(schema)
        self._install(schema, values)

    def _check_replaceable(self, schema: Schema) -> None:
        if self._schema is not None and not schema.same_shapes(self._schema):
            raise self._reshaping_error(schema.describe())

    def _install(self, schema: Schema, values: Mapping[str, np.ndarray]) -> None:
        if self._schema is None:
            self._schema = schema
            self.build((None, schema.num_features))
        before, old_schema = self._values(), self._schema
        try:
            self._assign(values, schema)
        except BaseException:
            self._assign(before, old_schema)
            raise
        self._seen_adapted = True

    def _assign(self, values: Mapping[str, np.ndarray], schema: Schema) -> None:
        for name, value in values.items():
            getattr(self, name).assign(value)
        self._schema = schema

    def _reshaping_error(self, needed: str) -> ValueError:
        return ValueError(
            f"Layer {self.name!r} is built for {self._known.describe()}, but this data needs "
            f"{needed}. A built layer cannot change shape: adapt a new {type(self).__name__}."
        )

    @property
    def _known(self) -> Schema:
        if self._schema is None:
            raise ValueError(self._unadapted_message())
        return self._schema

    def _unadapted_message(self) -> str:
        return (
            f"{type(self).__name__} {self.name!r} has not been adapted. Call its `adapt` before "
            "using or exporting it."
        )

    def _variables_by_name(self) -> dict[str, keras.Variable]:
        return {name: getattr(self, name) for name in self._known.shapes}

    def _values(self) -> dict[str, np.ndarray]:
        return {name: weight.numpy() for name, weight in self._variables_by_name().items()}

    def _is_adapted(self) -> bool:
        return self._schema is not None and not any(map(backend.holds_nan, self.weights[:1]))

    def _require_adapted(self) -> Schema:
        if not self._is_adapted():
            raise ValueError(self._unadapted_message())
        return self._known

    def _fresh(self, **changes: Any) -> Self:
        """An unadapted layer with the same settings."""
        return type(self)(
            **{**self._settings(), **changes}, name=self.name, dtype=self.dtype_policy
        )

    def _forward(self, x: Any) -> Features:
        """The outputs for data in memory, as the next layer's `adapt` takes them."""
        values = read_features(x, self._require_adapted().names).values
        chunks = row_chunks(len(values), values[0].size, cells=2**22)
        return Features(np.concatenate([self(values[rows]) for rows in chunks]))

    def _model_inputs(self) -> Any:
        return keras.Input((self._known.num_features,), name="features", dtype=self.dtype)

    def _as_model_input(self, x: Any) -> Any:
        matrix = self._to_tensors(x)
        self._check_width(matrix.shape, self._known.num_features)
        matrix = backend.ops_for(matrix).cast(matrix, self.dtype)
        return matrix if backend.is_symbolic(matrix) else np.asarray(matrix)

    def build(self, input_shape: Any) -> None:
        if self._schema is None:
            if input_shape[-1] is None:
                raise ValueError(f"The last axis must have a known size. Received: {input_shape}")
            self._schema = self._plan(input_shape[-1])
        if self._schema is None:
            raise ValueError(
                f"The shapes of {type(self).__name__} {self.name!r} depend on the data. Call its "
                "`adapt` before putting it in a model, or use `adapt_pipeline`."
            )
        if self.weights:
            return
        # Files store weights by position, so the order must not depend on the code's.
        for name, shape in sorted(self._schema.shapes.items()):
            nan = keras.initializers.Constant(np.nan)
            weight = self.add_weight(shape, nan, trainable=False, autocast=False, name=name)
            setattr(self, name, weight)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        if self._schema is None:
            self.build(input_shape)
        self._check_width(input_shape, self._known.num_features)
        return (*input_shape[:-1], self._known.num_outputs)

    def _check_width(self, shape: Any, width: int) -> None:
        if len(shape) == 0 or shape[-1] not in (None, width):
            raise ValueError(
                f"Layer {self.name!r} takes {width} columns on the last axis. "
                f"Received shape {tuple(shape)}."
            )

    @backend.without_autograph
    def __call__(self, inputs: Any, *labels: Any, **kwargs: Any) -> Any:
        """Transform `inputs`. Labels and weights, as `dataset.map` passes them, are handed on."""
        inputs = self._to_tensors(inputs)
        if backend.is_foreign_graph_tensor(keras.tree.flatten(inputs)[0]):
            outputs = self.call(inputs)
        else:
            outputs = super().__call__(inputs, **kwargs)
        return (outputs, *labels) if labels else outputs

    def _to_tensors(self, inputs: Any) -> Any:
        if backend.is_tensor(inputs):
            return inputs
        names = self._known.names
        given = columns.named_parts(inputs) if self._known.facts.get("sources") else None
        if given is not None and not given.keys() >= set(names or ()):
            raise ValueError(
                f"Layer {self.name!r} was adapted on a `TableEncoder`'s outputs. Apply that "
                "encoder first, or call the whole model."
            )
        if isinstance(inputs, pd.Series) and names and inputs.index.dtype.kind not in "iu":
            inputs = inputs.to_dict()
        if isinstance(inputs, Mapping):
            if names is None:
                raise ValueError(
                    f"Layer {self.name!r} was not adapted on named columns, so it cannot order a "
                    "dict. Pass a matrix."
                )
            parts = columns.pick({str(name): part for name, part in inputs.items()}, names)
            if all(map(backend.is_tensor, parts.values())):
                return _join_columns(parts, self.variable_dtype)
        return backend.to_tensor(read_features(inputs, names).values)

    @backend.without_autograph
    def call(self, inputs: Tensor) -> Tensor:
        outputs = self._on_rows(self._transform, inputs, self._known.num_features)
        return backend.ops_for(inputs).cast(outputs, self.compute_dtype)

    def _on_rows(self, function: Any, x: Tensor, width: int) -> Tensor:
        """Apply `function(ops, weights, matrix)` along the last axis of `x`."""
        self._check_width(x.shape, width)
        dtype = keras.backend.standardize_dtype(x.dtype)
        if dtype == "string" or backend.is_sparse(x):
            raise ValueError(
                f"Layer {self.name!r} takes dense numbers, not text or sparse tensors."
            )
        ops = backend.ops_for(x)
        if ops is not keras.ops:
            self._require_adapted()
            weights = {name: ops.convert_to_tensor(v) for name, v in self._values().items()}
        else:
            # A JAX trace hides the weights. Checking as it runs would make it unexportable.
            if not (self._seen_adapted and backend.holds_nan(self.weights[0]) is None):
                backend.refuse_nan(self.weights[0], x, self._unadapted_message())
            weights = {
                name: ops.convert_to_tensor(v) for name, v in self._variables_by_name().items()
            }
        if dtype != self.variable_dtype and dtype != "float64":
            x = ops.cast(
                x, backend.widest_float() if dtype.endswith("int64") else self.variable_dtype
            )
        if len(x.shape) == 2 and x.shape[1] is not None:
            return function(ops, weights, x)
        outputs = function(ops, weights, ops.reshape(x, (-1, width)))
        return ops.reshape(outputs, (*ops.shape(x)[:-1], outputs.shape[-1]))

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self._seen_adapted = self._is_adapted()

    def get_config(self) -> dict[str, Any]:
        schema = None if self._schema is None else self._schema.to_json()
        keras_part = {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
        }
        return {**keras_part, **self._settings(), "schema": schema}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        schema = config.pop("schema", None)
        layer = cls(**config)
        if schema is not None:
            layer._schema = Schema.from_json(schema)
            layer.build((None, layer._schema.num_features))
        return layer


def _join_columns(parts: Mapping[str, Tensor], dtype: str) -> Tensor:
    """Tensors of shape `(...)` or `(..., 1)` as the columns of one."""
    dtypes = {name: keras.backend.standardize_dtype(part.dtype) for name, part in parts.items()}
    if text := [name for name, given in dtypes.items() if given == "string"]:
        raise ValueError(f"Columns {columns.listing(text)} hold text. Put a `TableEncoder` first.")
    if any(given.endswith("64") for given in dtypes.values()):
        dtype = backend.widest_float()
    ops = backend.ops_for(next(iter(parts.values())))
    return ops.concatenate([as_column(ops, ops.cast(part, dtype)) for part in parts.values()], -1)


def as_column(ops: Ops, part: Tensor) -> Tensor:
    return part if len(part.shape) > 1 and part.shape[-1] == 1 else ops.expand_dims(part, -1)

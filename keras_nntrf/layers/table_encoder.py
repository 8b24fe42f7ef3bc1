"""Named columns of any type to one numeric matrix."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_nntrf import backend, settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.team import scope_of
from keras_nntrf.data import columns
from keras_nntrf.data.features import Features, refuse_huge
from keras_nntrf.data.sources import read_source
from keras_nntrf.data.tables import categories
from keras_nntrf.data.tables.categories import Encoding
from keras_nntrf.data.tables.signature import signature_names
from keras_nntrf.data.weights import read_weights
from keras_nntrf.layers.base import FrozenLayer, as_column
from keras_nntrf.layers.schema import Learned
from keras_nntrf.observers.watching import Watching

_UNSEEN = "\x1funseen\x1f"  # Keras's own "[UNK]" could be somebody's category


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TableEncoder(FrozenLayer):
    """Turns named columns into one matrix: numbers as they are, and categories one-hot.

    Text, categorical and boolean columns are categories. If such a column had gaps in `adapt`,
    they are a level of their own. An unseen category is all zeros. A missing number stays NaN,
    for the next layer to fill. Nothing is parsed: text that looks like numbers is an error.

    The layer takes a pandas or polars frame, or a dict of arrays or tensors of shape `(rows,)` or
    `(rows, 1)`. In tensors, a gap is NaN or the empty string.

    Args:
        categorical: The names of columns to one-hot encode whatever they hold, such as integer
            codes. Naming a text column also turns off the checks of its values.
        max_categories: The most categories that a column may have.

    Example:

    >>> import keras_nntrf as nntrf
    >>> encoder = nntrf.TableEncoder()
    >>> encoder.adapt({"age": [31, 52, 47], "city": ["Lima", "Oslo", None]})
    >>> encoder.output_names
    ['age', 'city=Lima', 'city=Oslo', 'city=<missing>']
    """

    def __init__(
        self, *, categorical: Iterable[Any] | None = None, max_categories: int = 1000, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(categorical, str) or not isinstance(categorical, Iterable | None):
            raise ValueError(f"`categorical` must be a list of names. Received: {categorical!r}")
        self.categorical = None if categorical is None else tuple(map(str, categorical))
        self.max_categories = settings.count("max_categories", max_categories)
        self.supports_masking = False
        self._lookups: dict[str, keras.Layer] = {}

    def get_settings(self) -> dict[str, Any]:
        categorical = None if self.categorical is None else list(self.categorical)
        return {"categorical": categorical, "max_categories": self.max_categories}

    def encodings(self) -> dict[str, Encoding]:
        known = self.schema
        pairs = zip(known.names or (), known.metadata["encodings"], strict=True)
        return {name: Encoding(kind, tuple(levels), gaps) for name, (kind, levels, gaps) in pairs}

    @property
    def input_names(self) -> dict[str, str]:
        """Each column's name in a model's inputs and in its SavedModel signature."""
        return dict(zip(self.schema.names or (), self.schema.metadata["inputs"], strict=True))

    @property
    def output_names(self) -> list[str]:
        """The name of each output, such as `"age"` or `"city=Oslo"`."""
        return [out for name, e in self.encodings().items() for out in e.output_names(name)]

    @property
    def output_sources(self) -> list[str]:
        """The column that each output comes from."""
        return [name for name, e in self.encodings().items() for _ in e.output_names(name)]

    def _adapt(self, x: Any, y: Any, watching: Watching, **reading: Any) -> None:
        with scope_of(self.strategy):
            x, _, sample_weight = read_source(x, y, reading["sample_weight"], reading["steps"])
        read = columns.read_columns(_named(x))
        weights = read_weights(sample_weight, None, None, *columns.require_rows(read))
        names, declared = [column.name for column in read], self.categorical or ()
        if unknown := [name for name in declared if name not in names]:
            raise ValueError(
                f"`categorical` names columns that are not in `x`: {columns.listing(unknown)}."
            )
        encodings = []
        for column in read:
            column = column.take(weights > 0)
            encodings.append(categories.plan(column, column.name in declared, self.max_categories))
            if encodings[-1].kind == "number":
                refuse_huge(Features(column.numbers()[:, None], (column.name,)))
        metadata = {
            "encodings": [[e.kind, list(e.categories), e.has_gaps] for e in encodings],
            "inputs": signature_names(names),
        }
        width = sum(len(encoding.output_names("")) for encoding in encodings)
        self._commit(Learned(width, {}, metadata), len(names), names)

    def check_replaceable(self, schema: Any) -> None:
        # Lookups and a model's inputs are fixed once they are built.
        if self._schema is not None and schema != self._schema:
            raise self._reshaping_error("other columns or categories")

    def build(self, input_shape: Any) -> None:
        if self._schema is None:
            raise ValueError(self._unadapted_message())
        for index, encoding in enumerate(self.encodings().values()):
            if encoding.kind == "text" and str(index) not in self._lookups:
                self._lookups[str(index)] = keras.layers.StringLookup(
                    vocabulary=[*encoding.categories, *[""] * encoding.has_gaps],
                    oov_token=_UNSEEN,
                    name=f"lookup_{index}",
                )

    def _picked(self, x: Any) -> dict[str, Any]:
        """The columns by their own names, given those or their signature names."""
        parts, renamed = _named(x), self.input_names
        if all(name in parts for name in renamed.values()) and not renamed.keys() <= parts.keys():
            return {name: parts[signature] for name, signature in renamed.items()}
        return columns.pick(parts, list(renamed))

    def _plain_columns(self, x: Any) -> dict[str, np.ndarray]:
        encodings, declared = self.encodings(), self.categorical or ()
        return {
            c.name: categories.plain_values(c, encodings[c.name], c.name in declared)
            for c in columns.read_columns(self._picked(x))
        }

    def transform_table(self, x: Any) -> Features:
        plain = self._plain_columns(x)
        parts = [categories.encode(plain[name], e) for name, e in self.encodings().items()]
        matrix = np.concatenate(parts, axis=-1, dtype=np.float64)
        features = Features(matrix, tuple(self.output_names), tuple(self.output_sources))
        refuse_huge(features)
        return features

    def model_inputs(self) -> dict[str, keras.KerasTensor]:
        kinds = [encoding.kind for encoding in self.encodings().values()]
        return {
            name: keras.Input((1,), name=name, dtype="string" if kind == "text" else self.dtype)
            for name, kind in zip(self.input_names.values(), kinds, strict=True)
        }

    def as_model_input(self, x: Any) -> Any:
        parts, renamed = self._picked(x), self.input_names
        if all(map(backend.is_symbolic, parts.values())):
            typed = self._typed(parts, backend.ops_for(next(iter(parts.values()))))
            return dict(zip(renamed.values(), typed, strict=True))
        inputs = {}
        for name, values in self._plain_columns(parts).items():
            values = values.reshape(-1, 1)
            if values.dtype == object:
                inputs[renamed[name]] = backend.to_text_tensor(values)
            else:
                refuse_huge(Features(values, (name,)))
                inputs[renamed[name]] = values.astype(self.dtype)
        return inputs

    @backend.without_autograph
    def __call__(self, inputs: Any, *labels: Any, **kwargs: Any) -> Any:
        """Encode `inputs`. Labels and weights, as `dataset.map` passes them, are handed on."""
        parts = self._picked(inputs)
        if all(map(backend.is_symbolic, parts.values())):
            return super().__call__(parts, *labels, **kwargs)
        outputs = backend.to_tensor(self.transform_table(parts).values.astype(self.compute_dtype))
        return (outputs, *labels) if labels else outputs

    def _to_tensors(self, inputs: Any) -> Any:
        # Keras gives meaning to some keys of a saved call, so users' names stay out of it.
        renamed = self.input_names
        return {renamed[name]: part for name, part in inputs.items()}

    def _typed(self, parts: Mapping[str, Tensor], ops: Ops) -> list[Tensor]:
        """Each column's tensor as text or floats, with a last axis of length 1."""
        typed = []
        for name, encoding in self.encodings().items():
            part = as_column(ops, parts[name])
            dtype = keras.backend.standardize_dtype(part.dtype)
            if encoding.kind == "text" and "int" in dtype:
                part = backend.integers_as_text(part)
            elif (encoding.kind == "text") != (dtype == "string"):
                held = "text" if encoding.kind == "text" else "numbers"
                raise ValueError(f"Column {name!r} held {held} in `adapt`, but is now {dtype}.")
            typed.append(part if encoding.kind == "text" else ops.cast(part, self.dtype))
        return typed

    @backend.without_autograph
    def call(self, inputs: Mapping[str, Tensor]) -> Tensor:
        ops = backend.ops_for(next(iter(inputs.values())))
        typed = self._typed({name: inputs[key] for name, key in self.input_names.items()}, ops)
        outputs = []
        for index, (part, encoding) in enumerate(
            zip(typed, self.encodings().values(), strict=True)
        ):
            if encoding.kind == "number":
                outputs.append(part)
                continue
            if encoding.kind == "text":
                levels = 1 + np.arange(len(encoding.output_names("")))  # 0 is an unseen one
                hits = ops.equal(self._lookups[str(index)](part), levels)
            else:
                hits = ops.equal(
                    ops.cast(part, "float32"), np.array(encoding.categories, "float32")
                )
                hits = ops.concatenate([hits, ops.isnan(part)], -1) if encoding.has_gaps else hits
            outputs.append(ops.cast(hits, self.dtype))
        return ops.cast(ops.concatenate(outputs, -1), self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        shape = next(iter(input_shape.values()))
        rows = shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape
        return (*rows, self.schema.num_outputs)


def _named(x: Any) -> dict[str, Any]:
    parts = columns.named_parts(x)
    if parts is None:
        raise ValueError(
            "`TableEncoder` takes named columns: a DataFrame, a dict of arrays, or a dataset of "
            f"dicts. Received: {type(x).__name__}"
        )
    return parts

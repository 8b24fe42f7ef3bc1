"""Conversion of the columns given to an adapted `TableEncoder` into a model's inputs."""

import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor, text
from keras_nntrf.backend.warning import quietly, warn
from keras_nntrf.data import columns
from keras_nntrf.data.columns import dates
from keras_nntrf.data.columns.encodings import Dates, Encoding, Number, Vector
from keras_nntrf.layers.frozen import as_column, warn_of_half_precision


def input_arrays(
    parts: Mapping[str, Any], planned: Mapping[str, Encoding]
) -> dict[str, np.ndarray]:
    """Convert each raw table column to a Keras model's input array, `(rows, input_width)`."""
    wide = {n: _as_vectors(n, parts[n], e) for n, e in planned.items() if e.input_width > 1}
    arrays = {}
    for column in columns.read_columns({**parts, **wide}):
        encoding, given = planned[column.name], parts[column.name]
        # Columns with a last axis come from `to_inputs`, which has made seconds of the dates.
        is_ready = len(getattr(given, "shape", ())) > 1
        if is_ready and column.values.dtype.kind == "i" and isinstance(encoding, Dates):
            values = encoding.as_seconds(backend.NUMPY, column.values.astype(np.int64))
        else:
            values = encoding.to_input(column)
        arrays[column.name] = values if column.name in wide else values[..., None]
        if isinstance(encoding, Number) and not (is_ready or isinstance(given, columns.Column)):
            _warn_of_two_readings(column.name, encoding.describe_two_readings(column))
    return arrays


def input_tensor(name: str, encoding: Encoding, part: Tensor, floats: str) -> Tensor:
    """Reshape and cast one column's tensor to a model's input. `floats` is the layer's dtype."""
    ops = backend.ops_for(part)
    given, wanted = backend.dtype_of(part), encoding.input_dtype(floats)
    width = encoding.input_width
    if width == 1 or given == "string":
        part = as_column(ops, part)
    elif part.shape[-1:] != (width,):
        raise ValueError(
            f"Column {name!r} must enter a model as {width} numbers per row, but has shape "
            f"{tuple(part.shape)}. `to_inputs` gives it that form."
        )
    if given == wanted:
        return part
    if given in backend.HALF_FLOATS:
        warn_of_half_precision(f"Column {name!r}", given)
    if given == "string" and not isinstance(part, keras.KerasTensor):
        return text.parse_on_host(functools.partial(_parsed, name, encoding), part, wanted, width)
    if wanted == "string" and "int" in given:
        return text.from_integers(part)
    if "string" in (given, wanted) or (isinstance(encoding, Dates) and "int" not in given):
        raise ValueError(f"Column {name!r} must enter a model as {wanted}, but is {given}.")
    return ops.cast(part, wanted)


def _as_vectors(name: str, part: Any, encoding: Encoding) -> columns.Column:
    """Read a table column, as a vector per row if it is numeric and has the encoding's width."""
    column = columns.read_column(name, part)
    fits = column.values.shape[-1:] == (encoding.input_width,)
    is_flat = column.values.ndim == 1 and not isinstance(encoding, Vector)
    is_numeric = column.kind == "number" or (column.kind == "empty" and column.values.ndim > 1)
    return column.as_vectors() if is_numeric and fits and not is_flat else column


def _parsed(name: str, encoding: Encoding, texts: np.ndarray) -> np.ndarray:
    values = encoding.to_input(columns.read_column(name, texts))
    return values.reshape(*texts.shape[:-1], encoding.input_width)


def are_missing(values: np.ndarray) -> np.ndarray:
    """Flag the missing values of a column that is already a model's input."""
    if values.dtype == object:
        return values == ""
    return values == dates.MISSING if values.dtype.kind == "i" else np.isnan(values)


def is_complete(column: columns.Column, encoding: Encoding) -> bool:
    with quietly():  # planning has already warned about this column
        return not are_missing(encoding.to_input(column)).any()


def _warn_of_two_readings(name: str, description: str | None) -> None:
    if description is not None:
        warn(
            f"Column {name!r} held {description}. If that is wrong, write it as in `adapt`, and "
            "read the file with `dtype=str`."
        )

"""Numeric inputs as one checked array."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_nntrf.data import columns

FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Features:
    """Floats with the columns on the last axis and NaN for gaps. May share the caller's memory."""

    values: np.ndarray
    names: tuple[str, ...] | None = None
    sources: tuple[str, ...] | None = None  # the table column behind each, after an encoder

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
    if parts is None:
        features = Features(_read_array(x))
    elif not names and len(parts) == 1 and np.shape(lone := next(iter(parts.values())))[1:] > (1,):
        features = Features(_read_array(lone))  # a whole matrix under a model input's name
    else:
        parts = columns.pick(parts, names) if names else parts
        features = Features(_stack(columns.read_columns(parts)), tuple(parts))
    refuse_huge(features)
    return features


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
        "date": "hold dates or times. Turn them into numbers, such as days since a start",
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
    values = features.values
    if values.size == 0:
        return
    # These two skip NaN and allocate nothing.
    if max(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None)) > FLOAT32_MAX:
        huge = (np.abs(values) > FLOAT32_MAX).reshape(-1, values.shape[-1]).any(axis=0)
        raise ValueError(
            f"Columns {features.labels(huge)} hold infinite values or values beyond float32 "
            f"(±{FLOAT32_MAX:.1e}). Rescale them, or replace those values with NaN."
        )

"""Numeric inputs as one checked array."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_nntrf.backend import sparse
from keras_nntrf.data import columns

FLOAT32_MAX = float(np.finfo(np.float32).max)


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

"""Batches of `(x, y, weights)`. Each part is None, an array, a sparse matrix, a column, or a dict
of columns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from keras_nntrf.backend import sparse
from keras_nntrf.data import columns

Batch = tuple[Any, ...]


def read_part(given: Any, what: str) -> Any:
    """One part, in a form that can be cut and joined without losing names or types."""
    if given is None:
        return None
    if sparse.is_sparse(given):
        return sparse.to_csr(given)
    if (named := columns.named_parts(given)) is not None:
        return {name: _read_column(name, value) for name, value in named.items()}
    if columns.is_series(given):
        return columns.read_column(what, given)
    return np.atleast_1d(columns.to_array(given, what))


def _read_column(name: str, value: Any) -> columns.Column:
    column = columns.read_column(name, value)
    return dataclasses.replace(column, values=np.atleast_1d(column.values))


def arrays_in(part: Any) -> list[Any]:
    if isinstance(part, dict | tuple):
        pieces = part.values() if isinstance(part, dict) else part
        return [array for piece in pieces for array in arrays_in(piece)]
    return [] if part is None else [part.values if isinstance(part, columns.Column) else part]


def length(part: Any) -> int:
    return next((array.shape[0] for array in arrays_in(part)), 0)


def num_bytes(part: Any) -> int:
    """With narrow types counted as the float32 that they become, and sparse ones' indices too."""
    return sum(
        array.size * (max(4, array.dtype.itemsize) + 4 * sparse.is_sparse(array))
        for array in arrays_in(part)
    )


def cut(part: Any, rows: np.ndarray | slice) -> Any:
    if isinstance(part, dict):
        return {name: cut(piece, rows) for name, piece in part.items()}
    if isinstance(part, tuple):
        return tuple(cut(piece, rows) for piece in part)
    if isinstance(part, columns.Column):
        return part.take(rows)
    return None if part is None else part[rows]


def join(batches: Sequence[Batch]) -> Batch:
    if not batches:
        raise ValueError("The dataset has no rows.")
    return batches[0] if len(batches) == 1 else tuple(map(_join, zip(*batches, strict=True)))


def _join(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, dict):
        picked = [columns.pick(part, list(first)) for part in parts]
        return {name: _join([part[name] for part in picked]) for name in first}
    arrays = arrays_in(tuple(parts))
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) > 1:
        raise ValueError(f"The dataset's rows differ in shape: {columns.listing(sorted(shapes))}.")
    if any(map(sparse.is_sparse, arrays)):
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, arrays)), format="csr")
    if not isinstance(first, columns.Column):
        return np.concatenate(arrays)
    joined = columns.read_column(first.name, np.concatenate(arrays))
    return dataclasses.replace(joined, categorical=first.categorical, zone=first.zone)

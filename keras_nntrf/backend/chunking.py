"""Helpers that process rows in chunks, so that temporary arrays stay small."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.parallel import num_cores, one_blas_thread, thread_map

_CHUNK_CELLS = 2**18
_MAX_ROWS = 1024


def row_chunks(num_rows: int, width: int, cells: int = _CHUNK_CELLS) -> Iterator[slice]:
    """Yield slices of rows that hold at most `cells` values each, at `width` values per row."""
    step = max(1, cells // width)
    return (slice(start, start + step) for start in range(0, num_rows, step))


def chunks_of(x: Any, width: int = 1, cells: int = _CHUNK_CELLS) -> Iterator[slice]:
    """Yield row slices of `x`, each of about `cells` values. A row counts as `width` or more."""
    return row_chunks(x.shape[0], max(width, x.size // x.shape[0], 1), cells)


def map_rows(function: Callable[[Tensor], Tensor], x: Tensor, chunk: int) -> Tensor:
    """Apply `function` to chunks of rows, in threads for an array. A traced batch stays whole."""
    if backend.is_symbolic(x):
        return function(x)
    if not isinstance(x, np.ndarray):
        return map_chunks(backend.ops_for(x), function, x)
    parts = [x[rows] for rows in row_chunks(len(x), 1, max(chunk, 1))]
    if len(parts) <= 1:
        return function(x)
    with one_blas_thread:
        return np.concatenate(list(thread_map(function, parts, exact_threads=num_cores())))


def map_chunks(
    ops: Ops, function: Callable[[Tensor], Tensor], x: Tensor, chunk: int = _MAX_ROWS
) -> Tensor:
    """Apply `function` to at most `chunk` rows at a time, in a loop that can be exported."""
    count, chunk = x.shape[0], int(np.clip(chunk, 1, _MAX_ROWS))
    # PyTorch would unroll the loop, and so fix the number of rows.
    if backend.is_traced_by_torch(x) or (isinstance(count, int) and count <= chunk):
        return function(x)
    if not backend.is_symbolic(x):
        return ops.concatenate([function(x[rows]) for rows in row_chunks(count, 1, chunk)], 0)
    if count is not None and not isinstance(count, int):  # a JAX symbol, which cannot be compared
        return ops.map(lambda row: function(row[None])[0], x)
    size = chunk
    if count is None:
        count = ops.shape(x)[0]
        size = ops.minimum(count, chunk)

    def from_row(start: Tensor) -> Tensor:
        part = function(ops.take(x, ops.minimum(start + ops.arange(size), count - 1), axis=0))
        # LiteRT needs all steps of a loop to give one known shape.
        return ops.reshape(ops.pad(part, [[0, chunk - size], [0, 0]]), (chunk, part.shape[-1]))

    results = ops.map(from_row, ops.arange(0, ops.maximum(count, 1), chunk))
    return ops.reshape(results, (-1, results.shape[-1]))[:count]

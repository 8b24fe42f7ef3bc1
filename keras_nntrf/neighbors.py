"""Distances and nearest neighbours: in chunks inside a model, and by a tree on the host."""

from collections.abc import Callable

import keras
import numpy as np
import scipy.spatial

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor

CHUNK_CELLS = 2**21


def over_distances(
    ops: Ops, queries: Tensor, rows: Tensor, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    """`reduce` of the squared distances from queries to rows, a few queries at a time."""
    num_rows, width = rows.shape
    dtype = keras.backend.standardize_dtype(rows.dtype)
    if backend.widest_float() == "float64":
        # The fast expansion cancels digits, which only float64 can spare.
        columns = ops.transpose(ops.cast(rows, "float64"))
        norms = ops.sum(columns * columns, axis=0)
        chunk = max(1, CHUNK_CELLS // num_rows)

        def on_chunk(part: Tensor) -> Tensor:
            part = ops.cast(part, "float64")
            lengths = ops.sum(part * part, axis=1, keepdims=True)
            return reduce(ops.cast(ops.matmul(-2 * part, columns) + norms + lengths, dtype))
    else:
        columns = ops.transpose(rows)
        chunk = max(1, CHUNK_CELLS // (num_rows * width))

        def on_chunk(part: Tensor) -> Tensor:
            return reduce(ops.sum((part[:, :, None] - columns) ** 2, axis=1))

    count = queries.shape[0]
    if count is not None and count <= chunk:
        return on_chunk(queries)
    if count is None:
        count = ops.shape(queries)[0]
        size = ops.maximum(ops.minimum(count, chunk), 1)
        padding = ops.maximum((count + size - 1) // size, 1) * size - count
    else:
        size, padding = chunk, -count % chunk
    padded = ops.concatenate([queries, ops.zeros((padding, width), dtype)], 0)
    results = ops.map(on_chunk, ops.reshape(padded, (-1, size, width)))
    return ops.reshape(results, (-1, results.shape[-1]))[:count]


def nearest(rows: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """The indices of each query's `k` nearest rows. Of equal rows, earlier ones come first."""
    rows, queries = rows.astype(np.float64), queries.astype(np.float64)
    # A tree cannot split equal rows, and saturated sigmoids make many: it gets one of each.
    mixed = (rows * np.sqrt(np.arange(2, rows.shape[1] + 2) * np.pi)).sum(axis=1)
    order = np.argsort(mixed, kind="stable")
    starts = np.flatnonzero(np.diff(mixed[order], prepend=-np.inf))
    distinct = rows[order[starts]]
    # Learned outputs are correlated. Along their principal axes the tree's boxes are tight.
    centered = distinct - distinct.mean(axis=0)
    axes = np.linalg.eigh(np.einsum("ij,ik->jk", centered, centered))[1][:, ::-1]
    tree = scipy.spatial.KDTree(product(distinct, axes), leafsize=32, balanced_tree=False)
    found = tree.query(product(queries, axes), min(k, len(distinct)))[1].reshape(len(queries), -1)
    if len(distinct) == len(rows):
        return order[found]
    copies = np.diff(starts, append=len(rows))[found]
    ends = copies.cumsum(axis=1)
    places = np.empty((len(queries), k), int)
    each = np.arange(len(queries))
    for rank in range(k):
        group = (ends <= rank).sum(axis=1)
        places[:, rank] = starts[found[each, group]] + rank - (ends - copies)[each, group]
    return order[places]


def product(x: np.ndarray, axes: np.ndarray) -> np.ndarray:
    # Not `@`: BLAS's own threads would spin against those that run the other folds.
    return np.einsum("ij,jk->ik", x, axes, optimize=False)

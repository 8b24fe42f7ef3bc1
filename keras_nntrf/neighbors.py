"""Distances and nearest neighbours: in chunks inside a model, and by a tree on the host."""

import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import scipy.spatial

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.targets import Classes, Targets

CHUNK_CELLS = 2**21
_ROWS_IN_CACHE = 5000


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
    # A tree cannot split equal rows, and saturated sigmoids make many: it gets one of each.
    as_bytes = np.ascontiguousarray(rows + 0.0).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
    _, groups, counts = np.unique(as_bytes, return_inverse=True, return_counts=True)
    order, starts = np.argsort(groups, kind="stable"), counts.cumsum() - counts
    distinct = rows[order[starts]].astype(np.float64)
    # Learned outputs are correlated. Along their principal axes the tree's boxes are tight.
    centered = distinct - distinct.mean(axis=0)
    axes = np.linalg.eigh(centered.T @ centered)[1][:, ::-1]
    found = _query(distinct @ axes, queries @ axes, min(k, len(distinct)))
    if len(distinct) == len(rows):
        return order[found]
    copies = counts[found]
    ends = copies.cumsum(axis=1)
    places = np.empty((len(queries), k), int)
    each = np.arange(len(queries))
    for rank in range(k):
        group = (ends <= rank).sum(axis=1)
        places[:, rank] = starts[found[each, group]] + rank - (ends - copies)[each, group]
    return order[places]


def _query(rows: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    build = functools.partial(scipy.spatial.KDTree, balanced_tree=False)
    if len(rows) < _ROWS_IN_CACHE:
        return np.reshape(build(rows, leafsize=32).query(queries, k)[1], (-1, k))
    # With nearby points next to each other in memory, the search takes under half the time.
    row_order, query_order = (build(part, leafsize=256).indices for part in (rows, queries))
    found = np.empty((len(queries), k), int)
    tree = build(rows[row_order], leafsize=16)
    found[query_order] = tree.query(queries[query_order], k)[1].reshape(-1, k)
    return row_order[found]


def votes(
    targets: Targets, row_weights: np.ndarray, found: np.ndarray, ks: Sequence[int]
) -> Iterator[np.ndarray]:
    """For each of the rising `ks`, the weighted mean target of the first k rows in `found`."""
    totals, mass = np.zeros((len(found), targets.width)), np.zeros((len(found), 1))
    for k, neighbor in enumerate(found.T, start=1):
        weight = row_weights[neighbor]
        mass[:, 0] += weight
        if isinstance(targets, Classes):
            totals[np.arange(len(found)), targets.values[neighbor]] += weight
        else:
            totals += targets.values[neighbor] * weight[:, None]
        if k in ks:
            yield totals / mass

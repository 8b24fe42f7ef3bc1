"""The CPU engines, which compute a network's loss and gradient, for rows in memory.

They lay the standardised rows out in blocks that fit the cache, and hand those to `fused.py`.
"""

import functools
import math

import numpy as np

from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.parallel import blas_is_quick_on_small_matrices, thread_map
from keras_nntrf.backend.sparse import Standardized
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.methods.network import fused
from keras_nntrf.methods.network.architecture import Network, Scalings

_VECTOR = 16  # float32 numbers in the widest register, and in a cache line
_WORK_PER_SEGMENT = 2**24  # rows x parameters: a few milliseconds, which pay for a thread
_SMALL_PRODUCT = 1200  # the largest result that OpenBLAS computes without copying its inputs
_LARGE_LAYER = 64  # units and inputs from which BLAS keeps up with our own loops
_MIN_SEGMENTS, _MAX_SEGMENTS = 4, 64


def _aligned(*shape: int) -> np.ndarray:
    """Allocate a float32 array that starts on a cache line, which speeds products up by a fifth."""
    size = math.prod(shape)
    memory = np.empty(size + _VECTOR, np.float32)
    start = -memory.ctypes.data // 4 % _VECTOR
    return memory[start : start + size].reshape(shape)


def _block_size(num_rows: int, num_features: int) -> int:
    """Choose the rows per block: enough to pay its fixed costs, and few enough for the cache."""
    limit = 512 if num_features < 16 else 256 if num_features < 100 else 128
    num_blocks = -(-num_rows // limit)
    return -(-num_rows // (num_blocks * _VECTOR)) * _VECTOR


def _as_blocks(values: np.ndarray, block_size: int) -> np.ndarray:
    padded = np.zeros((len(values) + -len(values) % block_size, values.shape[1]), np.float32)
    padded[: len(values)] = values
    return padded.reshape(-1, block_size, values.shape[1]).transpose(0, 2, 1).copy()


def _standardized_blocks(x: np.ndarray, scaling: Scaling, block_size: int) -> np.ndarray:
    """Standardise `x` into `(blocks, columns + 1, block_size)`, with a last row of ones."""
    num_features = x.shape[1]
    blocks = _aligned(-(-len(x) // block_size), num_features + 1, block_size)
    blocks[:, num_features] = 1
    center = scaling.center.astype(np.float32)
    shift, fill = scaling.apply(np.array([center, scaling.fill]))
    # Float64 is centred before it is narrowed, so that a large offset costs no digits.
    is_double = x.dtype == np.float64
    terms = [center * (not is_double), scaling.varies / scaling.scale, shift, fill]
    by_column = np.column_stack(terms).astype(np.float32)
    for part in row_chunks(len(blocks), num_features * block_size):
        rows = x[part.start * block_size : part.stop * block_size]
        rows = np.ascontiguousarray(rows - center if is_double else rows, np.float32)
        fused.standardize_into_blocks(rows, by_column, blocks[part])
    return blocks


def _uses_blas(units: int, width: int) -> bool:
    """Tell whether a layer should use BLAS, whose copying can triple a small product's time."""
    return min(units, width) >= _LARGE_LAYER or blas_is_quick_on_small_matrices()


def _job(
    network: Network, x: np.ndarray, y: np.ndarray, row_weights: np.ndarray, are_sums: bool
) -> fused.Job:
    layers, start, top = [], 0, 0
    for (units, width), activation in zip(network.shapes, network.activations, strict=True):
        layers.append((start, units, width, top, activation == "sigmoid", _uses_blas(units, width)))
        start, top = start + units * width, top + units + 1
    activations, deltas = _aligned(2, top, x.shape[2])
    activations.fill(1)
    spare = _aligned(max(_SMALL_PRODUCT, _VECTOR * max(units for units, _ in network.shapes)))
    described = np.array(layers, fused.LAYER), fused.LOSSES.index(network.loss)
    return fused.Job(x, y, row_weights, *described, activations, deltas, spare, are_sums)


def _outputs_and_weights(
    table: Table, scalings: Scalings, block_size: int
) -> tuple[np.ndarray, ...]:
    """Return the targets and the row weights in blocks. Padding rows have weight 0."""
    row_weights = _as_blocks(table.weights[:, None], block_size).reshape(-1, block_size)
    return _as_blocks(scalings.wanted_outputs(table), block_size), row_weights


class ProcessorEngine:
    """A CPU engine for a network's loss and gradient, on dense rows in cache-sized blocks."""

    def __init__(self, table: Table, scalings: Scalings, threaded: bool = True) -> None:
        block_size = _block_size(*table.x.shape)
        self._x = _standardized_blocks(table.x, scalings.inputs, block_size)
        self._y, self._row_weights = _outputs_and_weights(table, scalings, block_size)
        self._threaded = threaded

    def _segments(self, network: Network) -> list[slice]:
        """Split the blocks of rows into threads' tasks, alike on any CPU so that sums reproduce."""
        num_blocks, work = len(self._x), self._row_weights.size * network.num_parameters
        count = min(work // _WORK_PER_SEGMENT, num_blocks, _MAX_SEGMENTS)
        step = -(-num_blocks // count) if count >= _MIN_SEGMENTS and self._threaded else num_blocks
        return [slice(first, first + step) for first in range(0, num_blocks, step)]

    def _job(self, network: Network, blocks: slice) -> fused.Job:
        return _job(network, self._x[blocks], self._y[blocks], self._row_weights[blocks], False)

    def compiled_job(self, network: Network) -> fused.Job | None:
        return self._job(network, slice(None)) if len(self._segments(network)) == 1 else None

    def evaluate(self, network: Network, points: np.ndarray) -> np.ndarray:
        def on_segment(blocks: slice) -> np.ndarray:
            totals = np.zeros((len(points), 1 + points.shape[1]))
            fused.evaluate(self._job(network, blocks), points, totals)
            return totals

        return functools.reduce(np.add, thread_map(on_segment, self._segments(network)))


class SparseEngine:
    """A CPU engine for a network's loss and gradient on sparse rows, with SciPy's products."""

    def __init__(self, table: Table, scalings: Scalings, threaded: bool = True) -> None:
        x = scalings.inputs.apply(table.x)
        self._x = Standardized(
            *(a.astype(np.float32, copy=False) for a in (x.matrix, x.center, x.factor))
        )
        self._num_rows, self._block_size = len(table), _block_size(len(table), table.x.shape[1])
        self._y, self._row_weights = _outputs_and_weights(table, scalings, self._block_size)
        self._map = thread_map if threaded else map

    def compiled_job(self, network: Network) -> None:
        return None

    def evaluate(self, network: Network, points: np.ndarray) -> np.ndarray:
        totals, (units, width) = np.zeros((len(points), 1 + points.shape[1])), network.shapes[0]

        def on_point(run: int) -> None:
            first_layer = points[run, : units * width].reshape(units, width)
            kernel, bias = np.ascontiguousarray(first_layer[:, :-1].T), first_layer[:, -1]
            blocks = _as_blocks(self._x @ kernel + bias, self._block_size)
            job = _job(network, blocks, self._y, self._row_weights, are_sums=True)
            fused.evaluate(job, points[run : run + 1], totals[run : run + 1])
            deltas = blocks.transpose(0, 2, 1).reshape(-1, units)[: self._num_rows].T
            gradient = totals[run, 1 : 1 + units * width].reshape(units, width)
            gradient[:, :-1], gradient[:, -1] = deltas @ self._x, deltas.sum(axis=1)

        list(self._map(on_point, list(range(len(points)))))
        return totals

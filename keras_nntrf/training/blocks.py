"""Training rows in the layout of the compiled objective."""

import collections
import threading
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data.pieces import row_chunks
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.training.network import Network
from keras_nntrf.training.problem import Problem

_CELLS_IN_CACHE = 2**16

# Buffer lengths handed out so far. Reusing one avoids a compilation and cannot change a result,
# because blocks past `used` are never read.
_capacities: dict[Network, set[int]] = collections.defaultdict(set)
_lock = threading.Lock()


class Blocks(NamedTuple):
    """Arrays of shape (blocks, columns, rows per block). Padding rows have zero weight."""

    x: Tensor  # the last column is 1, for the bias
    y: Tensor
    weights: Tensor
    used: Tensor


def rows_per_block(network: Network) -> int:
    """Enough to pay for a block's fixed costs, few enough to stay in the processor's cache."""
    if backend.has_accelerator():
        return 8192
    return 1024 if network.num_parameters < 160 else 256 if network.num_parameters < 512 else 128


def reserve(network: Network, num_rows: int) -> int:
    """The number of blocks in the buffer for that many rows. Fewer rows can then share it."""
    used = -(-num_rows // rows_per_block(network))
    with _lock:
        fitting = [known for known in _capacities[network] if used <= known <= 2 * used + 8]
        capacity = min(fitting, default=used + used // 4 + 2)
        _capacities[network].add(capacity)
    return capacity


def _laid_out(
    values: np.ndarray, size: int, capacity: int, scaling: Scaling | None = None
) -> Tensor:
    """Rows as blocks. With a scaling they are the inputs, and get their column of ones."""
    used, width = -(-len(values) // size), values.shape[1]
    buffer = np.zeros((capacity, width + (scaling is not None), size), np.float32)
    buffer[:used, width:] = 1
    for blocks in row_chunks(used, width * size, _CELLS_IN_CACHE):
        rows = values[blocks.start * size : blocks.stop * size]
        rows = rows if scaling is None else scaling.apply(rows)
        if len(rows) % size:
            rows = np.pad(rows, [(0, -len(rows) % size), (0, 0)])
        turned = rows.reshape(-1, size, width).transpose(0, 2, 1)
        buffer[blocks.start : blocks.start + len(turned), :width] = turned
    return ops.convert_to_tensor(buffer)


def to_blocks(problem: Problem, table: Table) -> Blocks:
    """The problem's rows, standardised."""
    size, capacity = rows_per_block(problem.frame), reserve(problem.frame, len(table.x))
    return Blocks(
        _laid_out(table.x, size, capacity, problem.scaling),
        _laid_out(problem.outputs_for(table), size, capacity),
        _laid_out(table.weights[:, None], size, capacity),
        ops.convert_to_tensor(np.int32(-(-len(table.x) // size))),
    )

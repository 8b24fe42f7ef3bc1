"""One pass over a stream: the loss and gradient of all runs, summed over this worker's chunks."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.programs import compiled_per_shape
from keras_nntrf.backend.team import on_device
from keras_nntrf.data.pieces import side_by_side
from keras_nntrf.data.stream import Stream
from keras_nntrf.data.table import Table
from keras_nntrf.training import objective
from keras_nntrf.training.blocks import Blocks, reserve, rows_per_block
from keras_nntrf.training.network import Network
from keras_nntrf.training.problem import Problem
from keras_nntrf.training.runs import stack_size

_CELLS_PER_SLAB = 2**17  # stays in the processor's cache while every run reads it


class RawChunk(NamedTuple):
    """Padded rows. Standardising them in NumPy on every pass would cost more than the training."""

    x: Tensor
    y: Tensor
    weights: Tensor
    terms: Tensor  # rows for `(x - center) * factor + shift`, and the value of a gap
    used: Tensor  # blocks


def _blocks_per_slab(network: Network) -> int:
    return max(1, _CELLS_PER_SLAB // (rows_per_block(network) * network.widths[0]))


def _to_raw(problem: Problem, chunk: Table, room: int) -> RawChunk:
    """The chunk in a buffer for `room` rows, so that all chunks share one program."""
    network, scaling, count = problem.frame, problem.scaling, len(chunk.x)
    size, slab = rows_per_block(network), _blocks_per_slab(network)
    length = -(-reserve(network, max(room, count)) // slab) * slab * size

    def padded(values: np.ndarray, filler: float, less: np.ndarray | None = None) -> Tensor:
        buffer = backend.empty_matrix(length, values.shape[1])
        if less is None:
            buffer[:count] = values
        else:
            np.subtract(values, less, out=buffer[:count])
        buffer[count : count + size] = filler
        return backend.adopt(buffer)

    center = scaling.center.astype(np.float32)
    # Float64 is centred before it is narrowed, so that a large offset costs no digits.
    double = chunk.x.dtype == np.float64
    shift, gap = scaling.apply(np.array([center, scaling.mean]))
    terms = [center * (not double), scaling.varies / scaling.scale, shift, gap]
    return RawChunk(
        padded(chunk.x, np.nan, center if double else None),
        padded(problem.outputs_for(chunk), 0),
        padded(chunk.weights[:, None], 0),
        ops.convert_to_tensor(np.array(terms, np.float32)),
        ops.convert_to_tensor(np.int32(-(-count // size))),
    )


@compiled_per_shape
def _kernel(network: Network, shape: tuple[int, ...], length: int) -> Callable[..., Tensor]:
    size, slab = rows_per_block(network), _blocks_per_slab(network)

    def blocks_at(raw: RawChunk, index: Tensor) -> Blocks:
        x, y, weights = (ops.reshape(a, (-1, slab, size, a.shape[1]))[index] for a in raw[:3])
        center, factor, shift, gap = ops.unstack(raw.terms)
        x = ops.where(ops.isnan(x), gap, (x - center) * factor + shift)
        x, y, weights = (ops.swapaxes(a, 1, 2) for a in (x, y, weights))
        x = ops.concatenate([x, ops.ones((slab, 1, size), "float32")], axis=1)
        return Blocks(x, y, weights, ops.minimum(slab, raw.used - index * slab))

    def sums(raw: RawChunk, points: Tensor, count: Tensor) -> Tensor:
        """For the first `count` stacks of `points`, the loss followed by the gradient."""
        zero = ops.zeros((), "int32")

        def add_slab(index: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
            blocks = blocks_at(raw, index)

            def add_stack(stack: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
                total = totals[stack] + objective.data_terms(network, blocks, points[stack])
                corner = ops.stack([stack, *[zero] * (len(shape) - 1)])
                return stack + 1, ops.slice_update(totals, corner, total[None])

            return index + 1, ops.while_loop(lambda i, _: i < count, add_stack, (zero, totals))[1]

        totals = ops.zeros((*shape[:-1], 1 + shape[-1]), "float32")
        return ops.while_loop(lambda i, _: i * slab < raw.used, add_slab, (zero, totals))[1]

    return sums


class Passes:
    """Deals the chunks to the worker's devices, which keep them if they fit the budget."""

    def __init__(self, problem: Problem, stream: Stream, num_runs: int) -> None:
        self._problem, self._stream = problem, stream
        stack = stack_size(problem.frame, num_runs, threaded=False)  # the chunks have the threads
        # Always the same stacks, so that a run's rounding does not depend on the others.
        self._stacks = np.resize(np.arange(num_runs), (-(-num_runs // stack), stack))
        self._held: list[tuple[str | None, RawChunk]] | None = None

    def _placed(self, index: int, chunk: Table) -> tuple[str | None, RawChunk]:
        devices = self._stream.team.devices
        with on_device(device := devices[index % len(devices)]):
            raw = _to_raw(self._problem, chunk, self._stream.chunk_rows)
            # A copy goes to the device once, not on every pass.
            return device, RawChunk(*map(ops.copy, raw)) if self._stream.shard.fits else raw

    def _each_chunk(self, function: Callable[..., Any]) -> Iterator[Any]:
        stream = self._stream
        if not stream.shard.fits:
            return stream.map(lambda index, chunk: function(*self._placed(index, chunk)))
        if self._held is None:
            self._held = list(stream.map(self._placed))
        return side_by_side(lambda _, held: function(*held), self._held, len(stream.team.devices))

    def at(self, points: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """A row per run with its loss and gradient, without decay. Zeros if it is not wanted."""
        needed = wanted[self._stacks].any(axis=1)
        stacks = self._stacks[np.argsort(~needed, kind="stable")]
        stacks = stacks[:, 0] if stacks.shape[1] == 1 else stacks
        stacked, count = points[stacks], np.int32(needed.sum())

        def on_chunk(device: str | None, raw: RawChunk) -> np.ndarray:
            kernel = _kernel(self._problem.frame, stacked.shape, raw.x.shape[0])
            with on_device(device):
                return np.asarray(kernel(raw, stacked, count))

        totals = np.zeros((len(points), 1 + points.shape[1]))
        totals[stacks] = sum(self._each_chunk(on_chunk), totals[stacks])
        return np.where(wanted[:, None], totals, 0)

"""Engines, which give a network's loss and gradient on some rows, and the choice between them.

Rows in memory go to the processor's compiled code or, if the work is large, to a GPU, where the
backend differentiates the loss. The engine of a stream adds up those of its chunks and workers.
"""

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from keras import ops

from keras_nntrf.backend import Tensor, compiling
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.compiling import Device, compile_with_gradient, on_device
from keras_nntrf.backend.parallel import thread_map
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table
from keras_nntrf.methods.network.architecture import Network, Scalings


class Engine(Protocol):
    """An object that holds training rows, and computes a network's loss and gradient on them."""

    def evaluate(self, network: Network, points: np.ndarray) -> np.ndarray:
        """Return a network's loss and gradient, `(points, 1 + parameters)`, per weight vector."""

    def compiled_job(self, network: Network) -> Any:
        """Return the rows and buffers for training wholly in Numba, or None for large data."""


_CELLS_PER_CALL, _MAX_ROWS_PER_CALL = 2**26, 2**20


@functools.lru_cache(maxsize=8)
def _program(network: Network) -> Callable[..., tuple[Tensor, Tensor]]:
    return compile_with_gradient(network.summed_loss)


def _padded(values: np.ndarray) -> Tensor:
    """Add up to an eighth more rows, of zeros, so that similar lengths share a compiled program."""
    step = 2 ** max(len(values).bit_length() - 4, 0)
    padding = [(0, -len(values) % step), (0, 0)]
    # The copy is made on the device, and stays there.
    return ops.copy(ops.convert_to_tensor(np.pad(values.astype(np.float32), padding)))


class AcceleratorEngine:
    """An engine for a network's loss and gradient on a GPU, by automatic differentiation."""

    def __init__(self, table: Table, scalings: Scalings, device: Device) -> None:
        self._device, self._parts = device, []
        width = max(table.x.shape[1], _CELLS_PER_CALL // _MAX_ROWS_PER_CALL)
        with on_device(device):
            for part in map(table.take, row_chunks(len(table), width, _CELLS_PER_CALL)):
                x, y = scalings.inputs.apply(part.x), scalings.wanted_outputs(part)
                self._parts.append([_padded(x), _padded(y), _padded(part.weights[:, None])])

    def compiled_job(self, network: Network) -> None:
        return None

    def evaluate(self, network: Network, points: np.ndarray) -> np.ndarray:
        program, totals = _program(network), np.zeros((len(points), 1 + points.shape[1]))
        with on_device(self._device):
            # All calls are made before any result is awaited, which keeps the device busy.
            results = [
                (run, program(point, *part))
                for run, point in enumerate(map(ops.convert_to_tensor, points))
                for part in self._parts
            ]
        for run, (loss, gradient) in results:
            totals[run] += np.append(loss, gradient)
        return totals


class SummedEngine:
    """An engine for a network's loss and gradient, summed over a stream's chunks and workers.

    Every worker runs the solver, whose arithmetic is the same on any processor.
    """

    def __init__(self, stream: Stream, for_chunk: Callable[[int, Table], Engine]) -> None:
        self._stream, self._for_chunk = stream, for_chunk
        self._kept: list[Engine] | None = None

    def compiled_job(self, network: Network) -> None:
        return None

    def _on_each_chunk(self, function: Callable[[Engine], np.ndarray]) -> Iterator[np.ndarray]:
        stream = self._stream
        if not stream.shard.fits:
            return stream.map(lambda index, chunk: function(self._for_chunk(index, chunk)))
        if self._kept is None:
            self._kept = list(stream.map(self._for_chunk))
        return thread_map(function, self._kept, len(stream.team.devices))

    def evaluate(self, network: Network, points: np.ndarray) -> np.ndarray:
        team, checksum = self._stream.team, zlib.crc32(points.tobytes())
        zeros = np.zeros((len(points), 1 + points.shape[1]))

        def on_this_worker() -> np.ndarray:
            parts = self._on_each_chunk(lambda engine: engine.evaluate(network, points))
            return np.append(sum(parts, zeros), checksum)

        packed = team.sum(on_this_worker, zeros.size + 1)
        if packed[-1] != checksum * team.size:
            raise RuntimeError("The workers' weights differ. Install the same versions on all.")
        return packed[:-1].reshape(zeros.shape)


# A GPU pays off only above these amounts of work, in rows x parameters. They match the cost of a
# call to the device, about a millisecond, and that of compiling for it, about ten seconds.
MIN_WORK_PER_CALL, MIN_WORK = 5e6, 5e10


class Engines:
    """The CPU and GPU engines for networks' losses on one set of rows, each made on first use."""

    def __init__(self, rows: Rows, scalings: Scalings) -> None:
        self._rows, self._scalings = rows, scalings
        # Looked up here, since other threads do not see the caller's device scope.
        self._accelerators = [compiling.accelerator_in_use(d) for d in rows.team.devices]
        self._made: dict[bool, Engine] = {}

    def choose(self, network: Network, evaluations: int) -> Engine:
        work = self._rows.summary.num_rows * network.num_parameters
        is_large = work >= MIN_WORK_PER_CALL and work * evaluations >= MIN_WORK
        is_sparse = self._rows.prototype.is_sparse
        accelerated = is_large and not is_sparse and None not in self._accelerators
        if accelerated not in self._made:
            self._made[accelerated] = self._make(accelerated)
        return self._made[accelerated]

    def _make(self, accelerated: bool) -> Engine:
        from keras_nntrf.methods.network import processor  # imports Numba

        rows, scalings, devices = self._rows, self._scalings, self._accelerators

        def for_chunk(index: int, chunk: Table) -> Engine:
            if accelerated:
                return AcceleratorEngine(chunk, scalings, devices[index % len(devices)])
            kind = processor.SparseEngine if chunk.is_sparse else processor.ProcessorEngine
            return kind(chunk, scalings, threaded=chunk is rows)

        return SummedEngine(rows, for_chunk) if isinstance(rows, Stream) else for_chunk(0, rows)

"""The engine for rows in memory, on a GPU. The backend differentiates the method's own loss."""

import functools
from collections.abc import Callable

import numpy as np
from keras import ops

from keras_nntrf.backend import Tensor
from keras_nntrf.backend.programs import Device, compile_with_gradient, on_device
from keras_nntrf.data.pieces import row_chunks
from keras_nntrf.data.table import Table
from keras_nntrf.engines.interface import Architecture, Units

_CELLS_PER_CALL, _MAX_ROWS_PER_CALL = 2**26, 2**20


@functools.lru_cache(maxsize=8)
def _program(network: Architecture) -> Callable[..., tuple[Tensor, Tensor]]:
    return compile_with_gradient(network.summed_loss)


def _padded(values: np.ndarray) -> Tensor:
    """With up to an eighth more rows, of zeros, so that similar lengths share a program."""
    step = 2 ** max(len(values).bit_length() - 4, 0)
    padding = [(0, -len(values) % step), (0, 0)]
    # The copy is made on the device, and stays there.
    return ops.copy(ops.convert_to_tensor(np.pad(values.astype(np.float32), padding)))


class AcceleratorEngine:
    """Keeps the standardised rows on the device."""

    def __init__(self, table: Table, units: Units, device: Device) -> None:
        self._device, self._parts = device, []
        width = max(table.x.shape[1], _CELLS_PER_CALL // _MAX_ROWS_PER_CALL)
        with on_device(device):
            for part in map(table.take, row_chunks(len(table), width, _CELLS_PER_CALL)):
                x, y = units.inputs.apply(part.x), units.wanted_outputs(part)
                self._parts.append([_padded(x), _padded(y), _padded(part.weights[:, None])])

    def compiled_job(self, network: Architecture) -> None:
        return None

    def evaluate(self, network: Architecture, points: np.ndarray) -> np.ndarray:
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

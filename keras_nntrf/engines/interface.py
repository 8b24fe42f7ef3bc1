"""What an engine takes and gives."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np

from keras_nntrf.backend import Tensor
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table


class Architecture(Hashable, Protocol):
    """What engines read of a `Network`."""

    @property
    def shapes(self) -> list[tuple[int, int]]: ...

    @property
    def activations(self) -> list[str]: ...

    @property
    def loss(self) -> str: ...

    @property
    def num_parameters(self) -> int: ...

    def summed_loss(
        self, parameters: Tensor, x: Tensor, y: Tensor, row_weights: Tensor
    ) -> Tensor: ...


@dataclasses.dataclass(frozen=True)
class Units:
    """How raw rows become a network's inputs, and the outputs that it should give."""

    inputs: Scaling
    outputs: Scaling | None = None  # only numbers are scaled

    def wanted_outputs(self, table: Table) -> np.ndarray:
        """A column of class indices, or standardised numbers. Without targets, the inputs."""
        values = table.x if table.targets is None else table.y.values.reshape(len(table), -1)
        return values if self.outputs is None else self.outputs.apply(values)


class Engine(Protocol):
    """Holds training rows."""

    def evaluate(self, network: Architecture, points: np.ndarray) -> np.ndarray:
        """For each row of float32 parameters, the summed loss followed by its gradient."""

    def compiled_job(self, network: Architecture) -> Any:
        """For small work, a job with which compiled code can evaluate by itself. Otherwise None."""

"""What a network is trained on."""

import dataclasses

import numpy as np

from keras_nntrf.data.statistics import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.training.network import Network


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network with its rows. `y` holds class indices, or targets after `target_scaling`."""

    network: Network
    table: Table
    scaling: Scaling
    y: np.ndarray
    classes: np.ndarray | None = None
    target_scaling: Scaling | None = None
    frame_size: int | None = None

    @property
    def frame(self) -> Network:
        """The network whose program does the training. A wider one may be compiled already."""
        return self.network if self.frame_size is None else self.network.resized(self.frame_size)

    @classmethod
    def supervised(
        cls, table: Table, size: int, standardize: bool, frame_size: int | None = None
    ) -> "Problem":
        """The paper's three-layer network for the table's targets."""
        targets = table.y
        network = Network.three_layer(table.x.shape[1], size, targets.width, targets.task)
        scaling = Scaling.of(table, standardize)
        if targets.classes is not None:
            return cls(
                network, table, scaling, targets.values, targets.classes, frame_size=frame_size
            )
        target_scaling = Scaling.measure(targets.values, table.weights)
        y = target_scaling.apply(targets.values)
        return cls(network, table, scaling, y, target_scaling=target_scaling, frame_size=frame_size)

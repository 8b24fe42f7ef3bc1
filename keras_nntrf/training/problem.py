"""What a network is trained on."""

import dataclasses
from typing import Any

import numpy as np

from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.training.network import Network


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network with its rows. Where these have no targets, it learns to reproduce them."""

    network: Network
    rows: Rows
    scaling: Scaling
    target_scaling: Scaling | None = None  # None for classes
    frame_size: int | None = None

    @classmethod
    def supervised(
        cls, rows: Rows, size: int, standardize: bool, frame_size: int | None = None
    ) -> "Problem":
        """The paper's three-layer network for the rows' targets."""
        targets, moments = rows.head.y, rows.summary.targets
        network = Network.three_layer(rows.head.x.shape[1], size, targets.width, targets.task)
        units = Scaling.from_moments(moments) if moments and targets.classes is None else None
        return cls(network, rows, Scaling.of(rows, standardize), units, frame_size)

    @property
    def frame(self) -> Network:
        """The network whose program does the training. A wider one may be compiled already."""
        return self.network if self.frame_size is None else self.network.resized(self.frame_size)

    @property
    def classes(self) -> np.ndarray | None:
        return None if self.target_scaling else self.rows.head.y.classes

    def describe(self) -> dict[str, Any]:
        """The settings that decide the training, by the names that users know."""
        return {
            "size": self.network.widths,
            "task": self.network.loss,
            # A scaling that only centres counts as standardising, with scales of 1.
            "standardize": [self.scaling.standardize, bool((self.scaling.scale != 1).any())],
        }

    def outputs_for(self, chunk: Table) -> np.ndarray:
        """What the network should give: a column of class indices, or standardised targets."""
        if self.target_scaling is None:
            return chunk.y.values[:, None]
        return self.target_scaling.apply(chunk.x if chunk.targets is None else chunk.y.values)

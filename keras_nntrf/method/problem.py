"""What a network is trained on."""

import dataclasses

from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.streaming.stream import Rows
from keras_nntrf.data.targets import Numbers
from keras_nntrf.engines.choice import Engines
from keras_nntrf.engines.interface import Units
from keras_nntrf.method.network import Network


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network with its rows. Where these have no targets, it learns to reproduce them."""

    network: Network
    rows: Rows
    units: Units
    engines: Engines

    @classmethod
    def of(cls, network: Network, rows: Rows, units: Units) -> "Problem":
        return cls(network, rows, units, Engines(rows, units))

    @classmethod
    def supervised(cls, rows: Rows, size: int, standardize: bool) -> "Problem":
        """The paper's three-layer network for the rows' targets."""
        targets, target_scaling = rows.layout.y, None
        network = Network.three_layer(rows.layout.x.shape[1], size, targets.width, targets.task)
        if isinstance(targets, Numbers) and rows.summary.targets:
            target_scaling = Scaling.from_moments(rows.summary.targets)
        return cls.of(network, rows, Units(Scaling.for_network(rows, standardize), target_scaling))

    @property
    def scaling(self) -> Scaling:
        return self.units.inputs

    def with_hidden(self, *widths: int, linear: tuple[int, ...] = ()) -> "Problem":
        """The same rows for a network with other hidden layers."""
        inputs, *_, outputs = self.network.widths
        network = Network((inputs, *widths, outputs), self.network.loss, linear)
        return dataclasses.replace(self, network=network)

"""The auto-associative network."""

from typing import Any

import keras

from keras_nntrf import settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.scaling import Scaling, standardized
from keras_nntrf.data.streaming.stream import Rows
from keras_nntrf.engines.interface import Units
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.dense import dense, network_shapes, network_weights
from keras_nntrf.layers.invertible import Invertible
from keras_nntrf.layers.schema import Learned, Schema
from keras_nntrf.layers.trained import TrainedLayer
from keras_nntrf.method.network import LayerWeights, Network
from keras_nntrf.method.problem import Problem
from keras_nntrf.observers.watching import Watching


@keras.saving.register_keras_serializable(package="keras_nntrf")
class AutoAssociativeLayer(TrainedLayer, Invertible):
    """The middle layer of a network that is trained to reproduce its inputs. It needs no labels.

    With one sigmoid hidden layer, the network can do no better than PCA. With `hidden_size`, a
    linear middle layer sits between two sigmoid ones, and can follow curves.

    Args:
        size: The number of outputs. None is the number of columns, up to 10.
        hidden_size: The width of the two further layers of the five-layer form.
        iterations, restarts, decay, seed: As in `NNTrfLayer`.
        standardize: Whether to bring each column to variance 1, so that all count the same.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, _ = nntrf.datasets.make_doughnut(200, num_noise=2, seed=0)
    >>> layer = nntrf.AutoAssociativeLayer(2, seed=0)
    >>> layer.adapt(x, verbose=0)
    >>> tuple(layer.inverse(layer(x)).shape)
    (200, 4)
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        hidden_size: int | None = None,
        iterations: int = 200,
        restarts: int = 5,
        decay: float | str = 0.0,
        standardize: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(iterations, restarts, decay, seed, **kwargs)
        self.size = settings.optional_count("size", size)
        self.hidden_size = settings.optional_count("hidden_size", hidden_size)
        self.standardize = settings.flag("standardize", standardize)

    def get_settings(self) -> dict[str, Any]:
        return {
            **self._attributes("size", "hidden_size", "standardize"),
            **vars(self._training_settings()),
        }

    def _network(self, width: int) -> Network:
        size, hidden = settings.resolve_size(self.size, width), self.hidden_size
        if hidden is None:
            return Network((width, size, width), "squared")
        return Network((width, hidden, size, hidden, width), "squared", linear=(1,))

    def _plan(self, num_features: int) -> Schema | None:
        size = settings.resolve_size(self.size, num_features)
        return Schema(num_features, size, network_shapes(self._network(num_features)))

    def _learn(self, rows: Rows, watching: Watching, /) -> Learned:
        scaling = Scaling.centered(rows, self.standardize)
        if not scaling.varies.any():
            raise ValueError("Every column of `x` is constant, so there is nothing to learn.")
        network = self._network(rows.layout.x.shape[1])
        problem = Problem.of(network, rows, Units(scaling, scaling))
        layers, metadata = self._train(problem, watching)
        # A constant column comes back exactly, not as the network's guess at zero.
        layers[-1] = LayerWeights(*(part * scaling.varies for part in layers[-1]))
        weights = network_weights(scaling, layers, self.variable_dtype)
        return Learned(network.widths[len(layers) // 2], weights, metadata)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        encoder = ["sigmoid"] if self.hidden_size is None else ["sigmoid", "linear"]
        return dense(weights, standardized(ops, weights, x), *encoder)

    def _reconstruct(self, ops: Ops, weights: Weights, z: Tensor) -> Tensor:
        decoder = ["linear"] if self.hidden_size is None else ["sigmoid", "linear"]
        return dense(weights, z, *decoder, first=len(decoder))

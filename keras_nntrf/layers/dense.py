"""A trained network's dense layers as a frozen layer's weights."""

from collections.abc import Sequence

import numpy as np

from keras_nntrf.backend import Tensor
from keras_nntrf.data.scaling import Scaling, scaling_shapes
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.schema import Shapes
from keras_nntrf.method.network import LayerWeights, Network, forward


def _names(index: int) -> tuple[str, str]:
    suffix = f"_{index + 1}" if index else ""
    return f"kernel{suffix}", f"bias{suffix}"


def network_shapes(network: Network) -> Shapes:
    shapes = scaling_shapes(network.widths[0])
    for index, (units, row) in enumerate(network.shapes):
        shapes |= zip(_names(index), ((row - 1, units), (units,)), strict=True)
    return shapes


def network_weights(
    scaling: Scaling, layers: Sequence[LayerWeights], dtype: str
) -> dict[str, np.ndarray]:
    """The weights for `standardized` and `dense`, from layers that took `scaling.apply(x)`."""
    weights, folded = scaling.fold(layers, dtype)
    for index, layer in enumerate(folded):
        weights |= zip(_names(index), layer, strict=True)
    return weights


def dense(weights: Weights, x: Tensor, *activations: str, first: int = 0) -> Tensor:
    """Pass `x` through a stored layer for each activation, from number `first` on."""
    names = map(_names, range(first, first + len(activations)))
    layers = [LayerWeights(weights[kernel], weights[bias]) for kernel, bias in names]
    return forward(layers, activations, x)

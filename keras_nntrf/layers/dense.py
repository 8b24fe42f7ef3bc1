"""A trained network's dense layers as a frozen layer's weights."""

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.scaling import Scaling, scaling_shapes
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.schema import Shapes
from keras_nntrf.training.network import Dense, Network


def _names(index: int) -> tuple[str, str]:
    suffix = f"_{index + 1}" if index else ""
    return f"kernel{suffix}", f"bias{suffix}"


def network_shapes(network: Network) -> Shapes:
    shapes = scaling_shapes(network.widths[0])
    for index, (units, row) in enumerate(network.shapes):
        shapes |= zip(_names(index), ((row - 1, units), (units,)), strict=True)
    return shapes


def network_weights(scaling: Scaling, layers: list[Dense], dtype: str) -> dict[str, np.ndarray]:
    """The weights for `standardized` and `dense`, from layers that took `scaling.apply(x)`."""
    weights, layers = scaling.fold(layers, dtype)
    for index, layer in enumerate(layers):
        weights |= zip(_names(index), layer, strict=True)
    return weights


def dense(ops: Ops, weights: Weights, x: Tensor, index: int = 0) -> Tensor:
    kernel, bias = _names(index)
    return backend.matmul(ops, x, weights[kernel]) + weights[bias]

"""What the reducers that can reconstruct their inputs share."""

from typing import Any

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.features import read_features, require_dense
from keras_nntrf.layers.base import FrozenLayer, Weights


class Invertible(FrozenLayer):
    def _reconstruct(self, ops: Ops, weights: Weights, z: Tensor) -> Tensor:
        """The standardised rows for a matrix of outputs, less their mean."""
        raise NotImplementedError

    def inverse(self, z: Any) -> Tensor:
        """Reconstruct rows, in their own units, from the layer's outputs."""

        def in_units(ops: Ops, weights: Weights, z: Tensor) -> Tensor:
            centered = self._reconstruct(ops, weights, ops.cast(z, self.variable_dtype))
            return centered * weights["scale"] + weights["fill"] + weights["mean"]

        require_dense(z, "`inverse`")
        z = z if backend.is_tensor(z) else backend.to_tensor(read_features(z).values)
        return self._on_rows(in_units, z, self.schema.num_outputs)

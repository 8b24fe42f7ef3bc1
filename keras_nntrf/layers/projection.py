"""What `NNTrfLayer` computes, and the same as a layer that trains."""

from typing import Any, Self

import keras

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.scaling import standardized
from keras_nntrf.layers.base import FrozenLayer, Weights
from keras_nntrf.layers.dense import dense
from keras_nntrf.layers.schema import Learned


def project(ops: Ops, weights: Weights, x: Tensor, sigmoid: bool) -> Tensor:
    z = dense(weights, standardized(ops, weights, x), "sigmoid" if sigmoid else "linear")
    if "output_low" in weights:
        z = (z - weights["output_low"]) / weights["output_span"]
    return z


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TrainableProjection(FrozenLayer):
    """What `NNTrfLayer.to_trainable` returns."""

    takes_sparse = True
    _trainable_names = ("kernel", "bias")

    def __init__(self, *, sigmoid: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sigmoid = sigmoid

    @classmethod
    def copy_of(cls, source: FrozenLayer, sigmoid: bool) -> Self:
        layer, schema = cls(sigmoid=sigmoid, dtype=source.dtype_policy), source.schema
        weights = source.weight_values()
        for unused in ("reliance", "relevance"):
            weights.pop(unused, None)
        metadata = {k: v for k, v in schema.metadata.items() if k in ("sparse", "sources")}
        layer._commit(
            Learned(schema.num_outputs, weights, metadata), schema.num_features, schema.names
        )
        return layer

    def get_settings(self) -> dict[str, Any]:
        return self._attributes("sigmoid")

    def adapt(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("This layer learns in `fit`. To start afresh, adapt an `NNTrfLayer`.")

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        return project(ops, weights, x, self.sigmoid)

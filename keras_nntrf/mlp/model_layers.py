"""The layers that a `build_mlp` model has around its Dense ones."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_nntrf.backend import Tensor
from keras_nntrf.data.scaling import standardized


def _add_statistics(layer: keras.Layer, width: int, *names: str) -> None:
    for name in names:
        initializer = "ones" if name == "scale" else "zeros"
        weight = layer.add_weight((width,), initializer, trainable=False, name=name)
        setattr(layer, name, weight)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class Standardize(keras.Layer):
    """Fills gaps and, if `enabled`, standardises. The identity until it is given statistics."""

    def __init__(self, enabled: bool, names: Sequence[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.enabled = enabled
        self.names = names

    def build(self, input_shape: tuple[int, ...]) -> None:
        _add_statistics(self, input_shape[-1], "mean", "scale", "fill")

    def call(self, inputs: Tensor) -> Tensor:
        weights = {name: getattr(self, name).value for name in ("mean", "scale", "fill")}
        return standardized(ops, weights, inputs)

    def get_config(self) -> dict[str, Any]:
        names = None if self.names is None else list(self.names)
        return {**super().get_config(), "enabled": self.enabled, "names": names}


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TargetUnits(keras.Layer):
    """Takes standardised predictions back to the targets' own units."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        _add_statistics(self, input_shape[-1], "mean", "scale")

    def call(self, inputs: Tensor) -> Tensor:
        return ops.add(ops.multiply(inputs, self.scale), self.mean)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TwoClasses(keras.Layer):
    """Turns the probability of the second class into one column per class."""

    def call(self, inputs: Tensor) -> Tensor:
        return ops.concatenate([1 - inputs, inputs], axis=-1)

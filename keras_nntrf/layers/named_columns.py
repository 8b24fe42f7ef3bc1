"""What comes first in a pipeline that gives a frame to one of Keras's own layers."""

from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.features import read_features
from keras_nntrf.layers.base import FrozenLayer, Weights
from keras_nntrf.layers.schema import Learned
from keras_nntrf.observers.watching import Watching


@keras.saving.register_keras_serializable(package="keras_nntrf")
class NamedColumns(FrozenLayer):
    """Passes on a frame's columns in the order that they had in `adapt`."""

    def get_settings(self) -> dict[str, Any]:
        return {}

    def _adapt(self, x: Any, y: Any, watching: Watching, **reading: Any) -> None:
        features = read_features(x)
        width = features.values.shape[-1]
        self._commit(Learned(width, {"adapted": np.ones(1)}), width, features.names)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        return x

"""`NoveltyLayer`, which a pipeline keeps beside its steps to say how strange a row is."""

from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import RecordLayer, Weights
from keras_nntrf.layers.schema import Facts, Schema
from keras_nntrf.methods.answers import novelty

_ROWS_PER_CALL = 1024


@keras.saving.register_keras_serializable(package="keras_nntrf")
class NoveltyLayer(RecordLayer):
    """A layer that scores from 0 to 1 how unlike the training data a pipeline step's inputs are."""

    takes_sparse = True

    def __init__(self, position: int, **kwargs: Any) -> None:
        super().__init__(**{"name": "novelty", **kwargs})
        self.position = position

    @classmethod
    def of(
        cls, position: int, weights: Mapping[str, np.ndarray], names: tuple[str, ...] | None
    ) -> Self:
        """Wrap a fitted novelty detector's weights as a layer, for the step at `position`."""
        fit = Fit(1, dict(weights), Facts(), len(weights["mean"]), names and tuple(names))
        return cls(position).install(fit)

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        if ops is not backend.NUMPY or x.shape[0] <= _ROWS_PER_CALL:
            return novelty.novelty(ops, weights, x)
        parts = (x[rows] for rows in row_chunks(x.shape[0], 1, _ROWS_PER_CALL))
        return np.concatenate([novelty.novelty(ops, weights, part) for part in parts])

"""The layer in which a model keeps what it knows of its training rows."""

from typing import Any, Self

import keras

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.pipeline.records.coverage import CoverageRecord
from keras_nntrf.pipeline.records.drift import DriftRecord
from keras_nntrf.pipeline.records.held_out import HeldOutRecord
from keras_nntrf.pipeline.records.novelty import NoveltyLayer

_RECORDS = ("novelty", "held_out", "coverage", "drift", "neighbors", "places")


@keras.saving.register_keras_serializable(package="keras_nntrf")
class Records(keras.Layer):
    """An identity layer that ends a model, so Keras saves its statistics of the training rows.

    `neighbors` indexes the training rows if the predictor does not. `held_out` and `places` have
    their out-of-fold predictions and embedding. `is_automatic` says whether `auto_pipeline` chose
    the layers, or is None if unknown.
    """

    def __init__(
        self,
        novelty: NoveltyLayer | None = None,
        held_out: HeldOutRecord | None = None,
        coverage: CoverageRecord | None = None,
        drift: DriftRecord | None = None,
        neighbors: KNNLayer | None = None,
        places: HeldOutRecord | None = None,
        is_automatic: bool | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("name", "keras_nntrf_records")  # which no input is likely to have
        super().__init__(dtype="float32", autocast=False, **kwargs)
        self.novelty, self.held_out, self.coverage, self.drift = novelty, held_out, coverage, drift
        self.neighbors, self.places, self.is_automatic = neighbors, places, is_automatic
        self.supports_masking = self.built = True

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), inputs)

    @backend.without_autograph
    def call(self, inputs: Tensor) -> Tensor:
        return inputs

    def get_config(self) -> dict[str, Any]:
        saved = {n: keras.saving.serialize_keras_object(getattr(self, n)) for n in _RECORDS}
        return {"name": self.name, "is_automatic": self.is_automatic, **saved}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        records = {
            name: keras.saving.deserialize_keras_object(config.get(name)) for name in _RECORDS
        }
        return cls(**records, is_automatic=config["is_automatic"], name=config["name"])

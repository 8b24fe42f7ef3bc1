"""The layer in which a model keeps what it knows of its training rows."""

from typing import Any, Self

import keras

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.layers.novelty import NoveltyLayer
from keras_nntrf.pipeline.held_out import HeldOutRecord


@keras.saving.register_keras_serializable(package="keras_nntrf")
class Records(keras.Layer):
    """Ends a model's graph, and passes its outputs on. So Keras saves and clones both records.

    `is_automatic` says whether `auto_pipeline` has chosen the layers. It is None if unknown.
    """

    def __init__(
        self,
        novelty: NoveltyLayer | None = None,
        held_out: HeldOutRecord | None = None,
        is_automatic: bool | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("name", "keras_nntrf_records")  # which no input is likely to have
        super().__init__(dtype="float32", autocast=False, **kwargs)
        self.novelty, self.held_out, self.is_automatic = novelty, held_out, is_automatic
        self.supports_masking = self.built = True

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), inputs)

    @backend.without_autograph
    def call(self, inputs: Tensor) -> Tensor:
        return inputs

    def get_config(self) -> dict[str, Any]:
        layers = {"novelty": self.novelty, "held_out": self.held_out}
        saved = {name: keras.saving.serialize_keras_object(v) for name, v in layers.items()}
        return {"name": self.name, "is_automatic": self.is_automatic, **saved}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        saved = config["novelty"], config["held_out"]
        novelty, held_out = map(keras.saving.deserialize_keras_object, saved)
        return cls(novelty, held_out, config["is_automatic"], name=config["name"])

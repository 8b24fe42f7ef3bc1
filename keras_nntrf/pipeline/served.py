"""What an export computes: a pipeline's scores, and perhaps its embedding and novelty."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.pipeline.questions import Detector, Questions

OUTPUTS = ("scores", "embedding", "novelty")


class _Novelty(keras.Layer):
    def __init__(self, detector: Detector) -> None:
        super().__init__(dtype="float32", autocast=False)
        self._detector = detector

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[:-1]

    @backend.without_autograph
    def call(self, x: Tensor) -> Tensor:
        return self._detector.apply(backend.ops_for(x), x)


@dataclasses.dataclass(frozen=True)
class Served:
    """A pipeline with the `outputs` that are asked of it."""

    model: Questions
    outputs: tuple[str, ...]

    def __post_init__(self) -> None:
        if "embedding" in self.outputs:
            self.model.require_reducer()
        if "novelty" in self.outputs:
            self.model.require_detector()

    @property
    def steps(self) -> list[keras.Layer]:
        return self.model.pipeline_steps()

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return self.model.as_functional().inputs

    @property
    def input_specs(self) -> Any:
        """A spec for the model's input, or a dict of them."""
        given = self.model.as_functional().input
        return keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), given)

    @property
    def takes_text(self) -> bool:
        return any(given.dtype == "string" for given in self.inputs)

    @property
    def is_all_ours(self) -> bool:
        return all(isinstance(step, FrozenLayer) for step in self.steps)

    @property
    def has_named_outputs(self) -> bool:
        return self.outputs != ("scores",)

    def answers(self, x: Any, start: int = 0) -> Any:
        """The outputs, for the inputs of the step at `start`."""
        found, reducer = {}, self.model.position_of("reducer")
        detector = self.model.stored_detector() if "novelty" in self.outputs else None
        for position, step in list(enumerate(self.steps))[start:]:
            if detector is not None and position == detector.position:
                layer = _Novelty(detector)
                found["novelty"] = layer(x) if isinstance(x, keras.KerasTensor) else layer.call(x)
            x = found["scores"] = step(x)
            if position == reducer:
                found["embedding"] = x
        return {name: found[name] for name in self.outputs} if self.has_named_outputs else x

    def as_keras_model(self) -> keras.Model:
        model = self.model.as_functional()
        inputs = model.input
        if self.has_named_outputs:
            model = keras.Model(inputs, self.answers(inputs), dtype=model.dtype)
        # Keras's ONNX export refuses a model that was never called, as a loaded one is.
        keras.Model.__call__(model, inputs)
        return model

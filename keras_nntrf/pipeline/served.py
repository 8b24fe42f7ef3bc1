"""What an export computes: a pipeline's scores, and perhaps its embedding and novelty."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.pipeline.questions import Questions

OUTPUTS = ("scores", "embedding", "novelty")


@dataclasses.dataclass(frozen=True)
class Served:
    """A pipeline with the `outputs` that are asked of it."""

    model: Questions
    outputs: tuple[str, ...]

    def __post_init__(self) -> None:
        if "embedding" in self.outputs:
            self.model.require_reducer()
        if "novelty" in self.outputs:
            self.model.require_novelty()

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
        novelty = self.model.require_novelty() if "novelty" in self.outputs else None
        for position, step in list(enumerate(self.steps))[start:]:
            if novelty is not None and position == novelty.position:
                found["novelty"] = novelty(x)[..., 0]
            x = found["scores"] = step(x)
            if position == reducer:
                found["embedding"] = x
        return {name: found[name] for name in self.outputs} if self.has_named_outputs else x

    def as_keras_model(self) -> keras.Model:
        model = self.model.as_functional()
        inputs = model.input
        # A new model, so that no record that was not asked for is among its weights.
        outputs = self.answers(inputs) if self.has_named_outputs else model.records().input
        model = keras.Model(inputs, outputs, dtype=model.dtype)
        # Keras's ONNX export refuses a model that was never called, as a loaded one is.
        keras.Model.__call__(model, inputs)
        return model

"""A pipeline as a TensorFlow graph. This package's layers can build one on JAX too."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def input_specs(model: keras.Model) -> Any:
    """A spec for the model's input, or a dict of them."""

    def spec(given: keras.KerasTensor) -> tf.TensorSpec:
        return tf.TensorSpec(given.shape, given.dtype, given.name)

    return keras.tree.map_structure(spec, model.input)


def through(steps: Sequence[keras.Layer], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


def require_no_text(model: keras.Model, format_name: str) -> None:
    if any(given.dtype == "string" for given in model.inputs):
        raise ValueError(
            f"{format_name} cannot hold this model's handling of text. Export a SavedModel, or a "
            "model of the layers after the one that reads the text. A `TableEncoder`'s text "
            "columns also export to ONNX."
        )

"""Text inside a graph, which only TensorFlow has."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_nntrf.backend import Tensor

SPACE = r"[\s\p{Z}\x00]"  # in the syntax of RE2, which TensorFlow and onnxruntime share
NEEDS_TENSORFLOW = (
    "Text can enter a model on the TensorFlow backend only. On this one, apply the layer that "
    "reads it first, directly or with `dataset.map`, and go on from its outputs."
)


def to_tensor(values: np.ndarray) -> Tensor:
    import tensorflow as tf

    return tf.constant(values, tf.string)


def from_integers(values: Tensor) -> Tensor:
    return sys.modules["tensorflow"].strings.as_string(values)


def stripped_and_lowered(values: Tensor) -> Tensor:
    strings = sys.modules["tensorflow"].strings
    return strings.lower(strings.regex_replace(values, f"^{SPACE}+|{SPACE}+$", ""), "utf-8")


def matches(values: Tensor, options: Sequence[str]) -> Tensor:
    """For a last axis of length 1, whether the value equals each of the options."""
    return sys.modules["tensorflow"].equal(values, to_tensor(np.array(options, object)))


def parse_on_host(parse: Callable[[np.ndarray], Any], values: Tensor, dtype: str) -> Tensor:
    """Call Python from a `tf.data` pipeline. An export cannot hold this."""
    tf = sys.modules["tensorflow"]
    parsed = tf.numpy_function(lambda given: np.asarray(parse(given), dtype), [values], dtype)
    return tf.ensure_shape(parsed, values.shape)

"""Text in tensors, which only TensorFlow has."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import Tensor, parallel

SPACE = r"[\s\p{Z}\x00]"  # in the syntax of RE2, which TensorFlow and onnxruntime share
NEEDS_TENSORFLOW = (
    "Text can enter a model's graph on the TensorFlow backend only. On this one, a pipeline with a "
    "`TableEncoder` can `predict` and be called. For the rest, apply the layer that reads the text "
    "first, directly or with `dataset.map`, and go on from its outputs."
)


def to_tensor(values: np.ndarray) -> Tensor:
    import tensorflow as tf

    return tf.constant(values, tf.string)


def from_integers(values: Tensor) -> Tensor:
    return sys.modules["tensorflow"].strings.as_string(values)


def _lowered(values: Tensor) -> Tensor:
    """As Python does it. TensorFlow follows the locale, so Turkish letters are lowered first."""
    strings = sys.modules["tensorflow"].strings
    return strings.lower(strings.lower(strings.regex_replace(values, "İ", "İ".lower())), "utf-8")


def stripped_and_lowered(values: Tensor) -> Tensor:
    strings = sys.modules["tensorflow"].strings
    return _lowered(strings.regex_replace(values, f"^{SPACE}+|{SPACE}+$", ""))


def matches(values: Tensor, options: Sequence[str]) -> Tensor:
    """For a last axis of length 1, whether the value equals each of the options."""
    return sys.modules["tensorflow"].equal(values, to_tensor(np.array(options, object)))


def parse_on_host(parse: Callable[[np.ndarray], Any], values: Tensor, dtype: str) -> Tensor:
    """Call Python from a `tf.data` pipeline. An export cannot hold this."""
    tf = sys.modules["tensorflow"]
    parsed = tf.numpy_function(lambda given: np.asarray(parse(given), dtype), [values], dtype)
    return tf.ensure_shape(parsed, values.shape)


def _spaced_words(values: Tensor) -> Tensor:
    """In lower case, with spaces between the words. Keras's own step knows only ASCII.

    Chinese and Japanese have no spaces, so each of their characters counts as a word.
    """
    parallel.refuse_if_forked("Reading the words of a text")
    strings = sys.modules["tensorflow"].strings
    spaced = strings.regex_replace(values, r"[\p{Han}\p{Hiragana}\p{Katakana}]", r" \0 ")
    return strings.regex_replace(_lowered(spaced), r"[^\p{L}\p{M}\p{N}]+", " ")


def split(texts: np.ndarray) -> list[list[str]]:
    """The words of each text, as `word_flags` will see them."""
    return [spaced.decode().split() for spaced in _spaced_words(to_tensor(texts)).numpy()]


def vectorizer(vocabulary: Sequence[str]) -> keras.layers.TextVectorization:
    return keras.layers.TextVectorization(
        standardize=None, output_mode="multi_hot", vocabulary=list(vocabulary)
    )


def word_flags(layer: keras.layers.TextVectorization, values: Tensor) -> Tensor:
    """For texts with a last axis of length 1, whether each has each word of the vocabulary."""
    tf = sys.modules["tensorflow"]
    flags = layer(_spaced_words(tf.reshape(values, (-1, 1))))[:, 1:]  # the first is for other words
    if len(values.shape) == 2:
        return flags
    return tf.reshape(flags, tf.concat([tf.shape(values)[:-1], flags.shape[1:]], 0))

"""Operations on string tensors, which only TensorFlow has."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import Tensor, parallel

SPACE = r"[\s\p{Z}\x00]"  # in the syntax of RE2, which TensorFlow and onnxruntime share
# Thai and Lao, Burmese, Khmer, the Japanese syllables, and Chinese characters.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
UNSPACED = re.compile(f"[{_UNSPACED}]")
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
    """Lower-case a string tensor as Python does, whatever locale TensorFlow follows."""
    strings = sys.modules["tensorflow"].strings
    return strings.lower(strings.lower(strings.regex_replace(values, "İ", "İ".lower())), "utf-8")


def stripped_and_lowered(values: Tensor) -> Tensor:
    strings = sys.modules["tensorflow"].strings
    return _lowered(strings.regex_replace(values, f"^{SPACE}+|{SPACE}+$", ""))


def lookup(values: Tensor, places: Mapping[str, int]) -> Tensor:
    """Map a string tensor to its indices in `places`, or -1, without a TensorFlow hash table."""
    tf = sys.modules["tensorflow"]

    def hashed(texts: Tensor) -> Tensor:
        return tf.strings.to_hash_bucket_fast(texts, 2**62)

    with tf.init_scope():
        keys = hashed(to_tensor(np.array(list(places), object))).numpy()
    order, wanted = keys.argsort(), tf.reshape(hashed(values), [-1])
    sorted_keys = tf.constant(keys[order])
    found = tf.minimum(tf.searchsorted(sorted_keys, wanted), len(keys) - 1)
    own = tf.gather(np.array(list(places.values()), np.int32)[order], found)
    return tf.reshape(tf.where(tf.gather(sorted_keys, found) == wanted, own, -1), tf.shape(values))


def parse_on_host(
    parse: Callable[[np.ndarray], Any], values: Tensor, dtype: str, width: int
) -> Tensor:
    """Call the Python function `parse` from a `tf.data` pipeline. This cannot be exported."""
    tf = sys.modules["tensorflow"]
    parsed = tf.numpy_function(lambda given: np.asarray(parse(given), dtype), [values], dtype)
    return tf.ensure_shape(parsed, (*values.shape[:-1], width))


def _ngrams(values: Tensor) -> list[Tensor]:
    """Extract the character bigrams and trigrams of scripts that are written without spaces.

    Matches cannot overlap, so each offset from the start of a run gets a text of its own.
    """
    replace = sys.modules["tensorflow"].strings.regex_replace
    runs = replace(" " + values, f"[^{_UNSPACED}]+", " ")
    shifted = [replace(runs, rf" \S{{0,{offset}}}", " ") for offset in range(3)]
    return [replace(text, rf"(\S{{{n}}})|\S", r" \1 ") for n in (2, 3) for text in shifted[:n]]


def _spaced_words(values: Tensor, with_ngrams: bool) -> Tensor:
    """Lower the case and put spaces between words. Keras's own standardisation knows only ASCII.

    Chinese and Japanese have no spaces, so each of their characters counts as a word.
    """
    parallel.refuse_if_forked("Reading the words of a text")
    strings = sys.modules["tensorflow"].strings
    spaced = strings.regex_replace(values, r"[\p{Han}\p{Hiragana}\p{Katakana}]", r" \0 ")
    if with_ngrams:
        spaced = strings.join([spaced, *_ngrams(values)], " ")
    return strings.regex_replace(_lowered(spaced), r"[^\p{L}\p{M}\p{N}]+", " ")


def split(texts: np.ndarray, with_ngrams: bool) -> list[list[str]]:
    """Split each text into lower-case words, with character n-grams if `with_ngrams`."""
    spaced = _spaced_words(to_tensor(texts), with_ngrams).numpy()
    return [words.decode().split() for words in spaced]


def vectorizer(vocabulary: Sequence[str]) -> keras.layers.TextVectorization:
    layer = keras.layers.TextVectorization(
        standardize=None, output_mode="multi_hot", vocabulary=list(vocabulary)
    )
    layer.build((None, 1))  # or an export would refuse it until its first call
    return layer


def word_flags(layer: keras.layers.TextVectorization, values: Tensor, with_ngrams: bool) -> Tensor:
    """Flag which words of the vocabulary each text has: `(..., 1)` to `(..., words)`."""
    tf = sys.modules["tensorflow"]
    words = _spaced_words(tf.reshape(values, (-1, 1)), with_ngrams)
    flags = layer(words)[:, 1:]  # the first column is for unknown words
    if len(values.shape) == 2:
        return flags
    return tf.reshape(flags, tf.concat([tf.shape(values)[:-1], flags.shape[1:]], 0))

"""Stand-ins for the part of `keras.ops` that the package uses, on NumPy and on TensorFlow."""

import functools
import types
from typing import Any

import numpy as np
import scipy.special

Ops = Any  # `keras.ops`, or one of these


def _top_k(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    indices = np.argsort(-values, axis=-1, kind="stable")[..., :k]
    return np.take_along_axis(values, indices, axis=-1), indices


_SAME_IN_NUMPY = "concatenate equal exp expand_dims isnan log matmul maximum minimum reshape shape"
_SAME_IN_NUMPY += " abs arange clip cos pad round sin square sum take transpose where"

NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    cast=np.asarray,
    convert_to_tensor=np.asarray,
    map=lambda function, parts: np.stack([function(part) for part in parts]),
    sigmoid=scipy.special.expit,
    softmax=functools.partial(scipy.special.softmax, axis=-1),
    top_k=_top_k,
)


@functools.cache
def tensorflow_ops() -> Ops:
    import tensorflow as tf

    return types.SimpleNamespace(
        abs=tf.abs,
        arange=tf.range,
        cast=tf.cast,
        clip=tf.clip_by_value,
        concatenate=tf.concat,
        convert_to_tensor=tf.convert_to_tensor,
        cos=tf.cos,
        sin=tf.sin,
        equal=tf.equal,
        exp=tf.exp,
        expand_dims=tf.expand_dims,
        isnan=tf.math.is_nan,
        log=tf.math.log,
        map=functools.partial(tf.map_fn, fn_output_signature=tf.float32),
        matmul=tf.matmul,
        maximum=tf.maximum,
        minimum=tf.minimum,
        pad=tf.pad,
        reshape=tf.reshape,
        round=tf.round,
        shape=lambda x: tuple(tf.unstack(tf.shape(x))),
        sigmoid=tf.sigmoid,
        softmax=tf.nn.softmax,
        square=tf.square,
        sum=tf.reduce_sum,
        take=tf.gather,
        top_k=tf.math.top_k,
        transpose=tf.transpose,
        where=tf.where,
    )

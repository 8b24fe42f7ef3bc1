"""Reading the first Dense layer, and the scaling before it, out of a Keras model."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_nntrf.mlp.model_layers import Standardize

_IDLE_AT_INFERENCE = (
    keras.layers.AlphaDropout,
    keras.layers.Dropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
    keras.layers.Identity,
)


@dataclasses.dataclass(frozen=True)
class Extracted:
    weights: dict[str, np.ndarray]
    names: tuple[str, ...] | None
    is_sigmoid: bool


def extract(model: Any) -> Extracted:
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a Keras model. Received: {model!r}")
    if not model.built:
        raise _refusal("it is not built, so it has no weights yet")
    chain, front = _chain(model), None
    for layer in chain:
        if type(layer) is keras.layers.Dense:
            break
        if front is None and type(layer) in (Standardize, keras.layers.Normalization):
            front = layer
        elif type(layer) not in _IDLE_AT_INFERENCE:
            raise _refusal(
                f"{type(layer).__name__} {layer.name!r} comes before the first Dense layer, "
                "where only one Normalization and dropout can be copied"
            )
    else:
        raise _refusal("no single first Dense layer follows from its input")
    if layer.quantization_mode is not None:
        raise _refusal(f"layer {layer.name!r} is quantized")

    kernel = keras.ops.convert_to_numpy(layer.kernel)
    bias = layer.bias.numpy() if layer.use_bias else np.zeros(layer.units)
    weights = {**_statistics(front, len(kernel)), "kernel": kernel, "bias": bias}
    if not all(np.isfinite(value).all() for value in weights.values()):
        raise _refusal("its weights hold NaN or infinity")
    activation = layer.activation
    if activation is keras.activations.linear:
        following: Any = next(chain, None)
        activation = following.activation if type(following) is keras.layers.Activation else None
    names = tuple(front.names) if isinstance(front, Standardize) and front.names else None
    return Extracted(weights, names, activation is keras.activations.sigmoid)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"Cannot copy the hidden layer of this model: {reason}.")


def _statistics(front: keras.Layer | None, width: int) -> dict[str, np.ndarray]:
    if isinstance(front, Standardize):
        return {name: getattr(front, name).numpy() for name in ("mean", "scale", "fill")}
    mean, scale = np.zeros(width), np.ones(width)
    if front is not None:
        mean, variance = map(keras.ops.convert_to_numpy, (front.mean, front.variance))
        if front.invert or any(size != 1 for size in mean.shape[:-1]):
            raise _refusal("its Normalization is inverted, or not along the last axis")
        scale = np.maximum(np.sqrt(variance), keras.config.epsilon())
    mean, scale = (np.broadcast_to(part.ravel(), width) for part in (mean, scale))
    return {"mean": mean, "scale": scale, "fill": np.zeros(width)}


def _chain(model: keras.Model) -> Iterator[Any]:
    """The operations that follow one another from the input, with nested models opened."""
    for step in model.layers if isinstance(model, keras.Sequential) else _functional_chain(model):
        if isinstance(step, keras.Model):
            yield from _chain(step)
        else:
            yield step


def _functional_chain(model: keras.Model) -> Iterator[Any]:
    if not isinstance(model, keras.Function):
        raise _refusal("it is subclassed, so the order of its layers cannot be read")
    if len(model.inputs) != 1:
        raise _refusal(f"it has {len(model.inputs)} inputs")
    by_name = {operation.name: operation for operation in model.operations}
    sources = {
        entry["name"]: set(_producers(entry["inbound_nodes"]))
        for entry in model.get_config()["layers"]
    }
    current = next(name for name, inbound in sources.items() if not inbound)
    while readers := [name for name, inbound in sources.items() if current in inbound]:
        dense = [name for name in readers if isinstance(by_name[name], keras.layers.Dense)]
        following = dense or readers
        if len(following) != 1 or sources[following[0]] != {current}:
            return
        current = following[0]
        yield by_name[current]


def _producers(node: Any) -> Iterator[str]:
    """The names of the operations whose outputs a serialised call takes."""
    if isinstance(node, dict) and "keras_history" in node:
        yield node["keras_history"][0]
    elif isinstance(node, dict | list | tuple):
        for part in node.values() if isinstance(node, dict) else node:
            yield from _producers(part)

"""The three-layer network as a Keras model, and the extraction of a hidden layer from any model.

`build_mlp` gives users this model, and callbacks are shown the training through one.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_nntrf import backend
from keras_nntrf.backend import Tensor, parallel
from keras_nntrf.data import checks
from keras_nntrf.data.scaling import standardized
from keras_nntrf.methods.network.architecture import INITIAL_RANGE, LayerWeights, Network
from keras_nntrf.methods.network.training import Problem


def _add_statistics(layer: keras.Layer, width: int, *names: str) -> None:
    for name in names:
        initializer = "ones" if name == "scale" else "zeros"
        weight = layer.add_weight((width,), initializer, trainable=False, name=name)
        setattr(layer, name, weight)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class Standardize(keras.Layer):
    """A layer that fills missing values and, if `enabled`, standardises. Unfitted, a no-op."""

    def __init__(self, enabled: bool, names: Sequence[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.enabled = enabled
        self.names = names

    def build(self, input_shape: tuple[int, ...]) -> None:
        _add_statistics(self, input_shape[-1], "mean", "scale", "fill")

    def call(self, inputs: Tensor) -> Tensor:
        weights = {name: getattr(self, name).value for name in ("mean", "scale", "fill")}
        return standardized(ops, weights, inputs)

    def get_config(self) -> dict[str, Any]:
        names = None if self.names is None else list(self.names)
        return {**super().get_config(), "enabled": self.enabled, "names": names}


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TargetUnits(keras.Layer):
    """A layer that converts standardised predictions back to the targets' own units."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        _add_statistics(self, input_shape[-1], "mean", "scale")

    def call(self, inputs: Tensor) -> Tensor:
        return ops.add(ops.multiply(inputs, self.scale), self.mean)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TwoClasses(keras.Layer):
    """A layer that turns the probability of the second class into one column per class."""

    def call(self, inputs: Tensor) -> Tensor:
        return ops.concatenate([1 - inputs, inputs], axis=-1)


_OUTPUT_ACTIVATIONS = {"logistic": "sigmoid", "softmax": "softmax", "squared": "linear"}


def build_mlp(
    num_features: int,
    num_outputs: int,
    *,
    size: int = 10,
    task: str = "classification",
    standardize: bool = True,
) -> keras.Model:
    """Build the three-layer network as a Keras model, with Dense layers "hidden" and "output".

    Args:
        num_features: The number of input columns.
        num_outputs: The number of classes, labels or regression targets.
        size: The number of sigmoid hidden units.
        task: `"classification"`, `"multilabel"` or `"regression"`.
        standardize: Whether `fit_with_restarts` standardises the inputs inside the model.

    Returns:
        An uncompiled model from `(batch, num_features)` raw rows to `(batch, num_outputs)`
        probabilities, or targets in their own units.
    """
    backend.require_supported()
    task = checks.choice("task", task, checks.TASKS[1:])
    network = Network.three_layer(
        checks.count("num_features", num_features),
        checks.count("size", size),
        checks.count("num_outputs", num_outputs, minimum=1 if task == "regression" else 2),
        task,
    )
    return to_model(network, checks.flag("standardize", standardize))


def to_model(network: Network, standardize: bool, seed: int | None = None) -> keras.Model:
    def dense(units: int, activation: str, name: str) -> keras.Layer:
        # An initializer repeats its values, so each weight needs its own.
        kernel, bias = (
            keras.initializers.RandomUniform(-INITIAL_RANGE, INITIAL_RANGE, seed) for _ in range(2)
        )
        return keras.layers.Dense(units, activation, True, kernel, bias, name=name, dtype="float32")

    parallel.refuse_if_forked("A Keras model of the network, which callbacks get too,")
    parallel.note_use()
    inputs = keras.Input((network.widths[0],), dtype="float32", name="features")
    x = Standardize(standardize, name="standardize", dtype="float32")(inputs)
    hidden = zip(network.widths[1:-1], network.activations[:-1], strict=True)
    for index, (units, activation) in enumerate(hidden):
        x = dense(units, activation, f"hidden_{index + 1}" if index else "hidden")(x)
    x = dense(network.widths[-1], _OUTPUT_ACTIVATIONS[network.loss], "output")(x)
    if network.has_two_classes:
        x = TwoClasses(name="probabilities", dtype="float32")(x)
    elif network.loss == "squared":
        x = TargetUnits(name="targets", dtype="float32")(x)
    return keras.Model(inputs, x)


def load_weights(model: keras.Model, problem: Problem, layers: list[LayerWeights]) -> None:
    statistics, folded = problem.scaling.fold(layers, "float32")
    weights = [statistics[name] for name in ("mean", "scale", "fill")]
    weights += [array for layer in folded for array in layer]
    if (target_scaling := problem.scalings.outputs) is not None:
        weights += [target_scaling.center, target_scaling.scale]
    model.set_weights([array.astype(np.float32) for array in weights])
    model.get_layer("standardize").names = problem.rows.prototype.names


def read_layers(model: keras.Model, problem: Problem) -> list[LayerWeights]:
    """Read a Keras model's dense weights as float64, undoing the rounding of its input means."""
    dense = [layer for layer in model.layers if isinstance(layer, keras.layers.Dense)]
    (kernel, bias), *rest = [LayerWeights(*map(np.float64, d.get_weights())) for d in dense]
    return [LayerWeights(kernel, bias + problem.scaling.rounding_error("float32") @ kernel), *rest]


def task_of(model: Any) -> str:
    layers = model.layers[1:] if isinstance(model, keras.Model) else []
    names = [layer.name for layer in layers]
    if names[:3] != ["standardize", "hidden", "output"] or not isinstance(layers[0], Standardize):
        raise ValueError(
            "`model` must come from `build_mlp`. Train any other network with Keras's `fit`, "
            f"then use `NNTrfLayer.from_model`. Received: {model!r}"
        )
    if isinstance(layers[-1], TargetUnits):
        return "regression"
    is_logistic = getattr(layers[-1], "activation", None) is keras.activations.sigmoid
    return "multilabel" if is_logistic else "classification"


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
    """Yield a model's operations in order from its input, with nested models expanded."""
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
    """Yield the names of the operations whose outputs a serialised call takes."""
    if isinstance(node, dict) and "keras_history" in node:
        yield node["keras_history"][0]
    elif isinstance(node, dict | list | tuple):
        for part in node.values() if isinstance(node, dict) else node:
            yield from _producers(part)

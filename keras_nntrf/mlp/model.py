"""The network as an ordinary Keras model."""

from typing import Any

import keras
import numpy as np

from keras_nntrf import backend, settings
from keras_nntrf.backend import forks
from keras_nntrf.method.network import INITIAL_RANGE, LayerWeights, Network
from keras_nntrf.method.problem import Problem
from keras_nntrf.mlp.model_layers import Standardize, TargetUnits, TwoClasses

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
    task = settings.choice("task", task, settings.TASKS[1:])
    network = Network.three_layer(
        settings.count("num_features", num_features),
        settings.count("size", size),
        settings.count("num_outputs", num_outputs, minimum=1 if task == "regression" else 2),
        task,
    )
    return to_model(network, settings.flag("standardize", standardize))


def to_model(network: Network, standardize: bool, seed: int | None = None) -> keras.Model:
    def dense(units: int, activation: str, name: str) -> keras.Layer:
        # An initializer repeats its values, so each weight needs its own.
        kernel, bias = (
            keras.initializers.RandomUniform(-INITIAL_RANGE, INITIAL_RANGE, seed) for _ in range(2)
        )
        return keras.layers.Dense(units, activation, True, kernel, bias, name=name, dtype="float32")

    forks.refuse_if_forked("A Keras model of the network, which callbacks get too,")
    forks.note_use()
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
    if (target_scaling := problem.units.outputs) is not None:
        weights += [target_scaling.center, target_scaling.scale]
    model.set_weights([array.astype(np.float32) for array in weights])
    model.get_layer("standardize").names = problem.rows.layout.features.names


def read_layers(model: keras.Model, problem: Problem) -> list[LayerWeights]:
    """Undoes `load_weights`."""
    dense = [layer for layer in model.layers if isinstance(layer, keras.layers.Dense)]
    (kernel, bias), *rest = [LayerWeights(*map(np.float64, d.get_weights())) for d in dense]
    return [LayerWeights(kernel, bias + problem.scaling.excess("float32") @ kernel), *rest]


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

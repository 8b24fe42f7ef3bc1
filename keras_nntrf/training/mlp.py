"""The network as an ordinary Keras model, and training it with Keras's callbacks."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf import settings
from keras_nntrf.backend.team import scope_of
from keras_nntrf.data import columns
from keras_nntrf.data.reading import read_rows
from keras_nntrf.data.stream import Rows
from keras_nntrf.training.backup import Backup, backing_up
from keras_nntrf.training.model_layers import Standardize, TargetUnits, TwoClasses
from keras_nntrf.training.network import INITIAL_RANGE, Dense, Network
from keras_nntrf.training.problem import Problem
from keras_nntrf.training.restarts import Recipe, Trained, TrainingResult, train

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
        num_outputs: The number of classes, or of regression targets.
        size: The number of sigmoid hidden units.
        task: `"classification"` or `"regression"`.
        standardize: Whether `fit_with_restarts` standardises the inputs inside the model.

    Returns:
        An uncompiled model from `(batch, num_features)` raw rows to `(batch, num_outputs)`
        class probabilities, or targets in their own units.
    """
    task = settings.choice("task", task, settings.TASKS[1:])
    network = Network.three_layer(
        settings.count("num_features", num_features),
        settings.count("size", size),
        settings.count("num_outputs", num_outputs, minimum=2 if task == "classification" else 1),
        task,
    )
    return _to_model(network, settings.flag("standardize", standardize))


def _to_model(network: Network, standardize: bool) -> keras.Model:
    def dense(units: int, activation: str, name: str) -> keras.Layer:
        # An initializer repeats its values, so each weight needs its own.
        kernel, bias = (
            keras.initializers.RandomUniform(-INITIAL_RANGE, INITIAL_RANGE) for _ in range(2)
        )
        return keras.layers.Dense(units, activation, True, kernel, bias, name=name, dtype="float32")

    inputs = keras.Input((network.widths[0],), dtype="float32", name="features")
    x = Standardize(standardize, name="standardize", dtype="float32")(inputs)
    for index, units in enumerate(network.widths[1:-1]):
        activation = "linear" if index in network.linear else "sigmoid"
        x = dense(units, activation, f"hidden_{index + 1}" if index else "hidden")(x)
    x = dense(network.widths[-1], _OUTPUT_ACTIVATIONS[network.loss], "output")(x)
    if network.loss == "logistic":
        x = TwoClasses(name="probabilities", dtype="float32")(x)
    elif network.loss == "squared":
        x = TargetUnits(name="targets", dtype="float32")(x)
    return keras.Model(inputs, x)


def _load(model: keras.Model, problem: Problem, layers: list[Dense]) -> None:
    statistics, layers = problem.scaling.fold(layers, "float32")
    weights = [statistics[name] for name in ("mean", "scale", "fill")]
    weights += [array for layer in layers for array in layer]
    if problem.target_scaling is not None:
        weights += [problem.target_scaling.center, problem.target_scaling.scale]
    model.set_weights([array.astype(np.float32) for array in weights])
    model.get_layer("standardize").names = problem.rows.head.features.names


def check_callbacks(callbacks: Any) -> None:
    if any(isinstance(c, keras.callbacks.BackupAndRestore) for c in keras.tree.flatten(callbacks)):
        raise ValueError(
            "`BackupAndRestore` cannot resume this training: it saves neither the solver's "
            "history nor the other restarts. Pass `backup_dir` instead."
        )


def train_with_callbacks(
    problem: Problem,
    recipe: Recipe,
    verbose: int,
    backup: Backup,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    model: keras.Model | None = None,
) -> Trained:
    """Train, showing callbacks the best restart so far in `model`, or in a new one."""
    team = problem.rows.team
    if not team.any(bool(callbacks)):
        return train(problem, recipe, verbose, backup)
    shown = _to_model(problem.network, problem.scaling.standardize) if model is None else model
    shown.stop_training = False
    shown.optimizer = getattr(shown, "optimizer", None)  # TensorBoard looks for one
    listeners = keras.callbacks.CallbackList(
        callbacks, model=shown, epochs=recipe.iterations, steps=1, verbose=verbose
    )

    def observe(iteration: int, loss: float, layers: list[Dense]) -> bool:
        listeners.on_epoch_begin(iteration - 1)
        _load(shown, problem, layers)
        listeners.on_epoch_end(iteration - 1, {"loss": loss})
        return team.any(shown.stop_training)

    listeners.on_train_begin()
    trained = train(problem, recipe, verbose, backup, observe)
    _load(shown, problem, trained.layers)
    listeners.on_train_end({"loss": float(trained.result.losses.min())})
    return trained


def fit_with_restarts(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    iterations: int = 100,
    restarts: int = 5,
    decay: float | str = "auto",
    seed: int | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    steps: int | None = None,
    verbose: int | str = "auto",
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    memory_budget: int | None = None,
    backup_dir: str | os.PathLike[str] | None = None,
) -> TrainingResult:
    """Train a `build_mlp` model several times from random weights, and leave the best in it.

    If training fails or is interrupted, the model keeps the weights it had. The arguments are
    those of `NNTrfLayer` and its `adapt`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> mlp = nntrf.build_mlp(2, 2, size=4)
    >>> result = nntrf.fit_with_restarts(mlp, x, y, restarts=3, seed=0, verbose=0)
    >>> result.losses.shape, mlp(x).shape[1]
    ((3,), 2)
    """
    recipe = Recipe.checked(iterations, restarts, decay, seed)
    verbose, task = settings.verbosity(verbose), _task_of(model)
    check_callbacks(callbacks)
    strategy = getattr(model, "distribute_strategy", None)
    with scope_of(strategy), backing_up(backup_dir) as backup:
        rows = read_rows(
            x,
            y,
            task=task,
            sample_weight=sample_weight,
            class_weight=class_weight,
            steps=steps,
            memory_budget=memory_budget,
        )
        front = model.get_layer("standardize")
        size = model.get_layer("hidden").units
        problem = Problem.supervised(_matched(rows, model), size, front.enabled)
        weights, names = model.get_weights(), front.names
        try:
            trained = train_with_callbacks(problem, recipe, verbose, backup, callbacks, model)
            _load(model, problem, trained.layers)
        except BaseException:
            model.set_weights(weights)
            front.names = names
            raise
    return trained.result


def _task_of(model: Any) -> str:
    layers = model.layers[1:] if isinstance(model, keras.Model) else []
    names = [layer.name for layer in layers]
    if names[:3] != ["standardize", "hidden", "output"] or not isinstance(layers[0], Standardize):
        raise ValueError(
            "`model` must come from `build_mlp`. Train any other network with Keras's `fit`, "
            f"then use `NNTrfLayer.from_model`. Received: {model!r}"
        )
    return "regression" if isinstance(layers[-1], TargetUnits) else "classification"


def _matched(rows: Rows, model: keras.Model) -> Rows:
    """The rows, if they have the model's columns and outputs."""
    table = rows.head
    num_features, width = model.input_shape[-1], model.output_shape[-1]
    if table.x.shape[1] != num_features:
        raise ValueError(f"The model takes {num_features} columns, but `x` has {table.x.shape[1]}.")
    targets = table.y
    if targets.width == width:
        return rows
    if targets.classes is None:
        raise ValueError(f"The model predicts {width} targets, but `y` has {targets.width}.")
    if set(targets.classes.tolist()) <= set(range(width)):
        # As in Keras, labels that are output indices need not all occur.
        return rows.with_classes(np.arange(width))
    raise ValueError(
        f"The model predicts {width} classes, but `y` has {targets.width}: "
        f"{columns.listing(targets.classes)}. Check `num_outputs` and `task` in `build_mlp`."
    )

"""Training a `build_mlp` model."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf import settings
from keras_nntrf.backend.team import scope_of
from keras_nntrf.data import columns, outliers
from keras_nntrf.data.features import require_dense
from keras_nntrf.data.streaming.reading import read_rows
from keras_nntrf.data.streaming.stream import Rows
from keras_nntrf.data.targets import Classes
from keras_nntrf.method.decay import Use
from keras_nntrf.method.problem import Problem
from keras_nntrf.method.training import Training, TrainingSettings
from keras_nntrf.mlp.model import load_weights, task_of
from keras_nntrf.observers.backup import backing_up
from keras_nntrf.observers.callbacks import check_callbacks
from keras_nntrf.observers.watching import Watching, report
from keras_nntrf.training.result import TrainingResult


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
    validation_data: Any = None,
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
    given = TrainingSettings.checked(iterations, restarts, decay, seed)
    verbose, task = settings.verbosity(verbose), task_of(model)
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
        problem = Problem.supervised(outliers.capped(_matched(rows, model)), size, front.enabled)
        weights, names = model.get_weights(), front.names
        try:
            watching = Watching(verbose, callbacks, backup, validation_data, model)
            with watching.job(problem, given, Use.HIDDEN_LAYER) as (given, train):
                training = Training.with_restarts(problem, given)
                train(training, given.iterations)
                result = report(training)
            load_weights(model, problem, training.layers())
        except BaseException:
            model.set_weights(weights)
            front.names = names
            raise
    return result


def _matched(rows: Rows, model: keras.Model) -> Rows:
    """The rows, if they have the model's columns and outputs."""
    table = rows.layout
    require_dense(table.x, "a `build_mlp` model")
    num_features, width = model.input_shape[-1], model.output_shape[-1]
    if table.x.shape[1] != num_features:
        raise ValueError(f"The model takes {num_features} columns, but `x` has {table.x.shape[1]}.")
    targets = table.y
    if targets.width == width:
        return rows
    if not isinstance(targets, Classes):
        raise ValueError(f"The model predicts {width} targets, but `y` has {targets.width}.")
    if set(targets.classes.tolist()) <= set(range(width)):
        # As in Keras, labels that are output indices need not all occur.
        return rows.with_classes(np.arange(width))
    raise ValueError(
        f"The model predicts {width} classes, but `y` has {targets.width}: "
        f"{columns.listing(targets.classes)}. Check `num_outputs` and `task` in `build_mlp`."
    )

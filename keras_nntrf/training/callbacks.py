"""Training under Keras's callbacks."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_nntrf.training.backup import Backup
from keras_nntrf.training.mlp import load_weights, to_model
from keras_nntrf.training.network import Dense
from keras_nntrf.training.problem import Problem
from keras_nntrf.training.restarts import Recipe, Trained, train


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
    if not team.any(lambda: callbacks):
        return train(problem, recipe, verbose, backup)
    shown = to_model(problem.network, problem.scaling.standardize) if model is None else model
    shown.stop_training = False
    shown.optimizer = getattr(shown, "optimizer", None)  # TensorBoard looks for one
    listeners = keras.callbacks.CallbackList(
        callbacks, model=shown, epochs=recipe.iterations, steps=1, verbose=verbose
    )

    def observe(iteration: int, loss: float, layers: list[Dense]) -> bool:
        def end_epoch() -> Any:
            listeners.on_epoch_begin(iteration - 1)
            load_weights(shown, problem, layers)
            listeners.on_epoch_end(iteration - 1, {"loss": loss})
            return shown.stop_training

        return team.any(end_epoch)

    # Through the team, so that a callback's error on one worker ends the fit on all.
    team.gather(listeners.on_train_begin)
    trained = train(problem, recipe, verbose, backup, observe)
    load_weights(shown, problem, trained.layers)
    team.gather(lambda: listeners.on_train_end({"loss": float(trained.result.losses.min())}))
    return trained

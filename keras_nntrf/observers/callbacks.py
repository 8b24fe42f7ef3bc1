"""Keras's callbacks as an observer."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.method.directions import without_bottleneck
from keras_nntrf.method.problem import Problem
from keras_nntrf.method.training import Training
from keras_nntrf.mlp.model import load_weights, read_layers, to_model
from keras_nntrf.observers.observer import Observer, logs


def check_callbacks(callbacks: Any) -> None:
    if any(isinstance(c, keras.callbacks.BackupAndRestore) for c in keras.tree.flatten(callbacks)):
        raise ValueError(
            "`BackupAndRestore` cannot resume this training: it saves neither the solver's "
            "history nor the other restarts. Pass `backup_dir` instead."
        )


class Callbacks(Observer):
    """Shows callbacks the best run so far in `model`, or in a new one.

    All calls go through the team, so that a callback's error on one worker ends the fit on all.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback] | None,
        problem: Problem,
        model: keras.Model | None,
        epochs: int,
        verbose: int,
    ) -> None:
        if model is None:
            # Seeded, or its unused weights would take random numbers from an unseeded training.
            model = to_model(problem.network, problem.scaling.standardize, seed=0)
        model.stop_training = False
        model.optimizer = getattr(model, "optimizer", None)  # TensorBoard looks for one
        self._problem, self._model, self._team = problem, model, problem.rows.team
        self._callbacks = keras.callbacks.CallbackList(
            callbacks, model=model, epochs=epochs, steps=1, verbose=verbose
        )
        self._begun, self._has_ended = -1, False
        self._latest: Training | None = None
        self._team.gather(self._callbacks.on_train_begin)

    def _show(self) -> dict[str, float]:
        """Put the best run in the model, and return its logs."""
        assert self._latest is not None
        layers = self._latest.layers()
        is_refining = self._latest.problem.network != self._problem.network
        load_weights(
            self._model, self._problem, without_bottleneck(layers) if is_refining else layers
        )
        return logs(self._latest)

    def before_training(self, training: Training) -> None:
        self._latest = training

    def before_step(self, epoch: int) -> None:
        self._begun = epoch
        self._team.any(lambda: self._callbacks.on_epoch_begin(epoch))

    def after_step(self, training: Training, epoch: int) -> None:
        def end_epoch() -> bool:
            self._callbacks.on_epoch_end(epoch, self._show())
            return bool(self._model.stop_training)

        if epoch == self._begun:  # otherwise the last run has ended without a move
            training.is_stopped = self._team.any(end_epoch)

    def after_last_training(self) -> None:
        """End the callbacks, and adopt any weights that they leave, as `EarlyStopping` can."""
        assert self._latest is not None
        self._has_ended, last_logs, shown = True, self._show(), self._model.get_weights()
        self._team.gather(lambda: self._callbacks.on_train_end(last_logs))
        if self._team.any(lambda: not all(map(np.array_equal, shown, self._model.get_weights()))):
            self._latest.replacement = read_layers(self._model, self._problem)

    def after_job(self) -> None:
        if not self._has_ended:
            self.after_last_training()

"""What a backup, the callbacks and the progress bar have in common."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.data.reading import read_validation
from keras_nntrf.data.targets import Classes
from keras_nntrf.methods.network.engines import Engines
from keras_nntrf.methods.network.keras_model import load_weights, read_layers, to_model
from keras_nntrf.methods.network.reduction import without_bottleneck
from keras_nntrf.methods.network.training import Problem, Training


def logs(training: Training) -> dict[str, float]:
    """The latest losses, under Keras's names."""
    latest = {"loss": training.ranked()[0].loss}
    if training.validation_curve:
        latest["val_loss"] = training.validation_curve[-1]
    return latest


class Observer:
    """Is shown the trainings of one job, one after the other, as they advance in steps.

    An `epoch` counts the iterations of the whole job, from 0.
    """

    def before_training(self, training: Training) -> None:
        pass

    def before_step(self, epoch: int) -> None:
        pass

    def after_step(self, training: Training, epoch: int) -> None:
        """`epoch` is the last one that any run has completed."""

    def after_last_training(self) -> None:
        """Called before its outcome is used, if the job is known to need no further one."""

    def after_job(self) -> None:
        """Called only if the job has succeeded."""


class ProgressBar(Observer):
    """It is full only once the job is done."""

    def __init__(self, epochs: int, verbose: int) -> None:
        self._bar = keras.utils.Progbar(
            epochs, verbose=verbose, stateful_metrics=["loss", "val_loss"], unit_name="iteration"
        )
        self._done, self._values = 0, [("loss", 0.0)]

    def after_step(self, training: Training, epoch: int) -> None:
        self._done, self._values = epoch + 1, list(logs(training).items())
        self._bar.update(min(self._done, self._bar.target - 1), self._values)

    def after_job(self) -> None:
        self._bar.target = max(self._done, 1)  # the runs may have ended early
        self._bar.update(self._bar.target, self._values)


class Validation(Observer):
    """Adds the best run's loss after every iteration to the training's `validation_curve`.

    It has no decay, and is scaled to the training rows' weight, so that both losses compare.
    """

    def __init__(self, data: Any, problem: Problem) -> None:
        layout = problem.rows.layout
        rows = read_validation(data, layout, "are left out of `val_loss`")
        if isinstance(layout.targets, Classes):
            rows = rows.take(rows.y.values < layout.y.width)
        rows = rows.without_weightless_rows()
        self._engines = Engines(rows, problem.units)
        self._factor = problem.rows.summary.weight / rows.weights.sum()

    def after_step(self, training: Training, epoch: int) -> None:
        if len(training.validation_curve) < max(len(run.curve) for run in training.runs) - 1:
            network, point = training.problem.network, training.ranked()[0].state.point
            totals = self._engines.choose(network, training.iterations).evaluate(
                network, point[None]
            )
            training.validation_curve.append(float(totals[0, 0] * self._factor))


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

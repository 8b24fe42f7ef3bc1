"""The fit of a network from end to end: choose the weight decay, train, and report progress.

The training reports to observers. Those for the progress bar, the validation loss and Keras's
callbacks are here, and the one that saves it is in `backup.py`.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import compiling
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.backend.warning import warn
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.reading import read_validation
from keras_nntrf.data.targets import Classes
from keras_nntrf.methods.network.backup import BackupObserver, describe_problem
from keras_nntrf.methods.network.decay import DecayObjective, choose_decay, has_only_memorized
from keras_nntrf.methods.network.engines import Engines
from keras_nntrf.methods.network.keras_model import load_weights, read_layers, to_model
from keras_nntrf.methods.network.reduction import Reduction, Transformation, without_bottleneck
from keras_nntrf.methods.network.training import Observer, Problem, Training, TrainingSettings

_LOOKS_LEARNED = 0.2  # as a share of the loss of a constant prediction


def load_training_code(verbose: int) -> None:
    """Import the L-BFGS solver. If Numba must compile it, print a notice unless `verbose` is 0."""
    with compiling.announced(verbose):
        from keras_nntrf.methods.network import lbfgs  # noqa: F401


def train_network(
    problem: Problem,
    settings: TrainingSettings,
    objective: DecayObjective,
    options: FitOptions,
    size: int | float | None = None,
    model: keras.Model | None = None,
) -> tuple[Reduction, Transformation]:
    """Choose a network's weight decay and train it, with the observers that `options` ask for.

    `size` is as in `Reduction.transformation`. Callbacks see the training in `model`, if given.
    """
    team, backup = problem.rows.team, options.backup
    described = {**describe_problem(problem), **settings._asdict()}
    team.require_same({**described, "backup_dir": backup.is_kept})
    load_training_code(options.verbose)
    observers: list[Observer] = []
    if options.validation_data is not None:
        observers.append(ValidationLoss(options.validation_data, problem))
    observers.append(ProgressBar(options.verbose))
    if team.any(lambda: options.callbacks):
        observers.append(Callbacks(options.callbacks, problem, model, options.verbose))
    if backup.is_kept:  # last, so that a step is saved only once all observers have seen it
        observers.append(BackupObserver(backup))
    with one_blas_thread:
        decay = choose_decay(problem, settings.decay, objective)
        _warn_of_small_weights(problem, decay)
        reduction = Reduction(
            problem, settings._replace(decay=decay), (), observers, options.output_layer
        )
        transformation = reduction.fit(size)
    return reduction, transformation


def warn_of_memorizing(reduction: Reduction) -> None:
    problem, training = reduction.problem, reduction.training
    if problem.rows.prototype.targets is None:
        return
    with one_blas_thread:
        looks_learned = training.explained_share() > _LOOKS_LEARNED
        has_memorized = looks_learned and has_only_memorized(problem, reduction.settings)
    if has_memorized:
        warn(
            "The network has learned next to nothing but its training rows: on held-out rows it "
            "predicts `y` no better than chance could. Clusters in its outputs are not real. "
            "Check that `x` and `y` belong together, or add rows."
        )


def _warn_of_small_weights(problem: Problem, decay: float) -> None:
    summary = problem.rows.summary
    if decay > 0 and (weight := summary.weight / summary.num_rows) < 0.02:
        warn(
            f"The rows' mean weight is {weight:.2g}. Weights count as repeated rows, so `decay` "
            "will outweigh the data. Scale the weights to a mean near 1."
        )


def _logs(training: Training) -> dict[str, float]:
    """Return Keras logs with the `loss` and any `val_loss` of a network training's best restart."""
    latest = {"loss": training.ranked()[0].loss}
    if training.validation_curve:
        latest["val_loss"] = training.validation_curve[-1]
    return latest


class ProgressBar(Observer):
    """An observer that shows Keras's progress bar, which fills only when all training ends."""

    def __init__(self, verbose: int) -> None:
        self._verbose, self._done, self._values = verbose, 0, [("loss", 0.0)]

    def begin(self, settings: TrainingSettings, epochs: int) -> None:
        looks = {"stateful_metrics": ["loss", "val_loss"], "unit_name": "iteration"}
        self._bar = keras.utils.Progbar(epochs, verbose=self._verbose, **looks)

    def after_step(self, training: Training, epoch: int) -> None:
        self._done, self._values = epoch + 1, list(_logs(training).items())
        self._bar.update(min(self._done, self._bar.target - 1), self._values)

    def end(self) -> None:
        self._bar.target = max(self._done, 1)  # the runs may have ended early
        self._bar.update(self._bar.target, self._values)


class ValidationLoss(Observer):
    """An observer that appends the best restart's validation loss to `validation_curve`.

    The loss has no decay, and is scaled to the training rows' weight, so that both losses compare.
    """

    needs_every_iteration = True

    def __init__(self, data: Any, problem: Problem) -> None:
        prototype = problem.rows.prototype
        rows = read_validation(data, prototype, "are left out of `val_loss`")
        if isinstance(prototype.targets, Classes):
            rows = rows.take(rows.y.values < prototype.y.width)
        rows = rows.without_weightless_rows()
        self._engines = Engines(rows, problem.scalings)
        self._factor = problem.rows.summary.weight / rows.weights.sum()

    def after_step(self, training: Training, epoch: int) -> None:
        if len(training.validation_curve) < max(len(run.curve) for run in training.runs) - 1:
            network, point = training.problem.network, training.ranked()[0].state.point
            totals = self._engines.choose(network, training.iterations).evaluate(
                network, point[None]
            )
            training.validation_curve.append(float(totals[0, 0] * self._factor))


class Callbacks(Observer):
    """An observer that runs Keras callbacks, and shows them the best restart as a Keras model.

    All workers make each call together, so that a callback's error on one ends the fit on all.
    """

    needs_every_iteration = True

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback] | None,
        problem: Problem,
        model: keras.Model | None,
        verbose: int,
    ) -> None:
        if model is None:
            # Seeded, or its unused weights would take random numbers from an unseeded training.
            model = to_model(problem.network, problem.scaling.standardize, seed=0)
        model.stop_training = False
        model.optimizer = getattr(model, "optimizer", None)  # TensorBoard looks for one
        self._problem, self._model, self._team = problem, model, problem.rows.team
        self._callbacks = keras.callbacks.CallbackList(callbacks, model=model)
        self._verbose, self._begun, self._has_ended = verbose, -1, False
        self._latest: Training | None = None

    def begin(self, settings: TrainingSettings, epochs: int) -> None:
        self._callbacks.set_params({"epochs": epochs, "steps": 1, "verbose": self._verbose})
        self._team.gather(self._callbacks.on_train_begin)

    def _show(self) -> dict[str, float]:
        """Load the best restart's weights into the callbacks' Keras model, and return its logs."""
        assert self._latest is not None
        layers = self._latest.layers()
        is_refining = self._latest.problem.network != self._problem.network
        load_weights(
            self._model, self._problem, without_bottleneck(layers) if is_refining else layers
        )
        return _logs(self._latest)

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

    def end(self) -> None:
        if not self._has_ended:
            self.after_last_training()

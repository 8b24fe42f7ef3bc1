"""Running a user's job: its trainings advance in steps, and observers see each step."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import compiling
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data.stream import Stream
from keras_nntrf.methods.network.architecture import loss_of_best_constant
from keras_nntrf.methods.network.backup import Backup, BackupObserver, describe_problem
from keras_nntrf.methods.network.decay import Use, choose_decay
from keras_nntrf.methods.network.observers import Callbacks, Observer, ProgressBar, Validation
from keras_nntrf.methods.network.training import (
    Problem,
    Trainer,
    Training,
    TrainingResult,
    TrainingSettings,
)

_LEAST_EXPLAINED = 0.02  # of the loss of a constant
_WORK_PER_STEP = 4e9  # rows x parameters x evaluations: under a second, so that Ctrl-C is heard


@dataclasses.dataclass(frozen=True)
class Watching:
    """What a user asks to see and keep of a job."""

    verbose: int = 0
    callbacks: Sequence[keras.callbacks.Callback] | None = None
    backup: Backup = dataclasses.field(default_factory=Backup)
    validation_data: Any = None
    model: keras.Model | None = None  # for the callbacks, if they are not to get a new one

    @contextlib.contextmanager
    def job(
        self, problem: Problem, settings: TrainingSettings, use: Use, further_iterations: int = 0
    ) -> Iterator[tuple[TrainingSettings, Trainer]]:
        """The settings with their decay chosen, and a trainer for all trainings in the block."""
        team, epochs = problem.rows.team, settings.iterations + further_iterations
        team.require_same(
            {**describe_problem(problem), **vars(settings), "backup_dir": self.backup.is_kept}
        )
        compiling.load_training_code(self.verbose)
        is_validated = self.validation_data is not None
        observers: list[Observer] = (
            [Validation(self.validation_data, problem)] if is_validated else []
        )
        with one_blas_thread:
            decay = choose_decay(problem, settings.decay, use)
        settings = dataclasses.replace(settings, decay=decay)
        _warn_of_small_weights(problem, decay)
        observers.append(ProgressBar(epochs, self.verbose))
        if has_callbacks := team.any(lambda: self.callbacks):
            observers.append(Callbacks(self.callbacks, problem, self.model, epochs, self.verbose))
        if self.backup.is_kept:  # last, so that a step counts as done once all have seen it
            observers.append(BackupObserver(self.backup, settings))
        with one_blas_thread:
            yield (
                settings,
                _Stepper(observers, has_callbacks or is_validated, further_iterations > 0),
            )
        for observer in reversed(observers):
            observer.after_job()


class _Stepper:
    """A `Trainer` that pauses for the observers: about once a second, or at every iteration."""

    def __init__(
        self, observers: Sequence[Observer], every_iteration: bool, has_sequel: bool
    ) -> None:
        self._observers, self._every_iteration = observers, every_iteration
        self._earlier_epochs, self._has_sequel = 0, has_sequel

    def __call__(self, training: Training, until: int) -> None:
        _share_starts(training)
        for observer in self._observers:
            observer.before_training(training)
        stride = self._stride(training)
        while training.iteration < until and not training.has_ended:
            for observer in self._observers:
                observer.before_step(self._earlier_epochs + training.iteration)
            pause = min(until, training.iteration + stride)
            training.advance(pause, ahead=pause if self._every_iteration else until)
            for observer in self._observers:
                observer.after_step(training, self._earlier_epochs + _completed(training) - 1)
        self._earlier_epochs += _completed(training)
        if training.is_stopped or not self._has_sequel:
            for observer in self._observers:
                observer.after_last_training()
        self._has_sequel = False

    def _stride(self, training: Training) -> int:
        rows, network = training.problem.rows, training.problem.network
        if self._every_iteration or isinstance(rows, Stream):  # whose source may be slow
            return 1
        filled_rows = 1 + rows.x.size // rows.x.shape[1]  # of a sparse matrix, the non-zeros count
        work = filled_rows * network.num_parameters * len(training.runs)
        return int(np.clip(_WORK_PER_STEP // work, 1, 1000))


def _completed(training: Training) -> int:
    return min(training.iteration, max(len(run.curve) for run in training.runs) - 1)


def _share_starts(training: Training) -> None:
    """Give all workers the first one's starting points, which may be unseeded or rounded apart."""
    states = [run.state for run in training.runs]
    points = training.problem.rows.team.first(lambda: [state.point for state in states])
    for state, point in zip(states, points, strict=True):
        state.point[:] = state.trial[:] = point


def _warn_of_small_weights(problem: Problem, decay: float) -> None:
    summary = problem.rows.summary
    if decay > 0 and (weight := summary.weight / summary.num_rows) < 0.02:
        warnings.warn(
            f"The rows' mean weight is {weight:.2g}. Weights count as repeated rows, so `decay` "
            "will outweigh the data. Scale the weights to a mean near 1.",
            stacklevel=2,
        )


def _warn_if_nothing_is_learned(training: Training) -> None:
    rows, best = training.problem.rows, training.ranked()[0]
    # A run that was cut short says nothing about the data.
    if rows.layout.targets is None or (best.is_short_of(np.inf) and len(best.curve) <= 20):
        return
    penalty = training.decay * float(best.state.point @ best.state.point)
    if best.loss - penalty > (1 - _LEAST_EXPLAINED) * loss_of_best_constant(rows):
        warnings.warn(
            f"The network has learned next to nothing: with decay={training.decay:g} it predicts "
            "`y` hardly better than a constant does. Check that `x` and `y` belong together. If "
            "they do, try a smaller `decay`, `standardize=True`, or `NonlinearLayer`.",
            stacklevel=3,
        )


def report(training: Training) -> TrainingResult:
    """The record of an ended training, with a warning if it has gone wrong."""
    _warn_if_nothing_is_learned(training)
    runs, targets = training.runs, training.problem.rows.layout.targets
    names = None if targets is None else targets.names
    reasons = [run.stop_reason for run in runs]
    if training.is_stopped and training.iteration < training.iterations:
        reasons = ["callback" if reason == "iterations" else reason for reason in reasons]
    best = runs.index(training.ranked()[0])
    if diverged := reasons.count("diverged"):
        message = f"{diverged} of {len(runs)} restarts diverged and were dropped."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    curves = tuple(np.array(run.curve[1:]) for run in runs)
    return TrainingResult(
        losses=np.array([run.loss for run in runs]),
        best_restart=best,
        classes=None if names is None else np.array(names),
        decay=training.decay,
        loss_curves=curves,
        iterations=tuple(map(len, curves)),
        stop_reasons=tuple(reasons),
        val_loss_curve=np.array(training.validation_curve) if training.validation_curve else None,
    )

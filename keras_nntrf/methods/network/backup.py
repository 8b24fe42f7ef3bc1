"""Saving and restoring of the solver's state for every restart of a training."""

from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from keras_nntrf.data.backup import Backup, Snapshot
from keras_nntrf.methods.network.training import Observer, Problem, Training, TrainingSettings


class BackupObserver(Observer):
    """An observer that resumes a network's training from a backup, and saves each step."""

    def __init__(self, backup: Backup) -> None:
        self._backup, self._is_first = backup, True

    def begin(self, settings: TrainingSettings, epochs: int) -> None:
        self._given = settings

    def before_training(self, training: Training) -> None:
        if not self._is_first:
            self._backup = self._backup.part("refining")
        problem, given = training.problem, self._given._asdict() if self._is_first else {}
        saved = self._backup.resume(problem.rows, describe_problem(problem) | given)
        if saved and "starting_weights" in saved:
            training.start_from(saved["starting_weights"])
        elif saved:
            _restore(training, saved)
        self._is_first = False

    def after_step(self, training: Training, epoch: int) -> None:
        self._backup.save(lambda: _snapshot(training))


def describe_problem(problem: Problem) -> dict[str, Any]:
    """Return a network's widths, loss and input scaling, under the names that users know."""
    return {
        "size": problem.network.widths,
        "task": problem.network.loss,
        # A scaling that only centres counts as standardising, with scales of 1.
        "standardize": [problem.scaling.standardize, bool((problem.scaling.scale != 1).any())],
    }


def _snapshot(training: Training) -> Snapshot:
    """Collect a network training's L-BFGS state as arrays, with the restarts on the first axis."""
    states, curves = zip(*((run.state, run.curve) for run in training.runs), strict=True)
    by_field = zip(states[0]._fields, zip(*states, strict=True), strict=True)
    arrays = {name: np.array(parts) for name, parts in by_field}
    return {
        **arrays,
        "scalars": structured_to_unstructured(arrays["scalars"][:, 0]),
        "curves": np.concatenate(curves),
        "curve_lengths": np.array([len(curve) for curve in curves]),
        "validation_curve": np.array(training.validation_curve),
        "iteration": np.array(training.iteration),
        "interrupted": np.array(training.is_stopped),
    }


def _restore(training: Training, saved: Snapshot) -> None:
    curves = np.split(saved["curves"], saved["curve_lengths"].cumsum()[:-1])
    for index, run in enumerate(training.runs):
        for name, array in run.state._asdict().items():
            array[:] = tuple(saved[name][index]) if name == "scalars" else saved[name][index]
        run.curve = curves[index].tolist()
    training.validation_curve = saved["validation_curve"].tolist()
    training.iteration, training.is_stopped = int(saved["iteration"]), bool(saved["interrupted"])

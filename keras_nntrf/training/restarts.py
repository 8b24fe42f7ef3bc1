"""Train several times from random weights and keep the lowest loss."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_nntrf import settings
from keras_nntrf.training.backup import Backup
from keras_nntrf.training.network import Dense
from keras_nntrf.training.problem import Problem
from keras_nntrf.training.progress import start_runs, strides
from keras_nntrf.training.result import TrainingResult
from keras_nntrf.training.runs import restarts_of

# Gets the iteration, the lowest loss and that restart's weights. Returns True to stop.
Observer = Callable[[int, float, list[Dense]], bool]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The settings of a training."""

    iterations: int
    restarts: int
    decay: float | str
    seed: int | None

    @classmethod
    def checked(cls, iterations: Any, restarts: Any, decay: Any, seed: Any) -> "Recipe":
        return cls(
            settings.count("iterations", iterations),
            settings.count("restarts", restarts),
            settings.amount_or_auto("decay", decay),
            settings.seed(seed),
        )


@dataclasses.dataclass(frozen=True)
class Trained:
    restarts: list[list[Dense]]  # the weights of those that did not diverge, best first
    result: TrainingResult

    @property
    def layers(self) -> list[Dense]:
        return self.restarts[0]


def resolve_decay(decay: float | str, hidden_size: int | None = None) -> float:
    """The best constants on the study's development sets, where rules by shape did no better."""
    if decay != "auto":
        return float(decay)
    return 1.0 if hidden_size is None else 0.3


def ranked(losses: np.ndarray) -> list[int]:
    """The runs that did not diverge, best first."""
    if not np.isfinite(losses).any():
        raise FloatingPointError(
            "Every restart diverged: the loss or its gradient is beyond float32. Use "
            "`standardize=True`, and smaller sample weights or `decay`."
        )
    return [i for i in np.argsort(losses, kind="stable").tolist() if np.isfinite(losses[i])]


def train(
    problem: Problem, recipe: Recipe, verbose: int, backup: Backup, observer: Observer | None = None
) -> Trained:
    team, summary = problem.rows.team, problem.rows.summary
    team.require_same({**problem.describe(), **vars(recipe), "backup_dir": backup.is_kept})
    decay, seed = resolve_decay(recipe.decay), team.first(lambda: settings.draw_seed(recipe.seed))
    if decay > 0 and (weight := summary.weight / summary.num_rows) < 0.02:
        warnings.warn(
            f"The rows' mean weight is {weight:.2g}. Weights count as repeated rows, so `decay` "
            "will outweigh the data. Scale the weights to a mean near 1.",
            stacklevel=2,
        )
    runs = start_runs(problem, restarts_of(problem.network, decay, seed, recipe.restarts))
    backup.resume(runs, problem, {**vars(recipe), "decay": decay})
    bar = keras.utils.Progbar(
        recipe.iterations, verbose=verbose, stateful_metrics=["loss"], unit_name="iteration"
    )
    for _ in strides(runs, recipe.iterations, backup, in_step=observer is not None):
        best = ranked(runs.losses)[0]
        loss, reached = float(runs.losses[best]), max(map(len, runs.curves)) - 1
        if observer and reached >= runs.iteration:
            stop = observer(runs.iteration, loss, runs.layers(best))
            runs.interrupted = stop and runs.iteration < recipe.iterations
        done = runs.finished or runs.iteration == recipe.iterations
        bar.update(reached if done else runs.iteration, [("loss", loss)], finalize=done)

    order, reasons = ranked(runs.losses), runs.stop_reasons
    if diverged := reasons.count("diverged"):
        message = f"{diverged} of {len(reasons)} restarts diverged and were dropped."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    curves = tuple(np.array(curve[1:]) for curve in runs.curves)
    result = TrainingResult(
        runs.losses,
        order[0],
        problem.classes,
        decay,
        curves,
        tuple(map(len, curves)),
        tuple(reasons),
    )
    return Trained([runs.layers(index) for index in order], result)

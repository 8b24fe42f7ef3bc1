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
from keras_nntrf.training.runs import restarts_of

# Gets the iteration, the lowest loss and that restart's weights. Returns True to stop.
Observer = Callable[[int, float, list[Dense]], bool]


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingResult:
    """What happened in each restart of a training.

    Attributes:
        losses: The final loss of each restart, decay included. Infinite if it diverged.
        best_restart: The index of the restart that was kept.
        classes: The labels in the order of the network's outputs. None for regression.
        decay: The weight decay that was used.
        loss_curves: For each restart, its loss after each iteration.
        iterations: For each restart, the number of iterations it ran.
        stop_reasons: For each restart, `"iterations"` (it ran them all), `"negligible_loss"`,
            `"converged"`, `"callback"` or `"diverged"`.
    """

    losses: np.ndarray
    best_restart: int
    classes: np.ndarray | None
    decay: float
    loss_curves: tuple[np.ndarray, ...] = dataclasses.field(repr=False)
    iterations: tuple[int, ...]
    stop_reasons: tuple[str, ...]


def result_to_json(result: TrainingResult) -> dict[str, Any]:
    return {
        "losses": [loss if np.isfinite(loss) else None for loss in result.losses.tolist()],
        "classes": None if result.classes is None else result.classes.tolist(),
        "decay": result.decay,
        "loss_curves": [curve.tolist() for curve in result.loss_curves],
        "stop_reasons": list(result.stop_reasons),
    }


def result_from_json(saved: dict[str, Any]) -> TrainingResult:
    losses = np.array([np.inf if loss is None else loss for loss in saved["losses"]])
    return TrainingResult(
        losses=losses,
        best_restart=int(losses.argmin()),
        classes=None if saved["classes"] is None else np.array(saved["classes"]),
        decay=saved["decay"],
        loss_curves=tuple(map(np.array, saved["loss_curves"])),
        iterations=tuple(map(len, saved["loss_curves"])),
        stop_reasons=tuple(saved["stop_reasons"]),
    )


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


def _agreed_seed(problem: Problem, recipe: Recipe, backup: Backup) -> int:
    """The first worker's seed, once it is clear that all workers mean the same training."""
    mine = {**problem.describe(), **vars(recipe), "backup_dir": backup.is_kept}
    replies = problem.rows.team.gather(lambda: (mine, settings.draw_seed(recipe.seed)))
    first, seed = replies[0]
    if differing := [name for name in first if any(r[name] != first[name] for r, _ in replies)]:
        raise ValueError(f"All workers need the same settings, but {', '.join(differing)} differ.")
    return int(seed)


def train(
    problem: Problem, recipe: Recipe, verbose: int, backup: Backup, observer: Observer | None = None
) -> Trained:
    decay, seed = resolve_decay(recipe.decay), _agreed_seed(problem, recipe, backup)
    summary = problem.rows.summary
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

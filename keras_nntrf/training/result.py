"""The record of a training, and its form in a layer's config."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingResult:
    """What happened in each restart of a training.

    Attributes:
        losses: The final loss of each restart, decay included. Infinite if it diverged.
        best_restart: The index of the restart that was kept.
        classes: The classes or labels, in the order of the network's outputs. None for regression.
        decay: The weight decay that was used.
        loss_curves: For each restart, its loss after each iteration.
        iterations: For each restart, the number of iterations it ran.
        stop_reasons: For each restart, `"iterations"` (it ran them all), `"negligible_loss"`,
            `"converged"`, `"line_search_failed"` (no step lowered the loss, although the gradient
            says that one should), `"callback"` or `"diverged"`.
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

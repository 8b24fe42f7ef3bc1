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
        val_loss_curve: With `validation_data`, the `val_loss` after each iteration. That is the
            leading restart's mean loss on those rows, without decay, on the scale of `losses`.
    """

    losses: np.ndarray
    best_restart: int
    classes: np.ndarray | None
    decay: float
    loss_curves: tuple[np.ndarray, ...] = dataclasses.field(repr=False)
    iterations: tuple[int, ...]
    stop_reasons: tuple[str, ...]
    val_loss_curve: np.ndarray | None = dataclasses.field(default=None, repr=False)


def result_to_json(result: TrainingResult) -> dict[str, Any]:
    return {
        "losses": [loss if np.isfinite(loss) else None for loss in result.losses.tolist()],
        "classes": None if result.classes is None else result.classes.tolist(),
        "decay": result.decay,
        "loss_curves": [curve.tolist() for curve in result.loss_curves],
        "stop_reasons": list(result.stop_reasons),
        "val_loss_curve": None if result.val_loss_curve is None else result.val_loss_curve.tolist(),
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
        val_loss_curve=np.array(saved["val_loss_curve"]) if saved.get("val_loss_curve") else None,
    )

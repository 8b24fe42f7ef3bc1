"""Pictures of what an `adapt` did."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from keras_nntrf import settings
from keras_nntrf.plots import style
from keras_nntrf.training.result import TrainingResult


def losses(result: Any, *, ax: Axes | None = None) -> Axes:
    """Draw each restart's loss against its iterations, with the kept restart in bold.

    After a training with `validation_data`, a dashed line shows `val_loss`.

    Args:
        result: A `TrainingResult`, or an adapted layer that has one.
    """
    result = getattr(result, "training_result", result)
    if not isinstance(result, TrainingResult):
        raise ValueError("`result` must be a `TrainingResult`, or a layer trained by `adapt`.")
    ax = style.axes(ax)
    count = len(result.loss_curves)
    for index, (curve, color) in enumerate(
        zip(result.loss_curves, style.colors(count), strict=True)
    ):
        best = index == result.best_restart
        note = " (kept)" if best else " (diverged)" * (result.stop_reasons[index] == "diverged")
        ax.plot(
            np.arange(1, len(curve) + 1),
            curve,
            color=color,
            linewidth=2.5 if best else 1,
            marker="." if len(curve) < 3 else None,
            label=f"restart {index}{note}" if best or count <= 10 else None,
        )
    if (validated := result.val_loss_curve) is not None:
        ax.plot(np.arange(1, len(validated) + 1), validated, "k--", label="validation")
    drawn = np.concatenate(result.loss_curves)
    wide = len(drawn) > 0 and drawn.max() > 20 * drawn.min() > 0
    ax.set(xlabel="iteration", ylabel="loss", yscale="log" if wide else "linear")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def importances(layer: Any, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """Draw a bar for each of the `top` most important columns.

    Args:
        layer: An adapted `NNTrfLayer` or `NonlinearLayer`, or its `column_importances` or
            `feature_importances`.
    """
    shares = getattr(layer, "column_importances", layer)
    if not isinstance(shares, pd.Series):
        raise ValueError(
            "`layer` must be an `NNTrfLayer` or `NonlinearLayer`, or its `column_importances`."
        )
    shown = shares.nlargest(settings.count("top", top))
    ax = style.axes(ax, 7.5, 1.2 + 0.25 * len(shown))
    ax.barh(np.arange(len(shown)), shown.to_numpy())
    labels = [
        style.short(name) if isinstance(name, str) else f"column {name}" for name in shown.index
    ]
    ax.set_yticks(np.arange(len(shown)), labels, **style.LITERAL)
    rest = f" (the top {len(shown)} of {len(shares)} inputs)" * (len(shown) < len(shares))
    ax.set(xlabel=f"share of importance{rest}", ylabel="input", ylim=(len(shown) - 0.4, -0.6))
    return ax

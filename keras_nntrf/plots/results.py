"""Plots of the results of `adapt`, a search or `compare`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from keras_nntrf.data import checks
from keras_nntrf.methods.network.training import TrainingResult
from keras_nntrf.plots import style

_SETTINGS = ("size", "hidden_size", "decay", "iterations", "sigmoid", "k")


def losses(result: Any, *, ax: Axes | None = None) -> Axes:
    """Plot a network's training loss by iteration for each restart, the kept one in bold.

    A dashed line shows `val_loss`, for a `DeepMetricLayer` or after a training with
    `validation_data`. A dotted one marks the epoch that a `DeepMetricLayer` has kept.

    Args:
        result: A `TrainingResult`, or an adapted layer that has one.
    """
    result = getattr(result, "training_result", result)
    if not isinstance(result, TrainingResult):
        raise ValueError("`result` must be a `TrainingResult`, or a layer trained by `adapt`.")
    ax = style.axes(ax)
    count, stride = len(result.loss_curves), result.epoch_length or 1
    for index, (curve, color) in enumerate(
        zip(result.loss_curves, style.colors(count), strict=True)
    ):
        best = index == result.best_restart
        note = " (kept)" if best else " (diverged)" * (result.stop_reasons[index] == "diverged")
        label = f"restart {index}{note}" if result.epoch_length is None else "training"
        ax.plot(
            stride * np.arange(1, len(curve) + 1),
            curve,
            color=color,
            linewidth=2.5 if best else 1,
            marker="." if len(curve) < 3 else None,
            label=label if best or count <= 10 else None,
        )
    if (validated := result.val_loss_curve) is not None:
        ax.plot(stride * np.arange(1, len(validated) + 1), validated, "k--", label="validation")
    if result.epoch_length is not None:
        kept = 1 + int(np.abs(result.loss_curves[0] - result.losses[0]).argmin())
        ax.axvline(stride * kept, color="gray", linestyle=":", label="kept")
    drawn = np.concatenate(result.loss_curves)
    wide = len(drawn) > 0 and drawn.max() > 20 * drawn.min() > 0
    ax.set(xlabel="iteration", ylabel="loss", yscale="log" if wide else "linear")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def importances(layer: Any, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """Draw a bar chart of a fitted layer's `top` largest feature importances.

    Args:
        layer: An adapted layer that has importances, or its `column_importances` or
            `feature_importances`.
    """
    shares = getattr(layer, "column_importances", layer)
    if not isinstance(shares, pd.Series):
        raise ValueError(
            "`layer` must be one with importances, such as an `NNTrfLayer`, or its "
            "`column_importances`."
        )
    shown = shares.nlargest(checks.count("top", top))
    ax = style.axes(ax, 7.5, 1.2 + 0.25 * len(shown))
    ax.barh(np.arange(len(shown)), shown.to_numpy())
    labels = [
        style.short(name) if isinstance(name, str) else f"column {name}" for name in shown.index
    ]
    ax.set_yticks(np.arange(len(shown)), labels, **style.LITERAL)
    rest = f" (the top {len(shown)} of {len(shares)} inputs)" * (len(shown) < len(shares))
    ax.set(xlabel=f"share of importance{rest}", ylabel="input", ylim=(len(shown) - 0.4, -0.6))
    return ax


def _best_for_each_value(results: pd.DataFrame, setting: str) -> pd.DataFrame:
    """Return the best search score per value of a hyperparameter. `results` is best first."""
    if setting == "k" and "k_scores" in results.attrs:
        results = pd.DataFrame(results.attrs["k_scores"])
    best = results.drop_duplicates(setting)
    order = pd.to_numeric(best[setting], errors="coerce").fillna(-1).to_numpy(float).argsort()
    best = best.iloc[order].reindex(columns=[setting, "knn_score", "std"])
    labels = [f"{setting} = {None if pd.isna(value) else value}" for value in best[setting]]
    return best.assign(label=labels).drop(columns=setting)


def search(tuner: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the best validation score that each hyperparameter value reached in a search.

    A bar is the standard deviation over the folds, and the grey band is the winner's. Values whose
    dots lie in that band are about as good as the winner. `k` is shown for the winning trial.

    Args:
        tuner: An `NNTrfTuner` after `search`, or its `results()`.
    """
    results = tuner if isinstance(tuner, pd.DataFrame) else tuner.results()
    results = results.dropna(subset="knn_score")
    if results.empty:
        raise ValueError("No trial has completed. Call `search` first.")
    results = results.sort_values("knn_score", ascending=False, kind="stable")
    groups = [_best_for_each_value(results, name) for name in _SETTINGS if name in results]
    groups = [group for group in groups if len(group) > 1] or groups[:1]
    rows = pd.concat(groups, ignore_index=True).fillna({"std": 0})
    ax = style.axes(ax, 6.4, 1.2 + 0.24 * len(rows))

    best, spread = results["knn_score"].iloc[0], results.iloc[0].get("std", 0)
    ax.axvspan(best - spread, best + spread, color="0.92", zorder=0)
    ax.errorbar(rows["knn_score"], rows.index, xerr=rows["std"], fmt="o", linewidth=1)
    winners = rows[rows["knn_score"] == best]
    ax.plot(winners["knn_score"], winners.index, "*", color="C3", markersize=13, zorder=3)
    for end in np.cumsum([len(group) for group in groups[:-1]]):
        ax.axhline(end - 0.5, color="0.7", linewidth=0.8)
    for row, score in enumerate(rows["knn_score"]):
        ax.text(1.02, row, f"{score:#.4g}", va="center", transform=ax.get_yaxis_transform())
    ax.set_yticks(rows.index, rows["label"])
    ax.set_ylim(len(rows) - 0.5, -0.5)
    name = style.short(results.attrs.get("scoring") or "score")
    ax.set_xlabel(f"best {name}: mean and standard deviation over folds", **style.LITERAL)
    return ax


def comparison(results: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the mean and range of fold scores for each dimension reducer and predictor.

    Args:
        results: What `compare` returned.
    """
    if not {"reducer", "predictor", "score"} <= set(getattr(results, "columns", ())):
        raise ValueError("`results` must be the DataFrame that `compare` returns.")
    reducers, predictors = (list(results[name].unique()) for name in ("reducer", "predictor"))
    ax = style.axes(ax, 7.2, 1.4 + len(reducers) * (0.2 + 0.1 * len(predictors)))
    colors, labels = style.colors(len(predictors)), []
    for row, reducer in enumerate(reducers):
        own = results[results["reducer"] == reducer]
        for index, predictor in enumerate(predictors):
            folds = own.loc[own["predictor"] == predictor, "score"].dropna()
            height = row + 0.7 * ((index + 0.5) / len(predictors) - 0.5)
            ax.hlines(height, folds.min(), folds.max(), color=colors[index], linewidth=1)
            ax.plot(folds.mean(), height, "o", color=colors[index])
        if row % 2:
            ax.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
        widths, failed = own["num_outputs"].dropna(), own["score"].isna().sum()
        notes = [f"{widths.mean():.0f} outputs"] if len(widths) else []
        labels.append(
            f"{style.short(reducer)}\n({', '.join(notes + [f'{failed} failed'] * bool(failed))})"
        )
    ax.set_yticks(range(len(reducers)), labels, **style.LITERAL)
    name = style.short(results.attrs.get("scoring", "score"))
    ax.set_xlabel(f"{name}: mean and range over folds", **style.LITERAL)
    ax.set(ylabel="reducer", ylim=(len(reducers) - 0.5, -0.5))
    style.legend(ax, predictors, colors, "predictor")
    return ax

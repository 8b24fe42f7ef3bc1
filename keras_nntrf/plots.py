"""Pictures of outputs, trainings and searches. Each takes `ax=None` and returns the axes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf import neighbors, settings
from keras_nntrf.data.features import require_dense
from keras_nntrf.data.table import read_matrix
from keras_nntrf.data.targets import Classes, Targets
from keras_nntrf.data.task import read_targets
from keras_nntrf.training.result import TrainingResult

try:
    import matplotlib.pyplot as plt
    from matplotlib import colormaps, lines, patheffects, ticker
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("The plots need matplotlib: install keras_nntrf's `plots` extra.") from error

__all__ = ["comparison", "embedding", "importances", "losses", "search"]

# Users' names and labels are drawn as they are, never as mathematics or TeX.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_LEGEND = 40
_MAX_LABEL = 40
_JUDGED_ROWS = 2000
_JUDGED_OUTPUTS = 12


def _axes(ax: Axes | None, width: float = 6.4, height: float = 4.8) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1] if ax is None else ax


def _short(label: Any) -> str:
    text = str(label)
    return text if len(text) <= _MAX_LABEL else f"{text[: _MAX_LABEL - 13]}…{text[-12:]}"


def _colors(count: int) -> np.ndarray:
    if count > 20:
        # Golden-angle hues at three depths keep neighbours in the legend apart.
        hues = colormaps["hsv"](np.arange(count) * 0.382 % 1)[:, :3]
        return hues * np.resize([0.95, 0.7, 0.45], count)[:, None]
    paired = colormaps["tab20"](np.arange(20))[:, :3]
    return np.concatenate([paired[::2], paired[1::2]])[:count]


def _legend(ax: Axes, labels: Sequence[Any], colors: np.ndarray, title: str) -> None:
    marks = [lines.Line2D([], [], color=color, marker="o", linestyle="") for color in colors]
    legend = ax.legend(
        marks,
        [""] * len(marks),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=-(-len(marks) // 16),
        frameon=False,
        columnspacing=0.6,
        handletextpad=0.1,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=_short(label), **_LITERAL)


def _most_telling(z: np.ndarray, targets: Targets | None) -> list[int]:
    """The two outputs in which neighbours agree most on the target, or that vary most."""
    if z.shape[1] <= 2:
        return list(range(z.shape[1]))
    if targets is None or len(z) < 3:
        return sorted(np.argsort(-z.var(axis=0))[:2].tolist())
    rows = np.random.default_rng(0).permutation(len(z))[:_JUDGED_ROWS]
    z, values = z[rows] / (z.std(axis=0) + 1e-30), targets.values[rows]

    def disagreement(outputs: Sequence[int]) -> float:
        part = z[:, list(outputs)]
        near = values[neighbors.nearest(part, part, min(6, len(z)))]
        gaps = near - values[:, None]
        return float(np.mean(gaps != 0 if isinstance(targets, Classes) else gaps**2))

    singles = sorted(range(z.shape[1]), key=lambda output: disagreement([output]))
    return list(min(itertools.combinations(sorted(singles[:_JUDGED_OUTPUTS]), 2), key=disagreement))


def embedding(z: Any, y: Any = None, *, task: str = "auto", ax: Axes | None = None) -> Axes:
    """Scatter the two most telling outputs, coloured by class or on a scale of the target.

    Args:
        z: A layer's outputs, such as `layer(x)`, or any other matrix.
        y: Labels, or one numeric target. Without it, the outputs that vary most are drawn.
        task: `"classification"`, `"regression"`, or `"auto"` to tell from `y`.
    """
    require_dense(z, "`embedding`")
    features, row_shape = read_matrix(z)
    values = features.values
    if np.isnan(values).any():
        raise ValueError("`z` has missing values. Pass a layer's outputs, which have none.")
    targets = None if y is None else read_targets(y, settings.task(task), row_shape)
    if targets is not None and not isinstance(targets, Classes) and targets.width > 1:
        raise ValueError(f"A colour scale shows one target, but `y` has {targets.width}.")
    shown = _most_telling(values, targets)
    names = [_short(features.names[i]) if features.names else f"output {i}" for i in shown]
    generator = np.random.default_rng(0)
    points = np.column_stack([values[:, shown], generator.random(len(values))])[:, :2]
    # In random order, so that no class hides the others.
    order = generator.permutation(len(points))
    style: dict[str, Any] = {"s": np.clip(20_000 / len(points), 0.6, 25), "linewidths": 0}
    ax = _axes(ax, 7.2)
    dots = ax.scatter(*points[order].T, rasterized=len(points) > 5000, **style)
    ax.set_xlabel(names[0], **_LITERAL)
    ax.set_ylabel([*names, "random spread"][1], **_LITERAL)
    if targets is None:
        return ax
    if not isinstance(targets, Classes):
        dots.set_array(targets.values[order, 0])
        ax.figure.colorbar(dots, ax=ax).set_label(
            _short(getattr(y, "name", None) or "target"), **_LITERAL
        )
        return ax
    colors = _colors(targets.width)
    dots.set_facecolor(colors[targets.values[order]].tolist())
    if targets.width <= _MAX_LEGEND:
        _legend(ax, targets.classes.tolist(), colors, "class")
    if targets.width > 10:
        # So many colours cannot be told apart, so each class is also named where it lies.
        halo = [patheffects.withStroke(linewidth=2.5, foreground="white")]
        for code in np.argsort(-np.bincount(targets.values))[
            : min(len(set(targets.values)), _MAX_LEGEND)
        ]:
            left, up = np.median(points[targets.values == code], axis=0)
            label = _short(targets.classes[code])
            ax.text(left, up, label, ha="center", va="center", path_effects=halo, **_LITERAL)
    return ax


def losses(result: Any, *, ax: Axes | None = None) -> Axes:
    """Draw each restart's loss against its iterations, with the kept restart in bold.

    Args:
        result: A `TrainingResult`, or an adapted layer that has one.
    """
    result = getattr(result, "training_result", result)
    if not isinstance(result, TrainingResult):
        raise ValueError("`result` must be a `TrainingResult`, or a layer trained by `adapt`.")
    ax = _axes(ax)
    count = len(result.loss_curves)
    for index, (curve, color) in enumerate(zip(result.loss_curves, _colors(count), strict=True)):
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
    drawn = np.concatenate(result.loss_curves)
    wide = len(drawn) > 0 and drawn.max() > 20 * drawn.min() > 0
    ax.set(xlabel="iteration", ylabel="training loss", yscale="log" if wide else "linear")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def importances(layer: Any, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """Draw a bar for each of the `top` most important columns.

    Args:
        layer: An adapted `NNTrfLayer`, or its `column_importances` or `feature_importances`.
    """
    shares = getattr(layer, "column_importances", layer)
    if not isinstance(shares, pd.Series):
        raise ValueError("`layer` must be an `NNTrfLayer`, or its `column_importances`.")
    shown = shares.nlargest(settings.count("top", top))
    ax = _axes(ax, height=1.2 + 0.25 * len(shown))
    ax.barh(np.arange(len(shown)), shown.to_numpy())
    labels = [_short(name) if isinstance(name, str) else f"column {name}" for name in shown.index]
    ax.set_yticks(np.arange(len(shown)), labels, **_LITERAL)
    rest = f" (the top {len(shown)} of {len(shares)} inputs)" * (len(shown) < len(shares))
    ax.set(xlabel=f"share of importance{rest}", ylabel="input", ylim=(len(shown) - 0.4, -0.6))
    return ax


def search(tuner: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the score over size and iterations, with a block for each sigmoid setting.

    A cell shows the best of its trials, and a star marks the winner.

    Args:
        tuner: An `NNTrfTuner` after `search`, or its `results()`.
    """
    results = tuner if isinstance(tuner, pd.DataFrame) else tuner.results()
    results = results.dropna(subset="knn_score")
    if results.empty:
        raise ValueError("No trial has completed. Call `search` first.")
    counts, sigmoids = sorted(set(results["iterations"])), sorted(set(results["sigmoid"]))
    grid = results.pivot_table("knn_score", "size", ["sigmoid", "iterations"], "max")
    grid = grid.reindex(columns=pd.MultiIndex.from_product([sigmoids, counts]))
    ax = _axes(ax, 9 if grid.shape[1] > 12 else 6.4)
    # A few hopeless settings would otherwise take up the whole colour scale.
    low = np.nanquantile(grid, 0.15, method="lower")
    image = ax.imshow(grid, aspect="auto", origin="lower", vmin=low)
    extend = "min" if low > np.nanmin(grid) else "neither"
    ax.figure.colorbar(image, ax=ax, label="KNN score", extend=extend)
    ax.set_xticks(range(grid.shape[1]), [str(count) for _, count in grid.columns], rotation=90)
    ax.set_yticks(range(len(grid)), [str(size) for size in grid.index])
    ax.set(xlabel="iterations", ylabel="size")
    for block, sigmoid in enumerate(sigmoids):
        middle = (block + 0.5) / len(sigmoids)
        ax.text(middle, 1.02, f"sigmoid={sigmoid}", ha="center", transform=ax.transAxes)
    if len(sigmoids) > 1:
        ax.axvline(len(counts) - 0.5, color="white", linewidth=4)
    best = results.iloc[results["knn_score"].argmax()]
    column = grid.columns.get_loc((best["sigmoid"], best["iterations"]))
    ax.plot(column, grid.index.get_loc(best["size"]), "*", color="red", markersize=14)
    return ax


def comparison(results: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw each reducer's mean score under each predictor, with a line over the folds' range.

    Args:
        results: What `compare` returned.
    """
    if not {"reducer", "predictor", "score"} <= set(getattr(results, "columns", ())):
        raise ValueError("`results` must be the DataFrame that `compare` returns.")
    reducers, predictors = (list(results[name].unique()) for name in ("reducer", "predictor"))
    ax = _axes(ax, 7.2, 1.4 + len(reducers) * (0.2 + 0.1 * len(predictors)))
    colors, labels = _colors(len(predictors)), []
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
            f"{_short(reducer)}\n({', '.join(notes + [f'{failed} failed'] * bool(failed))})"
        )
    ax.set_yticks(range(len(reducers)), labels, **_LITERAL)
    name = results.attrs.get("scoring", "score")
    ax.set(
        xlabel=f"{name}: mean and range over folds",
        ylabel="reducer",
        ylim=(len(reducers) - 0.5, -0.5),
    )
    _legend(ax, predictors, colors, "predictor")
    return ax

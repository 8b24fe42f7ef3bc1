"""The scatter plot of a layer's outputs."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.ndimage
from matplotlib import colors, patheffects
from matplotlib.axes import Axes

from keras_nntrf.data import checks
from keras_nntrf.data.table import Table, read_matrix, require_dense
from keras_nntrf.data.targets import Classes, Targets, read_targets
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.plots import style
from keras_nntrf.plots.view import class_centers, class_names, most_telling, within_view
from keras_nntrf.validation.scores import DEFAULT_NAMES

_TAG_SIZE, _LETTER_WIDTH = 0.04, 0.014  # as shares of the panel
_SPOTS, _FEW_VALUES = 200, 10


def embedding(
    z: Any, y: Any = None, *, task: str = "auto", held_out: Any = None, ax: Axes | None = None
) -> Axes:
    """Scatter an embedding's two most informative dimensions, coloured by class or target.

    Each class is named where it lies, by a number if there are over 10. Rows that lie far from all
    the others are drawn as crosses at the edge.

    Args:
        z: A model, whose training rows are drawn at their `held_out_embedding`. Or outputs, such
            as `model.embed(new_rows)`. A reducer's own outputs for its training rows flatter it.
        y: Labels, or one numeric target. Without it, the outputs that vary most are drawn.
        task: `"classification"`, `"regression"`, or `"auto"` to tell from `y`.
        held_out: `(z, y)` for rows that the layer was not adapted on. They are drawn over the
            others, which are then pale. If they miss their own colour, the layer has overfitted.
            Rows without labels come as `(z, None)` or as `z` alone, and are drawn in black.
    """
    if isinstance(z, PipelineModel):
        places, labels, title = _training_rows(z, y)
        task = _task_of(z, labels) if task == "auto" else task
        ax = embedding(places, labels, task=task, held_out=held_out, ax=ax)
        ax.set_title(title)
        return ax
    features, targets = _read(z, y, checks.task(task))
    values, num_seen = features.x, len(features.x)
    shown, has_label = most_telling(values, targets), np.full(num_seen, targets is not None)
    if held_out is not None:
        values, targets, has_label = _with_held_out(values, targets, held_out, task)
    generator = np.random.default_rng(0)
    points = np.column_stack([values[:, shown], generator.random(len(values))])[:, :2]
    centers = class_centers(points[has_label], targets) if isinstance(targets, Classes) else {}
    points, is_outside = within_view(points, centers)

    tags, entries = class_names(targets) if isinstance(targets, Classes) else ({}, {})
    legend_width, legend_height = style.legend_size(list(entries.values()))
    height = max(4.8, legend_height)
    ax = style.axes(ax, 1.25 * height + max(legend_width, 1.2), height)

    # In random order, so that no class hides the others.
    order, colored = generator.permutation(len(points)), None
    is_later, label_places = np.arange(len(points)) >= num_seen, has_label.cumsum() - 1
    for is_drawn, look in _looks(is_later, is_outside, has_label):
        if not len(rows := order[is_drawn[order]]):
            continue
        if has_label[rows[0]]:
            look |= _coloring(targets, label_places[rows])
        else:
            look["color"] = "C0" if targets is None else "black" if is_later[rows[0]] else "gray"
        dots = ax.scatter(*points[rows].T, rasterized=len(rows) > 5000, **look)
        colored = dots if has_label[rows[0]] else colored

    names = [style.short(features.names[i]) if features.names else f"output {i}" for i in shown]
    ax.set_ylabel([*names, "random spread"][1], **style.LITERAL)
    notes = _notes(points[~is_outside], int(is_outside.sum()))
    if held_out is not None:
        outlined = "Outlined: held-out rows. Pale: training rows."
        notes.insert(0, outlined if has_label[-1] else "Black: further rows, without labels.")
    ax.set_xlabel("\n".join([names[0], *notes]), **style.LITERAL)  # the title is left to the user
    if isinstance(targets, Classes):
        title = "class" if len(entries) == targets.width else f"the {len(entries)} largest classes"
        style.legend(ax, list(entries.values()), style.colors(targets.width)[list(entries)], title)
        _draw_tags(ax, tags, centers, points)
    elif colored is not None:
        label = style.short(getattr(y, "name", None) or "target")
        ax.figure.colorbar(colored, ax=ax).set_label(label, **style.LITERAL)
    return ax


def _training_rows(model: PipelineModel, y: Any) -> tuple[np.ndarray, Any, str]:
    """Return the training rows' out-of-fold embedding, their labels, and a plot title."""
    model.require_reducer()
    if (places := model.held_out_embedding) is None:
        raise ValueError(
            "This model has no held-out places of its training rows. It lacks a predictor, had too "
            "few distinct rows, or was saved without them. Draw `model.embed(new_rows)` instead."
        )
    is_held, title = ~np.isnan(places[:, 0]), "Training rows as held out"
    if y is not None and len(y) != len(places):
        raise ValueError(
            f"`y` has {len(y):,} labels, but the model has {len(places):,} training rows."
        )
    if not is_held.all():
        title = f"{is_held.sum():,} of {len(places):,} training rows, as held out"
    if model.held_out_score is not None:
        title += f": {DEFAULT_NAMES[model.predictor.learned_task]} {model.held_out_score:.3f}"
    labels = y if y is None or isinstance(y, pd.Series) else np.asarray(y)
    return places[is_held], None if labels is None else labels[is_held], title


def _task_of(model: PipelineModel, y: Any) -> str:
    """Tell from the model whether to plot `y` as "classification", "regression" or "auto"."""
    classes = None if model.predictor is None else model.predictor.classes
    if np.ndim(y) == 1 and classes is not None and pd.Series(y).isin(classes).all():
        return "classification"
    is_regressor = model.predictor is not None and classes is None
    are_numbers = y is not None and np.asarray(y).dtype.kind in "iuf"
    are_amounts = is_regressor and are_numbers and len(np.unique(y)) > _FEW_VALUES
    return "regression" if are_amounts else "auto"


def _looks(
    is_later: np.ndarray, is_outside: np.ndarray, has_label: np.ndarray
) -> list[tuple[np.ndarray, dict[str, Any]]]:
    """Return a mask and scatter marker style each for training, held-out and outlying points."""
    size = np.clip(20_000 / len(is_later), 2.5, 25)
    pale = {"alpha": 0.3 if size > 5 else 0.45} if is_later.any() else {}
    later_size = np.clip(5000 / max(is_later.sum(), 1), 0.7, max(size, 9))
    outlined = {"s": later_size, "edgecolors": "black", "linewidths": min(later_size / 25, 0.3)}
    if not has_label[is_later].any():  # black dots would hide the colours
        outlined, pale = {"s": max(later_size / 3, 0.7), "linewidths": 0}, {}
    crosses = {"s": 30, "marker": "x"}
    return [
        (~is_later & ~is_outside, {"s": size, "linewidths": 0, **pale}),
        (is_later & ~is_outside, outlined),
        (is_outside & has_label, {**crosses}),
        (is_outside & ~has_label, {**crosses}),
    ]


def _read(z: Any, y: Any, task: str) -> tuple[Table, Targets | None]:
    require_dense(z, "`embedding`")
    features, row_shape = read_matrix(z)
    if np.isnan(features.x).any():
        raise ValueError("`z` has missing values. Pass a layer's outputs, which have none.")
    targets = None if y is None else read_targets(y, task, row_shape)
    if targets is not None and not isinstance(targets, Classes) and targets.width > 1:
        raise ValueError(f"A colour scale shows one target, but `y` has {targets.width}.")
    return features, targets


def _with_held_out(
    z: np.ndarray, targets: Targets | None, held_out: Any, task: str
) -> tuple[np.ndarray, Targets | None, np.ndarray]:
    """Append held-out rows to the embedding `z`. Return it, the targets and a has-label mask."""
    held_out = held_out if isinstance(held_out, tuple | list) else (held_out, None)
    if len(held_out) != 2:
        raise ValueError("`held_out` must be `(z, y)`, in which `y` can be None.")
    more, more_targets = _read(held_out[0], held_out[1], targets.task if targets else task)
    if more.x.shape[1] != z.shape[1]:
        raise ValueError(f"`held_out` needs {z.shape[1]} outputs, but has {more.x.shape[1]}.")
    has_label = np.repeat([targets is not None, more_targets is not None], [len(z), len(more.x)])
    if targets is not None and more_targets is not None:
        joined = np.concatenate([targets.as_given(), more_targets.as_given()])
        targets = read_targets(joined, targets.task, (len(joined),))
    return np.vstack([z, more.x]), targets or more_targets, has_label


def _coloring(targets: Targets | None, rows: np.ndarray) -> dict[str, Any]:
    assert targets is not None
    if isinstance(targets, Classes):
        return {"c": style.colors(targets.width)[targets.values[rows]]}
    scale = colors.Normalize(*np.quantile(targets.values, [0.01, 0.99]))
    return {"c": targets.values[rows, 0], "norm": scale}


def _notes(points: np.ndarray, num_outside: int) -> list[str]:
    notes = []
    if num_outside:
        notes.append(f"Crosses at the edge: {num_outside} of the rows, from further out.")
    if np.ptp(points, axis=0).all() and abs(np.corrcoef(points.T)[0, 1]) > 0.99:
        notes.append("These outputs repeat one direction, as linear ones often do for two")
        notes.append("classes. NonlinearLayer also shows how rows differ within a class.")
    return notes


def _draw_tags(
    ax: Axes, tags: dict[int, str], centers: dict[int, np.ndarray], points: np.ndarray
) -> None:
    """Label each class in a scatter plot at the nearest free spot, with a line to its centre."""
    ax.margins(0.08)  # so that a full panel has room at its edge
    low, high = np.array([ax.get_xlim(), ax.get_ylim()]).T
    spots = (np.indices((_SPOTS, _SPOTS)).reshape(2, -1).T + 0.5) / _SPOTS
    has_point = np.histogramdd((points - low) / (high - low), _SPOTS, [(0, 1)] * 2)[0] > 0
    halo = [patheffects.withStroke(linewidth=2.5, foreground="white")]
    line = {"arrowstyle": "-", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 0}
    taken: list[tuple[np.ndarray, np.ndarray]] = []
    for code in [code for code in tags if code in centers]:
        size = np.array([max(_TAG_SIZE, _LETTER_WIDTH * len(tags[code]) + 0.02), _TAG_SIZE])
        covers = scipy.ndimage.maximum_filter(has_point, (size * _SPOTS + 2).astype(int)).ravel()
        distances = np.linalg.norm(spots - (centers[code] - low) / (high - low), axis=1) + covers
        distances[(np.abs(spots - 0.5) > 0.5 - size / 2).any(axis=1)] = np.inf
        for other, other_size in taken:
            distances[(np.abs(spots - other) <= (size + other_size) / 2).all(axis=1)] = np.inf
        spot = spots[distances.argmin()]
        ax.annotate(
            tags[code],
            tuple(centers[code]),
            tuple(low + spot * (high - low)),
            arrowprops=line,
            ha="center",
            va="center",
            size=9,
            path_effects=halo,
            **style.LITERAL,
        )
        taken.append((spot, size))

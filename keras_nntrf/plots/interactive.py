"""A model's map as a Plotly figure, in which each row can be looked at."""

import html
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.colors import to_hex

from keras_nntrf.data import columns
from keras_nntrf.data.targets import Classes, Numbers, Targets, read_targets
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.plots import outputs, style

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_DRAWN_AS_SVG = 3000  # WebGL draws more, and stays smooth
_COLUMNS_SHOWN, _LONGEST_CELL, _MOST_NAMED = 5, 80, 80
_GRAY, _RED = "#c4c4c4", "#d62728"
_NOVELTY_SCALE = [(0, "#d9d9d9"), (0.8, "#9ecae1"), (0.95, "#fdae61"), (1, "#a50026")]


class _Rows(NamedTuple):
    """What the model says of some rows. It may have no predictor, and no record for novelty."""

    points: np.ndarray
    predictions: Targets | None
    confidence: np.ndarray | None
    novelty: np.ndarray | None
    cells: dict[str, np.ndarray]


class _Coloring(NamedTuple):
    """A value for each row of each trace. A trace without values gets one plain colour."""

    values: tuple[np.ndarray | None, np.ndarray | None]
    scale: Any
    limits: tuple[float, float]
    names: Sequence[str] = ()  # of the whole numbers from 0 on, if the values are codes


def explore(
    model: Any, x: Any, y: Any = None, *, query: Any = None, hover: Sequence[Any] | None = None
) -> "Figure":
    """The two most telling outputs of a pipeline's reducer, as an interactive Plotly figure.

    Hovering over a row shows its label, prediction, confidence and novelty. Buttons switch the
    colour between label, prediction, mistakes and novelty. A notebook shows the figure, and its
    `write_html("map.html")` writes one file that works offline. That file holds what is shown.

    Args:
        model: A model from `adapt_pipeline` or `auto_pipeline`.
        x: Raw rows, such as the training rows.
        y: Their labels, or one numeric target.
        query: More raw rows, which need no labels. They are drawn as diamonds over the others.
        hover: The names of the columns to show for a row, or for an array their positions. They
            need not be inputs of the model. None is a frame's first five.
    """
    try:
        import plotly.graph_objects as go
    except ImportError as error:
        raise ImportError("`explore` needs Plotly: install keras_nntrf's `plots` extra.") from error
    if not isinstance(model, PipelineModel):
        raise ValueError(
            f"`model` must come from `adapt_pipeline`. Received: {type(model).__name__}"
        )
    if isinstance(hover, str):
        hover = [hover]
    own = _ask(model, x, hover, is_query=False)
    labels = _read_labels(y, len(own.points), own.predictions)
    traces = [own] if query is None else [own, _ask(model, query, hover, is_query=True)]
    shown = outputs.most_telling(own.points, labels or own.predictions)
    generator = np.random.default_rng(0)
    places = [
        np.column_stack([rows.points[:, shown], generator.random(len(rows.points))])[:, :2]
        for rows in traces
    ]

    colorings = _colorings(traces, labels)
    first = next(iter(colorings.values()), _Coloring((None, None), "Viridis", (0, 1)))
    num_points = sum(map(len, places))
    kind = go.Scatter if num_points <= _MOST_DRAWN_AS_SVG else go.Scattergl
    figure = go.Figure(layout=_layout(shown))
    for index, (rows, points) in enumerate(zip(traces, places, strict=True)):
        texts = _hover_texts(rows, None if index else labels, "query row" if index else "row")
        trace = kind(
            x=points[:, 0], y=points[:, 1], hovertext=texts, hoverinfo="text", mode="markers"
        )
        figure.add_trace(
            trace.update(name=("rows", "query")[index], marker=_marker(num_points, bool(index)))
        )
    figure.plotly_restyle(_restyling(first, len(traces)))
    buttons = [
        {"label": name, "method": "restyle", "args": [_restyling(coloring, len(traces))]}
        for name, coloring in colorings.items()
    ]
    menu = {
        "type": "buttons",
        "direction": "right",
        "x": 0,
        "xanchor": "left",
        "y": 1.01,
        "yanchor": "bottom",
    }
    figure.update_layout(
        updatemenus=[{**menu, "buttons": buttons}],
        annotations=_cluster_names(places[0], labels or own.predictions),
        showlegend=query is not None,
    )
    return figure


def _literal(text: Any, most: int = _LONGEST_CELL) -> str:
    """Plotly renders tags and entities, and in a notebook what stands between dollar signs."""
    return html.escape(style.short(text, most), quote=False).replace("$", "&#36;")


def _ask(model: PipelineModel, x: Any, hover: Sequence[Any] | None, is_query: bool) -> _Rows:
    predictions: Targets | None = None
    points, confidence = model.embed(x), None
    if points.ndim != 2 or not len(points):
        raise ValueError(f"`explore` needs some rows, but their outputs have shape {points.shape}.")
    if (predictor := model.predictor) is not None:
        found = model.through_steps(x, model.pipeline_steps().index(predictor) + 1)
        if predictor.learned_task == "classification":
            classes = np.array(predictor.learned_target().classes)
            predictions, confidence = Classes(found.argmax(axis=1), classes), found.max(axis=1)
        elif found.shape[1] == 1:
            predictions = Numbers(found)
    novelty = model.novelty(x) if model.has_novelty() else None
    return _Rows(points, predictions, confidence, novelty, _cells(x, hover, is_query))


def _cells(x: Any, hover: Sequence[Any] | None, is_query: bool) -> dict[str, np.ndarray]:
    parts = columns.named_parts(x)
    if parts is None:
        array = columns.to_array(x, "`x`") if hover else np.empty((0, 0))
        parts = dict(zip(map(str, range(array.shape[-1])), array.T, strict=True))
    names = list(parts)[:_COLUMNS_SHOWN] if hover is None else list(map(str, hover))
    if not is_query and (unknown := [name for name in names if name not in parts]):
        raise ValueError(f"`hover` names columns that are not in `x`: {columns.listing(unknown)}.")

    def shown(value: Any) -> str:
        return _literal(f"{value:.7g}" if isinstance(value, float) else columns.as_text(value))

    read = (columns.read_column(name, parts[name]) for name in names if name in parts)
    return {column.name: columns.per_value(shown, column.values.ravel(), "") for column in read}


def _read_labels(y: Any, num_rows: int, predictions: Targets | None) -> Targets | None:
    if y is None:
        return None
    labels = read_targets(y, "auto" if predictions is None else predictions.task, (num_rows,))
    if not isinstance(labels, Classes) and labels.width > 1:
        raise ValueError(f"A colour shows one target, but `y` has {labels.width}. Leave it out.")
    return labels


def _names(targets: Targets) -> np.ndarray:
    if isinstance(targets, Classes):
        return np.array(list(map(_literal, targets.names)), object)[targets.values]
    return np.char.mod("%.5g", targets.values[:, 0]).astype(object)


def _hover_texts(rows: _Rows, labels: Targets | None, title: str) -> list[str]:
    lines: dict[str, Any] = {
        "label": labels and _names(labels),
        "prediction": rows.predictions and _names(rows.predictions),
        "confidence": None if rows.confidence is None else np.char.mod("%.2f", rows.confidence),
        "novelty": None if rows.novelty is None else np.char.mod("%.2f", rows.novelty),
    }
    pairs = [*lines.items(), *((_literal(name), cells) for name, cells in rows.cells.items())]
    texts = f"<b>{title} " + pd.Series(range(len(rows.points))).astype(str).astype(object) + "</b>"
    for name, values in pairs:
        if values is not None:
            texts += f"<br>{name}: " + values.astype(object)
    return list(texts)


def _colorings(traces: list[_Rows], labels: Targets | None) -> dict[str, _Coloring]:
    """Those that can be shown, by name. A query has no labels, and so no mistakes."""
    own, query, found = traces[0], traces[-1], {}
    targets = {"label": (labels, None), "prediction": (own.predictions, query.predictions)}
    known = [part for pair in targets.values() for part in pair if part is not None]
    for name, pair in targets.items():
        if pair[0] is not None:
            found[name] = _by_target(pair, known)
    if isinstance(labels, Classes) and isinstance(own.predictions, Classes):
        is_wrong = labels.among(own.predictions.classes).values != own.predictions.values
        found["mistakes"] = _by_code((is_wrong, None), ["right", "wrong"], [_GRAY, _RED])
    elif labels is not None and own.predictions is not None:
        errors = (own.predictions.values - labels.values)[:, 0]
        reach = float(np.quantile(np.abs(errors), 0.99)) or 1.0
        found["mistakes"] = _Coloring(
            (errors, None), [(0, "#2166ac"), (0.5, _GRAY), (1, _RED)], (-reach, reach)
        )
    if own.novelty is not None:
        found["novelty"] = _Coloring((own.novelty, query.novelty), _NOVELTY_SCALE, (0, 1))
    return found


def _by_target(pair: tuple[Targets | None, Targets | None], known: list[Targets]) -> _Coloring:
    """Labels and predictions share their colours, so `known` has them all."""
    if not isinstance(known[0], Classes):
        low, high = np.quantile(known[0].values, [0.01, 0.99])
        own, query = (None if part is None else part.values[:, 0] for part in pair)
        return _Coloring((own, query), "Viridis", (low, high))
    names = list(dict.fromkeys(name for part in known for name in part.names or ()))
    classes = np.array(names, object)
    own, query = (
        part.among(classes).values if isinstance(part, Classes) else None for part in pair
    )
    return _by_code((own, query), names, list(map(to_hex, style.colors(len(names)))))


def _by_code(codes: tuple[Any, Any], names: Sequence[Any], colors: Sequence[str]) -> _Coloring:
    steps = [
        ((place + end) / len(colors), color) for place, color in enumerate(colors) for end in (0, 1)
    ]
    return _Coloring(codes, steps, (-0.5, len(names) - 0.5), [_literal(name, 30) for name in names])


def _restyling(coloring: _Coloring, num_traces: int) -> dict[str, list[Any]]:
    """What Plotly's `restyle` takes: for each property, its value in each trace."""
    ticks = list(range(len(coloring.names)))[:: 1 + len(coloring.names) // 40]
    shared = {
        "colorscale": coloring.scale,
        "cmin": coloring.limits[0],
        "cmax": coloring.limits[1],
        "colorbar.tickmode": "array" if ticks else "auto",
        "colorbar.tickvals": ticks,
        "colorbar.ticktext": [coloring.names[tick] for tick in ticks],
    }
    colors = [
        plain if values is None else np.round(values.astype(float), 4).tolist()
        for values, plain in zip(coloring.values[:num_traces], (_GRAY, "white"), strict=False)
    ]
    return {"marker.color": colors} | {f"marker.{k}": [v] * num_traces for k, v in shared.items()}


def _marker(count: int, is_query: bool) -> dict[str, Any]:
    size = float(np.clip(300 / np.sqrt(count), 3, 8))
    if is_query:
        return {
            "size": size + 1.5,
            "symbol": "diamond",
            "line": {"color": "black", "width": size / 8},
            "showscale": False,
        }
    return {
        "size": size,
        "opacity": 0.75,
        "showscale": True,
        "colorbar": {"thickness": 14, "outlinewidth": 0},
    }


def _layout(shown: list[int]) -> dict[str, Any]:
    names = [*(f"output {index}" for index in shown), "random spread"]
    return {
        "template": "simple_white",
        "xaxis": {"title": names[0]},
        "yaxis": {"title": names[1]},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "align": "left"},
        "legend": {"orientation": "h", "x": 0, "y": -0.12},
        "margin": {"t": 60},
    }


def _cluster_names(points: np.ndarray, targets: Targets | None) -> list[dict[str, Any]]:
    if not isinstance(targets, Classes):
        return []
    centers, sizes = outputs.class_centers(points, targets), np.bincount(targets.values)
    largest = sorted(centers, key=lambda code: -sizes[code])[:_MOST_NAMED]
    look = {"showarrow": False, "bgcolor": "rgba(255,255,255,0.7)", "yshift": 14}
    look["font"] = {"size": 13 if len(largest) <= 20 else 9}
    return [
        {
            "x": centers[code][0],
            "y": centers[code][1],
            "text": _literal(targets.names[code], 30),
            **look,
        }
        for code in largest
    ]

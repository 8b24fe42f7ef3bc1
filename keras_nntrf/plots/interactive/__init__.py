"""An interactive Plotly map of a model's outputs, with details of each row on hover."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_nntrf.data.targets import Classes, Numbers, Targets
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.plots import view
from keras_nntrf.plots.interactive import names
from keras_nntrf.plots.interactive.colorings import GRAY, Coloring, class_colors, colorings
from keras_nntrf.plots.interactive.hover import texts
from keras_nntrf.plots.interactive.rows import Rows, has_held_out_rows
from keras_nntrf.plots.interactive.traces import Group, Traces

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_IN_LEGEND = 300
# In pixels. The margins are fixed, so that neither a colour bar nor long names shrink the map.
_MAP_HEIGHT, _TOP, _SIDE, _BELOW = names.SMALLEST_MAP[1], 150, 8, 24
_LEGEND_LINE, _HIGHEST_LEGEND = 20, 285  # Plotly scrolls one that is over 30% of the figure
_UPLOADS = ["sendChartToCloud", "sendDataToCloud", "editInChartStudio"]


def explore(
    model: Any, x: Any, y: Any = None, *, query: Any = None, hover: Sequence[Any] | None = None
) -> "Figure":
    """Plot the two most informative outputs of a pipeline's reducer as an interactive figure.

    Hovering over a row shows its label, prediction, confidence and novelty. Buttons switch the
    colour between label, prediction, mistakes and novelty. A click in the legend hides a class, and
    a double click shows it alone. A notebook shows the figure, and its `write_html("map.html")`
    writes one file that works offline. That file holds what is shown.

    Training rows get the model's `held_out_predictions`, so that their mistakes are real.

    Args:
        model: A model from `adapt_pipeline` or `auto_pipeline`.
        x: Raw rows, such as the training rows.
        y: Their labels, or one numeric target.
        query: More raw rows, or a tuple of them and their labels. They are drawn as diamonds.
        hover: The names of up to 20 columns to show for a row, or for an array their positions.
            They need not be inputs of the model. None is a frame's first five.
    """
    try:
        import plotly.graph_objects as go
    except ImportError as error:
        raise ImportError("`explore` needs Plotly: install keras_nntrf's `plots` extra.") from error
    if not isinstance(model, PipelineModel):
        raise ValueError(
            f"`model` must come from `adapt_pipeline`. Received: {type(model).__name__}"
        )
    parts = [(x, y)]
    if query is not None:
        parts.append(query if isinstance(query, tuple) and len(query) == 2 else (query, None))
    rows = Rows.of(model, parts)
    shown_columns = [hover] if isinstance(hover, str) else hover
    descriptions = texts(rows, [raw for raw, _ in parts], shown_columns)

    has_target, targets = _targets(rows)
    shown = view.most_telling(rows.outputs[has_target] if targets else rows.outputs, targets)
    spread = np.random.default_rng(0).random(len(rows.outputs))
    points = np.column_stack([rows.outputs[:, shown], spread])[:, :2]
    classes = targets if isinstance(targets, Classes) else None
    centers = view.class_centers(points[has_target], classes) if classes else {}
    tags, entries = view.class_names(classes, _MOST_IN_LEGEND) if classes else ({}, {})
    points, is_outside = view.within_view(points, centers)
    descriptions[is_outside] += "<br><i>It lies further out.</i>"
    ranges = _ranges(points)

    groups, by_name = _groups(rows, entries), colorings(rows)
    traces = Traces(rows, points, is_outside, descriptions, groups)
    notes, tagged = _notes(model, rows, shown), names.annotations(points, ranges, centers, tags)
    layout = _layout(ranges, len(groups)) | {"annotations": notes + tagged}
    layout["updatemenus"] = _buttons(by_name, traces, notes, tagged)
    figure, first = go.Figure(traces.data, layout), next(iter(by_name.values()))
    figure.plotly_restyle(*traces.recoloring(first))
    figure.plotly_relayout(_color_bar(first))
    return figure


def _targets(rows: Rows) -> tuple[np.ndarray, Targets | None]:
    """Return a mask of the rows that have a label or a prediction, and their targets."""
    has_target = ~np.isnan(rows.targets)
    values = rows.targets[has_target]
    if not len(values):
        return has_target, None
    if rows.classes is None:
        return has_target, Numbers(values[:, None])
    return has_target, Classes(values.astype(int), rows.classes)


def _ranges(points: np.ndarray) -> np.ndarray:
    room = 0.06 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    return np.array([points.min(axis=0) - room, points.max(axis=0) + room])


def _groups(rows: Rows, entries: dict[int, str]) -> list[Group]:
    """Group the rows into legend entries. An unlabelled row goes with its predicted class."""
    if not entries:
        groups = [Group("rows", GRAY, ~rows.is_query), Group("query", GRAY, rows.is_query)]
    else:
        colors, targets = class_colors(rows), rows.targets
        groups = [Group(name, colors[code], targets == code) for code, name in entries.items()]
        groups.append(Group("other rows", GRAY, ~np.isin(targets, list(entries))))
    return [group for group in groups if group.is_member.any()]


def _notes(model: PipelineModel, rows: Rows, shown: list[int]) -> list[dict[str, Any]]:
    """Return the annotations above and below the map. Titles would move with a colour bar."""
    above = ""
    if rows.is_training.any():
        above = "Training rows show their held-out predictions."
    elif model.predictor is not None and not has_held_out_rows(model):
        above = "Any training rows look better than new rows will."
    across, up, *_ = [*(f"output {index}" for index in shown), "random spread"]
    below = f"Across: {across}. Up: {up}." + " Diamonds: the query." * bool(rows.is_query.any())
    look: dict[str, Any] = {"xref": "paper", "yref": "paper", "x": 0, "showarrow": False}
    look |= {"xanchor": "left", "yanchor": "top", "font": {"size": 10}}
    return [look | {"text": above or " ", "y": 1, "yshift": 86}, look | {"text": below, "y": 0}]


def _layout(ranges: np.ndarray, num_entries: int) -> dict[str, Any]:
    bottom = _BELOW + min(_LEGEND_LINE * (num_entries + 1), _HIGHEST_LEGEND)
    axis = {"showticklabels": False, "ticks": "", "mirror": True, "linecolor": GRAY}
    return {
        "template": "simple_white",
        "xaxis": axis | {"range": ranges[:, 0].tolist()},
        "yaxis": axis | {"range": ranges[:, 1].tolist()},
        "height": _TOP + _MAP_HEIGHT + bottom,
        "margin": {"t": _TOP, "b": bottom, "l": _SIDE, "r": _SIDE, "autoexpand": False},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": -_BELOW / _MAP_HEIGHT,
            "yanchor": "top",
            "font": {"size": 11},
            "traceorder": "normal",
        },
        "showlegend": num_entries > 1,
        "coloraxis": {
            "cmin": 0,
            "cmax": 1,
            "colorbar": {
                "orientation": "h",
                "y": 1,
                "yanchor": "bottom",
                "len": 0.8,
                "thickness": 10,
                "ypad": 2,
                "outlinewidth": 0,
                "tickfont": {"size": 10},
                "title": {"side": "top", "font": {"size": 11}},
            },
        },
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"size": 12}},
        "modebar": {"remove": _UPLOADS},  # the page can hold customers' texts
    }


def _color_bar(coloring: Coloring) -> dict[str, Any]:
    """Return the arguments of Plotly's `relayout` that show or hide the colour bar."""
    if (bar := coloring.bar) is None:
        return {"coloraxis.showscale": False}
    return {
        "coloraxis.showscale": True,
        "coloraxis.colorscale": bar.scale,
        "coloraxis.colorbar.title.text": bar.title,
        "coloraxis.colorbar.tickvals": list(bar.ticks),
        "coloraxis.colorbar.ticktext": list(bar.ticks.values()),
    }


def _buttons(
    by_name: dict[str, Coloring], traces: Traces, notes: list[Any], tagged: list[Any]
) -> list[dict[str, Any]]:
    buttons = []
    for name, coloring in by_name.items():
        colors, places = traces.recoloring(coloring)
        arguments = [colors, _color_bar(coloring), places]
        buttons.append({"label": name, "method": "update", "args": arguments})
    look = {
        "type": "buttons",
        "direction": "right",
        "y": 1 + (_TOP - 28) / _MAP_HEIGHT,
        "yanchor": "top",
        "font": {"size": 10},
    }
    menus = [look | {"x": 0, "xanchor": "left", "buttons": buttons}]
    if tagged:
        on, off = ([{"annotations": given}] for given in (notes + tagged, notes))
        switch = {"label": "names", "method": "relayout", "args": on, "args2": off}
        menus.append(look | {"x": 1, "xanchor": "right", "buttons": [switch]})
    return menus

"""An interactive map of a model's outputs. Plotly draws the points, and HTML does the rest."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.plots import view
from keras_nntrf.plots.interactive import details
from keras_nntrf.plots.interactive.colorings import colorings
from keras_nntrf.plots.interactive.rows import NOVEL, Rows, has_held_out_rows

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_DRAWN_AS_SVG = 3000  # WebGL draws more, and stays smooth
_KEY = {"x": "✖ lies further out", "diamond": "◆ query", "circle-open": "○ not held out"}
_UPLOADS = ["sendChartToCloud", "sendDataToCloud", "editInChartStudio"]  # rows can be private


def explore(model: Any, x: Any, y: Any = None, *, query: Any = None, hover: Any = None) -> "Figure":
    """Plot the two most informative outputs of a pipeline's reducer as an interactive page.

    The page colours the rows by label, prediction, mistakes or novelty, lists the largest mistakes,
    and shows a row's details on a click. A notebook shows it, and the Plotly figure's
    `write_html("map.html")` writes it as one file that works offline and holds what is shown.
    Training rows get out-of-fold map coordinates and predictions, so their mistakes are real.

    Args:
        model: A model from `adapt_pipeline` or `auto_pipeline`.
        x: Raw rows, such as the training rows.
        y: Their labels, or one numeric target.
        query: More raw rows, or a tuple of them and their labels. They are drawn as diamonds.
        hover: The columns to show for a row: names in `x`, or for an array positions. None is a
            frame's first five. A Series or frame holds further columns instead, with a row for
            each row of `x`, and then optionally for each row of the query.
    """
    try:
        from keras_nntrf.plots.interactive.figure import MapFigure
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
    fields = details.fields(rows, [raw for raw, _ in parts], hover)
    points, is_outside, axes_note = _project(rows)
    by_name, sizes = colorings(rows), rows.mistake_sizes
    first = next(iter(by_name.values()))
    marked = [is_outside, rows.is_query, rows.is_training & ~rows.is_held_out]
    symbols = np.select(marked, list(_KEY), "circle")
    notes = [_held_out_note(model, rows), axes_note]
    if rows.classes is None and "mistakes" in by_name:
        notes.append("An error is the prediction minus the label.")
    notes += [text for symbol, text in _KEY.items() if symbol in symbols]

    # The last rows lie on top. Everything that page.js reads is a list in this order.
    is_large = sizes > (np.quantile(sizes, 0.9) if rows.classes is None else 0)
    order = np.lexsort((sizes, rows.is_query, is_large | (rows.novelty > NOVEL)))
    page = {
        "colorings": {k: c._replace(codes=c.codes[order])._asdict() for k, c in by_name.items()},
        "fields": [(name, texts[order]) for name, texts in fields],
        "mistakes": np.argsort(-sizes[order], kind="stable")[: np.count_nonzero(sizes)],
        "notes": notes,
    }
    trace = _trace(points[order], symbols[order], np.array(first.colors)[first.codes[order]])
    trace["hovertext"] = details.tooltips(fields)[order]
    return MapFigure(trace, _layout(points) | {"meta": json.dumps(page, default=np.ndarray.tolist)})


def _trace(points: np.ndarray, symbols: np.ndarray, colors: np.ndarray) -> dict[str, Any]:
    size = np.clip(300 / np.sqrt(len(points)), 3, 7) + 2 * np.isin(symbols, ["x", "diamond"])
    # A hollow circle is only its outline, which Plotly draws in the marker's colour.
    line = {"color": "black", "width": 0.7 * np.isin(symbols, ["diamond", "circle-open"])}
    marker = {"color": colors, "symbol": symbols, "size": size, "line": line, "opacity": 0.85}
    kind = "scatter" if len(points) <= _MOST_DRAWN_AS_SVG else "scattergl"
    x, y = points.T.tolist()
    return {"type": kind, "mode": "markers", "x": x, "y": y, "marker": marker, "hoverinfo": "text"}


def _layout(points: np.ndarray) -> dict[str, Any]:
    room = 0.06 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    across, up = np.column_stack([points.min(axis=0) - room, points.max(axis=0) + room]).tolist()
    return {
        "template": "simple_white",
        "title": {"text": f"Map of {len(points):,} rows"},
        "xaxis": {"visible": False, "range": across},
        "yaxis": {"visible": False, "range": up},
        "modebar": {"remove": [*_UPLOADS, "select", "lasso", "autoscale"]},
    }


def _project(rows: Rows) -> tuple[np.ndarray, np.ndarray, str]:
    """Return a scatter plot's 2-D points, a mask of outliers moved to its edge, and a caption."""
    has_target = ~np.isnan(rows.targets)
    values = rows.targets[has_target]
    classes = Classes(values.astype(int), rows.classes) if rows.classes is not None else None
    targets = (classes or Numbers(values[:, None])) if len(values) else None
    shown = view.most_telling(rows.outputs[has_target] if targets else rows.outputs, targets)
    spread = np.random.default_rng(0).random(len(rows.outputs))
    points = np.column_stack([rows.outputs[:, shown], spread])[:, :2]
    centers = view.class_centers(points[has_target], classes) if classes else {}
    across, up, *_ = [*(f"output {index}" for index in shown), "random spread"]
    return *view.within_view(points, centers), f"Across: {across}. Up: {up}."


def _held_out_note(model: PipelineModel, rows: Rows) -> str:
    total, held = rows.is_training.sum(), rows.is_held_out.sum()
    if total:
        note = f"{held:,} of {total:,} training rows show held-out places and predictions."
        return note + " The others were not held out, and show no mistakes." * bool(held < total)
    if model.predictor is not None and not has_held_out_rows(model):
        return "Any training rows look better than new rows will."
    return ""

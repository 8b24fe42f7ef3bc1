"""The rows as Plotly's traces: by class, so that the legend can hide each, and in layers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_nntrf.plots import style
from keras_nntrf.plots.interactive.colorings import GRAY, Coloring
from keras_nntrf.plots.interactive.hover import literal
from keras_nntrf.plots.interactive.rows import Rows

_MOST_DRAWN_AS_SVG = 3000  # WebGL draws more, and stays smooth
_REACH_OF_HOVER = 6  # in pixels. Among markers of up to this size, the last one wins the hover
_LONGEST_ENTRY = 40


class Group(NamedTuple):
    """An entry of the legend."""

    name: str
    color: str
    is_member: np.ndarray


class Traces:
    """The map's Plotly traces: ordinary rows first, then the query, then mistakes and novel rows.

    Attributes:
        data: The traces. The last one has no rows, and carries the colour bar.
    """

    def __init__(
        self,
        rows: Rows,
        points: np.ndarray,
        is_outside: np.ndarray,
        texts: np.ndarray,
        groups: list[Group],
    ) -> None:
        self._points, self._texts, self._groups = points, texts, groups
        self._symbols = np.select([is_outside, rows.is_query], ["x", "diamond"], "circle")
        self._size = float(np.clip(300 / np.sqrt(len(points)), 3, 7))
        layers = np.where(rows.are_notable, 2, rows.is_query)
        order = np.lexsort((np.nan_to_num(np.abs(rows.errors)), layers))
        self._drawn = [part for layer in range(3) for part in self._split(order, layers == layer)]
        self.data = [self._markers(*part, rows.is_query) for part in self._drawn]

        # WebGL gives the hover to the nearest row, so the top ones get unseen markers to catch it.
        top = order[-_MOST_DRAWN_AS_SVG:]
        for place, chosen in self._split(top, layers > 0):
            unseen = {"size": _REACH_OF_HOVER, "opacity": 0}
            self.data.append(self._trace(place, chosen) | {"marker": unseen})
        self.data += [self._entry(place) for place in range(len(groups))]
        bar = {"type": "scatter", "x": [None], "y": [None], "mode": "markers", "showlegend": False}
        self.data.append(bar | {"marker": {"color": [0], "coloraxis": "coloraxis"}})

    def _split(self, order: np.ndarray, is_meant: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for place, group in enumerate(self._groups):
            if len(chosen := order[(is_meant & group.is_member)[order]]):
                yield place, chosen

    def _trace(self, place: int, chosen: np.ndarray) -> dict[str, Any]:
        return {
            "type": "scatter",
            "mode": "markers",
            "x": self._points[chosen, 0],
            "y": self._points[chosen, 1],
            "hovertext": self._texts[chosen],
            "hoverinfo": "text",
            "legendgroup": str(place),
            "showlegend": False,
        }

    def _markers(self, place: int, chosen: np.ndarray, is_query: np.ndarray) -> dict[str, Any]:
        marker = {
            "symbol": _one_if_equal(self._symbols[chosen]),
            "size": _one_if_equal(self._size + 2.0 * (self._symbols[chosen] != "circle")),
            "line": {"color": "black", "width": _one_if_equal(0.6 * is_query[chosen])},
            "opacity": 0.85,
        }
        kind = "scatter" if len(self._points) <= _MOST_DRAWN_AS_SVG else "scattergl"
        return self._trace(place, chosen) | {"type": kind, "marker": marker}

    def _entry(self, place: int) -> dict[str, Any]:
        name = literal(style.short(self._groups[place].name, _LONGEST_ENTRY))
        empty = {"type": "scatter", "mode": "markers", "x": [None], "y": [None]}
        return empty | {"name": name, "legendgroup": str(place), "marker": {"size": 9}}

    def recoloring(self, coloring: Coloring) -> tuple[dict[str, Any], list[int]]:
        """Return the arguments of Plotly's `restyle`: the colours, and their traces' indices."""
        colors = [_one_if_equal(coloring.colors[chosen]) for _, chosen in self._drawn]
        colors += [GRAY if coloring.bar else group.color for group in self._groups]
        last = len(self.data) - 1
        places = [*range(len(self._drawn)), *range(last - len(self._groups), last)]
        return {"marker.color": colors}, places


def _one_if_equal(values: np.ndarray) -> Any:
    return values[0].item() if (values == values[0]).all() else values.tolist()

"""The ways to colour the rows, each with its colour bar."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap, to_hex

from keras_nntrf.plots import style
from keras_nntrf.plots.interactive.hover import amount
from keras_nntrf.plots.interactive.rows import NOVEL, Rows

GRAY, _RED, _BLUE, _UNKNOWN = "#c4c4c4", "#d62728", "#2166ac", "#f2f2f2"
_NOVELTY = [(0, "#d9d9d9"), (0.8, "#9ecae1"), (NOVEL, "#fdae61"), (1, "#a50026")]
_CLIPPED = 0.01  # the share of the rows beyond each end of a scale


class Bar(NamedTuple):
    """A colour bar from 0 to 1."""

    title: str
    scale: list[tuple[float, str]]
    ticks: dict[float, str]


class Coloring(NamedTuple):
    colors: np.ndarray  # one per row
    bar: Bar | None  # None if the colours are those of the classes


def class_colors(rows: Rows) -> np.ndarray:
    assert rows.classes is not None
    return np.array(list(map(to_hex, style.colors(len(rows.classes)))))


def colorings(rows: Rows) -> dict[str, Coloring]:
    """Return the colourings that the rows allow, by the name of their button."""
    found = {}
    for name, values in {"label": rows.labels, "prediction": rows.predictions}.items():
        if np.isnan(values).all():
            continue
        if rows.classes is None:  # both on one scale
            low, high = np.nanquantile(rows.targets, [_CLIPPED, 1 - _CLIPPED])
            found[name] = _on_scale(name, values, low, high, colormaps["viridis"])
        else:
            found[name] = Coloring(_pick(class_colors(rows), values), None)
    if not np.isnan(errors := rows.errors).all():
        found["mistakes"] = _mistakes(errors, are_numbers=rows.classes is None)
    if not np.isnan(rows.novelty).all():
        scale = LinearSegmentedColormap.from_list("novelty", _NOVELTY)
        found["novelty"] = _on_scale("novelty", rows.novelty, 0, 1, scale)
    return found or {"plain": Coloring(np.full(len(errors), _BLUE), None)}


def _pick(colors: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.append(colors, _UNKNOWN)[np.nan_to_num(places, nan=-1).astype(int)]


def _mistakes(errors: np.ndarray, are_numbers: bool) -> Coloring:
    if not are_numbers:
        scale = [(0, GRAY), (0.5, GRAY), (0.5, _RED), (1, _RED)]
        bar = Bar("prediction", scale, {0.25: "right", 0.75: "wrong"})
        return Coloring(_pick(np.array([GRAY, _RED]), errors), bar)
    reach = float(np.nanquantile(np.abs(errors), 1 - 2 * _CLIPPED))
    both_ways = LinearSegmentedColormap.from_list("errors", [_BLUE, GRAY, _RED])
    return _on_scale("error: prediction less label", errors, -reach, reach, both_ways)


def _on_scale(title: str, values: np.ndarray, low: float, high: float, scale: Any) -> Coloring:
    """Colour `values` on a scale from `low` to `high`. The bar marks ends that are exceeded."""
    steps = np.linspace(0, 1, 101)
    colors = np.array([to_hex(color) for color in scale(steps)])
    shares = np.clip((values - low) / (high - low), 0, 1) if high > low else 0 * values + 0.5
    # Enough digits to tell the ends apart.
    digits = 3 + int(np.log10(max(max(abs(low), abs(high)) / ((high - low) or np.inf), 1)))
    ticks = {
        0.0: "≤ " * bool(np.nanmin(values) < low) + amount(low, digits),
        0.5: amount((low + high) / 2, digits),
        1.0: "≥ " * bool(np.nanmax(values) > high) + amount(high, digits),
    }
    bar = Bar(title, list(zip(steps[::5].tolist(), colors[::5].tolist(), strict=True)), ticks)
    return Coloring(_pick(colors, np.round(100 * shares)), bar)

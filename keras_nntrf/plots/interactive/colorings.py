"""The ways to colour the rows. Numbers fall into ranges, so that the legend can hide each."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from keras_nntrf.plots import style
from keras_nntrf.plots.interactive.details import amount
from keras_nntrf.plots.interactive.rows import NOVEL, SOURCES, Rows

_GRAY, _RED, _BLUE, _ORANGE, _UNKNOWN = "#b0b0b0", "#d62728", "#2166ac", "#fdae61", "#e0e0e0"
_ERROR_QUANTILES = [0.5, 0.8, 0.95, 0.99]  # the largest errors get colours of their own


class Coloring(NamedTuple):
    """A scatter plot's legend `names` and `colors`, with each point's index in `codes`."""

    names: list[str]
    colors: list[str]
    codes: np.ndarray
    num_classes: int = 0  # so many of the first entries are classes, which the map names


def colorings(rows: Rows) -> dict[str, Coloring]:
    """Return the ways to colour a scatter plot's points, such as by label or error, by name."""
    found = {}
    for name, values in {"label": rows.labels, "prediction": rows.predictions}.items():
        if np.isnan(values).all():
            continue
        if rows.classes is None:  # both on one scale
            edges = _rounded(np.nanquantile(np.unique(rows.targets), np.arange(1, 10) / 10))
            colors = colormaps["viridis"](np.linspace(0, 1, len(edges) + 1))
            found[name] = _by_range(values, edges, colors, f"no {name}")
        else:
            names = list(map(str, rows.classes))
            coloring = _by_code(values, names, style.colors(len(names)), f"no {name}")
            found[name] = coloring._replace(num_classes=len(names))
    if not np.isnan(errors := rows.errors).all():
        unknown = "not held out, or no label"
        if rows.classes is None:
            sizes = _rounded(np.nanquantile(np.abs(errors), _ERROR_QUANTILES))
            edges = np.unique([-sizes, sizes])
            colors = colormaps["coolwarm"](np.linspace(0, 1, len(edges) + 1))
            colors[np.searchsorted(edges, 0, "right"), :3] = 0.7  # darker than unknown errors
            found["mistakes"] = _by_range(errors, edges, colors, unknown)
        else:
            found["mistakes"] = _by_code(errors, ["right", "wrong"], [_GRAY, _RED], unknown)
    if not np.isnan(rows.novelty).all():
        shades = [_GRAY, "#9ecae1", _ORANGE, _RED]
        found["novelty"] = _by_range(rows.novelty, np.array([0.8, NOVEL, 0.99]), shades, "unknown")
    if np.ptp(rows.sources) or not found:
        found["source"] = _by_code(rows.sources, SOURCES, [_BLUE, "#2ca02c", _GRAY, _ORANGE], "")
    return found


def _by_code(codes: np.ndarray, names: Sequence[str], colors: Any, unknown: str) -> Coloring:
    codes = np.nan_to_num(codes, nan=len(names)).astype(int)
    return Coloring([*names, unknown], [*map(to_hex, colors), _UNKNOWN], codes)


def _by_range(values: np.ndarray, edges: np.ndarray, colors: Any, unknown: str) -> Coloring:
    texts = list(map(amount, edges))
    between = [f"{low} to {high}" for low, high in pairwise(texts)]
    codes = np.where(np.isnan(values), np.nan, np.digitize(values, edges))
    return _by_code(codes, [f"below {texts[0]}", *between, f"{texts[-1]} or more"], colors, unknown)


def _rounded(edges: np.ndarray) -> np.ndarray:
    """Round the bin edges of a colour legend to as few digits as keep them apart."""
    digits = 2 + int(np.ceil(np.log10(max(np.abs(edges).max() / (np.ptp(edges) or np.inf), 1))))
    return np.unique([float(f"{edge:.{digits}g}") for edge in edges])

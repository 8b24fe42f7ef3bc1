"""The axes, colours and legends that the plots share."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colormaps, lines
from matplotlib.axes import Axes

# Users' names and labels are drawn as they are, never as mathematics or TeX.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_LABEL = 40
_MAX_IN_LARGE_TYPE, _MAX_LEGEND_ROWS = 16, 40


def axes(ax: Axes | None, width: float = 6.4, height: float = 4.8) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1] if ax is None else ax


def short(label: Any, most: int = _MAX_LABEL) -> str:
    text, end = str(label), 3 * most // 10
    return text if len(text) <= most else f"{text[: most - end - 1]}…{text[-end:]}"


def colors(count: int) -> np.ndarray:
    if count > 20:
        # Golden-angle hues at three depths keep neighbours in the legend apart.
        hues = colormaps["hsv"](np.arange(count) * 0.382 % 1)[:, :3]
        return hues * np.resize([0.95, 0.7, 0.45], count)[:, None]
    paired = colormaps["tab20"](np.arange(20))[:, :3]
    return np.concatenate([paired[::2], paired[1::2]])[:count]


def _legend_columns(count: int) -> int:
    return -(-count // _MAX_LEGEND_ROWS)


def legend_size(labels: Sequence[Any]) -> tuple[float, float]:
    """Estimate the width and height in inches of a plot legend with these labels."""
    if not labels:
        return 0, 0
    points = 10 if len(labels) <= _MAX_IN_LARGE_TYPE else 7
    num_columns, longest = _legend_columns(len(labels)), max(len(short(text)) for text in labels)
    width = num_columns * (0.55 * longest + 4) * points / 72
    return width, len(labels) / num_columns * 1.7 * points / 72 + 1.2


def legend(ax: Axes, labels: Sequence[Any], colors: np.ndarray, title: str) -> None:
    marks = [lines.Line2D([], [], color=color, marker="o", linestyle="") for color in colors]
    box = ax.legend(
        marks,
        [""] * len(marks),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=_legend_columns(len(marks)),
        fontsize=None if len(marks) <= _MAX_IN_LARGE_TYPE else 7,
        frameon=False,
        columnspacing=0.6,
        handletextpad=0.1,
    )
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=short(label), **LITERAL)

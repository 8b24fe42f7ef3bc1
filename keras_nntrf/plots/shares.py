"""The picture of an explanation: each column's signed share in the scores of some rows."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import cm, colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from keras_nntrf.backend import sparse
from keras_nntrf.data import checks
from keras_nntrf.data.table import read_numeric
from keras_nntrf.layers.column_inputs import are_missing
from keras_nntrf.pipeline.explaining import output_position
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.plots import style

_LOWERS, _RAISES, _NEUTRAL = "C0", "C3", "0.7"
_LOW_TO_HIGH = ListedColormap(colormaps["plasma"](range(220))).with_extremes(bad=_NEUTRAL)


def explanation(
    model: Any, rows: Any, *, of: Any = None, top: int = 10, ax: Axes | None = None
) -> Axes:
    """Plot the `top` features' contributions to predictions: bars for one row, dots for many.

    A dot's colour is the rank of its number or date among these rows. Of a column's categories,
    the two that lower and raise the scores most are coloured and named.

    Args:
        of: As for `explain`, but None is the class that is predicted for the most rows.
    """
    top = checks.count("top", top)
    if not isinstance(model, PipelineModel) or model.predictor is None:
        raise ValueError("`model` must be a pipeline that ends in a predictor.")
    values, classes = _values_of(model, rows), model.predictor.classes
    if not len(values):
        raise ValueError("`rows` is empty, so there is nothing to explain.")
    if (position := output_position(model.predictor, of)) is None:
        scores = model.through_steps(rows, len(model.pipeline_steps()))
        position = int(np.bincount(np.ravel(scores.argmax(axis=-1))).argmax())
    found = model.explain(rows, of=position if classes is None else classes[position])
    shares = found[found.iloc[:, :-1].abs().mean().nlargest(top).index]
    labels = [style.short(name) if isinstance(name, str) else f"column {name}" for name in shares]
    # All numbers get the decimals that give the largest share three digits.
    digits = f",.{max(2 - int(np.floor(np.log10(shares.abs().max(axis=None) or 1))), 0)}f"

    ax = style.axes(ax, 7.5, 1.5 + len(labels) * (0.3 if len(found) == 1 else 0.45))
    if len(found) == 1:
        own = shares.to_numpy()[0]
        bars = ax.barh(range(len(own)), own, color=np.where(own > 0, _RAISES, _LOWERS))
        ax.bar_label(bars, [f"{share:+z{digits}}" for share in own], padding=3, fontsize=9)
        ax.use_sticky_edges = False
        ax.margins(x=0.2)
        for place, name in enumerate(shares):
            if (value := values[name].iloc[0]) is not None:
                labels[place] += f" = {style.short(_as_text(value), 25)}"
    else:
        _draw_dots(ax, shares, values)
    subject = (
        "prediction" if classes is None else f"probability of {style.short(classes[position])}"
    )
    start, end = found.iloc[0, -1], found.sum(axis=1).mean()
    note = f"from a baseline of {start:{digits}} to {'a mean of ' * (len(found) > 1)}{end:{digits}}"
    if len(labels) < values.shape[1]:
        note += f"\nthe other columns add {end - start - shares.mean().sum():+z{digits}}"
    ax.axvline(0, color="0.4", linewidth=0.8, zorder=0)
    ax.set_xlabel(f"share in the {subject}\n{note}", **style.LITERAL)
    ax.set_yticks(range(len(labels)), labels, **style.LITERAL)
    ax.set_ylim(len(labels) - 0.4, -0.7)
    return ax


def _draw_dots(ax: Axes, shares: pd.DataFrame, values: pd.DataFrame) -> None:
    offsets = 0.4 * (np.arange(len(shares)) * 0.618 % 1 - 0.5)  # spread evenly, in any order
    for place, name in enumerate(shares):
        own, column, colors = shares[name].to_numpy(), values[name], [_NEUTRAL] * len(shares)
        if column.dtype.kind in "fM":
            colors = _LOW_TO_HIGH(((column.rank() - 0.5) / column.count()).to_numpy())
        else:
            totals = pd.Series(own).groupby(column).sum()
            for sign, side, color in ((-1, "left", _LOWERS), (1, "right", _RAISES)):
                if (sign * totals).max() > 0:
                    category = (sign * totals).idxmax()
                    colors = np.where(column == category, color, colors).tolist()
                    text = ax.text(0.5 + 0.49 * sign, place - 0.27, style.short(category, 25))
                    text.set(transform=ax.get_yaxis_transform(), **style.LITERAL)
                    text.set(color=color, size=8, ha=side)
        ax.scatter(own, place + offsets, 14, colors, alpha=0.8, linewidths=0)
        ax.axhline(place + 0.42, color="0.92", linewidth=0.8, zorder=0)
    bar = ax.figure.colorbar(cm.ScalarMappable(cmap=_LOW_TO_HIGH), ax=ax, aspect=40)
    bar.set_ticks([0, 1], labels=["low", "high"])
    bar.set_label("value among these rows", labelpad=-15)


def _values_of(model: PipelineModel, rows: Any) -> pd.DataFrame:
    """Return the feature values of `rows` as the model reads them: floats, dates or texts."""
    record = model.require_novelty()
    if model.encoder is None or record.position != 1:
        names = record.schema.names
        x = model.through_steps(rows, record.position, lambda x: read_numeric(x, names).x)
        x = x.toarray() if sparse.is_sparse(x) else x.reshape(-1, x.shape[-1])
        return pd.DataFrame(x, columns=names, dtype=float)
    found, encodings = {}, model.encoder.encodings()
    for name, inputs in model.encoder.input_arrays(rows).items():
        kind, column = encodings[name].kind, pd.Series(inputs[:, 0])
        is_missing = are_missing(inputs[:, 0])
        if kind in ("number", "quantity", "date"):
            found[name] = column.astype("M8[s]" if kind == "date" else float).mask(is_missing)
        elif kind == "vector":  # which has no value to show
            found[name] = pd.Series([None] * len(column))
        else:
            texts = column.astype(bool) if kind == "boolean" else column
            found[name] = texts.map(_as_text).mask(is_missing, "missing")
    return pd.DataFrame(found)


def _as_text(value: Any) -> str:
    if pd.isna(value):
        return "missing"
    return f"{value:.7g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")

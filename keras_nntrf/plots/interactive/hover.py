"""The hover text of the rows in the interactive map."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.data import columns
from keras_nntrf.plots.interactive.rows import Rows

_USUAL_COLUMNS, _MOST_COLUMNS = 5, 20
_MOST_LINES = 24  # lines for the columns, as Plotly draws no box higher than the figure
_LINE_LENGTH = 36  # fits a phone
_MISSING = "<i>missing</i>"


def literal(text: Any) -> str:
    """Escape text so that Plotly renders neither HTML nor mathematics between dollar signs."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def amount(value: float, digits: int | None = None) -> str:
    """Format a number without an exponent, rounded to `digits` significant digits if given."""
    text = np.format_float_positional(abs(value), digits, fractional=False, trim="-")
    whole, point, fraction = text.partition(".")
    return f"{'-' * bool(value < 0)}{int(whole):,}{point}{fraction}"


def texts(rows: Rows, parts: Sequence[Any], names: Sequence[Any] | None) -> np.ndarray:
    """Return each row's hover text. `parts` holds the raw `x` and, if any, the raw query."""
    if names is not None and len(names) > _MOST_COLUMNS:
        raise ValueError(
            f"`hover` names {len(names)} columns, but the box has room for {_MOST_COLUMNS}."
        )
    titles, cells = [], []
    for is_query, x in enumerate(parts):
        count = int((rows.is_query == is_query).sum())
        index = x.index if isinstance(x, pd.DataFrame | pd.Series) else range(count)
        titles += [_wrapped(f"{'query ' * is_query}row {label}", 2) for label in index]
        shown = _shown_columns(x, names, must_have_all=not is_query)
        cells += [_cell_lines({k: v[row] for k, v in shown.items()}) for row in range(count)]
    errors = rows.errors
    found = (
        [f"<b>{title}</b>", *_model_lines(rows, row, errors[row]), *cells[row]]
        for row, title in enumerate(titles)
    )
    return np.array(list(map("<br>".join, found)), object)


def _model_lines(rows: Rows, row: int, error: float) -> list[str]:
    def target(value: float, digits: int | None) -> str:
        return amount(value, digits) if rows.classes is None else str(rows.classes[int(value)])

    lines, name = [], "held-out prediction" if rows.is_held_out[row] else "prediction"
    if not np.isnan(label := rows.labels[row]):
        lines.append(f"label: {target(label, None)}")
    if not np.isnan(prediction := rows.predictions[row]):
        lines.append(f"{name}: {target(prediction, 6)}")
    if rows.is_training[row] and not rows.is_held_out[row]:
        lines.append("a training row that was not held out")
    if rows.classes is None and not np.isnan(error):
        lines.append(f"error: {'+' * bool(error > 0)}{amount(error, 4)}")
    if not np.isnan(rows.confidence[row]):
        lines.append(f"confidence: {rows.confidence[row]:.2f}")
    if not (np.isnan(rows.novelty[row]) or rows.is_training[row]):  # its own nearest neighbour
        lines.append(f"novelty: {rows.novelty[row]:.2f}")
    return [_wrapped(line, 2) for line in lines]


def _wrapped(text: str, most_lines: int) -> str:
    if len(text) <= _LINE_LENGTH:
        return literal(text)
    lines = textwrap.wrap(text, _LINE_LENGTH, subsequent_indent="  ")
    if len(lines) > most_lines:
        lines = [*lines[: most_lines - 1], f"{lines[most_lines - 1]}…"]
    return "<br>".join(map(literal, lines))


def _cell_lines(cells: dict[str, str | None]) -> list[str]:
    """Format a row's cells as lines. A long text gets the room that later cells do not need."""
    found, room = [], _MOST_LINES
    for place, (name, cell) in enumerate(cells.items(), 1):
        text = _wrapped(f"{name}: {cell or ''}", room - (len(cells) - place))
        found.append(text + _MISSING * (cell is None))
        room -= 1 + text.count("<br>")
    return found


def _shown_columns(
    x: Any, names: Sequence[Any] | None, must_have_all: bool
) -> dict[str, np.ndarray]:
    parts = columns.named_parts(columns.named_if_text(x))
    if parts is None:
        array = columns.to_array(x, "`x`") if names else np.empty((0, 0))
        parts = dict(zip(map(str, range(array.shape[-1])), array.T, strict=True))
    elif columns.is_one_column_of_text(x) and getattr(x, "name", None):
        parts = {str(x.name): x}
    chosen = list(parts)[:_USUAL_COLUMNS] if names is None else list(map(str, names))
    if must_have_all and (unknown := [name for name in chosen if name not in parts]):
        raise ValueError(f"`hover` names columns that are not in `x`: {columns.listing(unknown)}.")
    return {n: _as_texts(columns.read_column(n, parts[n])) for n in chosen if n in parts}


def _as_texts(column: columns.Column) -> np.ndarray:
    """Format a column's values for display, with None for missing values."""
    values = column.values
    if column.kind == "vector":
        return np.array([f"{values.shape[1]} numbers", None])[1 * np.isnan(values).all(axis=1)]
    if column.zone is not None and values.dtype.kind == "M":
        values = pd.DatetimeIndex(values, tz="UTC").tz_convert(column.zone).to_numpy(object)

    def as_text(value: Any) -> str | None:
        if isinstance(value, float):  # in the fewest digits that its own type needs
            own = values.dtype.type(value) if values.dtype.kind == "f" else value
            return np.format_float_positional(own, trim="-")
        return columns.as_text(value).removesuffix(" 00:00:00" * (column.kind == "date")) or None

    return columns.per_value(as_text, values.ravel(), None)

"""The details of each row, as plain text."""

import html
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.data import columns
from keras_nntrf.plots.interactive.rows import SOURCES, Rows

# A name, and a text for each row: "" if the value is missing, and None if it does not apply.
Field = tuple[str, np.ndarray]
_USUAL_COLUMNS = 5


def amount(value: float, digits: int | None = None) -> str:
    """Format a number without an exponent, rounded to `digits` significant digits if given."""
    text = np.format_float_positional(abs(value), digits, fractional=False, trim="-")
    whole, point, fraction = text.partition(".")
    return f"{'-' * bool(value < 0)}{int(whole):,}{point}{fraction}"


def fields(rows: Rows, parts: Sequence[Any], hover: Any) -> list[Field]:
    """Return the texts that a plot shows for each point: name, label, prediction and more."""

    def target(value: float, digits: int | None = None) -> str:
        return amount(value, digits) if rows.classes is None else str(rows.classes[int(value)])

    counts = np.bincount(rows.is_query)
    indexes = [
        x.index if isinstance(x, pd.DataFrame | pd.Series) else pd.RangeIndex(count)
        for x, count in zip(parts, counts, strict=True)
    ]
    titles = [f"{'query ' * place}row {i}" for place, index in enumerate(indexes) for i in index]
    errors = np.where(rows.classes is None, rows.errors, np.nan)
    novelty = np.where(rows.is_training, np.nan, rows.novelty)  # its own nearest neighbour
    found = {
        "row": np.array(titles, object),
        "label": columns.per_value(target, rows.labels, None),
        "prediction": columns.per_value(lambda value: target(value, 6), rows.predictions, None),
        "error": columns.per_value(lambda gap: "+" * (gap > 0) + amount(gap, 4), errors, None),
        "confidence": columns.per_value("{:.2f}".format, rows.confidence, None),
        "novelty": columns.per_value("{:.2f}".format, novelty, None),
        "source": np.array([None, *SOURCES[1:]])[rows.sources],
    }
    if columns.is_series(hover) and not isinstance(hover, pd.Index):
        hover = {getattr(hover, "name", None) or "hover": hover}
    if (given := columns.named_parts(hover)) is None:
        return [*found.items(), *_chosen_fields(parts, counts, hover)]
    return [*found.items(), *(_given_field(*item, parts, counts) for item in given.items())]


def tooltips(fields: list[Field]) -> np.ndarray:
    """Build each point's Plotly hover text from its row's name, label and prediction.

    Plotly would render tags, and mathematics between dollar signs, so those are escaped.
    """
    (_, titles), (_, labels), (_, predictions) = fields[:3]
    texts = []
    for title, label, prediction in zip(titles, labels, predictions, strict=True):
        lines = [title, label and f"label: {label}", prediction and f"prediction: {prediction}"]
        texts.append("<br>".join(html.escape(line, quote=False) for line in lines if line))
    return np.array([text.replace("$", "&#36;") for text in texts], object)


def _chosen_fields(parts: Sequence[Any], counts: np.ndarray, hover: Any) -> Iterator[Field]:
    """Yield the name and display texts of each input column that a plot's `hover` lists."""
    names = None if hover is None else list(map(str, [hover] if np.isscalar(hover) else hover))
    tables = [_named_columns(x, needs_positions=bool(names)) for x in parts]
    names = list(tables[0])[:_USUAL_COLUMNS] if names is None else names
    if unknown := [name for name in names if name not in tables[0]]:
        advice = "To show further values, pass them as a Series or frame."
        raise ValueError(f"`hover` names columns not in `x`: {columns.listing(unknown)}. {advice}")
    for name in names:
        pairs = zip(tables, counts, strict=True)
        texts = [_as_texts(name, t[name]) if name in t else np.full(n, None) for t, n in pairs]
        yield name, np.concatenate(texts)


def _given_field(name: str, column: Any, parts: Sequence[Any], counts: np.ndarray) -> Field:
    """Format a user's extra `hover` column as a text per plotted point, None past its end."""
    texts = _as_texts(name, column)
    if len(texts) not in np.cumsum(counts):
        with_query = f", or {counts.sum()} with the query" * (len(counts) > 1)
        raise ValueError(f"`hover` has {len(texts)} rows, but `x` has {counts[0]}{with_query}.")
    covered = parts[:1] if len(texts) == counts[0] else parts
    if all(isinstance(x, pd.DataFrame | pd.Series) for x in covered):
        columns.warn_of_other_order(pd.concat([x.index.to_series() for x in covered]), hover=column)
    return name, np.append(texts, np.full(counts.sum() - len(texts), None))


def _named_columns(x: Any, needs_positions: bool) -> dict[str, Any]:
    if columns.is_one_column_of_text(x) and getattr(x, "name", None):
        return {str(x.name): x}
    if (parts := columns.named_parts(columns.named_if_text(x))) is not None:
        return parts
    array = columns.to_array(x, "`x`") if needs_positions else np.empty((0, 0))
    return {str(position): values for position, values in enumerate(array.T)}


def _as_texts(name: str, source: Any) -> np.ndarray:
    """Format a column's values for display, with "" for missing values."""
    column = columns.read_column(name, source)
    values = column.values
    if column.kind == "vector":
        return np.array([f"{values.shape[1]} numbers", ""], object)[
            1 * np.isnan(values).all(axis=1)
        ]
    if column.zone is not None and values.dtype.kind == "M":
        values = pd.DatetimeIndex(values, tz="UTC").tz_convert(column.zone).to_numpy(object)

    def as_text(value: Any) -> str:
        if isinstance(value, float):  # in the fewest digits that its own type needs
            own = values.dtype.type(value) if values.dtype.kind == "f" else value
            return np.format_float_positional(own, trim="-")
        return columns.as_text(value).removesuffix(" 00:00:00" * (column.kind == "date"))

    return columns.per_value(as_text, values.ravel(), "")

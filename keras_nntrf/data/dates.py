"""Dates as whole seconds since 1970 on the local clock. pandas does all the parsing."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column, listing

MISSING = -(2**31)  # stands for NaN, which integers lack. It fits JAX's 32 bits too

_EXAMPLES = 8  # values from which formats are guessed
_HAS_DAY_AND_YEAR = re.compile(r"\d\D+\d")
_OFFSET = re.compile(r":\d\d(\.\d+)? ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)\s*$")
_SHORT_DATES = ("%d/%m/%y", "%m/%d/%y", "%d-%b-%y", "%d %b %y")  # which pandas does not guess
_SHORT_YEARS = [day + time for day in _SHORT_DATES for time in ("", " %H:%M", " %H:%M:%S")]


def _parse(values: Sequence[str] | np.ndarray, date_format: str) -> pd.DatetimeIndex:
    """In UTC. NaT where a value does not fit."""
    return pd.to_datetime(pd.Index(values, object), format=date_format, errors="coerce", utc=True)


def _candidates(examples: Sequence[str]) -> list[str]:
    formats = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when a value overrules `dayfirst`
        for value in examples:
            formats += [guess_datetime_format(value, dayfirst) for dayfirst in (False, True)]
    whole = [f for f in formats if f and "%d" in f and "%Y" in f and not re.match("%Y.?%d", f)]
    # One name covers ISO dates with and without their time, and its fractions.
    iso = ["ISO8601"] if any(f.startswith("%Y-%m-%d") for f in whole) else []
    return list(dict.fromkeys([*iso, *whole, *_SHORT_YEARS]))


def find_format(name: str, distinct: Sequence[str]) -> str | None:
    """The one format of these texts. None if they are not dates, and an error if it is unclear."""
    values = [value.strip() for value in distinct if value.strip()]
    likely = [value for value in values if len(value) < 50 and _HAS_DAY_AND_YEAR.search(value)]
    if not likely or 2 * len(likely) < len(values):
        return None
    examples = likely[:: -(-len(likely) // _EXAMPLES)]
    formats = [f for f in _candidates(examples) if _parse(examples, f).notna().any()]
    parsed = {date_format: _parse(values, date_format) for date_format in formats}
    fitting = [f for f, dates in parsed.items() if dates.notna().all()]
    if any(not parsed[f].equals(parsed[fitting[0]]) for f in fitting):
        raise ValueError(
            f"Column {name!r} holds dates such as {values[0]!r}, in which day and month could be "
            "swapped. Convert it with `pd.to_datetime(column, dayfirst=...)`."
        )
    if fitting:
        return fitting[0]
    if 2 * np.any([dates.notna() for dates in parsed.values()], axis=0).sum() <= len(values):
        return None
    best = max(parsed, key=lambda f: parsed[f].notna().sum())
    misfits = listing(np.array(values)[parsed[best].isna()], 3)
    raise ValueError(
        f"Column {name!r} holds dates as text, but {misfits} do not fit their format, {best!r}. "
        "Correct them, or convert it with `pd.to_datetime`."
    )


def zone_of(column: Column) -> str | None:
    """The dates' zone. Texts and objects can each have their own offset, so for them it is UTC."""
    if column.zone is not None:
        try:
            pd.Timestamp(0, tz=column.zone)
        except (KeyError, ValueError, OSError):  # a zone object that has no name
            return "UTC"
        return column.zone
    if column.kind == "text":
        texts = columns.as_texts(column)
        return "UTC" if any(map(_OFFSET.search, texts[texts != ""][:1])) else None
    present = column.values[~pd.isna(column.values)]
    return "UTC" if any(getattr(date, "tzinfo", None) for date in present[:1]) else None


def _read_texts(column: Column, date_format: str) -> pd.DatetimeIndex:
    texts = columns.per_value(str.strip, columns.as_texts(column), "").ravel()
    dates = _parse(texts, date_format)
    is_unread = (texts != "") & (dates.isna() | (column.kind != "text"))
    if is_unread.any():
        raise ValueError(
            f"Column {column.name!r} held dates in `adapt`, but now holds "
            f"{listing(pd.unique(texts[is_unread]), 3)}, which are not dates of the format "
            f"{date_format!r}. Convert it with `pd.to_datetime`."
        )
    return dates


def to_seconds(column: Column, date_format: str | None, zone: str | None) -> np.ndarray:
    """Dates that have a zone are moved to `zone`. Those without are taken as they read."""
    values = column.values.ravel()
    if column.kind != "date":
        dates = _read_texts(column, date_format or "ISO8601")
    elif pd.api.types.infer_dtype(values) == "period":
        dates = pd.PeriodIndex(values).to_timestamp()
    else:
        dates = pd.to_datetime(values, utc=True)
    if (own_zone := zone_of(column)) is not None:
        dates = dates.tz_convert(zone or own_zone)
    seconds = dates.tz_localize(None).to_numpy().astype("datetime64[s]").astype(np.int64)
    return np.where(dates.isna(), MISSING, seconds).reshape(column.values.shape)

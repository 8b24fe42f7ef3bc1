"""Conversion of dates to whole seconds since 1970 in local time. pandas does all the parsing.

Whatever holds them, dates are first read as `LocalTimes`: what each one's own clock shows, and that
clock's offset from UTC. So no value depends on its container, or on the rows around it.
"""

import datetime
import functools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column, listing

MISSING = -(2**31)  # stands for NaN, which integers lack. It fits JAX's 32 bits too
_DAY_OF_EPOCH = 719_469  # the first of January 1970, if the first of March 0 is day 1
QUARTERS = "quarters"  # a format that `strptime` has no codes for

_WITH_OFFSET = re.compile(
    r"(.*(?::\d\d|T\d{2,6})(?:[.,]\d+)?(?: ?[AaPp][Mm])?)"
    r" ?(?:(?:Z|UTC|GMT)|(?:UTC|GMT)?([-+]\d\d?)(?::?(\d\d))?)(?:\[[\w/+-]+\])?"
)
_BEYOND_STRPTIME = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b(?: of\b)?|(?<=\bsep)t\b", re.IGNORECASE)
_HALF_OF_DAY = re.compile(r"(?<=\d) ?([ap])\.?m\.?$", re.IGNORECASE)


class LocalTimes(NamedTuple):
    clock: pd.DatetimeIndex  # NaT where a value is missing
    offsets: np.ndarray  # in seconds, and NaN for a value without a zone

    @property
    def is_zoned(self) -> np.ndarray:
        return ~np.isnan(self.offsets) & self.clock.notna()

    @property
    def is_mixed(self) -> bool:
        return 0 < self.is_zoned.sum() < self.clock.notna().sum()

    def on_clock_of(self, zone: str) -> pd.DatetimeIndex:
        """Convert the times to the time zone `zone`. Times without a zone stay as they are."""
        offsets = np.nan_to_num(self.offsets).astype("timedelta64[s]")
        moved = (self.clock - offsets).tz_localize("UTC").tz_convert(zone).tz_localize(None)
        return moved.where(self.is_zoned, self.clock)


def split_offset(text: str) -> tuple[str, float]:
    """Split a date's text from its UTC offset, which is in seconds, or NaN if there is none."""
    if (found := _WITH_OFFSET.fullmatch(text)) is None:
        return text, np.nan
    rest, hours, minutes = found.groups("0")
    seconds = 3600 * abs(int(hours)) + 60 * int(minutes)
    return rest, -seconds if hours.startswith("-") else seconds


def simplified(text: str) -> str:
    """Remove from a date's text what `strptime` cannot parse, as in "2nd of April" or "Sept"."""
    return _BEYOND_STRPTIME.sub("", columns.with_ascii_digits(text))


def parse(texts: Sequence[str], date_format: str) -> LocalTimes:
    """Parse texts as dates, with NaT where one does not fit. Times of day get 1 January 1970."""
    # Under any format, pandas would read "today" and "now" as the present moment.
    texts = [simplified(text) if re.search(r"\d", text) else "" for text in texts]
    parts = list(map(split_offset, texts))
    bare, offsets = [part[0] for part in parts], np.array([part[1] for part in parts], float)
    date_format = re.sub(r" ?(UTC|GMT)?%[zZ]$|Z$", "", date_format)
    if "%p" in date_format:
        date_format = re.sub(" ?%p", " %p", date_format)
        bare = [_HALF_OF_DAY.sub(r" \1m", text).upper() for text in bare]
    if date_format == QUARTERS:
        date_format, bare = "%Y-%m", list(map(_first_month_of_quarter, bare))
    if is_time_of_day(date_format):
        date_format, bare = f"%Y {date_format}", [f"1970 {text}" for text in bare]
    dates = pd.to_datetime(pd.Index(bare, object), format=date_format, errors="coerce", utc=True)
    return LocalTimes(dates.tz_localize(None), offsets)


def is_time_of_day(date_format: str | None) -> bool:
    return (
        date_format is not None and date_format.startswith(("%H", "%I")) and "%d" not in date_format
    )


def _first_month_of_quarter(text: str) -> str:
    quarter = re.search(r"Q([1-4])", text)
    year = re.fullmatch(r"(?:Q\d\W?)?(\d{4})(?:\W?Q\d)?", text)
    return f"{year[1]}-{3 * int(quarter[1]) - 2}" if quarter and year else ""


def holds_times(column: Column) -> bool:
    """Tell whether a column holds `datetime.time` objects."""
    return column.kind == "mixed" and pd.api.types.infer_dtype(column.values.ravel()) == "time"


def read(column: Column, date_format: str | None, known: Collection[str] = ()) -> LocalTimes:
    """Parse a column as local times and UTC offsets. `known` lists texts that mean missing."""
    values = column.values.ravel()
    if holds_times(column):
        on_first_day = functools.partial(datetime.datetime.combine, datetime.date(1970, 1, 1))
        values = columns.per_value(on_first_day, values, None)
    elif column.kind != "date":
        return _read_texts(column, date_format or "ISO8601", known)
    if pd.api.types.infer_dtype(values) == "period":
        return LocalTimes(pd.PeriodIndex(values).to_timestamp(), np.full(len(values), np.nan))
    utc = pd.to_datetime(values, utc=True)
    offsets = np.full(len(values), np.nan)
    if values.dtype == object:
        offsets = np.array(list(map(_offset_of, values)), float)
    elif column.zone is not None:
        local = utc.tz_convert(column.zone).tz_localize(None)
        offsets = (local - utc.tz_localize(None)).total_seconds().to_numpy()
    clock = utc.tz_localize(None) + np.nan_to_num(offsets).astype("timedelta64[s]")
    return LocalTimes(clock, offsets)


def _offset_of(date: Any) -> float:
    return np.nan if getattr(date, "tzinfo", None) is None else date.utcoffset().total_seconds()


def _read_texts(column: Column, date_format: str, known: Collection[str]) -> LocalTimes:
    codes, distinct = pd.factorize(columns.stripped_texts(column).ravel())
    clock, offsets = parse(distinct, date_format)
    is_wrong_kind = column.kind != "text" and date_format != columns.DIGIT_DATES
    unread = distinct[(distinct != "") & (clock.isna() | is_wrong_kind)]
    if misfits := [text for text in unread if not columns.is_placeholder(text)]:
        raise ValueError(
            f"Column {column.name!r} held dates in `adapt`, but now holds {listing(misfits, 3)}, "
            f"which are not dates of the format {date_format!r}. Convert it with `pd.to_datetime`."
        )
    columns.warn_of_missing_cells(column.name, [t for t in unread if t not in known], "dates")
    return LocalTimes(clock[codes], offsets[codes])


def zone_of(column: Column, times: LocalTimes) -> str | None:
    """Name the dates' time zone: None without one, UTC for several or for offsets in text."""
    if not times.is_zoned.any():
        return None
    if times.is_mixed:
        examples = [
            column.values.ravel()[(mask & times.clock.notna()).argmax()]
            for mask in (times.is_zoned, ~times.is_zoned)
        ]
        raise ValueError(
            f"Column {column.name!r} has dates with a zone or offset and dates without, such as "
            f"{listing(map(str, examples))}. If those without are in UTC, convert it with "
            "`pd.to_datetime(column, format='mixed', utc=True)`. Otherwise give them their zone."
        )
    zones = [column.zone]
    if column.zone is None and column.kind == "date":
        zoned = column.values.ravel()[times.is_zoned]
        zones = list({id(d.tzinfo): d.tzinfo for d in zoned}.values())
    names = set(map(_name_of_zone, zones))
    return names.pop() if len(names) == 1 else "UTC"


def _name_of_zone(zone: Any) -> str:
    """Name a time zone so that pandas accepts it, also one of dateutil or a fixed offset."""
    names = [str(zone), *re.findall(r"tzfile\('(?:.*zoneinfo/)?(.+)'\)", repr(zone))]
    if isinstance(zone, datetime.tzinfo) and (offset := zone.utcoffset(None)) is not None:
        names.append(str(datetime.timezone(offset)))
    for name in names:
        try:
            pd.Timestamp(0, tz=name)
        except (KeyError, ValueError, OSError):
            continue
        return name
    return "UTC"


def to_seconds(name: str, times: LocalTimes, zone: str | None) -> np.ndarray:
    """Convert dates to seconds since 1970 in the time `zone`, or in local time if it is None."""
    if zone is None and times.is_zoned.any():
        warn(
            f"Column {name!r} had no zone in `adapt`, but now has a zone or offset. Each date is "
            "taken as its own clock shows it. If `adapt` had another clock, convert to that first."
        )
    elif times.is_mixed:
        warn(
            f"Column {name!r} has dates with a zone or offset and dates without. Those without are "
            f"taken to be in {zone}, as in `adapt`."
        )
    dates = times.clock if zone is None else times.on_clock_of(zone)
    seconds = dates.to_numpy().astype("datetime64[s]").astype(np.int64)
    return np.where(dates.isna(), MISSING, seconds)


def from_digits(ops: Ops, values: Tensor) -> Tensor:
    """Convert integer dates such as 20240311 to seconds, and pass on values that are seconds.

    Only the seconds of whole days end in 00. Years start in March here, so a leap day comes last.
    """

    def quotient(dividend: Tensor, divisor: int) -> Tensor:
        return ops.floor((dividend + 0.5) / divisor)

    day, month_and_day = (ops.cast(values % base, "float32") for base in (100, 10_000))
    year = ops.round((ops.cast(values, "float32") - month_and_day) / 10_000)
    months = 12 * year + quotient(month_and_day, 100) - 3
    year = quotient(months, 12)
    leap_days = quotient(year, 4) - quotient(year, 100) + quotient(year, 400)
    days = 365 * year + leap_days + quotient(153 * (months - 12 * year) + 2, 5) + day
    seconds = ops.cast(days - _DAY_OF_EPOCH, backend.dtype_of(values)) * 86_400
    return ops.where((values > 0) & (day > 0), seconds, values)


def within_century(times: LocalTimes, first_year: int) -> LocalTimes:
    """Move dates that had two-digit years into the 100 years from `first_year` on."""
    clock = times.clock
    for is_outside, years in [
        (clock.year < first_year, 100),
        (clock.year >= first_year + 100, -100),
    ]:
        if is_outside.any():
            clock = clock.where(~is_outside, clock + pd.DateOffset(years=years))
    return times._replace(clock=clock)

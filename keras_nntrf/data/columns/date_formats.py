"""Detection of the format in which a column of text holds dates, months or times of day."""

import datetime
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from keras_nntrf.backend.warning import ignoring_library_warnings, warn
from keras_nntrf.data import columns
from keras_nntrf.data.columns import listing
from keras_nntrf.data.columns.dates import QUARTERS, parse, simplified, split_offset

_EXAMPLES = 8  # values from which formats are guessed
_COULD_BE_DATE = re.compile(r"\d\D+\d|[^\W\d]{3}\W*\d\d|\d\d\W*[^\W\d]{3}|\d ?[ap]\.?m", re.I)
_YEAR_AND_MONTH = re.compile(r"[A-Za-z]{3,}\W*\d\d(\d\d)?|\d\d(\d\d)?\W*[A-Za-z]{3,}")
_CLOCK = re.compile(
    r"(?P<gap>^|[T, ]+(?:at )?)\d\d?(?:(?P<minutes>:\d\d)(?P<seconds>:\d\d)?(?P<fraction>\.\d+)?)?"
    r"(?P<half>(?(minutes)(?: ?[ap]\.?m\.?)?| ?[ap]\.?m\.?))$",
    re.IGNORECASE,
)
# The formats that pandas does not guess, keyed by the pattern that a value must match.
_FORMATS_BY_SHAPE = {
    r"\d\d?/\d\d?/\d\d": ("%d/%m/%y", "%m/%d/%y", "%y/%m/%d"),
    r"\d\d?-\d\d?-\d\d": ("%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    r"\d\d\.\d\d\.\d\d": ("%d.%m.%y", "%y.%m.%d"),
    r"\d\d?\W?[A-Za-z]+\W?\d\d": ("%d-%b-%y", "%d %b %y", "%d/%b/%y", "%d%b%y", "%d %B %y"),
    r"[A-Za-z]+ \d\d?, \d\d": ("%b %d, %y", "%B %d, %y"),
    r"(1[6-9]|2[01])\d\d[-/M]\d\d?": ("%Y-%m", "%Y/%m", "%YM%m"),
    r"\d\d?[-/.](1[6-9]|2[01])\d\d": ("%m/%Y", "%m-%Y", "%m.%Y"),
    r"\d{4}\W?Q\d|Q\d\W?\d{4}": (QUARTERS,),
}
_MOST_OF_A_MONTH = 20  # days
_NEAR_FUTURE = 15  # years


class DateFormat(NamedTuple):
    pattern: str
    first_year: int | None = None  # the start of the 100 years that two-digit years fall in


def find_format(name: str, distinct: Sequence[str]) -> DateFormat | None:
    """Find the date format of a column's texts: None if they are no dates, an error if unclear."""
    values = [simplified(t) for t in distinct if not columns.is_placeholder(t)]
    likely = [value for value in values if len(value) < 60 and _COULD_BE_DATE.search(value)]
    if not likely or 2 * len(likely) < len(values) or _are_seasons(values):
        return None
    examples = [split_offset(value)[0] for value in likely[:: -(-len(likely) // _EXAMPLES)]]
    formats = [f for f in _candidates(examples) if parse(examples, f).clock.notna().any()]
    parsed = {date_format: parse(values, date_format).clock for date_format in formats}
    fitting = {f: dates for f, dates in parsed.items() if dates.notna().all()}
    if not fitting:
        _report_misfits(name, values, parsed)
        return None
    fitting = _with_likelier_place_of_year(name, values[0], fitting)
    pattern, dates = next(iter(fitting.items()))
    if any(not other.equals(dates) for other in fitting.values()):
        raise ValueError(
            f"Column {name!r} holds dates such as {values[0]!r}, in which day and month could be "
            "swapped. Convert it with `pd.to_datetime(column, dayfirst=...)`."
        )
    if "%y" not in pattern:
        return DateFormat(pattern)
    if not re.search("%d|'", pattern) and (dates.year % 100).isin(range(1, 32)).all():
        _warn(
            f"Column {name!r} holds dates such as {values[0]!r}, whose number is taken as a year. "
            "If it is a day, convert the column with `pd.to_datetime(column, format=...)`."
        )
    return DateFormat(pattern, _first_year(name, dates.year.unique().to_numpy()))


def _warn(message: str) -> None:
    warn(message)


def _are_seasons(values: Sequence[str]) -> bool:
    """Tell whether all values are seasons such as "2009-10", which only look like months."""
    found = (re.fullmatch(r"(\d{4})[-/](\d\d)", value) for value in values)
    return all(pair and (int(pair[1]) + 1) % 100 == int(pair[2]) for pair in found)


def _guessed(examples: Sequence[str]) -> list[str]:
    """Return the date formats with a day and a 4-digit year that pandas guesses for the texts."""
    with ignoring_library_warnings():  # pandas warns when a value overrules `dayfirst`
        found = [guess_datetime_format(v, dayfirst) for v in examples for dayfirst in (False, True)]
    whole = [f for f in found if f and "%d" in f and "%Y" in f and not re.match("%Y.?%d", f)]
    whole = [f for f in whole if not re.search(" [A-Z]+$", f)]  # pandas 2 skips a zone such as CST
    # One name covers ISO dates with and without their time, and its fractions.
    return ["ISO8601"] * any(f.startswith("%Y-%m-%d") for f in whole) + whole


def _candidates(examples: Sequence[str]) -> list[str]:
    # pandas can guess a 24-hour clock for a value that has AM or PM.
    formats = [f for f in _guessed(examples) if not ("%p" in f and "%H" in f)]
    for value in examples:
        day, clock_format = value, ""
        if clock := _CLOCK.search(value):
            day, clock_format = value[: clock.start()], _format_of_clock(clock)
        own = [f for shape, fs in _FORMATS_BY_SHAPE.items() if re.fullmatch(shape, day) for f in fs]
        own += _month_formats(day)
        guessed = [f for f in _guessed([day]) if f != "ISO8601"] if clock and day else []
        formats += [day_format + clock_format for day_format in (own + guessed if day else [""])]
    return list(dict.fromkeys(formats))


def _month_formats(value: str) -> list[str]:
    """Return the `strptime` formats that could fit a text such as "Jan 2020" or "20-Jan"."""
    if not _YEAR_AND_MONTH.fullmatch(value) or "%" in value:
        return []
    return [
        re.sub(r"\d\d", "%y", re.sub(r"\d{4}", "%Y", re.sub("[A-Za-z]+", name, value)))
        for name in ("%b", "%B")
    ]


def _format_of_clock(clock: re.Match[str]) -> str:
    parts = {"minutes": ":%M", "seconds": ":%S", "fraction": ".%f"}
    rest = "".join(code for part, code in parts.items() if clock[part])
    return f"{clock['gap']}%I{rest} %p" if clock["half"] else f"{clock['gap']}%H{rest}"


def _report_misfits(name: str, values: list[str], parsed: dict[str, pd.DatetimeIndex]) -> None:
    """Warn or raise if a column's texts are mostly dates or times, but no format fits all."""
    if all(re.fullmatch(r"\d+:\d\d(:\d\d)?(\.\d+)?", value) for value in values):
        return _warn(
            f"Column {name!r} holds values such as {values[-1]!r}, which are no times of day. If "
            "they are durations, bring them to the form h:mm:ss and use `pd.to_timedelta`."
        )
    num_read = np.any([dates.notna() for dates in parsed.values()], axis=0).sum()
    if 2 * num_read <= len(values):
        if all(re.match(r"\d{4}-\d\d-\d\d[ T]\d|\d\d?/\d\d?/\d{4}\b", value) for value in values):
            _warn(
                f"Column {name!r} seems to hold dates, such as {values[0]!r}, in a format or zone "
                "that cannot be read for sure. Convert it with `pd.to_datetime`."
            )
        return None
    best = max(parsed, key=lambda f: parsed[f].notna().sum())
    misfits = listing(np.array(values)[parsed[best].isna()], 3)
    message = (
        f"Column {name!r} holds dates as text, but {misfits} do not fit their format, {best!r}. "
        "Correct them, or convert it with `pd.to_datetime(column, format=..., errors='coerce')`."
    )
    if "%d" in best or best == "ISO8601":
        raise ValueError(message)
    return _warn(message)  # months and times also make sense as categories


def _with_likelier_place_of_year(
    name: str, example: str, fitting: dict[str, pd.DatetimeIndex]
) -> dict[str, pd.DatetimeIndex]:
    """Keep the date formats with the likelier year position, first or last, as in "19/01/15"."""
    year_first = {f: dates for f, dates in fitting.items() if f.startswith("%y")}
    year_last = {f: dates for f, dates in fitting.items() if f not in year_first}
    if not (year_first and year_last):
        return fitting

    def plausibility(readings: dict[str, pd.DatetimeIndex]) -> tuple[bool, bool]:
        """Score a date format: true days spread over the month, and are seldom years ahead."""
        dates = next(iter(readings.values()))
        has_spread = np.ptp(dates.day) >= _MOST_OF_A_MONTH
        return has_spread, has_spread and dates.year.max() <= datetime.date.today().year + 1

    if plausibility(year_first) > plausibility(year_last):
        return year_first
    if plausibility(year_first) == plausibility(year_last):
        _warn(
            f"Column {name!r} holds dates such as {example!r}, in which the year is taken to come "
            f"last. If it comes first, use `pd.to_datetime(column, format={min(year_first)!r})`."
        )
    return year_last


def _first_year(name: str, years: np.ndarray) -> int:
    """Choose the start of the 100 years that a column's two-digit years fall in.

    pandas has put `years` in 1969 to 2068. Here they span the shortest range that holds them all.
    """
    this_year, short = datetime.date.today().year, np.sort(years % 100)
    gaps = np.diff(short, prepend=short[-1] - 100)
    first, length = int(short[gaps.argmax()]), 100 - int(gaps.max())
    first += (this_year + _NEAR_FUTURE - first - length) // 100 * 100
    if years.min() <= this_year and np.ptp(years) == length:
        first = int(years.min())
    if first != years.min() or first + length > this_year + _NEAR_FUTURE:
        _warn(
            f"Column {name!r} has years of two digits, which are taken as {first} to "
            f"{first + length}. If that is wrong, write the years in full."
        )
    return first - (100 - length) // 2

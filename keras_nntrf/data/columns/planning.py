"""The rules that decide what each column of a table is, and so how it is encoded.

Each column is decided by the first of the `RULES` that applies. An ambiguous column gets an error,
or a warning that names the reading taken.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.backend.text import UNSPACED
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import columns, privacy
from keras_nntrf.data.columns import (
    Column,
    amounts,
    date_formats,
    dates,
    listing,
    spreadsheets,
    vectors,
)
from keras_nntrf.data.columns.encodings import Dates, Encoding, Number, Quantity, Vector
from keras_nntrf.data.columns.vocabularies import Vocabularies, spelling_groups

LEFT_OUT = Encoding("left out")

_ID_SHARE = 0.9  # a column with a larger share of distinct values holds ids
_ID_MIN_ROWS = 20
_FEW_LEVELS, _ROWS_PER_LEVEL = 10, 3
_MOST_UNITS = 5  # more distinct words after the numbers are names, as in addresses
_SEPARATORS = ";\t|"
_FREE_TEXT_WORDS = 4
_ROWS_PER_MEAN = 10
_STEPS_PER_SPAN = 20  # at most, in the grid to which a private range of dates is rounded
_EXACT_IN_FLOAT32 = 2**24
_CODE = re.compile(r"0\d+|\d{16,}")  # as a number, a code would lose zeros or last digits


class Planner(Vocabularies):
    """A rule-based chooser of how each table column is encoded as numeric features."""

    def plan_all(self, read: Sequence[Column]) -> dict[str, Encoding]:
        """Choose the encodings of the columns to keep. One error lists all ambiguous columns."""
        spreadsheets.refuse_extra_headers([c for c in read if c.name not in self.declared])
        encodings, problems = {}, []
        numbers: dict[str, np.ndarray] = {}
        for column in read:
            try:
                if (encoding := self._plan(column, numbers)) is not LEFT_OUT:
                    encodings[column.name] = encoding
            except ValueError as error:
                override = ' If these are its categories, convert it with `.astype("category")`.'
                problems.append(f"{error}{override * _Candidate(column, self).holds_text}")
        spreadsheets.refuse_totals(numbers)
        if problems:
            raise ValueError("\n".join(problems))
        if len(read) == 1 and (separator := re.search(f"[{_SEPARATORS}]", read[0].name)):
            warn(
                f"The only column is named {read[0].name!r}, like a whole header. If it is one, "
                f"read the file with `sep={separator[0]!r}`."
            )
        if left_out := [column.name for column in read if column.name not in encodings]:
            warn(
                f"Columns {listing(left_out)} look like ids or free text, and are left out. To "
                "confirm that, remove them. To keep the values of one, convert it with "
                '`.astype("category")`. A `TableEncoder` of your own can use words, by `text=`.'
            )
        return encodings

    def _plan(self, column: Column, parsed: dict[str, np.ndarray]) -> Encoding:
        """Choose a column's encoding. If it holds numbers, add them to `parsed`."""
        candidate = _Candidate(column, self)
        encoding = next(filter(None, (rule(candidate) for rule in RULES)))
        if self.min_frequency and isinstance(encoding, Number | Quantity | Dates):
            encoding = self.without_rare_notes(column, encoding)
        if isinstance(encoding, Number) and not encoding.was_empty:
            numbers = parsed[column.name] = encoding.to_input(column)
            has_indicator = self.missing_indicators and bool(np.isnan(numbers).any())
            needs_origin = columns.needs_float64(numbers)
            origin = float(np.nanmedian(numbers).round()) if needs_origin else None
            if origin and self.is_private:
                median = privacy.quantiles(numbers[:, None], 0.5)
                origin = float(np.nan_to_num(median).round().item())
            return dataclasses.replace(encoding, has_indicator=has_indicator, origin=origin)
        return encoding


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """A table column whose encoding is being chosen, with statistics of its values."""

    column: Column
    planner: Planner

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def is_declared(self) -> bool:
        return self.name in self.planner.declared

    @property
    def holds_text(self) -> bool:
        present = self.column.values[~pd.isna(self.column.values)]
        is_scalar = self.column.kind == "mixed" and all(map(np.isscalar, present))
        return self.column.kind == "text" or is_scalar

    @functools.cached_property
    def counts(self) -> collections.Counter[str]:
        """How often each of a column's non-missing values occurs, keyed by its text."""
        counts = collections.Counter(columns.as_texts(self.column).ravel())
        counts.pop("", None)
        return counts

    @functools.cached_property
    def cells(self) -> collections.Counter[str]:
        """How often each of a column's non-blank texts occurs, after stripping spaces."""
        cells: collections.Counter[str] = collections.Counter()
        for value, count in self.counts.items():
            cells[value.strip()] += count
        cells.pop("", None)
        return cells

    def is_distinct_in(self, share: float) -> bool:
        """Tell whether a column has 20 or more values, of which over `share` are distinct."""
        total = self.counts.total()
        return total >= _ID_MIN_ROWS and len(self.counts) > share * total

    @property
    def has_few_levels(self) -> bool:
        return len(self.cells) <= min(_FEW_LEVELS, self.cells.total() / _ROWS_PER_LEVEL)

    @property
    def usual_words(self) -> float:
        """A column's median words per text. Three characters make one in unspaced scripts."""
        lengths = [len(v.split()) + len(UNSPACED.findall(v)) // 3 for v in self.counts]
        return float(np.median(lengths or [0]))

    @property
    def are_sentences(self) -> bool:
        is_many = len(self.counts) > self.planner.max_categories
        return is_many and self.usual_words >= _FREE_TEXT_WORDS


def _named_as_text(c: _Candidate) -> Encoding | None:
    if not isinstance(c.planner.text, list | tuple) or c.name not in c.planner.text:
        return None
    if not (words := c.planner.words(c.column)).vocabulary:
        raise ValueError(f"Column {c.name!r} is in `text=`, but no word occurs in two of its rows.")
    return words


def _vectors(c: _Candidate) -> Encoding | None:
    if c.column.kind == "text" and (c.is_declared or c.column.categorical or c.has_few_levels):
        return None
    try:
        found = vectors.read(c.column)
    except ValueError:
        if c.column.kind == "text" and not c.is_distinct_in(0.5):
            return None  # such as "[1, 3]" for the answers that were ticked
        raise
    return None if found is None else Vector("vector", found.shape[-1])


def _dates_as_digits(c: _Candidate) -> Encoding | None:
    if c.is_declared or not columns.could_be_digit_dates(c.column):
        return None
    return _plan_dates(c, date_formats.DateFormat(columns.DIGIT_DATES))


def _date_objects(c: _Candidate) -> Encoding | None:
    if dates.holds_times(c.column):
        return _plan_dates(c, date_formats.DateFormat("%H:%M:%S"))
    return _plan_dates(c, None) if c.column.kind == "date" and not c.is_declared else None


def _other_objects(c: _Candidate) -> None:
    if c.column.kind == "mixed" and not c.holds_text:
        raise ValueError(
            f"Column {c.name!r} holds objects that are no vectors of numbers. Turn them into "
            "numbers or text, or remove the column."
        )


def _measurements(c: _Candidate) -> Encoding | None:
    if (
        c.column.kind not in ("number", "duration", "empty")
        or c.is_declared
        or c.column.categorical
    ):
        return None
    number = Number("number", was_empty=c.column.kind == "empty")
    _warn_of_row_numbers(c.name, number.to_input(c.column))
    return number


def _numeric_categories(c: _Candidate) -> Encoding | None:
    if c.column.kind not in ("number", "boolean") or not _fits_float32(c.column.numbers()):
        return None
    return c.planner.categories(c.column, "boolean" if c.column.kind == "boolean" else "code")


def _declared_categories(c: _Candidate) -> Encoding | None:
    return c.planner.categories(c.column, "text") if c.is_declared else None


def _unsplit_lines(c: _Candidate) -> None:
    for separator in _SEPARATORS:
        if (
            separator in c.name
            and not c.column.categorical
            and all(separator in value for value in c.counts)
        ):
            raise ValueError(
                f"Column {c.name!r} looks like several columns in one. Read the file with "
                f"`sep={separator!r}`."
            )


def _dates_in_text(c: _Candidate) -> Encoding | None:
    if c.column.categorical and not c.is_distinct_in(0.5):
        return None
    try:
        found = date_formats.find_format(c.name, list(c.cells))
    except ValueError:
        if c.column.categorical:  # the error's advice was to make it categorical
            return None
        raise
    return found and _plan_dates(c, found)


def _amounts_in_text(c: _Candidate) -> Encoding | None:
    """Choose the encoding of a text column that holds numbers, such as "3 kg", or return None."""
    if c.column.categorical:
        return None
    cells = {text: n for text, n in c.cells.items() if not columns.is_placeholder(text)}
    found = amounts.parse_all(cells)
    if len(amounts.units_of(found)) > 1:
        found = {text: amount for text, amount in found.items() if not amount.could_be_code}
    notes, units = [text for text in cells if text not in found], amounts.units_of(found)
    num_notes, total = sum(map(cells.__getitem__, notes)), sum(cells.values())
    has_words = any(unit.strip("%$€£") for unit in units)
    if 2 * num_notes >= total and 2 * len(found) <= max(len(cells), _FEW_LEVELS):
        return None
    if has_words and len(units) > _MOST_UNITS:
        return None
    if c.has_few_levels and (notes or has_words):  # such as "3+" and "36 months"
        return None
    padded = [text for text in found if _CODE.fullmatch(text)]
    lettered = [text for text in notes if re.search(r"\d", text) and re.search(r"[^\W\d]", text)]
    are_whole = all(text.isdigit() for text in found)
    if are_whole and (padded or len(lettered) > 2) and c.is_distinct_in(0.5):
        return LEFT_OUT  # codes, such as tickets
    # With target means, values that repeat lose little as categories, however many they are.
    suit_categories = c.planner.target_encoding and total >= _ROWS_PER_MEAN * len(cells)
    if (has_words or suit_categories) and num_notes > amounts.MOST_NOTES * total:
        _warn_of_partial_amounts(c.name, found, notes)
        return None
    if padded or num_notes > max(amounts.MOST_NOTES * total, total >= _FEW_LEVELS):
        raise ValueError(
            f"Column {c.name!r} is text, but its values mostly look like numbers. It holds "
            f"{listing(notes or padded, 3)}. To read it as numbers, with missing values for what "
            'is none, use `pd.to_numeric(column, errors="coerce")`.'
        )
    missing = tuple(text for text in c.cells if text not in found)
    decimal = amounts.decimal_mark(c.name, found)
    columns.warn_of_missing_cells(c.name, missing, "numbers")
    if len(units) > 1:
        warn(
            f"Column {c.name!r} holds amounts in different units, such as "
            f"{listing(units.values(), 4)}. Each is taken as its number and its unit. If the units "
            "measure the same thing, converting them to one will give a better model."
        )
        quantity = c.planner.quantity(c.column, units, found)
        return dataclasses.replace(quantity, decimal=decimal, missing_cells=missing)
    return Number("number", unit=next(iter(units), ""), decimal=decimal, missing_cells=missing)


def _free_text(c: _Candidate) -> Encoding | None:
    is_too_many = len(c.counts) > c.planner.max_categories and not c.planner.target_encoding
    has_many_values = c.is_distinct_in(0.5) or is_too_many or c.are_sentences
    if c.planner.text != "auto" or not has_many_values or c.usual_words < 2:
        return None
    words = c.planner.words(c.column)
    return words if words.vocabulary else None


def _ids_and_unused_text(c: _Candidate) -> Encoding | None:
    is_useless = c.is_distinct_in(_ID_SHARE) or c.are_sentences
    return LEFT_OUT if is_useless and not c.column.categorical else None


def _text_categories(c: _Candidate) -> Encoding:
    if alike := next((g for g in spelling_groups(c.counts) if len(g) > 1), None):
        warn(
            f"Column {c.name!r} has categories that differ only by case, surrounding spaces or "
            f"Unicode form, such as {listing(alike)}. Each such group is now one. To keep them "
            "apart, give them names that differ in more than that."
        )
    return c.planner.categories(c.column, "text")


# A rule returns an encoding, `LEFT_OUT` or None (no verdict), or raises if the column is unclear.
RULES: tuple[Callable[[_Candidate], Encoding | None], ...] = (
    _named_as_text,
    _vectors,
    _dates_as_digits,
    _date_objects,
    _other_objects,
    _measurements,
    _numeric_categories,
    _declared_categories,
    _unsplit_lines,
    _dates_in_text,
    _amounts_in_text,
    _free_text,
    _ids_and_unused_text,
    _text_categories,
)


def _plan_dates(c: _Candidate, found: date_formats.DateFormat | None) -> Dates:
    pattern, first_year = found or (None, None)
    missing = tuple(filter(columns.is_placeholder, c.cells)) if c.column.kind == "text" else ()
    zone = dates.zone_of(c.column, dates.read(c.column, pattern))
    encoding = Dates("date", pattern, zone, 0, (), first_year=first_year, missing_cells=missing)
    seconds = encoding.to_input(c.column).ravel()
    ends = present = seconds[seconds != dates.MISSING]
    if c.planner.is_private and c.planner.groups is not None:
        present, ends = _private_dates(seconds, c.planner.groups)
    moments = pd.DatetimeIndex(present.astype("datetime64[s]"))
    has_days = pattern is None or "%d" in pattern or pattern == "ISO8601"
    places = {
        "year": moments.month,
        "week": moments.day_of_week * has_days,
        "day": moments - moments.normalize(),
    }
    cycles = tuple(cycle for cycle, place in places.items() if place.nunique() > 1)
    encoding = dataclasses.replace(encoding, start=int(min(ends, default=0)), cycles=cycles)
    return encoding if dates.is_time_of_day(pattern) else encoding.with_range_of(present, ends)


def _private_dates(seconds: np.ndarray, holders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the dates, made constant if too few rows differ, and their coarsened range."""
    values = np.where(seconds == dates.MISSING, np.nan, seconds)
    kept = np.clip(values, *privacy.erasing_limits(values[:, None], holders))
    if not len(kept := kept[~np.isnan(kept)]):
        return seconds[:0], seconds[:0]
    step = max(privacy.rounded_up(np.ptp(kept) / _STEPS_PER_SPAN).item(), 1)
    ends = step * np.array([np.floor(kept.min() / step), np.ceil(kept.max() / step)])
    return kept.astype(np.int64), ends.astype(np.int64)


def _warn_of_partial_amounts(name: str, found: dict[str, Any], notes: list[str]) -> None:
    warn(
        f"Column {name!r} holds amounts such as {listing(list(found)[:1])}, but also "
        f"{listing(notes, 3)}, so it is not read as numbers. If it should be, correct those cells."
    )


def _warn_of_row_numbers(name: str, values: np.ndarray) -> None:
    if columns.could_number_rows(values):
        warn(
            f"Column {name!r} looks like an id: it numbers the rows. Remove it, unless it really "
            "is a measurement."
        )


def _fits_float32(values: np.ndarray) -> bool:
    """Tell whether float32 keeps numeric category codes apart, also from unseen codes."""
    distinct = np.unique(values[~np.isnan(values)])
    if (np.abs(distinct) >= _EXACT_IN_FLOAT32).any():
        return False
    return len(np.unique(distinct.astype(np.float32))) == len(distinct)

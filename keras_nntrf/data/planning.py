"""Deciding how each column of a table is encoded, or that it is left out."""

import collections
import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.compat.rules import Rules
from keras_nntrf.data import columns, dates
from keras_nntrf.data.columns import Column, listing
from keras_nntrf.data.encodings import Codes, Dates, Encoding, Number, Texts

_ID_SHARE = 0.9  # of distinct values among the present ones
_ID_MIN_ROWS = 20
_SEPARATORS = ";\t|"
_FREE_TEXT_WORDS = 4
_COMMON_SHARE = 0.001  # of the rows, which a category needs if there are too many
_EXACT_IN_FLOAT32 = 2**24
_CODE = re.compile(r"0\d+|\d{16,}")  # whose leading zeros or last digits a number would lose


@dataclasses.dataclass(frozen=True)
class Planner:
    """A `TableEncoder`'s settings."""

    declared: Sequence[str]  # the columns that the user vouches for as categorical
    max_categories: int
    min_frequency: int | float | None
    rules: Rules

    def plan_all(self, read: Sequence[Column]) -> dict[str, Encoding]:
        """The encodings of the columns that are kept. One error lists all that are unclear."""
        encodings, problems = {}, []
        for column in read:
            try:
                if (encoding := self._plan(column)) is not None:
                    encodings[column.name] = encoding
            except ValueError as error:
                problems.append(str(error))
        if problems:
            raise ValueError("\n".join(problems))
        if len(read) == 1 and (separator := re.search(f"[{_SEPARATORS}]", read[0].name)):
            warnings.warn(
                f"The only column is named {read[0].name!r}, like a whole header. If it is one, "
                f"read the file with `sep={separator[0]!r}`.",
                stacklevel=2,
            )
        if left_out := [column.name for column in read if column.name not in encodings]:
            warnings.warn(
                f"Columns {listing(left_out)} look like ids or free text, and are left out. Name "
                "them in `drop=` to confirm that, or in `categorical=` to keep them.",
                stacklevel=2,
            )
        return encodings

    def _plan(self, column: Column) -> Encoding | None:
        is_declared = column.name in self.declared
        present = column.values[~pd.isna(column.values)]
        if column.kind == "mixed" and not all(map(np.isscalar, present)):
            raise ValueError(
                f"Column {column.name!r} holds lists, times of day or other objects. Turn them "
                "into numbers or text, or name it in `drop=`."
            )
        if column.kind == "date" and not is_declared:
            return _plan_dates(column, None)
        if column.kind in ("number", "duration", "empty") and not (
            is_declared or column.categorical
        ):
            number = Number("number", was_empty=column.kind == "empty")
            _warn_of_row_numbers(column.name, number.to_input(column))
            return number
        if column.kind in ("number", "boolean") and _fits_float32(column.numbers()):
            return self.categories(column, "boolean" if column.kind == "boolean" else "code")
        return self.categories(column, "text") if is_declared else self._plan_text(column)

    def _plan_text(self, column: Column) -> Encoding | None:
        name, counts = column.name, collections.Counter(columns.as_texts(column).ravel())
        counts.pop("", None)
        override = f"If these are its categories, pass `categorical=[{name!r}]`."
        for separator in _SEPARATORS:
            if separator in name and all(separator in value for value in counts):
                raise ValueError(
                    f"Column {name!r} looks like several columns in one. Read the file with "
                    f"`sep={separator!r}`. {override}"
                )
        is_id = counts.total() >= _ID_MIN_ROWS and len(counts) > _ID_SHARE * counts.total()
        if not column.categorical and self.rules.reads_dates_in_text:
            try:
                if (date_format := dates.find_format(name, list(counts))) is not None:
                    return _plan_dates(column, date_format)
            except ValueError as error:
                raise ValueError(f"{error} {override}") from None
        if not column.categorical and _mostly_look_like_numbers(counts):
            unread = columns.parse_numbers(np.array(list(counts), object))[1]
            codes = [value for value in counts if _CODE.fullmatch(value.strip())]
            if not unread and not codes:
                return Number("number")
            if unread or not is_id:
                raise ValueError(
                    f"Column {name!r} is text, but its values mostly look like numbers. It holds "
                    f"{columns.non_numbers(unread or codes)}. Read it as numbers, for example with "
                    f"`na_values=`, `decimal=` or `thousands=` in `read_csv`. {override}"
                )
        if is_id or (len(counts) > self.max_categories and _are_sentences(counts)):
            return None
        if alike := next(
            (group for group in _spellings(counts, self.rules) if len(group) > 1), None
        ):
            warnings.warn(
                f"Column {name!r} has categories that differ only by case, surrounding spaces or "
                f"Unicode form, such as {listing(alike)}. Each such group is now one. {override}",
                stacklevel=2,
            )
        return self.categories(column, "text")

    def categories(self, column: Column, kind: str) -> Codes:
        """The one-hot encoding of a column whose kind has already been decided."""
        if kind != "text":
            numbers = Number("number").to_input(column).ravel()
            plain = bool if kind == "boolean" else lambda v: int(v) if v.is_integer() else v
            codes = collections.Counter(map(plain, numbers[~np.isnan(numbers)].tolist()))
            common = sorted(codes) if kind == "boolean" else self._common(codes, len(numbers))
            return Codes(
                kind, tuple(common), codes.total() < len(numbers), len(common) < len(codes)
            )
        counts = collections.Counter(columns.as_texts(column).ravel())
        num_rows, has_missing = counts.total(), counts.pop("", 0) > 0
        is_declared, groups = column.name in self.declared, _spellings(counts, self.rules)
        if len(groups) < len(counts) and not is_declared:
            counts = collections.Counter({g[0]: sum(map(counts.__getitem__, g)) for g in groups})
            for blank in [value for value in counts if not columns.folded(value)]:
                has_missing = counts.pop(blank) > 0
        common = self._common(counts, num_rows)
        return Texts("text", tuple(common), has_missing, len(common) < len(counts), is_declared)

    def _common(self, counts: collections.Counter[Any], num_rows: int) -> list[Any]:
        """The categories that get an output of their own, in order."""
        least = self.min_frequency or 1
        least = least * num_rows if isinstance(least, float) else least
        common = [value for value in sorted(counts) if counts[value] >= least]
        if len(common) + (len(common) < len(counts)) > self.max_categories:
            common = [value for value in common if counts[value] >= _COMMON_SHARE * num_rows]
            common = sorted(common, key=lambda value: -counts[value])[: self.max_categories - 1]
        return sorted(common)


def _spellings(counts: collections.Counter[str], rules: Rules) -> list[list[str]]:
    """The values in groups that are one category, each with its commonest spelling first."""
    groups = collections.defaultdict(list)
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        groups[columns.folded(value) if rules.merges_spellings else value].append(value)
    return list(groups.values())


def _mostly_look_like_numbers(counts: collections.Counter[str]) -> bool:
    numeric = [n for value, n in counts.items() if columns.NUMBER_LIKE.fullmatch(value)]
    # By distinct values too, or a column that is mostly "?" would pass for categories.
    return 2 * sum(numeric) > counts.total() or 2 * len(numeric) > max(len(counts), 10)


def _are_sentences(counts: collections.Counter[str]) -> bool:
    return bool(np.median([len(value.split()) for value in counts]) >= _FREE_TEXT_WORDS)


def _plan_dates(column: Column, date_format: str | None) -> Dates:
    zone = dates.zone_of(column)
    seconds = dates.to_seconds(column, date_format, zone).ravel()
    present = seconds[seconds != dates.MISSING]
    moments = pd.DatetimeIndex(present.astype("datetime64[s]"))
    places = {
        "year": moments.month,
        "week": moments.day_of_week,
        "day": moments - moments.normalize(),
    }
    cycles = tuple(cycle for cycle, place in places.items() if place.nunique() > 1)
    return Dates("date", date_format, zone, int(min(present, default=0)), cycles)


def _warn_of_row_numbers(name: str, values: np.ndarray) -> None:
    if len(values) < _ID_MIN_ROWS or not (np.isfinite(values) & (values == values.round())).all():
        return
    # Row numbers can have holes, in a part of a table. Measurements this dense would repeat.
    if np.ptp(values) < 2 * len(values) and len(np.unique(values)) == len(values):
        warnings.warn(
            f"Column {name!r} looks like an id: it numbers the rows. Name it in `drop=`, unless it "
            "really is a measurement.",
            stacklevel=2,
        )


def _fits_float32(values: np.ndarray) -> bool:
    """Whether codes stay apart, also from unseen ones, in a float32 input."""
    distinct = np.unique(values[~np.isnan(values)])
    if (np.abs(distinct) >= _EXACT_IN_FLOAT32).any():
        return False
    return len(np.unique(distinct.astype(np.float32))) == len(distinct)

"""How each kind of column enters a model, and which outputs it becomes there."""

import dataclasses
import functools
import math
import operator
import re
import warnings
from typing import Any, Final

import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.compat import migrations
from keras_nntrf.data import columns, dates
from keras_nntrf.data.columns import Column, listing
from keras_nntrf.data.table import refuse_huge

_DAY = 86_400
CYCLES = {"year": 31_556_952, "week": 7 * _DAY, "day": _DAY}  # in seconds
_FORMS: Final = ("NFC", "NFD", "NFKC")
_MOSTLY_UNSEEN, _MIN_JUDGED_ROWS = 0.9, 10


@dataclasses.dataclass(frozen=True)
class Encoding:
    """One column's part of the output."""

    kind: str

    def output_names(self, name: str) -> list[str]:
        raise NotImplementedError

    def input_dtype(self, floats: str) -> str:
        return floats

    def to_input(self, column: Column) -> np.ndarray:
        """The column as a model takes it."""
        raise NotImplementedError

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        """The outputs for such an input, as an array or tensor with a last axis of length 1."""
        raise NotImplementedError


def _numbers(column: Column) -> np.ndarray:
    """The values of a column that held numbers or booleans in `adapt`, with NaN if missing."""
    if column.kind in ("number", "boolean", "empty"):
        return column.numbers()
    if column.kind == "duration":
        seconds = pd.to_timedelta(column.values.ravel()).total_seconds()
        return np.asarray(seconds).reshape(column.values.shape)
    numbers, unread = columns.parse_numbers(columns.as_texts(column))
    if unread or column.kind == "date":
        raise ValueError(
            f"Column {column.name!r} held numbers or booleans in `adapt`, but now holds "
            f"{columns.non_numbers(unread) or 'dates'}. Convert it, for example with "
            '`pd.to_numeric(column, errors="coerce")`, or adapt again with it in `categorical=`.'
        )
    return numbers


@dataclasses.dataclass(frozen=True)
class Number(Encoding):
    """Passed on as it is."""

    was_empty: bool = dataclasses.field(default=False, compare=False)

    def output_names(self, name: str) -> list[str]:
        return [name]

    def to_input(self, column: Column) -> np.ndarray:
        if self.was_empty and column.kind not in ("number", "boolean"):
            return np.full(column.values.shape, np.nan)  # nothing was learned about it
        numbers = _numbers(column)
        refuse_huge(numbers[..., None], [column.name])
        return numbers

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        return ops.cast(values, dtype)


@dataclasses.dataclass(frozen=True)
class Codes(Encoding):
    """One-hot outputs: one per category, then one each for missing and rare values, if any."""

    categories: tuple[Any, ...]
    has_missing: bool
    has_rare: bool = False  # which unseen values then count as

    def output_names(self, name: str) -> list[str]:
        levels = *self.categories, *["<missing>"] * self.has_missing, *["<rare>"] * self.has_rare
        return [f"{name}={level}" for level in levels]

    def to_input(self, column: Column) -> np.ndarray:
        numbers = _numbers(column)
        refuse_huge(numbers[..., None], [column.name])
        present = numbers[~np.isnan(numbers)]
        is_known = np.isin(present.astype(np.float32), np.array(self.categories, np.float32))
        self._warn_if_mostly_unseen(column.name, present, is_known)
        return numbers

    def _warn_if_mostly_unseen(self, name: str, present: np.ndarray, is_known: np.ndarray) -> None:
        can_tell = self.categories and not self.has_rare and len(present) >= _MIN_JUDGED_ROWS
        if can_tell and np.mean(~is_known) >= _MOSTLY_UNSEEN:
            warnings.warn(
                f"Nearly all values of column {name!r} are unseen, such as "
                f"{listing(pd.unique(present[~is_known]), 3)}, so it has no effect. In `adapt` it "
                f"held {listing(self.categories, 3)}.",
                stacklevel=2,
            )

    def _matches(self, ops: Ops, values: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each value is each category, and whether it is missing."""
        codes = np.array(self.categories, np.float32)
        return ops.equal(ops.cast(values, "float32"), codes), ops.isnan(values)

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        hits, missing = (ops.cast(part, dtype) for part in self._matches(ops, values))
        outputs = [hits, missing] if self.has_missing else [hits]
        if self.has_rare:
            outputs.append(1 - missing - ops.sum(hits, axis=-1, keepdims=True))
        return ops.concatenate(outputs, -1)


@dataclasses.dataclass(frozen=True)
class Texts(Codes):
    """Categories that enter as text, with "" for a missing value."""

    is_declared: bool = dataclasses.field(default=False, compare=False)

    @functools.cached_property
    def _by_folded(self) -> dict[str, str] | None:
        """The category for each folded spelling. None if spellings must match exactly."""
        found = {columns.folded(value): value for value in ("", *self.categories)}
        return None if self.is_declared or len(found) <= len(self.categories) else found

    @property
    def options(self) -> list[str]:
        return ["", *self.categories]

    def folded_options(self) -> list[tuple[str, ...]]:
        """The options in each Unicode form, since a graph cannot normalise what it is given.

        Empty if spellings must match exactly.
        """
        forms = (tuple(columns.folded(value, form) for value in self.options) for form in _FORMS)
        return [] if self._by_folded is None else list(dict.fromkeys(forms))

    def input_dtype(self, floats: str) -> str:
        return "string"

    def to_input(self, column: Column) -> np.ndarray:
        values, known = columns.as_texts(column), set(self.categories)
        if (by_folded := self._by_folded) is not None:
            values = columns.per_value(lambda v: by_folded.get(columns.folded(v), v), values, "")
        present = values[values != ""]
        is_known = columns.per_value(known.__contains__, present, False).astype(bool)
        are_codes = all(re.fullmatch(r"0|[1-9]\d*", value) for value in self.categories)
        if column.kind in ("number", "boolean") and not is_known.all() and not are_codes:
            warnings.warn(
                f"Column {column.name!r} held text in `adapt`, but now holds numbers, of which "
                f"{listing(sorted(set(present[~is_known])))} count as unseen. Read it with "
                "`dtype=str`.",
                stacklevel=2,
            )
        else:
            self._warn_if_mostly_unseen(column.name, present, is_known)
        return values

    def _matches(self, ops: Ops, values: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(values, np.ndarray):  # from `to_input`, which has unified the spellings
            places = {value: place for place, value in enumerate(self.options)}
            values = columns.per_value(lambda v: places.get(v, -1), values, 0).astype(np.int64)
        if values.dtype == "int64":  # places among the options
            hits = ops.equal(values, np.arange(len(self.options)))
        elif forms := self.folded_options():
            values = backend.stripped_and_lowered(values)
            by_form = (backend.text_matches(values, form) for form in forms)
            hits = functools.reduce(operator.or_, by_form)
        else:
            hits = backend.text_matches(values, self.options)
        return hits[..., 1:], hits[..., :1]


@dataclasses.dataclass(frozen=True)
class Dates(Encoding):
    """The days since `start`, and the sine and cosine of each cycle. They enter as seconds."""

    date_format: str | None
    zone: str | None
    start: int
    cycles: tuple[str, ...]

    def output_names(self, name: str) -> list[str]:
        waves = [f"{name}:{cycle}_{wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return [f"{name}:days", *waves]

    def input_dtype(self, floats: str) -> str:
        return backend.widest_integer()

    def to_input(self, column: Column) -> np.ndarray:
        return dates.to_seconds(column, self.date_format, self.zone)

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        # Whole days and the remaining seconds are kept apart, so that 32 bits lose nothing.
        days, rest = _whole_days(ops, values, dtype) - self.start // _DAY, values % _DAY
        outputs = [days + ops.cast(rest - self.start % _DAY, dtype) / _DAY]
        for period in map(CYCLES.__getitem__, self.cycles):
            angle = ops.cast(values % period, dtype) * (2 * math.pi / period)
            outputs += [ops.sin(angle), ops.cos(angle)]
        missing = ops.cast(math.nan, dtype)
        return ops.where(ops.equal(values, dates.MISSING), missing, ops.concatenate(outputs, -1))


def _whole_days(ops: Ops, seconds: Tensor, dtype: str) -> Tensor:
    """Days since 1970. LiteRT cannot divide 64-bit integers, so this divides floats."""
    return ops.round((ops.cast(seconds, dtype) - ops.cast(seconds % _DAY, dtype)) / _DAY)


_CLASSES = {"number": Number, "code": Codes, "boolean": Codes, "text": Texts, "date": Dates}
_STORED_NAMES = {"has_missing": "has_gaps"}  # fields that files know by another name


def to_json(encoding: Encoding) -> dict[str, Any]:
    fields = dataclasses.asdict(encoding).items()
    return {_STORED_NAMES.get(k, k): list(v) if isinstance(v, tuple) else v for k, v in fields}


def from_json(saved: Any, is_declared: bool) -> Encoding:
    saved = migrations.encoding_fields(saved, is_declared)
    names = {stored: name for name, stored in _STORED_NAMES.items()}
    fields = {names.get(k, k): tuple(v) if isinstance(v, list) else v for k, v in saved.items()}
    return _CLASSES[saved["kind"]](**fields)

"""How each kind of column enters a model, and which outputs it becomes there."""

import collections
import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, text
from keras_nntrf.data import columns
from keras_nntrf.data.columns import (
    Column,
    EncodedColumn,
    OutputKind,
    amounts,
    dates,
    listing,
    refuse_huge,
    vectors,
)

_DAY = 86_400
CYCLES = {"year": 31_556_952, "week": 7 * _DAY, "day": _DAY}  # in seconds
_CYCLE_MARGIN = 0.02  # the share of a cycle by which a date may lie outside the covered part
_FAR_SHARE = 0.2  # of the training dates' span, by which a date must miss them to be far
_FEWEST_ROWS_OF_WORD, _SHARE_OF_WORD = (2, 5), 0.005
_MISSING_OUTPUT = ("=<missing>", OutputKind.MISSING)
_MOSTLY_UNSEEN, _MIN_JUDGED_ROWS = 0.9, 10


@dataclasses.dataclass(frozen=True)
class Encoding:
    """One column's part of the output."""

    kind: str

    def outputs(self, source: str) -> list[EncodedColumn]:
        """What `encode` gives, for a column of that name."""
        return [EncodedColumn(source + suffix, source, kind) for suffix, kind in self._suffixes()]

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        """For each output, what its name adds to the column's, and its kind."""
        raise NotImplementedError

    def input_dtype(self, floats: str) -> str:
        return floats

    @property
    def input_width(self) -> int:
        """The length of its input's last axis."""
        return 1

    def to_input(self, column: Column) -> np.ndarray:
        """The column as a model takes it, but without a last axis of length 1."""
        raise NotImplementedError

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        """The outputs for such an input, as an array or tensor that has that last axis."""
        raise NotImplementedError


def _describing(default: Any) -> Any:
    """A field that tells how to read a column, and may change when a layer is adapted again."""
    return dataclasses.field(default=default, compare=False, kw_only=True)


def _numbers(
    column: Column,
    units: Sequence[str] = (),
    decimal: str | None = None,
    known: tuple[str, ...] = (),
    takes_notes: bool = False,
) -> np.ndarray:
    """The values of a column that held numbers or booleans in `adapt`, with NaN if missing."""
    if column.kind in columns.NUMERIC_KINDS:
        return column.numbers()
    if column.kind == "duration":
        seconds = pd.to_timedelta(column.values.ravel()).total_seconds()
        return np.asarray(seconds).reshape(column.values.shape)
    if column.kind in ("date", "vector"):
        message = f"Column {column.name!r} held numbers in `adapt`, but now holds {column.kind}s."
        raise ValueError(message)
    return amounts.to_numbers(column, units, decimal, known, takes_notes)


@dataclasses.dataclass(frozen=True)
class Number(Encoding):
    """Passed on as it is, and perhaps with an output that is 1 where it is missing.

    A column that float32 cannot resolve enters as float64, and has its `origin` subtracted.
    """

    has_indicator: bool = False
    origin: float | None = None
    was_empty: bool = _describing(False)
    unit: str = _describing("")  # this and the next three are for numbers that come as text
    decimal: str | None = _describing(None)
    missing_cells: tuple[str, ...] = _describing(())
    has_unlisted_notes: bool = _describing(False)  # that were too rare to be stored

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        return [("", OutputKind.NUMBER)] + [_MISSING_OUTPUT] * self.has_indicator

    def input_dtype(self, floats: str) -> str:
        return floats if self.origin is None else "float64"

    def describe_two_readings(self, column: Column) -> str | None:
        """For a warning, if the column has lost the notation that it had in `adapt`."""
        is_share = self.unit in ("%", "‰")
        if column.kind == "number":
            numbers = column.numbers()
            is_unclear = is_share or (self.decimal == "," and column.values.dtype.kind != "i")
            sizes = np.abs(numbers)
            could_be_thousands = (sizes >= 1) & (sizes < 1000) & (sizes == sizes.round(3))
            bare = [f"{n:g}" for n in numbers[sizes > 0 if is_share else could_be_thousands][:1]]
        else:
            cells = pd.unique(columns.stripped_texts(column).ravel()) if is_share else []
            bare = [t for t, a in amounts.parse_all(cells).items() if a.needs_unit(self.unit)]
            is_unclear = is_share
        if not (bare and is_unclear):
            return None
        if is_share:
            return (
                f"values in {self.unit} in `adapt`, so {bare[0]} is taken as {bare[0]}{self.unit}"
            )
        return f"decimal commas in `adapt`, but the point of {bare[0]} is taken as a decimal one"

    def to_input(self, column: Column) -> np.ndarray:
        if self.was_empty and column.kind not in ("number", "boolean"):
            return np.full(column.values.shape, np.nan)  # nothing was learned about it
        numbers = _numbers(
            column, [self.unit], self.decimal, self.missing_cells, self.has_unlisted_notes
        )
        refuse_huge(numbers[..., None], [column.name])
        return numbers

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        numbers = ops.cast(values if self.origin is None else values - self.origin, dtype)
        if not self.has_indicator:
            return numbers
        return ops.concatenate([numbers, ops.cast(ops.isnan(values), dtype)], -1)


@dataclasses.dataclass(frozen=True)
class Quantity(Encoding):
    """An amount in one of several units. It enters as the number and the place of its unit."""

    units: tuple[str, ...]
    decimal: str | None = _describing(None)
    missing_cells: tuple[str, ...] = _describing(())
    has_unlisted_notes: bool = _describing(False)  # or units, that were too rare to be stored

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        flags = ((f"={unit or '<no unit>'}", OutputKind.CATEGORY) for unit in self.units)
        return [("", OutputKind.NUMBER), *flags]

    @property
    def input_width(self) -> int:
        return 2

    def to_input(self, column: Column) -> np.ndarray:
        if column.kind == "vector":  # from `to_inputs`
            return column.values

        def unit_of(cell: str) -> str | None:
            return amount.unit if (amount := amounts.Amount.of(cell)) else None

        found = columns.per_value(unit_of, columns.stripped_texts(column), None)
        units = {*self.units, *filter(None, found.ravel() if self.has_unlisted_notes else ())}
        numbers = _numbers(
            column, sorted(units), self.decimal, self.missing_cells, self.has_unlisted_notes
        )
        refuse_huge(numbers[..., None], [column.name])
        known = {amounts.unit_key(unit): place for place, unit in enumerate(self.units)}
        places = columns.per_value(lambda unit: known.get(amounts.unit_key(unit), -1), found, -1)
        return np.stack([numbers, places.astype(np.float64)], -1)

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        values = ops.cast(values, dtype)
        flags = ops.equal(values[..., 1:], np.arange(len(self.units), dtype=dtype))
        return ops.concatenate([values[..., :1], ops.cast(flags, dtype)], -1)


@dataclasses.dataclass(frozen=True)
class Vector(Encoding):
    """A list of numbers in each row, such as an embedding. It is passed on as it is."""

    width: int

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        return [(f"[{place}]", OutputKind.NUMBER) for place in range(self.width)]

    @property
    def input_width(self) -> int:
        return self.width

    def to_input(self, column: Column) -> np.ndarray:
        if column.kind == "empty" or (column.kind == "text" and not any(column.values.ravel())):
            return np.full((*column.row_shape, self.width), np.nan)
        found = vectors.read(column)
        if found is None or found.shape[-1] != self.width:
            now = "something else" if found is None else f"vectors of {found.shape[-1]}"
            raise ValueError(
                f"Column {column.name!r} held vectors of {self.width} numbers in `adapt`, but now "
                f"holds {now}."
            )
        refuse_huge(found, [column.name] * self.width)
        return found

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        return ops.cast(values, dtype)


@dataclasses.dataclass(frozen=True)
class Codes(Encoding):
    """One-hot outputs: one per category, then one each for missing and rare values, if any."""

    categories: tuple[Any, ...]
    has_missing: bool
    has_rare: bool = False  # which unseen values then count as
    ranks: tuple[int, ...] | None = None  # of ordered categories, for a last output

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        found = [(f"={category}", OutputKind.CATEGORY) for category in self.categories]
        found += [_MISSING_OUTPUT] * self.has_missing
        found += [("=<rare>", OutputKind.CATEGORY)] * self.has_rare
        return found + [(":rank", OutputKind.RANK)] * bool(self.ranks)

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

    def places(self, ops: Ops, values: Tensor) -> Tensor:
        """For each value 0 if it is missing, its category's number from 1, or -1 if it has none."""
        codes, values = np.array(self.categories, np.float32), ops.cast(values, "float32")
        if not len(codes):
            return ops.cast(ops.isnan(values), "int32") - 1
        # A binary search, written out, since ONNX and LiteRT have none.
        num_steps = len(codes).bit_length()
        ordered = ops.convert_to_tensor(np.pad(codes, (1, 2**num_steps - len(codes)), "edge"))
        found = 0  # the last code that is not above the value
        for step in (2**power for power in reversed(range(num_steps))):
            found += step * ops.cast(ops.take(ordered, found + step) <= values, "int32")
        is_known = ops.equal(ops.take(ordered, found), values)
        is_known, is_missing = (ops.cast(flag, "int32") for flag in (is_known, ops.isnan(values)))
        return is_known * (ops.minimum(found, len(codes)) + 1) + is_missing - 1

    def _matches(self, ops: Ops, values: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each value is each category, and whether it is missing."""
        codes = np.array(self.categories, np.float32)
        return ops.equal(ops.cast(values, "float32"), codes), ops.isnan(values)

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        hits, missing = (ops.cast(part, dtype) for part in self._matches(ops, values))
        outputs = [hits, missing] if self.has_missing else [hits]
        if self.has_rare:
            outputs.append(1 - missing - ops.sum(hits, axis=-1, keepdims=True))
        if self.ranks:
            rank = ops.sum(
                hits * ops.convert_to_tensor(np.array(self.ranks, dtype)), axis=-1, keepdims=True
            )
            is_known = ops.sum(hits, axis=-1, keepdims=True) > 0
            outputs.append(ops.where(is_known, rank, ops.cast(math.nan, dtype)))
        return ops.concatenate(outputs, -1)


@dataclasses.dataclass(frozen=True)
class Texts(Codes):
    """Categories that enter as text, with "" for a missing value."""

    is_declared: bool = _describing(False)

    @functools.cached_property
    def _by_folded(self) -> dict[str, str] | None:
        """The category for each folded spelling. None if spellings must match exactly."""
        found = {columns.folded(value): value for value in ("", *self.categories)}
        return None if self.is_declared or len(found) <= len(self.categories) else found

    @property
    def options(self) -> list[str]:
        return ["", *self.categories]

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {value: place for place, value in enumerate(self.options)}

    def folded_options(self) -> list[tuple[str, ...]]:
        """The options in each Unicode form, since a graph cannot normalise what it is given.

        Empty if spellings must match exactly.
        """
        forms = zip(*map(columns.spellings, self.options), strict=True)
        return [] if self._by_folded is None else list(dict.fromkeys(forms))

    def input_dtype(self, floats: str) -> str:
        return "string"

    def to_input(self, column: Column) -> np.ndarray:
        values, known = columns.as_texts(column), self._places
        if (by_folded := self._by_folded) is not None:
            values = columns.per_value(lambda v: by_folded.get(columns.folded(v), v), values, "")
        present = values[values != ""]
        is_known = columns.per_value(known.__contains__, present, False).astype(bool)
        has_unseen_numbers = column.kind in ("number", "boolean") and not is_known.all()
        if has_unseen_numbers and not all(re.fullmatch(r"0|[1-9]\d*", c) for c in self.categories):
            warnings.warn(
                f"Column {column.name!r} held text in `adapt`, but now holds numbers, of which "
                f"{listing(sorted(set(present[~is_known])))} count as unseen. Read it with "
                "`dtype=str`.",
                stacklevel=2,
            )
        else:
            self._warn_if_mostly_unseen(column.name, present, is_known)
        return values

    def places(self, ops: Ops, values: Tensor) -> Tensor:
        if isinstance(values, np.ndarray):  # from `to_input`, which has unified the spellings
            return columns.per_value(lambda v: self._places.get(v, -1), values, 0).astype(np.int32)
        if values.dtype == "int64":  # ONNX has looked them up
            return ops.cast(values, "int32")
        if not (forms := self.folded_options()):
            return text.lookup(values, self._places)
        spellings = {value: place for form in forms for place, value in enumerate(form)}
        return text.lookup(text.stripped_and_lowered(values), spellings)

    def _matches(self, ops: Ops, values: Tensor) -> tuple[Tensor, Tensor]:
        hits = ops.equal(self.places(ops, values), np.arange(len(self.options), dtype=np.int32))
        return hits[..., 1:], hits[..., :1]


@dataclasses.dataclass(frozen=True)
class TargetEncoded(Encoding):
    """Many categories: flags for the commonest, and then each one's count and target means.

    Those come from a weight of the layer, which has a row for each `level_of` a value.
    """

    levels: Codes
    flagged: tuple[int, ...]  # levels
    num_means: int = 0  # until the targets are known

    @property
    def shape_of_weight(self) -> tuple[int, int]:
        return len(self.levels.categories) + 2, 1 + self.num_means

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        flags = [_MISSING_OUTPUT, *self.levels._suffixes()]
        numbers = [f"_{place}" for place in range(self.num_means)] if self.num_means != 1 else [""]
        means = [(f":mean{number}", OutputKind.TARGET_MEAN) for number in numbers]
        return [*(flags[level] for level in self.flagged), (":count", OutputKind.COUNT), *means]

    def input_dtype(self, floats: str) -> str:
        return self.levels.input_dtype(floats)

    def to_input(self, column: Column) -> np.ndarray:
        return self.levels.to_input(column)

    def level_of(self, ops: Ops, values: Tensor) -> Tensor:
        """As `Codes.places`, but with a last level for rare and unseen values."""
        places = self.levels.places(ops, values)
        return ops.where(places < 0, places + self.shape_of_weight[0], places)

    def encode_with(self, ops: Ops, values: Tensor, weight: Tensor) -> Tensor:
        levels = self.level_of(ops, values)
        flags = ops.equal(levels, np.array(self.flagged, np.int32))
        own = ops.take(weight, levels[..., 0], axis=0)
        return ops.concatenate([ops.cast(flags, backend.dtype_of(weight)), own], -1)


@dataclasses.dataclass(frozen=True)
class Words(Encoding):
    """An output per common word, which is 1 where the text has it. The layer looks them up."""

    vocabulary: tuple[str, ...]
    has_ngrams: bool = False  # of characters, for scripts without spaces

    @classmethod
    def of(cls, texts: Sequence[set[str]], most: int, has_ngrams: bool) -> "Words":
        """For the words of each row."""
        counts = collections.Counter(word for found in texts for word in found)
        fewest = np.clip(_SHARE_OF_WORD * len(texts), *_FEWEST_ROWS_OF_WORD)
        common = [word for word in sorted(counts) if counts[word] >= fewest]
        kept = sorted(common, key=lambda word: -counts[word])[:most]
        return cls("words", tuple(sorted(kept)), has_ngrams)

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        return [(f":{word}", OutputKind.WORD) for word in self.vocabulary]

    def input_dtype(self, floats: str) -> str:
        return "string"

    def to_input(self, column: Column) -> np.ndarray:
        return columns.as_texts(column)


@dataclasses.dataclass(frozen=True)
class Dates(Encoding):
    """The days since `start`, and the sine and cosine of each cycle. They enter as seconds."""

    date_format: str | None
    zone: str | None
    start: int
    cycles: tuple[str, ...]
    first_year: int | None = _describing(None)  # for years of two digits
    missing_cells: tuple[str, ...] = _describing(())
    # The first and last training date in days since `start`, and then each wave's mean.
    training_range: tuple[float, ...] | None = _describing(None)

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        waves = (f":{cycle}_{wave}" for cycle in self.cycles for wave in ("sin", "cos"))
        return [(":days", OutputKind.DAYS), *((wave, OutputKind.CYCLE) for wave in waves)]

    def input_dtype(self, floats: str) -> str:
        return "int64"

    def to_input(self, column: Column) -> np.ndarray:
        times = dates.read(column, self.date_format, self.missing_cells)
        if self.first_year is not None and column.kind == "text":
            times = dates.within_century(times, self.first_year)
        if self.date_format == columns.DIGIT_DATES:
            times = times._replace(clock=times.clock.normalize())
        return dates.to_seconds(column.name, times, self.zone).reshape(column.values.shape)

    def as_seconds(self, ops: Ops, values: Tensor) -> Tensor:
        """Dates that were whole numbers such as 20240311 can also enter a model as those."""
        return dates.from_digits(ops, values) if self.date_format == columns.DIGIT_DATES else values

    def with_range_of(self, seconds: np.ndarray) -> "Dates":
        present = seconds[seconds != dates.MISSING]
        if not len(present):
            return self
        outputs = self.encode(backend.NUMPY, present[:, None], "float64")
        days, means = outputs[:, 0], outputs[:, 1:].mean(axis=0)
        found = float(days.min()), float(days.max()), *means.tolist()
        return dataclasses.replace(self, training_range=found)

    def within_range(self, ops: Ops, outputs: Tensor, training_range: Tensor) -> Tensor:
        """The outputs of `encode`, without what the training dates say nothing about.

        The days stop at both ends of the range. In a part of a cycle that the range has not
        covered, such as the winter after a first summer, the waves take their means.
        """
        days, first, last = outputs[..., :1], training_range[0], training_range[1]
        parts = [ops.where(days < first, first, ops.where(days > last, last, days))]
        for index, cycle in enumerate(self.cycles):
            period = CYCLES[cycle] / _DAY
            margin = _CYCLE_MARGIN * period
            since_first = days - first + margin
            phase = since_first - period * ops.floor(since_first / period)
            waves = outputs[..., 2 * index + 1 : 2 * index + 3]
            means = training_range[2 * index + 2 : 2 * index + 4]
            parts.append(ops.where(phase > last - first + 2 * margin, means, waves))
        return ops.concatenate(parts, -1)

    def describe_far_dates(self, seconds: np.ndarray) -> str | None:
        """For a warning, if some dates lie far beyond those of the training."""
        if self.training_range is None:
            return None
        first, last = (self.start + round(days * _DAY) for days in self.training_range[:2])
        reach, present = max(_FAR_SHARE * (last - first), _DAY), seconds[seconds != dates.MISSING]
        far = present[(present < first - reach) | (present > last + reach)]
        if not len(far):
            return None
        shown = np.array([far[-1], first, last], "datetime64[s]").astype("datetime64[D]")
        return "dates such as {}, far beyond those of `adapt`, {} to {}".format(*shown)

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        values = self.as_seconds(ops, values)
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


_CLASSES = {
    "number": Number,
    "code": Codes,
    "boolean": Codes,
    "text": Texts,
    "words": Words,
    "date": Dates,
    "quantity": Quantity,
    "vector": Vector,
    "target": TargetEncoded,
}


def to_json(encoding: Encoding) -> dict[str, Any]:
    fields = {field.name: getattr(encoding, field.name) for field in dataclasses.fields(encoding)}
    return {name: to_json(v) if isinstance(v, Encoding) else v for name, v in fields.items()}


def from_json(saved: dict[str, Any]) -> Encoding:
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in saved.items()}
    fields |= {name: from_json(v) for name, v in saved.items() if isinstance(v, dict)}
    return _CLASSES[saved["kind"]](**fields)

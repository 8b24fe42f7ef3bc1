"""The encodings of numbers: single ones, amounts in several units, and vectors."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column, OutputKind, amounts, refuse_huge, vectors
from keras_nntrf.data.columns.encodings.base import MISSING_OUTPUT, Encoding, describing


def read_numbers(
    column: Column,
    units: Sequence[str] = (),
    decimal: str | None = None,
    known: tuple[str, ...] = (),
    takes_notes: bool = False,
) -> np.ndarray:
    """Read a column that held numbers or booleans in `adapt` as floats, with NaN if missing."""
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
    """A numeric column that is passed through, optionally with a missing-value indicator.

    A column that float32 cannot resolve enters as float64, and has its `origin` subtracted.
    """

    has_indicator: bool = False
    origin: float | None = None
    was_empty: bool = describing(False)
    unit: str = describing("")  # this and the next three are for numbers that come as text
    decimal: str | None = describing(None)
    missing_cells: tuple[str, ...] = describing(())
    has_unlisted_notes: bool = describing(False)  # some were too rare to be stored

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        return [("", OutputKind.NUMBER)] + [MISSING_OUTPUT] * self.has_indicator

    def input_dtype(self, floats: str) -> str:
        return floats if self.origin is None else "float64"

    def describe_two_readings(self, column: Column) -> str | None:
        """Return a warning if a column lacks the % signs or decimal commas it had in training."""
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
        numbers = read_numbers(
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
    """The encoding of numbers in mixed units, such as "3 kg": the number and a one-hot unit."""

    units: tuple[str, ...]
    decimal: str | None = describing(None)
    missing_cells: tuple[str, ...] = describing(())
    has_unlisted_notes: bool = describing(False)  # some notes or units were too rare to store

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
        numbers = read_numbers(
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
    """The encoding that passes on a column of numeric vectors, such as embeddings, unchanged."""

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

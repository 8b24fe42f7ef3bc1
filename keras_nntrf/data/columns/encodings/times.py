"""The encoding of dates and times of day."""

import dataclasses
import math

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column, OutputKind, dates
from keras_nntrf.data.columns.encodings.base import Encoding, describing

_DAY = 86_400
CYCLES = {"year": 31_556_952, "week": 7 * _DAY, "day": _DAY}  # in seconds
_CYCLE_MARGIN = 0.02  # the share of a cycle by which a date may lie outside the covered part
_FAR_SHARE = 0.2  # a date is far beyond this share of the training dates' span


@dataclasses.dataclass(frozen=True)
class Dates(Encoding):
    """An encoding of dates, given in seconds, as days since `start` and cyclic sine features."""

    date_format: str | None
    zone: str | None
    start: int
    cycles: tuple[str, ...]
    first_year: int | None = describing(None)  # for years of two digits
    missing_cells: tuple[str, ...] = describing(())
    # The first and last training date in days since `start`, and then each wave's mean.
    training_range: tuple[float, ...] | None = describing(None)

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
        """Convert dates such as 20240311 to seconds since 1970, if the column had that format."""
        return dates.from_digits(ops, values) if self.date_format == columns.DIGIT_DATES else values

    def with_range_of(self, seconds: np.ndarray, ends: np.ndarray | None = None) -> "Dates":
        """Return the date encoding with its training range set from `ends`, or else `seconds`."""
        present = seconds[seconds != dates.MISSING]
        if not len(present):
            return self
        means = self.encode(backend.NUMPY, present[:, None], "float64")[:, 1:].mean(axis=0)
        days = ((present if ends is None else ends) - self.start) / _DAY
        found = float(days.min()), float(days.max()), *means.tolist()
        return dataclasses.replace(self, training_range=found)

    def within_range(self, ops: Ops, outputs: Tensor, training_range: Tensor) -> Tensor:
        """Restrict encoded date features to the range that the training dates cover.

        The days are clipped to that range. In a part of a cycle that the range does not cover,
        such as the winter after a first summer, the sine and cosine take their means.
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

    def _ends_and_reach(self) -> tuple[int, int, float]:
        """Return the first and last training date and a tolerance beyond them, in seconds."""
        assert self.training_range is not None
        first, last = (self.start + round(days * _DAY) for days in self.training_range[:2])
        return first, last, max(_FAR_SHARE * (last - first), _DAY)

    def are_recent(self, seconds: np.ndarray) -> np.ndarray:
        """Flag the dates that lie near the last training date, on either side."""
        if self.training_range is None:
            return np.zeros(seconds.shape, bool)
        _, last, reach = self._ends_and_reach()
        return (seconds > last - reach) & (seconds <= last + reach)

    def describe_far_dates(self, seconds: np.ndarray) -> str | None:
        """Return a warning's text if some dates lie far outside the training range."""
        if self.training_range is None:
            return None
        (first, last, reach), present = self._ends_and_reach(), seconds[seconds != dates.MISSING]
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
    """Convert seconds to whole days. LiteRT cannot divide 64-bit integers, so this uses floats."""
    return ops.round((ops.cast(seconds, dtype) - ops.cast(seconds % _DAY, dtype)) / _DAY)

"""What every encoding of a column has."""

import dataclasses
from typing import Any

import numpy as np

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.columns import (
    Column,
    EncodedColumn,
    OutputKind,
)

MISSING_OUTPUT = ("=<missing>", OutputKind.MISSING)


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


def describing(default: Any) -> Any:
    """A field that tells how to read a column, and may change when a layer is adapted again."""
    return dataclasses.field(default=default, compare=False, kw_only=True)

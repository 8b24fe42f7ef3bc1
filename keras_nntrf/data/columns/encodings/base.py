"""The base class of the column encodings."""

import dataclasses
from typing import Any

import numpy as np

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.columns import Column, EncodedColumn, OutputKind

MISSING_OUTPUT = ("=<missing>", OutputKind.MISSING)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The way in which one column becomes a model's input, and then numeric outputs."""

    kind: str

    def outputs(self, source: str) -> list[EncodedColumn]:
        """Describe the outputs of `encode` for the column named `source`."""
        return [EncodedColumn(source + suffix, source, kind) for suffix, kind in self._suffixes()]

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        """Return each output's kind, with the suffix that its name adds to the column's."""
        raise NotImplementedError

    def input_dtype(self, floats: str) -> str:
        return floats

    @property
    def input_width(self) -> int:
        """The length of the input's last axis."""
        return 1

    def to_input(self, column: Column) -> np.ndarray:
        """Convert a column to a model's input: `(rows,)`, or `(rows, input_width)` if wider."""
        raise NotImplementedError

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        """Compute the outputs, `(rows, outputs)`, from the input, `(rows, input_width)`."""
        raise NotImplementedError


def describing(default: Any) -> Any:
    """Declare a parsing option as a field that equality ignores, so a new `adapt` may change it."""
    return dataclasses.field(default=default, compare=False, kw_only=True)

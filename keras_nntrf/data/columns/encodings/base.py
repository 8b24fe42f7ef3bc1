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
        """Return the name and kind of each feature encoded from the column named `source`."""
        return [EncodedColumn(source + suffix, source, kind) for suffix, kind in self._suffixes()]

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        """Return each encoded feature's name suffix, such as "=red", and its kind."""
        raise NotImplementedError

    def input_dtype(self, floats: str) -> str:
        return floats

    @property
    def input_width(self) -> int:
        """The number of values per row in the model's input for this table column."""
        return 1

    def to_input(self, column: Column) -> np.ndarray:
        """Convert a column to a model's input: `(rows,)`, or `(rows, input_width)` if wider."""
        raise NotImplementedError

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        """Encode one column's input, `(rows, input_width)`, as features, `(rows, outputs)`."""
        raise NotImplementedError


def describing(default: Any) -> Any:
    """Declare a dataclass field that `==` ignores, for a parsing option a refit may change."""
    return dataclasses.field(default=default, compare=False, kw_only=True)

"""Working a piece at a time, so that memory stays small."""

from collections.abc import Iterator
from typing import Any

_CHUNK_CELLS = 2**18


def row_chunks(num_rows: int, width: int, cells: int = _CHUNK_CELLS) -> Iterator[slice]:
    """Slices of rows that keep temporary arrays small."""
    step = max(1, cells // width)
    return (slice(start, start + step) for start in range(0, num_rows, step))


def chunks_of(x: Any, width: int = 1, cells: int = _CHUNK_CELLS) -> Iterator[slice]:
    """The same for a matrix, of which `width` wide arrays may be made. Sparse zeros are free."""
    return row_chunks(x.shape[0], max(width, x.size // x.shape[0], 1), cells)

"""Columns with a list of numbers in each row, also as the text that a CSV file makes of them."""

import re

import numpy as np

from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column

_LIST = re.compile(r"[\[({]\s*((?:[-+.\d]|nan)[^\[\]]*[,\s][^\[\]]*)[\])}]")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")


def read(column: Column) -> np.ndarray | None:
    """Read a column's vectors, `(rows, width)`, NaN if missing. Return None for other columns."""
    if column.kind != "text":
        return column.values if column.kind == "vector" else None
    texts = columns.stripped_texts(column).ravel()
    cells = []
    for text in filter(None, texts):
        if (cell := _parse(column.name, text)) is None:
            return None
        cells.append(cell)
    if not cells:
        return None
    return columns.stack_vectors(column.name, cells, texts != "").reshape(*column.row_shape, -1)


def _parse(name: str, text: str) -> np.ndarray | None:
    """Parse a list as Python, JSON or NumPy writes it. Return None for a bin such as "(1, 2]"."""
    if text[0] + text[-1] not in ("[]", "()", "{}") or not (
        found := _LIST.fullmatch(_NUMPY_SCALAR.sub(r"\1", text))
    ):
        return None
    parts = found[1].replace(",", " ").split()
    if "..." in parts:
        raise ValueError(
            f"Column {name!r} holds vectors that were cut short with '...' when they were saved. "
            "Save them again as lists, after `column.map(np.ndarray.tolist)`."
        )
    try:
        return np.array(parts, np.float64)
    except ValueError:
        return None

"""A column's values as text, and the spellings that count as one."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd

from keras_nntrf.data.columns import Column, listing

NUMBER_LIKE = re.compile(
    r"\s*[-+\u2212]?[$€£]?\s*[.,]?\d[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?\s*[%$€£]?\s*"
)
_SURROUNDING_SPACE = re.compile(r"^[\s\0]+|[\s\0]+$")


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def per_value(function: Callable[[Any], Any], values: np.ndarray, for_gaps: Any) -> np.ndarray:
    """The function of each value, which is called once for each distinct one."""
    flat = values.ravel()
    # With a None among them, pandas compares whole strings. Otherwise it stops at a NUL.
    codes, distinct = pd.factorize(np.append(flat, [None]) if flat.dtype == object else flat)
    distinct = (
        pd.Index(distinct) if flat.dtype.kind in "mM" else distinct
    )  # or they become integers
    results = np.array([*map(function, distinct.tolist()), for_gaps], dtype=object)
    return results[codes[: len(flat)]].reshape(values.shape)


def texts(column: Column) -> np.ndarray:
    """The values as `str` objects, with "" for gaps."""
    return per_value(_as_text, column.values, "")


def folded(value: str, form: Literal["NFC", "NFD", "NFKC"] = "NFKC") -> str:
    """The same for spellings that differ only by case, surrounding spaces or Unicode form."""
    return unicodedata.normalize(form, _SURROUNDING_SPACE.sub("", value).lower())


def are_blank(values: np.ndarray) -> np.ndarray:
    return per_value(lambda value: not folded(_as_text(value)), values, True).astype(bool)


def parse_numbers(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Text as numbers, with NaN for blanks, and the values that pandas could not read."""
    stripped = per_value(str.strip, values, "").ravel()
    numbers = pd.to_numeric(stripped, errors="coerce").astype(np.float64)
    unread = pd.unique(stripped[np.isnan(numbers) & (stripped != "")])
    return numbers.reshape(values.shape), unread.tolist()


def oddities(values: list[str]) -> str:
    """For a message, a few values that do not look like numbers, or else any."""
    return listing([value for value in values if not NUMBER_LIKE.fullmatch(value)] or values, 3)

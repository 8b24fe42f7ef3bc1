"""Deciding how each column of a table is encoded, and encoding it with NumPy."""

import collections
import dataclasses
import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.data.columns import Column, listing

_NUMBER_LIKE = re.compile(
    r"\s*[-+\u2212]?[$€£]?\s*[.,]?\d[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?\s*[%$€£]?\s*"
)
_DATE_LIKE = re.compile(r"\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d{4})(\D|$)")
_ID_SHARE = 0.9  # of distinct values among the present ones
_ID_MIN_ROWS = 20
_EXACT_IN_FLOAT32 = 2**24


@dataclasses.dataclass(frozen=True)
class Encoding:
    """One column's part of the output.

    `kind` is "number" (passed on), or "text", "code" or "boolean" (one output per category, and
    one for gaps if `has_gaps`).
    """

    kind: str
    categories: tuple[Any, ...] = ()
    has_gaps: bool = False

    def output_names(self, name: str) -> list[str]:
        if self.kind == "number":
            return [name]
        return [f"{name}={level}" for level in (*self.categories, *["<missing>"] * self.has_gaps)]


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def texts(column: Column) -> np.ndarray:
    """The values as `str` objects, with "" for gaps."""
    codes, distinct = pd.factorize(column.values.ravel())
    levels = np.array([*map(_as_text, distinct.tolist()), ""], dtype=object)
    return levels[codes].reshape(column.values.shape)


def numbers(column: Column) -> np.ndarray:
    """The values of a column that held numbers or booleans in `adapt`."""
    if column.kind in ("number", "boolean", "empty"):
        return column.numbers()
    raise ValueError(
        f"Column {column.name!r} held numbers, booleans or only gaps in `adapt`, but now holds "
        f"{column.kind} values, such as {_oddities(texts(column))}. Convert it, for example with "
        '`pd.to_numeric(column, errors="coerce")`, or name it in `categorical=` and adapt again.'
    )


def _oddities(values: np.ndarray) -> str:
    distinct = [value for value in pd.unique(values.ravel()) if value]
    return listing(
        [value for value in distinct if not _NUMBER_LIKE.fullmatch(value)] or distinct, 3
    )


def plan(column: Column, declared: bool, max_categories: int) -> Encoding:
    """How to encode a column. `declared` says that the user vouches for it as categorical."""
    if column.kind == "date":
        raise ValueError(
            f"Column {column.name!r} holds dates or times. Turn it into numbers, such as days "
            "since a start, or drop it."
        )
    if column.kind == "mixed" and not all(map(np.isscalar, column.values[~pd.isna(column.values)])):
        raise ValueError(f"Column {column.name!r} holds lists or other objects. Expand or drop it.")
    if column.kind in ("number", "empty") and not (declared or column.categorical):
        _warn_of_row_numbers(column)
        return Encoding("number")

    if column.kind in ("number", "boolean") and _fits_float32(column.numbers()):
        values = column.numbers().ravel()
        present = np.unique(values[~np.isnan(values)]).tolist()
        plain = bool if column.kind == "boolean" else lambda v: int(v) if v.is_integer() else v
        kind = "boolean" if column.kind == "boolean" else "code"
        encoding = Encoding(kind, tuple(map(plain, present)), bool(np.isnan(values).any()))
    else:
        counts = collections.Counter(texts(column).ravel())
        has_gaps = counts.pop("", 0) > 0
        encoding = Encoding("text", tuple(sorted(counts)), has_gaps)
        if not declared:
            _check_text(column, counts)
    if len(encoding.categories) > max_categories:
        raise ValueError(
            f"Column {column.name!r} has {len(encoding.categories)} categories, above "
            f"`max_categories={max_categories}`. Drop it, group its rare values, or raise it."
        )
    return encoding


def _warn_of_row_numbers(column: Column) -> None:
    values = column.numbers()
    if len(values) < _ID_MIN_ROWS or not (np.isfinite(values) & (values == values.round())).all():
        return
    # A part of a numbered table has holes, but measurements this dense would repeat.
    if np.ptp(values) < 2 * len(values) and len(np.unique(values)) == len(values):
        warnings.warn(
            f"Column {column.name!r} looks like an id: it numbers the rows. Drop it, unless it "
            "really is a measurement.",
            stacklevel=2,
        )


def _fits_float32(values: np.ndarray) -> bool:
    """Whether codes stay apart, also from unseen ones, in a float32 input."""
    distinct = np.unique(values[~np.isnan(values)])
    if (np.abs(distinct) >= _EXACT_IN_FLOAT32).any():
        return False
    return len(np.unique(distinct.astype(np.float32))) == len(distinct)


def _folded(value: str) -> str:
    return value.strip().casefold()


def _check_text(column: Column, counts: collections.Counter[str]) -> None:
    name, total = column.name, counts.total()
    override = f"If these are its categories, pass `categorical=[{name!r}]`."
    for separator in ";\t|":
        if separator in name and all(separator in value for value in counts):
            raise ValueError(
                f"Column {name!r} looks like several columns in one. Read the file with "
                f"`sep={separator!r}`. {override}"
            )
    numeric = {value: n for value, n in counts.items() if _NUMBER_LIKE.fullmatch(value)}
    # By distinct values too, or a column that is mostly "?" would pass for categories.
    mostly = 2 * sum(numeric.values()) > total or 2 * len(numeric) > max(len(counts), 10)
    if mostly and not column.categorical:
        raise ValueError(
            f"Column {name!r} is text, but its values mostly look like numbers. It holds "
            f"{_oddities(np.array(list(counts), object))}. Read it as numbers, for example with "
            f"`na_values=`, `decimal=` or `thousands=` in `read_csv`. {override}"
        )
    if total >= _ID_MIN_ROWS and len(counts) > _ID_SHARE * total:
        raise ValueError(
            f"Column {name!r} looks like an id: it has {len(counts)} different values in {total} "
            f"rows. Drop it. {override}"
        )
    dates = sum(n for value, n in counts.items() if _DATE_LIKE.match(value))
    if 2 * dates > total and not column.categorical:
        raise ValueError(
            f"Column {name!r} holds dates as text. Turn it into numbers, such as days since a "
            f"start, or drop it. {override}"
        )
    spellings = collections.defaultdict(list)
    for value in counts:
        spellings[_folded(value)].append(value)
    if alike := next((group for group in spellings.values() if len(group) > 1), None):
        raise ValueError(
            f"Column {name!r} has categories that differ only by case or surrounding spaces: "
            f"{listing(alike)}. Unify them, for example with `.str.strip().str.lower()`. {override}"
        )


def plain_values(column: Column, encoding: Encoding, declared: bool) -> np.ndarray:
    """A column as a model takes it: text with "" for gaps, or floats with NaN."""
    if encoding.kind != "text":
        return numbers(column)
    values = texts(column)
    unseen = set(pd.unique(values.ravel())) - {"", *encoding.categories}
    if unseen and column.kind in ("number", "boolean"):
        if not all(re.fullmatch(r"0|[1-9]\d*", value) for value in encoding.categories):
            warnings.warn(
                f"Column {column.name!r} held text in `adapt`, but now holds numbers, of which "
                f"{listing(sorted(unseen))} count as unseen. Read it with `dtype=str`.",
                stacklevel=2,
            )
    elif unseen and not declared:
        known = set(map(_folded, encoding.categories))
        if alike := sorted(value for value in unseen if _folded(value) in known):
            warnings.warn(
                f"Column {column.name!r} holds {listing(alike)}, which differ from its categories "
                "only by case or surrounding spaces, and count as unseen. Use the same spelling.",
                stacklevel=2,
            )
    return values


def encode(values: np.ndarray, encoding: Encoding) -> np.ndarray:
    """The outputs for `plain_values`, on a new last axis."""
    if encoding.kind == "number":
        return values[..., None]
    if encoding.kind == "text":
        levels = pd.Index([*encoding.categories, *[""] * encoding.has_gaps], dtype=object)
        codes = levels.get_indexer(values.ravel()).reshape(values.shape)
        return codes[..., None] == np.arange(len(levels))
    with np.errstate(over="ignore"):
        hits = values.astype(np.float32)[..., None] == np.array(encoding.categories, np.float32)
    return np.concatenate([hits, *[np.isnan(values)[..., None]] * encoding.has_gaps], axis=-1)

"""Reading of frames and dicts as named columns of a known kind, and of their values as text.

In this package, `planning` decides what each column is, `vocabularies` which values are kept, and
`encodings` turns a column into numbers. The other modules parse amounts, dates and vectors, and
detect the title and total rows of spreadsheets.
"""

import collections
import dataclasses
import enum
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import sparse
from keras_nntrf.backend.warning import warn

FLOAT32_MAX = float(np.finfo(np.float32).max)

TEXT_COLUMN = "text"
_FEWEST_NUMBERED, _YEARS = 20, range(1500, 2101)
DIGIT_DATES, _DIGIT_DATE, _FEWEST_DIGIT_DATES = "%Y%m%d", re.compile(r"(19|20)[0-9]{6}"), 3
NOTABLE_ROUNDING = 3e-4  # as a share of a column's standard deviation
NUMERIC_KINDS = ("number", "boolean", "empty")
_PLAIN_DTYPES = ("float64", "int64", "bool", "str")
_KIND_OF_INFERRED = {
    "boolean": "boolean",
    "integer": "number",
    "floating": "number",
    "mixed-integer-float": "number",
    "decimal": "number",
    "string": "text",
    "bytes": "text",
    "interval": "text",
    "date": "date",
    "datetime": "date",
    "datetime64": "date",
    "period": "date",
    "time": "mixed",
    "timedelta": "duration",
    "timedelta64": "duration",
}


@dataclasses.dataclass(frozen=True)
class Column:
    """One named column of a user's table, with the kind of its values.

    `kind` is "number", "boolean", "text", "date", "duration", "vector", "empty" or "mixed". The
    values of a column of vectors have one more axis than the others'.
    """

    name: str
    values: np.ndarray
    kind: str
    categorical: bool = False
    zone: Any = None  # a name or `tzinfo`, if the dtype has one. The values are then in UTC
    order: tuple[str, ...] | None = None  # the levels of an ordered categorical, as text
    given_as: str | None = None  # "bytes" or "interval", for text that came as such

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.values.shape[:-1] if self.kind == "vector" else self.values.shape

    def as_vectors(self) -> "Column":
        """Return a numeric column as a column of vectors, taken along its last axis."""
        return dataclasses.replace(self, values=self.numbers(), kind="vector")

    def take(self, rows: np.ndarray | slice) -> "Column":
        return dataclasses.replace(self, values=self.values[rows])

    def numbers(self) -> np.ndarray:
        """Return the values as float64, with NaN where they are missing."""
        if self.kind == "empty":
            return np.full(self.values.shape, np.nan)
        if self.values.dtype == object:
            return np.where(pd.isna(self.values), np.nan, self.values).astype(np.float64)
        return self.values.astype(np.float64, copy=False)


class OutputKind(enum.Enum):
    """The kind of feature that a table encoder outputs, such as a number or a one-hot flag."""

    NUMBER = enum.auto()
    DAYS = enum.auto()  # days since the first date
    CYCLE = enum.auto()  # the sine or cosine of a date's place in the year, week or day
    RANK = enum.auto()  # the rank of an ordered category
    CATEGORY = enum.auto()  # 1 for one category, or for the rare ones together
    WORD = enum.auto()  # 1 if the text has the word
    COUNT = enum.auto()  # the log of how often a category occurs
    TARGET_MEAN = enum.auto()  # how far a category's mean target is from the overall one
    MISSING = enum.auto()  # 1 if the value is missing


class EncodedColumn(NamedTuple):
    """One feature that a table encoder outputs: its display name, source column and kind."""

    name: str
    source: str  # the column of the user's table
    kind: OutputKind


def listing(items: Iterable[Any], limit: int = 8) -> str:
    """Format the first `limit` items for a message, and count the rest."""
    shown = [repr(item.item() if isinstance(item, np.generic) else item) for item in items]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more


def to_array(value: Any, what: str) -> np.ndarray:
    """Convert `value` to a dense array that keeps missing values. `what` names it in errors."""
    if sparse.is_sparse(value) or backend.is_ragged(value):
        raise ValueError(
            f"{what} is sparse or ragged, which is not supported. Make it dense first, for "
            "example with `.toarray()` or `tf.sparse.to_dense`."
        )
    if backend.is_torch_tensor(value):
        value = backend.to_numpy(value)
    if np.ma.isMaskedArray(value):
        return np.where(np.ma.getmaskarray(value), np.nan, value.data.astype(object))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} has rows of different lengths.") from error
    is_rounded = isinstance(value, list) and array.dtype == float and (abs(array) > 2**53).any()
    if array.dtype.kind in "UST" or is_rounded:
        # NumPy gives a list one type, which makes text of its NaNs and rounds its large integers.
        return np.asarray(value, dtype=object)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _bin_name(value: Any) -> str:
    # pandas turns whole bounds into floats if a value is missing. The bin must keep its name.
    return re.sub(r"\.0(?=[,\])])", "", str(value))


def _level_name(level: Any) -> str:
    return _bin_name(level) if isinstance(level, pd.Interval) else as_text(level)


def label_as_text(label: Any) -> Any:
    """Convert a label to text if it is bytes or a bin of `pd.cut`. Other labels stay."""
    return _level_name(label) if isinstance(label, bytes | pd.Interval) else label


def labels_as_given(names: Sequence[Any], given_as: str | None) -> np.ndarray:
    """Convert labels back to the bytes or intervals that `label_as_text` turned into text."""
    if given_as is None:
        return np.array(names)
    if given_as == "bytes":
        return np.array([name.encode() for name in names])
    return np.array([_interval(name) for name in names], object)


def _interval(name: str) -> pd.Interval:
    closed = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}[name[0] + name[-1]]
    bounds = name[1:-1].split(", ")
    if ":" not in name:
        return pd.Interval(*pd.to_numeric(bounds).tolist(), closed)
    return pd.Interval(*map(pd.Timedelta if "days" in name else pd.Timestamp, bounds), closed)


def _as_series(source: Any) -> Any:
    """Wrap a column of a frame library as a narwhals series. Anything else stays as it is."""
    if isinstance(source, np.ndarray):
        return source
    pyarrow = sys.modules.get("pyarrow")
    if isinstance(source, pd.api.extensions.ExtensionArray | pd.Index):
        source = pd.Series(source)
    elif pyarrow is not None and isinstance(source, pyarrow.Array):
        source = pyarrow.chunked_array([source])
    return nw.from_native(source, series_only=True, pass_through=True)


def is_series(source: Any) -> bool:
    return isinstance(_as_series(source), nw.Series)


def read_column(name: str, source: Any) -> Column:
    if isinstance(source, Column):
        return source
    if isinstance(source, pd.Series) and source.dtype in _PLAIN_DTYPES:
        source = source.to_numpy()  # narwhals is slow on thousands of columns, and on one row
    series, categorical, zone, order, given_as = _as_series(source), False, None, None, None
    if isinstance(series, nw.Series):
        categorical = series.dtype in (nw.Categorical, nw.Enum)
        # Not every zone of pandas has a name, so its object comes first.
        zone = getattr(getattr(series.to_native(), "dtype", None), "tz", None)
        zone = zone or getattr(series.dtype, "time_zone", None)
        if isinstance(series.dtype, nw.Enum):
            order = tuple(map(_level_name, series.dtype.categories))
        if (categorical or series.dtype.is_integer()) and series.null_count():
            # In a NumPy array, a missing value would round large codes or become a category.
            source = np.fromiter(series.to_list(), object, len(series))
        else:
            source = series.to_numpy()
    values = to_array(source, f"Column {name!r}")
    if (vectors := _stacked_vectors(name, values, isinstance(series, nw.Series))) is not None:
        return Column(name, vectors, "vector")
    if values.size and pd.isna(values).all():
        kind = "empty"
    elif values.dtype == object:
        present = values[~pd.isna(values)]
        inferred = pd.api.types.infer_dtype(present)
        if inferred == "interval":  # the bins of `pd.cut`
            values = np.where(pd.isna(values), values, np.frompyfunc(_bin_name, 1, 1)(values))
        kind = _KIND_OF_INFERRED.get(inferred, "mixed")
        if inferred in ("bytes", "interval") and not backend.is_tensor(source):
            given_as = inferred  # a tensor has no other way to hold text
    else:
        kind = _KIND_OF_INFERRED.get(pd.api.types.infer_dtype(values.ravel()), "mixed")
    kind = kind if values.size else "empty"
    return Column(name, values, kind, categorical, zone, order, given_as)


def _stacked_vectors(name: str, values: np.ndarray, is_series: bool) -> np.ndarray | None:
    """Stack cells that are lists of numbers to `(rows, width)`. Return None for other cells."""
    if is_series and values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "iuf":
        return values.astype(np.float64)
    if values.dtype != object or values.ndim != 1:
        return None
    first = next((cell for cell in values if pd.isna(cell) is not True), None)
    if not isinstance(first, list | tuple | np.ndarray):
        return None
    is_present = ~pd.isna(values)
    try:
        cells = [np.asarray(cell, np.float64) for cell in values[is_present]]
    except (TypeError, ValueError):
        return None
    return stack_vectors(name, cells, is_present)


def stack_vectors(name: str, cells: Sequence[np.ndarray], is_present: np.ndarray) -> np.ndarray:
    shapes = sorted({cell.shape for cell in cells})
    if len(shapes) > 1 or len(shapes[0]) != 1 or not shapes[0][0]:
        raise ValueError(
            f"Column {name!r} holds lists of shapes {listing(shapes, 3)}. Vectors must be flat and "
            "of one length. Turn the lists into numbers or text, or remove the column."
        )
    stacked = np.full((len(is_present), *shapes[0]), np.nan)
    stacked[is_present] = cells
    return stacked


def named_parts(x: Any) -> dict[str, Any] | None:
    """Return the raw columns of a frame or dict by name, or None for any other container."""
    if isinstance(x, Mapping) and not sparse.is_sparse(x):  # SciPy's `dok_array` is a dict
        names, parts = list(x), list(x.values())
    elif isinstance(x, pd.DataFrame):
        names, parts = list(x.columns), [column for _, column in x.items()]
    elif nw.dependencies.is_into_dataframe(x):
        frame = nw.from_native(x, eager_only=True)
        names, parts = frame.columns, [column.to_native() for column in frame.iter_columns()]
    else:
        return None
    fields = [f for name, part in zip(names, parts, strict=True) for f in _fields(str(name), part)]
    _refuse_repeats(name for name, _ in fields)
    return dict(fields)


def _fields(name: str, part: Any) -> Iterator[tuple[str, Any]]:
    """Yield a column with its name, or each field of a struct with a name such as "place.lat"."""
    dtype = part.dtype if hasattr(part, "dtype") else getattr(part, "type", None)
    if isinstance(dtype, np.dtype) or not str(dtype).lower().startswith("struct"):
        yield name, part
        return
    series = _as_series(part)
    for field in series.dtype.fields:
        yield from _fields(f"{name}.{field.name}", series.struct.field(field.name).to_native())


def is_one_column_of_text(x: Any) -> bool:
    """Tell whether `x` is a flat list, array or series that holds text."""
    is_vector = isinstance(x, np.ndarray) and x.ndim == 1
    is_column = is_vector or is_series(x) or isinstance(x, list | tuple)
    return is_column and any(isinstance(value, str | bytes) for value in x)


def named_if_text(x: Any) -> Any:
    """Wrap a flat list of texts as a table of one column. Any other `x` stays as it is."""
    return {TEXT_COLUMN: x} if is_one_column_of_text(x) else x


def _refuse_repeats(names: Iterable[Any]) -> None:
    repeated = [name for name, n in collections.Counter(map(str, names)).items() if n > 1]
    if repeated:
        raise ValueError(f"Columns are repeated: {listing(repeated)}. Rename or drop the copies.")


def pick(parts: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Select a table's columns `names` in that order, and raise if any is missing."""
    missing = [name for name in names if name not in parts]
    if missing:
        raise ValueError(
            f"Columns seen in `adapt` are missing: {listing(missing)}. Add them, filled with "
            f"missing values if they are unknown. Received: {listing(parts)}."
        )
    return {name: parts[name] for name in names}


def read_columns(parts: Mapping[str, Any]) -> list[Column]:
    """Read a dict's values as `Column`s of equal length. Shape `(n, 1)` becomes `(n,)`.

    A matrix of numbers beside flat columns is a column of vectors.
    """
    columns = []
    for name, part in parts.items():
        column = read_column(name, part)
        if column.values.ndim > 1 and column.values.shape[-1] == 1:
            kind = "number" if column.kind == "vector" else column.kind
            column = dataclasses.replace(column, values=column.values[..., 0], kind=kind)
        columns.append(column)
    if not columns:
        raise ValueError("`x` has no columns.")
    if any(len(column.row_shape) == 1 for column in columns):
        columns = [
            c.as_vectors() if c.kind == "number" and c.values.ndim == 2 else c for c in columns
        ]
    for column in columns:
        if column.row_shape != columns[0].row_shape:
            raise ValueError(
                f"Columns differ in length: {columns[0].name!r} has shape "
                f"{columns[0].values.shape} and {column.name!r} has {column.values.shape}."
            )
    return columns


def refuse_huge(x: Any, names: Sequence[str] | None) -> None:
    values = x.data if sparse.is_sparse(x) else x
    if values.size == 0:
        return
    # These two reductions skip NaN and allocate nothing.
    if max(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None)) > FLOAT32_MAX:
        huge = np.flatnonzero((abs(x) > FLOAT32_MAX).reshape(-1, x.shape[-1]).sum(axis=0)).tolist()
        raise ValueError(
            f"Columns {listing(names[i] if names else i for i in huge)} hold infinite "
            f"values or values beyond float32 (±{FLOAT32_MAX:.1e}). Rescale them, or replace "
            "those values with NaN."
        )


def could_number_rows(values: np.ndarray) -> bool:
    """Tell whether `values` look like row numbers: distinct integers with few gaps."""
    if values.ndim != 1 or len(values) < _FEWEST_NUMBERED or not np.ptp(values) < 2 * len(values):
        return False
    return bool((values == values.round()).all()) and len(np.unique(values)) == len(values)


def could_be_digit_dates(column: Column) -> bool:
    """Tell whether a column holds only dates such as 20240311, and enough of them to be sure."""
    if column.kind not in ("number", "text") or column.categorical:
        return False
    present = column.values[~pd.isna(column.values)]
    first = as_text(present[:1].tolist()[0]).strip()  # this rules out nearly all columns
    if first and not (_DIGIT_DATE.fullmatch(first) or is_placeholder(first)):
        return False
    cells = (as_text(value).strip() for value in pd.unique(present).tolist())
    texts = [cell for cell in cells if cell and not is_placeholder(cell)]
    if len(texts) < _FEWEST_DIGIT_DATES or not all(map(_DIGIT_DATE.fullmatch, texts)):
        return False
    return bool(pd.to_datetime(texts, format=DIGIT_DATES, errors="coerce").notna().all())


def row_number_columns(read: Sequence[Column]) -> list[str]:
    """Name the columns that look like row numbers and not years, unless all columns do."""
    plain = {c.name: c.numbers() for c in read if c.kind == "number" and not c.categorical}
    found = [name for name, values in plain.items() if could_number_rows(values)]
    found = [
        name for name in found if plain[name].min() not in _YEARS or plain[name].max() not in _YEARS
    ]
    return found if len(found) < len(read) else []


def rounding_to_float32(values: np.ndarray) -> np.ndarray:
    """Return each column's largest error from rounding to float32."""
    return np.nanmax(np.abs(values - values.astype(np.float32)), axis=0, initial=0)


def needs_float64(values: np.ndarray) -> bool:
    """Tell whether float32 would lose a notable part of a column's variation, as of Unix times."""
    present = values[~np.isnan(values)]
    if not len(present) or np.ptp(present) <= 32 * np.spacing(np.abs(present).max()):
        return False  # the column is constant except for rounding
    return bool(rounding_to_float32(present) > NOTABLE_ROUNDING * present.std())


def warn_of_other_order(x: Any, **others: Any) -> None:
    """Warn if `x` and another pandas argument have the same index in different orders."""
    indexed = pd.DataFrame | pd.Series
    for name, other in others.items():
        if isinstance(x, indexed) and isinstance(other, indexed) and len(x) == len(other):
            mine, theirs = x.index, other.index
            if not mine.equals(theirs) and mine.isin(theirs).all() and theirs.isin(mine).all():
                warn(
                    f"`x` and `{name}` have the same index in different orders, but rows are "
                    f"paired by position. To pair them by index, pass `{name}.loc[x.index]`. If "
                    f"they are in order, pass `{name}.to_numpy()`."
                )


def require_rows(columns: Sequence[Column]) -> tuple[int, ...]:
    """Return a table's shape, `(rows,)`, and raise if its columns are empty or not flat."""
    shape = columns[0].row_shape
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"`x` has no rows of single values: its columns have shape {shape}.")
    return shape


# What people and spreadsheets write for a missing value: only punctuation, an error, or a word.
_PLACEHOLDER = re.compile(
    r"[\W_]+|#\S+[!?]|#n/?[av]|#.*error.*|err:\d+|n\W? ?[ad]\W?|<na>|na[nt]|null|nil|none"
    r"|unk(nown)?|missing|tb[acd]|not (available|applicable|known|reported)|no data|\(blank\)",
    re.IGNORECASE,
)
_TONES = "\u0300\u0301\u0303\u0309\u0323"
_DOTTED = {unicodedata.normalize("NFD", chr(code)): chr(code) for code in range(0x900, 0xB80)}
_SURROUNDING_SPACE = re.compile(r"^[\s\0]+|[\s\0]+$")


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def with_ascii_digits(value: str) -> str:
    """Replace the digits of other scripts, which pandas cannot parse, with ASCII digits."""
    return value if value.isascii() else re.sub(r"\d", lambda digit: str(int(digit[0])), value)


def per_value(function: Callable[[Any], Any], values: np.ndarray, for_missing: Any) -> np.ndarray:
    """Map `function` over `values`, calling it once per distinct value that is not missing."""
    flat = values.ravel()
    # With a None among them, pandas compares whole strings. Otherwise it stops at a NUL.
    codes, distinct = pd.factorize(np.append(flat, [None]) if flat.dtype == object else flat)
    if flat.dtype.kind in "mM":
        distinct = pd.Index(distinct)  # NumPy's `tolist` would turn dates into integers
    results = np.array([*map(function, distinct.tolist()), for_missing], dtype=object)
    return results[codes[: len(flat)]].reshape(values.shape)


def as_texts(column: Column) -> np.ndarray:
    """Return a column's values as `str` objects, with "" for missing values."""
    return per_value(as_text, column.values, "")


def folded(value: str) -> str:
    """Normalise the case, surrounding spaces and Unicode form of a text, for comparisons."""
    return unicodedata.normalize("NFKC", _SURROUNDING_SPACE.sub("", value).lower())


def spellings(value: str) -> tuple[str, ...]:
    """Return a text, stripped and in lower case, in six Unicode forms that people type.

    Besides the normal forms, Indian keyboards join a letter with its dot, and Vietnamese ones join
    all marks but the tone.
    """
    plain = _SURROUNDING_SPACE.sub("", value).lower()
    if plain.isascii():
        return (plain,) * 6
    composed, apart = (unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))
    with_dots = re.sub(".[\u093c\u09bc\u0a3c\u0b3c]", lambda p: _DOTTED.get(p[0], p[0]), composed)
    return plain, composed, apart, folded(plain), with_dots, "".join(map(_tone_apart, composed))


def _tone_apart(letter: str) -> str:
    parts = unicodedata.normalize("NFD", letter)
    tones = "".join(part for part in parts if part in _TONES)
    return unicodedata.normalize("NFC", "".join(p for p in parts if p not in _TONES)) + tones


def are_blank(values: np.ndarray) -> np.ndarray:
    return per_value(lambda value: not folded(as_text(value)), values, True).astype(bool)


def is_placeholder(text: str) -> bool:
    """Tell whether a cell stands for a missing number or date, as `?` and `#REF!` do."""
    return _PLACEHOLDER.fullmatch(text) is not None


def stripped_texts(column: Column) -> np.ndarray:
    return per_value(lambda value: as_text(value).strip(), column.values, "")


def warn_of_missing_cells(name: str, cells: Sequence[str], among: str) -> None:
    if cells:
        warn(
            f"Column {name!r} holds {listing(cells)} among its {among}. Those cells count as "
            "missing values. To confirm that, list them in `read_csv`'s `na_values=`."
        )

"""Detection of a spreadsheet's rows that are not data: titles, units, blanks and totals.

They are not removed, since `x` and `y` must stay in step. The messages say how to leave them out.
"""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column, amounts, listing

_NAMELESS = re.compile(r"Unnamed: \d+|_duplicated_\d+|")  # as pandas and polars call such columns
_DASHES = re.compile(r"[-\u2010-\u2015\u2500=_*+:|\s]*")
_MOST_TITLE_ROWS = 10
_ROUNDING_OF_TOTALS = 1e-3
_FEWEST_NUMBERS, _FEWEST_SUMMED = 4, 5
_JUDGED_ROWS = 200
_HOW_TO_DROP = "Drop it, and its label, or read the file with `skiprows=` or `skipfooter=`."


def refuse_extra_headers(read: Sequence[Column]) -> None:
    """Raise if a table's header is really a title, or a row holds a header, units or dashes."""
    texts = [c for c in read if c.kind in ("text", "mixed") and c.values.ndim == 1]
    if not texts:
        return
    if len(read) > 1 and (dashes := _rows_of_dashes(read, texts)):
        raise ValueError(
            f"Row {listing(dashes)} holds only dashes or the like, so it seems to be a line drawn "
            f"across the table. {_HOW_TO_DROP}"
        )
    words = {c.name: found for c in texts if (found := _words_among_numbers(c)) is not None}
    row = _row_of_words(read, words)
    num_nameless = sum(_NAMELESS.fullmatch(column.name) is not None for column in read)
    if 2 * num_nameless >= len(read) > 1 and (header := _first_full_row(read)) is not None:
        raise ValueError(
            "The file seems to have a title above its header: its columns have no names, and row "
            f"{header} holds {listing((c.values[header] for c in read), 3)}. Read it with "
            f"`skiprows={header + 1}`, plus 1 for each empty line above the header."
        )
    if row is not None:
        worded = (column for column in texts if column.name in words and words[column.name][row])
        cells = listing((column.values[row] for column in worded), 4)
        raise ValueError(
            f"Row {row} holds {cells} where the other rows hold numbers, so it seems to be a "
            "header or a row of units. Drop it. If it lies under the header, read the file with "
            "`skiprows=[1]`. If a title lies above it, set `skiprows=` to the lines to skip."
        )


def _rows_of_dashes(read: Sequence[Column], texts: Sequence[Column]) -> list[int]:
    """Find a table's rows of only dashes and blanks, unless other rows hold such dashes too."""
    rows = np.arange(len(texts[0].values))
    for column in (*texts, *read):  # the first leaves few rows to look at
        cells = column.values[rows]
        are_dashes = [isinstance(cell, str) and bool(_DASHES.fullmatch(cell)) for cell in cells]
        rows = rows[pd.isna(cells).all(tuple(range(1, cells.ndim))) | np.array(are_dashes, bool)]
    if not len(rows):
        return []
    used = {cell for c in texts for cell in np.delete(c.values, rows) if isinstance(cell, str)}
    marks = {row: {c.values[row] for c in texts if isinstance(c.values[row], str)} for row in rows}
    return [int(row) for row, found in marks.items() if "".join(found - used).strip()]


def refuse_totals(numbers: Mapping[str, np.ndarray]) -> None:
    """Raise if a table has a totals row: half or more of its numbers sum their columns."""
    sums = collections.defaultdict(list)
    for name, values in numbers.items():
        sizes = np.abs(values := np.nan_to_num(values))
        row = int(sizes.argmax())
        is_sum = abs(values.sum() - 2 * values.flat[row]) < _ROUNDING_OF_TOTALS * sizes.flat[row]
        # A few small counts can add up by chance, and a series that doubles always does.
        if is_sum and np.count_nonzero(sizes) > _FEWEST_SUMMED and sizes.max() / 2 not in sizes:
            sums[row].append(name)
    for row, names in sums.items():
        filled = sum(abs(values.flat[row]) > 0 for values in numbers.values())
        is_last = not any(np.isfinite(v.flat[row + 1 :]).any() for v in numbers.values())
        if 2 * len(names) >= filled and (len(names) > 1 or is_last):
            raise ValueError(
                f"Row {row} holds the sums of the other rows in {listing(names, 4)}, so it seems "
                f"to be a row of totals. {_HOW_TO_DROP}"
            )


def _first_full_row(read: Sequence[Column]) -> int | None:
    """Find a table's first row with text in every column, or None if none is near the top."""
    for row in range(min(_MOST_TITLE_ROWS, len(read[0].values))):
        cells = [column.values[row] for column in read]
        if all(isinstance(cell, str) and cell.strip() for cell in cells):
            return row
    return None


def _words_among_numbers(column: Column) -> np.ndarray | None:
    """Flag the rows that hold words in a mostly numeric column. Return None for other columns."""

    def is_number(text: str) -> bool:
        return amounts.Amount.of(text) is not None

    def is_word(text: str) -> bool:
        is_unit = text in ("%", "$", "€", "£", "°")
        return is_unit or not (text == "" or is_number(text) or columns.is_placeholder(text))

    if column.kind == "mixed" and not all(map(np.isscalar, column.values[~pd.isna(column.values)])):
        return None
    sample = columns.stripped_texts(column.take(slice(_JUDGED_ROWS)))
    if sum(map(is_number, sample)) < max(_FEWEST_NUMBERS, 2 * sum(map(is_word, sample))):
        return None
    return columns.per_value(is_word, columns.stripped_texts(column), False).astype(bool)


def _row_of_words(read: Sequence[Column], words: dict[str, np.ndarray]) -> int | None:
    """Find a row that has words in the numeric columns and no number in any, or return None."""
    if not words:
        return None
    counts = np.sum(list(words.values()), axis=0)
    row = int(counts.argmax())
    # One word alone could be a note, except as its column's only one and in the first row.
    is_alone = row == 0 and counts.sum() == 1
    if counts[row] < 2 - is_alone or np.count_nonzero(counts == counts[row]) > _MOST_TITLE_ROWS:
        return None
    numeric = [c for c in read if c.name in words or c.kind == "number"]
    has_number = any(amounts.Amount.of(columns.as_text(c.values[row]).strip()) for c in numeric)
    return None if has_number else row


def advice_on_missing_labels(rows: np.ndarray, num_rows: int, x: Any) -> str:
    """Return an error message's advice on `rows` without a label, such as a row of totals."""
    parts = columns.named_parts(x) or {}
    is_blank = np.full(len(rows), bool(parts))
    for name, part in parts.items():
        values = columns.read_column(name, part).values
        is_blank &= values.shape == (num_rows,) and columns.are_blank(values[rows])
    if is_blank.all():
        return (
            "Those rows are blank in `x` too, as a spreadsheet's empty rows are. Drop them with "
            '`frame.dropna(how="all")`.'
        )
    filled = rows[~is_blank]
    if len(filled) == 1 and len(rows[rows >= filled[0]]) == num_rows - filled[0]:
        blank = ' The others are blank, and `frame.dropna(how="all")` drops them.' * (len(rows) > 1)
        return (
            f"Row {filled[0]} is the last one. If it is a row of totals, drop it, for example with "
            f"`skipfooter=` in `read_csv`.{blank}"
        )
    advice = "A blank label is missing too. Drop those rows, or give them a `sample_weight` of 0."
    if filled.tolist() == [0]:
        advice += " If the first row holds units, read the file with `skiprows=[1]`."
    return advice

"""Parsing of numbers that are written as text: with a unit, with separators, or in brackets.

A cell is taken apart into its sign, its digits and its unit. The whole column then decides which
mark is the decimal one, and pandas converts the digits.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column, listing

# The share of a column's cells that may be notes, such as "see below", and count as missing.
MOST_NOTES = 0.05

# Before a number, other letters make a code, as in "SKU 1240".
_CURRENCY = (
    r"[A-Z]{0,3}[$¢£¤¥\u20a0-\u20c0฿]|[Kk]r\.?|Rs\.?|Rp\.?|Fr\.|zł|Kč|AED|ARS|AUD|BDT|BGN|BRL|CAD"
    r"|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|GHS|HKD|HUF|IDR|ILS|INR|ISK|JPY|KES|KRW|KWD|LKR|MAD|MXN"
    r"|MYR|NGN|NOK|NZD|PEN|PHP|PKR|PLN|QAR|RMB|RON|RSD|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_AMOUNT = re.compile(
    rf"(?P<before>[-+( ]*)(?P<currency>{_CURRENCY})?(?P<between>[-+( ]*)"
    r"(?P<digits>[.,]?\d(?:[\d.,]|[' ](?=\d{3}))*)(?P<exponent>[eE][-+]?\d+)?(?P<after>[-) ]*)"
    r"(?P<unit>(?:[^\W\d_]|[%‰°/$¢£¤¥\u20a0-\u20c0])[^\s()+,;:_-]{0,11}(?: [^\W\d]{1,8}\.?)?)?"
    r"(?P<end>[-) ]*)"
)
_SPELLINGS = str.maketrans(
    {"\u2212": "-", "\u2019": "'", "\xa0": " ", "\u202f": " ", "\u2009": " "}
    | {"\u066a": "%", "\u066b": ".", "\u066c": "'"}  # Arabic's percent sign and separators
) | {code + 0xFEE0: code for code in range(ord("!"), ord("~"))}  # full-width forms
# Directly after a number, other letters can be part of a code, as in seat "12C" or "3rd".
_COMMON_UNITS = re.compile(
    r"[kMmcµ]?(?:g|m|l|L|W|V|s|Wh|Hz)|[kKMGT]i?[Bb]|[kKMB]|bn|t|lbs?|oz|in|ft|mi|h|hrs?|min|mph"
    r"|KG|Kg|CM|KM|[\W\d_].*|.*[/²³].*"
)
_DIGITS_BY_DECIMAL_MARK = {
    decimal: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}})"
        rf"(?:{re.escape(decimal)}\d*)?"
    )
    for decimal, group in [(".", ","), (",", r"\.")]
}


class Amount(NamedTuple):
    """A number written as text, split into its parts. `digits` still has its separators."""

    sign: str  # "", "+", "-", or "()" as in accounts
    digits: str
    exponent: str
    unit: str  # "" if there is none
    could_be_code: bool

    @classmethod
    def of(cls, text: str) -> "Amount | None":
        """Parse a text such as "$1,240" into sign, digits and unit, or return None."""
        found = _AMOUNT.fullmatch(columns.with_ascii_digits(text).translate(_SPELLINGS))
        if found is None or not any(
            p.fullmatch(found["digits"]) for p in _DIGITS_BY_DECIMAL_MARK.values()
        ):
            return None
        around = found["before"] + found["between"] + found["after"] + found["end"]
        signs = around.replace(" ", "")
        unit = found["unit"] or ""
        if signs not in ("", "+", "-", "()") or re.search(r"[0-9].|^.[0-9]{2}", unit[1:]):
            return None
        if unit and "-" in found["after"]:  # as in "3-door"
            return None
        is_attached = bool(unit) and not found["after"] and not found["currency"]
        return cls(
            signs,
            found["digits"],
            found["exponent"] or "",
            f"{found['currency'] or ''} {unit}".strip(),
            is_attached and not (_COMMON_UNITS.fullmatch(unit) or is_currency(unit)),
        )

    def fits(self, decimal: str) -> bool:
        return _DIGITS_BY_DECIMAL_MARK[decimal].fullmatch(self.digits) is not None

    def plain(self, decimal: str) -> str:
        """Write the number without its unit or thousands separators, with a decimal point."""
        digits = re.sub(rf"[^\d{decimal}]", "", self.digits).replace(",", ".")
        return "-" * (self.sign in ("-", "()")) + digits + self.exponent

    def needs_unit(self, unit: str) -> bool:
        """Tell whether this is a non-zero number that lacks `unit`, which is not a currency."""
        return not (self.unit or is_currency(unit) or set(self.digits) <= set("0.,"))


def is_currency(unit: str) -> bool:
    return re.fullmatch(_CURRENCY, unit) is not None


def unit_key(unit: str) -> str:
    """Strip a unit's plural and case, for comparisons. "m" (milli) and "M" (mega) stay apart."""
    unit = unit.rstrip(".")
    if len(unit) <= 2 and unit[:1] in "mM":
        return unit
    return unit.lower().removesuffix("s") if len(unit) > 2 else unit.lower()


def parse_all(texts: Iterable[str]) -> dict[str, Amount]:
    """Map each text that is a number, such as "$1,240" or "3 kg", to its parsed parts."""
    return {text: amount for text in texts if (amount := Amount.of(text)) is not None}


def units_of(amounts: Mapping[str, Amount]) -> dict[str, str]:
    """Map each unit among parsed numbers to an example text, with "" for a lacking unit."""
    by_key = {unit_key(a.unit): (a.unit, text) for text, a in amounts.items() if a.unit}
    units = dict(by_key.values())
    first = next(iter(units), "")
    bare = (text for text, amount in amounts.items() if amount.needs_unit(first))
    return units if (example := next(bare, None)) is None else units | {"": example}


def decimal_mark(name: str, amounts: Mapping[str, Amount]) -> str | None:
    """Infer a column's decimal mark: None if no cell has one, and an error if it is ambiguous."""
    marked = {text: a for text, a in amounts.items() if "." in a.digits or "," in a.digits}
    if not marked:
        return None
    misfits = {
        mark: next((text for text, amount in marked.items() if not amount.fits(mark)), None)
        for mark in ".,"
    }
    fitting = [mark for mark, misfit in misfits.items() if misfit is None]
    if len(fitting) == 1:
        return fitting[0]
    if not fitting:
        raise ValueError(
            f"Column {name!r} mixes decimal points and decimal commas, as in "
            f"{listing(misfits.values())}. Correct the cells of one kind."
        )
    # Here every mark has three digits after it, as in "1,240".
    example, amount = next(iter(marked.items()))
    marks = {mark for other in marked.values() for mark in ".," if mark in other.digits}
    if (marks == {"."} and not amount.unit) or (marks == {","} and _commas_group(amounts.values())):
        return "."
    mark = "." if "." in amount.digits else ","
    without_unit = "".join(f".str.replace({part!r}, '')" for part in amount.unit.split())
    raise ValueError(
        f"Column {name!r} holds numbers such as {example!r}, whose {mark!r} could go either way. "
        f"If it separates thousands, use `column.str.replace({mark!r}, '')`. If it is the decimal "
        f"mark, use `column{without_unit}.str.replace(',', '.')`. For a whole file, `read_csv` "
        "has `thousands=` and `decimal=`."
    )


def _commas_group(amounts: Collection[Amount]) -> bool:
    """Tell whether the commas in a column's numbers separate thousands rather than decimals."""
    without_comma = [amount.digits for amount in amounts if "," not in amount.digits]
    if any(digits.strip("0") for digits in without_comma) and max(map(len, without_comma)) <= 3:
        return True
    return any(a.sign == "()" or re.search("[$£¥₹]|USD|GBP|JPY|INR", a.unit) for a in amounts)


def to_numbers(
    column: Column,
    units: Collection[str],
    decimal: str | None,
    known: Collection[str],
    takes_notes: bool,
) -> np.ndarray:
    """Parse a column of text as floats, with NaN for missing values. No unit is converted.

    `known` lists the cells that counted as missing in `adapt`. With `takes_notes` that list is
    incomplete, so any other text may count as missing too.
    """
    texts = columns.stripped_texts(column)
    codes, distinct = pd.factorize(texts.ravel())
    numbers, keys = np.full(len(distinct), np.nan), {"", *map(unit_key, units)}
    unit = " or ".join(repr(unit) for unit in units if unit)
    if not unit and decimal != ",":  # the usual case, which pandas reads many times faster
        numbers = pd.to_numeric(distinct, errors="coerce").astype(np.float64)
    rest = {text: place for place, text in enumerate(distinct) if np.isnan(numbers[place]) and text}
    amounts = parse_all(text for text in rest if text not in known)
    amounts = {text: amount for text, amount in amounts.items() if not amount.could_be_code or unit}
    decimal = decimal or decimal_mark(column.name, amounts) or "."
    misfits = [
        text
        for text, amount in amounts.items()
        if not amount.fits(decimal) or unit_key(amount.unit) not in keys
    ]
    others = [text for text in rest if text not in amounts and text not in known]
    notes = [text for text in others if not (takes_notes or columns.is_placeholder(text))]
    if misfits or np.isin(codes, [rest[text] for text in notes]).sum() > MOST_NOTES * len(codes):
        form = f"numbers in {unit}" if unit else "numbers or booleans"
        form += " with decimal commas" * (decimal == ",")
        raise ValueError(
            f"Column {column.name!r} held {form} in `adapt`, but now holds "
            f"{listing(misfits or notes, 3)}. Convert it, for example with "
            '`pd.to_numeric(column, errors="coerce")`, or adapt again on a categorical column.'
        )
    columns.warn_of_missing_cells(column.name, others, "numbers")
    plain = np.array([amount.plain(decimal) for amount in amounts.values()], object)
    numbers[[rest[text] for text in amounts]] = pd.to_numeric(plain, errors="coerce")
    return numbers[codes].reshape(texts.shape)

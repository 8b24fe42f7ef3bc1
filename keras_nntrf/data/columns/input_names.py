"""Conversion of column names to input names that every export format accepts."""

import keyword
import re
import unicodedata
from collections.abc import Sequence

# Keras would take "class_name" for a saved object.
_RESERVED = (*keyword.kwlist, "self", "class_name")


def _plain(name: str, position: int) -> str:
    unaccented = "".join(
        c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c)
    )
    plain = re.sub(r"[^A-Za-z0-9_]+", "_", unaccented).strip("_")
    if not plain[:1].isalpha():
        return f"column_{plain or position}"
    return f"{plain}_" if keyword.iskeyword(plain) or plain.lower() in _RESERVED else plain


def signature_names(names: Sequence[str]) -> list[str]:
    """Turn names into ASCII identifiers that differ even without case. Valid names win a clash."""
    result = [_plain(name, position) for position, name in enumerate(names)]
    wanted, taken = {name.lower() for name in result}, set()
    for index in sorted(range(len(names)), key=lambda i: result[i] != names[i]):
        base, number = result[index], 1
        while (lower := result[index].lower()) in taken or (number > 1 and lower in wanted):
            number += 1
            result[index] = f"{base}_{number}"
        taken.add(lower)
    return result

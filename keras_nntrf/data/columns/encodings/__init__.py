"""The encodings, which turn each kind of column into a model's input and then into numbers."""

import dataclasses
from typing import Any

from keras_nntrf.data.columns.encodings.base import Encoding
from keras_nntrf.data.columns.encodings.categories import Codes, TargetEncoded, Texts, Words
from keras_nntrf.data.columns.encodings.numbers import Number, Quantity, Vector
from keras_nntrf.data.columns.encodings.times import CYCLES, Dates

__all__ = [
    "CYCLES",
    "Codes",
    "Dates",
    "Encoding",
    "Number",
    "Quantity",
    "TargetEncoded",
    "Texts",
    "Vector",
    "Words",
    "from_json",
    "to_json",
]


_CLASSES = {
    "number": Number,
    "code": Codes,
    "boolean": Codes,
    "text": Texts,
    "words": Words,
    "date": Dates,
    "quantity": Quantity,
    "vector": Vector,
    "target": TargetEncoded,
}


def to_json(encoding: Encoding) -> dict[str, Any]:
    fields = {field.name: getattr(encoding, field.name) for field in dataclasses.fields(encoding)}
    return {name: to_json(v) if isinstance(v, Encoding) else v for name, v in fields.items()}


def from_json(saved: dict[str, Any]) -> Encoding:
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in saved.items()}
    fields |= {name: from_json(v) for name, v in saved.items() if isinstance(v, dict)}
    return _CLASSES[saved["kind"]](**fields)

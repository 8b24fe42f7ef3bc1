"""ONNX nodes that turn a text column into its place among an encoding's options, or -1."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from onnx import TensorProto, helper

from keras_nntrf.backend.text import SPACE
from keras_nntrf.data.tables.encodings import Texts

CONVERTED_OPSET = 18  # the last that tf2onnx writes
_OPSET, _IR_VERSION = 20, 9  # the first with regular expressions
_LOOKUPS, _LOOKUPS_OPSET = "ai.onnx.ml", 2


def add_lookups(model: onnx.ModelProto, texts: Mapping[str, Texts]) -> None:
    """Make the integer inputs with these names take text."""
    model.CopyFrom(onnx.version_converter.convert_version(model, _OPSET))
    graph, places = model.graph, {name: f"{name}/place" for name in texts}
    for node in graph.node:
        node.input[:] = [places.get(name, name) for name in node.input]
    for given in graph.input:
        if given.name in texts:
            given.type.tensor_type.elem_type = TensorProto.STRING
    added = [node for name in texts for node in _lookup(name, texts[name])]
    nodes = [*added, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    if _LOOKUPS not in [opset.domain for opset in model.opset_import]:
        model.opset_import.append(helper.make_opsetid(_LOOKUPS, _LOOKUPS_OPSET))
    model.ir_version = max(model.ir_version, _IR_VERSION)


def _lookup(column: str, encoding: Texts) -> Iterator[onnx.NodeProto]:
    def node(operator: str, inputs: list[str], output: str, **settings: Any) -> onnx.NodeProto:
        given = [column if name == "text" else f"{column}/{name}" for name in inputs]
        return helper.make_node(operator, given, [f"{column}/{output}"], **settings)

    options = encoding.options
    table = {"keys_strings": options, "values_int64s": range(len(options)), "default_int64": -1}
    yield node("LabelEncoder", ["text"], "exact", domain=_LOOKUPS, **table)
    if not (forms := encoding.folded_options()):
        yield node("Identity", ["exact"], "place")
        return

    # ONNX can neither trim nor fold text, but can match a pattern. One pattern per option would be
    # slow, so there is one per binary digit of the options' numbers, which count from 1.
    yield node("Constant", [], "0", value_int=0)
    yield node("Constant", [], "sum 0", value_int=-1)
    num_digits = len(options).bit_length()
    for digit in range(num_digits):
        having = [place for place in range(len(options)) if (place + 1) >> digit & 1]
        spellings = sorted({form[place] for form in forms for place in having})
        pattern = f"(?i){SPACE}*(?:{'|'.join(map(_escaped, spellings))}){SPACE}*"
        yield node("RegexFullMatch", ["text"], f"has {digit}", pattern=pattern)
        yield node("Constant", [], f"worth {digit}", value_int=2**digit)
        yield node("Where", [f"has {digit}", f"worth {digit}", "0"], f"term {digit}")
        yield node("Add", [f"sum {digit}", f"term {digit}"], f"sum {digit + 1}")
    yield node("Less", ["exact", "0"], "is inexact")
    yield node("Where", ["is inexact", f"sum {num_digits}", "exact"], "place")


def _escaped(text: str) -> str:
    """RE2 refuses some of the escapes that `re.escape` makes."""
    return re.sub(r"[^0-9a-z]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)

"""Exporting a pipeline to ONNX, with its description in the metadata.

tf2onnx cannot convert the comparing of text. So it gets a graph that takes each category's number,
and ONNX's own lookups from text to that number are put in front of it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_nntrf import backend
from keras_nntrf.backend.text import SPACE
from keras_nntrf.data.columns.encodings import TargetEncoded, Texts
from keras_nntrf.pipeline.exports.served import Served

try:
    import onnx
    import onnxruntime  # noqa: F401 (the export is checked with it)
    import tf2onnx
except ImportError as error:
    raise ImportError("ONNX export needs keras_nntrf's `onnx` extra. Install it.") from error


def write(
    served: Served,
    description: dict[str, list[Any]],
    path: Path,
    input_signature: Any,
    **options: Any,
) -> None:
    if served.takes_text:
        if input_signature or options:
            raise ValueError("With text columns, ONNX takes no `input_signature` or other option.")
        graph = _with_text(served)
    elif served.is_all_ours and (served.has_named_outputs or not backend.on_tensorflow()):
        signature = input_signature or [served.input_specs]
        graph = _convert(lambda x: served.answers(x), signature, options.get("opset_version"))
    else:
        model = served.as_keras_model()
        keras.Model.export(model, str(path), "onnx", False, input_signature, **options)
        graph = onnx.load(path)
    onnx.helper.set_model_props(graph, {key: json.dumps(v) for key, v in description.items()})
    onnx.save(graph, path)


def _convert(function: Any, signature: Any, opset: int | None) -> onnx.ModelProto:
    traced = tf.function(function, autograph=False)
    return tf2onnx.convert.from_function(traced, signature, opset=opset)[0]


def _with_text(served: Served) -> onnx.ModelProto:
    encoder = served.model.encoder
    encodings = dict(zip(encoder.input_names.values(), encoder.encodings().values(), strict=True))
    levels = {n: e.levels if isinstance(e, TargetEncoded) else e for n, e in encodings.items()}
    texts = {name: encoding for name, encoding in levels.items() if isinstance(encoding, Texts)}
    specs = served.input_specs | {name: tf.TensorSpec((None, 1), "int64", name) for name in texts}

    def from_places(inputs: dict[str, tf.Tensor]) -> Any:
        by_column = {column: inputs[name] for column, name in encoder.input_names.items()}
        ops = backend.ops_for(inputs[min(inputs)])
        parts = encoder.encode_inputs(ops, by_column, encoder.dtype)
        return served.answers(tf.concat(parts, axis=1), start=1)

    graph = _convert(from_places, [specs], CONVERTED_OPSET)
    add_lookups(graph, texts)
    return graph


CONVERTED_OPSET = 18  # the last that tf2onnx writes
_OPSET, _IR_VERSION = 20, 9  # the first with regular expressions
_MOST_IN_PATTERNS = 2000  # categories. RE2 limits the memory of a pattern
_LOOKUPS, _LOOKUPS_OPSET = "ai.onnx.ml", 2


def add_lookups(model: onnx.ModelProto, texts: Mapping[str, Texts]) -> None:
    """Make an ONNX model's category inputs take strings, by adding lookups to their codes."""
    model.CopyFrom(onnx.version_converter.convert_version(model, _OPSET))
    graph, places = model.graph, {name: f"{name}/place" for name in texts}
    for node in graph.node:
        node.input[:] = [places.get(name, name) for name in node.input]
    for given in graph.input:
        if given.name in texts:
            given.type.tensor_type.elem_type = onnx.TensorProto.STRING
    added = [node for name in texts for node in _lookup(name, texts[name])]
    nodes = [*added, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    if _LOOKUPS not in [opset.domain for opset in model.opset_import]:
        model.opset_import.append(onnx.helper.make_opsetid(_LOOKUPS, _LOOKUPS_OPSET))
    model.ir_version = max(model.ir_version, _IR_VERSION)


def _lookup(column: str, encoding: Texts) -> Iterator[onnx.NodeProto]:
    def node(operator: str, inputs: list[str], output: str, **settings: Any) -> onnx.NodeProto:
        given = [column if name == "text" else f"{column}/{name}" for name in inputs]
        return onnx.helper.make_node(operator, given, [f"{column}/{output}"], **settings)

    options, forms = encoding.options, encoding.folded_options()
    places = {value: place for place, value in enumerate(options)}
    if len(options) > _MOST_IN_PATTERNS:  # then the usual spellings are listed
        spelled = [(value, place) for form in forms for place, value in enumerate(form)]
        cases = (str.title, str.upper, str.lower)
        places = {case(value): place for case in cases for value, place in spelled} | places
        forms = []
    table = {"keys_strings": list(places), "values_int64s": list(places.values())}
    yield node("LabelEncoder", ["text"], "exact", domain=_LOOKUPS, default_int64=-1, **table)
    if not forms:
        yield node("Identity", ["exact"], "place")
        return

    # ONNX cannot trim text or change its case, but it can match a pattern. A pattern per option
    # would be slow. So the options are numbered from 1, and each binary digit of that number has a
    # pattern which matches all the options that have the digit set.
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
    """Escape text for RE2, which refuses some of `re.escape`'s escapes and cannot fold "İ"."""
    escaped = re.sub(r"[^0-9a-z]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)
    return escaped.replace(r"i\x{307}", r"(?:i\x{307}|\x{130})")

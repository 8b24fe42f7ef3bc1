"""ONNX, with the description in its metadata."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_nntrf import backend
from keras_nntrf.data.tables.encodings import Texts
from keras_nntrf.exports.graphs import input_specs, require_no_text, through
from keras_nntrf.layers.base import FrozenLayer
from keras_nntrf.layers.table_encoder import TableEncoder

try:
    import onnx
    import onnxruntime
    import tf2onnx
except ImportError as error:
    raise ImportError("ONNX export needs keras_nntrf's `onnx` extra. Install it.") from error

from keras_nntrf.exports import onnx_text


def write(
    model: keras.Model,
    steps: Sequence[keras.Layer],
    description: dict[str, list[Any]],
    path: Path,
    input_signature: Any,
    **options: Any,
) -> None:
    encoder = steps[0] if isinstance(steps[0], TableEncoder) else None
    if encoder is None:
        require_no_text(model, "ONNX")
    if encoder is not None and encoder.takes_text():
        if input_signature or options:
            raise ValueError("With text columns, ONNX takes no `input_signature` or other option.")
        graph = _with_text(model, encoder, steps[1:])
    elif not backend.on_tensorflow() and all(isinstance(step, FrozenLayer) for step in steps):
        signature = input_signature or [input_specs(model)]
        graph = _convert(lambda x: through(steps, x), signature, options.get("opset_version"))
    else:
        keras.Model.export(model, str(path), "onnx", False, input_signature, **options)
        graph = onnx.load(path)
    onnx.helper.set_model_props(graph, {key: json.dumps(v) for key, v in description.items()})
    try:
        onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(
            "onnxruntime cannot load this model, so no file was written. Export a SavedModel."
        ) from error
    onnx.save(graph, path)


def _convert(function: Any, signature: Any, opset: int | None) -> onnx.ModelProto:
    traced = tf.function(function, autograph=False)
    return tf2onnx.convert.from_function(traced, signature, opset=opset)[0]


def _with_text(
    model: keras.Model, encoder: TableEncoder, rest: Sequence[keras.Layer]
) -> onnx.ModelProto:
    """tf2onnx cannot convert the comparing of text. So it gets a graph that takes the categories'
    places, and ONNX's own lookups go in front of that."""
    encodings = dict(zip(encoder.input_names.values(), encoder.encodings().values(), strict=True))
    texts = {name: encoding for name, encoding in encodings.items() if isinstance(encoding, Texts)}
    specs = input_specs(model) | {name: tf.TensorSpec((None, 1), "int64", name) for name in texts}

    def from_places(inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        parts = [e.encode(keras.ops, inputs[name], encoder.dtype) for name, e in encodings.items()]
        return through(rest, tf.concat(parts, axis=1))

    graph = _convert(from_places, [specs], onnx_text.CONVERTED_OPSET)
    onnx_text.add_lookups(graph, texts)
    return graph

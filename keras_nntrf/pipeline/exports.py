"""Exporting a pipeline as a SavedModel or to LiteRT, with what a service needs to know of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_nntrf import backend
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.table_encoder import TableEncoder


def describe_model(model: keras.Model, steps: Sequence[keras.Layer]) -> dict[str, list[Any]]:
    """The `inputs`' names and, where they are known, the users' `columns` and the `classes`."""
    first, last = steps[0], steps[-1]
    description: dict[str, list[Any]] = {"inputs": [given.name for given in model.inputs]}
    if isinstance(first, TableEncoder):  # in the order of the columns
        description["inputs"] = list(first.input_names.values())
    if isinstance(first, FrozenLayer) and first.schema.names:
        description["columns"] = list(first.schema.names)
    if isinstance(last, Predictor) and last.classes is not None:
        description["classes"] = last.schema.metadata["classes"]
    return description


def input_specs(model: keras.Model) -> Any:
    """A spec for the model's input, or a dict of them."""

    def spec(given: keras.KerasTensor) -> tf.TensorSpec:
        return tf.TensorSpec(given.shape, given.dtype, given.name)

    return keras.tree.map_structure(spec, model.input)


def through(steps: Sequence[keras.Layer], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


def require_no_text(model: keras.Model, format_name: str) -> None:
    if any(given.dtype == "string" for given in model.inputs):
        raise ValueError(
            f"{format_name} cannot hold this model's handling of text. Export a SavedModel, or a "
            "model of the layers after the one that reads the text. A `TableEncoder`'s "
            "categories also export to ONNX, but the words of its `text=` columns do not."
        )


def write_saved_model(
    model: keras.Model,
    description: dict[str, list[Any]],
    path: Path,
    input_signature: Any,
    verbose: bool,
    **options: Any,
) -> None:
    archive = keras.export.ExportArchive()
    if input_signature is None and model.inputs[0].sparse and backend.on_tensorflow():
        archive.track(model)
        archive.add_endpoint("serve", _for_sparse_or_dense_rows(model))
    else:
        signature = input_signature or [input_specs(model)]
        archive.track_and_add_endpoint("serve", model, signature, **options)
    metadata = tf.function(
        lambda: {k: tf.constant(v) for k, v in description.items()}, autograph=False
    )
    metadata.get_concrete_function()
    archive.add_endpoint("metadata", metadata)
    archive.write_out(str(path), verbose=verbose)


def _for_sparse_or_dense_rows(model: keras.Model) -> Any:
    dense = input_specs(model)
    serve = tf.function(lambda features: model(features), autograph=False)
    serve.get_concrete_function(tf.SparseTensorSpec(dense.shape, dense.dtype))
    serve.get_concrete_function(dense)
    return serve


def write_litert(model: keras.Model, path: Path, input_signature: Any, **options: Any) -> None:
    require_no_text(model, "LiteRT")
    if not backend.on_tensorflow():
        raise ValueError(
            "Keras exports to LiteRT on the TensorFlow backend only. Save the model as `.keras`, "
            "and load and export it with KERAS_BACKEND=tensorflow."
        )
    target = options.pop("target_spec", {})
    target = dict(target if isinstance(target, dict) else vars(target))
    if tf.float16 in (target.get("supported_types") or ()):
        raise ValueError(
            "Float16 keeps three digits and ends at 65,504, which would ruin the columns' means "
            "and scales. Export without `supported_types`."
        )
    target.setdefault("supported_ops", [tf.lite.OpsSet.TFLITE_BUILTINS])
    try:
        keras.Model.export(
            model, str(path), "litert", False, input_signature, target_spec=target, **options
        )
    except Exception as error:
        if type(error).__name__ != "ConverterError":  # which TensorFlow does not export
            raise
        raise ValueError(
            "LiteRT lacks an operator that this model needs, such as those of float64. Export a "
            "SavedModel or ONNX."
        ) from error

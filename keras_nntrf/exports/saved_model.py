"""SavedModel, with the endpoints `serve` and `metadata`."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_nntrf import backend
from keras_nntrf.exports.graphs import input_specs


def write(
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

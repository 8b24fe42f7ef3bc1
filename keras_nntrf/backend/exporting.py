"""Exports that Keras's own `export` cannot describe."""

from typing import Any

import keras


def export_for_sparse_rows(model: keras.Model, filepath: Any, verbose: bool | None) -> None:
    """A SavedModel whose `serve` takes a `tf.SparseTensor`, or a dense matrix as Keras's would."""
    import tensorflow as tf

    (given,) = model.inputs
    serve = tf.function(lambda features: model(features), autograph=False)
    serve.get_concrete_function(tf.SparseTensorSpec(given.shape, given.dtype))
    serve.get_concrete_function(tf.TensorSpec(given.shape, given.dtype, given.name))
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve)
    archive.write_out(str(filepath), verbose=verbose is not False)

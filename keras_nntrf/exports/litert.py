"""LiteRT, with only the operators that its stock interpreter has."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_nntrf import backend
from keras_nntrf.exports.graphs import require_no_text


def write(model: keras.Model, path: Path, input_signature: Any, **options: Any) -> None:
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

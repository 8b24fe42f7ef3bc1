"""Exporting a pipeline with its metadata. A file that fails verification is not kept."""

import contextlib
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_nntrf import backend
from keras_nntrf.backend.files import in_order_of_arrival, is_local, replacing
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import checks
from keras_nntrf.data.columns.encodings import Words
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline.exports import verification
from keras_nntrf.pipeline.exports.served import OUTPUTS, Served
from keras_nntrf.pipeline.questions import Questions


def export(
    model: Questions,
    filepath: Any,
    format: str,
    input_signature: Any,
    outputs: Sequence[str],
    keep_rows: bool,
    coverage: float,
    options: dict[str, Any],
) -> None:
    names = (outputs,) if isinstance(outputs, str) else checks.names("outputs", outputs)
    if not names:
        raise ValueError(f"`outputs` must name at least one of {OUTPUTS}.")
    chosen = dict.fromkeys(checks.choice("outputs", name, OUTPUTS) for name in names)
    served = Served(model, tuple(chosen), coverage)
    _require_support_for_text(served, format)
    if not checks.flag("keep_rows", keep_rows):
        _refuse_training_rows(served)
    if format not in verification.RUNNERS:
        plain = served.as_keras_model()
        keras.Model.export(plain, filepath, format, False, input_signature, **options)
        warn(f"A file of format {format!r} cannot be checked. Test it.")
        return
    is_folder = format == "tf_saved_model"
    writing = replacing if is_local(filepath) else _uploading
    with writing(filepath, is_folder) as path:
        if format == "onnx":
            from keras_nntrf.pipeline.exports import onnx_export

            onnx_export.write(served, describe(served), path, input_signature, **options)
        else:
            write = _write_saved_model if is_folder else _write_litert
            write(served, path, input_signature, **options)
        verification.require_match(served, path, format, list(options))


@contextlib.contextmanager
def _uploading(url: Any, is_folder: bool) -> Any:
    """Yield a local path to write to and check, and then copy its files to `url`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) if is_folder else Path(folder, Path(url).name)
        yield path
        for file in in_order_of_arrival(filter(Path.is_file, Path(folder).rglob("*"))):
            target = f"{url}/{file.relative_to(folder).as_posix()}" if is_folder else str(url)
            tf.io.gfile.makedirs(target.rpartition("/")[0])
            tf.io.gfile.copy(str(file), target, overwrite=True)


def describe(served: Served) -> dict[str, list[Any]]:
    """Return an export's metadata: its input names and, where known, its columns and classes."""
    first, last = (served.model.pipeline_steps()[end] for end in (0, -1))
    description: dict[str, list[Any]] = {"inputs": [given.name for given in served.inputs]}
    if isinstance(first, TableEncoder):  # in the order of the columns
        description["inputs"] = list(first.input_names.values())
    if isinstance(first, FrozenLayer) and first.schema.names:
        description["columns"] = list(first.schema.names)
    if isinstance(last, Predictor) and last.classes is not None:
        description["classes"] = last.learned_target().classes or []
    return description


def _refuse_training_rows(served: Served) -> None:
    if holders := served.unrequested_holders_of_rows():
        raise ValueError(
            f"This file would hold training rows, in {' and '.join(holders)}. Anyone who has it "
            "could read them back. If that is fine, pass `keep_rows=True` to `export`. Otherwise "
            "export a model that holds none, from `auto_pipeline(x, y, keep_rows=False)`."
        )


def _require_support_for_text(served: Served, format: str) -> None:
    if not served.takes_text:
        return
    encoder = served.model.encoder
    has_words = encoder is None or any(isinstance(e, Words) for e in encoder.encodings().values())
    if format != "tf_saved_model" and (has_words or format != "onnx"):
        name = {"onnx": "ONNX", "litert": "LiteRT"}.get(format, f"Format {format!r}")
        raise ValueError(
            f"{name} cannot hold this model's handling of text. Export a SavedModel, or a model of "
            "the layers after the one that reads the text. A `TableEncoder`'s categories also "
            "export to ONNX, but the words of its `text=` columns do not."
        )
    if not backend.on_tensorflow() and (has_words or not served.is_all_ours):
        raise _needs_tensorflow("This model's handling of text exports")


def _needs_tensorflow(subject: str) -> ValueError:
    return ValueError(
        f"{subject} on the TensorFlow backend only. Save the model as `.keras`, and load and "
        "export it with KERAS_BACKEND=tensorflow."
    )


def _write_saved_model(served: Served, path: Path, input_signature: Any, **options: Any) -> None:
    description, signature = describe(served), input_signature or [served.input_specs]
    metadata = tf.function(
        lambda: {k: tf.constant(v) for k, v in description.items()}, autograph=False
    )
    metadata.get_concrete_function()
    if backend.on_torch() or (backend.on_jax() and (served.takes_text or served.takes_64_bits)):
        if not served.is_all_ours or options:
            raise _needs_tensorflow("With Keras's own layers or with options, this model exports")
        # Our layers can compute with TensorFlow's operations on any backend.
        module = tf.Module()
        module.serve = tf.function(lambda x: served.answers(x), signature, autograph=False)
        module.metadata = metadata
        signatures = {
            "serve": module.serve,
            "serving_default": module.serve,
            "metadata": metadata.get_concrete_function(),
        }
        tf.saved_model.save(module, str(path), signatures)
        return
    if backend.on_jax():  # which would otherwise compile only for this machine's kind of device
        platforms = {"native_serialization_platforms": ("cpu", "cuda")}
        options["jax2tf_kwargs"] = platforms | (options.get("jax2tf_kwargs") or {})
    archive, model = keras.export.ExportArchive(), served.as_keras_model()
    if input_signature is None and served.inputs[0].sparse and backend.on_tensorflow():
        archive.track(model)
        archive.add_endpoint("serve", _for_sparse_or_dense_rows(model, served.input_specs))
    else:
        archive.track_and_add_endpoint("serve", model, signature, **options)
    if served.model.encoder is not None:
        for layer in served.model.encoder.lookup_layers():  # which Keras 3.10 overlooks in a list
            archive.track(layer)
    archive.add_endpoint("metadata", metadata)
    archive.write_out(str(path), verbose=False)


def _for_sparse_or_dense_rows(model: keras.Model, dense: tf.TensorSpec) -> Any:
    serve = tf.function(lambda features: model(features), autograph=False)
    serve.get_concrete_function(tf.SparseTensorSpec(dense.shape, dense.dtype))
    serve.get_concrete_function(dense)
    return serve


def _write_litert(served: Served, path: Path, input_signature: Any, **options: Any) -> None:
    if not backend.on_tensorflow():
        raise _needs_tensorflow("Keras exports to LiteRT")
    target = options.pop("target_spec", {})
    target = dict(target if isinstance(target, dict) else vars(target))
    target.setdefault("supported_ops", [tf.lite.OpsSet.TFLITE_BUILTINS])
    options["target_spec"] = target
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the converter prints a scratch folder
            model = served.as_keras_model()
            keras.Model.export(model, str(path), "litert", False, input_signature, **options)
    except Exception as error:
        if type(error).__name__ != "ConverterError":  # which TensorFlow does not export
            raise
        raise ValueError(
            "LiteRT lacks an operator that this model needs, such as those of float64, which a "
            "column with a large offset takes. Export a SavedModel or ONNX."
        ) from error

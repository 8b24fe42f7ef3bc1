"""Models in each format: the file runs and matches Keras, or the export is refused."""

import functools
import itertools
import json
import pickle
import resource
import signal

import keras
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import (
    FRAME,
    LAYERS,
    Y,
    adapted,
    close,
    make_rows,
    make_table,
    pipeline_of,
    skip_on_older_keras,
)

import keras_nntrf as nntrf
from keras_nntrf.pipeline.exports import onnx_export

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
FILES = {"keras": "m.keras", "tf_saved_model": "m", "onnx": "m.onnx", "litert": "m.tflite"}


def dated_table():
    frame, y = make_table()
    frame["day"] = pd.date_range("1969-10-01 07:00", periods=120, freq="49h")
    frame.loc[3, "day"] = pd.NaT
    return frame, y


@functools.cache
def pipeline(name):
    """A shared model, and rows for it with missing values and values that it has not seen."""
    if name in LAYERS:
        model = nntrf.adapt_pipeline([LAYERS[name]()], FRAME, Y, verbose=0)
        return model, (FRAME + 0.1).mask(np.eye(120, 4, dtype=bool))
    frame, y = dated_table()
    if name == "table":
        frame = frame.drop(columns="año/colour")
    layers = [nntrf.TableEncoder(categorical=["区"]), LAYERS["nntrf"](), LAYERS["pnn"]()]
    model = nntrf.adapt_pipeline(layers, frame, y, verbose=0)
    frame.loc[:2, "区"] = 77
    return model, frame


def load(path, format):
    """A function from a dict of inputs by name to the outputs."""
    if format == "keras":
        model = keras.saving.load_model(path)
        return lambda inputs: model.predict_on_batch(inputs.get("features", inputs))
    if format == "tf_saved_model":
        loaded = tf.saved_model.load(path)
        return lambda inputs: loaded.signatures["serving_default"](**inputs)["output_0"]
    if format == "onnx":
        session = onnxruntime.InferenceSession(path)
        return lambda inputs: session.run(None, inputs)[0]
    runner = Interpreter(model_path=str(path)).get_signature_runner("serving_default")
    return lambda inputs: runner(**inputs)["output_0"]


def decoded(values):
    values = np.asarray(values)
    return np.frompyfunc(bytes.decode, 1, 1)(values) if values.dtype == object else values


def skip_if_keras_lacks(format):
    if format == "litert":
        skip_on_older_keras("needs Keras's LiteRT export")


def written(model, format, folder):
    path = folder / FILES[format]
    if format == "keras":
        model.save(path)
    else:
        allowed = {"keep_rows": True} if hasattr(model, "embed") else {}
        model.export(str(path), format, verbose=False, **allowed)
    return path


def named_inputs(frame, model, format):
    inputs = nntrf.to_inputs(frame, model, format=None if format == "keras" else format)
    return inputs if isinstance(inputs, dict) else {"features": inputs}


@functools.cache
def loaded_pipeline(name):
    """As `pipeline`, but through a `.keras` file, which is what unpickling reads too."""
    model, frame = pipeline(name)
    return pickle.loads(pickle.dumps(model)), frame, model


# `test_contract.py` has every layer in a `.keras` file and in a SavedModel.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format"),
    [
        *itertools.product(LAYERS, ["onnx", "litert"]),
        *itertools.product(["stacked", "text table"], ["keras", "tf_saved_model"]),
        *itertools.product(["text table"], ["onnx", "litert"]),
        *(pytest.param("table", format, marks=pytest.mark.every_backend) for format in FILES),
    ],
)
def test_a_loaded_model_runs_or_is_refused(name, format, tmp_path):
    model, frame, fresh = loaded_pipeline(name)
    if format == "litert" and (not ON_TENSORFLOW or name == "text table"):
        with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow|Export a SavedModel"):
            written(model, format, tmp_path)
        assert not list(tmp_path.iterdir())
        return
    skip_if_keras_lacks(format)
    run = load(written(model, format, tmp_path), format)
    for rows in (frame[:1], frame):
        found = run(named_inputs(rows, model, format))
        close(found, fresh(rows), 2e-3 if name == "nonlinear" else 1e-4)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_a_searched_model_exports_in_every_format(tmp_path):
    space = nntrf.NNTrfHyperModel(size=2, iterations=10, sigmoid=False, decay=1, hidden_size=None)
    nntrf.NNTrfTuner(space, directory=tmp_path).search(FRAME, Y, verbose=0)
    (model,) = nntrf.NNTrfTuner(directory=tmp_path).get_best_models()
    for format in FILES:
        skip_if_keras_lacks(format)
        run = load(written(model, format, tmp_path), format)
        close(run(named_inputs(FRAME + 0.1, model, format)), model(FRAME + 0.1), 1e-4)


@pytest.mark.every_backend
@pytest.mark.parametrize("format", ["tf_saved_model", "onnx", *["litert"] * ON_TENSORFLOW])
@pytest.mark.slow
def test_the_embedding_and_novelty_are_served(format, tmp_path):
    skip_if_keras_lacks(format)
    model, frame = pipeline("table" if format == "litert" else "text table")
    path, names = tmp_path / FILES[format], ["scores", "embedding", "novelty"]
    model.export(path, format, verbose=False, outputs=names, keep_rows=True)
    inputs = nntrf.to_inputs(frame, model, format=format)
    if format == "onnx":
        found = dict(zip(names, onnxruntime.InferenceSession(path).run(names, inputs), strict=True))
    elif format == "litert":
        found = Interpreter(model_path=str(path)).get_signature_runner()(**inputs)
    else:
        served = tf.saved_model.load(path)
        found = served.serve(inputs)
    for name, expected in zip(names, (model, model.embed, model.novelty), strict=True):
        close(found[name], expected(frame), 5e-3)
    with pytest.raises(ValueError, match="`outputs`"):
        model.export(path, format, outputs=["labels"])


def test_a_file_that_differs_from_the_model_is_not_kept(tmp_path, monkeypatch):
    model = pipeline_of([LAYERS["nntrf"]()], FRAME, Y)
    write = onnx_export.write

    def of_other_weights(served, *arguments):
        kernel = model.reducer.kernel.numpy()
        model.reducer.kernel.assign(1.1 * kernel)
        write(served, *arguments)
        model.reducer.kernel.assign(kernel)

    monkeypatch.setattr(onnx_export, "write", of_other_weights)
    with pytest.raises(ValueError, match="does not match"):
        written(model, "onnx", tmp_path)
    assert not list(tmp_path.iterdir())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["keras", "tf_saved_model", "onnx"])
def test_a_full_disk_or_ctrl_c_keeps_the_earlier_file(format, tmp_path, monkeypatch):
    written(pipeline("pca")[0], format, tmp_path)
    before, (model, _) = contents(tmp_path), pipeline("nntrf")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.fsync", lambda file: signal.default_int_handler(signal.SIGINT, None))
        written(model, format, tmp_path)
    assert contents(tmp_path) == before
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises((OSError, tf.errors.OpError)):
            written(model, format, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["tf_saved_model", "onnx", "litert"])
@pytest.mark.slow
def test_a_plain_model_runs_batches_of_several_chunks(format, tmp_path):
    skip_if_keras_lacks(format)
    (x, y), queries = make_rows(3000), np.float32(make_rows(500, seed=1)[0])
    model = keras.Sequential([keras.Input((4,), name="features"), adapted(nntrf.KNNLayer(), x, y)])
    expected = model(queries)
    run = load(written(model, format, tmp_path), format)
    for count in (500, 7):
        close(run({"features": queries[:count]}), expected[:count])


@pytest.mark.tensorflow
@pytest.mark.parametrize("declared", [[], ["word"]])
def test_onnx_reads_text_as_keras_does(declared, tmp_path):
    known = ["red", "Blüe", "a.b (c)", "区", "x|y", "dark red", None]
    frame = pd.DataFrame({"word": known * 3 + ["rare"], "n": np.arange(22) / 2})
    encoder = nntrf.TableEncoder(categorical=declared, min_frequency=2)
    model = nntrf.adapt_pipeline([encoder], frame)
    words = [*known[:-1], "", " ", " RED\u00a0", "blu\u0308e", "aXb (c)", "x", "new", "red red"]
    inputs = {"word": np.array(words, object)[:, None], "n": np.ones((len(words), 1), "float32")}
    found = load(written(model, "onnx", tmp_path), "onnx")(inputs)
    close(found, model(pd.DataFrame({"word": words, "n": 1.0})))


@pytest.mark.slow
def test_labels_and_names_travel_with_the_file(tmp_path):
    model, frame = pipeline("table")
    expected = {
        "inputs": ["Age", "net_income", "class_", "column_3", "day"],
        "columns": list(frame),
        "classes": ["no", "yes"],
    }
    served = tf.saved_model.load(written(model, "tf_saved_model", tmp_path))
    found = served.signatures["metadata"]()
    assert {key: decoded(value).tolist() for key, value in found.items()} == expected
    assert set(served.signatures) == {"serve", "serving_default", "metadata"}
    session = onnxruntime.InferenceSession(written(model, "onnx", tmp_path))
    found = session.get_modelmeta().custom_metadata_map
    assert {key: json.loads(value) for key, value in found.items()} == expected


@pytest.mark.tensorflow
@pytest.mark.slow
def test_what_would_be_wrong_or_unreadable_is_refused(tmp_path):
    model, _ = pipeline("nntrf")
    with pytest.raises(ValueError, match="Save it as `.keras`"):
        model.save(tmp_path / "m.h5")
    (path := tmp_path / "m.tflite").write_text("earlier")
    skip_if_keras_lacks("litert")
    # Half precision cannot hold these columns' means.
    far_out = pipeline_of([LAYERS["nntrf"](), LAYERS["pnn"]()], FRAME + 3000, Y)
    half = {"supported_types": [tf.float16]}
    with pytest.raises(ValueError, match="does not match.*without `target_spec`, `optimizations`"):
        far_out.export(path, "litert", target_spec=half, optimizations=[tf.lite.Optimize.DEFAULT])
    double = nntrf.adapt_pipeline([nntrf.PCALayer(dtype="float64")], FRAME)
    for refused in (double, pipeline_of([LAYERS["nntrf"]()], FRAME + 1e6, Y)):
        with pytest.raises(ValueError, match="LiteRT lacks"):
            refused.export(path, "litert")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
def test_a_saved_model_from_jax_is_for_processors_and_gpus(tmp_path):
    pipeline_of([LAYERS["nntrf"](), LAYERS["mlp"]()], FRAME, Y).export(tmp_path / "served")
    graph = tf.saved_model.load(tmp_path / "served").serve.concrete_functions[0].graph
    functions = graph.as_graph_def().library.function
    nodes = [*graph.as_graph_def().node, *(node for f in functions for node in f.node_def)]
    platforms = {tuple(n.attr["platforms"].list.s) for n in nodes if n.op == "XlaCallModule"}
    assert platforms == {(b"CPU", b"CUDA")}

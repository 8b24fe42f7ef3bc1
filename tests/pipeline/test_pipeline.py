import collections
import pickle

import keras
import keras_tuner
import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf
from helpers import (
    LETTERED,
    Batches,
    adapted,
    close,
    make_rows,
    make_table,
    quick_layer,
    run_python,
)
from searches import SMALL

import keras_nntrf as nntrf
from keras_nntrf.data import table, targets

X, Y = make_rows()
FRAME, LABELS = make_table()


def pair():
    return [nntrf.NNTrfLayer(2, seed=0), nntrf.KNNLayer(3)]


def pipeline(layers, x=X, y=Y, **kwargs):
    return nntrf.adapt_pipeline(layers, x, y, verbose=0, **kwargs)


@pytest.mark.every_backend
def test_adapts_each_layer_on_the_one_before():
    weights, history = Y + 1.0, keras.callbacks.History()
    reducer, knn = pair()
    z = adapted(reducer, X, Y, sample_weight=weights)(X)
    expected = adapted(knn, z, Y, sample_weight=weights)(z)
    layers = pair()
    model = pipeline(layers, sample_weight=weights, callbacks=[history])
    assert [tensor.name for tensor in model.inputs] == ["features"]
    assert model.layers[1:] == layers
    assert history.epoch
    close(model.predict(X, verbose=0), expected)
    close(model.predict({"features": X}, verbose=0), expected)
    data = tf.data.Dataset.from_tensor_slices((X, Y, weights))
    close(pipeline(pair(), data.batch(40).repeat(), None, steps=3)(X), expected)
    close(next(iter(data.map(model).batch(120)))[0], expected)
    close(next(iter(data.batch(120).map(model)))[0], expected)


@pytest.mark.every_backend
def test_frames_are_taken_by_name():
    frame = pd.DataFrame(X, columns=list("dcba"))
    model, shuffled = pipeline(pair(), frame), frame[list("abcd")].assign(note="text")
    close(nntrf.to_inputs(shuffled, model), X)
    close(nntrf.to_inputs(pl.from_pandas(shuffled), keras.Sequential(model.layers)), X)
    close(model.predict(shuffled, verbose=0), model(X))
    with pytest.raises(ValueError, match="missing: 'a'"):
        nntrf.to_inputs(frame.drop(columns="a"), model)


def test_a_failure_leaves_every_layer_as_it_was():
    layers = pair()
    model = keras.Sequential([keras.Input((4,)), *pipeline(layers).pipeline_steps()])
    before = model.get_weights()
    with pytest.raises(ValueError, match="adapt a new KNNLayer"):
        pipeline(layers, X[:60] + 1, Y[:60])
    np.testing.assert_equal(model.get_weights(), before)
    fresh = nntrf.NNTrfLayer(2)
    with pytest.raises(ValueError, match="`k` is 999"):
        pipeline([fresh, nntrf.KNNLayer(999)])
    assert not fresh.built


def test_bad_layers():
    knn = nntrf.KNNLayer()
    cases = {
        "at least one": [],
        "keras_nntrf or Keras": [np.tanh],
        "only be the first": [knn, nntrf.TableEncoder()],
        "twice": [knn, knn],
    }
    for message, layers in cases.items():
        with pytest.raises(ValueError, match=message):
            pipeline(layers)


@pytest.mark.tensorflow
def test_onnx_export_of_a_numeric_pipeline(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = pipeline(pair())
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    close(session.run(None, {"features": np.float32(X)})[0], model(X))


@pytest.fixture(scope="module")
def model():
    return pipeline([nntrf.TableEncoder(categorical=["区"]), *pair()], FRAME, LABELS)


@pytest.mark.tensorflow
@pytest.mark.slow
def test_a_table_pipeline_in_every_form(model):
    expected = model.layers[-1](model.layers[-2](model.layers[-3](FRAME)))
    assert (model.layers[-1].decode(expected) == LABELS).mean() > 0.9
    inputs = nntrf.to_inputs(FRAME.iloc[:, ::-1], model)
    assert list(inputs) == ["Age", "ano_colour", "net_income", "class_", "column_4"]
    for given in (inputs, FRAME):
        close(model.predict(given, verbose=0), expected)
        close(model(given), expected)
    for columns in (inputs, FRAME.fillna({"año/colour": ""}).to_dict("list")):
        data = tf.data.Dataset.from_tensor_slices((columns, LABELS)).batch(120)
        close(next(iter(data.map(model)))[0], expected)
        close(model.predict(data.map(lambda x, _: nntrf.to_inputs(x, model)), verbose=0), expected)
    close(pickle.loads(pickle.dumps(model))(FRAME), expected)


@pytest.mark.tensorflow
def test_a_table_pipeline_is_part_of_a_larger_model(model):
    larger = keras.Model(model.input, keras.layers.Dense(2, "softmax")(model.layers[-2].output))
    larger.compile("adam", "sparse_categorical_crossentropy")
    inputs = nntrf.to_inputs(FRAME, larger)
    losses = larger.fit(inputs, (LABELS == "yes") * 1, epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]


@pytest.mark.tensorflow
@pytest.mark.subprocess
def test_a_table_pipeline_saves_and_serves_in_a_fresh_process(model, tmp_path):
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "served", verbose=False)
    code = """
        import sys
        import numpy as np, tensorflow as tf
        serve = tf.saved_model.load("served").signatures["serving_default"]
        (served,) = serve(
            Age=[[70.0], [20.0]],
            ano_colour=[["blüe"], [""]],
            net_income=[[np.nan], [2500.0]],
            class_=[[1.0], [0.0]],
            column_4=[[10.0], [99.0]],
        ).values()
        assert "keras_nntrf" not in sys.modules
        import keras, keras_nntrf
        loaded = keras.saving.load_model("model.keras")
        np.testing.assert_allclose(loaded(ROWS), served, atol=1e-5)
        np.save("served.npy", served)
    """
    rows = {
        "Age": [70, 20],
        "año/colour": ["blüe", None],
        "net income": [None, 2500],
        "class": [True, False],
        "区": [10, 99],
    }
    run_python(code.replace("ROWS", repr(rows)), cwd=tmp_path)
    close(np.load(tmp_path / "served.npy"), model(rows))


@pytest.mark.tensorflow
@pytest.mark.parametrize("kind", ["openvino", "litert"])
def test_formats_without_lookups_are_refused(model, kind, tmp_path):
    with pytest.raises(ValueError, match="cannot hold"):
        model.export(tmp_path / "model", format=kind)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.tensorflow
def test_columns_named_like_keras_arguments(tmp_path):
    names = ["class_name", "config", "self", "inputs", "name", "training", "mask", "None", "nntrf"]
    frame = pd.DataFrame(np.hstack([X, X, X])[:, :9], columns=names)
    layers = [nntrf.TableEncoder(), nntrf.KNNLayer(name="nntrf_knn")]
    model = pickle.loads(pickle.dumps(pipeline(layers, frame)))
    model.export(tmp_path, verbose=False)
    serve = tf.saved_model.load(tmp_path).signatures["serving_default"]
    close(next(iter(serve(**nntrf.to_inputs(frame, model)).values())), model(frame))


@pytest.mark.every_backend
@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="text enters the graph here")
def test_text_is_looked_up_before_the_graph():
    encoder, reducer, knn = steps = [nntrf.TableEncoder(), *pair()]
    model = pipeline(steps, FRAME, LABELS)
    close(model.predict(FRAME.iloc[:, ::-1], verbose=0), knn(reducer(encoder(FRAME))))
    with pytest.raises(ValueError, match="TensorFlow backend only"):
        model.evaluate(FRAME, LABELS)


def test_a_task_that_one_layer_names_holds_for_all():
    layers = [nntrf.NNTrfLayer(2, task="regression"), nntrf.KNNLayer()]
    assert pipeline(layers).output_shape == (None, 1)


@pytest.mark.every_backend
def test_evaluate_and_build_mlp_go_by_name_too():
    frame = pd.DataFrame(X, columns=list("dcba"))
    model, mlp, shuffled = (
        pipeline(pair(), frame),
        nntrf.build_mlp(4, 3, size=2),
        frame[list("abcd")],
    )
    model.compile(loss="sparse_categorical_crossentropy")
    close(model.evaluate(shuffled, Y, verbose=0), model.evaluate(X, Y, verbose=0))
    assert model(model.inputs).shape == (None, 3)
    nntrf.fit_with_restarts(mlp, frame, Y, iterations=1, verbose=0)
    close(nntrf.to_inputs(shuffled, mlp), X)
    with pytest.warns(UserWarning, match="taken by position"):
        nntrf.to_inputs(frame, pipeline(pair(), {"features": X}))


@pytest.mark.tensorflow
def test_a_layer_after_the_encoder_points_to_it(model):
    with pytest.raises(ValueError, match="Apply that encoder first"):
        model.layers[-2](FRAME)


def test_a_layer_named_like_an_input_is_refused_before_anything_changes(rows):
    x, y = rows
    layer = adapted(nntrf.PCALayer(2, name="features"), x)
    before = layer.get_weights()
    with pytest.raises(ValueError, match="inputs named 'features'"):
        nntrf.adapt_pipeline([layer], x**2)
    np.testing.assert_equal(layer.get_weights(), before)
    layers, history = [nntrf.TableEncoder(), nntrf.NNTrfLayer(name="a")], keras.callbacks.History()
    with pytest.raises(ValueError, match="inputs named 'a'"):
        nntrf.adapt_pipeline(layers, {"a": x[:, 0]}, y, callbacks=[history])
    assert not history.history
    assert not layers[0].built


def test_a_search_takes_columns_named_like_its_layers(rows):
    x, y = rows
    table = {"knn": x[:, 0], "nntrf": x[:, 1]}
    small = {"size": 2, "iterations": 9, "decay": 1, "hidden_size": None}
    tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(**small, encoder=nntrf.TableEncoder()))
    tuner.search(table, y, verbose=0)
    assert np.mean(np.asarray(tuner.get_best_models()[0](table)).argmax(axis=1) == y) > 0.8


@pytest.mark.every_backend
@pytest.mark.slow
def test_every_method_takes_columns_by_name():
    space, hp = nntrf.NNTrfHyperModel(**SMALL), keras_tuner.HyperParameters()
    space.fit(hp, trial := space.build(hp), LETTERED, Y)
    backwards = LETTERED.iloc[:, ::-1]
    for model in (trial, trial.pipeline):
        model.compile("sgd", "sparse_categorical_crossentropy")
        expected = model.evaluate(X, Y, verbose=0)
        close(model.evaluate(backwards, Y, verbose=0), expected)
        model.reset_metrics()
        close(model.test_on_batch(backwards, Y), expected)
        close(model.predict_on_batch(backwards), model(X))
    close(model.predict(Batches(lambda rows: backwards[rows]), verbose=0), model(X))
    history = model.fit(backwards, Y, validation_data=(backwards, Y), verbose=0).history
    close([*history["loss"], *history["val_loss"]], [expected] * 2)


def test_labels_are_read_once_and_no_layer_reads_its_rows_again(monkeypatch):
    counts = collections.Counter()
    for module, name in ((targets, "read_labels"), (table, "_read_array")):
        original = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, name=name, read=original: counts.update([name]) or read(*a)
        )
    pipeline([nntrf.PCALayer(3), quick_layer(), nntrf.KNNLayer()])
    assert counts == {"read_labels": 1, "_read_array": 1}


def test_an_unknown_keyword_is_named():
    with pytest.raises(TypeError, match="'epochs'"):
        pipeline(pair(), epochs=3)

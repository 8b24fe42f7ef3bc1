"""Fine-tuning, and Keras's own layers in a pipeline."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import (
    FRAME,
    LAYERS,
    X,
    Y,
    adapted,
    close,
    make_rows,
    make_table,
    skip_on_older_keras,
    wrap,
)

import keras_nntrf as nntrf
from keras_nntrf.backend import to_numpy

TEXTS = [f"{who} {what} my card" for who in ("I", "we", "they") for what in ("lost", "found")] * 5
TOPICS = ["loss", "find"] * 15


@pytest.mark.every_backend
@pytest.mark.parametrize("name", ["nntrf", "nntrf_rescaled", "nntrf_wide"])
@pytest.mark.slow
def test_a_trainable_copy_starts_equal_trains_and_saves(name, tmp_path):
    frozen, incomplete = adapted(LAYERS[name](), FRAME, Y), np.where(np.eye(120, 4), np.nan, X)
    layer, before = frozen.to_trainable(), np.asarray(frozen(incomplete))
    close(layer(incomplete), before)
    close(layer(FRAME.iloc[:, ::-1]), frozen(X))
    model = wrap(layer, keras.layers.Dense(3, "softmax"))
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    model.fit(incomplete, Y, verbose=0)
    assert np.abs(to_numpy(layer(incomplete)) - before).max() > 0.01
    close(frozen(incomplete), before, 0)
    close(layer.mean, frozen.mean, 0)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert [weight.name for weight in loaded.layers[0].trainable_weights] == ["bias", "kernel"]
    if keras.backend.backend() == "torch":
        return  # where Keras's own SavedModel export needs a further package
    loaded.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    close(served.serve(np.float32(incomplete)), model(incomplete), 1e-4)


def test_trainable_true_points_to_the_copy(recwarn):
    nntrf.NNTrfLayer.from_config(nntrf.NNTrfLayer().get_config())
    assert not [found for found in recwarn if "trainable" in str(found.message)]
    with pytest.warns(UserWarning, match="to_trainable"):
        nntrf.NNTrfLayer(trainable=True)


def test_setting_trainable_warns_unless_a_parent_passes_it_down(tmp_path, recwarn):
    layer = adapted(nntrf.PCALayer(2), X)
    model = keras.Sequential([keras.Input((4,)), layer])
    model.trainable = False
    model.trainable = True
    model.save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras")
    assert layer.trainable and not [found for found in recwarn if "trainable" in str(found.message)]
    with pytest.warns(UserWarning, match="to_trainable"):
        layer.trainable = True


def test_repr_shows_changed_settings_and_the_state():
    layer = nntrf.NNTrfLayer(2, seed=0, name="z")
    assert repr(layer) == "<NNTrfLayer(size=2, seed=0) name=z, not adapted>"
    assert repr(adapted(layer, X, Y)).endswith("name=z, adapted: 4 columns to 2>")
    assert all(type(make()).__name__ in repr(make()) for make in LAYERS.values())


@pytest.mark.tensorflow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.slow
def test_raw_text_goes_to_a_served_classifier(sparse, tmp_path):
    words = keras.layers.TextVectorization(
        output_mode="count" if sparse else "tf_idf", sparse=sparse
    )
    layers = [words, nntrf.NNTrfLayer(2, seed=0), nntrf.KNNLayer()]
    model = nntrf.adapt_pipeline(layers, pd.Series(TEXTS), TOPICS, verbose=0)
    new = ["Lost it!", "found a card"]
    assert layers[-1].decode(model.predict(new, verbose=0)).tolist() == ["loss", "find"]
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    close(served.serve([[text] for text in new]), model(new))
    with pytest.raises(ValueError, match="Export a SavedModel"):
        model.export(tmp_path / "m.onnx", "onnx")
    if not sparse:
        skip_on_older_keras("Keras cannot load its own TF-IDF layer")
    model.save(tmp_path / "m.keras")
    close(keras.saving.load_model(tmp_path / "m.keras")(np.array(new)), model(new))


@pytest.mark.tensorflow
def test_a_feature_space_comes_first(tmp_path, capsys):
    frame, y = make_table()
    frame = frame.rename(columns={"año/colour": "colour"})
    space = keras.utils.FeatureSpace({"Age": "float_normalized", "colour": "string_categorical"})
    layers = [space, nntrf.NNTrfLayer(2, seed=0), nntrf.KNNLayer()]
    model = nntrf.adapt_pipeline(layers, frame, y, verbose=0)
    assert np.mean(layers[-1].decode(model.predict(frame, verbose=0)) == y) > 0.95
    assert not capsys.readouterr().out
    model.save(tmp_path / "m.keras")
    close(keras.saving.load_model(tmp_path / "m.keras")(frame.iloc[:, ::-1]), model(frame))


@pytest.mark.every_backend
def test_normalization_is_adapted_and_a_frame_keeps_its_names(tmp_path):
    layers = [keras.layers.Normalization(), nntrf.PCALayer(2, standardize=False)]
    model = nntrf.adapt_pipeline(layers, FRAME)
    model.save(tmp_path / "m.keras")
    found = keras.saving.load_model(tmp_path / "m.keras").predict(FRAME.iloc[:, ::-1], verbose=0)
    close(found, adapted(nntrf.PCALayer(2), X)(X), 1e-3)


@pytest.mark.every_backend
def test_given_statistics_stay():
    layers = [nntrf.PCALayer(2), keras.layers.Normalization(mean=1, variance=4)]
    close(nntrf.adapt_pipeline(layers, X)(X), (layers[0](X) - 1) / 2)


@pytest.mark.every_backend
def test_a_backbone_takes_images(rng):
    images = (
        rng.integers(100, size=(120, 4, 4, 3), dtype="uint8")
        + 50 * np.uint8(Y)[:, None, None, None]
    )
    pooling = [keras.layers.Dropout(0.5), keras.layers.GlobalAveragePooling2D()]
    backbone = keras.Sequential([keras.Input((4, 4, 3)), *pooling])
    layers = [keras.layers.Rescaling(1 / 255), backbone, LAYERS["nntrf"](), nntrf.KNNLayer()]
    model = nntrf.adapt_pipeline(layers, images, Y, verbose=0)
    assert np.mean(layers[-1].decode(model.predict(images, verbose=0)) == Y) > 0.95


def test_a_failure_leaves_keras_layers_unadapted():
    scaling = keras.layers.Normalization()
    with pytest.raises(ValueError, match="one class"):
        nntrf.adapt_pipeline([scaling, nntrf.KNNLayer()], X, 0 * Y)
    with pytest.raises(ValueError, match="missing value"):
        nntrf.adapt_pipeline([scaling, nntrf.KNNLayer()], np.where(np.eye(120, 4), np.nan, X), Y)
    assert not scaling.built


@pytest.mark.tensorflow
def test_word_numbers_are_refused():
    with pytest.raises(ValueError, match="word numbers"):
        nntrf.adapt_pipeline([keras.layers.TextVectorization(), nntrf.NNTrfLayer()], TEXTS, TOPICS)


@pytest.mark.every_backend
@pytest.mark.parametrize("width", [3, 30])
def test_knn_gives_the_same_by_tree_and_in_a_graph_despite_ties(width, rng):
    x, y = rng.integers(3, size=(700, width)).astype("float32"), rng.integers(3, size=700)
    knn = adapted(nntrf.KNNLayer(4), x[:400], y[:400])
    stored, labels = (
        np.round(knn.rows.numpy() + knn.mean.numpy()),
        knn.row_targets.numpy().astype(int),
    )
    squares = ((x[400:, None] - stored) ** 2).sum(axis=2)
    expected = np.eye(3)[labels[np.argsort(squares, kind="stable")[:, :4]]].mean(axis=1)
    close(knn(x[400:]), expected)
    close(knn(x[400:450]), expected[:50])
    close(keras.Sequential([keras.Input((width,)), knn]).predict(x[400:], verbose=0), expected)


@pytest.mark.every_backend
@pytest.mark.slow
def test_a_wide_table_acts_as_a_functional_model(rng, tmp_path):
    frame = pd.DataFrame(np.hstack([make_rows()[0], rng.normal(size=(120, 300))]))
    layers = [nntrf.TableEncoder(), nntrf.PCALayer(2), nntrf.PNNLayer()]
    model = nntrf.adapt_pipeline(layers, frame, Y)
    expected = layers[2](layers[1](layers[0](frame)))
    model.save(tmp_path / "m.keras")
    for copy in (keras.saving.load_model(tmp_path / "m.keras"), pickle.loads(pickle.dumps(model))):
        close(copy(frame), expected)
        close(copy.predict(frame.iloc[:, ::-1], verbose=0), expected, 1e-4)
    assert (len(model.inputs), model.output_shape, model.layers) == (304, (None, 3), layers)
    model.compile(loss="sparse_categorical_crossentropy")
    loss = keras.losses.SparseCategoricalCrossentropy()(Y, expected)
    close(model.evaluate(frame.iloc[:, ::-1], Y, batch_size=120, verbose=0), loss, 1e-4)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    close(served.serve(nntrf.to_inputs(frame, model)), expected, 1e-4)

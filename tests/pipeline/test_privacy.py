"""Training rows and rare cells leave only on request. The tests search the files' bytes."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import LAYERS, X, Y, bytes_in, pipeline_of, skip_on_older_keras

import keras_nntrf as nntrf
from keras_nntrf.methods import novelty

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
FORMATS = {"tf_saved_model": "m", "onnx": "m.onnx"}
FORMATS |= {"litert": "m.tflite"} if ON_TENSORFLOW else {}


def share_found(rows, content):
    return np.mean([value.tobytes() in content for value in np.float32(rows).ravel()])


@pytest.fixture(scope="module")
def automatic():
    return nntrf.auto_pipeline(X, Y, seed=0, verbose=0)


@pytest.mark.parametrize("output", ["scores", "embedding", "novelty"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_automatic_model_is_refused(automatic, output, is_loaded, tmp_path):
    model = pickle.loads(pickle.dumps(automatic)) if is_loaded else automatic
    with pytest.raises(ValueError, match=r"`keep_rows=True`.*keep_rows=False"):
        model.export(tmp_path / "m", outputs=[output])
    assert not list(tmp_path.iterdir())


@pytest.mark.also_on_jax
def test_on_request_the_file_has_them(automatic, tmp_path):
    automatic.export(tmp_path / "m", keep_rows=True, verbose=False)
    assert share_found(automatic.predictor.rows.numpy(), bytes_in(tmp_path)) > 0.9


@pytest.mark.parametrize("format", FORMATS)
def test_a_users_knn_gives_its_rows_with_the_scores_only(format, tmp_path):
    if format == "litert":
        skip_on_older_keras("needs Keras's LiteRT export")
    model = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer("auto")], X, Y)
    model, path = pickle.loads(pickle.dumps(model)), tmp_path / FORMATS[format]
    model.export(path, format, verbose=False, outputs=["embedding"])
    assert share_found(model.predictor.rows.numpy(), bytes_in(tmp_path)) < 0.05
    with pytest.raises(ValueError, match="behind `novelty`"):
        model.export(path, format, outputs=["scores", "novelty"])
    model.export(path, format, verbose=False)
    assert share_found(model.predictor.rows.numpy(), bytes_in(tmp_path)) > 0.9


@pytest.mark.parametrize("name", ["nonlinear", "kernel_ridge"])
def test_kernel_layers_are_refused(name, tmp_path):
    with pytest.raises(ValueError, match="would hold training rows"):
        pipeline_of([LAYERS[name]()], X, Y).export(tmp_path / "m")


@pytest.mark.usefixtures("quick_members")
def test_the_report_counts_the_rows(capsys):
    nntrf.auto_pipeline(X, Y, sample_weight=np.arange(120) >= 20)
    assert "holds all 100 training rows" in capsys.readouterr().out


SECRETS = ["zoltan", "quokka", "555-7731", "xerxes", "ulterior"]


def planted(rng, with_words):
    """A frame whose secrets have four rows, or eight rows of one household."""
    households = np.arange(320) // 8
    x = pd.DataFrame({"town": rng.choice(["Aarau", "Bern"], 320), "pay": rng.normal(5e4, 9e3, 320)})
    x["height"] = rng.normal(170, 9, 320).round(1).astype(str)
    x.loc[[0, 50, 100, 150], "town"], x.loc[8:15, "town"] = "zoltan", "xerxes"
    x.loc[[1, 51], "height"] = "ring 555-7731 x"
    if with_words:
        x["remark"] = [" ".join(rng.choice(list("abcdefghij"), 5)) for _ in range(320)]
        x.loc[[2, 52, 102, 152], "remark"] += " quokka"
        x.loc[16:23, "remark"] += " ulterior"
    return x, x.pay > 5e4, households


@pytest.mark.slow
@pytest.mark.parametrize("with_words", [False, *[True] * ON_TENSORFLOW])
def test_a_model_without_rows_has_no_rare_cell_in_any_file(with_words, rng, tmp_path, capsys):
    x, y, households = planted(rng, with_words)
    model = nntrf.auto_pipeline(x, y, keep_rows=False, groups=households, seed=0)
    assert "holds no training rows" in capsys.readouterr().out
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    (tmp_path / "m.pickle").write_bytes(pickle.dumps(model))
    for format in ["tf_saved_model", *["onnx"] * (not with_words)]:
        outputs = ["scores", "embedding", "novelty"]
        model.export(tmp_path / FORMATS[format], format, verbose=False, outputs=outputs)
    content = bytes_in(tmp_path)
    assert b"Aarau" in content
    assert [secret for secret in SECRETS if secret.encode() in content] == []
    assert share_found(x.pay, content) < 0.02
    assert model(x[1:2]).shape == (1, 2)  # though its note is not known

    updated = nntrf.auto_pipeline(x, y, align_to=model, verbose=0)
    assert not any(layer.holds_rows for layer in updated.pipeline_steps())
    assert {"town=xerxes", "town=zoltan"} & set(updated.encoder.output_names) == {"town=xerxes"}


def test_each_mean_behind_novelty_mixes_five_groups(rng):
    groups = rng.integers(60, size=500)
    points = rng.normal(size=(60, 3))[groups] + 0.01 * rng.normal(size=(500, 3))
    labels = np.where(groups < 3, 2, groups % 2)
    centers = novelty._near_rows(points, labels, groups, 5)
    assert len(centers) >= 6
    assert min(len(set(groups[members])) for members, _ in centers) >= 5


def test_the_groups_reach_those_means(rng):
    groups = np.arange(400) // 20
    x = rng.normal(size=(20, 4))[groups] + 1e-3 * rng.normal(size=(400, 4))
    model = pipeline_of([LAYERS["nntrf"]()], x, groups % 2, groups=groups)
    assert len(model.require_novelty().centers.numpy()) <= 4

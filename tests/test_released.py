"""What earlier releases stored still opens, and gives the outputs that it gave then."""

import pickle
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, adapted, close

import keras_nntrf as nntrf
from keras_nntrf.pipeline import steps_of

RELEASES = sorted(path.parent for path in ROOT.glob("tests/released/*/expected.npz"))
MODELS = [path for release in RELEASES for path in sorted(release.glob("*.keras"))]
NAMES = ["a", "año", "c/d", "e"]


def saved(release):
    with np.load(release / "expected.npz") as file:
        return dict(file)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_models(path):
    expected = saved(path.parent)
    if path.stem == "table_pipeline" and keras.backend.backend() != "tensorflow":
        pytest.skip("text needs the TensorFlow backend")
    model = keras.saving.load_model(path)
    is_table = path.stem == "table_pipeline"
    inputs = pd.read_json(path.with_name("table.json")) if is_table else expected["x"]
    close(model(inputs), expected[path.stem], 1e-4)
    if isinstance(model, keras.Sequential):
        (layer,) = model.layers
        close(layer(pd.DataFrame(inputs, columns=NAMES)[NAMES[::-1]]), expected[path.stem], 1e-4)
        if record := getattr(layer, "training_result", None):
            assert record.losses[record.best_restart] == record.loss_curves[record.best_restart][-1]
        if hasattr(layer, "decode"):
            assert layer.classes.tolist() == ["a", "b", "ñ"]


@pytest.mark.tensorflow
def test_every_layer_has_a_sample():
    exported = [getattr(nntrf, name) for name in nntrf.__all__]
    layers = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, keras.Layer)}
    found = {type(step) for path in MODELS for step in steps_of(keras.saving.load_model(path))}
    assert found == layers


def test_the_pickled_transformer(release):
    expected = saved(release)
    transformer = pickle.loads((release / "transformer.pickle").read_bytes())
    close(
        transformer.transform(pd.DataFrame(expected["x"], columns=NAMES)), expected["transformer"]
    )
    close(transformer.layer_(expected["x"]), expected["transformer"], 1e-4)
    assert transformer.get_params()["iterations"] == 10


def test_the_search_opens_and_goes_on(release):
    expected = saved(release)
    results = pd.read_csv(release / "search_results.csv", dtype={"trial_id": str})
    tuner = nntrf.NNTrfTuner(directory=release, project_name="search")
    for name in ("trial_id", "size", "k", "knn_score"):
        assert tuner.results()[name].tolist() == pytest.approx(results[name].tolist())
    close(tuner.get_best_models()[0](expected["x"]), expected["search"], 1e-4)

    begun = []
    tuner.on_trial_begin = lambda trial: begun.append(trial.trial_id)
    tuner.search(expected["x"], expected["labels"], class_weight={"ñ": 2}, verbose=0)
    assert sorted([*begun, *results.trial_id]) == sorted(tuner.results().trial_id)
    assert (len(begun), len(results)) == (6, 6)


def test_the_backup_resumes(release):
    expected, history = saved(release), keras.callbacks.History()
    layer = nntrf.NNTrfLayer(2, iterations=8, restarts=2, seed=0)
    keywords = {"backup_dir": release / "backup", "callbacks": [history]}
    adapted(layer, expected["x"], expected["labels"], **keywords)
    assert history.epoch == [4, 5, 6, 7]
    close(layer(expected["x"]), expected["backup"], 5e-3)

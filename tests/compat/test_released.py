"""What earlier releases stored still opens, and gives the outputs that it gave then."""

import json
import pickle
import shutil
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, adapted, close, pipeline_of, skip_on_older_keras

import keras_nntrf as nntrf
from keras_nntrf.data import backup
from keras_nntrf.methods.network.training import Training

RELEASES = sorted(path.parent for path in ROOT.glob("tests/released/*/expected.npz"))
MODELS = [path for release in RELEASES for path in sorted(release.glob("*.keras"))]
NAMES = ["a", "año", "c/d", "e"]


def skip_if_keras_is_older(name):
    if name.startswith("build_mlp"):
        skip_on_older_keras("Keras cannot read the Dense layers that a later Keras has saved")


def saved(release):
    with np.load(release / "expected.npz") as file:
        return dict(file)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


@pytest.mark.every_backend
@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_models(path):
    expected = saved(path.parent)
    is_table = path.stem.endswith("table_pipeline")
    skip_if_keras_is_older(path.stem)
    model = keras.saving.load_model(path)
    table = path.with_name(path.stem.replace("_pipeline", ".json"))
    inputs = pd.read_json(table) if is_table else expected["x"]
    close(model(inputs), expected[path.stem], 1e-4)
    if isinstance(model, keras.Sequential):
        (layer,) = model.layers
        close(layer(pd.DataFrame(inputs, columns=NAMES)[NAMES[::-1]]), expected[path.stem], 1e-4)
        record = getattr(layer, "training_result", None)
        if record and record.epoch_length is None:  # the others keep their best epoch
            assert record.losses[record.best_restart] == record.loss_curves[record.best_restart][-1]
        if hasattr(layer, "decode"):
            assert layer.classes.tolist() == ["a", "b", "ñ"]


@pytest.mark.tensorflow
def test_every_layer_has_a_sample():
    exported = [getattr(nntrf, name) for name in nntrf.__all__]
    layers = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, keras.Layer)}
    configs = "".join(zipfile.Path(path, "config.json").read_text("utf-8") for path in MODELS)
    assert all(f'"class_name": "{kind.__name__}"' in configs for kind in layers)


def test_the_pickled_transformer(release):
    expected = saved(release)
    transformer = pickle.loads((release / "transformer.pickle").read_bytes())
    close(
        transformer.transform(pd.DataFrame(expected["x"], columns=NAMES)), expected["transformer"]
    )
    close(transformer.layer_(expected["x"]), expected["transformer"], 1e-4)
    assert transformer.get_params()["iterations"] == 10


def test_the_pickled_nonlinear_transformer():
    folder = ROOT / "tests/released/0.2.0"
    expected, transformer = saved(folder), unpickled(folder, "nonlinear_transformer")
    found = transformer.transform(pd.DataFrame(expected["x"], columns=NAMES))
    close(found, expected["nonlinear_transformer"], 1e-4)


@pytest.mark.slow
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


def starts_of(monkeypatch):
    """The weights at which each later training's runs are set to begin."""
    seen, start_from = [], Training.start_from
    monkeypatch.setattr(
        Training, "start_from", lambda self, starts: seen.append(starts) or start_from(self, starts)
    )
    return seen


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_backup_gives_the_starting_weights(release):
    expected, path = saved(release), release / "backup/nntrf_backup.npz"
    reached = np.load(path)["curves"].min()
    # One of today's format resumes, and so keeps the five iterations that it has.
    resumes = json.loads(str(np.load(path)["header"]))["format"] == backup.FORMAT
    layer = nntrf.NNTrfLayer(2, iterations=8, restarts=2, seed=0)
    adapted(layer, expected["x"], expected["labels"], backup_dir=path.parent)
    place = 5 if resumes else 0
    assert min(curve[place] for curve in layer.training_result.loss_curves) <= reached
    assert not path.exists()


def test_what_cannot_go_on_is_left_untouched(release):
    expected, before = saved(release), contents(release)
    x, y = expected["x"] + 1, expected["labels"]
    with pytest.raises(ValueError, match="other data"):
        layer = nntrf.NNTrfLayer(2, iterations=8, restarts=2, seed=0)
        adapted(layer, x, y, backup_dir=release / "backup")
    with pytest.raises(ValueError, match="other data"):
        nntrf.NNTrfTuner(directory=release, project_name="search").search(x, y, verbose=0)
    assert contents(release) == before


@pytest.fixture
def unfinished(tmp_path):
    """Pickles, and searches and backups that 0.1.0 left half done."""
    return shutil.copytree(ROOT / "tests/released/0.1.0/unfinished", tmp_path / "copy")


def unfinished_data(folder, name):
    expected = saved(folder)
    if name.startswith("table") or name == "pipeline":
        return pd.read_json(folder / "table.json"), expected["answers"]
    return expected["x"], expected["y"]


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["layer", "pipeline", "build_mlp"])
def test_pickled_layers_and_models(name, unfinished):
    skip_if_keras_is_older(name)
    x, _ = unfinished_data(unfinished, name)
    close(unpickled(unfinished, name)(x), saved(unfinished)[name], 1e-4)


def test_the_pickled_training_result(unfinished):
    result = unpickled(unfinished, "training_result")
    assert isinstance(result, nntrf.TrainingResult)
    close(result.losses, saved(unfinished)["training_result"], 0)


def test_the_pickled_hypermodel_searches_with_the_seed_it_drew(unfinished):
    tuner = nntrf.NNTrfTuner(unpickled(unfinished, "hypermodel"))
    tuner.search(*unfinished_data(unfinished, "hypermodel"), verbose=0)
    results = tuner.results().sort_values("trial_id")
    is_fixed = (results.decay != "auto").to_numpy()  # a new search chooses "auto" from the data
    assert is_fixed.sum() == 6
    close(results.knn_score[is_fixed], saved(unfinished)["hypermodel"][is_fixed])


@pytest.mark.parametrize("name", ["search", "table_search"])
def test_a_half_finished_default_search_goes_on(name, unfinished):
    tuner, begun = nntrf.NNTrfTuner(directory=unfinished, project_name=name), []
    earlier = tuner.results().set_index("trial_id").knn_score
    tuner.on_trial_begin = begun.append
    tuner.search(*unfinished_data(unfinished, name), verbose=0)
    whole = pd.read_csv(unfinished / f"{name}_results.csv", dtype={"trial_id": str})
    found, whole = (t.set_index("trial_id").sort_index() for t in (tuner.results(), whole))
    assert (len(begun), len(found)) == (36, 72)
    for setting in ("size", "iterations", "sigmoid", "decay"):
        assert found[setting].tolist() == whole[setting].tolist()
    close(found.knn_score[earlier.index], earlier, 0)
    assert found.knn_score.mean() > whole.knn_score.mean() - 0.03


@pytest.mark.parametrize("name", ["backup", "wide_backup", "table_backup"])
def test_a_pipelines_backup_gives_the_starting_weights(name, unfinished, monkeypatch):
    quick = {"iterations": 8, "restarts": 2, "decay": "auto", "seed": 0}
    wide = {"size": 1, "hidden_size": 5} if name == "wide_backup" else {"size": 2}
    layers = [nntrf.TableEncoder()] * (name == "table_backup") + [nntrf.NNTrfLayer(**wide, **quick)]
    (path,), starts = (unfinished / name).iterdir(), starts_of(monkeypatch)
    stored = np.load(path)["point"]
    pipeline_of(layers, *unfinished_data(unfinished, name), backup_dir=path.parent)
    assert any(np.array_equal(given, stored) for given in starts)


OLD_PATHS = """
    layers.auto_associative.AutoAssociativeLayer layers.knn.KNNLayer
    layers.genetic_selection.GeneticSelectionLayer layers.mlp.MLPLayer layers.pca.PCALayer
    layers.named_columns.NamedColumns layers.nntrf.NNTrfLayer layers.nonlinear.NonlinearLayer
    layers.pnn.PNNLayer layers.projection.TrainableProjection layers.rbf.RBFLayer
    layers.sensitivity_selection.SensitivitySelectionLayer layers.table_encoder.TableEncoder
    mlp.model_layers.Standardize pipeline.Pipeline training.model_layers.TwoClasses
    training.result.TrainingResult tuning.space.Space tuning.trial_model.TrialModel
    wide_pipeline.WidePipeline
"""


@pytest.mark.parametrize("path", OLD_PATHS.split())
def test_a_pickle_finds_what_a_release_had_at_a_path(path):
    module, name = f"keras_nntrf.{path}".rsplit(".", 1)
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name


@pytest.mark.parametrize("name", ["nonlinear", "knn", "pnn"])
def test_a_layer_that_lacks_todays_weights_is_not_adapted_again(name):
    folder = ROOT / "tests/released/0.2.0"
    expected, (layer,) = saved(folder), keras.saving.load_model(folder / f"{name}.keras").layers
    with pytest.raises(ValueError, match=f"adapt a new {type(layer).__name__}"):
        adapted(layer, expected["x"] + 5, expected["labels"])
    close(layer(expected["x"]), expected[name], 1e-4)


@pytest.mark.every_backend
@pytest.mark.parametrize("version", ["0.3.0", "0.4.0", "0.5.0"])
def test_a_model_answers_its_questions(version):
    folder = ROOT / "tests/released" / version
    expected, table = saved(folder), pd.read_json(folder / "published_table.json")
    model = keras.saving.load_model(folder / "published_table_pipeline.keras")
    close(model.novelty(table), expected["novelty"], 0.02)
    close(model.neighbors(table)[0], expected["neighbors"], 1e-3)
    close(model.reducer.class_importances, expected["class_importances"])
    if "drift" in expected:
        close(model.drift(table[:10]).distance.sort_index(), expected["drift"])
        assert (model.label_sets(table, 0.8) == expected["label_sets"]).mean() > 0.95
    if "places" in expected:
        close(model.embed(table), expected["embedding"], 1e-3)
        close(model.held_out_embedding, expected["places"])


@pytest.mark.parametrize("version", ["0.4.0", "0.5.0"])
def test_the_pickled_regressor(version):
    folder = ROOT / "tests/released" / version
    expected, regressor = saved(folder), unpickled(folder, "regressor")
    table = pd.read_json(folder / "table.json")
    close(regressor.predict(table), expected["regressor"], 1e-3)
    close(regressor.model_.interval(table), expected["interval"], 1e-3)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/released/0.4.0/readouts/*.keras")), ids=lambda path: path.stem
)
def test_a_predictor_that_reads_a_stacks_prediction_back(path):
    """These mix that prediction with their own, or correct it for repeated rows."""
    expected, model = saved(path.parent), keras.saving.load_model(path)
    x, weights = expected[f"{path.stem}_x"], model.predictor.weight_values()
    is_mixed = 0 < weights["readout_share"][0] < 1
    assert is_mixed if "mixed" in path.stem else weights["repeated_shares"].any()
    close(model(x), expected[path.stem], 1e-4)
    close(model.predict(x, batch_size=8, verbose=0), expected[path.stem], 1e-4)

"""A model's held-out predictions, their score, and how both are stored."""

import io
import pickle
import zipfile

import keras
import numpy as np
import pytest
from helpers import LAYERS, ROOT, X, Y, close, make_patients, make_rows, pipeline_of
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits, make_classification
from sklearn.metrics import accuracy_score, f1_score, r2_score
from sklearn.model_selection import KFold, TimeSeriesSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf

pytestmark = pytest.mark.filterwarnings("ignore:.*next to nothing")


def accuracy(model, x, y):
    return np.mean(model.predictor.decode(model(x)) == y)


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(1, 7))
def test_under_a_splitter_they_are_scikit_learns(seed, k):
    (x, y), cv = make_rows(60, seed), KFold(4, shuffle=True, random_state=seed)
    model = pipeline_of([nntrf.KNNLayer(k)], x, y, cv=cv)
    expected = cross_val_predict(KNeighborsClassifier(k), x, y, cv=cv, method="predict_proba")
    close(model.held_out_predictions, expected)
    assert model.held_out_score == pytest.approx(accuracy_score(y, expected.argmax(axis=1)))


@pytest.mark.parametrize(
    ("reducer", "predictor"),
    [
        ("nonlinear", "knn_auto"),
        ("nntrf", "knn"),
        ("nntrf", "mlp"),
        ("nntrf", "kernel_ridge"),
        ("pca", "rbf"),
        ("genetic", "pnn"),
        ("sensitivity", "knn_auto"),
    ],
)
@pytest.mark.slow
def test_the_score_is_that_on_new_rows(reducer, predictor):
    x, y = make_classification(2400, 50, n_informative=4, n_classes=3, random_state=0)
    model = pipeline_of([LAYERS[reducer](), LAYERS[predictor]()], x[:400], y[:400])
    assert not np.isnan(model.held_out_predictions).any()
    assert model.held_out_score == pytest.approx(accuracy(model, x[400:], y[400:]), abs=0.08)


def test_rows_keep_their_places_and_only_sample_weights_count():
    x, y = np.vstack([X, X[:30]]), np.append(Y, Y[:30])
    weights = np.arange(150) % 4 / 2
    steps = [LAYERS["nonlinear"](), nntrf.KNNLayer("auto")]
    model = pipeline_of(steps, x, y, sample_weight=weights)
    found, has_weight = model.held_out_predictions, weights > 0
    np.testing.assert_array_equal(np.isnan(found[:, 0]), ~has_weight)
    expected = accuracy_score(y, np.nan_to_num(found).argmax(axis=1), sample_weight=weights)
    assert model.held_out_score == pytest.approx(expected) and expected > 0.7
    model = pipeline_of([nntrf.KNNLayer()], X, Y, class_weight={0: 9})
    assert model.held_out_score == pytest.approx(
        np.mean(model.held_out_predictions.argmax(axis=1) == Y)
    )


@pytest.mark.filterwarnings("ignore:.*outliers")
def test_numbers_are_scored_as_given_and_labels_by_f1():
    y = np.where(np.arange(120) == 7, 500, X[:, 0])
    model = pipeline_of([nntrf.KernelRidgeLayer(seed=0)], X, y)
    assert model.held_out_score == pytest.approx(r2_score(y, model.held_out_predictions), abs=1e-5)
    assert model.held_out_score < 0.1
    labels = X[:, :2] > X[:, :2].mean(axis=0)
    model = pipeline_of([nntrf.KNNLayer("auto", standardize=True)], X, labels)
    expected = f1_score(labels, model.held_out_predictions > 0.5, average="macro")
    assert model.held_out_score == pytest.approx(expected)


@pytest.mark.parametrize("reducer", ["nonlinear", "nntrf", "pca"])
@pytest.mark.slow
def test_groups_and_time_are_followed(reducer):
    x, y, patients = make_patients(90, 4)

    def fitted(**keywords):
        return pipeline_of([LAYERS[reducer](), nntrf.KNNLayer(1)], x, y, **keywords)

    assert fitted(groups=patients).held_out_score < min(0.68, fitted().held_out_score - 0.05)
    is_missing = np.isnan(fitted(cv=TimeSeriesSplit(3)).held_out_predictions[:, 0])
    np.testing.assert_array_equal(is_missing, np.arange(360) < 90)


def test_rows_that_only_the_reducer_makes_equal_are_no_copies(rng):
    x = np.column_stack([np.arange(300) % 2, rng.normal(size=(300, 3))])
    y = (x[:, 0] > 0) ^ (rng.random(300) < 0.1)
    selector = nntrf.SensitivitySelectionLayer(1, hidden_size=2, restarts=1, seed=0)
    model = pipeline_of([selector, nntrf.KNNLayer("auto")], x, y)
    assert model.held_out_score == pytest.approx(np.mean(y == x[:, 0]), abs=0.01)


def test_a_class_without_held_out_rows_is_not_ruled_out(rng):
    y = np.tile(np.arange(40), 3)
    centers = 3 * rng.normal(size=(40, 6))
    x, is_held = centers[y] + 0.3 * rng.normal(size=(120, 6)), np.arange(120) < 24
    cv = [(np.flatnonzero(~is_held), np.flatnonzero(is_held))]
    for predictor in (nntrf.KNNLayer("auto"), nntrf.MLPLayer(16, restarts=1, seed=0)):
        steps = [nntrf.NNTrfLayer(6, decay=0.01, restarts=1, seed=0), predictor]
        assert accuracy(pipeline_of(steps, x, y, cv=cv), centers[24:], np.arange(24, 40)) > 0.85


@pytest.mark.slow
def test_too_few_rows_have_no_score(capsys, rng):
    assert pipeline_of([nntrf.KNNLayer(1)], X[:20], Y[:20]).held_out_score is not None
    truth_table, one_each = rng.integers(2, size=(400, 2)), np.arange(60).astype(str)
    cases = (X[:19], Y[:19]), (truth_table, truth_table.sum(axis=1) % 2), (X[:60], one_each)
    for x, y in cases:
        assert nntrf.auto_pipeline(x, y, seed=0).held_out_score is None
        assert "too few distinct rows" in capsys.readouterr().out
    without_predictor = pipeline_of([LAYERS["nntrf"]()], X, Y)
    assert without_predictor.held_out_score is without_predictor.held_out_predictions is None


@pytest.mark.usefixtures("quick_members")
def test_the_report_says_when_new_rows_may_be_copies(capsys):
    nntrf.auto_pipeline(np.vstack([X, X[:40]]), np.append(Y, Y[:40]), seed=0)
    assert "50% of the rows are equal to another" in capsys.readouterr().out


@pytest.mark.every_backend
def test_both_records_travel_with_files_and_weights(tmp_path):
    model = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer()], X, Y)
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    from_file, from_list = keras.models.clone_model(model), keras.models.clone_model(model)
    assert from_file.held_out_score is None
    from_file.load_weights(tmp_path / "m.weights.h5")
    from_list.set_weights(model.get_weights())
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for copy in (loaded, pickle.loads(pickle.dumps(model)), from_file, from_list):
        close(copy.held_out_predictions, model.held_out_predictions, 0)
        close(copy.novelty(X + 0.5), model.novelty(X + 0.5), 0)
        assert copy.held_out_score == model.held_out_score


def test_a_model_without_rows_saves_only_the_score(tmp_path):
    model = pipeline_of([LAYERS["nntrf"](), LAYERS["mlp"]()], X, Y)
    model.save(tmp_path / "m.keras")
    weights = zipfile.ZipFile(tmp_path / "m.keras").read("model.weights.h5")
    assert not any(row.tobytes() in weights for row in model.held_out_predictions)
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert (loaded.held_out_predictions, loaded.held_out_score) == (None, model.held_out_score)


@pytest.mark.tensorflow
@pytest.mark.slow
def test_an_export_has_only_the_records_that_it_serves(tmp_path):
    model = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer("auto")], X, Y)
    model.export(tmp_path, verbose=False)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert model.predictor.rows.numpy()[:3].tobytes() in written
    assert model.held_out_predictions[:3].tobytes() not in written
    assert model.require_novelty().centers.numpy()[:3].tobytes() not in written


@pytest.mark.every_backend
def test_format_3s_novelty_becomes_weights(tmp_path):
    path = ROOT / "tests/released/0.3.0/several_labels.keras"
    model = keras.saving.load_model(path)
    expected, archive = model.novelty(X + 0.5), zipfile.ZipFile(path)
    stored = np.load(io.BytesIO(archive.read("assets/novelty.npz")))
    close(model.require_novelty().centers, stored["centers"], 0)
    assert model.held_out_score is None
    model.save(tmp_path / "again.keras")
    close(keras.saving.load_model(tmp_path / "again.keras").novelty(X + 0.5), expected, 0)
    clone = keras.models.clone_model(model)
    clone.load_weights(archive.extract("model.weights.h5", tmp_path))
    close(clone(X), model(X))


@pytest.mark.slow
def test_two_linear_outputs_of_many_classes_get_a_fair_score():
    x, y = load_digits(return_X_y=True)
    model = pipeline_of([nntrf.NNTrfLayer(2, seed=0), nntrf.KNNLayer("auto")], x[::2], y[::2])
    accuracy = np.mean(model.predictor.decode(model(x[1::2])) == y[1::2])
    assert model.held_out_score == pytest.approx(accuracy, abs=0.08)

"""Scorers, large data, groups, and folders that several jobs want."""

import functools
import json
import subprocess

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import adapted, child_environment, close, make_rows, make_table, python_command
from sklearn import metrics
from sklearn.model_selection import KFold, StratifiedGroupKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from test_tuner import SPLITS, X, Y

import keras_nntrf as nntrf
from keras_nntrf.data.table import read_for_folds
from keras_nntrf.validation import folds

space = functools.partial(
    nntrf.NNTrfHyperModel, size=2, iterations=10, sigmoid=False, decay=1, hidden_size=None
)
ANSWERS = np.where(Y == 1, "yes", "no")
SEVERAL = np.column_stack([Y == 1, Y > 0]).astype(int)


def searched(hypermodel, x=X, y=Y, directory=None, overwrite=False, **keywords):
    tuner = nntrf.NNTrfTuner(hypermodel, directory=directory, overwrite=overwrite)
    tuner.search(x, y, verbose=0, **keywords)
    return tuner


@pytest.mark.parametrize(
    ("scoring", "y"),
    [
        ("average_precision", Y % 2),
        ("neg_log_loss", Y),
        ("roc_auc_ovo", Y),
        ("matthews_corrcoef", ANSWERS),
        ("f1_micro", SEVERAL),
        ("average_precision", SEVERAL),
        ("neg_mean_absolute_error", X[:, 0] * X[:, 3]),
        (metrics.make_scorer(metrics.fbeta_score, beta=2, pos_label="no"), ANSWERS),
    ],
)
def test_any_scorer_matches_scikit_learn(scoring, y):
    knn = KNeighborsRegressor() if y.dtype == float else KNeighborsClassifier()
    run = functools.partial(cross_val_score, X=X, y=y, cv=SPLITS, scoring=scoring)
    methods = {"reducers": {"none": None}, "predictors": {"ours": nntrf.KNNLayer(), "peer": knn}}
    found = nntrf.compare(X, y, cv=SPLITS, scoring=scoring, verbose=0, **methods)
    close(found.score, run(make_pipeline(StandardScaler(), knn)).repeat(2))
    reducer = nntrf.NNTrfTransformer(2, iterations=10, restarts=1, decay=1, random_state=0)
    best = searched(space(k=5, cv=SPLITS, scoring=scoring), y=y).results().knn_score[0]
    assert best == pytest.approx(run(make_pipeline(reducer, knn)).mean(), abs=1e-5)


def test_a_name_takes_the_last_text_class_as_positive_and_ranks_by_margins():
    methods = {"reducers": {"none": None}, "predictors": {"svm": LinearSVC()}}
    found = nntrf.compare(X, ANSWERS, cv=SPLITS, scoring="average_precision", verbose=0, **methods)
    peer = make_pipeline(StandardScaler(), LinearSVC())
    close(found.score, cross_val_score(peer, X, Y == 1, cv=SPLITS, scoring="average_precision"))


def test_unfit_scorers_are_refused_before_training():
    with pytest.raises(ValueError, match="make_scorer"):
        space(scoring=metrics.f1_score)
    with pytest.raises(ValueError, match="`scoring=f1` fails on this `y`"):
        searched(space(scoring="f1"))


def test_a_folder_tells_scorers_apart(tmp_path):
    def hits(label):
        return lambda estimator, x, y: np.mean(estimator.predict(x) == label)

    first = searched(space(scoring=hits(0)), directory=tmp_path)
    close(
        nntrf.NNTrfTuner(directory=tmp_path).get_best_models()[0](X), first.get_best_models()[0](X)
    )
    with pytest.raises(ValueError, match="holds a search with other"):
        searched(space(scoring=hits(1)), directory=tmp_path)


def test_ranking_reaches_a_large_k_and_an_edge_is_announced(rng):
    x = rng.normal(size=(1500, 2))
    y = x[:, 0] + 2 * rng.normal(size=1500) > 2
    assert searched(space(scoring="roc_auc"), x, y).results().k[0] >= 100
    with pytest.warns(UserWarning, match="edge of the space: k=9 is the largest"):
        searched(space(scoring="roc_auc", k=[1, 3, 9]), x, y)
    with pytest.warns(UserWarning, match="size=3 is the largest"):
        corners = rng.normal(size=(600, 3))
        searched(space(k=5, size=[1, 2, 3], iterations=50), corners, (corners > 0) @ [1, 2, 4])


def test_a_released_search_keeps_its_default_k(tmp_path):
    searched(space(scoring="roc_auc", k=(1, 3, 5, 10, 20)), directory=tmp_path)
    path = tmp_path / "nntrf/nntrf_trials.jsonl"
    header = json.loads(path.read_text().splitlines()[0])
    del header["edition"]
    path.write_text(json.dumps(header | {"format": 1}) + "\n")
    assert searched(space(scoring="roc_auc"), directory=tmp_path).results().k[0] <= 20


@pytest.mark.tensorflow
@pytest.mark.parametrize("source", ["array", "frame", "dataset"])
def test_above_the_budget_it_samples_and_refits_on_everything(source):
    frame, y = make_table(2000)
    frame.loc[7, "año/colour"], y[:2] = "mauve", "?"
    x = given = frame[["Age", "net income"]].to_numpy() if source == "array" else frame
    if source == "dataset":
        columns = {name: frame[name].to_numpy() for name in frame}
        columns["año/colour"] = frame["año/colour"].fillna("").to_numpy(str)
        given = tf.data.Dataset.from_tensor_slices((columns, y)).shuffle(2000).batch(128)
    with pytest.warns(UserWarning, match=r"sample of 30\d of its 2,000 rows"):
        tuner = searched(space(k=5), given, None if source == "dataset" else y, memory_budget=999)
    *_, layer, knn = (model := tuner.get_best_models()[0]).layers
    assert (knn.rows.shape[0], knn.classes.tolist()) == (2000, ["?", "no", "yes"])
    encoders = [] if source == "array" else [nntrf.TableEncoder()]
    alone = nntrf.NNTrfLayer(2, iterations=10, restarts=1, decay=1, seed=0)
    nntrf.adapt_pipeline([*encoders, alone], x, y, verbose=0)
    close(layer.kernel, alone.kernel, 5e-3)
    assert layer.column_importances.index.equals(alone.column_importances.index)
    assert model(x).shape == (2000, 3)


def test_another_search_in_the_folder_is_never_handed_back(tmp_path):
    first = searched(space(), directory=tmp_path)
    expected, reader = first.get_best_models()[0](X), nntrf.NNTrfTuner(directory=tmp_path)
    searched(space(), y=(Y + 1) % 3, directory=tmp_path, overwrite=True)
    close(first.get_best_models()[0](X), expected)
    with pytest.raises(ValueError, match="must be unchanged"):
        reader.get_best_models()


def test_a_damaged_winner_is_refitted(tmp_path):
    expected = searched(space(), directory=tmp_path).get_best_models()[0](X)
    path = tmp_path / "nntrf/nntrf_best.keras"
    saved = path.read_bytes()
    path.write_bytes(saved[:-2000] + bytes(512) + saved[-1488:])
    searched(space(), directory=tmp_path)
    close(nntrf.NNTrfTuner(directory=tmp_path).get_best_models()[0](X), expected)


def test_a_folder_is_locked_until_its_job_is_killed(tmp_path):
    code = """
        import sys, filelock
        with filelock.FileLock(sys.argv[1]), filelock.FileLock(sys.argv[2]):
            print("locked", flush=True)
            sys.stdin.read()
    """
    (tmp_path / "nntrf").mkdir()
    locks = tmp_path / "nntrf/.nntrf_search.lock", tmp_path / ".nntrf_training.lock"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python_command(code, *locks), env=child_environment(), **pipes) as other:
        other.stdout.readline()
        with pytest.raises(ValueError, match="Another search is running"):
            searched(space(), directory=tmp_path, overwrite=True)
        with pytest.raises(ValueError, match="Another training is running"):
            adapted(nntrf.NNTrfLayer(), X, Y, backup_dir=tmp_path)
        other.kill()
    assert len(searched(space(), directory=tmp_path).results()) == 1
    assert adapted(nntrf.NNTrfLayer(), X, Y, backup_dir=tmp_path).is_adapted()


def test_a_running_search_holds_the_lock(tmp_path):
    def start_another(trial):
        with pytest.raises(ValueError, match="Another search is running"):
            searched(space(), y=Y % 2, directory=tmp_path, overwrite=True)

    tuner = nntrf.NNTrfTuner(space(), directory=tmp_path)
    tuner.on_trial_begin = start_another
    tuner.search(X, Y, verbose=0)
    assert nntrf.NNTrfTuner(directory=tmp_path).get_best_models()[0].output_shape == (None, 3)


def test_buckets_and_keras_arguments_get_messages():
    with pytest.raises(ValueError, match="local folder"):
        nntrf.NNTrfTuner(directory="gs://bucket/search")
    with pytest.raises(ValueError, match="'validation_split'.*`cv`"):
        searched(space(), validation_split=0.2)


def test_a_splitter_that_ignores_groups_is_an_error():
    with pytest.raises(ValueError, match="`cv` ignores `groups`"):
        searched(space(cv=KFold(3)), groups=np.arange(120) % 10)


@pytest.mark.parametrize("as_on_an_old_version", [False, True])
def test_grouped_folds_are_stratified(as_on_an_old_version, monkeypatch):
    if as_on_an_old_version:
        monkeypatch.setattr(folds, "_SHUFFLING_IS_FAULTY", True)
    groups = np.arange(120) // 10
    samples = read_for_folds(make_rows()[0], groups < 3, "auto")
    for seed in range(20):
        for cv in (3, StratifiedGroupKFold(3, shuffle=True, random_state=seed)):
            splits = folds.split(cv, samples, pd.Series(groups).astype(str), seed)
            assert [(groups[test] < 3).sum() for _, test in splits] == [10, 10, 10]

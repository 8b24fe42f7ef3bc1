import json
import signal
import subprocess

import keras_tuner
import numpy as np
import pandas as pd
import pytest
from helpers import X, Y, adapted, child_environment, close, python_command
from searches import one_trial, search_with, searched, space

import keras_nntrf as nntrf
from keras_nntrf.tuning.study import Study


@pytest.fixture(scope="module")
def unbroken():
    return searched()


def same(tuner, other):
    pd.testing.assert_frame_equal(tuner.results(), other.results())
    close(tuner.get_best_models()[0](X), other.get_best_models()[0](X))


@pytest.fixture
def scored(monkeypatch):
    """The settings scored so far. `scored.stop` raises Ctrl-C at that count."""

    class Log(list):
        stop = None

    log, score = Log(), Study.score

    def logged(self, setting):
        if len(log) == log.stop:
            log.stop = None
            raise KeyboardInterrupt
        log.append(setting)
        return score(self, setting)

    monkeypatch.setattr(Study, "score", logged)
    return log


@pytest.mark.subprocess
def test_resumes_after_sigkill_and_reopens_without_data(tmp_path, unbroken, scored):
    code = """
        import os, signal, sys
        from searches import nntrf, searched
        nntrf.NNTrfTuner.on_trial_begin = lambda self, trial: (
            trial.trial_id == "5" and os.kill(os.getpid(), signal.SIGKILL)
        )
        searched(tuner={"directory": sys.argv[1]})
    """
    folder = tmp_path / "run[1]"
    killed = subprocess.run(python_command(code, folder), env=child_environment(), timeout=300)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match="Call `search` with the same data"):
        nntrf.NNTrfTuner(directory=folder).get_best_models()
    same(searched(tuner={"directory": folder}), unbroken)
    assert len(scored) == 3
    same(nntrf.NNTrfTuner(directory=folder), unbroken)


@pytest.mark.parametrize(
    ("kind", "reopen"),
    [
        (None, False),
        (None, True),
        ("RandomSearchOracle", False),
        pytest.param("BayesianOptimizationOracle", True, marks=pytest.mark.slow),
    ],
)
def test_resumes_after_ctrl_c(kind, reopen, tmp_path, scored):
    def make(directory):
        extra = {"num_initial_points": 3} if kind == "BayesianOptimizationOracle" else {}
        oracle = kind and getattr(keras_tuner.oracles, kind)(space().objective, 5, seed=3, **extra)
        return nntrf.NNTrfTuner(space(), oracle=oracle, directory=directory)

    whole, tuner = make(None), make(tmp_path if reopen else None)
    whole.search(X, Y, verbose=0)
    order = scored.copy()
    scored.clear()
    scored.stop = 4
    with pytest.raises(KeyboardInterrupt):
        tuner.search(X, Y, verbose=0)
    tuner = make(tmp_path) if reopen else tuner
    tuner.search(X, Y, verbose=0)
    assert scored == order
    same(tuner, whole)


@pytest.mark.parametrize("share", [0, 0.1, 0.6, 0.99])
@pytest.mark.slow
def test_resumes_from_half_written_files(share, tmp_path, unbroken):
    searched(tuner={"directory": tmp_path})
    for path in (tmp_path / "nntrf").iterdir():
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    searched(tuner={"directory": tmp_path})
    same(nntrf.NNTrfTuner(space(), directory=tmp_path), unbroken)


def test_raising_max_trials_goes_on(tmp_path, unbroken, scored):
    part = searched(tuner={"directory": tmp_path, "max_trials": 3}).results()
    assert (len(part), set(part["size"])) == (3, {1, 2})
    same(searched(tuner={"directory": tmp_path}), unbroken)
    assert len(scored) == 8


def test_other_data_or_another_space_never_gets_old_scores(tmp_path, unbroken):
    here = {"directory": tmp_path}
    searched(tuner=here)
    for other in ({"x": X + 1}, {"y": Y[::-1]}, {"sample_weight": Y + 1}, {"class_weight": {0: 2}}):
        with pytest.raises(ValueError, match="other data"):
            searched(tuner=here, **other)
    for name, value in {"size": 2, "seed": 1, "scoring": "f1_macro", "cv": 4}.items():
        with pytest.raises(ValueError, match=rf"other settings \({name}\)"):
            searched(space(**{name: value}), tuner=here)
    with pytest.raises(ValueError, match="infinite"):
        searched(x=X + float("inf"), tuner={**here, "overwrite": True})
    same(nntrf.NNTrfTuner(**here), unbroken)


def test_overwrite_keeps_the_users_files(tmp_path):
    searched(tuner={"directory": tmp_path})
    notes = tmp_path / "nntrf" / "notes.txt"
    notes.write_text("mine")
    searched(space(size=2), X[::-1], Y, tuner={"directory": tmp_path, "overwrite": True})
    same(nntrf.NNTrfTuner(directory=tmp_path), searched(space(size=2), X[::-1], Y))
    assert notes.read_text() == "mine"


def test_an_unseeded_search_resumes_with_the_seed_it_drew(tmp_path, scored):
    first = searched(space(seed=None), tuner={"directory": tmp_path})
    same(searched(space(seed=None), tuner={"directory": tmp_path}), first)
    assert len(scored) == 8


def test_the_grid_completes_a_random_search(tmp_path, unbroken, scored):
    oracle = keras_tuner.oracles.RandomSearchOracle(space().objective, 3, seed=3)
    searched(tuner={"directory": tmp_path, "oracle": oracle})
    same(searched(tuner={"directory": tmp_path}), unbroken)
    assert len(scored) == 8


def test_refitting_on_new_rows_keeps_the_class_weights(tmp_path):
    searched(tuner={"directory": tmp_path}, class_weight={1: 20})
    tuner = nntrf.NNTrfTuner(directory=tmp_path)
    close(tuner.get_best_layer(X, Y)(X), tuner.get_best_layer()(X), 1e-3)


def test_an_interrupted_search_on_other_data_leaves_the_earlier_results(unbroken, scored):
    tuner = searched()
    scored.stop = 10
    with pytest.raises(KeyboardInterrupt):
        tuner.search(X[::-1] ** 2, Y, verbose=0)
    same(tuner, unbroken)


def test_a_folder_tells_scorers_apart(tmp_path):
    def hits(label):
        return lambda estimator, x, y: np.mean(estimator.predict(x) == label)

    first = search_with(one_trial(scoring=hits(0)), directory=tmp_path)
    close(
        nntrf.NNTrfTuner(directory=tmp_path).get_best_models()[0](X), first.get_best_models()[0](X)
    )
    with pytest.raises(ValueError, match="holds a search with other"):
        search_with(one_trial(scoring=hits(1)), directory=tmp_path)


def test_a_released_search_goes_on_with_todays_default_k(tmp_path):
    search_with(one_trial(scoring="roc_auc", k=(1, 3, 5, 10, 20)), directory=tmp_path)
    path = tmp_path / "nntrf/nntrf_trials.jsonl"
    header = json.loads(path.read_text().splitlines()[0])
    path.write_text(json.dumps(header | {"format": 1}) + "\n")
    resumed = search_with(one_trial(scoring="roc_auc"), directory=tmp_path)
    same(resumed, search_with(one_trial(scoring="roc_auc")))


def test_another_search_in_the_folder_is_never_handed_back(tmp_path):
    first = search_with(one_trial(), directory=tmp_path)
    expected, reader = first.get_best_models()[0](X), nntrf.NNTrfTuner(directory=tmp_path)
    search_with(one_trial(), y=(Y + 1) % 3, directory=tmp_path, overwrite=True)
    close(first.get_best_models()[0](X), expected)
    with pytest.raises(ValueError, match="must be unchanged"):
        reader.get_best_models()


def test_a_damaged_winner_is_refitted(tmp_path):
    expected = search_with(one_trial(), directory=tmp_path).get_best_models()[0](X)
    path = tmp_path / "nntrf/nntrf_best.keras"
    saved = path.read_bytes()
    path.write_bytes(saved[:-2000] + bytes(512) + saved[-1488:])
    search_with(one_trial(), directory=tmp_path)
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
            search_with(one_trial(), directory=tmp_path, overwrite=True)
        with pytest.raises(ValueError, match="Another training is running"):
            adapted(nntrf.NNTrfLayer(), X, Y, backup_dir=tmp_path)
        other.kill()
    assert len(search_with(one_trial(), directory=tmp_path).results()) == 1
    assert adapted(nntrf.NNTrfLayer(), X, Y, backup_dir=tmp_path).is_adapted()


def test_a_running_search_holds_the_lock(tmp_path):
    def start_another(trial):
        with pytest.raises(ValueError, match="Another search is running"):
            search_with(one_trial(), y=Y % 2, directory=tmp_path, overwrite=True)

    tuner = nntrf.NNTrfTuner(one_trial(), directory=tmp_path)
    tuner.on_trial_begin = start_another
    tuner.search(X, Y, verbose=0)
    assert nntrf.NNTrfTuner(directory=tmp_path).get_best_models()[0].output_shape == (None, 3)

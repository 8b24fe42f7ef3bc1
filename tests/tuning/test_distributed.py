"""A search under KerasTuner's chief and workers, all on 127.0.0.1."""

import contextlib
import json
import pickle
import signal
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
from helpers import ROOT, X, child_environment, close
from searches import searched, space

from keras_nntrf.tuning import distributed

NAMES = ("chief", "tuner0", "tuner1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def variables(name, port):
    return {
        "KERASTUNER_TUNER_ID": name,
        "KERASTUNER_ORACLE_IP": "127.0.0.1",
        "KERASTUNER_ORACLE_PORT": str(port),
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def job(folder, stage):
    command, port = (
        [sys.executable, ROOT / "tests/jobs/shared_search.py", folder, stage],
        free_port(),
    )
    processes = [
        subprocess.Popen(command, env=child_environment(**variables(name, port))) for name in NAMES
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.subprocess
def test_a_chief_and_two_workers(tmp_path):
    def ran(search, stage):
        return [
            json.loads((tmp_path / f"{search}-{stage}-{n}.json").read_text()) for n in NAMES[1:]
        ]

    def agreed(search, names=NAMES):
        outcomes = [pickle.loads((tmp_path / f"{search}-{n}.pickle").read_bytes()) for n in names]
        for results, outputs in outcomes:
            pd.testing.assert_frame_equal(results, outcomes[0][0])
            close(outputs, outcomes[0][1])
        return outcomes[0]

    with job(tmp_path, "killed") as processes:
        assert processes[1].wait(240) == -signal.SIGKILL
        deadline = time.monotonic() + 60
        while not (tmp_path / "stalled").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
    with job(tmp_path, "restarted") as processes:
        assert [process.wait(240) for process in processes] == [0, -signal.SIGKILL, 0]

    before, after = ([t for log in ran("grid", s) for t, _ in log] for s in ("killed", "restarted"))
    assert (len(before), sorted(before + after)) == (3, list("01234567"))
    alone = searched()
    for results, outputs in (agreed("grid"), agreed("takeover", ("chief", "tuner1"))):
        pd.testing.assert_frame_equal(results, alone.results())
        close(outputs, alone.get_best_layer()(X))

    assert agreed("bayesian")[0].trial_id.nunique() == 7
    first, second = ran("random", "restarted")
    assert sorted(trial for trial, _ in first + second) == sorted(agreed("random")[0].trial_id)
    assert len(first + second) == 12
    assert not {tuple(family) for _, family in first} & {tuple(family) for _, family in second}


@pytest.fixture
def become(monkeypatch):
    """Take a part in a search in which nobody else turns up."""
    monkeypatch.setattr(distributed, "PATIENCE_SECONDS", 1)
    monkeypatch.setattr(distributed, "FIRST_WORKER_SECONDS", 1)

    def set_variables(name):
        for key, value in variables(name, free_port()).items():
            monkeypatch.setenv(key, value)

    return set_variables


@pytest.mark.parametrize("name", ["chief", "tuner0"])
def test_a_latecomer_to_a_finished_search_gets_its_results(name, become, tmp_path):
    finished = searched(tuner={"directory": tmp_path})
    become(name)
    late = searched(tuner={"directory": tmp_path})
    pd.testing.assert_frame_equal(late.results(), finished.results())
    close(late.get_best_models()[0](X), finished.get_best_models()[0](X))
    assert late.oracle.get_best_trials()[0].score == finished.results().knn_score[0]
    with pytest.raises(ValueError, match="other data"):
        searched(space(), X + 1, tuner={"directory": tmp_path})


@pytest.mark.parametrize(("name", "message"), [("chief", "No worker"), ("tuner0", "The chief has")])
@pytest.mark.slow
def test_nobody_waits_forever(name, message, become):
    become(name)
    with pytest.raises(ConnectionError, match=message):
        searched()

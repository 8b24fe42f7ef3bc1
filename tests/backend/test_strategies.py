"""One fit on two devices, and on two worker processes."""

import json
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import (
    CLASS_NAMES,
    ROOT,
    X,
    Y,
    adapted,
    child_environment,
    close,
    run_python,
    shared_layer,
    training_record,
)

import keras_nntrf as nntrf

pytestmark = pytest.mark.tensorflow

JOBS = ROOT / "tests" / "jobs"


@pytest.mark.subprocess
def test_two_logical_devices(tmp_path):
    assert "done" in run_python((JOBS / "mirrored_fits.py").read_text(), cwd=tmp_path)


def launch(*arguments):
    command = ["unshare", "-rn", sys.executable, JOBS / "launch.py", *arguments]
    return subprocess.run(
        command, env=child_environment(), capture_output=True, text=True, timeout=330
    )


def run_stage(folder, stage, exit_codes):
    done = launch(JOBS / "shared_fits.py", folder, stage)
    assert done.stdout and json.loads(done.stdout) == exit_codes, done.stdout + done.stderr[-5000:]
    return [pickle.loads((folder / f"{stage}-{rank}.pickle").read_bytes()) for rank in range(2)]


# One test, so that the workers start only twice however the tests are spread over processes.
@pytest.mark.subprocess
def test_two_workers(tmp_path):
    if not shutil.which("unshare") or launch().returncode:
        pytest.skip("needs `unshare -rn`, since TensorFlow's workers listen on every interface")
    first = run_stage(tmp_path, "first", [0, -signal.SIGKILL])

    def agreed(name, workers=first):
        for mine, theirs in zip(workers[0][name], workers[1][name], strict=True):
            np.testing.assert_array_equal(mine, theirs, err_msg=str(workers[0][name]))
        return workers[0][name]

    def matches(name, expected):
        (curves, outputs, classes), wanted = agreed(name), training_record(expected)
        close(curves, wanted[0], 1e-3)
        close(outputs, wanted[1], 5e-3)
        assert classes.tolist() == wanted[2].tolist()

    plain = adapted(shared_layer(), X, Y)
    for name in (
        "uneven shards",
        "streamed",
        "the same rows",
        "an empty shard",
        "distributed dataset",
    ):
        matches(name, plain)
    wide = shared_layer(size=1, hidden_size=5, rescale_output=True)
    matches("wide", adapted(wide, X, CLASS_NAMES[Y], class_weight="balanced"))
    matches("one worker stops", adapted(shared_layer(iterations=3), X, Y))
    assert agreed("unseeded")[0].shape == (3, 8)
    assert agreed("deep")[1] > 0.93
    model = nntrf.build_mlp(4, 3, size=2)
    nntrf.fit_with_restarts(model, X, Y, iterations=8, restarts=3, seed=0, verbose=0)
    close(agreed("model"), model(X), 5e-3)

    for name, message in {
        "bad shard": "infinite values",
        "other columns": "num_features 4 and 3",
        "other settings": "settings differ: seed",
        "other class weights": "settings differ: class_weight",
        "bad distributed dataset": "infinite values",
        "changing shard": "changed between passes",
        "holds rows": "outside the strategy's scope",
    }.items():
        assert all(message in worker[name] for worker in first), first[0][name]
    assert first[0]["bad shard"].startswith("RuntimeError: Worker 1 failed")
    assert first[0]["killed"].startswith("ConnectionError: Another worker has died")
    assert first[0]["noticed after"] < 60

    second = run_stage(tmp_path, "second", [0, 0])
    assert all("other data" in worker["other data"] for worker in second)
    assert agreed("epochs", second) == [4, 5, 6, 7]
    for resumed, unbroken in zip(agreed("resumed", second), agreed("uneven shards"), strict=True):
        np.testing.assert_array_equal(resumed, unbroken)
    assert not list(tmp_path.glob("*/*"))

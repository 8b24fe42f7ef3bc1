import importlib.metadata
import os
import subprocess
import sys
import textwrap
import threading
import zipfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import keras_nntrf as nntrf
from keras_nntrf.backend import to_numpy

ROOT = Path(__file__).parent.parent


def skip_on_older_keras(reason):
    """For what Keras itself cannot do in the oldest version that this package supports."""
    if tuple(map(int, importlib.metadata.version("keras").split(".")[:2])) < (3, 16):
        pytest.skip(reason)


def make_rows(num_rows=120, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(num_rows) % 3
    x = rng.normal(size=(num_rows, 4))
    x[:, 0] += 2.5 * (y == 1)
    x[:, 1] += 2.5 * (y == 2)
    return (x * [1, 10, 0.5, 2] + [0, 50, -3, 1]).astype(np.float32).astype(np.float64), y


def adapted(layer, x, y=None, **kwargs):
    layer.adapt(x, y, verbose=0, **kwargs)
    return layer


def pipeline_of(steps, x, y=None, **kwargs):
    return nntrf.adapt_pipeline(steps, x, y, verbose=0, **kwargs)


def close(actual, expected, tolerance=1e-5):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def python_command(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def child_environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "MPLBACKEND": "agg", **extra}


def run_python(code, *args, cwd=None, **environment):
    done = subprocess.run(
        python_command(code, *args),
        cwd=cwd,
        env=child_environment(**environment),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def make_table(num_rows=120, seed=0):
    """Mixed columns with missing values and awkward names. The label follows colour and age."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Age": rng.integers(18, 80, num_rows),
            "año/colour": rng.choice(np.array(["red", "green", "blüe", None]), num_rows),
            "net income": rng.normal(3000, 900, num_rows).round(),
            "class": rng.random(num_rows) < 0.5,
            "区": rng.choice([10, 20, 30], num_rows),
        }
    )
    frame.loc[::9, "net income"] = np.nan
    y = np.where((frame["año/colour"] == "red") | (frame["Age"] > 65), "yes", "no")
    return frame, y


def same_training(layer, expected, x):
    """Equal up to rounding, as the first ten iterations are in any order of summation."""
    found, wanted = layer.training_result, expected.training_result
    close(np.array(found.loss_curves), np.array(wanted.loss_curves), 1e-3)
    assert np.array_equal(found.classes, wanted.classes)
    close(layer(x), expected(x), 5e-3)


X, Y = make_rows()
FRAME = pd.DataFrame(X, columns=["d", "c/x", "b b", "año"])
QUICK = {"iterations": 10, "restarts": 2, "decay": 1, "seed": 0}
LAYERS = {
    "nntrf": lambda **kw: nntrf.NNTrfLayer(2, **QUICK, **kw),
    "nntrf_rescaled": lambda **kw: nntrf.NNTrfLayer(
        2, sigmoid=True, rescale_output=True, **QUICK, **kw
    ),
    "nntrf_wide": lambda **kw: nntrf.NNTrfLayer(2, hidden_size=5, **QUICK, **kw),
    "nonlinear": lambda **kw: nntrf.NonlinearLayer(2, seed=0, **kw),
    # Fewer outputs would be unfolded by t-SNE, which magnifies the rounding of float32.
    "stacked": lambda **kw: nntrf.StackedLayer(4, seed=0, **kw),
    "deep_metric": lambda **kw: nntrf.DeepMetricLayer(2, hidden_size=8, iterations=6, seed=0, **kw),
    "knn": lambda **kw: nntrf.KNNLayer(3, **kw),
    "knn_auto": lambda **kw: nntrf.KNNLayer("auto", **kw),
    "kernel_ridge": lambda **kw: nntrf.KernelRidgeLayer(seed=0, **kw),
    "trees": lambda **kw: nntrf.BoostedTreesLayer(seed=0, **kw),
    "pca": lambda **kw: nntrf.PCALayer(2, **kw),
    "auto_associative": lambda **kw: nntrf.AutoAssociativeLayer(2, **QUICK, **kw),
    "genetic": lambda **kw: nntrf.GeneticSelectionLayer(generations=3, penalty=0.02, seed=0, **kw),
    "sensitivity": lambda **kw: nntrf.SensitivitySelectionLayer(2, hidden_size=2, **QUICK, **kw),
    "mlp": lambda **kw: nntrf.MLPLayer(2, **QUICK, **kw),
    "rbf": lambda **kw: nntrf.RBFLayer(size=8, seed=0, **kw),
    "pnn": lambda **kw: nntrf.PNNLayer(smoothing=0.7, **kw),
}
REDUCERS = ["nntrf", "nonlinear", "deep_metric"]


def slow_if(is_slow, *values):
    """A test's parameters."""
    return pytest.param(*values, marks=[pytest.mark.slow] if is_slow else [])


def wrap(*layers):
    return keras.Sequential([keras.Input((4,), name="features"), *layers])


def quick_layer(**settings):
    return nntrf.NNTrfLayer(
        **{"size": 2, "iterations": 8, "restarts": 2, "decay": 1, "seed": 0, **settings}
    )


class Batches(keras.utils.PyDataset):
    num_batches = 4

    def __init__(self, read, **settings):
        super().__init__(**settings)
        self.read, self.events = read, []

    def __getitem__(self, index):
        self.events.append(threading.current_thread() is threading.main_thread())
        rows = slice(30 * index, 30 * index + 30)
        return self.read(rows), Y[rows]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


LETTERED = pd.DataFrame(X, columns=list("abcd"))


CLASS_NAMES = np.array(["b", "ñ", "a"])


def shared_layer(**settings):
    return nntrf.NNTrfLayer(
        **{"size": 2, "iterations": 8, "restarts": 3, "decay": 1, "seed": 0, **settings}
    )


def deep_layer(size=2, **settings):
    quick = {"hidden_size": 32, "iterations": 200, "batch_size": 128, "dropout": 0, "seed": 0}
    return nntrf.DeepMetricLayer(size, **quick | settings)


def training_record(fitted):
    result = fitted.training_result
    return np.array(result.loss_curves), np.asarray(fitted(X)), result.classes


def predictions(steps, x, y, new, **keywords):
    """What a pipeline of these steps gives for new rows. It saves tracing a model."""
    nntrf.adapt_pipeline(steps, x, y, verbose=0, **keywords)
    for step in steps:
        new = np.asarray(step(new))
    return new


PIPELINES = {
    "kernel_ridge": lambda: [nntrf.KernelRidgeLayer(seed=0)],
    "nonlinear": lambda: [nntrf.NonlinearLayer(2, seed=0), nntrf.KNNLayer("auto")],
    "nntrf": lambda: [nntrf.NNTrfLayer(restarts=2, seed=0), nntrf.KNNLayer("auto")],
    "knn": lambda: [nntrf.KNNLayer("auto")],
}


def make_patients(num_patients=45, visits=6, seed=0):
    """Rows that tell their patient, and labels that are drawn at random for each patient."""
    rng = np.random.default_rng(seed)
    groups = np.arange(num_patients).repeat(visits)
    x = rng.normal(size=(num_patients, 12))[groups] + 0.1 * rng.normal(size=(len(groups), 12))
    return x, rng.permutation(np.arange(num_patients) % 2)[groups], groups


def bytes_in(folder):
    found = []
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        found.append(file.read_bytes())
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                found += map(archive.read, archive.namelist())
    return b"".join(found)

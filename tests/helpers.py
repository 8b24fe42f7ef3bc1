import importlib.metadata
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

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


def close(actual, expected, tolerance=1e-5):
    actual, expected = np.asarray(actual), np.asarray(expected)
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
    """Mixed columns with gaps and awkward names. The label follows the colour and the age."""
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

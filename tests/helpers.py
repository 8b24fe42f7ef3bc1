import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent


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

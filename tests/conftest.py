import functools
import gc
import os
import sys

import hypothesis
import keras
import numpy as np
import pytest
from helpers import make_rows

import keras_nntrf as nntrf

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--products",
        choices=["blas", "loops"],
        help="how the engine multiplies small layers; by default as suits this processor",
    )


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # The workers fill the cores, so further threads in them would only spin.
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
            os.environ.setdefault(name, "1")
    if products := config.getoption("--products"):
        from keras_nntrf.methods.network import processor

        processor.blas_is_quick_on_small_matrices = lambda: products == "blas"


def pytest_collection_finish(session):
    gc.freeze()  # or every full collection would walk through all of TensorFlow's modules
    gc.set_threshold(20_000)  # tracing a graph makes very many small objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("tensorflow") and keras.backend.backend() != "tensorflow":
        pytest.skip("needs the TensorFlow backend")


@pytest.fixture
def rows():
    """Three classes in four columns."""
    return make_rows()


@pytest.fixture
def quick_members(monkeypatch):
    """For tests that call `auto_pipeline` often, and whose subject is not its accuracy."""
    network = functools.partial(nntrf.MLPLayer, 4, iterations=20, restarts=1, decay=0.01)
    for module in ("pipeline.members", "auto"):
        monkeypatch.setattr(f"keras_nntrf.{module}.members_for", lambda *_, **__: [[network()]])
    linear = functools.partial(nntrf.NNTrfLayer, iterations=5, restarts=1, decay=1)
    monkeypatch.setattr("keras_nntrf.auto.NNTrfLayer", linear)


@pytest.fixture
def mixed_policy():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")

import pytest
from helpers import run_python

import keras_nntrf as nntrf


def test_every_public_name_is_documented():
    for module in (nntrf, nntrf.datasets, nntrf.plots):
        assert all(getattr(module, name).__doc__ for name in module.__all__)


@pytest.mark.subprocess
def test_the_core_needs_neither_the_tuner_nor_the_extras():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["keras_tuner", "matplotlib", "polars", "pyarrow", "jax"]))
        import keras_nntrf as nntrf
        frame = {"x": [0.0, 1.0, 5.0], "town": ["a", "a", "b"]}
        knn = nntrf.KNNLayer(1)
        model = nntrf.adapt_pipeline([nntrf.TableEncoder(), knn], frame, ["p", "p", "q"])
        print(*knn.decode(model(frame)))
        try:
            nntrf.plots
        except ImportError as error:
            print(error)
    """
    printed = run_python(code, KERAS_BACKEND="tensorflow")
    assert "p p q" in printed
    assert "`plots` extra" in printed

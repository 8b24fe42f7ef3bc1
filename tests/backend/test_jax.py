import pytest
from helpers import adapted, make_rows, run_python

import keras_nntrf as nntrf

pytestmark = pytest.mark.tensorflow


@pytest.mark.subprocess
def test_jax_trains_without_tensorflow():
    pytest.importorskip("jax")
    code = """
        import sys
        sys.modules["tensorflow"] = None
        import helpers, keras_nntrf as nntrf
        layer = helpers.adapted(nntrf.NNTrfLayer(2, seed=0), *helpers.make_rows())
        print(layer.training_result.losses.min())
    """
    on_jax = float(run_python(code, KERAS_BACKEND="jax"))
    here = adapted(nntrf.NNTrfLayer(2, seed=0), *make_rows()).training_result.losses.min()
    assert on_jax == pytest.approx(here, rel=1e-4)

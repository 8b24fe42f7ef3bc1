"""An encoder's many one-hot outputs are handed on sparse, or their cost is stated."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import LAYERS, close, pipeline_of

import keras_nntrf as nntrf

CODES = np.random.default_rng(0).integers(900, size=(6000, 3))
FRAME, Y = "k" + pd.DataFrame(CODES, columns=list("abc")).astype(str), CODES[:, 0] % 2
DENSE_BYTES = 6000 * 2700 * 8


@pytest.mark.also_on_jax
@pytest.mark.slow
def test_a_layer_that_takes_sparse_rows_never_gets_them_dense():
    pipeline_of([nntrf.TableEncoder(), LAYERS["nntrf"]()], FRAME[:50] > "k5", Y[:50])  # imports
    tracemalloc.start()
    model = pipeline_of([nntrf.TableEncoder(), LAYERS["nntrf"](), nntrf.KNNLayer()], FRAME, Y)
    outputs = model.embed(FRAME)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < DENSE_BYTES / 2
    close(outputs[:50], model.reducer(model.encoder(FRAME[:50])), 1e-4)
    assert model.reducer.column_importances.idxmax() == "a"


def test_a_layer_that_needs_them_dense_says_what_that_costs():
    with pytest.raises(ValueError, match=r"PCALayer needs .* 1\d\d MB .* above `memory_budget`"):
        pipeline_of([nntrf.TableEncoder(), nntrf.PCALayer(2)], FRAME, Y, memory_budget=10**7)


@pytest.mark.filterwarnings("ignore:.*a few outliers")
def test_sparse_outputs_with_an_outlier_reach_a_layer_that_needs_them_dense(monkeypatch, rng):
    monkeypatch.setattr(nntrf.TableEncoder, "prefers_sparse", lambda self, num_rows: True)
    x = {"size": np.append(rng.normal(size=199), 1e4), "shop": rng.choice(list("abcdef"), 200)}
    steps = [nntrf.TableEncoder(), nntrf.NonlinearLayer(2, seed=0), nntrf.KNNLayer("auto")]
    assert (
        nntrf.adapt_pipeline(steps, x, np.isin(x["shop"], list("ab")), verbose=0).held_out_score
        > 0.9
    )

"""A model that its user still holds never changes."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import LAYERS, LETTERED, X, Y, adapted, close, pipeline_of

import keras_nntrf as nntrf


def steps():
    return [nntrf.TableEncoder(), LAYERS["nntrf"](), nntrf.KNNLayer()]


@pytest.mark.parametrize("made_by", ["adapting", "loading", "many columns"])
@pytest.mark.slow
def test_its_layers_are_not_adapted_again(made_by):
    frame = pd.DataFrame(np.tile(X, 76)).add_prefix("c") if made_by == "many columns" else LETTERED
    live = pipeline_of(steps(), frame, Y)
    live = pickle.loads(pickle.dumps(live)) if made_by == "loading" else live
    before, other = live(frame), (frame + 3, Y[::-1])
    for attempt in (
        lambda: pipeline_of([nntrf.TableEncoder(), live.reducer, nntrf.KNNLayer()], *other),
        lambda: adapted(live.reducer, *other),
        lambda: adapted(live.predictor, X[:, :2], Y),
        lambda: adapted(live.encoder, frame),
    ):
        with pytest.raises(ValueError, match="part of a model.*align_to"):
            attempt()
    close(live(frame), before, 0)


def test_the_advice_works():
    live = pipeline_of(steps(), LETTERED, Y)
    updated = pipeline_of(steps(), LETTERED[20:], Y[20:], align_to=live)
    assert np.abs(updated.embed(LETTERED) - live.embed(LETTERED)).mean() < 0.3


def test_a_layer_is_free_once_its_model_is_gone_and_in_ones_own_model():
    layers = [LAYERS["nntrf"](), nntrf.KNNLayer()]
    pipeline_of(layers, X, Y)
    own = keras.Sequential([keras.Input((4,)), *layers])
    again = pipeline_of(layers, X + 3, Y)
    close(own(X + 3), again(X + 3))
    assert np.mean(layers[1].decode(own(X + 3)) == Y) > 0.8


@pytest.mark.also_on_jax
def test_no_rows_give_no_predictions():
    model = pipeline_of(steps(), LETTERED.assign(kind="a"), Y)
    for empty in (LETTERED.assign(kind="a")[:0], {name: [] for name in [*"abcd", "kind"]}):
        assert model.predict(empty, verbose=0).shape == (0, 3)
    assert pipeline_of(steps()[1:], X, Y).predict(X[:0], verbose=0).shape == (0, 3)

import pickle

import keras
import numpy as np
import pytest
from helpers import adapted, close
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

import keras_nntrf as nntrf


def error(layer, x):
    return np.mean(((np.asarray(layer.inverse(layer(x))) - x) / x.std(0)) ** 2)


@given(
    st.integers(0, 1000),
    st.sampled_from([1, 3, 0.6, 0.95]),
    st.booleans(),
    st.sampled_from([5, 40]),
)
def test_pca_matches_scikit_learn(seed, size, standardize, num_rows):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(num_rows, 6)) @ rng.normal(size=(6, 6)) + 10
    scale = x.std(0) if standardize else 1
    layer, peer = (
        adapted(nntrf.PCALayer(size, standardize=standardize), x),
        PCA(size).fit(x / scale),
    )
    close(layer(x), peer.transform(x / scale), 1e-4)
    close(layer.explained_variance, peer.explained_variance_)
    close(layer.explained_variance_ratio, peer.explained_variance_ratio_)
    close(layer.inverse(layer(x)), peer.inverse_transform(peer.transform(x / scale)) * scale, 1e-4)


def test_pca_variance_with_weights(rows, rng):
    x, counts = rows[0], rng.integers(1, 4, 120)
    layer = adapted(nntrf.PCALayer(standardize=False), x, sample_weight=counts)
    close(layer.explained_variance, PCA().fit(x.repeat(counts, 0)).explained_variance_)


def test_pca_errors(rows):
    with pytest.raises(ValueError, match="at most 4 components"):
        adapted(nntrf.PCALayer(5), rows[0])
    with pytest.raises(ValueError, match="share strictly between"):
        nntrf.PCALayer(1.0)
    with pytest.raises(ValueError, match="before putting it in a model"):
        nntrf.PCALayer(0.9)(keras.Input((4,)))
    with pytest.raises(ValueError, match="takes 2 columns"):
        adapted(nntrf.PCALayer(2), rows[0]).inverse(rows[0])


def test_three_layers_near_pcas_error(rng):
    x = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 4)) + 0.3 * rng.normal(size=(300, 4)) + 50
    best = error(adapted(nntrf.PCALayer(2), x), x)
    layer = adapted(nntrf.AutoAssociativeLayer(2, seed=0), x)
    assert 0.999 * best < error(layer, x) < 1.1 * best
    close(layer.training_result.losses.min(), error(layer, x) * x.size, 1e-3)


def test_five_layers_beat_pca_on_a_curve(rng):
    angle = rng.uniform(0, 4, 300)
    x = np.column_stack([np.cos(angle), np.sin(angle), angle**2]) + 0.01 * rng.normal(size=(300, 3))
    history = keras.callbacks.History()
    layer = nntrf.AutoAssociativeLayer(1, hidden_size=6, seed=0)
    adapted(layer, x, callbacks=[history])
    assert error(layer, x) < 0.05 * error(adapted(nntrf.PCALayer(1), x), x)
    close(history.model(x), layer.inverse(layer(x)), 1e-4)
    close(pickle.loads(pickle.dumps(layer)).inverse([0.3]), layer.inverse([[0.3]])[0])


def test_a_ticked_column_is_reconstructed_as_zeros_and_ones(rng):
    x = np.column_stack([rng.random(50) < 0.3, rng.normal(size=50)])
    layer = adapted(nntrf.PCALayer(2), np.where(x == 0, np.nan, x))
    close(layer.inverse(layer(x)), x)

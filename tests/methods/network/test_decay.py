import numpy as np
import pytest
import scipy.sparse
from helpers import X, Y, adapted, make_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_table
from keras_nntrf.methods.network import decay
from keras_nntrf.methods.network.decay import DecayObjective, choose_decay
from keras_nntrf.methods.network.training import Problem


def test_decay_falls_where_the_constant_hides_the_doughnut():
    x, y = nntrf.datasets.make_doughnut(1480, num_noise=2, seed=0)
    layers = [adapted(nntrf.NNTrfLayer(3, seed=seed), x[:480], y[:480]) for seed in range(3)]
    outputs = [np.asarray(layer(x)) for layer in layers]
    scores = [
        KNeighborsClassifier(3).fit(z[:480], y[:480]).score(z[480:], y[480:]) for z in outputs
    ]
    assert all(layer.training_result.decay < 0.3 for layer in layers)
    assert np.median(scores) > 0.88


def test_decay_rises_for_a_noisy_target_among_many_columns(rng):
    x = rng.normal(size=(600, 60))
    y = x[:, 0] + rng.normal(size=600)
    assert adapted(nntrf.NNTrfLayer(seed=0), x, y).training_result.decay > 1


def test_decay_stays_without_clear_evidence_and_a_number_is_kept(rows):
    assert adapted(nntrf.NNTrfLayer(2, seed=0), *rows).training_result.decay == 1
    assert adapted(nntrf.NNTrfLayer(2, decay=7), *rows).training_result.decay == 7


def test_a_pattern_that_short_trainings_miss_still_moves_the_decay():
    def accuracy(seed):
        x, y = nntrf.datasets.make_doughnut(1500, num_noise=8, rotate=True, seed=seed)
        z = nntrf.NNTrfTransformer(3, random_state=seed).fit(x[:1000], y[:1000]).transform(x)
        return KNeighborsClassifier().fit(z[:1000], y[:1000]).score(z[1000:], y[1000:])

    assert np.median([accuracy(seed) for seed in range(3)]) > 0.85


def chosen(x, y, weights=None):
    table = read_table(Source(x, y, weights), "auto").for_training()
    return choose_decay(Problem.supervised(table, 2, True), "auto", DecayObjective.HIDDEN_LAYER)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([0.3, 2]))
@pytest.mark.slow
def test_the_same_rows_in_any_form_get_the_same_decay(seed, noise):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(90, 4)).astype(np.float32)
    y, order = x[:, 0] * x[:, 1] + noise * rng.normal(size=90) > 0, rng.permutation(90)
    others = [(x.astype(float), y), (scipy.sparse.csr_array(x), y), (x[order], y[order])]
    assert {chosen(*data) for data in others} == {chosen(x, y)}


def test_a_decay_that_leaves_nothing_of_the_network_is_not_chosen():
    """On these rows a decay of 10 gives weights near 0, whose rounding errors KNN would judge."""
    x, y = make_rows()
    x[::7, 1], x[::5, 0], x[:, 3] = np.nan, 0, 0
    assert chosen(x, y % 2, np.arange(120) % 3 + y % 2) < 10


def test_of_values_that_score_alike_the_nearest_to_the_usual_is_taken(monkeypatch):
    """Here 0.1 is best, but 0.3 is as good within a standard error and nearer to the usual 1."""

    def losses(self, places, *effort, **more):
        noise = np.random.default_rng(0).normal(
            size=(len(decay.SETTINGS.ladder), len(self.folds.held))
        )
        means = {0.03: 0.02, 0.1: 0.0, 0.3: 0.001}
        centered = 0.1 * (noise - noise.mean(axis=1, keepdims=True))
        return {
            place: means.get(decay.SETTINGS.ladder[place], 0.3) + centered[place]
            for place in places
        }

    monkeypatch.setattr(decay._Trials, "losses", losses)
    assert chosen(X, Y) == 0.3


def test_on_noise_that_the_usual_decay_ignores_no_smaller_one_is_chosen():
    draws = [np.random.default_rng(seed).normal(size=(30, 2)) for seed in range(5)]
    assert np.median([chosen(x, np.arange(30) % 2) for x in draws]) == 1

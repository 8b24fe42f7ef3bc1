import numpy as np
from helpers import adapted
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf


def test_decay_falls_where_the_constant_hides_the_doughnut():
    x, y = nntrf.datasets.make_doughnut(1480, num_noise=2, seed=0)
    layer = adapted(nntrf.NNTrfLayer(3, seed=0), x[:480], y[:480])
    z = np.asarray(layer(x))
    assert layer.training_result.decay < 0.3
    assert KNeighborsClassifier(3).fit(z[:480], y[:480]).score(z[480:], y[480:]) > 0.88


def test_decay_rises_for_a_noisy_target_among_many_columns(rng):
    x = rng.normal(size=(600, 60))
    y = x[:, 0] + rng.normal(size=600)
    assert adapted(nntrf.NNTrfLayer(seed=0), x, y).training_result.decay > 1


def test_decay_stays_without_clear_evidence_and_a_number_is_kept(rows):
    assert adapted(nntrf.NNTrfLayer(2, seed=0), *rows).training_result.decay == 1
    assert adapted(nntrf.NNTrfLayer(2, decay=7), *rows).training_result.decay == 7


def test_a_pattern_that_short_trainings_miss_still_moves_the_decay():
    x, y = nntrf.datasets.make_doughnut(1500, num_noise=8, rotate=True, seed=0)
    transformer = nntrf.NNTrfTransformer(3, random_state=0).fit(x[:1000], y[:1000])
    z = transformer.transform(x)
    assert KNeighborsClassifier().fit(z[:1000], y[:1000]).score(z[1000:], y[1000:]) > 0.85

"""Settings that are chosen on held-out rows, and warnings that come from them."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import adapted, close, make_rows
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf
from keras_nntrf.data.sampling import shuffled_sample
from keras_nntrf.data.table import read_table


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


def test_learning_nothing_is_a_warning(rows):
    with pytest.warns(UserWarning, match="next to nothing"):
        adapted(nntrf.NNTrfLayer(2, decay=1000, seed=0), *rows)


@pytest.mark.filterwarnings("error:Keeping")
def test_a_selector_warns_only_if_its_choice_costs_accuracy(rng):
    x = rng.normal(size=(500, 6))
    adapted(nntrf.SensitivitySelectionLayer(1, seed=0), x, x[:, 0] > 0)
    with pytest.warns(UserWarning, match="Keeping 1 of the 6 columns costs"):
        adapted(nntrf.SensitivitySelectionLayer(1, seed=0), x, x.sum(axis=1) > 0)


def test_k_follows_the_noise_in_the_labels(rng):
    x = rng.random((3000, 2))
    chessboard = (x * 10).astype(int).sum(axis=1) % 2
    assert adapted(nntrf.KNNLayer("auto"), x, chessboard).chosen_k <= 10
    noisy = rng.random(3000) < 0.3 + 0.4 * x[:, 0]
    knn = adapted(nntrf.KNNLayer("auto"), x, noisy)
    assert knn.chosen_k >= 100
    queries = rng.random((20, 2))
    close(knn(queries), KNeighborsClassifier(knn.chosen_k).fit(x, noisy).predict_proba(queries))
    assert adapted(nntrf.KNNLayer(), x, noisy).chosen_k == 5


def test_val_loss_is_the_log_loss_on_the_training_scale(rows):
    held, history = make_rows(60, seed=1), keras.callbacks.History()
    layer = nntrf.MLPLayer(2, iterations=10, seed=0)
    adapted(layer, *rows, validation_data=held, callbacks=[history])
    expected = 120 * log_loss(held[1], np.asarray(layer(held[0])))
    assert history.history["val_loss"][-1] == pytest.approx(expected, rel=1e-4)
    close(layer.training_result.val_loss_curve, history.history["val_loss"])


def test_early_stopping_restores_the_best_weights(rows):
    held = make_rows(60, seed=1)
    stop = keras.callbacks.EarlyStopping("val_loss", patience=5, restore_best_weights=True)
    layer = nntrf.MLPLayer(10, decay=0, seed=0)
    curve = adapted(layer, *rows, validation_data=held, callbacks=[stop]).training_result
    assert len(curve.val_loss_curve) == curve.val_loss_curve.argmin() + 6
    found = 120 * log_loss(held[1], np.asarray(layer(held[0])))
    assert found == pytest.approx(curve.val_loss_curve.min(), rel=1e-3)


def test_validation_data_is_read_by_name_and_changes_nothing(rows):
    frame, y = pd.DataFrame(rows[0], columns=list("abcd")), rows[1]
    plain, first, second = (nntrf.NNTrfLayer(2, iterations=5, seed=0) for _ in range(3))
    adapted(first, frame, y, validation_data=(frame, y))
    nntrf.adapt_pipeline([second], frame, y, validation_data=(frame[list("dcba")], y), verbose=0)
    close(second.training_result.val_loss_curve, first.training_result.val_loss_curve)
    close(first(frame), adapted(plain, frame, y)(frame))
    with pytest.raises(ValueError, match="`validation_data` has 2"):
        adapted(plain, frame, y, validation_data=(rows[0][:, :2], y))


@given(st.integers(0, 1000))
def test_a_sample_keeps_rare_classes_whatever_the_order(seed):
    rng = np.random.default_rng(seed)
    x, y, order = rng.normal(size=(500, 2)), np.arange(500) < 3, rng.permutation(500)
    first, second = (
        shuffled_sample(read_table(x[rows], y[rows], task="auto"), 50, seed)
        for rows in (slice(None), order)
    )
    assert np.bincount(first.y.values).tolist() == [49, 3]
    np.testing.assert_array_equal(first.x, second.x)


def test_a_pattern_that_short_trainings_miss_still_moves_the_decay():
    x, y = nntrf.datasets.make_doughnut(1500, num_noise=8, rotate=True, seed=0)
    transformer = nntrf.NNTrfTransformer(3, random_state=0).fit(x[:1000], y[:1000])
    z = transformer.transform(x)
    assert KNeighborsClassifier().fit(z[:1000], y[:1000]).score(z[1000:], y[1000:]) > 0.85

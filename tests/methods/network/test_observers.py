import keras
import numpy as np
import pandas as pd
import pytest
from helpers import adapted, close, make_rows
from sklearn.metrics import log_loss

import keras_nntrf as nntrf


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

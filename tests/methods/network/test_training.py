import keras
import numpy as np
import pytest
from helpers import adapted, close, make_rows
from numba.core import event
from sklearn.datasets import load_iris
from sklearn.metrics import log_loss, r2_score

import keras_nntrf as nntrf
from keras_nntrf.methods.network.architecture import Network


def fit(x, y, outputs=3, task="classification", model=None, **kwargs):
    model = model or nntrf.build_mlp(4, outputs, size=2, task=task)
    return model, nntrf.fit_with_restarts(model, x, y, **{"seed": 0, "verbose": 0, **kwargs})


def squared_weights(model):
    return sum((weight.numpy().astype(float) ** 2).sum() for weight in model.trainable_weights)


def test_learns_iris_with_text_labels():
    iris = load_iris()
    labels = iris.target_names[iris.target]
    model, result = fit(iris.data, labels)
    assert (result.classes[np.argmax(model(iris.data), axis=1)] == labels).mean() > 0.95


@pytest.mark.parametrize("classes", [2, 3])
def test_keeps_the_lowest_summed_cross_entropy_plus_decay(rows, rng, classes):
    x, y, weights = rows[0], rows[1] % classes, rng.random(120) * 3
    model, result = fit(x, y, classes, sample_weight=weights, decay=0.2, iterations=8)
    p = np.asarray(model(x))
    expected = log_loss(y, p, normalize=False, sample_weight=weights) + 0.2 * squared_weights(model)
    close(result.losses[result.best_restart], expected)
    assert result.best_restart == result.losses.argmin()
    assert len(set(result.losses)) == 5
    assert (result.iterations, result.stop_reasons) == ((8,) * 5, ("iterations",) * 5)
    assert [curve[-1] for curve in result.loss_curves] == result.losses.tolist()
    assert p.shape == (120, classes)
    assert model.get_layer("output").units == (1 if classes == 2 else 3)


@pytest.mark.also_on_jax
def test_regression_predicts_in_the_targets_units(rows):
    x = rows[0]
    y = np.column_stack([1000 + 50 * x[:, 0], 0.001 * x[:, 1]])
    model, result = fit(x, y, 2, "regression", decay=0.01)
    predicted = model.predict(x, verbose=0)
    assert r2_score(y, predicted) > 0.98
    expected = (((predicted - y) / y.std(axis=0)) ** 2).sum() + 0.01 * squared_weights(model)
    close(result.losses.min(), expected, 1e-3)
    assert result.classes is None


def test_stops_early_and_says_why(rows):
    x, y = rows
    separable = fit(x + 100 * np.eye(4)[y], y, decay=0, iterations=500)[1]
    assert separable.stop_reasons[separable.best_restart] == "negligible_loss"
    settled = fit(x, y, iterations=5000)[1]
    assert set(settled.stop_reasons) == {"converged"}
    assert settled.decay == 1.0
    assert max(settled.iterations) < 500


def test_long_curves_continue_short_ones(rng):
    x, y = rng.normal(size=(120, 4)), rng.integers(3, size=120)
    model = nntrf.build_mlp(4, 3, size=5)
    short, long = (fit(x, y, model=model, decay=0.001, iterations=n)[1] for n in (100, 300))
    assert max(long.iterations) > 128
    for start, whole in zip(short.loss_curves, long.loss_curves, strict=True):
        np.testing.assert_array_equal(start, whole[:100])
        assert (np.diff(whole) <= 0).all()


def test_a_restart_does_not_depend_on_the_others(rows):
    few, many = (fit(*rows, iterations=10, restarts=count)[1].losses for count in (2, 9))
    np.testing.assert_array_equal(few, many[:2])


def test_new_shapes_losses_and_arrays_compile_nothing(rows):
    fit(*rows, iterations=2)
    x, y = make_rows(4300)
    x.flags.writeable = False
    with event.install_recorder("numba:compile") as compiled:
        fit(np.asfortranarray(x, "float32"), y % 2, 2, iterations=3, restarts=2, decay=0.5)
        fit(x, x[:, :2], 2, "regression", iterations=3, memory_budget=1000)
        nntrf.AutoAssociativeLayer(1, hidden_size=7, iterations=3).adapt(x[:, :3], verbose=0)
    assert not compiled.buffer


def test_diverged_restarts_are_dropped_and_reported(rows, monkeypatch):
    draw = Network.draw
    monkeypatch.setattr(Network, "draw", lambda n, s, r: draw(n, s, r) * (1e30 if r == 0 else 1))
    with pytest.warns(RuntimeWarning, match="1 of 5 restarts diverged"):
        model, result = fit(*rows)
    assert (result.stop_reasons[0], result.losses[0]) == ("diverged", np.inf)
    assert np.isfinite(model(rows[0])).all()


def test_all_restarts_diverging_is_an_error(rows):
    with pytest.raises(FloatingPointError, match="Every restart diverged"):
        fit(*rows, sample_weight=np.full(120, 1e38))


def test_callbacks_see_the_best_restart_and_can_stop(rows):
    x, y = rows
    seen = []

    class Watch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            seen.append((epoch, logs["loss"]))
            close(log_loss(y, np.asarray(self.model(x)), normalize=False), logs["loss"], 1e-4)
            self.model.stop_training = epoch == 3

    history = keras.callbacks.History()
    _, result = fit(x, y, decay=0, callbacks=[Watch(), history])
    assert seen == list(enumerate(np.min(result.loss_curves, axis=0)))
    assert history.epoch == [0, 1, 2, 3]
    assert set(result.stop_reasons) == {"callback"}
    np.testing.assert_array_equal(result.losses, fit(x, y, decay=0, iterations=4)[1].losses)


def test_stock_callbacks_work(rows, tmp_path):
    callbacks = [
        keras.callbacks.EarlyStopping("loss", min_delta=5),
        keras.callbacks.TensorBoard(tmp_path / "board"),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", "loss", save_best_only=True),
    ]
    model, result = fit(*rows, callbacks=callbacks)
    assert max(result.iterations) == len((tmp_path / "log.csv").read_text().split()) - 1 < 20
    close(keras.saving.load_model(tmp_path / "best.keras")(rows[0]), model(rows[0]))


def test_backup_and_restore_is_refused(rows, tmp_path):
    with pytest.raises(ValueError, match="cannot resume"):
        fit(*rows, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])


def test_an_interrupted_fit_leaves_the_model_as_it_was(rows):
    def interrupt(epoch, logs):
        raise KeyboardInterrupt

    model, _ = fit(*rows)
    before = model(rows[0])
    stop = keras.callbacks.LambdaCallback(on_epoch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(rows[0] + 5, rows[1], model=model, callbacks=[stop])
    np.testing.assert_array_equal(model(rows[0]), before)


def test_progress_bar(rows, capsys):
    fit(*rows, iterations=7, verbose="auto")
    printed = capsys.readouterr().out
    assert "7/7" in printed
    assert "loss" in printed


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.slow
def test_the_model_is_an_ordinary_keras_model(rows, classes, tmp_path):
    x, y = (rows[0] - rows[0].mean(0)) / rows[0].std(0), rows[1] % classes
    model = nntrf.build_mlp(4, classes, size=2)
    close(model.get_layer("standardize")(x), x)
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    losses = model.fit(x, y, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    fit(x, y, model=model)
    model.save(tmp_path / "mlp.keras")
    close(keras.saving.load_model(tmp_path / "mlp.keras").predict(x, verbose=0), model(x))


def test_labels_that_are_output_indices_need_not_all_occur(rows):
    x, y = rows
    model, result = fit(x[y != 1], y[y != 1])
    assert result.classes.tolist() == [0, 1, 2]
    assert set(np.asarray(model(x)).argmax(axis=1)) == {0, 2}


def test_mismatches_are_named(rows):
    x, y = rows
    with pytest.raises(ValueError, match="takes 4 columns"):
        fit(x[:, :3], y)
    with pytest.raises(ValueError, match="predicts 2 classes, but `y` has 3"):
        fit(x, y, 2)
    with pytest.raises(ValueError, match="predicts 2 targets"):
        fit(x, y, 2, "regression")
    with pytest.raises(ValueError, match="must come from `build_mlp`"):
        fit(x, y, model=keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]))
    with pytest.raises(ValueError, match="num_outputs"):
        nntrf.build_mlp(4, 1)


def test_warns_of_weights_that_decay_would_outweigh(rows):
    with pytest.warns(UserWarning, match="mean near 1"):
        fit(*rows, sample_weight=np.full(120, 1 / 120))


def test_learning_nothing_is_a_warning(rows):
    with pytest.warns(UserWarning, match="next to nothing"):
        adapted(nntrf.NNTrfLayer(2, decay=1000, seed=0), *rows)

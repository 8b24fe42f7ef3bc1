"""A fit with `backup_dir` resumes, and ends like an unbroken one."""

import itertools
import json
import signal
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import adapted, child_environment, close, make_rows, python_command, same_training

import keras_nntrf as nntrf
from keras_nntrf.data import checks

X, Y = make_rows()


def layer(**settings):
    return nntrf.NNTrfLayer(
        **{"size": 2, "iterations": 9, "restarts": 3, "decay": 1, "seed": 0, **settings}
    )


def interrupt(fit, saves=4):
    """Run `fit` with a callback that raises Ctrl-C once that many iterations are saved."""
    begun = itertools.count()

    def begin(epoch, logs):
        if next(begun) == saves:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=begin)])


def identical(found, expected):
    for a, b in zip(found.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_array_equal(a, b)
    assert found.get_config()["schema"] == expected.get_config()["schema"]


@pytest.mark.subprocess
def test_a_killed_process_resumes(tmp_path):
    code = """
        import os, signal, sys, keras, helpers
        from methods.network import test_backup
        def kill(epoch, logs):
            if epoch == 5:
                os.kill(os.getpid(), signal.SIGKILL)
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=kill)]
        test_backup.layer().adapt(*helpers.make_rows(), callbacks=callbacks, backup_dir=sys.argv[1])
    """
    (tmp_path / "notes.txt").write_text("mine")
    done = subprocess.run(python_command(code, tmp_path), env=child_environment(), timeout=300)
    assert done.returncode == -signal.SIGKILL
    history = keras.callbacks.History()
    resumed = adapted(layer(), X, Y, backup_dir=tmp_path, callbacks=[history])
    assert history.epoch == [5, 6, 7, 8]
    identical(resumed, adapted(layer(), X, Y))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("budget", [None, 100])
@pytest.mark.parametrize("saves", [4, 9, 12])  # within, at the end of, and after the wide training
def test_each_stage_resumes_without_repeating_work(budget, saves, tmp_path):
    def fit(**keywords):
        return adapted(layer(size=1, hidden_size=5), X, Y, memory_budget=budget, **keywords)

    interrupt(lambda **k: fit(backup_dir=tmp_path, **k), saves)
    history = keras.callbacks.History()
    identical(fit(backup_dir=tmp_path, callbacks=[history]), fit())
    assert history.epoch == list(range(saves, 18))
    assert not any(tmp_path.iterdir())


@pytest.mark.also_on_jax
def test_order_and_budget_may_change(tmp_path):
    data = tf.data.Dataset.from_tensor_slices((X.astype("float32"), Y)).shuffle(120).batch(7)
    interrupt(lambda **k: adapted(layer(), data, memory_budget=100, backup_dir=tmp_path, **k))
    expected, history = adapted(layer(), X, Y), keras.callbacks.History()
    same_training(adapted(layer(), X, Y, backup_dir=tmp_path, callbacks=[history]), expected, X)
    assert history.epoch[0] == 4


def test_an_unseeded_pipeline_resumes(tmp_path):
    def fit(**keywords):
        layers = [nntrf.SensitivitySelectionLayer(4, hidden_size=2, iterations=9), layer()]
        return nntrf.adapt_pipeline(layers, X, Y, verbose=0, **keywords)

    keras.utils.set_random_seed(1)
    expected = fit()
    keras.utils.set_random_seed(1)
    interrupt(lambda **k: fit(backup_dir=tmp_path, **k), saves=12)
    resumed = fit(backup_dir=tmp_path)
    for found, wanted in zip(resumed.layers[1:], expected.layers[1:], strict=True):
        identical(found, wanted)
    assert not any(tmp_path.iterdir())


def test_fit_with_restarts_resumes(tmp_path, monkeypatch):
    def fit(seed=None, **keywords):
        model = nntrf.build_mlp(4, 3, size=2)
        nntrf.fit_with_restarts(model, X, Y, iterations=9, seed=seed, verbose=0, **keywords)
        return model

    monkeypatch.setattr(checks, "draw_seed", lambda seed: 5)
    interrupt(lambda **k: fit(backup_dir=tmp_path / "a" / "b", **k))
    monkeypatch.undo()
    close(fit(backup_dir=tmp_path / "a" / "b")(X), fit(seed=5)(X), 0)


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({"size": 3}, {}, r"settings \(size\)"),
        ({"decay": 0.5, "seed": 1}, {}, r"settings \(decay, seed\)"),
        ({"iterations": 10, "restarts": 2}, {}, r"settings \(iterations, restarts\)"),
        ({"standardize": False}, {}, r"settings \(standardize\)"),
        ({}, {"x": X[:, ::-1]}, "other data"),
        ({}, {"y": np.roll(Y, 1)}, "other data"),
        ({}, {"class_weight": {0: 2}}, "other data"),
    ],
)
def test_another_fit_is_refused_and_the_backup_stays(settings, data, message, tmp_path):
    interrupt(lambda **k: adapted(layer(), X, Y, backup_dir=tmp_path, **k))
    before = (tmp_path / "nntrf_backup.npz").read_bytes()
    with pytest.raises(ValueError, match=message):
        adapted(layer(**settings), **{"x": X, "y": Y, **data}, backup_dir=tmp_path)
    assert (tmp_path / "nntrf_backup.npz").read_bytes() == before


def test_the_refining_of_another_training_is_refused(tmp_path):
    def fit(seed, **keywords):
        adapted(layer(size=1, hidden_size=5, seed=seed), X, Y, backup_dir=tmp_path, **keywords)

    interrupt(lambda **k: fit(0, **k), saves=12)
    (tmp_path / "nntrf_backup.npz").unlink()
    with pytest.raises(ValueError, match=r"refining.npz .* settings \(seed\)"):
        fit(1)


def test_foreign_files_are_refused_and_kept(tmp_path):
    path = tmp_path / "nntrf_backup.npz"
    for write, message in [
        (lambda: path.write_bytes(b""), "not a readable backup"),
        (lambda: path.write_text("mine"), "not a readable backup"),
        (lambda: np.savez(path, mine=X), "not a readable backup"),
        (lambda: np.savez(path, header=json.dumps({"format": 99})), "newer keras_nntrf"),
    ]:
        write()
        before = path.read_bytes()
        with pytest.raises(ValueError, match=message):
            adapted(layer(), X, Y, backup_dir=tmp_path)
        assert path.read_bytes() == before
    for folder, message in [(path, "is a file"), (3, "local folder"), ("gs://b", "local folder")]:
        with pytest.raises(ValueError, match=message):
            adapted(layer(), X, Y, backup_dir=folder)


def test_backup_and_restore_points_to_backup_dir(tmp_path):
    with pytest.raises(ValueError, match="Pass `backup_dir`"):
        adapted(layer(), X, Y, callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path))])

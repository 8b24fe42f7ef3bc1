import keras
import keras_tuner
import numpy as np
import pytest
from helpers import adapted, close, make_rows
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf
from keras_nntrf.methods.network.training import Training

X, Y = make_rows()


def wide(size, x=X, y=Y, **settings):
    return adapted(nntrf.NNTrfLayer(size, **{"hidden_size": 5, "seed": 0, **settings}), x, y)


@pytest.mark.parametrize(
    ("outputs", "task"), [(2, "classification"), (3, "classification"), (1, "regression")]
)
def test_keeps_the_fisher_informations_top_eigenvectors(outputs, task):
    y = X[:, 0] * X[:, 3] if task == "regression" else Y % outputs
    model = nntrf.build_mlp(4, outputs, size=5, task=task)
    nntrf.fit_with_restarts(model, X, y, decay=0.3, restarts=1, seed=0, verbose=0)
    nudges = 0.01 * np.diag(X.std(0))
    slopes = np.stack([np.asarray(model(X + n) - model(X - n)) / 0.02 for n in nudges], axis=-1)
    slopes /= y.std() if task == "regression" else np.sqrt(np.asarray(model(X)))[..., None]
    values, vectors = np.linalg.eigh(np.einsum("nci,ncj->ij", slopes, slopes) / 120)
    expected = (vectors * np.sqrt(np.abs(values)))[:, :1:-1]

    layer = wide(2, y=y, restarts=1, decay=0.3)
    kernel = layer.kernel.numpy()
    close(kernel, expected * np.sign((kernel * expected).sum(axis=0)), 2e-3)
    close(layer.explained_relevance, values[:1:-1] / values.sum(), 1e-3)
    close(layer(X), (X - X.mean(0)) / X.std(0) @ kernel)


def test_recovers_the_doughnut_in_its_two_dimensions():
    x, y = nntrf.datasets.make_doughnut(num_noise=8, rotate=True, seed=0)
    layer = wide(0.95, x[:6000], y[:6000], hidden_size=32, restarts=2)
    z = np.asarray(layer(x))
    assert z.shape[1] == 2
    assert KNeighborsClassifier(1).fit(z[:6000], y[:6000]).score(z[6000:], y[6000:]) > 0.95


def test_sizes_are_nested_and_a_share_takes_the_fewest():
    full = wide(None)
    totals = full.explained_relevance.cumsum()
    close(totals[-1], 1.0)
    close(wide(2)(X), np.asarray(full(X))[:, :2])
    assert wide(totals[0] - 0.01).kernel.shape[1] == 1
    assert wide(totals[0] + 0.01).kernel.shape[1] == 2
    close(np.asarray(wide(5)(X))[:, 4], np.zeros(120))


def test_refining_lets_two_outputs_separate_many_classes(rng):
    y = np.arange(900) % 6
    x = 5 * np.eye(6)[y] + rng.normal(size=(900, 6))
    refined, cut = (
        wide(2, x[:600], y[:600], hidden_size=16),
        wide(6, x[:600], y[:600], hidden_size=16),
    )
    scores = [
        KNeighborsClassifier().fit(z[:600], y[:600]).score(z[600:], y[600:])
        for z in (np.asarray(refined(x)), np.asarray(cut(x))[:, :2])
    ]
    assert scores[0] > scores[1] + 0.05
    first, second = refined.kernel.numpy().T
    assert abs(first @ second) < 1e-5 < second @ second <= first @ first
    close(refined.explained_relevance.sum(), cut.explained_relevance[:2].sum())


def test_stop_training_ends_the_whole_adapt():
    stopper = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: setattr(stopper.model, "stop_training", True)
    )
    layer, history = nntrf.NNTrfLayer(1, hidden_size=5, seed=0), keras.callbacks.History()
    adapted(layer, X, Y, callbacks=[stopper, history])
    assert history.epoch == [0]
    close(layer(X), np.asarray(wide(2, iterations=1)(X))[:, :1])


def test_callbacks_and_the_bar_cover_the_refining(capsys):
    events, printed = [], []

    class Watch(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            events.append(self.params["epochs"])

        def on_epoch_begin(self, epoch, logs):
            events.append(("begin", epoch))

        def on_epoch_end(self, epoch, logs):
            events.append(("end", epoch))

        def on_train_end(self, logs):
            events.append(np.linalg.matrix_rank(self.model.get_layer("hidden").kernel, 1e-4))
            printed.append(capsys.readouterr().out)

    layer = nntrf.NNTrfLayer(1, hidden_size=5, iterations=6, seed=0)
    layer.adapt(X, Y, callbacks=[Watch()])
    assert events == [12, *[(hook, epoch) for epoch in range(12) for hook in ("begin", "end")], 1]
    assert "12/12" not in printed[0]
    assert "12/12" in capsys.readouterr().out
    np.testing.assert_array_equal(layer.kernel, wide(1, iterations=6).kernel)


def test_errors():
    cases = {
        "does not go with `hidden_size`": lambda: nntrf.NNTrfLayer(2, hidden_size=8, sigmoid=True),
        "share only with `hidden_size`": lambda: nntrf.NNTrfLayer(0.9),
        "must be at least that": lambda: nntrf.NNTrfLayer(9, hidden_size=8),
        "before putting it in a model": lambda: nntrf.NNTrfLayer(0.9, hidden_size=8)(
            keras.Input((4,))
        ),
        "needs a layer with `hidden_size`": lambda: wide(2, hidden_size=None).explained_relevance,
        "space is empty": lambda: nntrf.NNTrfHyperModel(hidden_size=8, sigmoid=True),
    }
    for message, case in cases.items():
        with pytest.raises(ValueError, match=message):
            case()


def hypermodel(**changes):
    space = {"size": [1, 2], "iterations": 10, "decay": 1, "hidden_size": [None, 5], "k": 5}
    return nntrf.NNTrfHyperModel(**{**space, "sigmoid": [False, True], "restarts": 2, **changes})


def test_one_training_serves_every_size(monkeypatch):
    started, start = [], Training.__init__
    monkeypatch.setattr(Training, "__init__", lambda *args: started.append(1) or start(*args))
    tuner = nntrf.NNTrfTuner(hypermodel())
    counts, end_trial = [], tuner.on_trial_end
    tuner.on_trial_end = lambda trial: counts.append(len(started)) or end_trial(trial)
    tuner.search(X[:80], Y[:80], validation_data=(X[80:], Y[80:]), verbose=0)
    assert counts[-1] == 4  # two plain sizes, one wide training, and its refining to size 1
    results = tuner.results().dropna(subset="hidden_size")
    assert (len(tuner.results()), results.sigmoid.tolist()) == (6, [False, False])
    for row in results.itertuples():
        z = np.asarray(wide(row.size, X[:80], Y[:80], iterations=10, restarts=2, decay=1)(X))
        close(row.knn_score, KNeighborsClassifier().fit(z[:80], Y[:80]).score(z[80:], Y[80:]))


def test_a_stock_grid_skips_the_sigmoid(tmp_path):
    space = hypermodel(size=2)
    tuner = keras_tuner.GridSearch(space, objective=space.objective, directory=tmp_path)
    tuner.search(X, Y, verbose=0)
    values = [trial.hyperparameters.values for trial in tuner.oracle.trials.values()]
    assert {(v["hidden_size"], v.get("sigmoid")) for v in values} == {
        (0, False),
        (0, True),
        (5, None),
    }

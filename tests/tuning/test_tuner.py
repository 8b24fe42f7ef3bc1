import keras
import keras_tuner
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import X, Y, adapted, close, make_rows, make_table
from searches import SPLITS, one_trial, search_with, searched, space
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GroupKFold, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import keras_nntrf as nntrf
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_table
from keras_nntrf.methods.network.reduction import Reduction
from keras_nntrf.methods.network.training import Problem, Training, TrainingSettings
from keras_nntrf.tuning.study import Fold


@pytest.fixture(scope="module")
def tuner():
    return searched()


def by_hand(row, k, y=Y, splits=SPLITS, peer=KNeighborsClassifier, metric=accuracy_score):
    scores = []
    for train, test in splits:
        layer = nntrf.NNTrfLayer(
            row.size,
            iterations=row.iterations,
            sigmoid=row.sigmoid,
            restarts=1,
            decay=row.decay,
            seed=0,
        )
        z = np.asarray(adapted(layer, X[train], y[train])(X))
        scores.append(metric(y[test], peer(k).fit(z[train], y[train]).predict(z[test])))
    return np.mean(scores)


@pytest.mark.slow
def test_every_score_is_that_of_separate_fits_and_scikit_learns_knn():
    tuner = searched(space(decay="auto"))
    results = tuner.results()
    assert len(results.drop_duplicates(["size", "iterations", "sigmoid"])) == len(results) == 8
    for row in results.itertuples():
        scores = {k: round(by_hand(row, k), 9) for k in (1, 5)}
        assert (row.k, row.knn_score) == (
            max(scores, key=scores.get),
            pytest.approx(max(scores.values())),
        )


def test_regression():
    y = X[:, 0] ** 2 + X[:, 3]
    row = next(searched(space(size=2, cv=SPLITS), y=y).results().itertuples())
    expected = by_hand(row, row.k, y, peer=KNeighborsRegressor, metric=r2_score)
    assert row.knn_score == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("columns", [4, 100])
def test_a_shared_run_has_the_weights_of_that_setting_trained_alone(columns, rng):
    x = np.hstack([X, rng.normal(size=(120, columns - 4))])
    problem = Problem.supervised(read_table(Source(x, Y), task="auto"), 1, standardize=True)
    reduction = Reduction(problem, TrainingSettings(50, 2, 1.0, 0), earlier=[3, 10])
    reduction.transformation(50)
    kernel, bias = reduction.transformation(10).layer
    alone = adapted(nntrf.NNTrfLayer(1, iterations=10, restarts=2, decay=1, seed=0), x, Y)
    np.testing.assert_array_equal(kernel, alone.kernel)
    close(bias, alone.bias)


def test_one_training_per_size_and_fold(monkeypatch):
    started, start = [], Training.__init__
    monkeypatch.setattr(Training, "__init__", lambda *args: started.append(1) or start(*args))
    searched(space(decay=1))
    # The winner is refitted on all rows, and on three folds for its held-out predictions.
    assert len(started) == 2 * 3 + 1 + 3


def test_the_score_is_that_of_the_shipped_model_even_when_saturated():
    x, y = make_rows(600)
    hypermodel = space(size=2, iterations=300, sigmoid=True, decay=0, k=5)
    weights = np.linspace(0.5, 2, 600)
    tuner = searched(
        hypermodel,
        x[:100],
        y[:100],
        validation_data=(x[100:], y[100:], weights[100:]),
        sample_weight=weights[:100],
        class_weight={0: 3},
    )
    assert (np.asarray(tuner.get_best_layer()(x)) == 1).any()
    predicted = np.argmax(tuner.get_best_models()[0](x[100:]), axis=1)
    expected = accuracy_score(y[100:], predicted, sample_weight=weights[100:])
    assert tuner.results().knn_score[0] == pytest.approx(expected, abs=0.005)


@pytest.mark.also_on_jax
def test_the_best_is_refitted_on_all_rows(tuner, capsys):
    best, row = tuner.get_best_hyperparameters()[0].values, tuner.results().iloc[0]
    assert best.pop("hidden_size") is None
    assert best == {name: row[name] for name in best}
    k = best.pop("k")
    alone = adapted(nntrf.NNTrfLayer(**best, restarts=1, seed=0), X, Y)
    close(tuner.get_best_layer()(X), alone(X), 1e-3)
    z = np.asarray(alone(X))
    models = tuner.get_best_models(2)
    close(models[0].predict(X, verbose=0), KNeighborsClassifier(k).fit(z, Y).predict_proba(z))
    assert len(models) == 2
    close(tuner.get_best_layer(X[:90], Y[:90]).mean, X[:90].mean(0))
    tuner.results_summary(1)
    assert f"k: {k}" in capsys.readouterr().out
    assert isinstance(tuner, keras_tuner.Tuner)


def test_ties_go_to_the_smaller_and_cheaper():
    best = searched(space(iterations=[10, 20]), X + 1000 * np.eye(4)[Y % 2], Y % 2)
    assert (best.results().knn_score == 1).sum() > 2
    row = best.results().iloc[0]
    assert (row["size"], row.iterations, row.sigmoid, row.k) == (1, 10, False, 1)


def test_shuffled_labels_score_at_chance(rng):
    x, y = rng.normal(size=(300, 100)), rng.permutation(300) % 3
    assert searched(space(decay=0), x, y).results().knn_score.mean() == pytest.approx(
        1 / 3, abs=0.07
    )


def test_every_form_of_cv(tuner):
    same = [space(cv=SPLITS), space(cv=StratifiedKFold(3, shuffle=True, random_state=0))]
    for hypermodel in same:
        pd.testing.assert_frame_equal(searched(hypermodel).results(), tuner.results())
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(50)
    pd.testing.assert_frame_equal(searched(x=dataset, y=None).results(), tuner.results())
    train, test = SPLITS[0]
    held_out = searched(x=X[train], y=Y[train], validation_data=(X[test], Y[test]))
    pd.testing.assert_frame_equal(held_out.results(), searched(space(cv=SPLITS[:1])).results())


@pytest.mark.parametrize("cv", [3, GroupKFold(3)])
def test_groups_stop_copies_from_leaking(cv, rng):
    x, y, groups = X[:40].repeat(3, 0), rng.integers(3, size=40).repeat(3), np.arange(120) // 3
    assert searched(x=x, y=y).results().knn_score[0] < 0.6  # exact copies need no groups
    x = x + 1e-3 * rng.normal(size=x.shape)
    assert searched(x=x, y=y).results().knn_score[0] > 0.8
    assert searched(space(cv=cv), x, y, groups=groups).results().knn_score[0] < 0.6


def test_rows_of_zero_weight_do_not_count():
    kept = np.arange(120) % 4 > 0
    weighted = searched(space(cv=SPLITS), x=np.where(kept[:, None], X, 99), sample_weight=kept)
    dropped = searched(space(cv=[(a[kept[a]], b[kept[b]]) for a, b in SPLITS]))
    pd.testing.assert_frame_equal(weighted.results(), dropped.results())


def test_spaces():
    paper = nntrf.NNTrfHyperModel.from_paper()
    assert len(paper.space.grid()) == 240
    assert paper.space.iterations == (10, 50, 100, 200, 300, 400, 500, 600, 700, 800, 900, 1000)
    assert (paper.space.decay, paper.space.k) == ((0,), tuple(range(1, 11)))
    assert (paper.objective.name, paper.objective.direction) == ("knn_score", "max")
    awkward = space(size=np.array([2, 2]), iterations=3, sigmoid=True, decay=[0, 0.1, "auto"])
    tuner = searched(awkward)
    assert set(tuner.results().decay) == {0, 0.1, "auto"}
    assert {hp["decay"] for hp in tuner.get_best_hyperparameters(3)} == {0, 0.1, "auto"}
    assert tuner.get_best_hyperparameters()[0]["sigmoid"] is True


@pytest.mark.parametrize(
    "bad",
    [
        {"size": []},
        {"size": [0]},
        {"k": 0},
        {"decay": [-1]},
        {"cv": 1},
        {"cv": []},
        {"scoring": "f2"},
    ],
)
def test_bad_spaces(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}`"):
        space(**bad)


def test_bad_data_is_refused_before_training(monkeypatch):
    monkeypatch.delattr(Training, "advance")
    cases = {
        "a fold trains on 80 rows": lambda: searched(space(k=81)),
        "does not apply to classification": lambda: searched(space(scoring="r2")),
        "row indices from 0 to 119": lambda: searched(space(cv=[([0, 1], [120])])),
        "trains on rows it is validated on": lambda: searched(space(cv=[([0, 1, 2], [2])])),
        "`groups` needs": lambda: searched(groups=[1, 2]),
        "`validation_data` has 3": lambda: searched(validation_data=(X[:, :3], Y)),
        "not in `y`": lambda: searched(validation_data=(X, Y.astype(str))),
        "list of folds": lambda: searched(space(cv=SPLITS), groups=Y),
        "makes no folds": lambda: searched(validation_data=(X, Y), groups=Y),
        "one class": lambda: searched(y=0 * Y),
        "Call `search` first": lambda: nntrf.NNTrfTuner().get_best_models(),
    }
    for message, case in cases.items():
        with pytest.raises(ValueError, match=message):
            case()


def test_warnings():
    with pytest.warns(UserWarning, match="Classes 7 have fewer rows than the 3 folds"):
        searched(y=np.where(np.arange(120) == 0, 7, Y % 2))
    with pytest.warns(UserWarning, match="larger values are skipped"):
        assert set(searched(space(k=[3, 81])).results().k) == {3}


def test_a_failed_trial_is_never_the_best(monkeypatch):
    scores = Fold.scores

    def failing(self, setting, ks):
        if setting.size in broken:
            raise MemoryError("too big")
        return scores(self, setting, ks)

    monkeypatch.setattr(Fold, "scores", failing)
    broken = [2]
    with pytest.warns(UserWarning, match="4 of 8 trials failed"):
        tuner = searched()
    assert [hp["size"] for hp in tuner.get_best_hyperparameters(8)] == [1] * 4
    assert tuner.results().error.iloc[-1] == "MemoryError: too big"
    broken = [1, 2]
    with pytest.raises(RuntimeError, match="All 8 trials failed.*too big"):
        searched()
    broken = []
    tuner.search(X, Y, verbose=0)
    assert set(tuner.results().status) == {"COMPLETED"}


@pytest.mark.parametrize(
    "kind", ["RandomSearchOracle", "BayesianOptimizationOracle", "GridSearchOracle"]
)
def test_stock_oracles_exhaust_the_grid_without_repeats(kind, tuner):
    extra = {"num_initial_points": 6} if kind.startswith("Bayes") else {}
    oracle = getattr(keras_tuner.oracles, kind)(space().objective, max_trials=20, seed=1, **extra)
    found = searched(tuner={"oracle": oracle}).results()
    pd.testing.assert_frame_equal(found.iloc[:, 1:], tuner.results().iloc[:, 1:])


def test_unfit_oracles_are_refused():
    with pytest.raises(ValueError, match="Hyperband"):
        nntrf.NNTrfTuner(oracle=keras_tuner.oracles.HyperbandOracle(space().objective))
    with pytest.raises(ValueError, match="objective"):
        nntrf.NNTrfTuner(oracle=keras_tuner.oracles.RandomSearchOracle("val_loss"))


def test_is_quiet_and_leaves_nothing_behind(tmp_path, monkeypatch, capfd, mixed_policy, tuner):
    monkeypatch.chdir(tmp_path)
    quiet = searched()
    close(quiet.get_best_models()[0](X), tuner.get_best_models()[0](X))
    assert capfd.readouterr().out == ""
    assert list(tmp_path.iterdir()) == []
    assert keras.config.dtype_policy().name == "mixed_float16"
    nntrf.NNTrfTuner(space()).search(X, Y)
    printed = capfd.readouterr().out
    assert "8/8" in printed
    assert f"best_knn_score: {tuner.results().knn_score[0]:.4f}" in printed
    assert printed.count("\n") == 1


@pytest.mark.parametrize("kind", ["RandomSearch", "GridSearch", "BayesianOptimization"])
@pytest.mark.slow
def test_stock_tuners(kind, tmp_path, tuner):
    def stock():
        hypermodel = space(size=2, iterations=10)
        return getattr(keras_tuner, kind)(
            hypermodel, objective=hypermodel.objective, max_trials=2, seed=1, directory=tmp_path
        )

    stock().search(X, Y, verbose=0)
    reopened = stock()
    trial, model = reopened.oracle.get_best_trials()[0], reopened.get_best_models()[0]
    sigmoid, k = trial.hyperparameters["sigmoid"], int(trial.metrics.get_last_value("k"))
    ours = tuner.results().query("size == 2 and iterations == 10 and sigmoid == @sigmoid")
    assert trial.score == pytest.approx(ours.knn_score.item())
    layers = [
        nntrf.NNTrfLayer(2, iterations=10, sigmoid=sigmoid, restarts=1, seed=0),
        nntrf.KNNLayer(k),
    ]
    expected = nntrf.adapt_pipeline(layers, X, Y, verbose=0)(X)
    close(model.predict(nntrf.to_inputs(X, model), verbose=0), expected)
    model.save(tmp_path / "best.keras")
    close(keras.saving.load_model(tmp_path / "best.keras")(X), expected)
    if keras.backend.backend() == "tensorflow":
        model.export(tmp_path / "served", verbose=False)
        served = tf.saved_model.load(tmp_path / "served")
        close(served.serve(np.float32(X)), expected)


@pytest.mark.tensorflow
@pytest.mark.parametrize("encoder", [None, nntrf.TableEncoder(categorical=["区"])])
@pytest.mark.slow
def test_a_mixed_table_gets_an_encoder(encoder, tmp_path):
    frame, y = make_table()
    hypermodel = space(size=2, iterations=30, encoder=encoder)
    searched(hypermodel, frame, y, tuner={"directory": tmp_path})
    tuner = nntrf.NNTrfTuner(directory=tmp_path)
    model = tuner.get_best_models()[0]
    scores = model.predict(nntrf.to_inputs(frame.iloc[:, ::-1], model), verbose=0)
    assert (model.layers[-1].decode(scores) == y).mean() > 0.9
    for layer in (tuner.get_best_layer(), tuner.get_best_layer(frame, y)):
        assert ("区=10" in layer.feature_importances) == (encoder is not None)
        assert layer.feature_importances.idxmax() in ("Age", "año/colour=red")
    assert encoder is None or not encoder.built


def test_ranking_reaches_a_large_k_and_an_edge_is_announced(rng):
    x = rng.normal(size=(1500, 2))
    y = x[:, 0] + 2 * rng.normal(size=1500) > 2
    assert search_with(one_trial(scoring="roc_auc"), x, y).results().k[0] >= 100
    with pytest.warns(UserWarning, match="edge of the space: k=9 is the largest"):
        search_with(one_trial(scoring="roc_auc", k=[1, 3, 9]), x, y)
    with pytest.warns(UserWarning, match="size=3 is the largest"):
        corners = rng.normal(size=(600, 3))
        search_with(
            one_trial(k=5, size=[1, 2, 3], iterations=50), corners, (corners > 0) @ [1, 2, 4]
        )


@pytest.mark.tensorflow
@pytest.mark.parametrize("source", ["array", "frame", "dataset"])
@pytest.mark.slow
def test_above_the_budget_it_samples_and_refits_on_everything(source):
    frame, y = make_table(2000)
    frame.loc[7, "año/colour"], y[:2] = "mauve", "?"
    x = given = frame[["Age", "net income"]].to_numpy() if source == "array" else frame
    if source == "dataset":
        columns = {name: frame[name].to_numpy() for name in frame}
        columns["año/colour"] = frame["año/colour"].fillna("").to_numpy(str)
        given = tf.data.Dataset.from_tensor_slices((columns, y)).shuffle(2000).batch(128)
    with pytest.warns(UserWarning, match=r"sample of 30\d of its 2,000 rows"):
        tuner = search_with(
            one_trial(k=5), given, None if source == "dataset" else y, memory_budget=999
        )
    *_, layer, knn = (model := tuner.get_best_models()[0]).layers
    assert (knn.rows.shape[0], knn.classes.tolist()) == (2000, ["?", "no", "yes"])
    encoders = (
        [] if source == "array" else [nntrf.TableEncoder(text="auto", missing_indicators=True)]
    )
    alone = nntrf.NNTrfLayer(2, iterations=10, restarts=1, decay=1, seed=0)
    nntrf.adapt_pipeline([*encoders, alone], x, y, verbose=0)
    close(layer.kernel, alone.kernel, 5e-3)
    assert layer.column_importances.index.equals(alone.column_importances.index)
    assert model(x).shape == (2000, 3)


def test_buckets_and_keras_arguments_get_messages():
    with pytest.raises(ValueError, match="local folder"):
        nntrf.NNTrfTuner(directory="gs://bucket/search")
    with pytest.raises(ValueError, match="'validation_split'.*`cv`"):
        search_with(one_trial(), validation_split=0.2)

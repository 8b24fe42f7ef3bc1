"""Several labels, missing labels, and labels that may not mean what they seem to."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import adapted, close, make_rows, quick_layer, same_training
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf
from keras_nntrf.validation.scores import BY_TASK

X, Y = make_rows()
LABELS = pd.DataFrame({"left": X[:, 0] > 1, "up": X[:, 1] > 55, "far": X[:, 3] > 1}).astype(int)
NAMES = np.array(["b", "ñ", "a"])
BUDGETS = pytest.mark.parametrize("budget", [None, 100])


def layer(kind=nntrf.NNTrfLayer, **settings):
    return kind(**{"size": 3, "iterations": 8, "restarts": 2, "decay": 1, "seed": 0, **settings})


def test_several_labels_each_have_a_logistic_loss():
    model = nntrf.build_mlp(4, 3, size=3, task="multilabel")
    result = nntrf.fit_with_restarts(model, X, LABELS, decay=0, iterations=5, seed=0, verbose=0)
    p = np.asarray(model(X))
    losses = [
        metrics.log_loss(y, q, normalize=False) for y, q in zip(LABELS.T.values, p.T, strict=True)
    ]
    close(result.losses.min(), sum(losses), 1e-4)
    close(adapted(nntrf.MLPLayer(3, decay=0, iterations=5, seed=0), X, LABELS)(X), p, 1e-4)
    nudges = 0.01 * np.diag(X.std(0))
    slopes = np.stack([np.asarray(model(X + n) - model(X - n)) / 0.02 for n in nudges], axis=-1)
    effects = np.sqrt((slopes**2 / (p * (1 - p))[..., None]).sum(axis=(0, 1)))
    reducer = adapted(nntrf.NNTrfLayer(3, decay=0, iterations=5, seed=0), X, LABELS)
    close(reducer.feature_importances, effects / effects.sum(), 2e-3)


def test_knn_decodes_several_labels_as_scikit_learn_does(tmp_path):
    model = nntrf.adapt_pipeline([nntrf.KNNLayer(4)], X[:80], LABELS[:80])
    model.save(tmp_path / "model.keras")
    knn = keras.saving.load_model(tmp_path / "model.keras").layers[-1]
    expected = KNeighborsClassifier(4).fit(X[:80], LABELS[:80]).predict(X[80:])
    np.testing.assert_array_equal(knn.decode(knn(X[80:])), expected)
    assert knn.classes.tolist() == ["left", "up", "far"]


@pytest.mark.parametrize("last", [nntrf.KNNLayer, nntrf.MLPLayer, nntrf.PNNLayer, nntrf.RBFLayer])
def test_a_pipeline_learns_several_labels(last):
    layers = [nntrf.NNTrfLayer(3, hidden_size=8, seed=0), last()]
    model = nntrf.adapt_pipeline(layers, X[:90], LABELS[:90].to_numpy(), verbose=0)
    assert np.mean(layers[1].decode(model(X[90:])) == LABELS[90:]) > 0.8


def test_several_labels_stream_even_if_the_first_rows_are_one_hot():
    order = np.argsort(LABELS.sum(axis=1).to_numpy() != 1, kind="stable")
    data = tf.data.Dataset.from_tensor_slices((X[order], dict(LABELS.iloc[order]))).batch(10)
    streamed = adapted(layer(nntrf.MLPLayer), data, memory_budget=100)
    same_training(streamed, adapted(layer(nntrf.MLPLayer), X, LABELS), X)


@pytest.mark.parametrize("name", ["f1_macro", "accuracy", "roc_auc"])
def test_scores_of_several_labels(name, rng):
    y, scores, weights = LABELS.to_numpy(float), rng.random((120, 3)), rng.random(120)
    expected = {
        "f1_macro": metrics.f1_score(y, scores > 0.5, average="macro", sample_weight=weights),
        "accuracy": metrics.accuracy_score(y, scores > 0.5, sample_weight=weights),
        "roc_auc": metrics.roc_auc_score(y, scores, sample_weight=weights),
    }
    close(BY_TASK["multilabel"][name](y, scores, weights), expected[name])


def test_search_and_compare_with_several_labels():
    tuner = nntrf.NNTrfTuner(
        nntrf.NNTrfHyperModel(size=3, iterations=30, decay=1, hidden_size=None)
    )
    tuner.search(X[:80], LABELS[:80], validation_data=(X[80:], LABELS.iloc[80:, ::-1]), verbose=0)
    model = tuner.get_best_models()[0]
    predicted = model.layers[-1].decode(model(X[80:]))
    close(tuner.results().knn_score[0], metrics.f1_score(LABELS[80:], predicted, average="macro"))
    forest, folds = RandomForestClassifier(5, random_state=0), KFold(3)
    for scoring in ("f1_macro", "roc_auc"):
        methods = {"reducers": {"none": None}, "predictors": {"forest": forest}}
        found = nntrf.compare(X, LABELS, **methods, cv=folds, scoring=scoring, verbose=0)
        close(found.score, cross_val_score(forest, X, LABELS, cv=folds, scoring=scoring), 0.02)


def test_what_is_not_several_labels_is_named():
    assert (
        adapted(nntrf.KNNLayer(task="multilabel"), X, np.eye(3)[Y]).decode([[1, 1, 0]]).sum() == 2
    )
    cases = {
        "two or more columns of 0 and 1": (Y, "multilabel", None),
        "not one-hot": (np.eye(3)[Y][:, 1:], "auto", None),
        "needs class labels": (LABELS, "auto", "balanced"),
    }
    for message, (y, task, class_weight) in cases.items():
        with pytest.raises(ValueError, match=message):
            adapted(layer(task=task), X, y, class_weight=class_weight)


@BUDGETS
@pytest.mark.parametrize(
    ("y", "missing_value"), [(NAMES[Y], None), (NAMES[Y], " "), (Y, np.nan), (X[:, 0], np.nan)]
)
def test_a_weightless_row_needs_no_label(y, missing_value, budget):
    known = np.arange(120) % 4 > 0
    incomplete = np.where(known, y.astype(object), missing_value)
    found = adapted(layer(), X, incomplete, sample_weight=known, memory_budget=budget)
    same_training(found, adapted(layer(), X[known], y[known]), X)
    with pytest.raises(ValueError, match="missing labels, in rows 0, 4"):
        adapted(layer(), X, incomplete, memory_budget=budget)


def test_a_search_takes_weightless_rows_without_labels():
    known = np.arange(120) % 4 > 0
    tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(size=2, iterations=9, decay=1, hidden_size=None))
    tuner.search(X, np.where(known, NAMES[Y], ""), sample_weight=known, verbose=0)
    assert tuner.get_best_models()[0].layers[-1].classes.tolist() == ["a", "b", "ñ"]


def test_a_blank_label_from_a_csv_dataset_is_missing(tmp_path):
    (tmp_path / "rows.csv").write_text("a,label\n1.5,x\n2.5,\n3.5,y\n")
    data = tf.data.experimental.make_csv_dataset(
        str(tmp_path / "rows.csv"), 3, label_name="label", num_epochs=1, shuffle=False
    )
    with pytest.raises(ValueError, match="missing labels, in rows 1"):
        adapted(layer(), data)


@BUDGETS
def test_doubtful_labels_get_a_warning(budget):
    with pytest.warns(UserWarning, match="'Yes', 'yes ' differ only by case"):
        adapted(layer(), X, np.array(["Yes", "no", "yes "])[Y], memory_budget=budget)
    with pytest.warns(UserWarning, match="64 different whole numbers.*task="):
        adapted(layer(), np.tile(X, (3, 1)), np.arange(360) % 64, memory_budget=budget)


@BUDGETS
@pytest.mark.parametrize("class_weight", [{"ñ": 3}, {1: 3}])
def test_dummies_keep_their_names(class_weight, budget):
    dummies = pd.get_dummies(NAMES[Y])[NAMES]
    mlp = adapted(
        layer(nntrf.MLPLayer), X, dummies, class_weight=class_weight, memory_budget=budget
    )
    assert mlp.classes.tolist() == NAMES.tolist()
    close(mlp(X), adapted(layer(nntrf.MLPLayer), X, Y, class_weight={1: 3})(X), 5e-3)
    assert adapted(nntrf.KNNLayer(), X, pd.get_dummies(10 * Y)).classes.tolist() == [0, 10, 20]


def test_feature_maps_with_one_label_each_get_advice():
    with pytest.raises(ValueError, match="pooling.*flattening"):
        adapted(quick_layer(), np.ones((120, 4, 4, 64)), Y)


@pytest.mark.parametrize(
    "y",
    [
        pd.cut(X[:, 0], 3),
        pd.cut(pd.Series(X[:, 1]).round(), [0, 45, 200], right=False),
        pd.cut(pd.to_datetime(X[:, 1].round(), unit="D"), 2),
        np.array([b"up", "né".encode()])[Y % 2],
    ],
    ids=["floats", "integers", "dates", "bytes"],
)
def test_bins_and_bytes_come_back_as_given(y):
    given = np.asarray(y)
    layer = adapted(nntrf.KNNLayer(1), X, y, class_weight={given[0]: 2.0})
    layer = pickle.loads(pickle.dumps(layer))
    assert layer.decode(layer(X)).tolist() == given.tolist()


def test_tensorflows_bytes_stay_text():
    y = np.array(["up", "down"])[Y % 2]
    for data in ((X, tf.constant(y)), (tf.data.Dataset.from_tensors((X, y)),)):
        assert adapted(nntrf.KNNLayer(1), *data).classes.tolist() == ["down", "up"]


def test_warns_of_an_offset_that_float32_would_round(recwarn):
    adapted(nntrf.KNNLayer(), X, X[:, 0] + 1e4)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="float32 has steps of 64.*Subtract the offset"):
        adapted(nntrf.KNNLayer(), X, X[:, 0] + 1e9)


def test_warns_if_most_labels_are_minus_one(recwarn):
    for y in (Y - 1, np.where(Y == 0, 1, -1)):
        adapted(nntrf.KNNLayer(), X, y)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="-1, which is a class here"):
        adapted(nntrf.KNNLayer(), X, np.where(np.arange(120) < 20, Y, -1))

import io

import numpy as np
import pandas as pd
import pytest
from helpers import LETTERED, close, make_rows, make_table, quick_layer
from searches import SMALL
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC

import keras_nntrf as nntrf

X, Y = make_rows()


def compare(reducers, predictors, x=X, y=Y, **kwargs):
    return nntrf.compare(x, y, reducers=reducers, predictors=predictors, **{"verbose": 0, **kwargs})


@pytest.mark.parametrize("scoring", [None, "f1_macro", "roc_auc"])
def test_matches_cross_val_score(scoring):
    y, lda = np.array(["b", "a"])[Y % 2], LinearDiscriminantAnalysis()
    reducers = {"none": (None, None), "pca": (nntrf.PCALayer(2), PCA(2)), "lda": (lda, lda)}
    predictors = {
        "knn": (nntrf.KNNLayer(3), KNeighborsClassifier(3)),
        "linear": (LogisticRegression(),) * 2,
        "svm": (LinearSVC(),) * 2,
    }
    ours = ({name: pair[0] for name, pair in given.items()} for given in (reducers, predictors))
    results = compare(*ours, y=y, scoring=scoring)
    assert len(results) == 27
    cv = StratifiedKFold(3, shuffle=True, random_state=0)
    for (reducer, predictor), rows in results.groupby(["reducer", "predictor"]):
        peer = make_pipeline(StandardScaler(), reducers[reducer][1], predictors[predictor][1])
        close(rows.score, cross_val_score(peer, X, y, cv=cv, scoring=scoring))
        assert set(rows.num_outputs) == {{"none": 4, "pca": 2, "lda": 1}[reducer]}
        assert (rows.seconds > rows.reducer_seconds).all()
    assert not hasattr(lda, "classes_")
    assert not reducers["pca"][0].built
    assert not predictors["knn"][0].built


def test_regression():
    y = X[:, 0] * X[:, 3]
    results = compare(
        {"none": None}, {"ours": nntrf.KNNLayer(), "peer": KNeighborsRegressor()}, y=y, cv=KFold(2)
    )
    expected = cross_val_score(make_pipeline(StandardScaler(), KNeighborsRegressor()), X, y, cv=2)
    close(results.score, expected.repeat(2))


@pytest.mark.slow
def test_the_defaults_on_a_mixed_frame(capsys):
    frame, y = make_table(200)
    results = nntrf.compare(frame[["Age", "año/colour"]], y, cv=2)
    means = results.pivot_table("score", "reducer", "predictor")
    assert list(means.index) == [
        "auto_associative",
        "genetic",
        "nntrf",
        "none",
        "nonlinear",
        "pca",
        "sensitivity",
    ]
    assert list(means.columns) == ["knn", "mlp", "pnn", "rbf"]
    assert means.to_numpy().min() > 0.75
    assert "56/56" in capsys.readouterr().out


def test_each_reducer_is_fitted_once_per_fold_and_seeded(monkeypatch):
    seen, learn = [], nntrf.NNTrfLayer._learn

    def spy(self, table, *args, **kwargs):
        seen.append((len(table.x), self.seed))
        return learn(self, table, *args, **kwargs)

    monkeypatch.setattr(nntrf.NNTrfLayer, "_learn", spy)
    compare(
        {"a": nntrf.NNTrfLayer(2)},
        {"b": nntrf.KNNLayer(), "c": nntrf.PNNLayer(smoothing=1)},
        seed=7,
    )
    assert seen == [(80, 7)] * 3


def test_a_failure_stays_in_its_row_and_is_drawn():
    reducers = {
        "$bad$": nntrf.PCALayer(9),
        "nan": FunctionTransformer(lambda x: x * np.inf),
        "none": None,
    }
    with pytest.warns(UserWarning, match="15 of 18 fits failed"):
        results = compare(reducers, {"huge": nntrf.KNNLayer(999), "_knn": nntrf.KNNLayer()})
    fine = results[results.error.isna()]
    assert (set(fine.reducer), set(fine.predictor), results.score.count()) == (
        {"none"},
        {"_knn"},
        3,
    )
    assert "at most 4 components" in results.error[0]

    ax = nntrf.plots.comparison(results)
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert (labels[0], labels[2]) == ("$bad$\n(6 failed)", "none\n(4 outputs, 3 failed)")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["huge", "_knn"]
    close(ax.lines[-1].get_xdata(), [fine.score.mean()])
    ax.figure.savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("reducers", "predictors"),
    [
        ({}, None),
        ([None], None),
        ({"a": PCA}, None),
        (None, {"a": None}),
        (None, {"a": nntrf.PCALayer()}),
    ],
)
def test_bad_methods(reducers, predictors):
    with pytest.raises(ValueError, match="must be"):
        compare(reducers, predictors)


def test_compare_honours_a_layers_task():
    methods = {"reducers": {"none": None}, "predictors": {"knn": nntrf.KNNLayer(task="regression")}}
    peer = make_pipeline(StandardScaler(), KNeighborsRegressor())
    found = nntrf.compare(X, Y, **methods, cv=KFold(3), verbose=0)
    close(found.score, cross_val_score(peer, X, Y, cv=KFold(3)))
    with pytest.raises(ValueError, match="both 'classification' and 'regression'"):
        nntrf.compare(X, Y, **methods, task="classification")


def test_a_raw_table_goes_through_the_search_and_compare():
    table = LETTERED.assign(
        id=[f"n-{i}" for i in range(120)],
        paid=np.where(LETTERED.index == 3, " ", LETTERED.a.astype(str)),
        day=pd.date_range("2024-01-01", periods=120).strftime("%d.%m.%Y"),
        town=np.resize(["Oslo", "oslo", "Lima", "Lima"], 120),
    )
    tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(**SMALL, encoder=nntrf.TableEncoder(drop=["d"])))
    methods = {"reducers": {"ours": quick_layer()}, "predictors": {"knn": KNeighborsClassifier()}}
    with pytest.warns(UserWarning):
        tuner.search(table, Y, verbose=0)
        assert nntrf.compare(table, Y, **methods, verbose=0).score.mean() > 0.6
    assert tuner.results().knn_score[0] > 0.6
    assert tuner.get_best_layer().column_importances.index.tolist() == [
        *"abc",
        "paid",
        "day",
        "town",
    ]

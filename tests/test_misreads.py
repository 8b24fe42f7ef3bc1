"""Inputs that would be easy to misread in silence."""

import threading

import keras
import keras_tuner
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import adapted, close, make_rows, same_training
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from test_contract import LAYERS

import keras_nntrf as nntrf

X, Y = make_rows()
FRAME = pd.DataFrame(X, columns=list("abcd"))
SMALL = {"size": 2, "iterations": 9, "decay": 1, "hidden_size": None}


def layer(**settings):
    return nntrf.NNTrfLayer(**{"size": 2, "iterations": 8, "restarts": 2, "seed": 0, **settings})


@pytest.mark.parametrize("wild", [[99], [-1e30], [99, 300, 1e3, -1e6], [-999] * 30])
def test_wild_values_cost_the_doughnut_nothing(wild):
    def accuracy(train):
        layers = [nntrf.NNTrfLayer(3, seed=0), nntrf.KNNLayer()]
        model = nntrf.adapt_pipeline(layers, train, y[:2000], verbose=0)
        return np.mean(np.argmax(model(x[2000:]), axis=1) == y[2000:])

    x, y = nntrf.datasets.make_doughnut(4000, num_noise=8, seed=0)
    spoilt = pd.DataFrame(x[:2000].copy()).add_prefix("c")
    spoilt.iloc[: len(wild), 0] = wild
    with pytest.warns(UserWarning, match="wild values") as caught:
        assert accuracy(spoilt) > accuracy(x[:2000]) - 0.02
    assert "Columns 'c0' hold" in str(caught[0].message)


@pytest.mark.parametrize("wrap", [np.asarray, np.float32, scipy.sparse.csr_array])
@pytest.mark.parametrize("budget", [None, 100])
def test_a_wild_value_trains_as_the_largest_other_does(wrap, budget):
    x, y, capped_x, capped_y = X.copy(), X[:, 0] + 9, X.copy(), X[:, 0] + 9
    x[5, 1], capped_x[5, 1] = 1e4, np.delete(X[:, 1], 5).max()
    y[7], capped_y[7] = 100 * y[7], np.delete(y, 7).max()
    with pytest.warns(UserWarning, match="wild") as caught:
        found = adapted(layer(), wrap(x), y, memory_budget=budget)
    assert [str(w.message)[:14] for w in caught] == ["Columns 1 hold", "The target `y`"]
    same_training(found, adapted(layer(), capped_x, capped_y), X)


@pytest.mark.filterwarnings("ignore:.*wild")
@pytest.mark.parametrize("last", [nntrf.KNNLayer, nntrf.MLPLayer, nntrf.RBFLayer, nntrf.PNNLayer])
def test_a_wild_target_costs_no_predictor_much(last):
    x, _ = make_rows(1000)
    y, spoilt = x[:, 0] + 5, x[:600, 0] + 5
    spoilt[0] *= 100
    models = [
        nntrf.adapt_pipeline([layer(), last()], x[:600], t, verbose=0) for t in (y[:600], spoilt)
    ]
    clean, found = (r2_score(y[600:], np.asarray(model(x[600:]))) for model in models)
    assert found > clean - 0.02


@given(st.integers(0, 1000))
@pytest.mark.filterwarnings("error")
def test_tails_and_rare_events_are_not_wild(seed):
    rng = np.random.default_rng(seed)
    rare = (np.arange(500) < 4) * rng.uniform(1e3, 1e4, 500)
    gappy = np.where(np.arange(500) < 40, rng.exponential(size=500), np.nan)
    x = np.column_stack([rng.exponential(size=500), rng.normal(size=500), rare, gappy])
    close(adapted(nntrf.PCALayer(1), x).scale, np.nanstd(x, axis=0))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_column_that_is_constant_but_for_rounding_has_no_effect(name, dtype, rng):
    parts = rng.random((120, 9)).astype(dtype)
    x = np.column_stack(
        [X[:, :3], (parts / parts.sum(axis=1, keepdims=True)).cumsum(axis=1)[:, -1]]
    )
    assert np.ptp(x[:, 3]) > 0
    fitted = adapted(LAYERS[name](), x, Y)
    close(fitted(np.where([0, 0, 0, 1], 0.9999, x)), fitted(x), 1e-3)


def test_rare_categories_and_flags_are_not_inflated():
    table = FRAME.assign(
        town=np.where(FRAME.index < 2, "rare", "usual"), flag=1 * (FRAME.index < 3)
    )
    for reducer in (layer(), nntrf.PCALayer(2)):
        nntrf.adapt_pipeline([nntrf.TableEncoder(), reducer], table, Y, verbose=0)
        close(reducer.scale, [*X.std(axis=0), 1, 1, 1])
    close(adapted(layer(), table[["a", "flag"]], Y, memory_budget=100).scale, [X[:, 0].std(), 1])


def test_a_noise_column_of_many_levels_has_little_importance(rng):
    x, y = make_rows(6000)
    table = pd.DataFrame(x, columns=list("abcd")).assign(noise=rng.integers(300, size=6000))
    reducer = nntrf.NNTrfLayer(seed=0)
    nntrf.adapt_pipeline([nntrf.TableEncoder(categorical=["noise"]), reducer], table, y, verbose=0)
    shares = reducer.column_importances
    assert shares.index.tolist() == table.columns.tolist()
    close(shares.sum(), 1.0)
    assert shares["noise"] < 0.05
    assert len(nntrf.plots.importances(reducer).patches) == 5


@pytest.mark.parametrize(
    "use",
    [
        lambda x, y: adapted(layer(), x, y),
        lambda x, y: adapted(layer(), x, Y, sample_weight=y),
        lambda x, y: nntrf.adapt_pipeline([nntrf.TableEncoder(), nntrf.KNNLayer()], x, y),
        lambda x, y: nntrf.NNTrfTransformer(2, iterations=2).fit(x, y),
        lambda x, y: nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(**SMALL)).search(x, y, verbose=0),
    ],
)
def test_a_shuffled_index_gets_a_warning(use, recwarn):
    shuffled, labels = FRAME.sample(frac=1, random_state=0), pd.Series(Y)
    use(shuffled, labels[shuffled.index])
    assert not [w for w in recwarn if "index" in str(w.message)]
    with pytest.warns(UserWarning, match="same index in different orders"):
        use(shuffled, labels)


class Batches(keras.utils.PyDataset):
    num_batches = 4

    def __init__(self, read, **settings):
        super().__init__(**settings)
        self.read, self.events = read, []

    def __getitem__(self, index):
        self.events.append(threading.current_thread() is threading.main_thread())
        rows = slice(30 * index, 30 * index + 30)
        return self.read(rows), Y[rows]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


def test_every_method_takes_columns_by_name():
    space, hp = nntrf.NNTrfHyperModel(**SMALL), keras_tuner.HyperParameters()
    space.fit(hp, trial := space.build(hp), FRAME, Y)
    backwards = FRAME.iloc[:, ::-1]
    for model in (trial, trial.pipeline):
        model.compile("sgd", "sparse_categorical_crossentropy")
        expected = model.evaluate(X, Y, verbose=0)
        close(model.evaluate(backwards, Y, verbose=0), expected)
        model.reset_metrics()
        close(model.test_on_batch(backwards, Y), expected)
        close(model.predict_on_batch(backwards), model(X))
    close(model.predict(Batches(lambda rows: backwards[rows]), verbose=0), model(X))
    history = model.fit(backwards, Y, validation_data=(backwards, Y), verbose=0).history
    close([*history["loss"], *history["val_loss"]], [expected] * 2)


def test_a_row_with_integer_names_goes_by_name():
    fitted = adapted(layer(), pd.DataFrame(X), Y)
    close(fitted(pd.DataFrame(X).iloc[3, ::-1]), fitted(X[3]))
    close(adapted(layer(), FRAME, Y)(pd.Series(X[3])), fitted(X[3]))


@pytest.mark.parametrize("budget", [None, 100])
@pytest.mark.filterwarnings("ignore:.*on_epoch_end")
def test_a_tuple_of_columns_is_read_as_columns(budget):
    rows, expected = tf.data.Dataset.from_tensor_slices((tuple(X.T), Y)), adapted(layer(), X, Y)
    tuples = [Batches(lambda part: tuple(X[part].T)), Batches(lambda part: tuple(X[part]))]
    for data in (rows, rows.batch(4), rows.batch(100), *tuples):
        same_training(adapted(layer(), data, memory_budget=budget), expected, X)
    close(next(iter(rows.batch(120).map(expected)))[0], expected(X))
    with pytest.raises(ValueError, match="tuple of matrices"):
        adapted(layer(), tf.data.Dataset.from_tensors(((X, X), Y)))


def test_a_pydatasets_settings_are_honoured_or_said():
    expected = adapted(layer(), X, Y)
    for workers in (1, 3):
        data = Batches(X.__getitem__, workers=workers)
        close(adapted(layer(), data)(X), expected(X), 0)
        assert data.events == ["begin", *[workers == 1] * 4, "end"]
    with pytest.warns(UserWarning, match="`on_epoch_end` is not called"):
        adapted(layer(), data, memory_budget=100)
    with pytest.warns(UserWarning, match="`use_multiprocessing` is not used"):
        adapted(layer(), Batches(X.__getitem__, workers=2, use_multiprocessing=True))


def test_compare_honours_a_layers_task():
    methods = {"reducers": {"none": None}, "predictors": {"knn": nntrf.KNNLayer(task="regression")}}
    peer = make_pipeline(StandardScaler(), KNeighborsRegressor())
    found = nntrf.compare(X, Y, **methods, cv=KFold(3), verbose=0)
    close(found.score, cross_val_score(peer, X, Y, cv=KFold(3)))
    with pytest.raises(ValueError, match="both 'classification' and 'regression'"):
        nntrf.compare(X, Y, **methods, task="classification")


def test_a_raw_table_goes_through_the_search_and_compare():
    table = FRAME.assign(
        id=[f"n-{i}" for i in range(120)],
        paid=np.where(FRAME.index == 3, " ", FRAME.a.astype(str)),
        day=pd.date_range("2024-01-01", periods=120).strftime("%d.%m.%Y"),
        town=np.resize(["Oslo", "oslo", "Lima", "Lima"], 120),
    )
    tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(**SMALL, encoder=nntrf.TableEncoder(drop=["d"])))
    methods = {"reducers": {"ours": layer()}, "predictors": {"knn": KNeighborsClassifier()}}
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


def test_feature_maps_with_one_label_each_get_advice():
    with pytest.raises(ValueError, match="pooling.*flattening"):
        adapted(layer(), np.ones((120, 4, 4, 64)), Y)

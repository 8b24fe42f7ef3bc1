import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import LAYERS, LETTERED, X, Y, adapted, close, make_rows, quick_layer, same_training
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf


@pytest.mark.parametrize("outliers", [[99], [-1e30], [99, 300, 1e3, -1e6], [-999] * 30])
def test_outliers_cost_the_doughnut_nothing(outliers):
    def accuracy(train, seed):
        layer = adapted(nntrf.NNTrfLayer(4, decay=0.1, restarts=2, seed=seed), train, y[:2000])
        knn = KNeighborsClassifier().fit(np.asarray(layer(train)), y[:2000])
        return knn.score(np.asarray(layer(x[2000:])), y[2000:])

    x, y = nntrf.datasets.make_doughnut(4000, num_noise=2, seed=0)
    spoilt = pd.DataFrame(x[:2000].copy()).add_prefix("c")
    spoilt.iloc[: len(outliers), 0] = outliers
    with pytest.warns(UserWarning, match="Columns 'c0' hold a few outliers"):
        costs = [accuracy(x[:2000], seed) - accuracy(spoilt, seed) for seed in range(5)]
    assert np.median(costs) < 0.02


@pytest.mark.parametrize("wrap", [np.asarray, np.float32, scipy.sparse.csr_array])
@pytest.mark.parametrize("budget", [None, 100])
def test_an_outlier_trains_as_the_largest_other_does(wrap, budget):
    x, y, capped_x, capped_y = X.copy(), X[:, 0] + 9, X.copy(), X[:, 0] + 9
    x[5, 1], capped_x[5, 1] = 1e4, np.delete(X[:, 1], 5).max()
    y[7], capped_y[7] = 100 * y[7], np.delete(y, 7).max()
    with pytest.warns(UserWarning, match="outliers") as caught:
        found = adapted(quick_layer(), wrap(x), y, memory_budget=budget)
    assert [str(w.message)[:14] for w in caught] == ["Columns 1 hold", "The target `y`"]
    same_training(found, adapted(quick_layer(), capped_x, capped_y), X)


@pytest.mark.filterwarnings("ignore:.*outliers")
@pytest.mark.parametrize("last", [nntrf.KNNLayer, nntrf.MLPLayer, nntrf.RBFLayer, nntrf.PNNLayer])
@pytest.mark.slow
def test_an_outlying_target_costs_no_predictor_much(last):
    x, _ = make_rows(1000)
    y, spoilt = x[:, 0] + 5, x[:600, 0] + 5
    spoilt[0] *= 100
    models = [
        nntrf.adapt_pipeline([quick_layer(), last()], x[:600], t, verbose=0)
        for t in (y[:600], spoilt)
    ]
    clean, found = (r2_score(y[600:], np.asarray(model(x[600:]))) for model in models)
    assert found > clean - 0.02


@given(st.integers(0, 1000))
@pytest.mark.filterwarnings("error")
def test_tails_and_rare_events_are_no_outliers(seed):
    rng = np.random.default_rng(seed)
    rare = (np.arange(500) < 4) * rng.uniform(1e3, 1e4, 500)
    incomplete = np.where(np.arange(500) < 40, rng.exponential(size=500), np.nan)
    x = np.column_stack([rng.exponential(size=500), rng.normal(size=500), rare, incomplete])
    close(adapted(nntrf.PCALayer(1), x).scale, np.nanstd(x, axis=0))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_a_column_that_is_constant_but_for_rounding_has_no_effect(name, dtype, rng):
    parts = rng.random((120, 9)).astype(dtype)
    x = np.column_stack(
        [X[:, :3], (parts / parts.sum(axis=1, keepdims=True)).cumsum(axis=1)[:, -1]]
    )
    assert np.ptp(x[:, 3]) > 0
    fitted = adapted(LAYERS[name](), x, Y)
    close(fitted(np.where([0, 0, 0, 1], 0.9999, x)), fitted(x), 1e-3)


def test_rare_categories_and_flags_are_not_inflated():
    table = LETTERED.assign(
        town=np.where(LETTERED.index < 2, "rare", "usual"), flag=1 * (LETTERED.index < 3)
    )
    for reducer in (quick_layer(), nntrf.PCALayer(2)):
        nntrf.adapt_pipeline([nntrf.TableEncoder(), reducer], table, Y, verbose=0)
        close(reducer.scale, [*X.std(axis=0), 1, 1, 1])
    close(
        adapted(quick_layer(), table[["a", "flag"]], Y, memory_budget=100).scale, [X[:, 0].std(), 1]
    )


@pytest.mark.parametrize("far", [1e3, 1e30])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.filterwarnings("error::UserWarning")
def test_one_neighbour_gives_an_outlying_row_its_own_target(far, standardize):
    x, y = X.copy(), X[:, 0].copy()
    x[:2, 0], y[2] = [far, 2 * far], 1e4
    close(adapted(nntrf.KNNLayer(1, standardize=standardize), x, y)(x)[:, 0], y)


@pytest.mark.parametrize("name", ["rbf", "pnn", "knn", "mlp", "kernel_ridge"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_far_class_is_no_outlier(name, rng):
    x, y = rng.normal(size=(700, 3)), np.arange(700) < 10
    x[y, 1] -= 80
    layer = adapted(nntrf.MLPLayer(seed=0) if name == "mlp" else LAYERS[name](), x, y)
    assert layer.decode(layer(x[:10] + 0.1)).all()


def test_the_kernel_caps_queries_as_it_capped_its_rows():
    x = X.copy()
    x[0, 0] = 1e4
    with pytest.warns(UserWarning, match="outliers"):
        layer = adapted(LAYERS["kernel_ridge"](), x, Y)
    close(layer(x[:1]), layer(np.minimum(x[:1], X[1:].max(axis=0))), 1e-4)


@pytest.mark.parametrize("last", ["mlp", "nonlinear", "pnn"])
def test_a_pipeline_warns_once_and_of_the_users_column(last):
    frame = LETTERED.copy()
    frame.loc[0, "c"] = 1e6
    with pytest.warns(UserWarning, match="outliers") as caught:
        nntrf.adapt_pipeline(
            [nntrf.TableEncoder(), quick_layer(), layer := LAYERS[last]()], frame, Y, verbose=0
        )
    assert [str(w.message)[:16] for w in caught if "outliers" in str(w.message)] == [
        "Columns 'c' hold"
    ]
    assert layer.scale.numpy().max() < 20


@pytest.mark.parametrize("as_labels", [False, True])
def test_two_far_classes_in_one_column_are_no_outliers(as_labels, rng):
    x, y = rng.normal(size=(900, 3)), np.repeat([1, 2, 0], [8, 7, 885])
    x[:, 0] += 50 * y
    y = np.column_stack([y == 1, y > 0]) if as_labels else y
    layer = adapted(LAYERS["kernel_ridge"](), x, y)
    assert (layer.decode(layer(x[:15] + 0.1)) == y[:15]).all()


def test_counts_pixels_and_cycles_get_no_warning_of_outliers(rng, recwarn):
    rates = rng.lognormal(-2, 1.5, 400) * rng.lognormal(0, 1, (300, 400))
    pixels = np.where(rng.random((300, 30)) < np.linspace(0.03, 0.9, 30), 1.0, 0)
    pixels *= rng.integers(1, np.linspace(5, 256, 30), (300, 30))
    pixels[0] = 255
    for x in (rng.poisson(rates), pixels):
        adapted(nntrf.PCALayer(2), x)
    days = pd.Timestamp("2021-03-01") + pd.to_timedelta(
        7 * np.arange(300) + (np.arange(300) < 3), "D"
    )
    layers = [nntrf.TableEncoder(), nntrf.PCALayer(2)]
    nntrf.adapt_pipeline(layers, {"day": days}, verbose=0)
    assert not recwarn.list
    pixels[1, 3] = 99_999
    with pytest.warns(UserWarning, match="Columns 'p3' hold a few outliers"):
        adapted(nntrf.PCALayer(2), pd.DataFrame(pixels).add_prefix("p"))

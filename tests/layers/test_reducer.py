"""Unlabelled rows, and keeping an earlier layout."""

import numpy as np
import pandas as pd
import pytest
from helpers import LAYERS, X, Y, adapted, close, deep_layer, make_rows, make_table, pipeline_of
from sklearn.datasets import load_digits, make_blobs, make_circles

import keras_nntrf as nntrf
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.methods import propagation

MAKERS = {
    "nonlinear": lambda seed: nntrf.NonlinearLayer(2, seed=seed),
    "nntrf": lambda seed: nntrf.NNTrfLayer(2, restarts=2, decay=1, seed=seed),
    "deep_metric": lambda seed: deep_layer(iterations=100, seed=seed),
}


def accuracy(model, x, y):
    return np.mean(model.predictor.decode(model(x)) == y)


def first_of_each_class(y, count):
    return np.concatenate([np.flatnonzero(y == label)[:count] for label in np.unique(y)])


@pytest.mark.slow
def test_unlabelled_digits_help_and_are_never_neighbours():
    x, y = load_digits(return_X_y=True)
    known, gains = first_of_each_class(y, 5), {}
    for name, unlabeled in {"alone": None, "helped": x[100:1200]}.items():
        steps = [nntrf.NonlinearLayer(seed=0), nntrf.KNNLayer("auto")]
        model = pipeline_of(steps, x[known], y[known], unlabeled=unlabeled)
        gains[name] = accuracy(model, x[1200:], y[1200:])
    assert gains["helped"] > gains["alone"] + 0.04
    assert model.neighbors(x, 50)[1].max() == 49
    # A score on guessed labels would be nearly 1, and no multiple of one labelled row.
    assert 50 * model.reducer.held_out_score == pytest.approx(
        round(50 * model.reducer.held_out_score)
    )


@pytest.mark.parametrize("name", ["nonlinear", "deep_metric"])
@pytest.mark.slow
def test_labels_spread_along_rings_that_no_line_divides(name):
    x, y = make_circles(900, noise=0.04, factor=0.4, random_state=0)
    known = first_of_each_class(y, 6)
    model = pipeline_of([MAKERS[name](0), nntrf.KNNLayer(1)], x[known], y[known], unlabeled=x[:600])
    assert accuracy(model, x[600:], y[600:]) > 0.9


def test_guesses_keep_the_shares_of_classes_that_the_graph_would_even_out(rng):
    y = 1 * (np.arange(900) % 15 == 0) + 2 * (np.arange(900) % 15 == 1)
    x = rng.normal(size=(900, 3)) + 7 * np.eye(3)[y]
    right = []
    for start in range(0, 450, 90):
        known = start + first_of_each_class(y[start:], 4)
        labelled = Table(x[known], Classes(y[known], np.arange(3)), np.ones(12))
        guesses = propagation.guess_labels(labelled, Table(x, None, np.ones(900)))
        right.append(np.mean(guesses.rows.y.values[12:] == y))
    assert np.mean(right) > 0.97


def test_a_linear_layer_learns_from_an_unlabelled_frame():
    x, y = make_blobs(600, 20, centers=3, cluster_std=3, random_state=0)
    frame, known = pd.DataFrame(x).add_prefix("c"), first_of_each_class(y, 4)
    layer = adapted(MAKERS["nntrf"](0), frame.iloc[known], y[known], unlabeled=frame.iloc[:, ::-1])
    alone = adapted(MAKERS["nntrf"](0), frame.iloc[known], y[known])
    assert not np.allclose(layer(x), alone(x), atol=0.1)
    assert accuracy(pipeline_of([nntrf.KNNLayer(1)], layer(x[known]), y[known]), layer(x), y) > 0.95


@pytest.mark.parametrize("why", ["only with classes", "no better than chance"])
def test_where_guesses_cannot_help_the_labelled_rows_decide(why, rng):
    y = X[:, 0] + 0.1 if "classes" in why else np.arange(120) // 40
    with pytest.warns(UserWarning, match=why):
        layer = adapted(LAYERS["nntrf"](), X, y, unlabeled=make_rows(200, 1)[0])
    close(layer(X), adapted(LAYERS["nntrf"](), X, y)(X))


def test_unlabelled_rows_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match="`unlabeled` has 3"):
        adapted(LAYERS["nntrf"](), X, Y, unlabeled=X[:, :3])
    with pytest.raises(ValueError, match="takes neither `unlabeled`"):
        pipeline_of([nntrf.KNNLayer()], X, Y, unlabeled=X)
    frame, y = make_table()
    with pytest.raises(ValueError, match="must have the columns of `x`.*'Age'"):
        steps = [nntrf.TableEncoder(), LAYERS["nntrf"]()]
        pipeline_of(steps, frame, y, unlabeled=frame.drop(columns="Age"))


def movement(model, earlier, x):
    before = earlier.embed(x)
    return np.sqrt(((model.embed(x) - before) ** 2).mean(axis=0).sum() / before.var(axis=0).sum())


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.slow
def test_an_update_keeps_the_picture_and_leaves_the_earlier_model(name):
    x, y = make_blobs(1100, 6, centers=4, cluster_std=2, random_state=0)
    earlier = pipeline_of([MAKERS[name](0), nntrf.KNNLayer()], x[:500], y[:500])
    weights, renamed = earlier.get_weights(), y[:550]
    updated = pipeline_of([MAKERS[name](1), nntrf.KNNLayer()], x[:550], renamed, align_to=earlier)
    assert movement(updated, earlier, x[:500]) < 0.15
    assert accuracy(updated, x[550:], y[550:]) > accuracy(earlier, x[550:], y[550:]) - 0.02
    np.testing.assert_equal(earlier.get_weights(), weights)


def test_any_layout_is_followed():
    earlier = adapted(MAKERS["nntrf"](0), X, Y)
    turned = np.array([[0, -3], [3, 0]])
    for weight in (earlier.kernel, earlier.bias):
        weight.assign(weight.numpy() @ turned)
    close(adapted(MAKERS["nntrf"](0), X, Y, align_to=earlier)(X), earlier(X), 0.02)


@pytest.mark.slow
def test_a_new_class_gets_a_free_place():
    x, y = make_blobs(750, 10, centers=5, random_state=0)
    earlier = pipeline_of([MAKERS["nonlinear"](0), nntrf.KNNLayer()], x[y > 0], y[y > 0])
    updated = pipeline_of(
        [MAKERS["nonlinear"](1), nntrf.KNNLayer()], x[::2], y[::2], align_to=earlier
    )
    assert movement(updated, earlier, x[y > 0]) < 0.15
    assert accuracy(updated, x[1::2], y[1::2]) > 0.98


def test_what_cannot_be_aligned_is_refused():
    earlier = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer()], X, Y)
    cases = {
        "needs `size=2`": ([nntrf.NonlinearLayer(3)], X),
        "Make new layers": ([earlier.reducer], X),
        "cannot take these rows": ([LAYERS["nntrf"]()], X[:, :3]),
    }
    for message, (steps, x) in cases.items():
        with pytest.raises(ValueError, match=message):
            pipeline_of(steps, x, Y, align_to=earlier)

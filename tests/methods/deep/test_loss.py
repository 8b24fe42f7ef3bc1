import keras
import numpy as np
import pytest
from helpers import close
from hypothesis import given
from hypothesis import strategies as st

import keras_nntrf as nntrf
from keras_nntrf.methods.deep.loss import DrawnBatchLoss


def by_hand(task, y, z, weights=None, units=None):
    weights = np.ones(len(z)) if weights is None else weights
    units, losses = np.arange(len(z)) if units is None else units, []
    for row in range(len(z)):
        votes = weights * np.exp(-np.linalg.norm(z - z[row], axis=1)) * (units != units[row])
        shares = votes / (votes.sum() or 1)
        if task == "classification":
            share = shares[y == y[row]].sum()
            loss = -np.log(share + 1e-7) if share else 0
        elif task == "multilabel":
            loss = -np.log(np.where(y[row], shares @ y, shares @ (1 - y)) + 1e-7).mean()
        else:
            loss = np.mean((shares @ y - y[row]) ** 2)
        losses.append(weights[row] * loss * votes.any())
    return np.array(losses)


def make_targets(task, rng, num_rows=12):
    if task == "multilabel":
        return np.vstack(
            [np.ones((2, 3)), np.zeros((2, 3)), rng.integers(2, size=(num_rows - 4, 3))]
        )
    return (
        rng.integers(4, size=num_rows)
        if task == "classification"
        else rng.normal(size=(num_rows, 2))
    )


TASKS = ["classification", "multilabel", "regression"]


@pytest.mark.parametrize("task", TASKS)
@given(seed=st.integers(0, 1000), is_weighted=st.booleans(), is_named=st.booleans())
def test_matches_numpy(task, seed, is_weighted, is_named):
    rng = np.random.default_rng(seed)
    y, z = make_targets(task, rng), rng.normal(size=(12, 3)) + 50
    weights = np.append(rng.integers(3, size=8), np.ones(4))[::-1] if is_weighted else None
    loss = nntrf.SoftNeighborLoss(task if is_named else "auto", reduction=None)
    close(loss(y, z, weights), by_hand(task, y, z, weights), 2e-3)


def test_one_hot_rows_are_classes_and_the_default_is_the_mean(rng):
    y, z = rng.integers(3, size=20), rng.normal(size=(20, 2))
    for labels in (y, y[:, None], np.eye(3)[y]):
        close(nntrf.SoftNeighborLoss()(labels, z), by_hand("classification", y, z).mean(), 1e-4)


def test_rows_of_a_unit_do_not_vote_for_each_other(rng):
    y, z, units = rng.integers(2, size=20), rng.normal(size=(20, 2)), np.arange(20) // 4
    found = DrawnBatchLoss("classification", reduction=None)(np.column_stack([y, units]), z)
    close(found, by_hand("classification", y, z, units=units), 1e-4)


def gradient(task, y, z):
    """By one step of gradient descent on a table of points, which works on every backend."""
    table = keras.layers.Embedding(*z.shape, weights=[np.float32(z)])
    model = keras.Sequential([keras.Input((), dtype="int32"), table])
    model.compile(keras.optimizers.SGD(1.0), nntrf.SoftNeighborLoss(task))
    assert np.isfinite(model.train_on_batch(np.arange(len(z)), y))
    return z - table.get_weights()[0]


@pytest.mark.parametrize("task", TASKS)
def test_the_gradient_matches_finite_differences(task, rng):
    y, z, step = make_targets(task, rng), rng.normal(size=(12, 2)), 1e-6 * rng.normal(size=(12, 2))
    change = (by_hand(task, y, z + step) - by_hand(task, y, z - step)).mean() / 2
    close(1e6 * (gradient(task, y, z) * step).sum(), 1e6 * change, 1e-3)


@pytest.mark.parametrize("task", ["auto", "classification", "regression"])
def test_equal_points_far_points_and_lone_rows_are_safe(task):
    z = np.array([[0, 0], [0, 0], [0, 0], [1e4, 0], [3, 4.0]])
    assert np.isfinite(gradient(task, np.array([0, 0, 1, 1, 2]), z)).all()
    assert float(nntrf.SoftNeighborLoss(task)(np.array([1]), z[:1])) == 0


@pytest.mark.slow
def test_a_model_learns_under_it_and_is_saved_with_it(tmp_path):
    x, y = nntrf.datasets.make_doughnut(1000, seed=0)
    layers = [keras.layers.Rescaling(8, -4), keras.layers.Dense(32, "relu"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.compile(keras.optimizers.Adam(0.03), nntrf.SoftNeighborLoss("classification"))
    history = model.fit(x, y, batch_size=200, epochs=40, class_weight={0: 1, 1: 1.1}, verbose=0)
    assert history.history["loss"][-1] < 0.6 * history.history["loss"][0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.loss.task == "classification"
    close(loaded.evaluate(x, y, 200, verbose=0), model.evaluate(x, y, 200, verbose=0))


def test_outputs_that_are_no_rows_are_refused():
    with pytest.raises(ValueError, match="pooling or `Flatten`"):
        nntrf.SoftNeighborLoss()(np.arange(4), np.zeros((4, 3, 2)))


def test_rows_vote_within_their_block(rng):
    y, z, weights = rng.normal(size=(24, 1)), rng.normal(size=(24, 2)), rng.uniform(size=24)
    loss = DrawnBatchLoss("regression", num_blocks=3, reduction=None)
    blocks = zip(*(np.split(part, 3) for part in (y, z, weights)), strict=True)
    expected = np.concatenate([by_hand("regression", *block) for block in blocks])
    close(loss(np.column_stack([y, np.arange(24)]), z, weights), expected, 1e-3)

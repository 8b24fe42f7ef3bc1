import datetime
import itertools

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import close, make_rows
from hypothesis import given
from hypothesis import strategies as st

from keras_nntrf.data import sources
from keras_nntrf.data.moments import Moments
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_table

X, Y = make_rows(30)
NAMES = list("abcd")
FRAME = pd.DataFrame(X, columns=NAMES)
PAIRS = tf.data.Dataset.from_tensor_slices((X, Y))


def read(x=X, y=None, task="auto", **kwargs):
    return read_table(Source(x, y, **kwargs), task=task).for_training()


class Batches(keras.utils.PyDataset):
    def __init__(self, count=3):
        super().__init__()
        self.count, self.buffer = count, np.empty((10, 4))

    @property
    def num_batches(self):
        return self.count

    def __getitem__(self, index):
        rows = slice(index % 3 * 10, index % 3 * 10 + 10)
        self.buffer[:] = X[rows]
        return self.buffer, Y[rows]


def generated(rows):
    shapeless = (tf.TensorSpec(None, "float64"), tf.TensorSpec(None, "int64"))
    return tf.data.Dataset.from_generator(rows, output_signature=shapeless)


CONTAINERS = {
    "lists": lambda: read(X.tolist(), Y.tolist()),
    "tensors": lambda: read(keras.ops.convert_to_tensor(X), keras.ops.convert_to_tensor(Y)),
    "objects": lambda: read(X.astype(object), Y.astype(object)),
    "pandas": lambda: read(FRAME.set_axis([7] * 30), pd.Series(Y)),
    "nullable": lambda: read(FRAME.astype("Float64"), pd.DataFrame(Y, dtype="Int64")),
    "arrow": lambda: read(FRAME.convert_dtypes(dtype_backend="pyarrow"), Y),
    "polars": lambda: read(pl.DataFrame(X, NAMES), pl.Series(Y)),
    "dict": lambda: read({name: FRAME[[name]].to_numpy() for name in NAMES}, Y),
    "rank 3": lambda: read(X.reshape(5, 6, 4), Y.reshape(5, 6)),
    "unbatched": lambda: read(PAIRS),
    "batched": lambda: read(PAIRS.batch(7)),
    "endless": lambda: read(PAIRS.batch(10).repeat(), steps=3),
    "endless rows": lambda: read(PAIRS.repeat(), steps=30),
    "filtered": lambda: read(PAIRS.filter(lambda x, y: True)),
    "dataset of dicts": lambda: read(tf.data.Dataset.from_tensor_slices((dict(FRAME), Y))),
    "cut short": lambda: read(PAIRS.repeat().filter(lambda x, y: True).take(30)),
    "repeated once": lambda: read(PAIRS.repeat(1).filter(lambda x, y: True)),
    "generator": lambda: read(generated(lambda: zip(X, Y, strict=True))),
    "PyDataset": lambda: read(Batches()),
    "endless PyDataset": lambda: read(Batches(None), steps=3),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_table(name):
    table = CONTAINERS[name]()
    np.testing.assert_array_equal(table.x, X)
    np.testing.assert_array_equal(table.y.values, Y)


def test_a_shuffled_dataset_stays_aligned():
    ids = np.arange(30)
    data = tf.data.Dataset.from_tensor_slices((ids[:, None], ids % 3, ids + 1.0))
    table = read(data.shuffle(30, seed=0).batch(4))
    np.testing.assert_array_equal(table.y.values, table.x[:, 0] % 3)
    np.testing.assert_array_equal(table.weights, table.x[:, 0] + 1)


def test_missing_values_of_every_kind_become_nan():
    columns = {
        "int": pd.array([1, None], "Int64"),
        "bool": pd.array([True, None], "boolean"),
        "object": np.array([1, pd.NA], object),
        "empty": [None, None],
    }
    expected = [[1, 1, 1, np.nan], [np.nan] * 4]
    np.testing.assert_array_equal(read(pd.DataFrame(columns), [0, 1]).x, expected)
    polars = pl.DataFrame({"a": [1, None], "b": [True, None], "c": [1.0, None], "d": [None, None]})
    np.testing.assert_array_equal(read(polars, [0, 1]).x, expected)
    np.testing.assert_array_equal(read(np.ma.masked_invalid(expected), [0, 1]).x, expected)


@pytest.mark.parametrize(
    "classes",
    [["a", "b", "é"], [-7, 0, 2**62 + 1], [1.0, 2.0, 5.0], [False, True]],
    ids=["text", "integers", "whole floats", "booleans"],
)
@pytest.mark.parametrize(
    "wrap", [list, np.array, pd.Series, pd.Categorical, pl.Series, lambda y: np.array(y)[:, None]]
)
def test_labels(classes, wrap):
    codes = (Y + 1) % len(classes)
    targets = read(X, wrap([classes[code] for code in codes])).y
    assert targets.classes.tolist() == classes
    np.testing.assert_array_equal(targets.values, codes)


def test_one_hot_rows_and_text_tensors_are_classes():
    np.testing.assert_array_equal(read(X, np.eye(3)[Y]).y.values, Y)
    np.testing.assert_array_equal(read(X, pd.get_dummies(Y)).y.values, Y)
    words = tf.data.Dataset.from_tensor_slices((X, np.array(["a", "b", "é"])[Y]))
    assert read(words).y.classes.tolist() == ["a", "b", "é"]


def test_the_task_follows_the_labels():
    assert read(X, X[:, 0]).y.task == "regression"
    assert read(X, X[:, :2]).y.width == 2
    assert read(X, Y, "regression").y.task == "regression"
    assert read(np.ones((255, 1)), np.arange(255) % 51).y.width == 51
    with pytest.raises(ValueError, match="task="):
        read(np.ones((254, 1)), np.arange(254) % 51)
    assert read(np.ones((60, 1)), np.arange(60), "classification").y.width == 60


def test_class_weights_multiply_sample_weights():
    table = read(X[:4], list("aaab"), sample_weight=[1, 2, 0, 1], class_weight={"b": 5})
    assert table.weights.tolist() == [1, 2, 5]
    close(read(X[:4], list("aaab"), class_weight="balanced").weights, [2 / 3] * 3 + [2])


def changed(array, value):
    array = np.array(array, dtype=float)
    array[3] = value
    return array


BAD = {
    "no rows": lambda: read(X[:0], Y[:0]),
    "has no rows": lambda: read(PAIRS.take(0)),
    "no columns": lambda: read(X[:, :0], Y),
    "no labels": lambda: read(X),
    "are no labels": lambda: read(PAIRS.map(lambda x, y: x)),
    "only one class": lambda: read(X, 0 * Y),
    "one class, 1,": lambda: read(X, Y, sample_weight=Y == 1),
    "is constant": lambda: read(X, 0 * Y + 0.5),
    "differ in length": lambda: read(X, Y[1:]),
    "`sample_weight` differ": lambda: read(X, Y, sample_weight=[1, 2]),
    "Columns differ": lambda: read({"a": [1, 2], "b": [1]}, [0, 1]),
    "different lengths": lambda: read([[1, 2], [1]], [0, 1]),
    "missing labels, in rows 3": lambda: read(X, changed(Y, np.nan)),
    "missing labels, in rows 1": lambda: read(X[:3], ["a", np.nan, "b"]),
    "all text, all": lambda: read(X[:3], ["a", 1, "b"]),
    "`y` is text": lambda: read(X[:2], ["a", "b"], "regression"),
    "not one-hot": lambda: read(X, 2 * np.eye(3)[Y]),
    "`y` holds infinite": lambda: read(X, changed(Y, np.inf)),
    "'b' hold infinite": lambda: read(FRAME.assign(b=-np.inf), Y),
    "beyond float32": lambda: read(changed(X, 1e39), Y),
    "'city' hold text": lambda: read(FRAME.assign(city="Rome"), Y),
    "'1' hold text": lambda: read([[1, "a"], [2, "b"]], [0, 1]),
    "'day' hold dates": lambda: read(FRAME.assign(day=pd.Timestamp("2020-01-01", tz="UTC")), Y),
    "'on' hold dates": lambda: read(pl.DataFrame({"on": [datetime.date(2020, 1, 1)] * 30}), Y),
    "not real numbers": lambda: read(X * 1j, Y),
    "repeated: 'a'": lambda: read(FRAME[["a", "b", "a"]], Y),
    "is sparse": lambda: read(X, scipy.sparse.csr_matrix(np.eye(3)[Y])),
    "sparse or ragged": lambda: read(tf.ragged.constant([[1.0], [2.0, 3.0]]), [0, 1]),
    "Columns 0 hold infinite": lambda: read(scipy.sparse.csr_array([[np.inf, 0]]), [0]),
    "reshape": lambda: read(X[:, 0], Y),
    "Received: generator": lambda: read((row for row in X), Y),
    "negative": lambda: read(X, Y, sample_weight=changed(Y, -1)),
    "All weights are zero": lambda: read(X, Y, sample_weight=0 * Y),
    "not in `y`: 7": lambda: read(X, Y, class_weight={7: 1}),
    "at least 0": lambda: read(X, Y, class_weight={1: -1}),
    "needs class labels": lambda: read(X, X[:, 0], class_weight="balanced"),
    "is endless. Pass `steps`": lambda: read(PAIRS.repeat()),
    "dataset is endless": lambda: read(
        PAIRS.repeat().filter(lambda x, y: True).shuffle(9).batch(4).prefetch(1)
    ),
    "is endless": lambda: read(Batches(None)),
    "in its elements": lambda: read(PAIRS, Y),
    "datasets only": lambda: read(X, Y, steps=2),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


@pytest.mark.parametrize("data", [PAIRS, PAIRS.batch(4)])
def test_an_endless_generator_is_refused(data, monkeypatch):
    monkeypatch.setattr(sources, "MAX_UNCOUNTED_BATCHES", 50)
    monkeypatch.setattr(sources, "MAX_UNCOUNTED_SINGLE_ROWS", 2000)
    with pytest.raises(ValueError, match="looks endless.*`steps`"):
        read(
            tf.data.Dataset.from_generator(
                lambda: itertools.cycle(list(data)), output_signature=data.element_spec
            )
        )


@given(st.integers(0, 1000), st.sampled_from([0, 1e9]), st.sampled_from([20, 100_000]))
def test_moments_match_numpy(seed, offset, num_rows):
    rng = np.random.default_rng(seed)
    x, weights = offset + rng.normal(size=(num_rows, 3)), rng.random(num_rows)
    x[: int(0.9 * num_rows), 1] = np.nan
    moments = Moments.of(x, weights)
    mean, spread = moments.mean, moments.deviation
    for column in range(3):
        present = ~np.isnan(x[:, column])
        values = x[present, column] - offset
        close(mean[column] - offset, np.average(values, weights=weights[present]))
        close(spread[column] ** 2, np.cov(values, aweights=weights[present], ddof=0))


def test_constant_and_empty_columns_do_not_vary(rng):
    scaling = Scaling.from_moments(
        Moments.of(np.tile([0.1, np.nan, 1e30], (50, 1)), rng.random(50))
    )
    assert not scaling.varies.any()
    assert scaling.mean.tolist() == [0.1, 0, 1e30]

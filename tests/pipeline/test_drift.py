"""Which column of a batch differs from the training rows."""

import pickle
import sys
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from helpers import (
    FRAME,
    ROOT,
    X,
    Y,
    close,
    make_patients,
    make_rows,
    make_table,
    pipeline_of,
    quick_layer,
)
from hypothesis import given
from hypothesis import strategies as st

import keras_nntrf as nntrf
from keras_nntrf.methods.answers import drift

START = pd.Timestamp("2024-01-01")
WORDS = np.array([f"word{number}" for number in range(60)])


def orders(num_rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "price": np.where(rng.random(num_rows) < 0.1, np.nan, rng.lognormal(3, 1, num_rows)),
            "items": rng.poisson(1, num_rows),
            "version": 2.0,
            "plan": rng.choice(["free", "paid", "trial"], num_rows, p=[0.7, 0.25, 0.05]),
            "shop": [f"shop{number}" for number in rng.zipf(1.5, num_rows)],
            "day": START + pd.to_timedelta(rng.integers(300, size=num_rows), "D"),
            "note": list(map(" ".join, rng.choice(WORDS, (num_rows, 5)))),
            "vector": list(rng.normal(size=(num_rows, 12))),
        }
    )


@pytest.fixture(scope="module")
def model():
    encoder, frame = nntrf.TableEncoder(text=["note"], target_encoding=True), orders(1500, 0)
    return pipeline_of([encoder, quick_layer()], frame, frame["items"] > 0)


@pytest.mark.parametrize(("num_rows", "num_batches"), [(100, 30), (3000, 5)])
def test_clean_batches_are_seldom_flagged(model, num_rows, num_batches):
    batches = (orders(num_rows, seed + 1) for seed in range(num_batches))
    assert sum(model.drift(batch).is_shifted.any() for batch in batches) <= num_batches // 10


CHANGES = {
    "another unit": ("price", lambda column: 100 * column),
    "blank": ("price", lambda column: np.nan),
    "stuck at its median": ("items", lambda column: 1),
    "a constant that rises": ("version", lambda column: 2.01),
    "a constant that falls": ("version", lambda column: 1.99),
    "a new category": ("plan", lambda column: column.mask(column.index < 8, "family")),
    "new codes": ("shop", lambda column: "id-" + column),
    "far dates": ("day", lambda column: column + pd.Timedelta(days=900)),
    "blank texts": ("note", lambda column: ""),
    "another language": ("note", lambda column: column.str.replace("word", "wort")),
    "a dead embedding": ("vector", lambda column: column * 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_changed_column_comes_first(model, change):
    (name, changed), batch = CHANGES[change], orders(100, 1)
    found = model.drift(batch.assign(**{name: changed(batch[name])}))
    assert found.index[0] == name and found.is_shifted.iloc[0] and found.is_shifted.sum() <= 2
    assert sorted(found.index) == sorted(batch)


def test_the_days_after_the_training_are_no_change(model):
    batch = orders(500, 1).assign(day=START + pd.to_timedelta(295 + np.arange(500) % 14, "D"))
    assert not model.drift(batch).is_shifted["day"]


def test_the_distance_is_that_of_kolmogorov_and_smirnov():
    x, y = make_rows(2000)
    batch = make_rows(1000, seed=1)[0] + np.array([0, 0, 0.5, 0])
    found = pipeline_of([quick_layer()], x, y).drift(batch)
    assert found.index[found.is_shifted].tolist() == [2]
    close(found.distance.sort_index(), scipy.stats.ks_2samp(x, batch).statistic, 0.03)


@pytest.mark.filterwarnings("ignore:Columns .* vary too little")
@pytest.mark.parametrize("has_encoder", [False, True])
def test_a_large_offset_leaves_that_distance_alone(has_encoder, rng):
    offsets = {"seconds": 1.7e9, "millis": -1.7e12, "latitude": 47.4, "unset": 1.7e9}
    units = np.array([30, 5, 1e-5, 30])
    x, batch = (
        pd.DataFrame(units * rng.normal(shift, size=(1500, 4)), columns=list(offsets)) + offsets
        for shift in (0, 0.8)
    )
    x.loc[:99, "unset"] = batch.loc[:99, "unset"] = 0
    steps = [*[nntrf.TableEncoder()] * has_encoder, quick_layer()]
    model = pickle.loads(pickle.dumps(pipeline_of(steps, x, x.seconds > 1.7e9)))
    found = model.drift(batch).loc[list(offsets)]
    close(found.distance.to_numpy(), scipy.stats.ks_2samp(x, batch).statistic, 0.04)
    assert found.is_shifted.all() and not model.drift(x).distance.any()


@pytest.mark.parametrize("min_frequency", [None, 3])
def test_many_categories_are_no_drift_of_the_training_rows(min_frequency, rng):
    x, new = (pd.DataFrame({"sku": rng.integers(500, size=900)}) for _ in range(2))
    encoder = nntrf.TableEncoder(categorical=["sku"], min_frequency=min_frequency)
    model = pipeline_of([encoder, quick_layer()], x, x.sku % 2)
    assert model.drift(x).distance.max() < 1e-6
    for batch in (x[:300], pd.concat([x[:450], new[:450]])):
        assert not model.drift(batch).is_shifted.any()
    assert model.drift(new + 500).is_shifted.all()


def test_no_question_touches_the_warning_filters(model, monkeypatch):
    batch, callers, real = orders(50, 1).assign(plan="gift"), set(), warnings.catch_warnings

    def spy(**settings):
        callers.add(sys._getframe(1).f_globals["__name__"].partition(".")[0])
        return real(**settings)

    with real(action="error"), monkeypatch.context() as patch:
        patch.setattr(warnings, "catch_warnings", spy)
        model.drift(batch)  # which says nothing of the unseen plans
        for question in (model.embed, model.novelty):
            with pytest.raises(UserWarning, match="'plan' are unseen"):
                question(batch)
    assert "keras_nntrf" not in callers


@given(st.lists(st.integers(1, 500), min_size=4, max_size=4))
def test_a_question_gets_scipys_g_test(counts):
    table = np.reshape(counts, (2, 2))
    expected = scipy.stats.chi2_contingency(table, lambda_="log-likelihood").pvalue
    close(drift._p_values(table[:, :1], table.sum(axis=1, keepdims=True)), [expected])


@pytest.mark.also_on_jax
def test_it_is_saved_and_holds_no_value_of_a_row(model):
    batch = orders(100, 1).assign(price=1.0)
    loaded = pickle.loads(pickle.dumps(model))
    pd.testing.assert_frame_equal(loaded.drift(batch.iloc[:, ::-1]), model.drift(batch))
    edges = model.records().drift.summary_edges.numpy()
    assert not np.isin(np.float32(orders(1500, 0).price), edges).any()


def test_only_weights_that_are_counts_count():
    x, y = make_rows(900)
    by_class = pipeline_of([quick_layer()], x, y, class_weight={1: 20})
    assert not by_class.drift(x).is_shifted.any()
    by_value = pipeline_of([quick_layer()], x, y, sample_weight=np.exp(2 * x[:, 2]))
    assert not by_value.drift(x).is_shifted.any()
    by_row = pipeline_of([quick_layer()], x, y, sample_weight=np.where(x[:, 2] > -3, 9, 1))
    assert by_row.drift(x).index[0] == 2 and by_row.drift(x).is_shifted[2]


def test_a_groups_rows_tell_no_more_than_one_row_of_its_own_columns(rng):
    x, y, groups = make_patients(30, 10)
    model = pipeline_of([quick_layer()], x, y, groups=groups)
    batches = rng.normal(size=(10, 300, 12))
    assert sum(model.drift(batch).is_shifted.any() for batch in batches) <= 1
    assert model.drift(batches[0] + 5 * np.eye(12)[3]).is_shifted[3]


def test_sparse_rows(rng):
    x = scipy.sparse.random_array((600, 40), density=0.2, format="csr", random_state=rng)
    model = pipeline_of([quick_layer()], x[:300], np.arange(300) % 2)
    assert not model.drift(x[300:]).is_shifted.any()
    found = model.drift(x[300:].toarray() * (np.arange(40) != 7))
    assert found.index[found.is_shifted].tolist() == [7]


def test_the_users_names_pass_a_layer_of_keras_and_a_search():
    model = pipeline_of([keras.layers.Normalization(), quick_layer()], FRAME, Y)
    assert model.drift(FRAME.assign(d=0.0)).index[0] == "d"
    frame, y = make_table()
    space = {"size": 1, "iterations": 5, "sigmoid": False, "decay": 1, "hidden_size": None}
    tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(**space))
    tuner.search(frame, y, verbose=0)
    assert tuner.get_best_models()[0].drift(frame.assign(Age=3)).index[0] == "Age"


def test_what_cannot_be_compared_is_named(model):
    with pytest.raises(ValueError, match="has none"):
        model.drift(orders(5, 1)[:0])
    with pytest.raises(ValueError, match="missing: 'plan'"):
        model.drift(orders(5, 1).drop(columns="plan"))
    with pytest.raises(ValueError, match="Adapt again"):
        keras.saving.load_model(ROOT / "tests/released/0.2.0/several_labels.keras").drift(X)

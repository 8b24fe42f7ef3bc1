"""Columns of many categories, encoded by their targets' means."""

import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from helpers import adapted, close, pipeline_of
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score
from sklearn.model_selection import TimeSeriesSplit
from sklearn.preprocessing import TargetEncoder

import keras_nntrf as nntrf
from keras_nntrf.backend import NUMPY
from keras_nntrf.data.columns.encodings import Codes
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_for_folds
from keras_nntrf.data.target_means import Cells, TargetMeans
from keras_nntrf.validation.folds import with_relations


def shops(count, rows_each=4):
    rng = np.random.default_rng(count)
    shop, w = np.tile(np.arange(count), rows_each), rng.normal(size=count * rows_each)
    y = rng.normal(size=count)[shop] + 0.5 * w + 0.3 * rng.normal(size=len(w))
    return pd.DataFrame({"shop": [f"Shop {number}" for number in shop], "w": w}), y


def encoder_of(x, y, **settings):
    return adapted(nntrf.TableEncoder(target_encoding=True, **settings), x, y)


def training_means(x, y, groups=None, cv=None, as_sparse=False):
    table = with_relations(read_for_folds(Source(x, y), "regression", True), groups, cv)
    encoder = encoder_of(x, y)
    found = encoder.transform_training_rows(table, as_sparse).x
    return (found.toarray() if as_sparse else found)[:, encoder.output_names.index("shop:mean")]


def test_means_are_scikit_learns_with_the_prior_of_a_random_effects_model():
    x, y = shops(200)
    by_shop = y.reshape(4, 200)
    within = by_shop.var(axis=0, ddof=1).mean()
    between = by_shop.mean(axis=0).var(ddof=1) - within / 4
    expected = TargetEncoder(smooth=within / between).fit(x[["shop"]], y).transform(x[["shop"]])
    encoder = encoder_of(x, y)
    assert encoder.output_names[-3:] == ["shop:count", "shop:mean", "w"]
    close(np.asarray(encoder(x))[:, -3:-1], np.c_[np.full(800, np.log(5)), expected - y.mean()])
    assert not np.asarray(encoder({"shop": ["Shop 999"], "w": [0]})).any()


@pytest.mark.parametrize(("count", "width"), [(12, 13), (13, 15)])
def test_twelve_categories_stay_one_hot(count, width):
    assert len(encoder_of(*shops(count)).output_names) == width


@pytest.mark.parametrize(("count", "num_flags"), [(100, 100), (101, 12)])
def test_a_category_in_one_percent_of_the_rows_keeps_its_flag(count, num_flags):
    assert len(encoder_of(*shops(count, 12)).output_names) == num_flags + 3


@pytest.mark.parametrize(("count", "num_without_mean"), [(50, 0), (52, 2)])
def test_past_the_most_categories_the_rarest_share_a_mean(count, num_without_mean, monkeypatch):
    monkeypatch.setattr("keras_nntrf.data.columns.vocabularies._MOST_LEVELS", 50)
    x, y = shops(count)
    means = np.asarray(encoder_of(x, y)(x[:count]))[:, -2]
    assert count - len(set(means)) == max(num_without_mean - 1, 0)


@pytest.mark.parametrize("count", [100, 1001, 5000])
@pytest.mark.slow
def test_no_number_of_categories_is_a_cliff(count):
    x, y = shops(count)
    layers = [nntrf.TableEncoder(target_encoding=True), nntrf.MLPLayer(2, restarts=1, seed=0)]
    model = pipeline_of(layers, x[count:], y[count:])
    assert r2_score(y[:count], model(x[:count])) > 0.75


def test_a_training_row_does_not_get_its_own_target(rng):
    x, y = shops(500, 3)[0], rng.normal(size=1500)
    assert np.corrcoef(np.asarray(encoder_of(x, y)(x))[:, -2], y)[0, 1] > 0.5
    assert abs(np.corrcoef(training_means(x, y), y)[0, 1]) < 0.15
    close(training_means(x, y, as_sparse=True), training_means(x, y))
    layers = [nntrf.TableEncoder(target_encoding=True), nntrf.BoostedTreesLayer(seed=0)]
    assert pipeline_of(layers, x, y).held_out_score < 0.05


def test_a_count_does_not_reveal_a_weight_that_follows_the_label(rng):
    levels, y = np.arange(60) % 3, rng.integers(2, size=60)
    cells, units = Cells.of(levels, 3, np.arange(60)), np.arange(60)
    means = TargetMeans([cells], y[:, None], 1.0 + 9 * y, units, 0 * units, (1 + 9 * y).sum())
    close(means.by_row(cells)[:, 0], np.full(60, np.log(20)))


def test_nor_that_of_its_copies_its_group_or_later_rows():
    x, y = shops(100)
    assert not training_means(x[:100].loc[[*range(100)] * 3], np.tile(y[:100], 3)).any()
    assert not training_means(x, y, groups=x.shop).any()
    by_time = training_means(x, y, cv=TimeSeriesSplit(3))
    assert not by_time[:100].any() and np.corrcoef(by_time[100:200], y[:100])[0, 1] > 0.999


def test_a_table_of_one_category_is_not_taken_for_copies():
    x, y = shops(100)
    assert np.corrcoef(training_means(x[["shop"]], y), y)[0, 1] > 0.6


@pytest.mark.parametrize(("num_differing", "are_copies"), [(10, True), (11, False)])
def test_equal_rows_are_copies_unless_a_tenth_differ_in_their_targets(num_differing, are_copies):
    x, y = shops(100, 1)
    twice = np.append(y, y + (np.arange(100) < num_differing))
    assert training_means(pd.concat([x, x]), twice).any() != are_copies


def test_copies_that_no_query_would_match_do_not_count_in_the_totals(rng):
    x = shops(100)[0].assign(w=rng.integers(1000, size=400))
    x, y = pd.concat([x, *[x[:8]] * 4]), np.append(np.repeat([30, 1], [8, 392]), [30] * 32)
    stack = nntrf.StackedLayer(members=[nntrf.MLPLayer(2, restarts=1)], task="regression", seed=0)
    model = pipeline_of(
        [nntrf.TableEncoder(target_encoding=True), stack, nntrf.KNNLayer("auto")], x, y
    )
    assert not model.predictor.repeated_shares.numpy().any()


def test_many_classes_give_few_outputs():
    x = shops(300)[0]
    assert len(encoder_of(x, x.shop.str[:7]).output_names) == 12 + 1 + 12 + 1


def test_rare_categories_are_not_stored():
    x, y = shops(30, 6)
    x.loc[:3, "shop"] = "Secret shop"
    assert b"Secret" not in pickle.dumps(encoder_of(x, y, min_frequency=5))


def test_it_needs_labels():
    with pytest.raises(ValueError, match="no labels"):
        encoder_of(shops(20)[0], None)


@given(st.sets(st.integers(-20, 20), max_size=20))
def test_codes_are_found_by_a_binary_search(codes):
    known, values = sorted(codes), np.array([np.nan, *range(-22, 22)])
    expected = [0] + [known.index(value) + 1 if value in known else -1 for value in values[1:]]
    assert Codes("code", tuple(known), False).places(NUMPY, values).tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 2001])
def test_exports_look_up_texts_and_codes(count, tmp_path):
    x, y = shops(count, 2)
    x["code"] = pd.Categorical(np.arange(len(x)) % count * 3)
    model = pipeline_of([nntrf.TableEncoder(target_encoding=True)], x, y)
    inputs = {
        "shop": np.array([["Shop 7"], ["SHOP 8"], ["shop 9"], ["other"], [""]], object),
        "w": np.zeros((5, 1), np.float32),
        "code": np.float32([[0], [3], [4], [3 * count - 3], [np.nan]]),
    }
    expected = model({name: values[:, 0] for name, values in inputs.items()})
    model.export(tmp_path / "m.onnx", "onnx", verbose=False)
    close(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs)[0], expected)
    model.export(tmp_path / "m", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "m")
    close(loaded.serve({name: tf.constant(values) for name, values in inputs.items()}), expected)


def test_a_transformer_and_compare_use_it():
    x, y = shops(300)
    found = nntrf.compare(
        x, y, reducers={"all": None}, predictors={"knn": nntrf.MLPLayer(2)}, verbose=0
    )
    assert found.score.mean() > 0.5
    reducer = nntrf.NNTrfTransformer(1, restarts=1, random_state=0).fit(x[300:], y[300:])
    assert abs(np.corrcoef(reducer.transform(x[:300])[:, 0], y[:300])[0, 1]) > 0.85


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("memory_budget", [None, 5000])
@pytest.mark.slow
def test_a_search_uses_it(memory_budget):
    x, y = shops(150, 10)
    space = {"size": 1, "iterations": 20, "sigmoid": False, "decay": 1, "hidden_size": None}
    tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(**space))
    tuner.search(x[300:], y[300:], memory_budget=memory_budget, verbose=0)
    assert r2_score(y[:300], tuner.get_best_models()[0](x[:300])) > 0.7

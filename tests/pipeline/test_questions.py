"""A model's parts, and a row's place, neighbours and novelty."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import LAYERS, REDUCERS, ROOT, X, Y, close, make_rows, make_table, pipeline_of
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import TimeSeriesSplit
from sklearn.neighbors import NearestNeighbors

import keras_nntrf as nntrf
from keras_nntrf.methods.answers import novelty

DIGITS, DIGIT_LABELS = load_digits(return_X_y=True)


@pytest.mark.every_backend
@pytest.mark.parametrize("reducer", REDUCERS)
@pytest.mark.slow
def test_raw_rows_get_the_same_answers_after_saving(reducer, tmp_path):
    frame, y = make_table()
    steps = [nntrf.TableEncoder(), LAYERS[reducer](), nntrf.KNNLayer("auto")]
    model, new = pipeline_of(steps, frame, y), make_table(seed=1)[0].iloc[:, ::-1]
    assert [model.encoder, model.reducer, model.predictor] == steps
    close(model.embed(new), steps[1](steps[0](new)), 2e-3)  # an unfolding magnifies rounding
    distances, positions = model.neighbors(new, 3)
    expected = NearestNeighbors().fit(model.embed(frame)).kneighbors(model.embed(new), 3)[0]
    close(distances, expected, 2e-3)
    offsets = model.embed(frame.iloc[positions[:, 2]]) - model.embed(new)
    close(np.linalg.norm(offsets, axis=1), distances[:, 2], 2e-3)

    model.save(tmp_path / "m.keras")
    for loaded in (
        keras.saving.load_model(tmp_path / "m.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        close(loaded.embed(new), model.embed(new))
        close(loaded.novelty(new), model.novelty(new))
        np.testing.assert_array_equal(loaded.neighbors(new, 3)[1], positions)
    assert model.novelty(new[:0]).shape == (0,)


def test_a_part_that_is_lacking_is_none_or_named():
    knn_only = pipeline_of([nntrf.KNNLayer()], X, Y)
    assert (knn_only.encoder, knn_only.reducer) == (None, None)
    with pytest.raises(ValueError, match="no reducer"):
        knn_only.embed(X)
    with pytest.raises(ValueError, match="holds 120 rows"):
        knn_only.neighbors(X, 121)
    with pytest.raises(ValueError, match="holds no rows"):
        pipeline_of([LAYERS["nntrf"](), LAYERS["mlp"]()], X, Y).neighbors(X)


@given(st.integers(0, 2**16), st.sampled_from([1, "auto"]), st.integers(1, 12))
def test_positions_count_in_the_data_as_it_was_passed(seed, k, count):
    rng = np.random.default_rng(seed)
    chosen = rng.integers(25, size=60)  # so that most rows are repeated
    x, y, weights = X[chosen], Y[chosen], np.arange(60) % 4
    knn = nntrf.KNNLayer(k)
    knn.adapt(x, y, sample_weight=weights, verbose=0)
    distances, positions = knn.neighbors(X[100:], count)
    close(distances, NearestNeighbors().fit(x[weights > 0]).kneighbors(X[100:], count)[0], 1e-4)
    close(np.linalg.norm(x[positions] - X[100:, None], axis=2), distances, 1e-4)
    assert weights[positions].all()
    assert all(len(set(row)) == count for row in positions)


def test_positions_survive_the_sampling_of_a_stream(tmp_path):
    x, y = make_rows(6000)
    np.save(tmp_path / "x", np.float32(x))
    with pytest.warns(UserWarning, match="sample"):
        steps, rows = [LAYERS["nntrf"](), nntrf.KNNLayer()], np.load(tmp_path / "x.npy", "r")
        model = pipeline_of(steps, rows, y, memory_budget=20_000)
    distances, positions = model.neighbors(X, 1)
    offsets = model.embed(x[positions[:, 0]]) - model.embed(X)
    close(np.linalg.norm(offsets, axis=1), distances[:, 0], 1e-3)


@pytest.mark.parametrize("last", ["knn", "mlp"])
def test_novelty_flags_one_ordinary_row_in_twenty(last):
    x, y = make_rows(6000)
    found = pipeline_of([LAYERS["nntrf"](), LAYERS[last]()], x[:2000], y[:2000]).novelty(x[2000:])
    assert 0.03 < np.mean(found > 0.95) < 0.07
    assert 0.44 < np.mean(found > 0.5) < 0.56


@pytest.mark.parametrize("last", ["knn", "mlp"])
def test_what_is_no_digit_is_novel(last, rng):
    is_known = DIGIT_LABELS < 8
    train = np.flatnonzero(is_known)[::2]
    model = pipeline_of([LAYERS["nntrf"](), LAYERS[last]()], DIGITS[train], DIGIT_LABELS[train])
    for strange in (rng.uniform(0, 16, (50, 64)), np.full((2, 64), np.nan), 10 * DIGITS[:50]):
        assert model.novelty(strange).min() > 0.99
    rest = np.setdiff1d(np.arange(len(DIGITS)), train)
    assert roc_auc_score(~is_known[rest], model.novelty(DIGITS[rest])) > 0.9


def test_copies_and_groups_do_not_make_new_rows_look_novel(rng):
    x, y = make_rows(1400)
    groups = np.arange(400).repeat(4)
    for spread, keywords in ((0, {}), (0.01, {"groups": groups})):
        rows = x[groups] + spread * rng.normal(size=(1600, 4))
        model = pipeline_of([nntrf.KNNLayer()], rows, y[groups], **keywords)
        assert np.mean(model.novelty(x[400:]) > 0.95) < 0.1


def test_the_learned_metrics_see_a_new_class_among_noise(rng, monkeypatch):
    y = np.arange(1500) % 5
    x = np.column_stack([np.eye(5, 3)[y] * 8 - 5 * (y[:, None] == 3), np.zeros((1500, 55))])
    x += rng.normal(size=x.shape)
    train = np.flatnonzero(y[:1000] < 4)

    def auc():
        model = pipeline_of([nntrf.KNNLayer()], x[train], y[train])
        return roc_auc_score(y[1000:] == 4, model.novelty(x[1000:]))

    with_all = auc()
    plain = dict.fromkeys(novelty.METRICS, np.eye(58) / 58**0.5)
    monkeypatch.setattr(novelty, "_metrics", lambda points, labels: plain)
    assert with_all > max(0.85, auc() + 0.05)


def test_a_model_without_rows_keeps_none_for_novelty():
    model = pipeline_of([LAYERS["nntrf"](), LAYERS["mlp"]()], X, Y)
    known = model.require_novelty().weight_values()
    centers = known["centers"] @ known["axes"].T * known["scale"] + known["mean"]
    assert len(centers) <= len(X) // 5
    assert NearestNeighbors().fit(X).kneighbors(centers, 1)[0].min() > 0.01


def test_sparse_rows_and_unknown_categories(rng):
    sparse = scipy.sparse.random_array((300, 80), density=0.1, format="csr", random_state=rng)
    model = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer()], sparse, np.arange(300) % 2)
    close(model.novelty(sparse[:20] * 1.5), model.novelty(sparse[:20].toarray() * 1.5), 0.02)
    frame, y = make_table(300)
    model = pipeline_of([nntrf.TableEncoder(), LAYERS["nntrf"]()], frame, y)
    assert model.novelty(pd.DataFrame({name: [None] for name in frame})) > 0.99


def flagged(model, rows):
    return np.mean(model.novelty(rows) > 0.95)


@pytest.mark.parametrize("last", ["knn", "mlp"])
def test_a_wide_block_hides_no_column_and_can_be_too_ordinary(last, rng):
    x = np.column_stack([rng.uniform(1, 2, 600), np.full(600, 7), rng.normal(0.2, 1, (600, 200))])
    model, new = pipeline_of([LAYERS[last]()], x[:400], x[:400, 2] > 0), x[400:]
    assert flagged(model, new) < 0.12
    for place, value in [(0, 0), (1, 7.1), (slice(2, None), 0), (slice(2, None), 0.2)]:
        changed = new.copy()
        changed[:, place] = value
        assert flagged(model, changed) > 0.95


def test_a_vector_weighs_no_more_than_the_other_columns(rng):
    height = rng.uniform(1, 2, 600)
    frame = pd.DataFrame({"height": height, "span": height + 0.02 * rng.normal(size=600)})
    frame["vector"] = list(rng.normal(size=(600, 200)))
    model = pipeline_of([nntrf.TableEncoder(), nntrf.KNNLayer()], frame[:400], height[:400] > 1.5)
    new = frame[400:][abs(height[400:] - 1.5) > 0.35]
    assert flagged(model, new) < 0.15 and flagged(model, new.assign(span=3 - new.span)) > 0.8
    assert flagged(model, new.assign(vector=new.vector * 0)) > 0.95


def test_a_time_splitter_does_not_blunt_novelty(rng):
    x = np.column_stack([np.arange(600), rng.normal(size=(600, 2))])
    found = [
        pipeline_of([nntrf.KNNLayer()], x, x[:, 1] > 0, cv=cv).novelty(x[::9] * [1, 2, 2])
        for cv in (None, TimeSeriesSplit(3))
    ]
    close(*found, 0.1)


def test_later_dates_are_not_novel(rng):
    frame = pd.DataFrame(rng.normal(size=(900, 3))).assign(
        day=pd.date_range("2024", periods=900, freq="8h")
    )
    model = pipeline_of([nntrf.TableEncoder(), nntrf.KNNLayer()], frame[:750], frame[0][:750] > 0)
    assert flagged(model, frame[750:]) < 0.12


def test_a_released_model_says_to_adapt_again():
    released = keras.saving.load_model(ROOT / "tests/released/0.2.0/several_labels.keras")
    assert released.embed(X).shape == (120, 2)
    for question in (released.novelty, released.neighbors):
        with pytest.raises(ValueError, match="Adapt again"):
            question(X)


def test_a_single_row_can_be_a_series_or_a_dict():
    frame, y = make_table()
    model = pipeline_of([nntrf.TableEncoder(), LAYERS["nntrf"](), nntrf.KNNLayer()], frame, y)
    new = make_table(seed=1)[0][1:2]
    for row in (new.iloc[0], new.iloc[0].to_dict()):
        close(model(row), model(new)[0])
        close(model.embed(row), model.embed(new)[0])
        close(model.novelty(row), model.novelty(new)[0])
        close(model.neighbors(row)[1], model.neighbors(new)[1][0])

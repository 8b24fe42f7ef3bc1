"""Data above the memory budget trains as it would in memory."""

import itertools
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import adapted, close, make_rows, same_training
from hypothesis import given
from hypothesis import strategies as st

import keras_nntrf as nntrf
from keras_nntrf.backend import parallel
from keras_nntrf.data import reading, sources, stream
from keras_nntrf.data.hashing import fingerprint, row_hashes
from keras_nntrf.data.reading import read_rows
from keras_nntrf.data.sources import Source
from keras_nntrf.data.stream import Stream

X, Y = make_rows()
WEIGHTS = np.arange(120) % 4 / 2
NAMES = np.array(["b", "ñ", "a"])
TINY = 100


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(stream, "MAX_ROWS", 50)


def layer(**settings):
    return nntrf.NNTrfLayer(
        **{"size": 2, "iterations": 8, "restarts": 3, "decay": 1, "seed": 0, **settings}
    )


def pairs(*parts):
    return tf.data.Dataset.from_tensor_slices(parts or (X, Y))


def generated(batches):
    """A dataset of whatever the function yields on each pass."""
    signature = (tf.TensorSpec((None, None), tf.float64), tf.TensorSpec((None,), tf.int64))
    return tf.data.Dataset.from_generator(batches, output_signature=signature)


def uneven():
    order = np.random.default_rng().permutation(120)
    return ((X[rows], Y[rows]) for rows in np.split(order, [1, 1, 9, 100]))


def on_disk(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


class Batches(keras.utils.PyDataset):
    num_batches = 4

    def __getitem__(self, index):
        return X[index::4], Y[index::4]


SOURCES = {
    "reshuffled": lambda _: (pairs().shuffle(120).batch(17),),
    "single rows": lambda _: (pairs(),),
    "uneven and empty batches": lambda _: (generated(uneven),),
    "sorted by class": lambda _: (pairs(X[np.argsort(Y)], np.sort(Y)).batch(40),),
    "one-hot": lambda _: (pairs(X, np.eye(3)[Y]).batch(64),),
    "sequences": lambda _: (X.reshape(20, 6, 4), Y.reshape(20, 6)),
    "PyDataset": lambda _: (Batches(),),
    "memmap": lambda folder: (on_disk(folder / "x.npy", X), on_disk(folder / "y.npy", Y)),
    "memmap by columns": lambda folder: (on_disk(folder / "x.npy", np.asfortranarray(X)), list(Y)),
    "frame": lambda _: (pd.DataFrame(X), pd.Series(Y, dtype="category")),
}


@pytest.mark.also_on_jax
@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.slow
def test_every_source_matches_the_fit_in_memory(name, tmp_path):
    data = SOURCES[name](tmp_path)
    assert isinstance(read_rows(Source(*data, memory_budget=TINY), "auto"), Stream)
    same_training(adapted(layer(), *data, memory_budget=TINY), adapted(layer(), X, Y), X)


@pytest.mark.parametrize(
    ("make", "y", "keywords"),
    [
        (lambda: layer(rescale_output=True, sigmoid=True), Y, {"class_weight": "balanced"}),
        (lambda: layer(hidden_size=5), NAMES[Y], {"class_weight": {"a": 3, "b": 0.5}}),
        (lambda: layer(size=1, hidden_size=5, restarts=1), Y, {}),
        (lambda: layer(), Y, {"class_weight": {0: 0}}),
        (lambda: layer(), np.where(np.arange(120) < 70, Y, X[:, 0]), {}),
        (
            lambda: layer(),
            np.round(X[:, :2] * 2) / np.where(np.arange(120) < 90, 1, 2)[:, None],
            {},
        ),
        (lambda: nntrf.MLPLayer(2, iterations=8, restarts=3, seed=0), X[:, :1], {}),
        (lambda: nntrf.AutoAssociativeLayer(2, iterations=8, restarts=3, seed=0), Y, {}),
    ],
)
@pytest.mark.slow
def test_weights_missing_values_and_settings_match_too(make, y, keywords):
    x = X.copy()
    x[:60, 2], x[::7, 1], x[:, 3] = np.nan, np.nan, 0.1
    data = pairs(dict(zip("abcd", x.T, strict=True)), y, WEIGHTS).batch(25)
    expected = adapted(
        make(), pd.DataFrame(x, columns=list("abcd")), y, sample_weight=WEIGHTS, **keywords
    )
    frame = pd.DataFrame(x[:, ::-1], columns=list("dcba"))
    same_training(adapted(make(), data, memory_budget=TINY, **keywords), expected, frame)


def test_a_whole_fit_is_as_good_and_callbacks_see_each_iteration():
    whole, history = nntrf.build_mlp(4, 4, size=2), keras.callbacks.History()
    expected = nntrf.fit_with_restarts(whole, X, Y, restarts=3, seed=0, verbose=0)
    model = nntrf.build_mlp(4, 4, size=2)
    options = {"memory_budget": TINY, "callbacks": [history], "verbose": 0}
    result = nntrf.fit_with_restarts(model, pairs().batch(60), restarts=3, seed=0, **options)
    close(result.losses.min(), expected.losses.min(), 1e-3)
    close(model(X), whole(X), 0.02)
    assert history.epoch == list(range(max(result.iterations)))


def test_restarts_share_their_passes_and_small_data_is_read_once():
    passes = []
    data = generated(lambda: passes.append(1) or [(X, Y)])
    adapted(layer(), data)
    assert len(passes) == 1
    passes.clear()
    read_rows(Source(data, class_weight="balanced", memory_budget=TINY), "auto")
    assert len(passes) == 1
    adapted(layer(restarts=3, iterations=20), data, memory_budget=TINY)
    assert 20 < len(passes) < 2 * 20


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_ROWS", 2000)
    monkeypatch.setattr(parallel, "num_cores", lambda: 1)
    x, y = on_disk(tmp_path / "x.npy", np.tile(X, (3000, 1))), np.tile(Y, 3000)
    wide = layer(hidden_size=5, iterations=1, rescale_output=True)
    adapted(wide, x[:4000], y[:4000], memory_budget=TINY)
    tracemalloc.start()
    adapted(wide, x, y, memory_budget=TINY)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3


def test_a_large_offset_costs_no_digits():
    with pytest.warns(UserWarning, match="vary too little"):
        shifted = adapted(layer(), X + 1e9, Y, memory_budget=TINY)
    close(shifted(X + 1e9), adapted(layer(), X, Y)(X), 5e-3)


def test_a_source_may_reuse_its_buffer():
    class Reusing(Batches):
        buffer = np.empty((30, 4))

        def __getitem__(self, index):
            self.buffer[:] = X[index::4]
            return self.buffer, Y[index::4]

    same_training(adapted(layer(), Reusing(), memory_budget=TINY), adapted(layer(), X, Y), X)


def test_many_blocks_add_up(monkeypatch):
    monkeypatch.setattr(stream, "MAX_ROWS", 2**16)
    x, y = make_rows(100_001)
    settings = {"iterations": 3, "restarts": 2}
    same_training(
        adapted(layer(**settings), x, y, memory_budget=TINY), adapted(layer(**settings), x, y), X
    )


def test_the_best_layer_can_be_refitted_on_a_stream(monkeypatch):
    tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(size=2, iterations=8, decay=1, hidden_size=None))
    tuner.search(X, Y, verbose=0)
    monkeypatch.setattr(sources, "DEFAULT_MEMORY_BUDGET", 1000)
    same_training(tuner.get_best_layer(pairs()), tuner.get_best_layer(), X)


def test_edits_to_a_private_memmap_survive(tmp_path):
    np.save(tmp_path / "x.npy", 0 * X)
    x = np.load(tmp_path / "x.npy", mmap_mode="c")
    x[:] = X
    same_training(adapted(layer(), x, Y, memory_budget=TINY), adapted(layer(), X, Y), X)


def nudged():
    x = X.copy()
    x[77, 2] = np.nextafter(x[77, 2], 0)
    return [(x, Y)]


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (nudged, "are not the same"),
        (lambda: [(X, np.roll(Y, 1))], "are not the same"),
        (lambda: [(-X, Y)], "are not the same"),
        (lambda: [], "had 120 rows, and now has 0"),
        (lambda: itertools.repeat((X, Y)), "now has more"),
        (lambda: [(X, Y + 1)], "a new label"),
        (lambda: [(X[:, :3], Y)], "number of columns"),
    ],
)
def test_changed_content_is_named_and_the_layer_stays(later, message):
    passes, kept = itertools.count(), adapted(layer(seed=1), X, Y)
    before = kept(X)
    data = generated(lambda: [(X, Y)] if next(passes) < 3 else later())
    with pytest.raises(ValueError, match=f"changed between passes.*{message}"):
        adapted(kept, data, memory_budget=TINY)
    close(kept(X), before, 0)


@given(st.integers(0, 1000), st.sampled_from([0, 1e9]), st.integers(1, 60))
def test_statistics_are_stable_in_any_batches(seed, offset, batch):
    rng = np.random.default_rng(seed)
    x, weights = offset + rng.normal(size=(120, 2)), rng.random(120)
    data = pairs(x, Y, weights).shuffle(120, seed).batch(batch)
    summary = read_rows(Source(data, class_weight={1: 5}, memory_budget=1), "auto").summary
    weights[Y == 1] *= 5
    close(summary.columns.mean - offset, np.average(x - offset, 0, weights), 1e-6)
    close(summary.columns.deviation**2, np.cov((x - offset).T, aweights=weights, ddof=0).diagonal())


@given(st.permutations(range(120)), st.integers(1, 119))
def test_fingerprints_ignore_order_and_batches(order, cut):
    parts = [row_hashes(X[r], NAMES[Y[r]], WEIGHTS[r]) for r in (order[:cut], order[cut:])]
    assert (sum(map(fingerprint, parts)) == fingerprint(row_hashes(X, NAMES[Y], WEIGHTS))).all()


LATE = np.arange(120) == 110


@pytest.mark.parametrize(
    ("x", "y", "keywords", "message"),
    [
        (X, None, {}, "no labels"),
        (X, Y[1:], {}, "differ in length"),
        (X, np.column_stack([Y, Y]), {}, "not one-hot"),
        (X, 0 * Y, {}, "only one class"),
        (X, 0 * Y + 0.5, {}, "is constant"),
        (X, np.arange(120), {}, "could be classes or measurements"),
        (X, np.where(LATE, np.nan, Y), {}, "starts at row 100.*missing labels, in rows 10"),
        (np.where(LATE[:, None], np.inf, X), Y, {}, "infinite"),
        (X, Y, {"sample_weight": 0 * WEIGHTS}, "weights are zero"),
        (X, Y, {"class_weight": {7: 1}}, "not in `y`"),
        (X, X[:, 0], {"class_weight": "balanced"}, "needs class labels"),
        (generated(lambda: [(X[:50], Y[:50]), (X[:50, :3], Y[:50])]), None, {}, "differ in shape"),
    ],
)
def test_bad_input_is_named(x, y, keywords, message):
    with pytest.raises(ValueError, match=message):
        adapted(layer(), x, y, memory_budget=TINY, **keywords)


def test_too_many_classes_are_refused(monkeypatch):
    monkeypatch.setattr(reading, "MAX_CLASSES", 2)
    with pytest.raises(ValueError, match="more than 2 different labels"):
        adapted(layer(), X, np.sort(Y), memory_budget=TINY)


def test_files_are_not_taken_for_endless(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_UNCOUNTED_BATCHES", 2)
    np.savetxt(tmp_path / "rows.txt", X)
    lines = tf.data.TextLineDataset(str(tmp_path / "rows.txt"))
    data = lines.map(lambda line: tf.strings.to_number(tf.strings.split(line))).batch(10)
    assert read_rows(Source(data, memory_budget=TINY), None).summary.num_rows == 120


@pytest.mark.parametrize(
    "use",
    [
        nntrf.KNNLayer().adapt,
        nntrf.PCALayer().adapt,
        nntrf.SensitivitySelectionLayer().adapt,
        lambda x, y: nntrf.adapt_pipeline([nntrf.PCALayer(), layer()], x, y),
    ],
)
def test_what_holds_its_rows_refuses_above_the_budget(use, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "DEFAULT_MEMORY_BUDGET", 1000)
    for data in ((pairs(), None), (on_disk(tmp_path / "x.npy", X), Y)):
        with pytest.raises(ValueError, match="budget of 1,000 bytes.*Pass a sample"):
            use(*data)

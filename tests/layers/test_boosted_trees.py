"""Boosted trees as tensors, against LightGBM's own predictions."""

import functools
import sys

import lightgbm
import numpy as np
import pytest
from helpers import X, Y, adapted, close, pipeline_of, run_python, wrap
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import r2_score

import keras_nntrf as nntrf
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.trees import arrays
from keras_nntrf.methods.trees.arrays import Trees, depth_for
from keras_nntrf.methods.trees.boosting import QUICK_SETTINGS, SETTINGS, Boosting


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([1, 3]), st.sampled_from([2, 8, 128]))
def test_arrays_follow_lightgbm_with_missing_values_and_on_thresholds(seed, width, leaves):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(400, 3)).round(1).astype(np.float32)
    y = np.digitize(x[:, 0] * x[:, 1] + rng.normal(size=400), [-0.5, 0.5])
    x[rng.random(x.shape) < 0.1] = np.nan
    x[y == 2, 2] = np.nan
    objective = {"objective": "multiclass", "num_class": 3} if width > 1 else {}
    size = {"num_leaves": leaves, "max_depth": depth_for(leaves), "min_data_in_leaf": 1}
    quiet = {"verbosity": -1, "num_threads": 1}
    booster = lightgbm.train(objective | size | quiet, lightgbm.Dataset(x, y), 5)
    # There is room for a sixth round, which must add nothing.
    trees = Trees.from_lightgbm([booster.model_to_string()], (width, 6, leaves), np.full(3, np.nan))
    sizes = np.abs(trees.thresholds)  # LightGBM reads a value of 1e-35 as 0
    edges = rng.choice([0.5, *trees.thresholds[(sizes > 1e-30) & (sizes < 9)]], (300, 3))
    edges = edges.astype(np.float32)
    rows = np.vstack([x, edges, np.nextafter(edges, np.float32(9))])
    expected = booster.predict(rows, raw_score=True, num_threads=1)
    close(trees.flattened().predict(rows), expected.reshape(len(rows), -1))


def test_a_missing_value_can_tell_the_class(rng):
    x, y = rng.normal(size=(300, 2)), np.arange(300) % 2
    x[y == 1, 0] = np.nan
    layer = adapted(nntrf.BoostedTreesLayer(seed=0), x, y)
    assert layer.decode(layer([[np.nan, 0], [0, 0]])).tolist() == [1, 0]
    assert layer.feature_importances.idxmax() == 0


def test_several_targets_in_their_own_units(rng):
    x, new = rng.uniform(-1, 1, (2, 400, 3))

    def targets(rows):
        return np.column_stack([1e4 + 500 * (rows[:, 0] > 0.2), 1e-3 * np.abs(rows[:, 1])])

    layer = adapted(nntrf.BoostedTreesLayer(task="regression", seed=0), x, targets(x))
    assert r2_score(targets(new), layer(new)) > 0.9 and layer.held_out_score > 0.9


def test_several_labels():
    labels = np.column_stack([X[:, 0] > 1, X[:, 1] > 55, X[:, 2] > -3])
    layer = adapted(nntrf.BoostedTreesLayer(seed=0), X, labels)
    assert (layer.decode(layer(X)) == labels).mean() > 0.95


def test_class_weights_follow_bayes_rule():
    plain = np.asarray(adapted(nntrf.BoostedTreesLayer(seed=0), X, Y)(X)) * [4, 1, 1]
    weighted = adapted(nntrf.BoostedTreesLayer(seed=0), X, Y, class_weight={0: 4})
    close(weighted(X), plain / plain.sum(axis=1, keepdims=True), 1e-3)


def test_a_column_with_a_large_offset_keeps_its_steps(rng):
    x = 1.7e9 + rng.permutation(200)[:, None]
    with pytest.warns(UserWarning, match="float32"):
        model = pipeline_of([nntrf.BoostedTreesLayer(seed=0)], x, x[:, 0] > 1.7e9 + 90)
    assert model.predictor.decode(model(1.7e9 + np.array([[85], [95]]))).tolist() == [False, True]


@pytest.mark.parametrize(("num_rows", "leaves"), [(319, 8), (320, 64)])
def test_larger_trees_need_five_rows_for_each_leaf(num_rows, leaves, rng, monkeypatch):
    monkeypatch.setattr(Boosting, "_loss", lambda self, kind: -kind.leaves)
    x = rng.normal(size=(num_rows, 2))
    layer = adapted(nntrf.BoostedTreesLayer(seed=0), x, x[:, 0] > 0)
    assert layer.trees_values.shape[2] == 2 * leaves - 1


@pytest.mark.parametrize(("settings", "num_kinds"), [(SETTINGS, 4), (QUICK_SETTINGS, 2)])
def test_a_quick_fit_tries_fewer_kinds_of_tree(settings, num_kinds, rng, monkeypatch):
    tried = set()
    monkeypatch.setattr(Boosting, "_loss", lambda self, kind: tried.add(kind) or -kind.leaves)
    x = rng.normal(size=(2600, 2)).astype(np.float32)
    Boosting(Table(x, Numbers(np.sign(x[:, :1])), np.ones(2600)), 0, settings, None)
    assert len(tried) == num_kinds


def test_trees_give_the_same_sums_in_blocks(monkeypatch):
    layer = adapted(nntrf.BoostedTreesLayer(seed=0), X, Y)
    whole = layer.transform_array(X, "float32")
    monkeypatch.setattr(arrays, "NODES_PER_CHUNK", 7 * len(X))
    close(layer.transform_array(X, "float32"), whole)


def test_two_rows_give_their_mean():
    close(adapted(nntrf.BoostedTreesLayer(seed=0), X[:2], [0.5, 1.5])(X[:1]), [[1]])


def test_too_many_classes_are_refused(rng):
    with pytest.raises(ValueError, match="up to 100 classes"):
        labels = (np.arange(404) % 101).astype(str)
        adapted(nntrf.BoostedTreesLayer(), rng.normal(size=(404, 2)), labels)


@pytest.mark.subprocess
def test_loads_and_runs_without_lightgbm(tmp_path):
    model = wrap(adapted(nntrf.BoostedTreesLayer(seed=0), X, Y))
    model.save(tmp_path / "trees.keras")
    code = """
        import sys
        sys.modules["lightgbm"] = None
        import keras, keras_nntrf, numpy as np
        from helpers import X
        np.save("found", keras.saving.load_model("trees.keras")(X))
    """
    run_python(code, cwd=tmp_path)
    close(np.load(tmp_path / "found.npy"), model(X))


@pytest.fixture
def without_openmp(monkeypatch, tmp_path):
    (tmp_path / "lightgbm.py").write_text("raise OSError('Library not loaded: libomp.dylib')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm")


def test_without_openmp_the_layer_says_what_to_install(without_openmp):
    with pytest.raises(ImportError, match="brew install libomp.*libgomp1.*libomp.dylib"):
        adapted(nntrf.BoostedTreesLayer(), X, Y)


@pytest.mark.parametrize("keep_rows", [True, False])
def test_without_openmp_a_stack_goes_on_without_trees(keep_rows, without_openmp, monkeypatch):
    quick = functools.partial(nntrf.DeepMetricLayer, hidden_size=8, iterations=6)
    monkeypatch.setattr("keras_nntrf.pipeline.members.DeepMetricLayer", quick)
    with pytest.warns(UserWarning, match="without boosted trees.*libgomp1"):
        model = nntrf.auto_pipeline(X, Y, keep_rows=keep_rows, seed=0, verbose=0)
    assert np.mean(model.predictor.decode(model(X)) == Y) > 0.8


def test_a_fit_does_not_mute_the_users_lightgbm(capsys):
    lightgbm.train({"verbosity": 0}, lightgbm.Dataset(X, Y), 1)
    adapted(nntrf.BoostedTreesLayer(seed=0), X, Y)
    lightgbm.train({"misspelt": 1}, lightgbm.Dataset(X, Y), 1)
    assert "Unknown parameter: misspelt" in capsys.readouterr().out

"""What is particular to `DeepMetricLayer`. `test_contract.py` has what it shares."""

import dataclasses

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import X, Y, adapted, close, deep_layer, make_patients, predictions
from sklearn.decomposition import PCA
from sklearn.model_selection import TimeSeriesSplit
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf
from keras_nntrf.methods.deep.settings import DeepSettings

pytestmark = pytest.mark.slow

ROWS, LABELS = nntrf.datasets.make_doughnut(4000, num_noise=4, seed=0)
TRAIN, NEW = (ROWS[:3000], LABELS[:3000]), (ROWS[3000:], LABELS[3000:])


def changed(size, changes, **settings):
    """With other constants of the method."""
    constants = {"_deep_settings": dataclasses.replace(DeepSettings(), **changes)}
    return type("Changed", (nntrf.DeepMetricLayer,), constants)(
        **deep_layer(size, **settings).get_settings()
    )


def knn_score(layer, train, new, kind=KNeighborsClassifier):
    return (
        kind().fit(np.asarray(layer(train[0])), train[1]).score(np.asarray(layer(new[0])), new[1])
    )


def at_epoch(number, action):
    return keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: epoch == number and action()
    )


@pytest.fixture(scope="module")
def layer():
    return adapted(deep_layer(3), *TRAIN)


@pytest.mark.also_on_jax
def test_neighbors_get_better_and_the_score_says_how_good(layer):
    score = knn_score(layer, TRAIN, NEW)
    assert knn_score(lambda x: x, TRAIN, NEW) < 0.85 and score > 0.95
    assert layer.held_out_score == pytest.approx(score, abs=0.03)


def test_outputs_are_centred_uncorrelated_and_fall_in_variance(layer):
    z = np.asarray(layer(TRAIN[0]), np.float64)
    close(z.mean(axis=0), np.zeros(3), 1e-3)
    close(np.corrcoef(z.T), np.eye(3), 1e-3)
    assert (np.diff(z.var(axis=0)) < 0).all()


def test_importances_follow_finite_differences(layer):
    x, steps = TRAIN[0], np.diag(0.01 * TRAIN[0].std(axis=0))
    moves = np.array([np.linalg.norm(np.asarray(layer(x + s)) - layer(x - s)) for s in steps])
    close(layer.feature_importances, moves / moves.sum(), 0.08)
    assert layer.feature_importances[:2].sum() > 0.75


def test_the_losses_are_drawn_by_iteration(layer):
    result, ax = layer.training_result, nntrf.plots.losses(layer)
    assert [line.get_label() for line in ax.lines] == ["training", "validation", "kept"]
    assert ax.lines[0].get_xdata()[-1] == result.iterations[0] == 200
    assert result.val_loss_curve[-1] < result.val_loss_curve[0] / 2


def test_no_shape_follows_the_rows(layer):
    other = adapted(deep_layer(3, iterations=20), ROWS[:300], ROWS[:300, 0])
    assert other.schema.shapes == layer.schema.shapes


@pytest.mark.filterwarnings("ignore:.*next to nothing")
def test_cosines_follow_fine_detail(rng):
    x = rng.uniform(size=(60_000, 8))
    y = np.sin(12 * x[:, :4]).sum(axis=1) > 0
    scores = [adapted(changed(2, c), x, y).held_out_score for c in ({}, {"num_cosines": 0})]
    assert scores[0] > max(0.9, scores[1] + 0.1)


def test_a_long_tail_and_a_large_offset_do_no_harm():
    def distorted(x):
        return np.column_stack([np.exp(4 * x[:, 0]), 1e5 + 1e3 * x[:, 1], x[:, 2:]])

    train, new = (distorted(TRAIN[0]), TRAIN[1]), (distorted(NEW[0]), NEW[1])
    layer = adapted(deep_layer(), *train)
    assert knn_score(layer, train, new) > 0.92
    assert np.abs(layer(np.full((1, 6), 1e30))).max() < 1e3


def test_several_labels_and_a_model_without_rows():
    tags = np.column_stack([LABELS, ROWS[:, 2] > 0.5])
    found = predictions([deep_layer(), nntrf.MLPLayer(seed=0)], TRAIN[0], tags[:3000], NEW[0])
    assert np.mean((found > 0.5) == tags[3000:]) > 0.94


def test_shuffled_labels_give_a_warning_and_principal_components(rng):
    x, y = (
        rng.normal(size=(600, 2)) @ rng.normal(size=(2, 30)) + rng.normal(size=(600, 30)),
        np.arange(600) % 3,
    )
    with pytest.warns(UserWarning, match="next to nothing"):
        layer = adapted(deep_layer(), x, y)
    z = np.asarray(layer(x))
    assert knn_score(layer, (x[::2], y[::2]), (x[1::2], y[1::2])) < 0.45
    assert abs(np.corrcoef(z[:, 0], PCA(1).fit_transform(x / x.std(axis=0))[:, 0])[0, 1]) > 0.95


def test_overfitting_ends_the_training_and_the_best_epoch_is_kept(rng):
    x = rng.normal(size=(1500, 40))
    y, seen = x[:, 0] + rng.normal(size=1500) > 0, []
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(np.asarray(record.model(x)))
    )
    layer = adapted(deep_layer(iterations=1000), x, y, callbacks=[record])
    assert layer.training_result.stop_reasons == ("overfitting",)
    # The final rotation changes no distance.
    spreads = [z.var(axis=0).sum() for z in seen]
    kept = np.argmin(np.abs(np.array(spreads) - np.var(layer(x), axis=0).sum()))
    assert kept <= len(seen) - 6 and layer.held_out_score > 0.62


def test_groups_are_held_out_whole():
    x, y, groups = make_patients(100)
    assert adapted(deep_layer(), x, y).held_out_score > 0.9
    with pytest.warns(UserWarning, match="next to nothing"):
        assert adapted(deep_layer(), x, y, groups=groups).held_out_score < 0.8


def test_a_splitter_holds_out_the_latest_rows():
    y = np.where(np.arange(3000) < 2250, TRAIN[1], 1 - TRAIN[1])  # the rule turns round
    with pytest.warns(UserWarning, match="next to nothing"):
        assert adapted(deep_layer(), TRAIN[0], y, cv=TimeSeriesSplit(3)).held_out_score < 0.5


def test_copies_do_not_flatter_and_counts_are_evidence(rng):
    x, y = rng.normal(size=(300, 8)), rng.integers(2, size=300)
    with pytest.warns(UserWarning, match="next to nothing"):
        assert adapted(deep_layer(), x.repeat(5, 0), y.repeat(5)).held_out_score < 0.7
    x = rng.integers(2, size=(5000, 3))
    rates = np.where(x.sum(axis=1) % 2, 0.8, 0.2)
    steps = [deep_layer(), nntrf.KNNLayer("auto")]
    close(predictions(steps, x, rng.random(5000) < rates, x)[:, 1], rates, 0.07)
    assert steps[0].held_out_score > 0.75


def test_validation_data_is_what_it_stops_on_and_scores(capsys):
    history, layer = keras.callbacks.History(), deep_layer()
    layer.adapt(*TRAIN, validation_data=NEW, callbacks=[history], verbose=2)
    assert "val_loss" in capsys.readouterr().out
    close(layer.training_result.val_loss_curve, history.history["val_loss"])
    assert layer.held_out_score == pytest.approx(knn_score(layer, TRAIN, NEW), abs=0.01)
    with pytest.warns(UserWarning, match="next to nothing"):
        adapted(layer, *TRAIN, validation_data=(NEW[0], 1 - NEW[1]))


def test_a_rare_class_is_found_at_its_own_rate(rng):
    x, y = rng.normal(size=(12_020, 6)), np.repeat([0, 1, 2], [6000, 6000, 20])
    x[:, 0] += 2 * (y == 1)
    x[:, 1] += 6 * (y == 2)
    new = rng.normal(size=(2200, 6))
    new[2000:, 1] += 6
    found = predictions([deep_layer(), nntrf.KNNLayer("auto")], x, y, new)
    assert np.mean(found[2000:].argmax(axis=1) == 2) > 0.7 and found[:2000, 2].mean() < 0.005


def test_a_pipeline_is_calibrated_on_the_held_out_rows(rng):
    x = rng.normal(size=(6000, 30))
    y = x[:, 0] + rng.normal(size=6000) > 0
    found = predictions([deep_layer(), nntrf.KNNLayer("auto")], x[:4000], y[:4000], x[4000:])
    assert found.max(axis=1).mean() == pytest.approx(
        np.mean(found.argmax(axis=1) == y[4000:]), abs=0.06
    )


@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_divergence_is_an_error_that_changes_nothing(rate):
    layer = adapted(deep_layer(iterations=20), X, Y)
    before, layer.learning_rate = layer.get_weights(), rate
    with pytest.raises(FloatingPointError, match="diverged.*`learning_rate`"):
        adapted(layer, X, Y)
    np.testing.assert_equal(layer.get_weights(), before)


@pytest.mark.also_on_jax
def test_a_backup_resumes_exactly(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    layer, history = deep_layer(iterations=60, dropout=0.1), keras.callbacks.History()
    with pytest.raises(KeyboardInterrupt):
        adapted(layer, *TRAIN, backup_dir=tmp_path, callbacks=[at_epoch(12, interrupt)])
    with pytest.raises(ValueError, match="other data"):
        adapted(layer, *NEW, backup_dir=tmp_path)
    adapted(layer, *TRAIN, backup_dir=tmp_path, callbacks=[history])
    assert history.epoch[0] == 12 and not list(tmp_path.iterdir())
    np.testing.assert_equal(
        layer.get_weights(), adapted(layer.unadapted_copy(), *TRAIN).get_weights()
    )


def test_a_callback_can_stop_it():
    stop = at_epoch(9, lambda: setattr(stop.model, "stop_training", True))
    result = adapted(deep_layer(), *TRAIN, callbacks=[stop]).training_result
    assert (result.iterations, result.stop_reasons) == ((100,), ("callback",))


@pytest.mark.parametrize("num_words", [60, pytest.param(600, marks=pytest.mark.also_on_jax)])
def test_sparse_rows(num_words, rng):
    y = np.arange(900) % 3
    words = np.column_stack(
        [rng.integers(num_words, size=(900, 6)), 3 * rng.integers(5, size=(900, 2)) + y[:, None]]
    )
    x = scipy.sparse.csr_array(
        (rng.uniform(0.5, 1, 7200), (np.arange(900).repeat(8), words.ravel()))
    )
    x.data[0] = np.nan
    model = nntrf.adapt_pipeline([layer := deep_layer()], x[:600], y[:600], verbose=0)
    assert knn_score(layer, (x[:600], y[:600]), (x[600:], y[600:])) > 0.8
    close(layer(x), layer(x.toarray()), 1e-3)
    close(model.predict(x, batch_size=900, verbose=0), layer(x), 1e-3)


@pytest.mark.parametrize("kind", ["dataset", "memmap"])
def test_a_stream_that_is_sorted_by_label(kind, tmp_path):
    x, y = nntrf.datasets.make_doughnut(20_000, num_noise=4, seed=1)
    x, y = np.float32(x[np.argsort(y)]), np.sort(y)
    np.save(tmp_path / "x", x)
    data = np.load(tmp_path / "x.npy", mmap_mode="r"), y
    data = (tf.data.Dataset.from_tensor_slices((x, y)).batch(1000),) if kind == "dataset" else data
    steps = [deep_layer(), nntrf.KNNLayer("auto")]
    with pytest.warns(UserWarning, match="all 20,000 rows.*sample of 4,09"):
        model = nntrf.adapt_pipeline(steps, *data, memory_budget=10_000, verbose=0)
    assert np.mean(steps[1].decode(model(NEW[0])) == NEW[1]) > 0.95


def test_later_pools_bring_new_rows_but_no_held_out_ones(monkeypatch):
    from keras_nntrf.methods.deep import batches, training

    trained, held, pool, validation = (
        set(),
        set(),
        batches.Pool.__init__,
        training.Validation.__init__,
    )

    def spy_on_pool(self, table, *others):
        trained.update(table.x[:, 0])
        pool(self, table, *others)

    def spy_on_validation(self, voters, folds, *others):
        held.update(folds.held.x[:, 0])
        validation(self, voters, folds, *others)

    monkeypatch.setattr(batches.Pool, "__init__", spy_on_pool)
    monkeypatch.setattr(training.Validation, "__init__", spy_on_validation)
    adapted(changed(2, {"max_pool_rows": 1000}), ROWS, LABELS)
    assert len(trained) > 3000 and len(held) > 100 and not trained & held


def test_the_trainable_copy_starts_alike_and_learns(layer, tmp_path):
    copy, y, before = layer.to_trainable(), TRAIN[0][:, 2] > 0.5, layer.get_weights()
    close(copy(ROWS), layer(ROWS))
    model = keras.Sequential([keras.Input((6,)), copy])
    model.compile(keras.optimizers.Adam(0.02), nntrf.SoftNeighborLoss())
    model.fit(TRAIN[0], y, batch_size=100, epochs=5, verbose=0)
    new = NEW[0], NEW[0][:, 2] > 0.5
    assert knn_score(copy, (TRAIN[0], y), new) > max(0.9, knn_score(layer, (TRAIN[0], y), new))
    np.testing.assert_equal(layer.get_weights(), before)
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(ROWS), copy(ROWS))


def test_it_enters_a_model_before_adapt_and_its_weights_load_there(layer):
    model = keras.Sequential([keras.Input((6,)), deep_layer(3)])
    assert model.output_shape == (None, 3)
    model.set_weights(layer.get_weights())
    close(model(ROWS), layer(ROWS), 1e-4)


def test_the_transformer_and_compare_take_it():
    frame = pd.DataFrame(TRAIN[0]).add_prefix("c")
    settings = {"hidden_size": 8, "iterations": 4}
    transformer = nntrf.DeepMetricTransformer(2, random_state=0, **settings).fit(frame, frame.c0)
    close(transformer.transform(frame), transformer.layer_(frame), 1e-3)
    methods = {
        "reducers": {"deep": deep_layer(iterations=8)},
        "predictors": {"knn": nntrf.KNNLayer("auto")},
    }
    assert nntrf.compare(X, Y, **methods, cv=2, verbose=0).score.min() > 0.6


@pytest.mark.parametrize(
    "settings", [{"dropout": 1}, {"batch_size": 2}, {"iterations": "many"}, {"learning_rate": 0}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        nntrf.DeepMetricLayer(**settings)


def test_a_checkpoint_of_the_network_loads(tmp_path):
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "network.keras")
    adapted(
        deep_layer(iterations=20),
        X,
        Y,
        callbacks=[checkpoint, history := keras.callbacks.History()],
    )
    loaded = keras.saving.load_model(tmp_path / "network.keras")
    assert len(history.epoch) > 1 and loaded(X).shape == (len(X), 2)


def test_neighborhoods_keep_what_only_near_rows_share(rng):
    # Each small cluster has a target of its own, which a random block seldom shows twice.
    clusters = rng.integers(1500, size=12_000)
    x = rng.uniform(size=(1500, 4))[clusters] + 0.003 * rng.normal(size=(12_000, 4))
    y = 2 * x[:, 0] + rng.normal(size=1500)[clusters]
    x = np.column_stack([x, rng.uniform(size=(12_000, 4))])
    scores = [
        adapted(changed(4, c, batch_size=256), x, y).held_out_score
        for c in ({}, {"fewest_outputs_for_neighborhoods": 99})
    ]
    assert scores[0] > scores[1] + 0.2


def test_a_thousand_classes(rng):
    y = np.arange(1000).repeat(8)
    x = rng.normal(size=(1000, 6))[y] + 0.1 * rng.normal(size=(8000, 6))
    x = np.column_stack([x, rng.normal(size=(8000, 14))])
    assert knn_score(lambda rows: rows, (x[::2], y[::2]), (x[1::2], y[1::2])) < 0.2
    assert adapted(deep_layer(6, task="classification", batch_size=512), x, y).held_out_score > 0.8


@pytest.mark.filterwarnings("ignore:.*next to nothing")
def test_columns_of_one_range_share_a_scale_and_others_do_not(rng):
    pixels = 255.0 * (rng.random((300, 210)) < np.linspace(0.02, 0.5, 210))
    scales = [
        adapted(deep_layer(iterations=20), x, pixels[:, -1] > 0).weight_values()["scale"]
        for x in (pixels, pixels * np.geomspace(1, 100, 210))
    ]
    assert scales[0].min() > 0.9 * scales[0].max()
    close(scales[1] / np.geomspace(1, 100, 210), pixels.std(axis=0), 0.3)


@pytest.mark.parametrize(
    "callback", [keras.callbacks.ReduceLROnPlateau(), keras.callbacks.LearningRateScheduler(abs)]
)
def test_callbacks_that_set_the_rate_are_refused_up_front(callback):
    with pytest.raises(ValueError, match="follows a schedule of its own"):
        adapted(deep_layer(), X, Y, callbacks=[at_epoch(0, pytest.fail), callback])

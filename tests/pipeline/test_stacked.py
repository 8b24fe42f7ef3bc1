"""The stack: its weights, what each member adds, and its predictions."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import X, Y, adapted, close, make_patients, make_rows, pipeline_of
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, r2_score

import keras_nntrf as nntrf
from keras_nntrf.data.columns import EncodedColumn, OutputKind
from keras_nntrf.data.relations import HELD_OUT
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.methods.stack import stacking
from keras_nntrf.methods.stack.trend import Trend
from keras_nntrf.pipeline import members
from keras_nntrf.pipeline.stack_predictor import StackPredictor

KERNEL, TREES, NETWORK = "KernelRidgeLayer", "BoostedTreesLayer", "MLPLayer"
DEEP = "DeepMetricLayer + MLPLayer"


def quick_stack(size=None, **settings):
    parts = [nntrf.KNNLayer(15, standardize=True), nntrf.MLPLayer(3, restarts=1, decay=1)]
    return nntrf.StackedLayer(size, members=parts, seed=0, **settings)


def rows_with(targets, width=1):
    count = len(targets.values)
    return Table(np.random.default_rng(0).normal(size=(count, width)), targets, np.ones(count))


@given(st.floats(0.5, 2), st.integers(0, 99))
def test_independent_errors_are_weighted_by_their_inverse_variance(ratio, seed):
    y, first, second = np.random.default_rng(seed).normal(size=(3, 20_000, 1))
    found = stacking.best_weights([y + first, y + ratio * second], rows_with(Numbers(y)), True)
    close(found, np.array([ratio**2, 1]) / (1 + ratio**2), 0.02)


def test_a_mixture_of_probabilities_is_found_and_a_useless_member_dropped(rng):
    parts = rng.dirichlet([0.3, 0.3], (3, 20_000))
    y = 1 * (rng.random(20_000) < 0.7 * parts[0, :, 1] + 0.3 * parts[1, :, 1])
    found = stacking.best_weights(parts, rows_with(Classes(y, np.arange(2))), True)
    close(found, [0.7, 0.3, 0], 0.03)
    assert found[2] == 0


@pytest.mark.parametrize(("count", "shape"), [(10_000, (10_000, 5)), (10_001, (1500, 1))])
def test_many_rows_share_one_held_out_set(count, shape, rng):
    rows = stacking.with_shared_folds(rows_with(Numbers(rng.normal(size=(count, 1)))))
    sides = rows.relations.sides
    assert ((sides == HELD_OUT).sum(), sides.shape[1]) == pytest.approx(shape, abs=1)


@pytest.mark.parametrize(
    ("num_rows", "width", "num_classes", "keep_rows", "expected"),
    [
        (10_000, 4, 30, True, [KERNEL, TREES, NETWORK]),
        (10_001, 4, 2, True, [KERNEL, TREES, NETWORK, DEEP]),
        (400, 4, 31, True, [KERNEL]),
        (400, 300, 2, True, [KERNEL, TREES, NETWORK]),
        (400, 301, 2, True, [KERNEL, NETWORK]),
        (400, 50, 10, True, [KERNEL, TREES, NETWORK]),
        (400, 51, 10, True, [KERNEL, NETWORK]),
        (400, 4, 2, False, [TREES, NETWORK]),
        (400, 4, 31, False, ["DeepMetricLayer + MLPLayer"]),
    ],
)
def test_the_rule_for_members(num_rows, width, num_classes, keep_rows, expected):
    rows = rows_with(Classes(np.arange(num_rows) % num_classes, np.arange(num_classes)), width)
    assert [members.Member.of(own).name for own in members.members_for(rows, keep_rows)] == expected


PROBLEMS = {
    KERNEL: lambda x: np.sin(3 * np.linalg.norm(x[:, :3] @ np.tri(3), axis=1)),
    TREES: lambda x: (np.floor(3 * x[:, :2]) % 2).sum(axis=1),
    NETWORK: lambda x: (
        np.tanh(3 * x.sum(axis=1)) + np.tanh(3 * (x[:, ::2] - x[:, 1::2]).sum(axis=1))
    ),
}


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("needed", PROBLEMS)
def test_each_member_has_a_problem_that_the_others_do_worse_on(needed, rng):
    x, new = rng.uniform(-1, 1, (2, 500, 8))
    kinds = {KERNEL: nntrf.KernelRidgeLayer(), TREES: nntrf.BoostedTreesLayer()}
    kinds[NETWORK] = nntrf.MLPLayer(16, restarts=1)
    errors = []
    for chosen in ("auto", [layer for name, layer in kinds.items() if name != needed]):
        layers = [
            nntrf.StackedLayer(members=chosen, task="regression", seed=0),
            nntrf.KNNLayer("auto"),
        ]
        model = pipeline_of(layers, x, PROBLEMS[needed](x))
        errors.append(1 - r2_score(PROBLEMS[needed](new), model(new)))
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.slow
@pytest.mark.tensorflow
def test_on_many_rows_the_deep_member_finds_a_rule_that_the_others_miss(rng, monkeypatch):
    monkeypatch.setattr(stacking, "SETTINGS", stacking.StackSettings(most_rows_in_folds=2000))
    ranks = rng.integers(9, size=(4000, 4))
    x = np.eye(9)[ranks].reshape(4000, -1)
    num_pairs = (ranks[:, :, None] == ranks[:, None]).sum(axis=(1, 2)) // 2 - 2
    weights = adapted(nntrf.StackedLayer(seed=0), x, num_pairs == 1).member_weights
    assert weights[DEEP] > 0.6


def test_a_member_without_weight_is_not_stored(rng):
    x = rng.normal(size=(400, 6)) * [1, 1, 1, 1, 1, 50]
    useless = [nntrf.PCALayer(1, standardize=False), nntrf.KNNLayer(1)]
    layer = nntrf.StackedLayer(members=[useless, nntrf.MLPLayer(2, restarts=1)], seed=0)
    assert layer.holds_rows
    adapted(layer, x, x[:, 0] + 0.1 * rng.normal(size=400))
    assert layer.member_weights.to_dict() == {NETWORK: 1} and not layer.holds_rows
    assert not any(weight.shape[0] == 400 for weight in layer.weights)
    assert not useless[0].is_adapted() and layer.feature_importances.idxmax() == 0
    close(pickle.loads(pickle.dumps(layer))(x), layer(x))


def predicting(stack, x, y, **keywords):
    return pipeline_of([StackPredictor(stack, holds_rows=True)], x, y, **keywords)


@pytest.mark.every_backend
def test_the_scores_are_the_stacks_own_whatever_its_map():
    member, (new, _) = nntrf.MLPLayer(3, restarts=1, decay=1, seed=0), make_rows(seed=1)
    model, other = (
        predicting(
            nntrf.StackedLayer(size, members=[member], target_weight=weight, seed=0), X, Y == 1
        )
        for size, weight in [(4, 0.5), (1, 0)]
    )
    own = np.asarray(adapted(member, X, Y == 1)(new), np.float64)
    # Only a calibration lies between them, which is a line in the log odds.
    odds = [np.log(found[:, 1] / found[:, 0]) for found in (own, np.asarray(model(new)))]
    assert np.corrcoef(odds)[0, 1] > 0.9999
    close(model.predict(new, batch_size=60, verbose=0), other(new), 1e-4)
    close(model.held_out_predictions, other.held_out_predictions)
    assert model.held_out_score == pytest.approx(model.reducer.held_out_score)


def test_a_clear_trend_goes_on_and_a_plateau_does_not(rng):
    x, far = rng.uniform(0, 10, (300, 2)), np.array([[20.0, 5], [-10, 5], [5, 30]])
    y = 3 * x[:, 0] + 8 * (x[:, 1] > 5) + 0.3 * rng.normal(size=300)
    model = predicting(nntrf.StackedLayer(members=[nntrf.KNNLayer(3)], seed=0), x, y)
    edges = np.ravel(model(far.clip(x.min(axis=0), x.max(axis=0))))
    assert np.ravel(model(far)) - edges == pytest.approx([30, -30, 0], abs=3)


def test_no_trend_in_the_count_of_a_category_leads_to_an_unseen_one(rng):
    counts = np.arange(20, 40)
    x = pd.DataFrame({"count": np.log1p(counts.repeat(counts)), "age": rng.normal(size=590)})
    kinds = [
        EncodedColumn("count", "count", OutputKind.COUNT),
        EncodedColumn("age", "age", OutputKind.NUMBER),
    ]
    rows = Table(x.to_numpy(), Numbers(x.sum(axis=1).to_numpy()[:, None]), np.ones(590))
    assert Trend.of(rows).slopes.all()
    slopes = Trend.of(rows.replace(encoded=tuple(kinds))).slopes
    assert slopes[:, 1].all() and not slopes[:, 0].any()


@pytest.mark.usefixtures("quick_members")
def test_with_unlabelled_rows_the_probabilities_are_not_overconfident():
    (x, y), (new, truth) = make_rows(30), make_rows(600, seed=1)
    model = nntrf.auto_pipeline(x, y, unlabeled=new[:300], seed=0, verbose=0)
    found = np.asarray(model(new[300:]))
    assert found.max(axis=1).mean() < np.mean(found.argmax(axis=1) == truth[300:]) + 0.1


def test_neighbours_on_a_picture_of_many_classes_predict_well(rng):
    y = np.arange(480) % 8
    x = 3 * np.eye(8)[y] + 0.5 * rng.normal(size=(480, 8))
    model = pipeline_of([quick_stack(2), nntrf.KNNLayer("auto")], x[:320], y[:320])
    assert log_loss(y[320:], model(x[320:])) < 0.3


def test_an_overconfident_member_is_calibrated(rng):
    x, y = rng.normal(size=(1600, 1)), rng.random(1600)
    y = y < 1 / (1 + np.exp(-2 * x[:, 0]))
    stack = nntrf.StackedLayer(members=[nntrf.KNNLayer(1)], seed=0)
    model = predicting(stack, x[:800], y[:800])
    assert log_loss(y[800:], model(x[800:])) < 0.7


def test_predictions_keep_their_sign_and_their_total(rng):
    x = rng.normal(size=(400, 3))
    y = np.maximum(np.exp(x[:, 0] + 0.5 * rng.normal(size=400)) - 1.5, 0)
    found = np.asarray(predicting(quick_stack(), x, y)(x))
    assert found.min() >= 0 and found.sum() == pytest.approx(y.sum(), rel=0.02)


def test_class_weights_and_a_class_without_weight():
    def model(**weights):
        return predicting(quick_stack(), X, Y, **weights)

    plain = np.asarray(model(sample_weight=Y > 0)(X))
    weighted = np.asarray(model(sample_weight=Y > 0, class_weight={1: 5})(X))
    assert plain[:, 0].max() < 0.01 and (plain.argmax(axis=1) == Y)[Y > 0].mean() > 0.85
    assert weighted[:, 1].mean() > plain[:, 1].mean() + 0.05


def test_groups_reach_the_members():
    x, y, groups = make_patients()
    assert adapted(quick_stack(), x, y).held_out_score > 0.75
    with pytest.warns(UserWarning, match="next to nothing"):
        assert adapted(quick_stack(), x, y, groups=groups).held_out_score < 0.7


def test_align_to_and_unlabeled_rows():
    (x, y), (more, _) = make_rows(seed=1), make_rows(300, seed=2)
    earlier = adapted(quick_stack(2), X, Y)
    later = adapted(quick_stack(2), x, y, align_to=earlier, unlabeled=more)
    assert r2_score(earlier(more), later(more), multioutput="variance_weighted") > 0.8


def test_the_progress_bar_counts_the_members(capsys):
    quick_stack().adapt(X, Y, verbose=2)
    assert "3/3" in capsys.readouterr().out


@pytest.mark.parametrize("given", [[], "all", [nntrf.PCALayer(2)], [[]], [object()]])
def test_bad_members_are_refused(given):
    with pytest.raises(ValueError, match="member"):
        nntrf.StackedLayer(members=given)

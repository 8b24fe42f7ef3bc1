"""The report gives the scores that suit the task."""

import numpy as np
import pytest
from sklearn import metrics

import keras_nntrf as nntrf

pytestmark = pytest.mark.usefixtures("quick_members")


def reported(capsys, x, y, **keywords):
    model = nntrf.auto_pipeline(x, y, seed=0, **keywords)
    return model.held_out_predictions, capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_rare_class_gets_its_auc_and_recall(capsys, rng, class_weight):
    is_rare = np.arange(300) % 10 == 0
    x, y = rng.normal(size=(300, 2)) + is_rare[:, None], np.where(is_rare, "hazard", "safe")
    found, lines = reported(capsys, x, y, class_weight=class_weight)
    auc, alarms = metrics.roc_auc_score(is_rare, found[:, 0]), found[:, 0] > 0.5
    assert lines[-3:-1] == [
        f"Held-out AUC: {auc:.3f}, where a constant gets 0.500",
        f"Rarest class, 'hazard' with 10.0% of the rows: recall {alarms[is_rare].mean():.1%}, "
        f"and {alarms[~is_rare].mean():.1%} of the other rows are taken for it",
    ]
    assert not any("accuracy" in line for line in lines)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_the_rarest_of_several_classes(capsys, rng, class_weight):
    y = rng.permutation(np.repeat([0, 1, 2], [150, 15, 135]))
    x = rng.normal(size=(300, 3)) + 2 * np.eye(3)[y]
    found, lines = reported(capsys, x, y, class_weight=class_weight, task="classification")
    name = "balanced accuracy" if class_weight else "accuracy"
    score = getattr(metrics, f"{name.replace(' ', '_')}_score")(y, found.argmax(axis=1))
    assert lines[-3].startswith(f"Held-out {name}: {score:.3f}")
    auc = metrics.roc_auc_score(y == 1, found[:, 1])
    assert lines[-2].startswith(f"Rarest class, 1 with 5.0% of the rows: AUC {auc:.3f}, recall")


def test_amounts_get_their_error_in_their_own_units(capsys, rng):
    x, weights = rng.normal(size=(200, 2)), rng.integers(3, size=200)
    y = np.exp(x + rng.normal(size=x.shape)) * [1e5, 1]
    found, lines = reported(capsys, x, y, sample_weight=weights)
    y, found = y.repeat(weights, axis=0), found.repeat(weights, axis=0)
    own, constant = (np.abs(y - guess).mean(axis=0) for guess in (found, np.median(y, axis=0)))
    assert lines[-2] == (
        f"Held-out mean absolute error: {own[0]:,.0f}, {own[1]:.3g}, "
        f"where a constant gets {constant[0]:,.0f}, {constant[1]:.3g}"
    )


@pytest.mark.slow
def test_compiling_is_announced_once_unless_quiet(capsys, monkeypatch, rows):
    import numba

    from keras_nntrf.pipeline import members

    def compile_first(*args, choose=members.members_for, **keywords):
        numba.njit(lambda: 0)()
        return choose(*args, **keywords)

    monkeypatch.setattr(members, "members_for", compile_first)
    assert sum(line.startswith("Compiling") for line in reported(capsys, *rows)[1]) == 1
    assert reported(capsys, *rows, verbose=0)[1] == []

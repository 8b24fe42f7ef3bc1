import pickle

import numpy as np
import pytest
from helpers import adapted, close, make_rows, make_table
from hypothesis import given
from hypothesis import strategies as st

import keras_nntrf as nntrf
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.methods.selection import Breeding, evolve, selection_odds, verification_split

X, Y = make_rows()
SELECTORS = [
    lambda: nntrf.GeneticSelectionLayer(generations=10, penalty=0.02, seed=0),
    lambda: nntrf.SensitivitySelectionLayer(hidden_size=2, threshold=1.2, seed=0),
]


@given(st.integers(0, 1000))
def test_evolution_finds_a_hidden_mask_and_repeats_no_evaluation(seed):
    rng = np.random.default_rng(seed)
    hidden, seen = np.append(rng.random(19) < 0.3, True), []

    def fitness(mask):
        seen.append(mask.tobytes())
        return (mask == hidden).sum()

    found = evolve(fitness, 20, Breeding(40, 30, 0.9, None, 2), rng)
    np.testing.assert_array_equal(found.best, hidden)
    assert found.evaluations == len(seen) == len(set(seen))


@given(st.integers(0, 1000), st.integers(1, 5))
def test_the_mask_is_never_empty(seed, length):
    breeding = Breeding(6, 10, 0.9, 0.3, 1)
    assert evolve(lambda m: -m.sum(), length, breeding, np.random.default_rng(seed)).best.any()


def test_odds_are_proportional_above_the_floor():
    close(selection_odds(np.array([1.0, 1, 3, 3])), [0, 0, 0.5, 0.5])
    close(selection_odds(np.ones(4)), [0.25] * 4)


@pytest.mark.parametrize("make", SELECTORS)
@pytest.mark.parametrize("y", [Y, X[:, 0] + X[:, 1] / 10], ids=["classes", "regression"])
def test_keeps_the_telling_columns_as_they_are(make, y):
    layer = adapted(make(), X, y)
    assert (layer.selected.tolist(), layer.selected_names) == ([0, 1], None)
    assert layer.scores[:2].min() > layer.scores[2:].max()
    np.testing.assert_array_equal(layer(X), X[:, :2])


@pytest.mark.tensorflow
@pytest.mark.parametrize("make", SELECTORS)
def test_a_categorical_column_stays_whole(make):
    frame, y = make_table(400)
    model = nntrf.adapt_pipeline(
        [nntrf.TableEncoder(categorical=["区"]), make()], frame, y, verbose=0
    )
    layer = pickle.loads(pickle.dumps(model)).layers[-1]
    assert layer.selected_names == ["Age", "año/colour"]
    assert layer.selected.tolist() == [0, 1, 2, 3, 4]


def test_own_fitness_sampling_and_progress(capsys):
    def fitness(x, y):
        assert len(x) == len(y) == 50
        assert set(y) == {"a", "b", "c"}
        return abs(np.corrcoef(x.sum(axis=1), y == "c")[0, 1]) - x.shape[1]

    layer = nntrf.GeneticSelectionLayer(fitness=fitness, generations=3, max_rows=50, seed=0)
    nntrf.adapt_pipeline([layer], X, np.array(list("abc"))[Y])
    assert layer.selected.tolist() == [1]
    assert "3/3" in capsys.readouterr().out
    close(pickle.loads(pickle.dumps(layer))(X), X[:, [1]])
    with pytest.raises(ValueError, match="finite number"):
        adapted(nntrf.GeneticSelectionLayer(fitness=lambda x, y: np.nan), X, Y)


def test_sensitivity_ratios_by_hand():
    layer = adapted(nntrf.SensitivitySelectionLayer(hidden_size=2, seed=0), X, Y)
    table = Table(X, Classes(Y, np.arange(3)), np.ones(120))
    held = np.isin(
        range(120), verification_split(table, 0.25, np.random.default_rng(0))[1].row_numbers
    )
    assert np.bincount(Y[held]).tolist() == [10, 10, 10]
    mlp = adapted(nntrf.MLPLayer(2, seed=0), X[~held], Y[~held])

    def error(x, rows):
        return 1e-3 + np.sqrt(((np.asarray(mlp(x)) - np.eye(3)[Y])[rows] ** 2).sum(1).mean())

    ratios = np.array(
        [
            [error(np.where(gone, np.nan, X), rows) / error(X, rows) for rows in (~held, held)]
            for gone in np.eye(4)
        ]
    )
    close(layer.ratios, ratios, 1e-4)
    assert layer.selected.tolist() == np.flatnonzero((ratios >= 1.05).any(axis=1)).tolist()


def test_sensitivity_with_a_full_error_of_zero():
    layer = nntrf.SensitivitySelectionLayer(hidden_size=2, decay=0, seed=0)
    adapted(layer, X + np.outer(Y % 2, [0, 0, 0, 1e4]), Y % 2)
    assert layer.training_result.losses.min() < 1e-4
    assert layer.selected.tolist() == [3]


@pytest.mark.parametrize(
    ("settings", "count"), [({"size": 3}, 3), ({"size": 0.5}, 2), ({"threshold": 99}, 1)]
)
def test_sensitivity_keeps_the_best(settings, count):
    layer = adapted(nntrf.SensitivitySelectionLayer(**settings, hidden_size=2, seed=0), X, Y)
    assert layer.selected.tolist() == sorted(np.argsort(-layer.scores)[:count])


def test_sensitivity_errors():
    with pytest.raises(ValueError, match="only 4 columns"):
        adapted(nntrf.SensitivitySelectionLayer(5), X, Y)
    with pytest.raises(ValueError, match="too few"):
        adapted(nntrf.SensitivitySelectionLayer(), X[:3], Y[:3])


@pytest.mark.filterwarnings("error:Keeping")
def test_a_selector_warns_only_if_its_choice_costs_accuracy(rng):
    x = rng.normal(size=(500, 6))
    adapted(nntrf.SensitivitySelectionLayer(1, seed=0), x, x[:, 0] > 0)
    with pytest.warns(UserWarning, match="Keeping 1 of the 6 columns costs"):
        adapted(nntrf.SensitivitySelectionLayer(1, seed=0), x, x.sum(axis=1) > 0)

"""On labels that have nothing to do with the columns, every held-out score is that of chance."""

import numpy as np
import pandas as pd
import pytest
from helpers import pipeline_of, slow_if
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import TimeSeriesSplit, cross_val_predict

import keras_nntrf as nntrf
from keras_nntrf.methods.stack import stacking

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NUM_ROWS, NUM_DRAWS = 400, 4


@st.composite
def tables(draw):
    """A table with every kind of column, and as many heads as tails."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def codes(count):
        return rng.integers(count, size=NUM_ROWS)

    columns = {
        "number": np.where(codes(10), rng.normal(size=NUM_ROWS), np.nan),
        "flag": codes(2) > 0,
        "few": [f"kind {code}" for code in codes(4)],
        "code": pd.Categorical(codes(draw(st.integers(13, 150)))),
        "price": [f"${1000 + code:,}" for code in codes(5000)],
        "day": pd.Timestamp("2021-01-01") + pd.to_timedelta(codes(900), "D"),
        "note": [" ".join(f"word{w}" for w in rng.integers(12, size=8)) for _ in range(NUM_ROWS)],
        "vector": list(rng.normal(size=(NUM_ROWS, 2))),
    }
    for place, count in enumerate(draw(st.lists(st.integers(13, 25), min_size=5, max_size=7))):
        columns[f"many {place}"] = [f"level {code}" for code in codes(count)]
    return pd.DataFrame(columns), rng.permutation(NUM_ROWS) % 2


def encoder():
    return nntrf.TableEncoder(text="auto", target_encoding=True)


def of_model(model):
    return model.held_out_score, (~np.isnan(model.held_out_predictions[:, 0])).sum()


def automatic(x, y, **keywords):
    return of_model(nntrf.auto_pipeline(x, y, seed=0, verbose=0, **keywords))


def with_many_rows(x, y):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacking, "SETTINGS", stacking.StackSettings(most_rows_in_folds=100))
        members = [nntrf.KernelRidgeLayer(), nntrf.BoostedTreesLayer()]
        stack = nntrf.StackedLayer(members=members, seed=0)
        pipeline_of([encoder(), stack], x, y)
    return stack.held_out_score, NUM_ROWS // 5


def with_unlabeled(x, y):
    return automatic(x[:200], y[:200], unlabeled=x[200:], quick=True)


def pipeline(*makers, **keywords):
    def score(x, y):
        layers = [encoder(), *(make() for make in makers)]
        return of_model(pipeline_of(layers, x, y, **keywords))

    return score


def transformer(kind):
    def score(x, y):
        outputs = kind(random_state=0).fit_transform(x, y)
        return np.mean(cross_val_predict(LogisticRegression(), outputs, y) == y), NUM_ROWS

    return score


def compared(x, y):
    methods = {"reducers": {"none": None}, "predictors": {"kernel": nntrf.KernelRidgeLayer()}}
    return nntrf.compare(x, y, verbose=0, **methods).score.mean(), NUM_ROWS


def searched(x, y):
    space = {"size": 2, "iterations": 30, "sigmoid": False, "decay": 0.1, "hidden_size": None}
    tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(**space, k=10))
    tuner.search(x, y, verbose=0)
    return of_model(tuner.get_best_models()[0])


def network():
    return nntrf.MLPLayer(2, restarts=1, iterations=50, decay=0.1, seed=0)


def kernel():
    return nntrf.KernelRidgeLayer(seed=0)


ENTRY_POINTS = {
    "network": pipeline(network),
    "network with groups": pipeline(network, groups=np.arange(NUM_ROWS) // 4),
    "network in time": pipeline(network, cv=TimeSeriesSplit(3)),
    "components and kernel": pipeline(lambda: nntrf.PCALayer(100), kernel),
    "trees": pipeline(lambda: nntrf.BoostedTreesLayer(seed=0)),
    "reducer and neighbours": pipeline(
        lambda: nntrf.NNTrfLayer(2, restarts=1, seed=0), lambda: nntrf.KNNLayer("auto")
    ),
    "automatic": automatic,
    "automatic without rows": lambda x, y: automatic(x, y, keep_rows=False),
    "unlabelled rows": with_unlabeled,
    "stack on many rows": with_many_rows,
    "linear transformer": transformer(nntrf.NNTrfTransformer),
    "nonlinear transformer": transformer(nntrf.NonlinearTransformer),
    "compare": compared,
    "search": searched,
}


@pytest.mark.parametrize("name", [slow_if(n != "network with groups", n) for n in ENTRY_POINTS])
def test_the_held_out_score_is_that_of_chance(name):
    deviates = []

    @settings(max_examples=NUM_DRAWS, phases=[Phase.generate])
    @given(tables())
    def draw(table):
        accuracy, num_judged = ENTRY_POINTS[name](*table)
        deviates.append((accuracy - 0.5) * 2 * np.sqrt(num_judged))

    draw()
    # Choosing settings on the same rows adds up to one standard error. The mean's own is a half.
    assert np.mean(deviates) < 2.2, np.round(deviates, 1)

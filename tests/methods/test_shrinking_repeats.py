import numpy as np
import pandas as pd
import pytest
from helpers import PIPELINES, adapted, close, pipeline_of, predictions
from hypothesis import given
from hypothesis import strategies as st

import keras_nntrf as nntrf
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_table
from keras_nntrf.methods.copy_correction import SETTINGS, CopyCorrection
from keras_nntrf.validation.folds import with_relations


def corrected(x, y, queries, groups=None):
    """What the rule makes of a model that predicts the mean."""
    table = with_relations(read_table(Source(x, y), "regression"), groups, None)
    return CopyCorrection.of(table).correct(np.full((len(queries), 1), y.mean()), queries)[:, 0]


@given(st.integers(0, 1000), st.sampled_from([0, 0.5, 3]))
def test_the_rule_by_hand(seed, effect):
    rng = np.random.default_rng(seed)
    rows, sets = rng.normal(size=(12, 4)), np.arange(12).repeat(rng.integers(1, 9, 12))
    y = effect * rng.normal(size=12)[sets] + rng.normal(size=len(sets))
    sizes, sums = np.bincount(sets), np.bincount(sets, y)

    def left_out_error(a):
        share = (sizes[sets] - 1) / (sizes[sets] - 1 + a)
        others = (sums[sets] - y) / np.maximum(sizes[sets] - 1, 1)
        return ((share * others + (1 - share) * y.mean() - y) ** 2).sum()

    share = (sizes > 1) * sizes / (sizes + min(SETTINGS.strengths, key=left_out_error))
    close(corrected(rows[sets], y, rows), share * sums / sizes + (1 - share) * y.mean())
    close(corrected(rows[sets], y, rows + 0.1), np.full(12, y.mean()))


def test_the_copies_in_one_group_do_not_vouch_for_each_other(rng):
    rows, groups = rng.normal(size=(30, 3)), np.arange(30).repeat(8)
    y = rng.normal(size=30)[groups]
    close(corrected(rows[groups], y, rows, groups), np.full(30, y.mean()))
    assert np.abs(corrected(rows[groups], y, rows) - y[::8]).mean() < 0.1


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.filterwarnings("ignore:.*next to nothing")
@pytest.mark.slow
def test_no_number_of_copies_is_a_cliff(name, rng):
    rows, rates = rng.normal(size=(25, 3)), rng.uniform(0.05, 0.95, 25)
    for copies in (8, 30, 31):
        y = np.concatenate([np.arange(copies) < round(rate * copies) for rate in rates])
        found = predictions(PIPELINES[name](), rows.repeat(copies, 0), y, rows)[:, 1]
        assert np.abs(found - rates).mean() < 0.4 / copies**0.5


@pytest.mark.usefixtures("quick_members")
@pytest.mark.slow
def test_a_single_column_of_categories_is_laid_out_by_its_classes(rng):
    shops, of_shop = rng.integers(40, size=1200), np.arange(40) % 3
    frame = pd.DataFrame({"shop": [f"shop{number}" for number in shops]})
    with pytest.warns(UserWarning, match="for known values of that column"):
        model = nntrf.auto_pipeline(frame, of_shop[shops], size=2, seed=0, verbose=0)
    assert (model.predictor.decode(model(frame)) == of_shop[shops]).all()
    places = pd.DataFrame(model.embed(frame))
    assert places.groupby(of_shop[shops]).var().mean().sum() < 0.2 * places.var().sum()


@pytest.mark.parametrize(("copies", "warns"), [(5, True), (6, False)])
def test_few_copies_of_noise_get_a_warning(copies, warns, rng, recwarn):
    x, y = rng.normal(size=(60, 5)), np.arange(60) % 2
    adapted(nntrf.NonlinearLayer(2, seed=0), x.repeat(copies, 0), y.repeat(copies))
    assert any("next to nothing" in str(warning.message) for warning in recwarn) == warns


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.filterwarnings("ignore:.*next to nothing")
def test_a_network_without_rows_still_learns_a_table_by_heart(width, rng):
    x = rng.integers(2, size=(3000, width))
    y = x.sum(axis=1) % 2
    steps = [nntrf.NNTrfLayer(8, decay=0.01, restarts=3, seed=0), nntrf.MLPLayer(32, seed=0)]
    model = pipeline_of(steps, x, y)
    assert np.mean(model.predictor.decode(model(x)) == y) > 0.9

import numpy as np
import pytest
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit

from keras_nntrf.data.sampling import sample_rows
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_table
from keras_nntrf.validation.folds import with_relations
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.significance import significance


def folds_of(x, y, groups=None, cv=None, sample_weight=None, **settings):
    table = with_relations(read_table(Source(x, y, sample_weight), "auto"), groups, cv)
    return InnerFolds(sample_rows(table, len(table), 0), 3, **settings)


def all_sides(folds):
    assert len(folds) > 1
    return map(folds.sides, range(len(folds)))


@given(st.integers(0, 1000), st.sampled_from([None, 4, KFold(3), ShuffleSplit(3, random_state=0)]))
def test_equal_rows_share_a_fold_whatever_their_targets(seed, cv):
    rng = np.random.default_rng(seed)
    drawn = rng.integers(60, size=200)
    x, y = rng.normal(size=(60, 3))[drawn], rng.normal(size=60)[drawn] + 0.01 * rng.random(200)
    for train, held in all_sides(folds_of(x, y, cv=cv)):
        assert not set(train.x[:, 0]) & set(held.x[:, 0])


@given(st.integers(0, 1000))
def test_groups_stay_whole_and_every_fold_gets_the_rare_class(seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.arange(150) % 30)
    x, y = np.column_stack([groups, rng.random(150)]), (groups < 3) & (np.arange(150) >= 0)
    for train, held in all_sides(folds_of(x, y, groups=[f"patient {g}" for g in groups])):
        assert not set(train.x[:, 0]) & set(held.x[:, 0])
        assert held.y.values.sum() == 5


def test_a_time_series_is_judged_on_later_rows_only(rng):
    folds = folds_of(np.arange(100.0)[:, None], rng.normal(size=100), cv=TimeSeriesSplit(4, gap=2))
    spans = [(train.x.max(), held.x.min(), held.x.max()) for train, held in all_sides(folds)]
    assert spans == [(17, 20, 39), (37, 40, 59), (57, 60, 79), (77, 80, 99)]


@pytest.mark.parametrize(
    ("distinct", "copies", "is_exhaustive"), [(19, 6, True), (20, 500, False), (19, 5, False)]
)
def test_only_a_truth_table_is_judged_on_its_own_rows(distinct, copies, is_exhaustive, rng):
    x, y = rng.normal(size=(distinct, 2)), np.arange(distinct) % 2
    folds = folds_of(x.repeat(copies, 0), y.repeat(copies))
    for train, held in map(folds.sides, range(len(folds))):
        assert len(set(train.x[:, 0]) & set(held.x[:, 0])) == distinct * is_exhaustive


def test_the_copies_within_a_group_count_once(rng):
    x, groups = rng.normal(size=(12, 2)).repeat(30, 0), np.arange(12).repeat(30)
    for train, held in all_sides(folds_of(x, groups % 2, groups=groups)):
        assert not set(train.x[:, 0]) & set(held.x[:, 0])


def test_a_sample_of_judged_rows_keeps_a_rare_class_and_its_share(rng):
    held = folds_of(rng.normal(size=(5000, 2)), np.arange(5000) < 25, most_judged=500).held
    assert (len(held), held.y.values.sum()) == (522, 25)
    assert held.y.mean(held.weights)[1] == pytest.approx(0.005, rel=0.01)


def test_the_significance_of_unrelated_scores_is_standard_normal(rng):
    folds = folds_of(rng.normal(size=(90, 1)), np.arange(90) % 3)
    found = [significance(folds, rng.normal(size=(90, 3))) for _ in range(500)]
    close([np.mean(found), np.std(found)], [0, 1], 0.15)


def test_the_rows_of_a_group_do_not_vouch_for_each_other(rng):
    groups = np.arange(400) // 20
    folds = folds_of(np.column_stack([groups, rng.random(400)]), groups % 2, groups=groups)
    of_held = folds.held.x[:, 0].astype(int)
    found = [significance(folds, rng.normal(size=(20, 2))[of_held]) for _ in range(200)]
    assert np.percentile(found, 90) < 2.2

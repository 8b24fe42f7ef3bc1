import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_table
from keras_nntrf.methods.deep.batches import Pool, neighborhoods
from keras_nntrf.methods.deep.settings import DeepSettings


def batches(x, y, task="auto", **keywords):
    pool = Pool(read_table(Source(x, y, **keywords), task), DeepSettings())
    draw = pool.by_class(1024)
    return [pool.rows(draw(np.random.default_rng(seed))) for seed in range(20)]


def test_every_batch_has_several_rows_of_a_rare_class(rng):
    y = np.repeat([0, 1, 2], [15_000, 5000, 20])
    for _, targets, _ in batches(rng.normal(size=(len(y), 2)), y):
        counts = np.bincount(targets[:, 0].astype(int))
        assert counts[2] >= 16 and 2.9 < counts[0] / counts[1] < 3.1


def test_every_batch_has_a_rare_label(rng):
    y = np.column_stack([rng.integers(2, size=20_000), np.arange(20_000) < 10])
    for _, targets, _ in batches(rng.normal(size=(len(y), 2)), y, task="multilabel"):
        assert targets[:, 1].sum() >= 8


def test_rows_have_classmates_among_a_thousand_classes(rng):
    y, seen = np.arange(1000).repeat(20), set()
    for _, targets, _ in batches(rng.normal(size=(len(y), 2)), y, task="classification"):
        assert np.unique(targets[:, 0], return_counts=True)[1].min() >= 4
        seen |= set(targets[:, 0])
    assert len(seen) > 980


def test_classes_and_rows_count_by_their_weights(rng):
    x, y = rng.normal(size=(4000, 1)), np.arange(4000) % 2
    weights = np.where(x[:, 0] > 0, 0.9, 0.1) * (1 + y / 10)
    drawn, targets, found = map(
        np.concatenate, zip(*batches(x, y, sample_weight=weights), strict=True)
    )
    assert found @ (drawn[:, 0] > 0) / found.sum() == pytest.approx(0.9, abs=0.02)
    assert found @ targets[:, 0] / found.sum() == pytest.approx(
        weights @ y / weights.sum(), abs=0.02
    )


def test_copies_share_a_unit():
    x, y = np.arange(30.0).repeat(2)[:, None], np.arange(60) % 2
    drawn, targets, _ = batches(x, y, sample_weight=np.full(60, 50))[0]
    assert len(np.unique(targets[:, 1])) == len(np.unique(drawn))


@given(num_points=st.integers(2, 600), size=st.integers(2, 64), seed=st.integers(0, 100))
def test_neighborhoods_on_a_line_are_intervals_of_the_wanted_size(num_points, size, seed):
    rng = np.random.default_rng(seed)
    points = rng.permutation(num_points)[:, None].astype(float)
    leaves = neighborhoods(points, size, rng)
    assert min(size, num_points) <= leaves.shape[1] < 2 * size
    assert len(np.unique(leaves)) == leaves.size > num_points - len(leaves)
    places = np.sort(points[leaves, 0], axis=1)
    assert (np.diff(places[places[:, 0].argsort()].ravel()) > 0).all()

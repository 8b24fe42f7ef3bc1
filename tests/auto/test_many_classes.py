"""Many classes with few rows each."""

import functools
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import keras_nntrf as nntrf
from keras_nntrf.auto import many_classes
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes


def clusters(count, rows_each, rng):
    y = np.tile(np.arange(count), rows_each)
    return rng.normal(size=(count, 24))[y] + 0.6 * rng.normal(size=(len(y), 24)), y


@pytest.mark.slow
def test_thousands_of_classes_do_as_well_as_plain_neighbours_in_little_memory(rng, monkeypatch):
    quick = functools.partial(nntrf.DeepMetricLayer, hidden_size=32, iterations=20)
    monkeypatch.setattr("keras_nntrf.auto.DeepMetricLayer", quick)
    x, y = clusters(1500, 5, rng)
    tracemalloc.start()
    model = nntrf.auto_pipeline(x[1500:], y[1500:], seed=0, verbose=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    nearest = nntrf.KNNLayer(1, task="classification")
    nearest.adapt(x[1500:], y[1500:])
    ours, plain = (np.mean(nearest.decode(f(x[:1500])) == y[:1500]) for f in (model, nearest))
    assert ours > plain - 0.02 and peak < 400e6


@pytest.mark.parametrize(
    ("count", "score", "expected"), [(11, 0.5, True), (11, 1, False), (10, 0.5, False)]
)
def test_plain_neighbours_must_be_clearly_better(count, score, expected, rng, monkeypatch):
    monkeypatch.setattr(many_classes.HeldOutRows, "of", lambda *_: SimpleNamespace(score=score))
    x, y = clusters(count, 8, rng)
    rows = Table(x, Classes(y, np.arange(count)), np.ones(len(y)))
    assert many_classes.plain_neighbors_beat([], rows, False) == expected


def test_past_the_limit_it_refuses_before_any_fit(rng):
    x, y = clusters(10_001, 2, rng)
    with pytest.raises(ValueError, match="takes up to 10,000"):
        nntrf.auto_pipeline(x, y, task="classification", verbose=0)
    many_classes.refuse_too_many(Table(x, Classes(y % 10_000, np.arange(10_000)), np.ones(len(y))))

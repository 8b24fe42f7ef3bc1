import numpy as np
import pytest
from sklearn.datasets import load_digits, make_blobs

from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.whole_numbers import are_amounts

AMOUNTS = {
    "counts": lambda x, rng: rng.poisson(np.exp(0.5 + 0.6 * x[:, 0])),
    "prices": lambda x, rng: 1e5 * np.exp(x[:, 0]),
    "stars": lambda x, rng: np.clip(3 + x[:, 0] + 0.7 * rng.normal(size=len(x)), 1, 5),
    "a product": lambda x, rng: 3 * abs(x[:, 0] * x[:, 1]),
    "ages that nothing predicts": lambda x, rng: rng.integers(18, 80, len(x)),
}


def verdict(x, y):
    return are_amounts(Table(x, Numbers(np.round(y * 1.0)[:, None]), np.ones(len(x))))


@pytest.mark.parametrize("name", AMOUNTS)
def test_amounts(name):
    for rng in map(np.random.default_rng, range(2)):
        x = rng.normal(size=(600, 4))
        assert verdict(x, AMOUNTS[name](x, rng))


def test_the_same_values_in_another_order_are_codes(rng):
    x = rng.normal(size=(600, 4))
    levels = np.clip(np.round(6 + 2.5 * x[:, 0] + rng.normal(size=600)), 0, 11).astype(int)
    assert verdict(x, levels)
    assert sum(verdict(x, rng.permutation(12)[levels]) for _ in range(4)) == 0


def test_classes():
    x, y = load_digits(return_X_y=True)
    assert not verdict(x, y)
    assert not verdict(x, 100 + 7 * y)
    assert not verdict(*make_blobs(500, 10, centers=100, random_state=0))
    assert not verdict(x, (x[:, 20] > 4) + (x[:, 20] > 12) * 1)


def test_codes_that_are_sorted_by_kind_stay_classes(rng):
    y = np.arange(2000) % 20
    x = 3 * np.eye(5)[y // 4] @ rng.normal(size=(5, 12)) + rng.normal(size=(20, 12))[y] * 2
    assert not verdict(x + rng.normal(size=x.shape), y)


@pytest.mark.parametrize("mean", [1, 2.5, 12])
def test_counts_that_are_hard_to_predict_are_amounts(mean):
    for rng in map(np.random.default_rng, range(3)):
        x = rng.uniform(size=(400, 3))
        assert verdict(x, rng.binomial(40, mean / 40 * (0.9 + 0.2 * x[:, 1])))


@pytest.mark.parametrize("sizes", [[60] * 7, [150, 20, 90, 10, 130, 40]])
def test_unpredictable_codes_without_one_peak_are_classes(sizes, rng):
    y = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    assert not verdict(rng.normal(size=(len(y), 3)), y)


def test_predictable_codes_with_one_peak_are_classes():
    assert not verdict(*make_blobs([200, 100, 50, 25, 12, 10], 8, random_state=0))

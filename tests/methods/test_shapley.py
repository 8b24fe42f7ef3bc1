"""Shapley values of known formulas."""

import itertools

import hypothesis
import numpy as np
import pytest
from helpers import close
from hypothesis import strategies as st
from scipy.special import expit

from keras_nntrf.methods.answers.shapley import from_log_odds, shapley_values

SEEDS = st.integers(0, 2**32 - 1)


def tangled(x):
    return np.sin(x.sum(axis=1)) * x.max(axis=1)


@hypothesis.given(SEEDS, st.integers(1, 5))
def test_few_columns_get_their_mean_gain_over_all_orders(seed, width):
    row, *background = np.random.default_rng(seed).normal(size=(4, width))
    orders, expected = list(itertools.permutations(range(width))), np.zeros(width)
    for order in orders:
        mixed = np.array(background)
        for column in order:
            expected[column] -= tangled(mixed).mean()
            mixed[:, column] = row[column]
            expected[column] += tangled(mixed).mean()
    found = shapley_values(tangled, row, np.array(background), np.arange(width))
    close(found[:-1], expected / len(orders), 1e-9)


@hypothesis.given(SEEDS, st.integers(1, 30), st.integers(1, 50))
def test_a_quadratic_is_exact_at_any_width(seed, width, size):
    rng = np.random.default_rng(seed)
    x, matrix = rng.integers(3, size=(size + 1, width)) * 1.0, rng.normal(size=(width, width))
    row, background = x[0], x[1:]
    found = shapley_values(lambda x: (x @ matrix * x).sum(1), row, background, np.arange(width))
    # A column's share is its step times the slope halfway.
    slopes = (row + background) / 2 @ (matrix + matrix.T)
    close(found[:-1], ((row - background) * slopes).mean(axis=0), 1e-9)


@hypothesis.given(SEEDS, st.lists(st.integers(1, 3), min_size=2, max_size=12))
def test_values_add_up_and_an_unused_column_gets_nothing(seed, widths):
    sources = np.repeat(range(len(widths)), widths)
    x = np.random.default_rng(seed).normal(size=(6, len(sources)))
    x[:3, 0] = np.nan

    def score(x):
        return tangled(np.nan_to_num(x[:, : -widths[-1]]))

    found = shapley_values(score, x[0], x[1:], sources)
    assert found.sum() == pytest.approx(score(x)[0])
    assert found[-2:] == pytest.approx([0, score(x[1:]).mean()])


@pytest.mark.parametrize("width", [3, 9])
@pytest.mark.parametrize("method", [shapley_values, from_log_odds])
def test_a_row_that_equals_the_background(method, width):
    row = np.full(width, 0.1)
    close(method(tangled, row, row[None], np.arange(width)), [0] * width + [*tangled(row[None])])


def test_log_odds_steady_the_values_of_a_wide_row(rng):
    row, sources = rng.choice([0.005, -0.001], 2100), np.arange(2100)
    arguments = lambda x: expit(x.sum(axis=1)), row, np.zeros((1, 2100)), sources
    # Many small shares are proportional to their terms.
    expected = row / row.sum() * (expit(row.sum()) - 0.5)
    errors = [
        np.linalg.norm(method(*arguments)[:-1] - expected) / np.linalg.norm(expected)
        for method in (from_log_odds, shapley_values)
    ]
    assert errors[0] < min(0.03, errors[1] / 3)

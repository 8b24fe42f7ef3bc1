import numpy as np
import pytest
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.validation import neighbors, votes


@given(st.integers(0, 1000), st.integers(1, 12), st.sampled_from([1, 3, 40]))
def test_the_search_matches_brute_force_corrected_by_copies(seed, k, distinct):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(distinct, 3))
    rows = points[rng.integers(distinct, size=40)] if seed % 2 or distinct < 40 else points
    queries = rng.normal(size=(15, 3))
    expected = np.argsort(cdist(queries, rows), axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(neighbors.nearest(rows, queries, k), expected)


def test_rows_are_equal_only_if_every_column_is():
    rows = np.zeros((3, 7))
    rows[0, 0], rows[1, 6], rows[2, 0] = 2, 1, -0.0
    assert neighbors.nearest(rows, rows, 1).ravel().tolist() == [0, 1, 2]


def by_brute_force(rows, queries, k):
    return np.argsort(cdist(queries, rows), axis=1, kind="stable")[:, :k]


def gaussian(rng, count, width):
    return rng.normal(size=(count, width))


def tight_far_clusters(rng, count, width):
    """Float32 products cannot tell the rows of a cluster apart."""
    return 1000 * rng.integers(2, size=(count, 1)) + 0.01 * gaussian(rng, count, width)


def whole_numbers(rng, count, width):
    """Many distances are equal."""
    return rng.integers(3, size=(count, width)).astype(np.float32)


def huge(rng, count, width):
    return 1e30 * gaussian(rng, count, width)


@pytest.mark.parametrize("draw", [gaussian, tight_far_clusters, whole_numbers, huge])
@pytest.mark.parametrize(("width", "k"), [(2, 4), (12, 1), (30, 5), (30, 300)])
@pytest.mark.slow
def test_many_rows_match_brute_force(draw, width, k, rng):
    rows, queries = draw(rng, 5003, width), draw(rng, 300, width)
    found, expected = neighbors.nearest(rows, queries, k), by_brute_force(rows, queries, k)
    if draw is tight_far_clusters and width > 20:  # where float64's products can swap near ties
        distances = cdist(queries, rows)
        close(*(np.take_along_axis(distances, at, 1) for at in (found, expected)), 1e-7)
    else:
        np.testing.assert_array_equal(found, expected)


def test_a_tree_is_used_only_where_the_rows_lie_in_few_dimensions(rng):
    def method(rows):
        return type(neighbors._choose_search(rows, rows[:300], 6)[0].__self__).__name__

    assert method(gaussian(rng, 9000, 3) @ gaussian(rng, 3, 12)) == "_Tree"
    assert method(gaussian(rng, 9000, 12)) == "_Groups"


def test_leaving_a_row_out_keeps_its_copies():
    table = Table(np.array([[0.0], [0.0], [5.0]]), Numbers(np.array([[1.0], [2], [4]])), np.ones(3))
    (found,) = votes.leave_one_out_predictions(table, [1])
    close(found[:, 0], [2.0, 1.0, 1.0])

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_nntrf.data.sampling import sample_rows
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_table


@given(st.integers(0, 1000))
def test_a_sample_keeps_rare_classes_whatever_the_order(seed):
    rng = np.random.default_rng(seed)
    x, y, order = rng.normal(size=(500, 2)), np.arange(500) < 3, rng.permutation(500)
    first, second = (
        sample_rows(read_table(Source(x[rows], y[rows]), task="auto"), 50, seed)
        for rows in (slice(None), order)
    )
    assert np.bincount(first.y.values).tolist() == [49, 3]
    np.testing.assert_array_equal(first.x, second.x)

import numpy as np
import pytest
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.validation import calibration


def one_hot(y):
    return Table(np.empty((len(y), 0)), Numbers(np.eye(y.max() + 1)[y]), np.ones(len(y)))


@given(st.integers(0, 1000), st.sampled_from([0.5, 3]))
def test_platt_scaling_recovers_the_slope_that_drew_the_labels(seed, slope):
    rng = np.random.default_rng(seed)
    held_out = rng.normal(size=(4000, 3))
    y = (softmax(slope * held_out, axis=1).cumsum(axis=1) < rng.random((4000, 1))).sum(axis=1)
    assert calibration.platt_scaling(held_out, one_hot(y))[0] == pytest.approx(slope, rel=0.2)


def test_the_significance_of_unrelated_scores_is_standard_normal(rng):
    rows = one_hot(np.arange(90) % 3)
    found = [calibration.significance(rng.normal(size=(90, 3)), rows) for _ in range(1000)]
    close([np.mean(found), np.std(found)], [0, 1], 0.12)

import numpy as np
import pytest
from helpers import close
from hypothesis import given
from hypothesis import strategies as st

from keras_nntrf.datasets import add_noise_features, make_doughnut


def test_doughnut():
    x, y = make_doughnut(20_000, num_noise=3, seed=0)
    radius = np.linalg.norm(x[:, :2] - 0.5, axis=1)
    np.testing.assert_array_equal(y, (radius > 0.2) & (radius < 0.4))
    assert y.mean() == pytest.approx(np.pi * (0.4**2 - 0.2**2), abs=0.01)
    close(np.quantile(x, [0, 0.5, 1], axis=0).T, [[0, 0.5, 1]] * 5, 0.02)


@given(st.integers(0, 1000), st.integers(1, 6))
def test_rotation_mixes_columns_and_keeps_distances(seed, num_noise):
    plain, turned = (
        make_doughnut(20, num_noise=num_noise, rotate=rotate, seed=seed)[0]
        for rotate in (False, True)
    )
    close(turned @ turned.T, plain @ plain.T)
    assert not np.allclose(plain, turned)


def test_noise_is_scaled_and_independent():
    x, _ = make_doughnut(5000, seed=0)
    noisy = add_noise_features(x, 2, scale=4, rotate=False, seed=0)
    close(noisy[:, :2], x)
    close(noisy[:, 2:].max(axis=0), [4, 4], 0.01)
    close(np.corrcoef(noisy.T), np.eye(4), 0.05)
    with pytest.raises(ValueError, match="missing values"):
        add_noise_features([[np.nan, 1]])

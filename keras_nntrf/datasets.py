"""Synthetic data with a known answer."""

from typing import Any

import numpy as np
import scipy.stats

from keras_nntrf.data import checks
from keras_nntrf.data.table import read_numeric, require_dense

__all__ = ["add_noise_features", "make_doughnut"]


def make_doughnut(
    num_samples: int = 10_000, *, num_noise: int = 0, rotate: bool = False, seed: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Draw points uniformly on the unit square, with class 1 at 0.2 to 0.4 from its centre.

    Args:
        num_samples: The number of rows.
        num_noise: The number of further columns, uniform on 0-1.
        rotate: Whether to mix all columns by a random orthogonal matrix.
        seed: An integer that fixes the points, the noise and the rotation.

    Returns:
        `x` of shape `(num_samples, 2 + num_noise)`, and `y` of 0s and 1s.
    """
    generator = np.random.default_rng(checks.draw_seed(checks.seed(seed)))
    points = generator.random((checks.count("num_samples", num_samples), 2))
    radius = np.hypot(*(points - 0.5).T)
    y = ((radius > 0.2) & (radius < 0.4)).astype(np.int64)
    return _with_noise(points, num_noise, 1.0, rotate, generator), y


def add_noise_features(
    x: Any, num_noise: int = 20, *, scale: float = 1.0, rotate: bool = True, seed: int | None = None
) -> np.ndarray:
    """Append columns uniform on 0 to `scale`, then mix all by a random orthogonal matrix.

    Args:
        x: A numeric matrix. Standardise it first if the noise is to have a set strength.
        num_noise: The number of columns to add.
        scale: The upper end of the noise. `12 ** 0.5` gives it variance 1.
        rotate: Whether to mix the columns.
        seed: An integer that fixes the noise and the rotation.
    """
    require_dense(x, "`add_noise_features`")
    values = read_numeric(x).x
    if values.ndim != 2:
        raise ValueError(f"`x` must have shape (rows, columns). Received: {values.shape}")
    if rotate and np.isnan(values).any():
        raise ValueError("`x` has missing values, which a rotation would spread. Fill them first.")
    # A separate random stream, or the seed of `make_doughnut` would repeat its points as noise.
    generator = np.random.default_rng([checks.draw_seed(checks.seed(seed)), 1])
    return _with_noise(values, num_noise, checks.amount("scale", scale), rotate, generator)


def _with_noise(
    x: np.ndarray, num_noise: int, scale: float, rotate: bool, generator: np.random.Generator
) -> np.ndarray:
    noise = scale * generator.random((len(x), checks.count("num_noise", num_noise, minimum=0)))
    x = np.hstack([x, noise])
    if checks.flag("rotate", rotate) and x.shape[1] > 1:
        x = x @ scipy.stats.ortho_group.rvs(x.shape[1], random_state=generator)
    return x

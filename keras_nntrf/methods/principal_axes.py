"""Principal and discriminant axes, as helpers for other methods."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
from sklearn.utils.extmath import randomized_svd

_MAX_EXACT_COLUMNS = 300
_SPARE_AXES = 10


def _singular_vectors(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    if rows.shape[1] <= _MAX_EXACT_COLUMNS:
        squares, axes = np.linalg.eigh((rows.T @ rows).astype(np.float64))
        axes, lengths = axes[:, ::-1][:, :count], np.sqrt(np.maximum(squares[::-1][:count], 0))
    else:
        _, lengths, transposed = randomized_svd(rows, count, n_iter=2, random_state=0)
        axes = transposed.T
    missing = (0, count - len(lengths))
    return np.pad(axes, [(0, 0), missing]), np.pad(lengths, missing)


def principal_axes(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the top right singular vectors, `(columns, count)`, and their values, zero-padded."""
    axes, lengths = _singular_vectors(rows, count)
    # Rounding must not give weight to a column that is all zero.
    return (axes.T * rows.any(axis=0)).T, lengths


def axes_by_products(rows: Any, num_columns: int, count: int, rounds: int = 8) -> np.ndarray:
    """Find up to `count` principal axes, `(columns, count)`, by subspace iteration.

    It needs only products with the rows, so they can be a `sparse.Standardized`.
    """
    width = min(count + _SPARE_AXES, num_columns)
    axes = np.random.default_rng(0).normal(size=(num_columns, width))
    for _ in range(rounds):
        scores = rows @ np.linalg.qr(axes)[0]
        axes = ((scores - scores.mean(axis=0)).T @ rows).T
    return np.linalg.svd(axes, full_matrices=False)[0][:, :count]


def axes_of_ratio(
    signal: np.ndarray, noise: np.ndarray, shrinkage: float
) -> tuple[np.ndarray, np.ndarray]:
    """Find the axes that maximise the signal-to-noise variance ratio, and return the ratios too.

    The noise gets `shrinkage` times its mean variance added, then has variance 1 along each axis.
    """
    width, covariance = noise.shape[1], (noise.T @ noise).astype(np.float64)
    floor = shrinkage * covariance.diagonal().mean() + 1e-6 * (signal**2).sum() / width + 1e-30
    root = scipy.linalg.cholesky(covariance + floor * np.eye(width), lower=True)
    whitened = scipy.linalg.solve_triangular(root, signal.T, lower=True).T
    axes, lengths = _singular_vectors(whitened, width)
    return scipy.linalg.solve_triangular(root.T, axes), lengths**2


def discriminant_axes(
    points: np.ndarray, labels: np.ndarray, shrinkage: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return Fisher's discriminant axes, and their ratios of between- to within-class variance."""
    means = pd.DataFrame(points).groupby(labels).transform("mean").to_numpy()
    between, within = means - points.mean(axis=0), points - means
    return axes_of_ratio(between / len(points) ** 0.5, within / len(points) ** 0.5, shrinkage)

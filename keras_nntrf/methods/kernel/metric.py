"""Metrics: a scale per feature, or a matrix, by which rows are multiplied before any distance.

A metric is learned as in Recursive Feature Machines (Radhakrishnan, Beaglehole, Pandit and Belkin):
fit radial units, stretch the directions in which the fit changes, and repeat.
"""

from collections.abc import Sequence

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.methods.kernel import radial

_STEPS, _CENTERS, _RIDGE = 3, 200, 0.1
_MAX_DIRECTIONS = 64
_MAX_EXACT_COLUMNS = 300


def apply(metric: Tensor, features: Tensor) -> Tensor:
    if len(metric.shape) == 1:
        return features * metric
    return backend.matmul(backend.ops_for(features), features, metric)


def normalized(metric: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Scaled so that the mean squared distance between rows is 1."""
    metric = (metric / (np.abs(metric).max(initial=0) or 1)).astype(np.float32)
    spread = np.sqrt(2 * apply(metric, features).var(axis=0).sum())
    return metric / spread if spread > 1e-6 else 0 * metric


def plain(features: np.ndarray) -> np.ndarray:
    """The same scale for every feature that varies."""
    return normalized((np.ptp(features, axis=0) > 0).astype(np.float32), features)


def principal_axes(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The top right singular vectors as columns, and their singular values, padded with zeros."""
    if rows.shape[1] <= _MAX_EXACT_COLUMNS:
        squares, axes = np.linalg.eigh((rows.T @ rows).astype(np.float64))
        axes, lengths = axes[:, ::-1][:, :count], np.sqrt(np.maximum(squares[::-1][:count], 0))
    else:
        from sklearn.utils.extmath import randomized_svd

        _, lengths, transposed = randomized_svd(rows, count, n_iter=2, random_state=0)
        axes = transposed.T
    missing = (0, count - len(lengths))
    # Rounding must not give weight to a column that is all zero.
    axes = (axes.T * rows.any(axis=0)).T
    return np.pad(axes, [(0, 0), missing]), np.pad(lengths, missing)


def _root_of_products(rows: np.ndarray, is_diagonal: bool) -> np.ndarray:
    """The metric whose square is `rows.T @ rows`, or its diagonal."""
    if is_diagonal:
        return np.linalg.norm(rows, axis=0)
    axes, lengths = principal_axes(rows, min(_MAX_DIRECTIONS, rows.shape[1]))
    return axes * lengths


def feature_slopes(
    features: np.ndarray, metric: np.ndarray, centers: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """As `radial.slopes`, with respect to the features before the metric."""
    return apply(metric.T, radial.slopes(apply(metric, features), centers, coefficients))


def random_signs(shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    """Mixed with these, all targets cost one gradient per row, with the same mean square."""
    return generator.choice(np.array([-1, 1], np.float32), shape)


def learned(
    features: np.ndarray,
    targets: np.ndarray,
    row_weights: np.ndarray,
    is_diagonal: bool,
    generator: np.random.Generator,
) -> np.ndarray:
    metric = plain(features)
    for _ in range(_STEPS):
        points = apply(metric, features)
        centers = points[generator.permutation(len(points))[:_CENTERS]]
        values = radial.units(radial.squared_distances(points, centers))
        sums = radial.Sums.of(values, targets, row_weights)
        (fit,) = radial.ridge_solutions(sums, centers, [_RIDGE])
        coefficients = random_signs(targets.shape, generator) @ fit.kernel.T
        slopes = feature_slopes(features, metric, centers, coefficients)
        slopes *= np.sqrt(row_weights, dtype=np.float32)[:, None]
        metric = normalized(_root_of_products(slopes, is_diagonal), features)
    return metric


def pooled(metrics: Sequence[np.ndarray], features: np.ndarray) -> np.ndarray:
    """The metric whose squared distances are in proportion to the mean of theirs."""
    rows = np.vstack([metric.T for metric in metrics])
    return normalized(_root_of_products(rows, metrics[0].ndim == 1), features)

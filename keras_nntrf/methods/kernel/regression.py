"""One kernel ridge regression, and the feature maps that it can work on.

The kernel is Cauchy's, `1 / (1 + d²)` at distance d, whose long tail lets one bandwidth serve over
many scales. Only some training rows are its centres, which is Nyström's approximation.

Rows are multiplied by a metric, a scale per feature or a matrix, before any distance is taken. A
metric is learned as in Recursive Feature Machines (Radhakrishnan, Beaglehole, Pandit and Belkin):
fit a regression, take the average outer product of its gradients (AGOP) as the new metric, and
repeat. That stretches the directions in which the prediction changes.

The features are the columns, or their piecewise-linear encoding (Gorishniy, Rubachev and Babenko).
That ignores long tails, and a scale per bin can single out a threshold, as a tree does.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data.table import Table
from keras_nntrf.methods.kernel.settings import PIECEWISE, KernelSettings
from keras_nntrf.methods.principal_axes import principal_axes
from keras_nntrf.validation.neighbors import squared_distances


class KernelRidge(NamedTuple):
    """A fitted kernel ridge regression with a Cauchy kernel, on arrays or tensors."""

    metric: Tensor
    centers: Tensor  # after the metric
    kernel: Tensor  # the coefficients, with a row per centre
    bias: Tensor

    def predict(self, features: Tensor) -> Tensor:
        values = kernel_values(apply_metric(self.metric, features), self.centers)
        return backend.matmul(backend.ops_for(features), values, self.kernel) + self.bias

    def rescaled(self, factors: np.ndarray) -> "KernelRidge":
        return self._replace(kernel=self.kernel * np.float32(factors), bias=self.bias * factors)

    def gradients(self, features: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """Return the gradients of the kernel ridge's `(outputs * signs).sum(1)` by `features`."""
        points = apply_metric(self.metric, features)
        pulls = kernel_values(points, self.centers)
        pulls *= pulls
        pulls *= np.dot(2 * signs, self.kernel.T)
        by_point = pulls @ self.centers - pulls.sum(axis=1, keepdims=True) * points
        return apply_metric(self.metric.T, by_point)


def random_signs(shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    """Draw Rademacher signs, `(rows, targets)`, so one gradient per row estimates all targets'."""
    return generator.choice(np.array([-1, 1], np.float32), shape)


def kernel_values(points: Tensor, centers: Tensor) -> Tensor:
    return cauchy(squared_distances(points, centers))


def cauchy(squares: Tensor) -> Tensor:
    """Return the Cauchy kernel at squared distances. An array is overwritten, to save copies."""
    if not isinstance(squares, np.ndarray):
        return 1 / (1 + squares)
    squares += 1
    return np.reciprocal(squares, out=squares)


def distances_among(centers: np.ndarray) -> np.ndarray:
    """Return pairwise squared distances in float64, so that the kernel stays positive definite."""
    precise = centers.astype(np.float64)
    return squared_distances(precise, precise)


class NormalEquations(NamedTuple):
    """The weighted sums behind a ridge regression, which add up over chunks of rows."""

    weight: float
    values: np.ndarray
    targets: np.ndarray
    value_products: np.ndarray
    target_products: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, rows: Table) -> "NormalEquations":
        """Compute a ridge regression's weighted sums from kernel `values`, `(rows, centres)`."""
        roots, targets = np.sqrt(rows.weights), rows.y.values
        weighted = values.astype(np.float64)  # the products are too ill-conditioned for float32
        if (roots != 1).any():
            weighted *= roots[:, None]
        products = weighted.T @ weighted, weighted.T @ (targets * roots[:, None])
        return cls(rows.weights.sum(), roots @ weighted, rows.weights @ targets, *products)

    @classmethod
    def total(cls, parts: Iterable["NormalEquations"]) -> "NormalEquations":
        return functools.reduce(lambda a, b: cls(*map(operator.add, a, b)), parts)

    def solve(
        self, among_centers: np.ndarray, ridges: Iterable[float]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return a kernel ridge's coefficients and bias per penalty. Overwrites `among_centers`."""
        value_mean, target_mean = self.values / self.weight, self.targets / self.weight
        covariance = self.value_products - np.outer(self.values, value_mean)
        with_targets = self.target_products - np.outer(self.values, target_mean)
        penalty = cauchy(among_centers)
        penalty[np.diag_indices_from(penalty)] += KernelSettings.jitter
        solutions, system = [], np.empty_like(penalty)
        for ridge in ridges:
            np.add(np.multiply(penalty, ridge, out=system), covariance, out=system)
            # The matrix is symmetric, and its transpose is in the order that LAPACK works in.
            factor = scipy.linalg.cho_factor(system.T, True, overwrite_a=True, check_finite=False)
            kernel = scipy.linalg.cho_solve(factor, with_targets, check_finite=False)
            solutions.append((kernel.astype(np.float32), target_mean - value_mean @ kernel))
        return solutions


def apply_metric(metric: Tensor, features: Tensor) -> Tensor:
    if len(metric.shape) == 1:
        return features * metric
    return backend.matmul(backend.ops_for(features), features, metric)


def euclidean_metric(features: np.ndarray) -> np.ndarray:
    """Return per-feature factors for a Euclidean distance: equal, but 0 for constant features."""
    return _normalized((np.ptp(features, axis=0) > 0).astype(np.float32), features)


def pick_centers(odds: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Draw the indices of `count` kernel centres without replacement, in proportion to `odds`."""
    return np.argsort(generator.exponential(size=len(odds)) / odds)[:count]


def learn_metric(
    rows: Table,
    is_diagonal: bool,
    odds: np.ndarray,
    settings: KernelSettings,
    generator: np.random.Generator,
) -> np.ndarray:
    """Learn a distance metric, or its diagonal, from a kernel ridge's gradient outer products."""
    metric = euclidean_metric(rows.x)
    for _ in range(settings.scale_steps if is_diagonal else settings.matrix_steps):
        if is_diagonal:
            used, centers = rows, rows.x[pick_centers(odds, settings.scale_centers, generator)]
            fit = _smooth_fit(rows, metric, apply_metric(metric, centers), settings.scale_ridge)
        else:
            used = rows.take(pick_centers(odds, settings.matrix_rows, generator))
            fit = _exact_fit(used, metric, settings.matrix_ridge)
        gradients = fit.gradients(used.x, random_signs(used.y.values.shape, generator))
        gradients *= np.sqrt(used.weights, dtype=np.float32)[:, None]
        metric = _normalized(_root_of_products(gradients, is_diagonal, settings), rows.x)
    return metric


def _smooth_fit(rows: Table, metric: np.ndarray, centers: np.ndarray, ridge: float) -> KernelRidge:
    equations = NormalEquations.of(kernel_values(apply_metric(metric, rows.x), centers), rows)
    return KernelRidge(metric, centers, *equations.solve(distances_among(centers), [ridge])[0])


def _exact_fit(rows: Table, metric: np.ndarray, ridge: float) -> KernelRidge:
    """Fit a kernel ridge with every row as a kernel centre, so that weak effects show as well."""
    points, mean = apply_metric(metric, rows.x), rows.y.mean(rows.weights)
    system = cauchy(distances_among(points))
    system[np.diag_indices_from(system)] += ridge / rows.weights + KernelSettings.jitter
    factor = scipy.linalg.cho_factor(system.T, True, overwrite_a=True, check_finite=False)
    kernel = scipy.linalg.cho_solve(factor, rows.y.values - mean, check_finite=False)
    return KernelRidge(metric, points, kernel.astype(np.float32), mean)


def pool_metrics(
    metrics: Sequence[np.ndarray], features: np.ndarray, settings: KernelSettings
) -> np.ndarray:
    """Average distance metrics into one whose squared distances are proportional to their mean."""
    stacked = np.vstack([metric.T for metric in metrics])
    return _normalized(_root_of_products(stacked, metrics[0].ndim == 1, settings), features)


def _normalized(metric: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Scale a distance metric so that the mean squared distance between rows is 1."""
    metric = (metric / (np.abs(metric).max(initial=0) or 1)).astype(np.float32)
    spread = np.sqrt(2 * apply_metric(metric, features).var(axis=0).sum())
    return metric / spread if spread > 1e-6 else 0 * metric


def _root_of_products(rows: np.ndarray, is_diagonal: bool, settings: KernelSettings) -> np.ndarray:
    """Return a low-rank square root of `rows.T @ rows`, or the root of its diagonal."""
    if is_diagonal:
        return np.linalg.norm(rows, axis=0)
    axes, lengths = principal_axes(rows, min(settings.max_metric_rank, rows.shape[1]))
    return axes * lengths


class PiecewiseEncoding(NamedTuple):
    """A feature per bin of a column, which rises from 0 to 1 across that bin, less its mean."""

    columns: Tensor
    starts: Tensor
    widths: Tensor
    means: Tensor

    @classmethod
    def of(cls, x: np.ndarray, settings: KernelSettings) -> "PiecewiseEncoding":
        tallies = [np.unique(column, return_counts=True) for column in x.T]
        num_numeric = sum(len(values) > 2 for values, _ in tallies)
        num_bins = np.clip(settings.total_bins // max(num_numeric, 1), *settings.bins_per_column)
        edges = [_bin_edges(values, counts, num_bins) for values, counts in tallies]
        columns = np.repeat(np.arange(len(edges)), [len(own) - 1 for own in edges])
        starts = np.concatenate([own[:-1] for own in edges])
        # Values that differ only by rounding must not make a step.
        widths = np.maximum(np.concatenate([np.diff(own) for own in edges]), np.float32(1e-3))
        uncentered = cls(columns, starts, widths, np.zeros_like(starts))
        return uncentered._replace(means=uncentered.apply(x).mean(axis=0))

    def apply(self, x: Tensor) -> Tensor:
        ops = backend.ops_for(x)
        values = ops.take(x, ops.cast(self.columns, "int32"), axis=1)
        return ops.clip((values - self.starts) / self.widths, 0.0, 1.0) - self.means

    def features(self, feature_map: str, x: Tensor) -> Tensor:
        """Return the piecewise-linear encoding of `x` if `feature_map` names it, or else `x`."""
        return self.apply(x) if feature_map == PIECEWISE else x


def _bin_edges(values: np.ndarray, counts: np.ndarray, num_bins: int) -> np.ndarray:
    """Choose a column's bin edges at quantiles. A common value, such as 0, takes only one bin."""
    for _ in range(4):
        counts = np.minimum(counts, max(1, counts.sum() // num_bins))
    ranks = counts.cumsum() - counts / 2
    wanted = np.linspace(ranks[0], ranks[-1], num_bins + 1)
    return values[np.unique(np.searchsorted(ranks, wanted))]

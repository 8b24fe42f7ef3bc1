"""Radial units, and the ridge regression on them.

A unit is `1 / (1 + d²)`, for the distance d from its centre. Its long tail makes one width serve
over many scales. With the centres among the training rows, this is Nyström's approximation of
kernel ridge regression.
"""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.methods.network.architecture import LayerWeights

# Added to the penalty. It bounds the coefficients, whose products must cancel in float32.
_JITTER = 1e-4


def squared_distances(points: Tensor, centers: Tensor) -> Tensor:
    ops = backend.ops_for(points)
    distances = backend.matmul(ops, points, ops.transpose(-2 * centers))
    distances += ops.sum(points * points, axis=1, keepdims=True)
    distances += ops.sum(centers * centers, axis=1)
    return ops.maximum(distances, 0.0)


def units(distances: Tensor) -> Tensor:
    """The units' values at these squared distances."""
    return 1 / (1 + distances)


def slopes(points: np.ndarray, centers: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """At each point, the gradient of the sum of the units with that point's row of coefficients."""
    pulls = 2 * coefficients * units(squared_distances(points, centers)) ** 2
    return pulls @ centers - pulls.sum(axis=1, keepdims=True) * points


class Sums(NamedTuple):
    """What a regression needs to know of some rows. The sums of several chunks add up."""

    weight: float
    units: np.ndarray
    targets: np.ndarray
    unit_products: np.ndarray
    target_products: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, targets: np.ndarray, row_weights: np.ndarray) -> "Sums":
        roots = np.sqrt(row_weights)
        weighted = values.astype(np.float64)  # which these products need
        weighted *= roots[:, None]
        products = weighted.T @ weighted, weighted.T @ (targets * roots[:, None])
        return cls(row_weights.sum(), roots @ weighted, row_weights @ targets, *products)

    @classmethod
    def total(cls, parts: Iterable["Sums"]) -> "Sums":
        return functools.reduce(lambda a, b: cls(*map(operator.add, a, b)), parts)


def ridge_solutions(sums: Sums, centers: np.ndarray, ridges: Iterable[float]) -> list[LayerWeights]:
    """For each ridge, the least-squares coefficients and a bias, which is not penalised."""
    unit_mean, target_mean = sums.units / sums.weight, sums.targets / sums.weight
    covariance = sums.unit_products - np.outer(sums.units, unit_mean)
    with_targets = sums.target_products - np.outer(sums.units, target_mean)
    centers = centers.astype(np.float64)
    roughness = units(squared_distances(centers, centers)) + _JITTER * np.eye(len(centers))
    solutions = []
    for ridge in ridges:
        system = (covariance + ridge * roughness).T  # symmetric, and now in LAPACK's order
        factor = scipy.linalg.cho_factor(system, lower=True, overwrite_a=True, check_finite=False)
        kernel = scipy.linalg.cho_solve(factor, with_targets, check_finite=False)
        solutions.append(LayerWeights(kernel.astype(np.float32), target_mean - unit_mean @ kernel))
    return solutions

"""How strongly a trained three-layer network's prediction depends on each input direction."""

from collections.abc import Sequence

import numpy as np
import scipy.special

from keras_nntrf.data.statistics import row_chunks
from keras_nntrf.training.network import Dense, probabilities
from keras_nntrf.training.problem import Problem


def _hidden_information(problem: Problem, layers: list[Dense]) -> np.ndarray:
    """The prediction's Fisher information about the hidden pre-activations, averaged over rows.

    For regression it is the outer product of the gradient. That about the inputs is
    `kernel @ information @ kernel.T`.
    """
    (kernel, bias), (out_kernel, out_bias) = layers
    table = problem.table
    total = np.zeros((len(bias), len(bias)))
    for rows in row_chunks(len(table.x), max(*kernel.shape, len(out_bias))):
        hidden = scipy.special.expit(problem.scaling.apply(table.x[rows]) @ kernel + bias)
        slopes = hidden * (1 - hidden) * np.sqrt(table.weights[rows, None])
        if problem.network.loss == "squared":
            total += (slopes.T @ slopes) * (out_kernel @ out_kernel.T)
            continue
        p = probabilities(hidden @ out_kernel + out_bias)
        per_class = out_kernel * [0, 1] if problem.network.loss == "logistic" else out_kernel
        for column, share in zip(per_class.T, p.T, strict=True):
            total += ((slopes.T * share) @ slopes) * np.outer(column, column)
        expected = slopes * (p @ per_class.T)
        total -= expected.T @ expected
    return total / table.weights.sum()


def information_root(problem: Problem, networks: Sequence[list[Dense]]) -> np.ndarray:
    """A matrix `root`, where `root @ root.T` is the networks' mean information about the inputs."""
    roots = []
    for layers in networks:
        values, vectors = np.linalg.eigh(_hidden_information(problem, layers))
        roots.append(layers[0][0] @ (vectors * np.sqrt(np.maximum(values, 0))))
    return np.hstack(roots) / np.sqrt(len(networks))


def importances(problem: Problem, root: np.ndarray) -> np.ndarray:
    """Each input's root mean square effect per standard deviation, as shares of 1."""
    effects = np.linalg.norm(root, axis=1) * problem.scaling.spread / problem.scaling.scale
    return effects / (effects.sum() or 1.0)

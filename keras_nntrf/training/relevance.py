"""How strongly a trained three-layer network's prediction depends on each input direction."""

from collections.abc import Sequence

import numpy as np
import scipy.special

from keras_nntrf.data.table import Table
from keras_nntrf.training.network import Dense, probabilities
from keras_nntrf.training.problem import Problem


def _hidden_information(problem: Problem, layers: list[Dense], chunk: Table) -> np.ndarray:
    """The prediction's Fisher information about the hidden pre-activations, summed over rows.

    For regression it is the outer product of the gradient. That about the inputs is
    `kernel @ information @ kernel.T`.
    """
    (kernel, bias), (out_kernel, out_bias) = layers
    hidden = scipy.special.expit(problem.scaling.apply(chunk.x) @ kernel + bias)
    slopes = hidden * (1 - hidden) * np.sqrt(chunk.weights[:, None])
    if problem.network.loss == "squared":
        return (slopes.T @ slopes) * (out_kernel @ out_kernel.T)
    p = probabilities(hidden @ out_kernel + out_bias)
    per_class = out_kernel * [0, 1] if problem.network.loss == "logistic" else out_kernel
    total = np.zeros((len(bias), len(bias)))
    for column, share in zip(per_class.T, p.T, strict=True):
        total += ((slopes.T * share) @ slopes) * np.outer(column, column)
    expected = slopes * (p @ per_class.T)
    return total - expected.T @ expected


def information_root(problem: Problem, networks: Sequence[list[Dense]]) -> np.ndarray:
    """A matrix `root`, where `root @ root.T` is the networks' mean information about the inputs."""
    totals = problem.rows.total(
        lambda chunk: np.array([_hidden_information(problem, one, chunk) for one in networks]),
        width=max(problem.network.widths),
    )
    roots = []
    for layers, total in zip(networks, totals, strict=True):
        values, vectors = np.linalg.eigh(total / problem.rows.summary.weight)
        roots.append(layers[0][0] @ (vectors * np.sqrt(np.maximum(values, 0))))
    return np.hstack(roots) / np.sqrt(len(networks))


def importances(problem: Problem, root: np.ndarray) -> np.ndarray:
    """Each input's root mean square effect per standard deviation, as shares of 1."""
    effects = np.linalg.norm(root, axis=1) * problem.scaling.spread / problem.scaling.scale
    return effects / (effects.sum() or 1.0)

"""The directions of the inputs that a trained three-layer network's prediction depends on."""

from collections.abc import Sequence

import numpy as np
import scipy.special

from keras_nntrf.data.table import Table
from keras_nntrf.method import losses
from keras_nntrf.method.network import LayerWeights, forward
from keras_nntrf.method.problem import Problem


def _hidden_information(
    loss: str, layers: list[LayerWeights], x: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """The prediction's Fisher information about the hidden pre-activations, summed over rows.

    For regression it is the outer product of the gradient. That about the inputs is
    `kernel @ information @ kernel.T`.
    """
    hidden, out_kernel = forward(layers[:1], ["sigmoid"], x), layers[1].kernel
    slopes = hidden * (1 - hidden) * np.sqrt(row_weights[:, None])
    if loss == "squared":
        return (slopes.T @ slopes) * (out_kernel @ out_kernel.T)
    outputs = forward(layers[1:], ["linear"], hidden)
    # A logistic output's variance is p(1 - p). A softmax has diag(p) less the outer product of p.
    p = scipy.special.expit(outputs) if loss == "logistic" else losses.predictions(loss, outputs)
    total = np.zeros((len(out_kernel), len(out_kernel)))
    for column, share in zip(
        out_kernel.T, (p * (1 - p) if loss == "logistic" else p).T, strict=True
    ):
        total += ((slopes.T * share) @ slopes) * np.outer(column, column)
    if loss == "logistic":
        return total
    expected = slopes * (p @ out_kernel.T)
    return total - expected.T @ expected


def information_root(problem: Problem, networks: Sequence[list[LayerWeights]]) -> np.ndarray:
    """A matrix `root`, where `root @ root.T` is the networks' mean information about the inputs."""

    def on_chunk(chunk: Table) -> np.ndarray:
        x, loss = problem.scaling.apply(chunk.x), problem.network.loss
        return np.array([_hidden_information(loss, one, x, chunk.weights) for one in networks])

    totals, roots = problem.rows.total(on_chunk, width=max(problem.network.widths[1:])), []
    for layers, total in zip(networks, totals, strict=True):
        values, vectors = np.linalg.eigh(total / problem.rows.summary.weight)
        roots.append(layers[0].kernel @ (vectors * np.sqrt(np.maximum(values, 0))))
    return np.hstack(roots) / np.sqrt(len(networks))


def effects(problem: Problem, root: np.ndarray) -> np.ndarray:
    """Each input's root mean square effect on the prediction, per standard deviation."""
    return np.linalg.norm(root, axis=1) * problem.scaling.spread / problem.scaling.scale


def chance_effect(problem: Problem, loss: float) -> float:
    """About the effect that fitting gives an input of pure noise.

    Its square times the number of rows is Wald's statistic, which averages 1 per free weight.
    """
    network, num_rows = problem.network, problem.rows.summary.weight
    variance = loss / (num_rows * network.widths[-1]) if network.loss == "squared" else 1.0
    return float(np.sqrt(variance * min(network.num_free_outputs, network.widths[1]) / num_rows))


def principal_directions(root: np.ndarray) -> np.ndarray:
    """The information's eigenvectors as columns, largest first, times their eigenvalues' roots."""
    vectors, lengths, _ = np.linalg.svd(root, full_matrices=False)
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(lengths))])
    # Rounding must not give weight to a constant column, whose row is zero.
    return vectors * signs * lengths * root.any(axis=1, keepdims=True)


def shares_of(directions: np.ndarray) -> np.ndarray:
    squares = (directions**2).sum(axis=0)
    return squares / (squares.sum() or 1.0)


def with_bottleneck(
    problem: Problem, layers: list[LayerWeights], directions: np.ndarray
) -> list[LayerWeights]:
    """The nearest network that sees its inputs only along these directions, as a linear layer."""
    (wide, bias), output = layers
    axes = directions / np.linalg.norm(directions, axis=0)

    def products(chunk: Table) -> np.ndarray:
        scaled = problem.scaling.apply(chunk.x)
        return ((scaled @ axes).T * chunk.weights) @ scaled

    # The least-squares copy of the hidden layer's sums from those directions.
    moments = problem.rows.total(products)
    spread = np.linalg.lstsq(moments @ axes, moments @ wide, rcond=None)[0]
    # Decay is least when both factors of a product have the same length.
    balance = np.sqrt(np.linalg.norm(spread, axis=1)) + 1e-12
    bottleneck = LayerWeights(axes * balance, np.zeros(len(balance)))
    return [bottleneck, LayerWeights(spread / balance[:, None], bias), output]


def without_bottleneck(layers: list[LayerWeights]) -> list[LayerWeights]:
    """The same function as a three-layer network."""
    if len(layers) == 2:
        return layers
    first, second, output = layers
    merged = LayerWeights(first.kernel @ second.kernel, first.bias @ second.kernel + second.bias)
    return [merged, output]

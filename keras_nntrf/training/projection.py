"""Reducing trained wide networks to the few input directions that their predictions need."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from keras_nntrf.data.table import Table
from keras_nntrf.training.backup import Backup
from keras_nntrf.training.network import Dense, Network
from keras_nntrf.training.problem import Problem
from keras_nntrf.training.progress import start_runs, strides
from keras_nntrf.training.relevance import information_root
from keras_nntrf.training.runs import Run

_MAX_REFINING_ITERATIONS = 100


def _directions(root: np.ndarray) -> np.ndarray:
    """The information's eigenvectors as columns, largest first, times their eigenvalues' roots."""
    vectors, lengths, _ = np.linalg.svd(root, full_matrices=False)
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(lengths))])
    # Rounding must not give weight to a constant column, whose row is zero.
    return vectors * signs * lengths * root.any(axis=1, keepdims=True)


def _shares(directions: np.ndarray) -> np.ndarray:
    squares = (directions**2).sum(axis=0)
    return squares / (squares.sum() or 1.0)


class Projection:
    """The directions of a wide training's restarts, which are given best first."""

    def __init__(
        self, problem: Problem, restarts: Sequence[list[Dense]], decay: float, iterations: int
    ) -> None:
        self._problem, self._best = problem, restarts[0]
        self._decay, self._iterations = decay, min(iterations, _MAX_REFINING_ITERATIONS)
        self.root = information_root(problem, restarts)
        self._directions = _directions(self.root)

    def by_share(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The kernel of the fewest directions that hold that share, and each one's share."""
        shares = _shares(self._directions)
        size = int(np.searchsorted(shares.cumsum(), share)) + 1
        return self._directions[:, :size], shares[:size]

    def by_count(self, size: int, backup: Backup | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The kernel of up to `size` directions, and each one's share."""
        kernel, shares = self._directions[:, :size], _shares(self._directions)[:size]
        network = self._problem.network
        # C classes can differ along C - 1 directions. With fewer, the top ones confuse some.
        needed = min(
            network.widths[-1] - (network.loss == "softmax"), self._problem.scaling.varies.sum()
        )
        if size >= needed or not shares.all():
            return kernel, shares
        refined = self._refined(kernel, backup or Backup())
        kernel = _directions(information_root(self._problem, [refined]))[:, :size]
        return kernel, _shares(kernel) * shares.sum()

    def _refined(self, kernel: np.ndarray, backup: Backup) -> list[Dense]:
        """The best network, trained on with its first layer limited to the rank of `kernel`."""
        problem, ((wide, bias), output) = self._problem, self._best
        axes = kernel / np.linalg.norm(kernel, axis=0)

        def products(chunk: Table) -> np.ndarray:
            scaled = problem.scaling.apply(chunk.x)
            return ((scaled @ axes).T * chunk.weights) @ scaled

        # It starts from the least-squares copy of the hidden inputs from those directions.
        moments = problem.rows.total(products)
        spread = np.linalg.lstsq(moments @ axes, moments @ wide)[0]
        # Decay is least when both factors of a product have the same length.
        balance = np.sqrt(np.linalg.norm(spread, axis=1)) + 1e-12
        layers = [(axes * balance, 0 * balance), (spread / balance[:, None], bias), output]

        inputs, *rest = problem.network.widths
        network = Network((inputs, axes.shape[1], *rest), problem.network.loss, linear=(0,))
        narrowed = dataclasses.replace(problem, network=network, frame_size=None)
        runs = start_runs(narrowed, [Run(network, self._decay, network.pack(layers))])
        backup.resume(runs, narrowed, {})
        for _ in strides(runs, self._iterations, backup):
            pass
        (first, first_bias), (second, second_bias), output = runs.layers(0)
        return [(first @ second, first_bias @ second + second_bias), output]

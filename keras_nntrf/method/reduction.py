"""The method from end to end: train to an iteration, then give the transformation."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from keras_nntrf.data.pieces import chunks_of
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.method import directions
from keras_nntrf.method.network import LayerWeights, forward
from keras_nntrf.method.problem import Problem
from keras_nntrf.method.training import Trainer, Training, TrainingSettings

_MAX_REFINING_ITERATIONS = 100


@dataclasses.dataclass(frozen=True)
class Transformation:
    scaling: Scaling
    layer: LayerWeights
    relevance: np.ndarray | None = None  # each output's share of the information, if ordered

    def apply(self, x: np.ndarray, sigmoid: bool = False) -> np.ndarray:
        """The outputs for raw rows."""
        activation = "sigmoid" if sigmoid else "linear"
        parts = (self.scaling.apply(x[rows]) for rows in chunks_of(x))
        return np.concatenate([forward([self.layer], [activation], part) for part in parts])


def refining_iterations(problem: Problem, size: int | float, iterations: int) -> int:
    """How long the network is trained on, after its `iterations`, to give `size` directions.

    C classes can differ along C - 1 directions. With fewer, the top ones confuse some classes.
    """
    needed = min(problem.network.num_free_outputs, problem.scaling.varies.sum())
    is_narrow = isinstance(size, int) and size < needed
    return min(iterations, _MAX_REFINING_ITERATIONS) if is_narrow else 0


class Reduction:
    """One training with restarts, which goes only as far as it is asked to.

    It can be asked for `settings.iterations` and for the `earlier` counts, in any order.
    """

    def __init__(
        self,
        problem: Problem,
        settings: TrainingSettings,
        earlier: Sequence[int] = (),
        trainer: Trainer = Training.advance,
    ) -> None:
        self.problem, self._trainer = problem, trainer
        self.training = Training.with_restarts(problem, settings)
        self._stops = sorted({*earlier, settings.iterations})
        self._networks: dict[int, list[list[LayerWeights]]] = {}
        self._roots: dict[int, np.ndarray] = {}

    def networks(self, iterations: int) -> list[list[LayerWeights]]:
        """The restarts' weights after that many iterations, best first."""
        for stop in self._stops:
            if stop <= iterations and stop not in self._networks:
                self._trainer(self.training, stop)
                self._networks[stop] = self.training.networks()
        return self._networks[iterations]

    def predict(self, iterations: int, x: np.ndarray) -> np.ndarray:
        """The best network's own prediction for raw rows."""
        best = self.networks(iterations)[0]
        return self.problem.network.predict(best, self.problem.scaling.apply(x))

    def transformation(self, iterations: int, size: int | float | None = None) -> Transformation:
        """The best network's hidden layer or, given a `size`, the networks' top directions.

        `size` is a count, or the share of the information to keep.
        """
        if size is None:
            return Transformation(self.problem.scaling, self.networks(iterations)[0][0])
        kernel = directions.principal_directions(self._pooled_root(iterations))
        shares = directions.shares_of(kernel)
        count = size if isinstance(size, int) else int(np.searchsorted(shares.cumsum(), size)) + 1
        kernel, shares = kernel[:, :count], shares[:count]
        further = refining_iterations(self.problem, size, iterations)
        if further and shares.all() and not self.training.is_stopped:
            kernel = self._refined(self.networks(iterations)[0], kernel, further)
            shares = directions.shares_of(kernel) * shares.sum()
        if isinstance(size, int):  # there are no more directions than columns
            missing = (0, size - len(shares))
            kernel, shares = np.pad(kernel, [(0, 0), missing]), np.pad(shares, missing)
        layer = LayerWeights(kernel, np.zeros(len(shares)))
        return Transformation(self.problem.scaling, layer, shares)

    def importances(self, iterations: int, pooled: bool) -> tuple[np.ndarray, float]:
        """Each input's share in the prediction of the best restart, or of all of them, and the
        share that an input of pure noise would get."""
        if pooled:
            root = self._pooled_root(iterations)
        else:
            root = directions.information_root(self.problem, self.networks(iterations)[:1])
        effects = directions.effects(self.problem, root)
        by_chance = directions.chance_effect(self.problem, self.training.ranked()[0].loss)
        total = float(effects.sum()) or 1.0
        return effects / total, by_chance / total

    def _pooled_root(self, iterations: int) -> np.ndarray:
        if iterations not in self._roots:
            networks = self.networks(iterations)
            self._roots[iterations] = directions.information_root(self.problem, networks)
        return self._roots[iterations]

    def _refined(self, best: list[LayerWeights], kernel: np.ndarray, iterations: int) -> np.ndarray:
        """The directions of the best network, trained on through a bottleneck of their number."""
        problem, size = self.problem, kernel.shape[1]
        narrow = problem.with_hidden(size, problem.network.widths[1], linear=(0,))
        start = narrow.network.pack(directions.with_bottleneck(problem, best, kernel))
        refining = Training(narrow, [start], self.training.decay, iterations)
        self._trainer(refining, iterations)
        refined = directions.without_bottleneck(refining.layers())
        root = directions.information_root(problem, [refined])
        return directions.principal_directions(root)[:, :size]

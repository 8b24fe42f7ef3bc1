"""From a trained network to the transformation that reduces rows.

In Valls et al. (2021) the transformation is the hidden layer of the best restart, `W1 x + b1`. With
`hidden_size`, a wider network is trained, and the transformation keeps the directions of the inputs
that its prediction depends on most. Those are the top eigenvectors of the prediction's Fisher
information, averaged over the rows and the restarts. Its diagonal gives the columns' importances.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.special

from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.methods.network.architecture import LayerWeights, forward, to_predictions
from keras_nntrf.methods.network.training import Observer, Problem, Training, TrainingSettings

_MAX_REFINING_ITERATIONS = 100


@dataclasses.dataclass(frozen=True)
class Transformation:
    scaling: Scaling
    layer: LayerWeights
    relevance: np.ndarray | None = None  # each output's share of the information, if ordered

    def apply(self, x: np.ndarray, sigmoid: bool = False) -> np.ndarray:
        """Scale raw rows, `(rows, columns)`, and project them by a layer to `(rows, size)`."""
        activation = "sigmoid" if sigmoid else "linear"
        parts = (self.scaling.apply(x[rows]) for rows in chunks_of(x))
        return np.concatenate([forward([self.layer], [activation], part) for part in parts])


def refining_iterations(problem: Problem, size: int | float, iterations: int) -> int:
    """Return how many more iterations to train through a bottleneck of `size` units, or 0.

    C classes can differ along C - 1 directions, so fewer top directions confuse some classes.
    Training on through the bottleneck finds directions that do better.
    """
    needed = min(problem.network.num_free_outputs, problem.scaling.varies.sum())
    is_narrow = isinstance(size, int) and size < needed
    return min(iterations, _MAX_REFINING_ITERATIONS) if is_narrow else 0


class Reduction:
    """A network's training on demand, and its dimensionality reduction at chosen iterations."""

    def __init__(
        self,
        problem: Problem,
        settings: TrainingSettings,
        earlier: Sequence[int] = (),
        observers: Sequence[Observer] = (),
        output_layer: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.problem, self.settings, self._observers = problem, settings, observers
        self._epochs_done, self._will_refine = 0, False
        self.training = Training.with_restarts(problem, settings, output_layer)
        self._stops = sorted({*earlier, settings.iterations})
        self._networks: dict[int, list[list[LayerWeights]]] = {}
        self._roots: dict[int, np.ndarray] = {}

    def fit(self, size: int | float | None = None) -> Transformation:
        """Train the network to the end, telling observers, and return the reducing projection."""
        iterations = self.settings.iterations
        further = 0 if size is None else refining_iterations(self.problem, size, iterations)
        self._will_refine = further > 0
        for observer in self._observers:
            observer.begin(self.settings, iterations + further)
        transformation = self.transformation(iterations, size)
        for observer in reversed(self._observers):
            observer.end()
        return transformation

    def _train(self, training: Training, until: int, is_last: bool) -> None:
        training.run(until, self._observers, self._epochs_done)
        self._epochs_done += training.completed
        if is_last or training.is_stopped:
            for observer in self._observers:
                observer.after_last_training()

    def networks(self, iterations: int) -> list[list[LayerWeights]]:
        """Return each restart's weights after `iterations`, best first, training on if needed."""
        for stop in self._stops:
            if stop <= iterations and stop not in self._networks:
                self._train(self.training, stop, is_last=not self._will_refine)
                self._networks[stop] = self.training.networks()
        return self._networks[iterations]

    def predict(self, iterations: int, x: np.ndarray) -> np.ndarray:
        """Predict raw rows, `(rows, columns)`, with the best network after `iterations`."""
        best = self.networks(iterations)[0]
        return self.problem.network.predict(best, self.problem.scaling.apply(x))

    def transformation(self, iterations: int, size: int | float | None = None) -> Transformation:
        """Return the best restart's hidden layer or, given `size`, the top input directions.

        `size` is a count, or the share of the restarts' Fisher information to keep.
        """
        if size is None:
            return Transformation(self.problem.scaling, self.networks(iterations)[0][0])
        kernel = principal_directions(self._pooled_root(iterations))
        shares = shares_of(kernel)
        count = size if isinstance(size, int) else int(np.searchsorted(shares.cumsum(), size)) + 1
        kernel, shares = kernel[:, :count], shares[:count]
        further = refining_iterations(self.problem, size, iterations)
        if further and shares.all() and not self.training.is_stopped:
            kernel = self._refined(self.networks(iterations)[0], kernel, further)
            shares = shares_of(kernel) * shares.sum()
        if isinstance(size, int):  # there are no more directions than columns
            missing = (0, size - len(shares))
            kernel, shares = np.pad(kernel, [(0, 0), missing]), np.pad(shares, missing)
        layer = LayerWeights(kernel, np.zeros(len(shares)))
        return Transformation(self.problem.scaling, layer, shares)

    def importances(self, iterations: int, pooled: bool) -> tuple[np.ndarray, float]:
        """Return each input's share in the prediction, and the share that pure noise would get.

        The prediction is that of the best restart or, if `pooled`, of all of them.
        """
        if pooled:
            root = self._pooled_root(iterations)
        else:
            root = information_root(self.problem, self.networks(iterations)[:1])
        effects = input_effects(self.problem, root)
        by_chance = chance_effect(self.problem, self.training.ranked()[0].loss)
        total = float(effects.sum()) or 1.0
        return effects / total, by_chance / total

    def gradients(self, rows: Table, factors: np.ndarray) -> np.ndarray:
        """Return the gradient of the best network's `logits @ factors`, per column deviation."""
        hidden, output = self.networks(self.settings.iterations)[0]
        scaling = self.problem.scaling
        units = forward([hidden], ["sigmoid"], scaling.apply(rows.x))
        by_unit = factors[:, -output.kernel.shape[1] :] @ output.kernel.T * units * (1 - units)
        return by_unit @ hidden.kernel.T * (scaling.spread / scaling.scale)

    def _pooled_root(self, iterations: int) -> np.ndarray:
        if iterations not in self._roots:
            networks = self.networks(iterations)
            self._roots[iterations] = information_root(self.problem, networks)
        return self._roots[iterations]

    def _refined(self, best: list[LayerWeights], kernel: np.ndarray, iterations: int) -> np.ndarray:
        """Fine-tune a network through a linear bottleneck, and return its top input directions."""
        problem, size = self.problem, kernel.shape[1]
        narrow = problem.with_hidden(size, problem.network.widths[1], linear=(0,))
        start = narrow.network.pack(with_bottleneck(problem, best, kernel))
        refining = Training(narrow, [start], self.training.decay, iterations)
        self._train(refining, iterations, is_last=True)
        refined = without_bottleneck(refining.layers())
        root = information_root(problem, [refined])
        return principal_directions(root)[:, :size]


def _hidden_information(
    loss: str, layers: list[LayerWeights], x: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """Sum the Fisher information about the hidden pre-activations over rows, `(units, units)`.

    For regression it is the outer product of the gradient. The information about the inputs is
    `kernel @ information @ kernel.T`.
    """
    hidden, out_kernel = forward(layers[:1], ["sigmoid"], x), layers[1].kernel
    slopes = hidden * (1 - hidden) * np.sqrt(row_weights[:, None])
    if loss == "squared":
        return (slopes.T @ slopes) * (out_kernel @ out_kernel.T)
    outputs = forward(layers[1:], ["linear"], hidden)
    # A logistic output's variance is p(1 - p). A softmax has diag(p) less the outer product of p.
    p = scipy.special.expit(outputs) if loss == "logistic" else to_predictions(loss, outputs)
    total = np.zeros((len(out_kernel), len(out_kernel)))
    diagonal = p * (1 - p) if loss == "logistic" else p
    for column, share in zip(out_kernel.T, diagonal.T, strict=True):
        total += ((slopes.T * share) @ slopes) * np.outer(column, column)
    if loss == "logistic":
        return total
    expected = slopes * (p @ out_kernel.T)
    return total - expected.T @ expected


def information_root(problem: Problem, networks: Sequence[list[LayerWeights]]) -> np.ndarray:
    """Return `root`, where `root @ root.T` is the networks' mean Fisher information on inputs."""

    def on_chunk(chunk: Table) -> np.ndarray:
        x, loss = problem.scaling.apply(chunk.x), problem.network.loss
        return np.array([_hidden_information(loss, one, x, chunk.weights) for one in networks])

    totals, roots = problem.rows.total(on_chunk, width=max(problem.network.widths[1:])), []
    for layers, total in zip(networks, totals, strict=True):
        values, vectors = np.linalg.eigh(total / problem.rows.summary.weight)
        roots.append(layers[0].kernel @ (vectors * np.sqrt(np.maximum(values, 0))))
    return np.hstack(roots) / np.sqrt(len(networks))


def input_effects(problem: Problem, root: np.ndarray) -> np.ndarray:
    """Return each input's root mean square effect on the prediction, per standard deviation."""
    return np.linalg.norm(root, axis=1) * problem.scaling.spread / problem.scaling.scale


def chance_effect(problem: Problem, loss: float) -> float:
    """Estimate the RMS effect on a fitted network's prediction of an input that is pure noise.

    Its square times the number of rows is Wald's statistic, which averages 1 per free weight.
    """
    network, num_rows = problem.network, problem.rows.summary.weight
    variance = loss / (num_rows * network.widths[-1]) if network.loss == "squared" else 1.0
    return float(np.sqrt(variance * min(network.num_free_outputs, network.widths[1]) / num_rows))


def principal_directions(root: np.ndarray) -> np.ndarray:
    """Return the eigenvectors of `root @ root.T`, largest first, times their singular values."""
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
    """Approximate a network by one whose first, linear layer projects on `directions`."""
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
    """Merge any linear bottleneck into the hidden layer, which keeps the network's function."""
    if len(layers) == 2:
        return layers
    first, second, output = layers
    merged = LayerWeights(first.kernel @ second.kernel, first.bias @ second.kernel + second.bias)
    return [merged, output]

"""Predicting each row from the others, for choosing `k`, smoothings and columns."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from keras_nntrf import evidence, neighbors
from keras_nntrf.data.pieces import row_chunks
from keras_nntrf.data.targets import Classes, Numbers, Targets

_SMALLEST_EXPONENT = -60  # below this a float32 exponential nears the slow, denormal range
_KS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, 500)
_JUDGED_ROWS = 3000


def judged_rows(num_rows: int, count: int = _JUDGED_ROWS) -> np.ndarray:
    return np.random.default_rng(0).permutation(num_rows)[:count]


def knn_predictions(
    x: np.ndarray, targets: Targets, weights: np.ndarray, judged: np.ndarray, ks: Sequence[int]
) -> Iterator[np.ndarray]:
    """For each of the rising `ks`, the votes of the other rows on each judged row."""
    return neighbors.votes(targets, weights, neighbors.nearest_others(x, judged, ks[-1]), ks)


def choose_k(x: np.ndarray, targets: Targets, weights: np.ndarray) -> int:
    """The largest k whose loss is within a standard error of the least.

    More neighbours give finer probabilities, which rank rows better.
    """
    ks = [k for k in _KS if k <= len(x) // 3]
    if len(ks) < 2:
        return 1
    judged, targets = judged_rows(len(x)), evidence.comparable(targets, weights)
    predictions = knn_predictions(x, targets, weights, judged, ks)
    losses = [
        _proper_loss(targets.take(judged), p, k) for p, k in zip(predictions, ks, strict=True)
    ]
    best = min(losses, key=lambda loss: weights[judged] @ loss)
    gains = (evidence.Gain.of(best, loss, weights[judged]) for loss in losses)
    return max(k for k, gain in zip(ks, gains, strict=True) if not gain.exceeds(1))


def _proper_loss(targets: Targets, predictions: np.ndarray, k: int) -> np.ndarray:
    """Each row's squared error, or its log loss with one more vote that is spread evenly."""
    if isinstance(targets, Numbers):
        return evidence.squared_errors(targets, predictions)
    if isinstance(targets, Classes):
        right = np.take_along_axis(predictions, targets.values[:, None], axis=1)
        return -np.log((k * right[:, 0] + 1 / targets.width) / (k + 1))
    right = np.where(targets.values, predictions, 1 - predictions)
    return -np.log((k * right + 0.5) / (k + 1)).sum(axis=1)


class LeaveOneOut:
    """The error of a Gaussian kernel's prediction of each `judged` row from all the other rows.

    It is half the squared error of the class probabilities, which is the error rate when they are
    0 or 1, but tells near misses apart. For regression it is that of the standardised targets.
    """

    def __init__(self, targets: Targets, weights: np.ndarray, judged: np.ndarray) -> None:
        truth = evidence.comparable(targets, weights).matrix()
        if isinstance(targets, Numbers):
            truth = truth / np.sqrt(targets.width)
        weights = np.maximum(weights / weights.max(), 1e-10)
        self._votes = np.column_stack([truth, np.ones(len(truth))]) * weights[:, None]
        self._votes = self._votes.astype(np.float32)
        self._truth, self._judged = truth[judged], judged
        self._shares = weights[judged] / weights[judged].sum()

    def errors(self, x: np.ndarray, smoothings: Iterable[float]) -> np.ndarray:
        """The error for each kernel width, on centred rows."""
        smoothings = list(smoothings)
        # With this column, one product gives -|a - b|² / 2 up to a constant per row.
        rows = np.vstack([x.T, -np.einsum("ij,ij->i", x, x) / 2])
        totals = np.zeros(len(smoothings))
        for part in row_chunks(len(self._judged), len(x), cells=2**16 if len(x) < 4096 else 2**20):
            own = self._judged[part]
            closeness = np.column_stack([x[own], np.ones(len(own), x.dtype)]) @ rows
            closeness[np.arange(len(own)), own] = -np.inf
            closeness -= closeness.max(axis=1, keepdims=True)
            for index, smoothing in enumerate(smoothings):
                kernel = (closeness * float(smoothing) ** -2).astype(np.float32, copy=False)
                np.exp(np.maximum(kernel, _SMALLEST_EXPONENT, out=kernel), out=kernel)
                sums = kernel @ self._votes
                misses = sums[:, :-1] / sums[:, -1:] - self._truth[part]
                totals[index] += self._shares[part] @ np.einsum("ij,ij->i", misses, misses) / 2
        return totals

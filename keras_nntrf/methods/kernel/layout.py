"""From a row and its prediction to the outputs.

The prediction decides where a row lies. Its offset from the rows with the same prediction, at a
small scale, decides its place among them.
"""

from typing import NamedTuple

import numpy as np
import scipy.spatial.distance

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.methods.kernel.metric import principal_axes

# As shares of the predictions' spread, or of half the gap between classes.
_OFFSET_SPREADS = 0.15, 0.6
_ENOUGH_SPARE_OUTPUTS = 3


class Layout(NamedTuple):
    anchors: Tensor  # a row for each class or target
    directions: Tensor  # a row for each column
    origin: Tensor

    def apply(self, predictions: Tensor, x: Tensor) -> Tensor:
        ops = backend.ops_for(x)
        placed = backend.matmul(ops, predictions, self.anchors)
        return placed + backend.matmul(ops, x, self.directions) - self.origin


class Seen(NamedTuple):
    """Training rows as the layout needs them."""

    x: np.ndarray
    predictions: np.ndarray
    held_out: np.ndarray  # the predictions of the folds that did not see each row
    shares: np.ndarray  # of the total weight
    are_probabilities: bool  # which add up to 1

    def centered(self, values: np.ndarray) -> np.ndarray:
        """Weighted, so that `centered.T @ centered` is the covariance."""
        return (values - self.shares @ values) * np.sqrt(self.shares)[:, None]

    def class_means(self) -> np.ndarray:
        membership = self.predictions.T * self.shares
        return membership @ self.x / (membership.sum(axis=1, keepdims=True) + 1e-30)

    def spread(self, values: np.ndarray) -> float:
        return float(np.linalg.norm(self.centered(values)))


def lay_out(seen: Seen, size: int, metric: np.ndarray, trust: float, separation: float) -> Layout:
    """`metric` is a matrix by which offsets are measured. At a `trust` of 0 only they remain.

    They grow with the classes' `separation`, since they then blur no border.
    """
    anchors = _anchors(seen, size, metric) if trust else seen.predictions[:0].T
    num_spare = size - anchors.shape[1]
    # Sure probabilities would shrink classes to points or lines, unless offsets fill all outputs.
    is_crowded = seen.are_probabilities and num_spare < _ENOUGH_SPARE_OUTPUTS
    num_offsets = size if is_crowded else num_spare

    expected = np.zeros((len(anchors), seen.x.shape[1]))
    if trust:
        anchors = anchors * trust / _unit_length(seen, anchors)
        predictions, x = seen.centered(seen.predictions), seen.centered(seen.x)
        expected = np.linalg.lstsq(predictions, x, rcond=1e-4)[0]
    offsets = seen.centered(seen.x - seen.predictions @ expected)
    axes, lengths = principal_axes(offsets @ metric, num_offsets)
    is_real = lengths > 1e-4 * seen.spread(seen.x @ metric)  # the others are only rounding
    spread = np.interp(0 if is_crowded else separation, [0, 1], _OFFSET_SPREADS)
    directions = metric @ axes * is_real * spread / (np.linalg.norm(lengths) + 1e-30)

    # The largest offsets get the spare outputs.
    directions = np.roll(np.pad(directions, [(0, 0), (0, size - num_offsets)]), -num_spare, axis=1)
    anchors = np.pad(anchors, [(0, 0), (0, num_spare)]) - expected @ directions
    return in_order(Layout(anchors, directions, np.zeros(size)), seen)


def _anchors(seen: Seen, size: int, metric: np.ndarray) -> np.ndarray:
    """The predictions' principal axes or, with too many classes for that, a point for each."""
    num_free = seen.predictions.shape[1] - seen.are_probabilities
    if num_free <= size or not seen.are_probabilities:
        return principal_axes(seen.centered(seen.predictions), min(size, num_free))[0]
    from sklearn.manifold import smacof

    means = seen.class_means() @ metric
    means -= means.mean(axis=0)
    gaps = scipy.spatial.distance.pdist(means)
    # Half of each gap is the same for all pairs, so that even similar classes stay apart.
    wanted = scipy.spatial.distance.squareform(1 + gaps / (gaps.mean() + 1e-30))
    start = means @ principal_axes(means, size)[0] / (gaps.mean() + 1e-30)
    start += 1e-3 * np.random.default_rng(0).normal(size=start.shape)  # to leave a flat start
    return smacof(wanted, n_components=size, init=start, n_init=1, eps=1e-6)[0]


def _unit_length(seen: Seen, anchors: np.ndarray) -> float:
    spread = seen.spread(seen.held_out @ anchors)
    if seen.are_probabilities:
        gaps = scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(anchors))
        spread = min(spread, np.median(np.sort(gaps)[:, 1]) / 2)
    return spread + 1e-30


def in_order(layout: Layout, seen: Seen) -> Layout:
    """The same distances, with outputs that are centred, uncorrelated and by falling variance."""
    outputs = layout.apply(seen.predictions, seen.x)
    turn = principal_axes(seen.centered(outputs), outputs.shape[1])[0]
    weights = np.vstack([layout.anchors, layout.directions]) @ turn
    turn *= np.sign(weights[np.abs(weights).argmax(axis=0), np.arange(len(turn))])
    return Layout(layout.anchors @ turn, layout.directions @ turn, seen.shares @ outputs @ turn)

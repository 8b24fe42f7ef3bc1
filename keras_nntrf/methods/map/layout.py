"""Placing rows on a map, by their predictions and by a learned metric.

1. The metric stretches the directions in which the targets change. A row's first principal axes in
   it, side by side with its prediction, are the *space* in which rows are near or far.
2. Many outputs are the principal axes of that space. Two or three cannot hold it, so t-SNE unfolds
   it, unless the metric's first axes already have all that matters.
3. Each row is pulled towards the typical place for its prediction, but only as far as held-out rows
   need it for their neighbours to share their targets.

A held-out row is placed by its fold's prediction and its fold's metric, so that its own target has
no part in its place.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.parallel import thread_map
from keras_nntrf.data.columns import OutputKind
from keras_nntrf.data.table import Table
from keras_nntrf.methods.kernel.blend import RegressionTargets
from keras_nntrf.methods.kernel.regression import learn_metric
from keras_nntrf.methods.kernel.settings import KernelSettings
from keras_nntrf.methods.map.alignment import OutputMap
from keras_nntrf.methods.map.unfolding import Unfolded, Unfolding
from keras_nntrf.methods.principal_axes import principal_axes
from keras_nntrf.validation import neighbors, votes
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.significance import Trust


@dataclasses.dataclass(frozen=True)
class LayoutSettings:
    """The constants of the supervised embedding. Those for labels hold at `target_weight=0.5`.

    Attributes:
        metric: The settings with which the metric is learned.
        exponent: The power of the metric's scales. At 1, only the strongest causes would show.
        least_factor: The first axis is shrunk to the spread of all others, but by no more.
        metric_axes, prediction_axes: The most axes that each has in the space.
        prediction_spread: The spread of the predictions, as a share of that of the metric's axes.
        most_unfolded: The most outputs that t-SNE is used for.
        flat_share: The share of the metric's variance from which its first axes can serve.
        flat_tolerance: The share of the targets' variance that those may leave unexplained, beyond
            what the whole space does.
        pulls: The shares of the way to its prediction's typical place that a row may be moved.
        tolerance: The same share for a weaker pull, beyond what the best one does.
        num_neighbors, most_judged: The neighbours and the held-out rows that measure this.
    """

    metric: KernelSettings = dataclasses.field(default=KernelSettings(matrix_rows=700))
    exponent: float = 0.5
    least_factor: float = 0.25
    metric_axes: int = 24
    prediction_axes: int = 40
    prediction_spread: float = 0.6
    most_unfolded: int = 3
    flat_share: float = 0.85
    flat_tolerance: float = 0.08
    pulls: tuple[float, ...] = (0, 0.4, 0.6, 0.8)
    tolerance: float = 0.01
    num_neighbors: int = 10
    most_judged: int = 3000


SETTINGS = LayoutSettings()


class Layout(NamedTuple):
    """A linear function of predictions and standardised rows, on arrays or tensors."""

    anchors: Tensor  # (predictions, outputs)
    directions: Tensor  # (columns, outputs)
    origin: Tensor  # (outputs,)

    def apply(self, predictions: Tensor, x: Tensor) -> Tensor:
        ops = backend.ops_for(x)
        placed = backend.matmul(ops, predictions, self.anchors)
        return placed + backend.matmul(ops, x, self.directions) - self.origin

    def times(self, matrix: np.ndarray) -> "Layout":
        return Layout(*(part @ matrix for part in self))


class Map(NamedTuple):
    """A fitted supervised embedding, as a function of predictions and standardised rows."""

    space: Layout  # which files of earlier formats lack
    layout: Layout
    unfolding: Unfolding | None

    def apply(self, predictions: Tensor, x: Tensor) -> Tensor:
        outputs = self.layout.apply(predictions, x)
        if self.unfolding is None:
            return outputs
        return outputs + self.unfolding.apply(self.space.apply(predictions, x))

    def features(self, predictions: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the features in which the embedding is linear, `(rows, features)`."""
        if self.unfolding is None:
            return np.hstack([predictions, x])
        return np.hstack([predictions, x, self.unfolding.shares(self.space.apply(predictions, x))])

    def changed(self, change: OutputMap) -> "Map":
        """Return a copy of the embedding with the linear `change` applied to its outputs."""
        anchors, directions, origin = self.layout.times(change.rotation)
        added = np.split(change.kernel, np.cumsum([len(anchors), len(directions)]))
        layout = Layout(anchors + added[0], directions + added[1], origin - change.bias)
        if (unfolding := self.unfolding) is not None:
            unfolding = unfolding._replace(places=unfolding.places @ change.rotation + added[2])
        return Map(self.space, layout, unfolding)


class Predicted(NamedTuple):
    """The inputs for fitting a supervised embedding: standardised rows and their predictions.

    Predictions have a column per class or standardised target, but only one for two classes.

    Attributes:
        own: The final fit's predictions for those rows.
        held_out: The out-of-fold predictions for `folds.held`.
        as_new: The out-of-fold predictions, corrected by what a row's copies say about it.
    """

    folds: InnerFolds
    own: np.ndarray
    held_out: np.ndarray
    as_new: np.ndarray
    trust: Trust


class Placed(NamedTuple):
    """A fitted supervised embedding, with held-out rows' out-of-fold coordinates and features."""

    map: Map
    held_out: np.ndarray
    held_out_features: Callable[[], np.ndarray]


def lay_out(found: Predicted, size: int, target_weight: float, may_hold_rows: bool) -> Placed:
    """Fit a `size`-dimensional embedding of rows from their predictions and a learned distance."""
    folds, sample = found.folds, found.folds.sample
    space, held_axes = _space(found, max(size, SETTINGS.metric_axes), target_weight)
    num_axes, own = held_axes.shape[1], space.apply(found.own, sample.x)
    held, as_new = (
        np.hstack([held_axes, predictions @ space.anchors[:, num_axes:]]) - space.origin
        for predictions in (found.held_out, found.as_new)
    )
    # Labels that have no weight, or are not beyond chance, excuse any loss.
    weight = target_weight * found.trust.with_copies
    leniency = (1 - weight) / weight if weight else np.inf

    axes, unfolded = principal_axes(_centered(own, sample), size)[0], None
    if 1 < size <= min(SETTINGS.most_unfolded, own.shape[1] - 1):
        unfolded = Unfolded(own, sample, size, may_hold_rows)
        if _are_flat(folds, own, as_new, size, num_axes, leniency):
            axes = np.eye(*axes.shape)
        elif unfolded.unfold():
            axes = 0 * axes
    places, held_places, new_places = (points @ axes for points in (own, held, as_new))
    if unfolded is not None and not axes.any():
        places = unfolded.function.apply(own)
        held_places, new_places = (unfolded.held_out(points, folds) for points in (held, as_new))

    pull, anchors = _pull(found, places, new_places, leniency)
    flat = space.times((1 - pull) * axes)
    fitted = Map(space, flat._replace(anchors=flat.anchors + anchors), None)
    if unfolded is not None:
        shrunk = unfolded.function._replace(places=(1 - pull) * unfolded.function.places)
        fitted = fitted._replace(unfolding=shrunk)
    width = fitted.features(found.own[:1], sample.x[:1]).shape[1]
    in_order = _in_order((1 - pull) * places + found.own @ anchors, sample, width)
    held_places = (1 - pull) * held_places + found.held_out @ anchors

    def held_out_features() -> np.ndarray:
        shares = [] if unfolded is None else [unfolded.held_out_shares(held, folds)]
        return np.hstack([found.held_out, folds.held.x, *shares])

    held_places = held_places @ in_order.rotation + in_order.bias
    return Placed(fitted.changed(in_order), held_places, held_out_features)


def _are_flat(
    folds: InnerFolds, own: np.ndarray, held: np.ndarray, size: int, num_axes: int, leniency: float
) -> bool:
    """Tell whether the first `size` axes keep most variance and serve KNN about as well as all."""
    variances = (_centered(own[:, :num_axes], folds.sample) ** 2).sum(axis=0)
    if num_axes < size or variances[:size].sum() < SETTINGS.flat_share * variances.sum():
        return False
    loss = _neighbor_loss(folds, own[:, :size], held[:, :size]) - _neighbor_loss(folds, own, held)
    return loss < SETTINGS.flat_tolerance * leniency and leniency > 0


def _pull(
    found: Predicted, places: np.ndarray, new_places: np.ndarray, leniency: float
) -> tuple[float, np.ndarray]:
    """Return the share of the way that rows move to their prediction's place, and its matrix."""
    sample = found.folds.sample
    typical = np.linalg.lstsq(_centered(found.own, sample), _centered(places, sample), 1e-4)[0]
    if np.isinf(leniency):
        return 0, 0 * typical

    def loss(pull: float) -> float:
        own = (1 - pull) * places + pull * found.own @ typical
        new = (1 - pull) * new_places + pull * found.as_new @ typical
        return _neighbor_loss(found.folds, own, new)

    losses = np.array(list(map(loss, SETTINGS.pulls)))
    pull = SETTINGS.pulls[np.argmax(losses <= losses.min() + SETTINGS.tolerance * leniency)]
    return pull, pull * typical


def _centered(values: np.ndarray, rows: Table) -> np.ndarray:
    """Centre and weight the rows' values, so that `result.T @ result` is their covariance."""
    shares = rows.weights / rows.weights.sum()
    return (values - shares @ values) * np.sqrt(shares)[:, None]


def _space(found: Predicted, num_axes: int, target_weight: float) -> tuple[Layout, np.ndarray]:
    """Fit the map's space, and return it with held-out rows' coordinates in the learned metric."""
    folds, sample = found.folds, found.folds.sample
    exponent = 2 * target_weight * found.trust.for_new_rows * SETTINGS.exponent
    targets = RegressionTargets(folds, SETTINGS.metric)
    directions = _metric_axes(targets.of(sample), exponent, num_axes)

    def held_axes(fold: int) -> np.ndarray:
        train, held = folds.sides(fold)
        if not exponent:
            return held.x @ directions
        own = _metric_axes(targets.of(train), exponent, num_axes)
        # Only turned onto the final axes, since a stretch would pass on what those have learned.
        wanted, mean = _centered(train.x @ directions, train), train.x.mean(axis=0)
        turn = scipy.linalg.orthogonal_procrustes(_centered(train.x @ own, train), wanted)[0]
        return (held.x - mean) @ own @ turn + mean @ directions

    width = min(found.own.shape[1], SETTINGS.prediction_axes)
    # A rare class's probability varies so little that its axis would be the first to be lost.
    scales = np.ones(1) if sample.y.task == "regression" else targets.scales
    anchors = scales[:, None] * principal_axes(_centered(found.own * scales, sample), width)[0]
    weight = target_weight * found.trust.with_copies
    spread = SETTINGS.prediction_spread * weight / max(1 - weight, 0.05)
    anchors *= spread / (np.linalg.norm(_centered(found.as_new * scales, folds.held)) + 1e-9)
    joined = scipy.linalg.block_diag(directions, anchors)
    space = Layout(joined[len(directions) :], joined[: len(directions)], np.zeros(joined.shape[1]))
    origin = np.average(space.apply(found.own, sample.x), axis=0, weights=sample.weights)
    by_fold = thread_map(held_axes, list(range(len(folds))))
    return space._replace(origin=origin), np.concatenate(list(by_fold))


def _metric_axes(rows: Table, exponent: float, count: int) -> np.ndarray:
    """Return the rows' principal axes under a learned distance, as `(columns, count)`."""
    # Without an exponent the labels are to play no part, and target means are made of them.
    is_plain = ~rows.are_of_kind(OutputKind.TARGET_MEAN)
    count, stretch = min(count, rows.x.shape[1]), lambda x: x * is_plain
    if exponent:
        odds, generator = np.sqrt(rows.weights), np.random.default_rng(0)
        metric = learn_metric(rows, False, odds, SETTINGS.metric, generator).astype(np.float64)
        lengths = np.linalg.norm(metric, axis=0) + 1e-30
        basis, scales = metric / lengths, (lengths / lengths.max()) ** exponent
        # The metric has only its strongest directions. All others count as the weakest of those.
        least = scales.min() if basis.shape[1] < len(basis) else 0

        def stretch(x: np.ndarray) -> np.ndarray:
            return least * x + (x @ basis * (scales - least)) @ basis.T

    axes, lengths = principal_axes(stretch(_centered(rows.x, rows)), count)
    is_real = lengths > 1e-4 * lengths.max()  # the others are only rounding
    factors = 1.0 * is_real
    if exponent and is_real.sum() > 1:
        # A single strong axis only repeats the prediction, and would hide what the others show.
        factors[0] = np.clip(np.linalg.norm(lengths[1:]) / lengths[0], SETTINGS.least_factor, 1)
    return stretch(axes.T).T * factors / (np.linalg.norm(factors * lengths) or 1.0)


def _neighbor_loss(folds: InnerFolds, own: np.ndarray, held_out: np.ndarray) -> float:
    """Return the share of the targets' variance that held-out KNN in an embedding misses."""
    losses, most = np.zeros(2), SETTINGS.most_judged // len(folds)
    for (train, held), places in zip(folds.splits, folds.by_fold(held_out), strict=True):
        voters, judged = folds.sample.take(train), folds.sample.take(held[:most])
        k = min(SETTINGS.num_neighbors, len(train))
        (tally,) = votes.tallies(
            voters, neighbors.find_neighbors(own[train], places[:most], k), [k]
        )
        for place, guesses in enumerate([tally[0], voters.y.mean(voters.weights)]):
            errors = (guesses - judged.y.matrix()) * folds.target_scales
            losses[place] += judged.weights @ (errors**2).sum(axis=1)
    return losses[0] / (losses[1] or 1.0)


def _in_order(outputs: np.ndarray, rows: Table, num_features: int) -> OutputMap:
    """Find the linear map that makes an embedding centred, uncorrelated and of falling variance."""
    rotation, lengths = principal_axes(_centered(outputs, rows), outputs.shape[1])
    mean = np.average(outputs, axis=0, weights=rows.weights)
    skews = rows.weights @ ((outputs - mean) @ rotation) ** 3
    rotation *= np.where(skews < 0, -1, 1) / (np.linalg.norm(lengths) or 1.0)
    return OutputMap(rotation, np.zeros((num_features, len(rotation))), -mean @ rotation)

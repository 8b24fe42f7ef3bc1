"""Placing rows in a few outputs by their predictions.

Once the targets have been predicted, each class or target has an anchor,
and a row lies at the mean of the anchors, weighted by its prediction. With too many classes for the
outputs, multidimensional scaling places the anchors. At a smaller scale, a row's offset from the
rows with the same prediction decides its place among them, along the offsets' principal axes.

Anchors gather every row at a known class, so they blur classes that were not in training. Where
accuracy allows, the halfway layout is taken instead: a row moves only halfway to its predicted
class's mean, and is shown on Fisher's discriminant axes.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.spatial.distance
import scipy.special
from sklearn.manifold import smacof

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.methods.alignment import OutputMap
from keras_nntrf.methods.principal_axes import axes_of_ratio, principal_axes
from keras_nntrf.methods.ridge import aligned
from keras_nntrf.validation import scores
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import squared_distances


@dataclasses.dataclass(frozen=True)
class LayoutSettings:
    """The constants of the layout.

    Attributes:
        trust_range: The significance, in standard errors, from which the predictions begin to
            shape the layout, and from which they do so fully. Choosing among many fits lifts pure
            chance to about the first.
        offset_spreads: The size of the offsets, which place a row among those with the same
            prediction, for classes that overlap and for separate ones. It is a share of the
            predictions' spread, or of half the distance between classes.
        separation_range: The held-out R² below which classes overlap, and above which they count
            as separate.
        min_spare_outputs: With fewer outputs left over by the classes, offsets go in all outputs.
        halfway_tolerance: The held-out accuracy that the halfway layout may lose. None turns that
            layout off.
        many_classes: From this number of classes on it may lose three times as much, since rows of
            further classes are then likely to come.
    """

    trust_range: tuple[float, float] = (3.0, 4.5)
    offset_spreads: tuple[float, float] = (0.15, 0.6)
    separation_range: tuple[float, float] = (0.7, 0.9)
    min_spare_outputs: int = 3
    halfway_tolerance: float | None = 0.005
    many_classes: int = 30

    def trust(self, folds: InnerFolds, held_out: np.ndarray) -> "Trust":
        """For predictions of `folds.held`."""
        share = float(np.interp(folds.significance(held_out), self.trust_range, [0, 1]))
        return Trust(share, share + (1 - share) * folds.repeats.familiarity)


class Trust(NamedTuple):
    """From 0 to 1, how far predictions are beyond chance."""

    for_new_rows: float
    with_copies: float  # if what the repeated rows say about each other counts too


class Layout(NamedTuple):
    anchors: Tensor  # a row for each class or target
    directions: Tensor  # a row for each column
    origin: Tensor

    def apply(self, predictions: Tensor, x: Tensor) -> Tensor:
        ops = backend.ops_for(x)
        placed = backend.matmul(ops, predictions, self.anchors)
        return placed + backend.matmul(ops, x, self.directions) - self.origin

    def mapped(self, change: OutputMap) -> "Layout":
        """For a change whose features are the predictions and then the standardised rows."""
        anchors, directions, origin = (part @ change.rotation for part in self)
        to_anchors, to_directions = np.split(change.kernel, [len(anchors)])
        return Layout(anchors + to_anchors, directions + to_directions, origin - change.bias)


class Predicted(NamedTuple):
    """What is to be placed, for the standardised rows of `folds.sample`.

    Predictions have a column per class or standardised target, but only one for two classes.

    Attributes:
        own: The predictions for those rows.
        held_out: The out-of-fold ones, for `folds.held`.
        as_new: The same, but with what a row's copies say about it.
        explained: For classes, the `explained_share` of held-out rows.
    """

    folds: InnerFolds
    own: np.ndarray
    held_out: np.ndarray
    as_new: np.ndarray
    explained: float
    trust: Trust


def lay_out(found: Predicted, size: int, settings: LayoutSettings) -> tuple[Layout, np.ndarray]:
    """The map from predictions and standardised rows to `size` outputs, and the held-out ones."""
    sample, held = found.folds.sample, found.folds.held
    are_probabilities = isinstance(sample.y, Classes) and sample.y.width > 2
    shares = sample.weights / sample.weights.sum()
    data = LayoutData(sample.x, found.own, shares, held, found.as_new, are_probabilities)
    if (
        are_probabilities
        and found.trust.for_new_rows == 1
        and settings.halfway_tolerance is not None
    ):
        tolerance = settings.halfway_tolerance
        if sample.y.width >= settings.many_classes:
            tolerance *= 3
        if (halfway := _halfway_if_accurate(data, found.folds, size, tolerance)) is not None:
            return halfway
    anchored = _anchored_layout(data, size, found.trust.with_copies, found.explained, settings)
    layout = _in_order(anchored, data)
    return layout, layout.apply(found.held_out, held.x)


def explained_share(found: np.ndarray, rows: Table) -> float:
    """The share of the variance of the classes' indicators that their scores explain."""
    if not isinstance(rows.y, Classes):
        return 0.0
    truth = rows.y.matrix()[:, -found.shape[1] :]
    mean = np.average(truth, axis=0, weights=rows.weights)
    left, total = (rows.weights @ ((truth - p) ** 2).sum(axis=1) for p in (found, mean))
    return float(1 - left / (total + 1e-30))


class LayoutData(NamedTuple):
    """The training rows with their predictions."""

    x: np.ndarray
    predictions: np.ndarray
    shares: np.ndarray  # of the total weight
    held: Table  # the rows that folds have held out
    held_out: np.ndarray  # their predictions by those folds
    are_probabilities: bool  # which add up to 1

    def centered(self, values: np.ndarray) -> np.ndarray:
        """Centred and weighted, so that `centered.T @ centered` is the covariance."""
        return (values - self.shares @ values) * np.sqrt(self.shares)[:, None]

    def spread(self, values: np.ndarray) -> float:
        return float(np.linalg.norm(self.centered(values)))

    def class_means(self) -> np.ndarray:
        membership = self.predictions.T * self.shares
        return membership @ self.x / (membership.sum(axis=1, keepdims=True) + 1e-30)


def _anchored_layout(
    data: LayoutData,
    size: int,
    trust: float,
    explained: float,
    settings: LayoutSettings,
) -> Layout:
    """Anchors and offsets. At a `trust` of 0, the offsets are all that remains.

    Offsets grow with the `explained` share of the targets, as separate classes leave room.
    """
    anchors = _anchors(data, size) if trust else data.predictions[:0].T
    num_spare = size - anchors.shape[1]
    # Sure probabilities would shrink classes to points or lines, unless offsets fill all outputs.
    is_crowded = data.are_probabilities and num_spare < settings.min_spare_outputs
    num_offsets = size if is_crowded else num_spare
    expected = np.zeros((len(anchors), data.x.shape[1]))  # maps a prediction to its typical row
    if trust:
        anchors = anchors * trust / _unit_length(data, anchors)
        predictions, x = data.centered(data.predictions), data.centered(data.x)
        expected = np.linalg.lstsq(predictions, x, rcond=1e-4)[0]
    offsets = data.centered(data.x - data.predictions @ expected)
    axes, lengths = principal_axes(offsets, num_offsets)
    is_real = lengths > 1e-4 * data.spread(data.x)  # the others are only rounding
    room = 0 if is_crowded else explained
    spread = np.interp(room, settings.separation_range, settings.offset_spreads)
    directions = axes * is_real * spread / (np.linalg.norm(lengths) + 1e-30)
    # The largest offsets get the spare outputs.
    directions = np.roll(np.pad(directions, [(0, 0), (0, size - num_offsets)]), -num_spare, axis=1)
    anchors = np.pad(anchors, [(0, 0), (0, num_spare)]) - expected @ directions
    return Layout(anchors, directions, np.zeros(size))


def _anchors(data: LayoutData, size: int) -> np.ndarray:
    """The predictions' principal axes or, with too many classes for that, a point for each."""
    num_free = data.predictions.shape[1] - data.are_probabilities
    if num_free <= size or not data.are_probabilities:
        return principal_axes(data.centered(data.predictions), min(size, num_free))[0]
    means = data.class_means()
    means -= means.mean(axis=0)
    distances = scipy.spatial.distance.pdist(means)
    typical = distances.mean() + 1e-30
    # A constant is added to every distance, so that even similar classes stay apart.
    wanted = scipy.spatial.distance.squareform(1 + distances / typical)
    start = means @ principal_axes(means, size)[0] / typical
    start += 1e-3 * np.random.default_rng(0).normal(size=start.shape)  # or a flat start stays flat
    return smacof(wanted, n_components=size, init=start, n_init=1, eps=1e-6)[0]


def _unit_length(data: LayoutData, anchors: np.ndarray) -> float:
    """The spread of the held-out rows' places, or half the usual distance to the next class."""
    places, weights = data.held_out @ anchors, data.held.weights
    spread = np.sqrt(np.average((places - np.average(places, 0, weights)) ** 2, 0, weights).sum())
    if data.are_probabilities:
        to_nearest = np.sqrt(np.sort(squared_distances(anchors, anchors))[:, 1])
        spread = min(spread, np.median(to_nearest) / 2)
    return spread + 1e-30


def _halfway_layout(data: LayoutData, size: int) -> Layout:
    means = data.class_means()
    axes = _discriminant_axes(data, means, size)
    return Layout(means @ axes / 2, axes / 2, np.zeros(size))


def _halfway_if_accurate(
    data: LayoutData, folds: InnerFolds, size: int, tolerance: float
) -> tuple[Layout, np.ndarray] | None:
    """None if the outputs suffice for anchors, or if this layout would cost held-out accuracy.

    Its axes are learned from the classes too, so each fold has to find its own.
    """
    if size >= min(data.predictions.shape[1] - 1, data.x.shape[1] + 1):
        return None
    layout, places, nearest = _in_order(_halfway_layout(data, size), data), [], []
    ends = np.cumsum([len(held) for _, held in folds.splits])
    parts = (np.split(values, ends[:-1]) for values in (data.held_out, data.held.x))
    for (side, _), *held in zip(folds.splits, *parts, strict=True):
        x, predictions, shares = (v[side] for v in (data.x, data.predictions, data.shares))
        own = _halfway_layout(
            data._replace(x=x, predictions=predictions, shares=shares / shares.sum()), size
        )
        found = own.apply(*held)
        nearest.append(squared_distances(found, 2 * own.anchors).argmin(axis=1))
        places.append(aligned(found, own.apply(predictions, x), layout.apply(predictions, x)))
    classes = data.held.y.values
    losses = 1.0 * (data.held_out.argmax(axis=1) == classes) - (np.concatenate(nearest) == classes)
    # With each class counting the same too, or a rare one could be given up.
    balancing = scores.target_scales(data.held.y, data.held.weights)[classes] ** 2
    loss = max(np.average(losses, weights=data.held.weights * factor) for factor in (1, balancing))
    return (layout, np.concatenate(places)) if loss <= tolerance else None


def _discriminant_axes(data: LayoutData, means: np.ndarray, size: int) -> np.ndarray:
    """Fisher's axes, with the covariance within classes shrunk halfway to a sphere."""
    offsets = data.centered(data.x - data.predictions @ means)
    class_shares = data.shares @ data.predictions
    between = (means - class_shares @ means) * np.sqrt(class_shares)[:, None]
    axes, _ = axes_of_ratio(between, offsets, shrinkage=1, count=size)
    return (axes.T * data.x.any(axis=0)).T  # a column that is all zero gets no weight


def _in_order(layout: Layout, data: LayoutData) -> Layout:
    """The same distances, with outputs that are centred, uncorrelated and by falling variance."""
    outputs = layout.apply(data.predictions, data.x)
    rotation = principal_axes(data.centered(outputs), outputs.shape[1])[0]
    weights = np.vstack([layout.anchors, layout.directions]) @ rotation
    rotation *= np.sign(weights[np.abs(weights).argmax(axis=0), np.arange(len(rotation))])
    origin = data.shares @ outputs @ rotation
    return Layout(layout.anchors @ rotation, layout.directions @ rotation, origin)

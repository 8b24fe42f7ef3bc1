"""Novelty scores: the share of ordinary held-out rows that look less strange than a given row.

A row is strange if it is far from the nearest centre. The centres are training rows or, for a model
that must hold none, the means of a few. The distance is taken in three metrics:

- The Euclidean one sees everything, also what lies outside the principal axes.
- Fisher's stretches the directions in which the classes differ.
- The local one stretches those in which neighbours agree, which noise does not.

Each distance is divided by how far apart the centres lie there, and counts more if another class is
nearly as close. A missing value is filled with an ordinary one, so a row with fewer values than
ordinary rows have gets a penalty. So does a row outside the `ranges` of the training rows.

Folds repeat all this to find the scores of held-out rows. They follow `groups` but no splitter:
under one of time, every later season would be strange, and so nothing would stand out.

None of it uses the reducer, which has learned to ignore whatever does not tell its classes apart.
"""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, sparse
from keras_nntrf.backend.warning import quietly
from keras_nntrf.data import privacy, sampling
from keras_nntrf.data.columns import OutputKind
from keras_nntrf.data.outliers import without_outlying_inputs
from keras_nntrf.data.scaling import Scaling, standardized
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.methods.answers.ranges import Ranges, blocks_of
from keras_nntrf.methods.principal_axes import (
    axes_by_products,
    axes_of_ratio,
    discriminant_axes,
    principal_axes,
)
from keras_nntrf.validation.equal_rows import EqualRows
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import squared_distances

Arrays = dict[str, np.ndarray]

METRICS = ("euclidean", "fisher", "local")


@dataclasses.dataclass(frozen=True)
class NoveltySettings:
    """The constants of the novelty score.

    Attributes:
        rows_per_mean: In a model that must hold no rows, the fewest distinct rows in a centre. With
            groups, the fewest groups.
        most_rows, most_axes: The size of the sample of rows, and the most principal axes.
        num_folds, enough_held_out: Of this many folds, as many are used as hold out that many rows.
        num_quantiles: The number of steps in which the held-out scores are kept.
        target_bins: The number of classes that numeric targets are cut into.
        shrinkage: The shrinkage of the covariances behind the two learned metrics.
        class_density, local_density, other_class: The exponents in a distance of the centres'
            spacing in its class, of their spacing nearby, and of the distance to another class.
        rarest_blanks, blank_penalty: A row with fewer values than all but this share of the rows
            gets up to that penalty.
        range_penalty: The penalty for a value that lies a whole range outside its column's range.
        date_scale: The factor on the scale of a date's outputs, since new rows are always later.
        floor: A term added to squared distances, whose mean is 2, as float32 resolves no less.
        tie: Scores that are this close count as equal.
        farthest: The clip in standard deviations that keeps squared distances within float32.
    """

    rows_per_mean: int = privacy.FEWEST_HOLDERS
    most_rows: int = 2500
    most_axes: int = 64
    num_folds: int = 5
    enough_held_out: int = 1000
    num_quantiles: int = 200
    target_bins: int = 5
    shrinkage: float = 0.3
    class_density: float = 0.35
    local_density: float = 0.25
    other_class: float = 0.2
    rarest_blanks: float = 0.01
    blank_penalty: float = 100.0
    range_penalty: float = 30.0
    date_scale: float = 10.0
    floor: float = 1e-5
    tie: float = 1e-3
    farthest: float = 1e6


SETTINGS = NoveltySettings()


def fit(rows: Rows, may_hold_rows: bool) -> Arrays | None:
    """Fit a nearest-centre novelty detector's weights. Return None for too few distinct rows."""
    has_classes = isinstance(rows.prototype.targets, Classes)
    if isinstance(rows, Table):
        rows = rows.without_weightless_rows()
        if rows.targets is None:
            rows = rows.replace(targets=Classes(np.zeros(len(rows), int), np.zeros(1)))
    sample = sampling.sample_rows(rows, SETTINGS.most_rows, seed=0, keep_shares=True)
    relations = sample.relations.replace(sides=None, num_folds=None)
    sample = sample.without_class_weights()[0].replace(upstream=None, relations=relations)
    if not has_classes:
        sample = sample.replace(targets=_in_bins(sample.y.matrix()))
    folds = InnerFolds(sample, SETTINGS.num_folds, SETTINGS.enough_held_out)
    rows_per_center = 1 if may_hold_rows else SETTINGS.rows_per_mean
    if not len(folds) or min(len(side) for side, _ in folds.splits) <= rows_per_center:
        return None
    if min(len(np.unique(folds.units[side])) for side, _ in folds.splits) < rows_per_center:
        return None
    held_out = [
        _scores(backend.NUMPY, _fit_centers(train, rows_per_center, has_classes), held.x)[:, 0]
        for train, held in map(folds.sides, range(len(folds)))
    ]
    shares = np.linspace(0, 1, SETTINGS.num_quantiles + 1)
    scores = privacy.pooled(np.concatenate(held_out), relations.fewest_holders)
    quantiles = np.quantile(scores, shares, weights=folds.held.weights, method="inverted_cdf")
    weights = _fit_centers(folds.sample, rows_per_center, has_classes)
    return weights | {"quantiles": quantiles.astype(np.float32)}


def novelty(ops: Ops, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Return per raw row the share of held-out rows with a lower outlier score, `(rows, 1)`."""
    starts, ends = weights["quantiles"][:-1], weights["quantiles"][1:]
    widths = ops.maximum(ends - starts, SETTINGS.tie)
    passed = (_scores(ops, weights, x) - starts - SETTINGS.tie) / widths
    return ops.sum(ops.clip(passed, 0.0, 1.0), axis=1, keepdims=True) / SETTINGS.num_quantiles


def _scores(ops: Ops, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    points, outside = _project(ops, weights, x)
    shortfall = ops.maximum(1 - _num_values(ops, weights, x) * weights["per_value"], 0.0)
    total = SETTINGS.blank_penalty * ops.square(shortfall)
    if "range_columns" in weights:  # format 3 has no ranges
        ranges = Ranges(*(weights[f"range_{field}"] for field in Ranges._fields))
        total += SETTINGS.range_penalty * ranges.excess(ops, weights, x)
    for name in METRICS:
        metric = weights[f"{name}_metric"]
        squares = SETTINGS.floor + squared_distances(
            backend.matmul(ops, points, metric), backend.matmul(ops, weights["centers"], metric)
        )
        if name == "euclidean":
            squares += outside * ops.square(metric[0, 0])
        negated, nearest = ops.top_k(-squares, 1)
        is_same_class = ops.equal(ops.take(weights["classes"], nearest), weights["classes"])
        other = ops.min(ops.where(is_same_class, squares + 1e30, squares), axis=1, keepdims=True)
        total += ops.log(ops.min(squares * weights[f"{name}_densities"], axis=1, keepdims=True))
        total += weights["other_class"] * (ops.log(-negated) - ops.log(other))
    return total


def _project(ops: Ops, weights: Mapping[str, Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Project rows on the principal axes. Return the points and the squared residual lengths."""
    scaled = standardized(ops, weights, x)
    if isinstance(scaled, sparse.Standardized):
        lengths = scaled.squared_lengths()
    else:
        scaled = ops.clip(scaled, -SETTINGS.farthest, SETTINGS.farthest)
        lengths = ops.sum(ops.square(scaled), axis=1, keepdims=True)
    points = backend.matmul(ops, scaled, weights["axes"])
    outside = ops.maximum(lengths - ops.sum(ops.square(points), axis=1, keepdims=True), 0.0)
    return points, outside


def _num_values(ops: Ops, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Count each row's non-missing numbers and known categories and words, `(rows, 1)`."""
    if not sparse.is_sparse(x):
        values = ops.cast(x, "float32")
        counts = weights["is_number"] + weights["is_flag"] * ops.minimum(ops.abs(values), 1.0)
        return ops.sum(
            ops.where(ops.isnan(values), 0 * weights["is_number"], counts), axis=1, keepdims=True
        )

    def beyond_a_zero(values: Tensor, columns: Tensor) -> Tensor:
        values, is_number = ops.cast(values, "float32"), ops.take(weights["is_number"], columns)
        as_flag = ops.take(weights["is_flag"], columns) * ops.minimum(ops.abs(values), 1.0)
        return ops.where(ops.isnan(values), -is_number, as_flag)

    from_entries = sparse.row_sums(sparse.map_entries(x, beyond_a_zero), weights["is_flag"])
    return from_entries + ops.sum(weights["is_number"])


def _in_bins(targets: np.ndarray) -> Classes:
    """Bin numeric or multilabel targets into classes, along their first principal axis."""
    scaled = (targets - targets.mean(axis=0)) / (targets.std(axis=0) + 1e-30)
    places = scaled @ principal_axes(scaled, 1)[0][:, 0]
    edges = np.quantile(places, np.linspace(0, 1, SETTINGS.target_bins + 1)[1:-1])
    return Classes(np.searchsorted(edges, places), np.arange(SETTINGS.target_bins))


def _fit_centers(rows: Table, rows_per_center: int, has_classes: bool) -> Arrays:
    """Fit a novelty detector's scaling, column ranges, distance metrics and centres."""
    with quietly():  # the model's own layers have warned
        usual = without_outlying_inputs(rows.replace(weights=np.ones(len(rows))))
        blocks = blocks_of(rows)
        scaling = _balanced(Scaling.for_network(usual), blocks, rows)
    weights = scaling.weights("float32") | _kinds_of_columns(rows)
    num_columns = rows.x.shape[1]
    if num_columns <= SETTINGS.most_axes:
        weights["axes"] = np.eye(num_columns)
    else:
        count = min(SETTINGS.most_axes, max(len(rows) // 2, 1))
        weights["axes"] = axes_by_products(scaling.apply(rows.x), num_columns, count, rounds=2)
    weights = {name: np.asarray(value, np.float32) for name, value in weights.items()}
    ranges = Ranges.of(usual, weights, blocks)
    weights |= {f"range_{field}": value for field, value in ranges._asdict().items()}
    num_values, level = _num_values(backend.NUMPY, weights, rows.x), SETTINGS.rarest_blanks
    fewest = np.quantile(num_values, level, weights=rows.weights[:, None], method="inverted_cdf")
    weights["per_value"] = np.array([1 / fewest if fewest else 0.0])
    if not fewest:  # blank rows are ordinary here, so all rows get the same penalty
        weights["is_flag"] = weights["is_number"] = 0 * weights["is_flag"]

    points, labels = _project(backend.NUMPY, weights, rows.x)[0].astype(np.float64), rows.y.values
    metrics = _metrics(points, labels)
    if rows_per_center > 1:
        units = EqualRows(rows).sets if rows.relations.groups is None else rows.relations.groups
        centers = _near_rows(points @ metrics["fisher"], labels, units, rows_per_center)
        points = np.array([points[members].mean(axis=0) for members, _ in centers])
        labels = np.array([label for _, label in centers])
    for name, metric in metrics.items():
        weights[f"{name}_metric"] = metric
        weights[f"{name}_densities"] = _densities(points @ metric, labels)
    compares_classes = has_classes and len(np.unique(labels)) > 1
    weights |= {
        "centers": points,
        "classes": labels,
        "other_class": np.array([SETTINGS.other_class * compares_classes]),
    }
    return {name: np.asarray(value, np.float32) for name, value in weights.items()}


def _balanced(scaling: Scaling, blocks: np.ndarray, rows: Table) -> Scaling:
    """Rescale columns so that dates count little in distances, and no embedding dominates them."""
    factors = np.where(rows.are_of_kind(OutputKind.DAYS, OutputKind.CYCLE), SETTINGS.date_scale, 1)
    vectors, num_others = blocks[:, 1:], len(set(rows.sources or ())) - 1
    if vectors.size and num_others:
        widths = vectors @ vectors.sum(axis=0)  # the width of each column's vector, or 0
        factors = factors * np.sqrt(np.maximum(widths / num_others, 1))
    return dataclasses.replace(scaling, divisor=scaling.scale * factors)


def _kinds_of_columns(rows: Table) -> Arrays:
    """Flag the numeric columns, in which 0 is a value, and the indicator columns."""
    is_flag = rows.are_of_kind(OutputKind.CATEGORY, OutputKind.WORD) | rows.is_sparse_by_nature
    return {"is_number": ~is_flag & ~rows.are_of_kind(OutputKind.MISSING), "is_flag": is_flag}


def _metrics(points: np.ndarray, labels: np.ndarray) -> Arrays:
    """Return linear maps for the Euclidean, Fisher and local distances, of total variance 1."""
    axes, ratios = discriminant_axes(points, labels, SETTINGS.shrinkage)
    fisher = axes * np.sqrt(ratios / (1 + ratios) + 0.02)
    steps = np.zeros_like(points)  # offsets from the nearest row of the same class
    for members in _by_class(labels):
        squares = _among((points[members] @ fisher).astype(np.float32))
        steps[members] = points[members] - points[members[squares.argmin(axis=1)]]
    centered = points - points.mean(axis=0)
    axes, ratios = axes_of_ratio(centered, steps, SETTINGS.shrinkage)
    local = axes * np.sqrt((1 - 1 / np.maximum(ratios, 1)) ** 2 + 0.001)
    found = zip(METRICS, (np.eye(points.shape[1]), fisher, local), strict=True)
    return {
        name: m / (np.sqrt((points @ m).var(axis=0).sum()) or np.abs(m).max()) for name, m in found
    }


def _by_class(labels: np.ndarray) -> Iterator[np.ndarray]:
    return iter(pd.Series(labels).groupby(labels).indices.values())


def _among(points: np.ndarray) -> np.ndarray:
    """Return the pairwise squared distances, with infinity on the diagonal."""
    squares = squared_distances(points, points)
    np.fill_diagonal(squares, np.inf)
    return squares


def _densities(centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a factor on the squared distance to each centre, larger where they are dense."""
    count = min(3, len(centers) - 1)
    if not count:
        return np.ones(1)
    nearest = np.partition(_among(centers.astype(np.float32)), count - 1, axis=1)[:, :count]
    spacing = np.log(nearest.mean(axis=1) + SETTINGS.floor)
    of_class = pd.Series(spacing).groupby(labels).transform("mean").to_numpy()
    return np.exp(-SETTINGS.class_density * of_class - SETTINGS.local_density * spacing)


def _near_rows(
    points: np.ndarray, labels: np.ndarray, units: np.ndarray, size: int
) -> list[tuple[np.ndarray, int]]:
    """Cluster rows by class, with `size` or more distinct `units` each. Return (indices, class)."""
    units_of_class = pd.Series(units).groupby(labels).transform("nunique").to_numpy()
    labels = np.where(units_of_class >= size, labels, -1)
    pending = [members for members in _by_class(labels) if len(np.unique(units[members])) >= size]
    if not pending:
        pending = [np.arange(len(points))]
    found = (
        own[part] for own in pending for part in privacy.near_rows(points[own], units[own], size)
    )
    return [(members, labels[members[0]]) for members in found]

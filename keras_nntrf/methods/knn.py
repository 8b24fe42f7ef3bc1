"""`KNNLayer("auto")`: choosing the number of neighbours and their weights, and calibrating.

Equal rows become one neighbour. Folds choose k and the weighting. Vote shares are smoothed towards
the base rates, so that none is 0. After a supervised layer, whose tight clusters make votes too
sure, the distances to the class means count too, calibrated on that layer's out-of-fold outputs.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import sampling
from keras_nntrf.data.relations import Relations
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.methods.copy_correction import CopyCorrection
from keras_nntrf.validation import calibration
from keras_nntrf.validation.calibration import Calibration
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.equal_rows import EqualRows
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import Neighbors, find_neighbors, squared_distances
from keras_nntrf.validation.votes import Kernel, Tally, closeness, resolution_of, tallies


@dataclasses.dataclass(frozen=True)
class KNNSettings:
    """The constants of the automatic KNN.

    Attributes:
        ks: The numbers of neighbours to choose from.
        pseudo_counts, usual_pseudo_count: The candidate votes for the base rates, and the default.
        judged_rows: The most rows that the folds hold out.
        totalled_rows: The most rows whose predictions are added up, to compare with the targets.
        clear_gain: The standard errors by which another k must beat a kept one for a warning.
        num_folds, num_folds_of_many, many_rows: The number of folds below and from `many_rows`.
        farthest: The clip, in spreads of a class, that keeps squared distances within float32.
    """

    ks: tuple[int, ...] = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, 500)
    pseudo_counts: tuple[float, ...] = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
    usual_pseudo_count: float = 0.5
    judged_rows: int = 3000
    totalled_rows: int = 20_000
    clear_gain: float = 3
    num_folds: int = 5
    num_folds_of_many: int = 3
    many_rows: int = 20_000
    farthest: float = 1e3


SETTINGS = KNNSettings()


class Smoothing(NamedTuple):
    """The smoothing and calibration that turn nearest neighbours' votes into a prediction."""

    pseudo_count: Tensor  # the number of votes that go to `base`
    base: Tensor  # the base rates, or the mean targets
    means: Tensor  # of each class's rows, over `spread`. For labels: the rows with, then without.
    spread: Tensor  # the usual distance of a new row from its class's mean
    slopes: Tensor
    shifts: Tensor

    def smoothed(self, tally: Tally) -> Tensor:
        doubt = self.pseudo_count / (tally.num_votes + self.pseudo_count)
        return tally.shares + doubt * (self.base - tally.shares)

    def features(self, tally: Tally, queries: Tensor, task: str) -> list[Tensor]:
        ops = backend.ops_for(queries)
        points = ops.clip(queries / self.spread, -SETTINGS.farthest, SETTINGS.farthest)
        squares = squared_distances(points, self.means)
        # The logs of a Gaussian and of a long-tailed density around each mean.
        nearness = [-squares, -ops.log(1 + squares)]
        if task == "multilabel":
            width = self.base.shape[0]
            nearness = [both[:, :width] - both[:, width:] for both in nearness]
        votes = calibration.log_odds(
            lambda shares: ops.log(ops.maximum(shares, 1e-12)), self.smoothed(tally), task
        )
        return [votes, *nearness]

    def predict(self, tally: Tally, queries: Tensor, task: str) -> Tensor:
        if task == "regression":
            return self.base + self.slopes[0] * (tally.shares - self.base) + self.shifts
        features = self.features(tally, queries, task)
        return Calibration(self.slopes, self.shifts).probabilities(features, task)


class Choice(NamedTuple):
    rows: Table  # the neighbours
    k: int
    by_distance: bool
    smoothing: Smoothing
    repeated: CopyCorrection

    def with_rows(self, table: Table) -> "Choice":
        """Return the same KNN settings and calibration, with `table` as the training rows."""
        rows, smoothing = _as_neighbors(table.without_class_weights()[0]), self.smoothing
        if smoothing.means.any():
            smoothing = smoothing._replace(means=_class_means(rows) / smoothing.spread)
        k = min(self.k, len(rows))
        return Choice(rows, k, self.by_distance, smoothing, CopyCorrection.of(table))


def choose(table: Table, weightings: Sequence[bool], kept_k: int | None = None) -> Choice:
    """Cross-validate KNN's k, unless `kept_k` fixes it, and whether votes are distance-weighted."""
    plain, class_weights = table.without_class_weights()
    sample = _in_steady_order(sampling.sample_rows(plain, len(plain), seed=0))
    are_few = len(sample) < SETTINGS.many_rows
    num_folds = SETTINGS.num_folds if are_few else SETTINGS.num_folds_of_many
    most_judged = sampling.rows_for_scores(SETTINGS.judged_rows, table.y.width)
    folds = InnerFolds(sample, num_folds, most_judged=most_judged)
    rows = _as_neighbors(sample)
    kernel = functools.partial(closeness, resolution=resolution_of(table))
    k, by_distance, smoothing = kept_k or 1, weightings[0], _plain_smoothing(rows)
    if len(folds):
        most = max(len(rows) // 3, 1)
        if isinstance(rows.y, Classes):  # further neighbours could only be of other classes
            most = min(most, 2 * int(rows.class_sizes.max()))
        ks = sorted({k, *(min(k, most) for k in SETTINGS.ks)})
        candidates = _tallies_by_setting(folds, ks, weightings, kernel)
        k, by_distance = _best_setting(candidates, folds, kept_k)
        smoothing = _fit_smoothing(smoothing, candidates[k, by_distance], rows, folds)
    smoothing, held_out = smoothing._replace(shifts=smoothing.shifts + np.log(class_weights)), None
    if len(folds):
        predictions = smoothing.predict(candidates[k, by_distance], folds.held.x, table.y.task)
        held_out = HeldOut(folds.held.row_numbers, predictions)
    choice = Choice(rows, k, by_distance, smoothing, CopyCorrection.of(table, held_out))
    if not (isinstance(table.y, Numbers) and table.follows_supervised_layer):
        return choice
    return _keeping_totals(choice, sample, kernel if by_distance else None)


def _in_steady_order(rows: Table) -> Table:
    """Shuffle rows in an order that survives rounding, so that KNN's choice of k is stable."""
    generator = np.random.default_rng(0)
    places = rows.x.astype(np.float64) @ generator.normal(size=rows.x.shape[1])
    return rows.take(np.argsort(places, kind="stable")[generator.permutation(len(rows))])


def _as_neighbors(table: Table) -> Table:
    """Merge KNN's equal training rows of one class, and cap their weight so that none dominates."""
    table = table.replace(relations=Relations(), upstream=None)
    equal = EqualRows(table)
    if equal.sizes.max() <= 1:
        return table
    keys = equal.sets * table.y.width + table.y.strata()
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    weights, merged = np.bincount(kinds, table.weights), table.take(firsts)
    if not isinstance(table.y, Classes):
        members = scipy.sparse.csr_array((table.weights, (kinds, np.arange(len(table)))))
        means = members @ table.y.values / weights[:, None]
        merged = merged.replace(targets=dataclasses.replace(table.y, values=means))
    weights = weights * equal.tempering(heaviest_share=0)[firsts]
    return merged.replace(weights=weights, counts=np.ones(len(weights)))


def _tallies_by_setting(
    folds: InnerFolds, ks: Sequence[int], weightings: Sequence[bool], kernel: Kernel
) -> dict[tuple[int, bool], Tally]:
    """Tally the nearest neighbours' votes for the held-out rows, for each k and vote weighting."""
    parts: dict[tuple[int, bool], list[Tally]] = {(k, w): [] for w in weightings for k in ks}
    for fold in range(len(folds)):
        train, held = folds.sides(fold)
        train = _as_neighbors(train)
        found = find_neighbors(train.x, held.x, min(ks[-1], len(train)))
        for by_distance in weightings:
            votes = tallies(train, found, ks, kernel if by_distance else None)
            for k, tally in zip(ks, votes, strict=True):
                parts[k, by_distance].append(tally)
    return {
        key: Tally(*map(np.concatenate, zip(*found, strict=True))) for key, found in parts.items()
    }


def _best_setting(
    candidates: dict[tuple[int, bool], Tally], folds: InnerFolds, kept_k: int | None
) -> tuple[int, bool]:
    """Choose KNN's k and weighting: the best for regression, else by the one-standard-error rule.

    That rule takes the largest k, since more neighbours give finer probabilities.
    """
    losses = {setting: folds.losses(tally.shares) for setting, tally in candidates.items()}
    ranked = sorted(losses, key=lambda setting: folds.held.weights @ losses[setting])
    best_k, by_distance = best = ranked[0]
    gains = {setting: folds.gain(losses[best], losses[setting]) for setting in ranked}
    if kept_k is None and isinstance(folds.held.y, Numbers):
        return best
    if kept_k is None:
        sizes = np.bincount(folds.sample.y.strata())
        most = max(best_k, sizes[sizes > 0].min())  # or the smallest class would be outvoted
        alike = (s for s in ranked if s[1] == by_distance and not gains[s].exceeds(1))
        return max(setting for setting in alike if setting[0] <= most)
    kept = next(setting for setting in ranked if setting[0] == kept_k)
    if gains[kept].exceeds(SETTINGS.clear_gain):
        warn(
            f"A built layer keeps its k={kept_k}, though k={best_k} is clearly better here. "
            "Adapt a new KNNLayer to get that."
        )
    return kept


def _plain_smoothing(rows: Table) -> Smoothing:
    targets = rows.y
    if isinstance(targets, Numbers):
        base, num_means = targets.mean(rows.weights), 1
    else:
        base = calibration.base_rates(targets, rows.weights)
        num_means = targets.width * (1 if isinstance(targets, Classes) else 2)
    means = np.zeros((num_means, rows.x.shape[1]))
    slopes = np.outer([1.0, 0, 0], np.ones(len(base)))
    pseudo_count = np.array([SETTINGS.usual_pseudo_count])
    return Smoothing(pseudo_count, base, means, np.ones(1), slopes, 0 * base)


def _fit_smoothing(plain: Smoothing, tally: Tally, rows: Table, folds: InnerFolds) -> Smoothing:
    held, is_calibrated = folds.held, folds.sample.follows_supervised_layer
    if isinstance(held.y, Numbers):
        return _shrunk(plain, tally, held) if is_calibrated else plain
    options = [plain._replace(pseudo_count=np.array([count])) for count in SETTINGS.pseudo_counts]
    smoothing = min(options, key=lambda option: calibration.log_loss(option.smoothed(tally), held))
    if not is_calibrated:
        return smoothing
    means, held_members = _class_means(rows), _memberships(held)
    squares = squared_distances(held.x.astype(np.float64), means)
    spread = np.sqrt((held_members * squares).sum() / held_members.sum()) or 1.0
    smoothing = smoothing._replace(means=means / spread, spread=np.array([spread]))
    features = smoothing.features(tally, held.x, held.y.task)
    slopes, shifts = calibration.calibrate(features, held, start=[0.5, 0, 0], among=folds.sample)
    return smoothing._replace(slopes=slopes, shifts=shifts)


def _class_means(rows: Table) -> np.ndarray:
    members = _memberships(rows)
    return members.T @ rows.x / (members.sum(axis=0)[:, None] + 1e-30)


def _memberships(rows: Table) -> scipy.sparse.csr_array:
    """Return a matrix of each row's weight in each class, or in each label and its absence."""
    values = rows.y.values
    if isinstance(rows.y, Classes):
        places = np.arange(len(rows)), values
        return scipy.sparse.csr_array((rows.weights, places), (len(rows), rows.y.width))
    return scipy.sparse.csr_array(np.hstack([values, 1 - values]) * rows.weights[:, None])


def _shrunk(plain: Smoothing, tally: Tally, held: Table) -> Smoothing:
    """Shrink numeric predictions towards their mean, by the slope that suits the held-out rows."""
    found, wanted = tally.shares - plain.base, held.y.values - plain.base
    return plain._replace(slopes=plain.slopes * calibration.shrinkage(found, wanted, held.weights))


def _keeping_totals(choice: Choice, table: Table, kernel: Kernel | None) -> Choice:
    """Correct a KNN regression so that its training rows' predictions add up to their targets.

    Rows with large targets lie apart, and are the neighbours of few others, so the sum falls short.
    Targets of one sign get a factor, which keeps that sign. The others get a shift.
    """
    neighbors, k, _, smoothing, repeated = choice
    queries = table.take(slice(SETTINGS.totalled_rows))
    found = find_neighbors(neighbors.x, queries.x, min(k, len(neighbors)))
    parts = (Neighbors(found.positions[p], found.squares[p]) for p in row_chunks(len(queries), k))
    shares = np.concatenate([next(tallies(neighbors, p, [k], kernel)).shares for p in parts])
    predictions = smoothing.predict(Tally(shares, None), queries.x, "regression")

    def mean_with(values: np.ndarray) -> np.ndarray:
        """Return the mean prediction after the correction for repeated rows."""
        return np.average(repeated.correct(values, queries.x), 0, queries.weights)

    has_one_sign = (table.y.values >= 0).all(axis=0) | (table.y.values <= 0).all(axis=0)
    direction, mean = np.where(has_one_sign, predictions, 1.0), mean_with(predictions)
    effect = mean_with(predictions + direction) - mean
    shortfall = table.y.mean(table.weights) - mean
    step = np.divide(shortfall, effect, out=np.zeros(len(mean)), where=effect != 0)
    factors = np.where(has_one_sign, np.maximum(1 + step, 0), 1)
    shifts = np.where(has_one_sign, (factors - 1) * smoothing.base, step)
    smoothing = smoothing._replace(slopes=smoothing.slopes * factors, shifts=shifts)
    return choice._replace(smoothing=smoothing)

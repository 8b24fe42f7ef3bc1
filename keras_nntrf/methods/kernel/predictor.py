"""Kernel ridge regression from end to end: a blend of several, and probabilities from it.

The regressions learn class indicators, so their scores can leave the range from 0 to 1. A
calibration on out-of-fold scores makes them probabilities. Class weights enter only there.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.data import sampling
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.copy_correction import CopyCorrection
from keras_nntrf.methods.kernel.blend import BlendSearch, KernelBlend
from keras_nntrf.methods.kernel.regression import PiecewiseEncoding
from keras_nntrf.methods.kernel.settings import KernelSettings
from keras_nntrf.validation import calibration, scores
from keras_nntrf.validation.calibration import Calibration
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.equal_rows import EqualRows
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.significance import Trust


def _by_class(found: Tensor, task: str) -> Tensor:
    """Expand the single score of a binary task to a column per class."""
    if task == "classification" and found.shape[1] == 1:
        return backend.ops_for(found).concatenate([1 - found, found], 1)
    return found


def _features(found: Tensor, task: str) -> list[Tensor]:
    """Return the inputs of probability calibration: the class scores and a smoothed log of them."""
    ops = backend.ops_for(found)

    def soft_log(values: Tensor) -> Tensor:
        values = ops.clip(values, -1.0, 2.0)
        return ops.log(values + ops.sqrt(values * values + KernelSettings.softness**2))

    found = _by_class(found, task)
    return [calibration.log_odds(f, found, task) for f in (lambda values: values, soft_log)]


@dataclasses.dataclass(frozen=True)
class KernelPredictor:
    """A calibrated blend of kernel ridge regressions, which predicts from standardised rows.

    For numbers, `calibration` has the spread and the mean of each target.
    """

    blend: KernelBlend
    calibration: Calibration

    @property
    def task(self) -> str:
        return self.blend.task

    def from_scores(self, found: Tensor) -> Tensor:
        if self.task == "regression":
            return found * self.calibration.slopes + self.calibration.shifts
        return self.calibration.probabilities(_features(found, self.task), self.task)

    def predict(self, x: Tensor) -> Tensor:
        return self.from_scores(self.blend.predict(x))


class Preparation(NamedTuple):
    """Standardised rows for a kernel ridge, with class weights, target scaling and column bins."""

    rows: Table  # without class weights
    class_weights: np.ndarray
    units: Scaling | None  # of numeric targets
    encoding: PiecewiseEncoding


def prepare(table: Table, scaling: Scaling, settings: KernelSettings) -> Preparation:
    """Standardise a table of distinct, shuffled rows, and fit its piecewise-linear encoding."""

    def standardized(x: np.ndarray) -> np.ndarray:
        return np.concatenate([scaling.apply(x[rows]).astype(np.float32) for rows in chunks_of(x)])

    units = table.summary.targets and Scaling.from_moments(table.summary.targets)
    rows, class_weights = table.map_inputs(standardized).without_class_weights()
    if units is not None:
        rows = rows.replace(targets=Numbers(units.apply(rows.y.values)))
    encoding = PiecewiseEncoding.of(rows.x[: settings.max_rows_in_folds], settings)
    return Preparation(rows, class_weights, units, encoding)


class PredictorFit(NamedTuple):
    """A fitted kernel ridge predictor, with its out-of-fold outputs, score and column effects."""

    predictor: KernelPredictor
    folds: InnerFolds  # of a standardised sample, with the class weights
    held_out: np.ndarray  # the blend's scores for `folds.held`
    held_out_score: float
    trust: Trust
    column_effects: np.ndarray
    rows: Table  # all the standardised rows, with the class weights

    def held_out_as(self, outputs: np.ndarray) -> HeldOut:
        """Pair out-of-fold `outputs` with the row numbers of the held-out rows."""
        return HeldOut(self.folds.held.row_numbers, outputs)

    def repeated_predictions(self) -> CopyCorrection:
        """Fit the correction that moves a duplicated row's prediction towards its mean target."""
        if self.predictor.task != "regression":
            probabilities = self.predictor.from_scores(self.held_out)
            return CopyCorrection.of(self.rows, self.held_out_as(probabilities))
        found = CopyCorrection.of(self.rows, self.held_out_as(self.held_out))
        return found._replace(targets=self.predictor.from_scores(found.targets))


def fit_predictor(
    prepared: Preparation, seed: int, settings: KernelSettings, after_map: Callable[[], None]
) -> PredictorFit:
    rows, generator = prepared.rows, np.random.default_rng(seed)
    sample = rows
    if len(rows) > settings.max_rows_in_folds:
        sample = sampling.sample_rows(rows, settings.max_rows_in_folds, seed, keep_shares=True)
    folds = InnerFolds(sample, settings.num_folds)
    folds.require_some()

    def weighted(table: Table) -> Table:
        return table.with_class_factors(prepared.class_weights)

    is_better = functools.partial(_is_better, folds)
    search = BlendSearch(folds, prepared.encoding, settings, generator, after_map, is_better)
    blend = search.fit(folds.sample if sample is rows else _tempered(rows))
    calibrated = _calibration(search.held_out, folds.held, prepared, settings)
    predictor = KernelPredictor(blend, calibrated)
    trust = Trust.of(folds, _by_class(search.held_out, predictor.task))
    few_rows = folds.sample.take(slice(KernelSettings.rows_for_importances))
    effects = predictor.blend.column_effects(few_rows, generator)
    score = _default_score(predictor, search.held_out, weighted(folds.held))
    return PredictorFit(
        predictor, folds.mapped(weighted), search.held_out, score, trust, effects, weighted(rows)
    )


def _is_better(folds: InnerFolds, first: np.ndarray, second: np.ndarray) -> bool:
    """Tell whether the `first` out-of-fold predictions have the lower loss, once calibrated."""
    held, task = folds.held, folds.held.y.task

    def loss(found: np.ndarray) -> float:
        if task == "regression":
            return float(held.weights @ folds.losses(found))
        features = _features(found, task)
        fitted = calibration.calibrate(features, held, KernelSettings.starting_slopes)
        return calibration.log_loss(fitted.probabilities(features, task), held)

    return loss(first) < loss(second)


def _tempered(rows: Table) -> Table:
    """Down-weight any huge set of equal rows, which would bend the fit around itself."""
    return rows.replace(weights=rows.weights * EqualRows(rows).tempering())


def _calibration(
    held_out: np.ndarray, held: Table, prepared: Preparation, settings: KernelSettings
) -> Calibration:
    if prepared.units is not None:
        return Calibration(prepared.units.spread, prepared.units.mean)
    found = calibration.shared_slopes([1.0, 0.0], held.y.width)
    if settings.calibrate:
        features = _features(held_out, held.y.task)
        found = calibration.calibrate(features, held, KernelSettings.starting_slopes, prepared.rows)
    return found.with_class_weights(prepared.class_weights)


def _default_score(predictor: KernelPredictor, found: np.ndarray, held: Table) -> float:
    predictions = found if predictor.task == "regression" else predictor.from_scores(found)
    scoring = scores.Scoring.for_task(None, predictor.task)
    return scoring.of_predictions(held.y, predictions, held.weights)

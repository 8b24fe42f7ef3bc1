"""Predicting the targets by a blend of kernel ridge regressions on three feature maps, and a line.

- The Euclidean one takes the columns as they are, which suits classes that differ in all of them.
- The Mahalanobis one has a learned matrix as its metric, which finds a few directions among noise.
- The piecewise-linear one has a learned scale per bin, which finds thresholds in single columns.
- The linear one finds a signal in a direction of low variance, which distances hardly notice.

Folds choose each regression's bandwidth and ridge, and learn their own metrics to do so. The shares
of the blend are then fitted to the out-of-fold predictions, which is Breiman's stacked regression.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.parallel import thread_map
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers, num_scores
from keras_nntrf.methods.kernel.linear import Linear, LinearSearch
from keras_nntrf.methods.kernel.regression import (
    KernelRidge,
    NormalEquations,
    PiecewiseEncoding,
    apply_metric,
    cauchy,
    distances_among,
    euclidean_metric,
    kernel_values,
    learn_metric,
    pick_centers,
    pool_metrics,
    random_signs,
)
from keras_nntrf.methods.kernel.settings import EUCLIDEAN, PIECEWISE, KernelSettings
from keras_nntrf.validation import scores
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import squared_distances

_CHUNK_CELLS = 2**22
_LINEAR = "linear"


@dataclasses.dataclass(frozen=True)
class KernelBlend:
    """A weighted sum of kernel ridge regressions, one per feature map, and of a linear model."""

    encoding: PiecewiseEncoding
    regressions: Mapping[str, KernelRidge]
    linear: Linear | None
    task: str

    def predict(self, x: Tensor) -> Tensor:
        """Return the weighted sum of the kernel and linear models' outputs, `(rows, scores)`."""
        found = sum(self._share_of_scores(name, x) for name in self.regressions)
        return found if self.linear is None else found + self.linear.predict(x, self.task)

    def _share_of_scores(self, name: str, x: Tensor) -> Tensor:
        regression = self.regressions[name]
        # A graph cannot skip a share of zero: its weights may change after it has been traced, and
        # LiteRT's converter crashes on a branch here.
        is_traced = backend.is_symbolic(x) or backend.is_symbolic(regression.kernel)
        if is_traced or backend.to_numpy(regression.kernel).any():
            return regression.predict(self.encoding.features(name, x))
        return 0 * x[:, :1] + regression.bias

    def predict_in_chunks(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate(list(thread_map(lambda rows: self.predict(x[rows]), _chunks(x))))

    def feature_spreads(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Return the standard deviations of the features of each regression in the kernel blend."""
        members = *self.regressions, _LINEAR
        return {name: self.encoding.features(name, x).std(axis=0) for name in members}

    def gradients(
        self, x: np.ndarray, signs: np.ndarray, spreads: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """Return input gradients of a kernel blend's `(outputs * signs).sum(1)`, per column std."""
        changes, columns = np.zeros(x.shape), scipy.sparse.eye_array(x.shape[1], format="csr")
        for name, regression in self.regressions.items():
            if regression.kernel.any():
                by_feature = regression.gradients(self.encoding.features(name, x), signs)
                to_columns = columns[self.encoding.columns] if name == PIECEWISE else columns
                changes += (by_feature * spreads[name]) @ to_columns
        if self.linear is not None:
            changes += self.linear.gradients(x, signs, self.task) * spreads[_LINEAR]
        return changes

    def column_effects(self, rows: Table, generator: np.random.Generator) -> np.ndarray:
        """Return the RMS change of a kernel blend's outputs per standard deviation of a column."""
        signs = random_signs((len(rows), num_scores(rows.y)), generator)
        changes = self.gradients(rows.x, signs, self.feature_spreads(rows.x))
        return np.sqrt(np.average(changes**2, axis=0, weights=rows.weights))


def _chunks(x: np.ndarray) -> list[slice]:
    return list(row_chunks(len(x), max(KernelSettings.num_centers, x.shape[1]), _CHUNK_CELLS))


class RegressionTargets:
    """A converter from labelled rows to numeric targets and weights for kernel ridge regression.

    A rare class's target is scaled up, so that it counts in metric learning, sampling and blending.
    """

    def __init__(self, folds: InnerFolds, settings: KernelSettings) -> None:
        sample = folds.sample
        self._columns = slice(-num_scores(sample.y), None)
        scales = scores.target_scales(sample.y, sample.weights)[self._columns]
        self.scales = scales if settings.scale_rare_classes else np.ones_like(scales)
        self._unit_weight = np.median(sample.weights)

    def reweighted(self, rows: Table) -> Table:
        return rows.replace(weights=rows.weights / self._unit_weight)

    def of(self, rows: Table) -> Table:
        targets = Numbers(rows.y.matrix()[:, self._columns] * self.scales)
        return self.reweighted(rows).replace(targets=targets)


class Choice(NamedTuple):
    """The cross-validated distance metric and penalty of one kernel ridge regression."""

    metric: np.ndarray  # divided by the bandwidth
    ridge: float


class BlendSearch:
    """The cross-validation of several kernel ridge regressions, and the fit of their blend.

    `after_map` is called after each feature map. `is_better` compares two sets of held-out scores.
    The attribute `held_out` has the blend's scores for the rows of `folds.held`.
    """

    def __init__(
        self,
        folds: InnerFolds,
        encoding: PiecewiseEncoding,
        settings: KernelSettings,
        generator: np.random.Generator,
        after_map: Callable[[], None],
        is_better: Callable[[np.ndarray, np.ndarray], bool],
    ) -> None:
        self._targets = targets = RegressionTargets(folds, settings)
        self._folds, self._task = folds.mapped(targets.of), folds.sample.y.task
        self._encoding, self._settings, self._generator = encoding, settings, generator
        self._choices: dict[str, Choice] = {}
        sample, held_out = self._folds.sample, {}
        self._errors = self._rarity(sample)
        for name, gammas in settings.feature_maps:
            self._choices[name], held_out[name] = self._choose(name, gammas)
            if len(held_out) == 1:  # its predictions show the later maps where the hard rows are
                self._errors = self._errors_of_sample(held_out[name])
            after_map()
        self._linear = None
        if settings.linear_ridges is not None:
            self._linear = LinearSearch(
                folds.mapped(targets.reweighted), settings.linear_ridges, settings.max_linear_rank
            )
            held_out[_LINEAR] = self._linear.held_out * targets.scales
        options = [self._stack(held_out)]
        if options[0].get(_LINEAR):
            # Only the linear member is calibrated so far, which flatters its squared error.
            options.insert(0, self._stack({name: held_out[name] for name in self._choices}))
        blends = [
            sum(share * held_out[name] for name, share in shares.items()) / targets.scales
            for shares in options
        ]
        chosen = int(len(options) > 1 and is_better(blends[1], blends[0]))
        self.shares, self.held_out = {_LINEAR: 0.0} | options[chosen], np.asarray(blends[chosen])

    def _rarity(self, rows: Table) -> np.ndarray:
        """Return each row's error under the base rates, so that rare classes get kernel centres."""
        if self._task == "regression":
            return np.ones(len(rows))
        return _errors(rows, rows.y.mean(rows.weights))

    def _errors_of_sample(self, held_out: np.ndarray) -> np.ndarray:
        """Return each row's held-out error, or the mean error if no fold has held it out."""
        found = _errors(self._folds.held, held_out)
        errors = np.full(len(self._folds.sample), found.mean())
        errors[self._folds.held_positions] = found
        return errors

    def _choose(self, name: str, gammas: tuple[float, ...]) -> tuple[Choice, np.ndarray]:
        """Cross-validate a kernel ridge's gamma and penalty. Return held-out predictions too."""
        features = functools.partial(self._encoding.features, name)
        folds = self._folds.mapped(lambda sample: sample.map_inputs(features))
        jobs = list(enumerate(self._generator.spawn(len(folds))))
        results = thread_map(lambda job: self._try_on_fold(name, gammas, folds, *job), jobs)
        metrics, fits, errors = zip(*results, strict=True)
        best = int(np.sum(errors, axis=0).argmin())
        gamma, ridge = list(itertools.product(gammas, self._settings.ridges))[best]
        held_out = [found[best].predict(folds.held_out(fold).x) for fold, found in enumerate(fits)]
        metric = pool_metrics(metrics, folds.sample.x, self._settings) * gamma**0.5
        return Choice(metric, ridge), np.concatenate(held_out)

    def _try_on_fold(
        self,
        name: str,
        gammas: tuple[float, ...],
        folds: InnerFolds,
        fold: int,
        generator: np.random.Generator,
    ) -> tuple[np.ndarray, list[KernelRidge], list[float]]:
        """Fit a fold's distance metric, and a kernel ridge with its error per gamma and penalty."""
        (train, held), settings = folds.sides(fold), self._settings
        odds = self._odds(train, self._errors[folds.splits[fold][0]])
        if name == EUCLIDEAN:
            metric = euclidean_metric(train.x)
        else:
            odds_by_rarity = self._odds(train, self._rarity(train))
            metric = learn_metric(train, name == PIECEWISE, odds_by_rarity, settings, generator)
        points = apply_metric(metric, train.x)
        centers = points[pick_centers(odds, settings.num_centers_in_folds, generator)]
        from_train = squared_distances(points, centers)
        from_held = squared_distances(apply_metric(metric, held.x), centers)
        among_centers, fits, errors = distances_among(centers), [], []
        for gamma in gammas:
            equations = NormalEquations.of(cauchy(gamma * from_train), train)
            held_values, stretch = cauchy(gamma * from_held), gamma**0.5
            for kernel, bias in equations.solve(gamma * among_centers, settings.ridges):
                fits.append(KernelRidge(metric * stretch, centers * stretch, kernel, bias))
                predictions = held_values @ kernel + bias
                errors.append(held.weights @ scores.squared_errors(held.y, predictions))
        return metric, fits, errors

    def _odds(self, rows: Table, errors: np.ndarray) -> np.ndarray:
        """Return weights for sampling rows as kernel centres, rising with row weight and error."""
        odds = np.maximum(rows.weights / np.median(rows.weights), 1)
        if not self._settings.error_weighted_centers:
            return odds
        return odds * (errors + errors.mean() / 2 + 1e-9)

    def _stack(self, held_out: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Find the models' blend weights (non-negative, sum 1) of least held-out squared error."""
        held = self._folds.held
        roots = np.sqrt(held.weights)[:, None]
        residuals = (found - held.y.values for found in held_out.values())
        errors = np.array([(own * roots).ravel() for own in residuals])
        errors /= np.linalg.norm(errors, axis=1).min() or 1.0
        # A last equation asks the shares to sum to 1. It is met only roughly, which scales all
        # shares alike, so dividing by their sum gives the exact solution.
        equations = np.column_stack([errors, np.ones(len(errors))]).T
        shares = scipy.optimize.nnls(equations, np.eye(1, len(equations), len(equations) - 1)[0])[0]
        shares[shares < self._settings.min_share * shares.sum()] = 0
        return dict(zip(held_out, shares / shares.sum(), strict=True))

    def fit(self, labelled: Table) -> KernelBlend:
        """Fit the blend of kernel ridge regressions on all rows, with cross-validated settings."""
        rows, sample, scales = self._targets.of(labelled), self._folds.sample, self._targets.scales
        linear = None
        if self._linear is not None:
            linear = self._linear.fit(self._targets.reweighted(labelled), self.shares[_LINEAR])
        errors = self._errors_of_sample(self.held_out * scales)
        if len(rows) > len(sample):
            rough = self._fit(sample, errors, self._settings.num_centers_in_folds, linear)
            errors = _errors(rows, rough.predict_in_chunks(rows.x) * scales)
        return self._fit(rows, errors, self._settings.num_centers, linear)

    def _fit(
        self, rows: Table, errors: np.ndarray, num_centers: int, linear: Linear | None
    ) -> KernelBlend:
        pick = functools.partial(pick_centers, self._odds(rows, errors), num_centers)
        jobs = [(name, rows.x[pick(self._generator)]) for name in self._choices]
        fits = thread_map(lambda job: self._fit_regression(rows, *job), jobs)
        regressions = dict(zip(self._choices, fits, strict=True))
        return KernelBlend(self._encoding, regressions, linear, self._task)

    def _fit_regression(self, rows: Table, name: str, center_rows: np.ndarray) -> KernelRidge:
        metric, ridge = self._choices[name]
        if not self.shares[name]:  # it is stored as zeros, so that shapes do not depend on luck
            kernel = np.zeros((len(center_rows), rows.y.width), np.float32)
            no_centers = np.zeros((len(kernel), metric.shape[-1]), np.float32)
            return KernelRidge(metric, no_centers, kernel, kernel[0])

        def points_of(x: np.ndarray) -> np.ndarray:
            return apply_metric(metric, self._encoding.features(name, x))

        def on_chunk(chunk: Table) -> NormalEquations:
            return NormalEquations.of(kernel_values(points_of(chunk.x), centers), chunk)

        centers, chunks = points_of(center_rows), list(map(rows.take, _chunks(rows.x)))
        equations = NormalEquations.total(thread_map(on_chunk, chunks))
        (solution,) = equations.solve(distances_among(centers), [ridge])
        factors = self.shares[name] / self._targets.scales
        return KernelRidge(metric, centers, *solution).rescaled(factors)


def _errors(rows: Table, predictions: np.ndarray) -> np.ndarray:
    return np.linalg.norm(predictions - rows.y.values, axis=1)

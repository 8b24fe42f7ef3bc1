"""Predicting the targets by a blend of kernel ridge regressions on three feature maps.

- The Euclidean one takes the columns as they are, which suits classes that differ in all of them.
- The Mahalanobis one has a learned matrix as its metric, which finds a few directions among noise.
- The piecewise-linear one has a learned scale per bin, which finds thresholds in single columns.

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
from keras_nntrf.backend.chunking import chunks_of, row_chunks
from keras_nntrf.backend.parallel import thread_map
from keras_nntrf.data import sampling
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers, Targets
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
    pool_metrics,
    random_signs,
)
from keras_nntrf.methods.kernel.settings import EUCLIDEAN, PIECEWISE, KernelSettings
from keras_nntrf.validation import calibration, scores
from keras_nntrf.validation.folds import InnerFolds
from keras_nntrf.validation.neighbors import squared_distances

_CHUNK_CELLS = 2**22
_ROWS_FOR_EFFECTS = 1000


@dataclasses.dataclass(frozen=True)
class KernelBlend:
    """The fitted regressions by feature map. Each has been multiplied by its share."""

    encoding: PiecewiseEncoding
    regressions: Mapping[str, KernelRidge]

    def predict(self, x: Tensor) -> Tensor:
        """A score for each class or target, on arrays or tensors."""
        return sum(self._share_of_scores(name, x) for name in self.regressions)

    def _share_of_scores(self, name: str, x: Tensor) -> Tensor:
        regression = self.regressions[name]
        # A graph cannot skip a share of zero: its weights may change after it has been traced, and
        # LiteRT's converter crashes on a branch here.
        is_traced = backend.is_symbolic(x) or backend.is_symbolic(regression.kernel)
        if is_traced or np.any(regression.kernel):
            return regression.predict(self.encoding.features(name, x))
        return 0 * x[:, :1] + regression.bias

    def predict_in_chunks(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate(list(thread_map(lambda rows: self.predict(x[rows]), _chunks(x))))

    def rescaled(self, factor: float, shift: np.ndarray) -> "KernelBlend":
        part = shift / len(self.regressions)
        fits = {name: fit.rescaled(factor, part) for name, fit in self.regressions.items()}
        return KernelBlend(self.encoding, fits)

    def column_effects(self, rows: Table, generator: np.random.Generator) -> np.ndarray:
        """The root mean square change of the scores per standard deviation of each column."""
        signs, changes = random_signs(rows, generator), np.zeros(rows.x.shape)
        columns = scipy.sparse.eye_array(rows.x.shape[1], format="csr")
        for name, regression in self.regressions.items():
            if regression.kernel.any():
                features = self.encoding.features(name, rows.x)
                by_feature = regression.gradients(features, signs) * features.std(axis=0)
                to_columns = columns[self.encoding.columns] if name == PIECEWISE else columns
                changes += by_feature @ to_columns
        return np.sqrt(np.average(changes**2, axis=0, weights=rows.weights))


class BlendFit(NamedTuple):
    """A fitted blend, with what cross-validation has shown of it."""

    blend: KernelBlend
    search: "BlendSearch"
    labels: Targets  # of the search's sample
    column_effects: np.ndarray
    held_out_score: float
    trust: float  # from 0, if chance could explain that score, to 1


def fit_blend(
    table: Table,
    scaling: Scaling,
    seed: int,
    settings: KernelSettings,
    after_map: Callable[[], None],
) -> BlendFit:
    """Learn from distinct rows in random order, as `sample_rows` gives them."""
    generator, labelled = np.random.default_rng(seed), table
    everything = sample = _standardized(table, scaling, table)
    if len(table) > settings.max_rows_in_folds:
        labelled = sampling.sample_rows(table, settings.max_rows_in_folds, seed)
        sample = _standardized(labelled, scaling, table)
    masks = InnerFolds(labelled, settings.num_folds).masks
    search = BlendSearch(sample, masks, settings, generator, after_map)
    blend = search.fit(everything)
    effects = blend.column_effects(sample.take(slice(_ROWS_FOR_EFFECTS)), generator)
    score = _default_score(labelled, sample, search.held_out)
    significance = calibration.significance(search.held_out, sample)
    trust = np.interp(significance, settings.trust_range, [0, 1])
    return BlendFit(blend, search, labelled.y, effects, score, float(trust))


def _standardized(table: Table, scaling: Scaling, like: Table) -> Table:
    """Float32 rows with a numeric target for each score. Numbers get the scaling of `like`."""
    x = np.concatenate([scaling.apply(table.x[r]).astype(np.float32) for r in chunks_of(table.x)])
    targets = table.y.matrix()
    if like.summary.targets is not None:
        targets = Scaling.from_moments(like.summary.targets).apply(targets)
    elif isinstance(table.y, Classes) and table.y.width == 2:
        targets = targets[:, 1:]  # one score tells two classes apart
    return Table(x, Numbers(targets), table.weights / table.weights.mean())


def _default_score(labelled: Table, sample: Table, predictions: np.ndarray) -> float:
    truth = labelled.y if isinstance(labelled.y, Classes) else sample.y
    if isinstance(truth, Classes) and truth.width == 2:
        predictions = np.hstack([1 - predictions, predictions])
    scoring = scores.Scoring.for_task(None, labelled.y.task)
    return scoring.of_predictions(truth, predictions, labelled.weights)


def _chunks(x: np.ndarray) -> list[slice]:
    return list(row_chunks(len(x), max(KernelSettings.num_centers, x.shape[1]), _CHUNK_CELLS))


class Choice(NamedTuple):
    """What the folds found for one feature map."""

    metric: np.ndarray  # divided by the bandwidth
    ridge: float
    held_out: np.ndarray  # each row's scores from the fold that did not train on it


class BlendSearch:
    """Cross-validates the regressions on a sample, and then fits their blend.

    `masks` are the held-out rows of each fold. `after_map` is called as each feature map is done.
    """

    def __init__(
        self,
        sample: Table,
        masks: list[np.ndarray],
        settings: KernelSettings,
        generator: np.random.Generator,
        after_map: Callable[[], None],
    ) -> None:
        self.sample, self._masks = sample, masks
        self._settings, self._generator = settings, generator
        self._encoding = PiecewiseEncoding.of(sample.x, settings)
        self.choices: dict[str, Choice] = {}
        for name, gammas in settings.feature_maps:
            self.choices[name] = self._choose(name, gammas)
            after_map()
        self.shares = dict(zip(self.choices, self._stack(), strict=True))
        parts = [self.shares[name] * choice.held_out for name, choice in self.choices.items()]
        self.held_out = np.sum(parts, axis=0)

    def _choose(self, name: str, gammas: tuple[float, ...]) -> Choice:
        rows = self.sample.with_inputs(self._encoding.features(name, self.sample.x))
        jobs = list(zip(self._masks, self._generator.spawn(len(self._masks)), strict=True))
        results = thread_map(lambda job: self._try_on_fold(name, gammas, rows, *job), jobs)
        metrics, fits, errors = zip(*results, strict=True)
        best = int(np.sum(errors, axis=0).argmin())
        gamma, ridge = list(itertools.product(gammas, self._settings.ridges))[best]
        held_out = np.empty(rows.y.values.shape)
        for is_held, candidates in zip(self._masks, fits, strict=True):
            held_out[is_held] = candidates[best].predict(rows.x[is_held])
        return Choice(pool_metrics(metrics, rows.x, self._settings) * gamma**0.5, ridge, held_out)

    def _try_on_fold(
        self,
        name: str,
        gammas: tuple[float, ...],
        rows: Table,
        is_held: np.ndarray,
        generator: np.random.Generator,
    ) -> tuple[np.ndarray, list[KernelRidge], list[float]]:
        """The fold's metric, and a regression and its held-out error for each gamma and ridge."""
        train, held, settings = rows.take(~is_held), rows.take(is_held), self._settings
        if name == EUCLIDEAN:
            metric = euclidean_metric(train.x)
        else:
            metric = learn_metric(train, name == PIECEWISE, settings, generator)
        # The first feature map's predictions show the later ones where the hard rows are.
        earlier = next((choice.held_out[~is_held] for choice in self.choices.values()), None)
        points = apply_metric(metric, train.x)
        picked = self._pick_centers(train, earlier, settings.num_centers_in_folds, generator)
        centers = points[picked]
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

    def _pick_centers(
        self,
        rows: Table,
        predictions: np.ndarray | None,
        count: int,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Random positions. Badly predicted rows are likelier, since borders need detail."""
        odds = np.ones(len(rows))
        if predictions is not None and self._settings.error_weighted_centers:
            errors = np.linalg.norm(predictions - rows.y.values, axis=1)
            odds = errors + errors.mean() / 2 + 1e-9
        return np.argsort(generator.exponential(size=len(odds)) / odds)[:count]

    def _stack(self) -> np.ndarray:
        """The shares, adding up to 1, with the least held-out squared error."""
        targets, roots = self.sample.y.values, np.sqrt(self.sample.weights)[:, None]
        errors = np.array([((c.held_out - targets) * roots).ravel() for c in self.choices.values()])
        errors /= np.linalg.norm(errors, axis=1).min() or 1.0
        # A last equation asks the shares to sum to 1. It is met only roughly, which scales all
        # shares alike, so dividing by their sum gives the exact solution.
        equations = np.column_stack([errors, np.ones(len(errors))]).T
        shares = scipy.optimize.nnls(equations, np.eye(1, len(equations), len(equations) - 1)[0])[0]
        shares[shares < self._settings.min_share * shares.sum()] = 0
        return shares / shares.sum()

    def fit(self, rows: Table) -> KernelBlend:
        """The blend with the chosen settings, on all the rows that the sample was drawn from."""
        predictions, settings = self.held_out, self._settings
        if len(rows) > len(self.sample):
            rough = self._fit(self.sample, predictions, settings.num_centers_in_folds)
            predictions = rough.predict_in_chunks(rows.x)
        return self._fit(rows, predictions, settings.num_centers)

    def _fit(self, rows: Table, predictions: np.ndarray, num_centers: int) -> KernelBlend:
        pick = functools.partial(self._pick_centers, rows, predictions, num_centers)
        jobs = [(name, rows.x[pick(self._generator)]) for name in self.choices]
        fits = thread_map(lambda job: self._fit_regression(rows, *job), jobs)
        return KernelBlend(self._encoding, dict(zip(self.choices, fits, strict=True)))

    def _fit_regression(self, rows: Table, name: str, center_rows: np.ndarray) -> KernelRidge:
        metric, ridge, _ = self.choices[name]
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
        return KernelRidge(metric, centers, *solution).rescaled(self.shares[name])

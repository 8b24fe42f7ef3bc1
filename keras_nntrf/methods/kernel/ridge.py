"""A score for each class or target: a blend of radial units in three views of the rows.

- "plain" takes the columns as they are, which suits classes that differ in all of them.
- "turned" has a learned matrix as its metric, which finds a few directions among noise.
- "ramps" has a learned weight per ramp, which finds thresholds in single columns as trees do.

Each view's width and ridge, and the blend, are chosen on folds that also learn their own metric.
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
from keras_nntrf.backend.parallel import side_by_side
from keras_nntrf.methods.kernel import metric as metrics  # keep
from keras_nntrf.methods.kernel import radial
from keras_nntrf.methods.kernel.ramps import Ramps

# For each view, the factors of the squared distance to choose from. Large ones give narrow units.
SHARPNESSES = {"plain": (0.3, 3, 30), "turned": (0.3, 2, 12), "ramps": (0.1, 0.6, 4)}
_RIDGES = (1e-3, 1e-2, 0.1, 1, 10)
_CENTERS_IN_FOLDS, _CENTERS = 300, 1200
_LEAST_SHARE = 0.1
_CHUNK_CELLS = 2**22


class Examples(NamedTuple):
    """Standardised rows in float32, with a column per score."""

    x: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(*(part[rows] for part in self))


class Part(NamedTuple):
    """One view's radial units."""

    metric: Tensor
    centers: Tensor  # after the metric
    kernel: Tensor
    bias: Tensor

    def apply(self, features: Tensor) -> Tensor:
        distances = radial.squared_distances(metrics.apply(self.metric, features), self.centers)
        ops = backend.ops_for(features)
        return backend.matmul(ops, radial.units(distances), self.kernel) + self.bias

    def rescaled(self, factor: float, shift: np.ndarray | float = 0.0) -> "Part":
        return self._replace(kernel=self.kernel * float(factor), bias=self.bias * factor + shift)


@dataclasses.dataclass(frozen=True)
class Scorer:
    ramps: Ramps
    parts: Mapping[str, Part]

    def apply(self, x: Tensor) -> Tensor:
        return sum(part.apply(_seen(view, self.ramps, x)) for view, part in self.parts.items())

    def rescaled(self, factor: float, shift: np.ndarray) -> "Scorer":
        share = shift / len(self.parts)
        return Scorer(
            self.ramps, {v: part.rescaled(factor, share) for v, part in self.parts.items()}
        )

    def apply_in_chunks(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate(list(side_by_side(lambda rows: self.apply(x[rows]), _chunks(x))))

    def effects(self, given: Examples, generator: np.random.Generator) -> np.ndarray:
        """The root mean square change of the scores per standard deviation of each column."""
        x, signs = given.x, metrics.random_signs(given.targets.shape, generator)
        changes = np.zeros(x.shape)
        for view, (metric, centers, kernel, _) in self.parts.items():
            features = _seen(view, self.ramps, x)
            slopes = metrics.feature_slopes(features, metric, centers, signs @ kernel.T)
            columns = self.ramps.columns if view == "ramps" else np.arange(x.shape[1])
            to_columns = scipy.sparse.eye_array(x.shape[1], format="csr")[columns]
            changes += (slopes * features.std(axis=0)) @ to_columns
        return np.sqrt(np.average(changes**2, axis=0, weights=given.weights))


def _seen(view: str, ramps: Ramps, x: Tensor) -> Tensor:
    return ramps.apply(x) if view == "ramps" else x


def _chunks(x: np.ndarray) -> list[slice]:
    return list(row_chunks(len(x), max(_CENTERS, x.shape[1]), _CHUNK_CELLS))


def _pick_centers(
    given: Examples, scores: np.ndarray | None, count: int, generator: np.random.Generator
) -> np.ndarray:
    """Random rows. Those that `scores` gets wrong are likelier, since borders need the units."""
    odds = np.ones(len(given.x))
    if scores is not None:
        errors = np.linalg.norm(scores - given.targets, axis=1)
        odds = errors + errors.mean() / 2 + 1e-9
    return given.x[np.argsort(generator.exponential(size=len(odds)) / odds)[:count]]


class Choice(NamedTuple):
    """What the folds found for one view."""

    metric: np.ndarray  # with the sharpness
    ridge: float
    held_out: np.ndarray  # each row's scores from the folds that did not see it


def _try_on_fold(
    view: str,
    ramps: Ramps,
    given: Examples,
    earlier: np.ndarray | None,
    is_held: np.ndarray,
    generator: np.random.Generator,
) -> tuple[np.ndarray, list[Part], list[float]]:
    """The fold's metric, and its units and their error for every sharpness and ridge."""
    train, held = given.take(~is_held), given.take(is_held)
    features = _seen(view, ramps, train.x)
    if view == "plain":
        metric = metrics.plain(features)
    else:
        metric = metrics.learned(features, train.targets, train.weights, view == "ramps", generator)
    scores = None if earlier is None else earlier[~is_held]
    picked = _pick_centers(train, scores, _CENTERS_IN_FOLDS, generator)
    centers = metrics.apply(metric, _seen(view, ramps, picked))
    from_train, from_held = (
        radial.squared_distances(metrics.apply(metric, rows), centers)
        for rows in (features, _seen(view, ramps, held.x))
    )
    parts, errors = [], []
    for sharpness in SHARPNESSES[view]:
        sums = radial.Sums.of(radial.units(sharpness * from_train), train.targets, train.weights)
        held_values, stretch = radial.units(sharpness * from_held), sharpness**0.5
        for kernel, bias in radial.ridge_solutions(sums, centers * stretch, _RIDGES):
            parts.append(Part(metric * stretch, centers * stretch, kernel, bias))
            misses = held_values @ kernel + bias - held.targets
            errors.append(held.weights @ (misses**2).sum(axis=1))
    return metric, parts, errors


def _choose(
    view: str,
    ramps: Ramps,
    given: Examples,
    folds: np.ndarray,
    earlier: np.ndarray | None,
    generator: np.random.Generator,
) -> Choice:
    masks = [folds == fold for fold in np.unique(folds)]
    attempt = functools.partial(_try_on_fold, view, ramps, given, earlier)
    jobs = list(zip(masks, generator.spawn(len(masks)), strict=True))
    found, parts, errors = zip(*side_by_side(lambda job: attempt(*job), jobs), strict=True)
    best = int(np.sum(errors, axis=0).argmin())
    sharpness, ridge = list(itertools.product(SHARPNESSES[view], _RIDGES))[best]
    features, held_out = _seen(view, ramps, given.x), np.empty(given.targets.shape)
    for is_held, own in zip(masks, parts, strict=True):
        held_out[is_held] = own[best].apply(features[is_held])
    return Choice(metrics.pooled(found, features) * sharpness**0.5, ridge, held_out)


def _blend(given: Examples, choices: Mapping[str, Choice]) -> np.ndarray:
    """The shares, adding up to 1, with the least held-out squared error."""
    roots = np.sqrt(given.weights)[:, None]
    misses = np.array([((c.held_out - given.targets) * roots).ravel() for c in choices.values()])
    misses /= np.linalg.norm(misses, axis=1).min() or 1.0
    # The sum of the shares is one more equation. Its weight changes only the solution's length.
    equations = np.column_stack([misses, np.ones(len(misses))]).T
    shares = scipy.optimize.nnls(equations, np.eye(1, len(equations), len(equations) - 1)[0])[0]
    shares[shares < _LEAST_SHARE * shares.sum()] = 0  # not worth the time of its fit
    return shares / shares.sum()


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that cross-validation on a sample has settled."""

    ramps: Ramps
    choices: dict[str, Choice]
    shares: dict[str, float]

    @classmethod
    def from_folds(
        cls,
        given: Examples,
        folds: np.ndarray,
        generator: np.random.Generator,
        after_view: Callable[[], None],
    ) -> "Plan":
        ramps, choices = Ramps.of(given.x), dict[str, Choice]()
        for view in SHARPNESSES:
            earlier = choices["plain"].held_out if choices else None
            choices[view] = _choose(view, ramps, given, folds, earlier, generator)
            after_view()
        return cls(ramps, choices, dict(zip(choices, _blend(given, choices), strict=True)))

    @property
    def held_out(self) -> np.ndarray:
        return np.sum([self.shares[v] * c.held_out for v, c in self.choices.items()], axis=0)

    def fit(self, given: Examples, everything: Examples, generator: np.random.Generator) -> Scorer:
        """Fit on `everything`, of which `given` is the sample that the plan was made on."""
        scores = self.held_out
        if len(everything.x) > len(given.x):
            rough = self._fit(given, scores, _CENTERS_IN_FOLDS, generator)
            scores = rough.apply_in_chunks(everything.x)
        return self._fit(everything, scores, _CENTERS, generator)

    def _fit(
        self, given: Examples, scores: np.ndarray, count: int, generator: np.random.Generator
    ) -> Scorer:
        picked = {view: _pick_centers(given, scores, count, generator) for view in self.choices}
        parts = side_by_side(lambda view: self._fit_part(view, given, picked[view]), list(picked))
        return Scorer(self.ramps, dict(zip(picked, parts, strict=True)))

    def _fit_part(self, view: str, given: Examples, picked: np.ndarray) -> Part:
        metric, ridge, _ = self.choices[view]
        centers = metrics.apply(metric, _seen(view, self.ramps, picked))
        if not self.shares[view]:  # kept as zeros, so that a layer's shapes do not depend on luck
            kernel = np.zeros((len(centers), given.targets.shape[1]), np.float32)
            return Part(metric, 0 * centers, kernel, kernel[0])

        def on_chunk(rows: slice) -> radial.Sums:
            x, targets, weights = given.take(rows)
            points = metrics.apply(metric, _seen(view, self.ramps, x))
            values = radial.units(radial.squared_distances(points, centers))
            return radial.Sums.of(values, targets, weights)

        sums = radial.Sums.total(side_by_side(on_chunk, _chunks(given.x)))
        (solution,) = radial.ridge_solutions(sums, centers, [ridge])
        return Part(metric, centers, *solution).rescaled(self.shares[view])

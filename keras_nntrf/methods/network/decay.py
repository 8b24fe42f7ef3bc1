"""Choosing the weight decay on held-out rows.

The usual constant stays unless another is clearly better. The choice depends on the rows and the
network alone, so every seed, order of the rows and number of iterations gets the same decay.
"""

import dataclasses
import enum
import math

import numpy as np

from keras_nntrf.backend.parallel import side_by_side
from keras_nntrf.compat import editions
from keras_nntrf.data import sampling
from keras_nntrf.data.table import Features, Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.network.reduction import Reduction
from keras_nntrf.methods.network.training import Problem, TrainingSettings
from keras_nntrf.validation import calibration, neighbors

_LADDER = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
_FIRST_STEPS = (-3, 1, 2)  # along the ladder, from the usual decay
_CLEAR = 2.0  # standard errors
_ROWS, _ROWS_PER_CLASS, _MAX_ROWS = 2000, 40, 10_000
_MANY_WORDS = 1000
_NUM_FOLDS, _ENOUGH_HELD_OUT = 3, 400
# In rows x parameters x iterations for one decay: a few milliseconds, and a fraction of a second.
_WORK_TO_SCREEN, _WORK_TO_SETTLE = 3e7, 3e8


class Use(enum.Enum):
    """What the network is trained for, and so what is judged."""

    PREDICTION = enum.auto()
    HIDDEN_LAYER = enum.auto()
    DIRECTIONS = enum.auto()
    SENSITIVITY = enum.auto()  # whose threshold is set for the usual decay


def choose_decay(problem: Problem, decay: float | str, use: Use) -> float:
    """`decay` itself, unless it is "auto"."""
    if not isinstance(decay, str):
        return decay
    usual, targets = 0.3 if use is Use.DIRECTIONS else 1.0, problem.rows.layout.targets
    if editions.is_first() or targets is None or use is Use.SENSITIVITY:
        return usual
    count = int(np.clip(_ROWS_PER_CLASS * targets.width, _ROWS, _MAX_ROWS))
    sample = sampling.shuffled_sample(problem.rows, count, seed=0)
    if len(sample) < 5 * _NUM_FOLDS:
        return usual
    return problem.rows.team.first(lambda: _search(_Trials(problem, sample, use), usual))


def _search(trials: "_Trials", usual: float) -> float:
    """Screen a few decays quickly. If one is clearly better, climb on from it with more care."""
    start = _LADDER.index(usual)
    places = [start, *(start + step for step in _FIRST_STEPS)]
    screened = trials.losses(places, _WORK_TO_SCREEN, min_iterations=30)
    is_promising = any(trials.gain(screened[p], screened[start]).exceeds(_CLEAR) for p in places)
    # A short training does not show a pattern that is found late, or numbers that overfit late.
    has_learned = trials.gain(screened[start], trials.losses_of_mean()).exceeds(_CLEAR)
    if has_learned and not is_promising and not trials.are_numeric:
        return usual
    losses = {} if has_learned else trials.losses(places, _WORK_TO_SETTLE, min_iterations=100)
    best = trials.best(losses or screened)
    while untried := {start, best - 1, best, best + 1} & set(range(len(_LADDER))) - set(losses):
        losses |= trials.losses(sorted(untried), _WORK_TO_SETTLE, min_iterations=100)
        best = trials.best(losses)
    return _LADDER[best] if trials.gain(losses[best], losses[start]).exceeds(_CLEAR) else usual


class _Trials:
    """Trainings on folds of a sample."""

    def __init__(self, problem: Problem, sample: Table, use: Use) -> None:
        if sample.features.is_sparse and sample.x.shape[1] > _MANY_WORDS:  # most are not in it
            used = np.union1d(sample.x.indices, [0])
            sample = dataclasses.replace(sample, inputs=Features(sample.x[:, used]))
        sample = dataclasses.replace(
            sample, targets=calibration.comparable(sample.y, sample.weights)
        )
        whole = Problem.supervised(sample, problem.network.widths[1], problem.scaling.standardize)
        folds = sampling.fold_numbers(sample, _NUM_FOLDS)
        self.are_numeric = isinstance(sample.y, Numbers)
        enough = len(sample) if self.are_numeric else _ENOUGH_HELD_OUT  # their errors vary more
        needed = min(_NUM_FOLDS, math.ceil(enough * _NUM_FOLDS / len(sample)))
        self._folds = [
            (
                Problem.of(whole.network, sample.take(folds != fold), whole.units),
                sample.take(folds == fold),
            )
            for fold in range(needed)
        ]
        self._weights = np.concatenate([held.weights for _, held in self._folds])
        self._work = whole.network.num_parameters * sum(len(p.rows.layout) for p, _ in self._folds)
        self._use = use

    def losses(self, places: list[int], work: float, min_iterations: int) -> dict[int, np.ndarray]:
        """The held-out rows' losses for these places on the ladder. Small data affords restarts."""
        iterations = int(np.clip(work / self._work, min_iterations, 100))
        restarts = int(np.clip(work / self._work / iterations, 1, 5))

        def at(place: int) -> np.ndarray:
            # The loss is a sum over the rows, of which a fold trains on only a part.
            decay = _LADDER[place] * (1 - 1 / _NUM_FOLDS)
            given = TrainingSettings(iterations, restarts, decay, seed=0)
            return np.concatenate([self._judge(*fold, given) for fold in self._folds])

        return dict(zip(places, side_by_side(at, places), strict=True))

    def losses_of_mean(self) -> np.ndarray:
        """The same for predicting the mean target in every row."""
        losses = []
        for _, held in self._folds:
            mean = np.average(held.y.matrix(), axis=0, weights=held.weights)
            losses.append(calibration.squared_errors(held.y, mean))
        return np.concatenate(losses)

    def _judge(self, problem: Problem, held: Table, given: TrainingSettings) -> np.ndarray:
        reduction, train = Reduction(problem, given), problem.rows.layout
        if self._use is Use.PREDICTION:
            return calibration.squared_errors(held.y, reduction.predict(given.iterations, held.x))
        share = 0.999 if self._use is Use.DIRECTIONS else None
        transformation = reduction.transformation(given.iterations, share)
        rows_per_class = len(train) // len(np.unique(train.y.strata()))
        k = int(np.clip(rows_per_class // 2, 1, 5))
        found = neighbors.nearest(transformation.apply(train.x), transformation.apply(held.x), k)
        (votes,) = neighbors.votes(train.y, train.weights, found, [k])
        return calibration.squared_errors(held.y, votes)

    def gain(self, losses: np.ndarray, over: np.ndarray) -> calibration.Gain:
        return calibration.Gain.of(losses, over, self._weights)

    def best(self, losses: dict[int, np.ndarray]) -> int:
        return min(losses, key=lambda place: self._weights @ losses[place])

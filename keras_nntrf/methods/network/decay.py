"""Judging a network on held-out rows: to choose `decay="auto"`, and to notice mere memorising.

The usual constant stays unless another value is clearly better. A few values are first screened
with short trainings on folds of a sample. Only if that is promising does the search climb along a
ladder of values with longer ones. The choice depends on the rows and the network alone, so every
seed, order of the rows and number of iterations gets the same decay.
"""

import enum
import math

import numpy as np

from keras_nntrf.backend.parallel import thread_map
from keras_nntrf.data import sampling
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.network.architecture import Scalings
from keras_nntrf.methods.network.reduction import Reduction
from keras_nntrf.methods.network.training import LEAST_EXPLAINED, Problem, TrainingSettings
from keras_nntrf.validation import scores, votes
from keras_nntrf.validation.inner_folds import InnerFolds

_LADDER = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
_FIRST_STEPS = (-3, 1, 2)  # along the ladder, from the usual decay
_CLEAR = 2.0  # standard errors
_ROWS, _ROWS_PER_CLASS, _MAX_ROWS = 2000, 40, 10_000
_FEWEST_ROWS = 15
_ROWS_PER_WEIGHT = 2  # with more, a network cannot learn its rows by heart
_BEYOND_CHANCE = 2.5  # standard errors
_MANY_WORDS = 1000
_MAX_DENSE_CELLS = 500_000
_COLLAPSED = 1e-3  # a network whose weights are all below this has been decayed to nothing
_DISQUALIFYING = 1e3  # as an error, for targets that lie near 0 and 1
_NUM_FOLDS, _ENOUGH_HELD_OUT = 3, 400
# In rows x parameters x iterations for one decay: a few milliseconds, and a fraction of a second.
_WORK_TO_SCREEN, _WORK_TO_SETTLE = 3e7, 3e8


class DecayObjective(enum.Enum):
    """What the network is trained for, and so what is judged."""

    PREDICTION = enum.auto()
    HIDDEN_LAYER = enum.auto()
    DIRECTIONS = enum.auto()
    SENSITIVITY = enum.auto()  # whose threshold is set for the usual decay


def choose_decay(problem: Problem, decay: float | str, objective: DecayObjective) -> float:
    """`decay` itself, unless it is "auto"."""
    if not isinstance(decay, str):
        return decay
    usual = 0.3 if objective is DecayObjective.DIRECTIONS else 1.0
    if objective is DecayObjective.SENSITIVITY or problem.rows.prototype.targets is None:
        return usual
    sample = _sample(problem)
    if len(sample) < _FEWEST_ROWS:
        return usual

    def search() -> float:
        trials = _Trials(problem, sample, objective)
        return _search(trials, usual) if len(trials.folds) else usual

    return problem.rows.team.first(search)


def has_only_memorized(problem: Problem, given: TrainingSettings) -> bool:
    """Whether a network that is large for its rows predicts held-out ones no better than chance."""
    rows, capacity = problem.rows, _ROWS_PER_WEIGHT * problem.network.num_parameters
    groups = rows.relations.groups if isinstance(rows, Table) else None
    is_large = (rows.summary.num_rows if groups is None else len(np.unique(groups))) <= capacity
    if not is_large or len(sample := _sample(problem)) < _FEWEST_ROWS:
        return False

    def is_chance() -> bool:
        trials = _Trials(problem, sample, DecayObjective.PREDICTION, holds_out_all=True)
        # A short training usually shows a real pattern, and saves the full one.
        attempts = (given._replace(iterations=min(given.iterations, 20), restarts=1), given)
        found = (trials.predictions(attempt._replace(seed=0)) for attempt in attempts)
        return bool(len(trials.folds)) and all(
            trials.folds.significance(p) < _BEYOND_CHANCE for p in found
        )

    return rows.team.first(is_chance)


def _sample(problem: Problem) -> Table:
    count = int(np.clip(_ROWS_PER_CLASS * problem.rows.prototype.y.width, _ROWS, _MAX_ROWS))
    return sampling.sample_rows(problem.rows, count, seed=0)


def _search(trials: "_Trials", usual: float) -> float:
    """Screen a few decays quickly. If one is clearly better, climb on from it with more care."""
    start = _LADDER.index(usual)
    places = [start, *(start + step for step in _FIRST_STEPS)]
    screened = trials.losses(places, _WORK_TO_SCREEN, min_iterations=30)
    gains = (trials.folds.gain(screened[place], screened[start]) for place in places)
    is_promising = any(gain.exceeds(_CLEAR) for gain in gains)
    # Short trainings can miss a pattern that is found late, and numeric targets overfit late.
    has_learned = trials.folds.gain(screened[start], trials.folds.losses_of_mean()).exceeds(_CLEAR)
    if has_learned and not is_promising and not trials.are_numeric:
        return usual
    losses = {} if has_learned else trials.losses(places, _WORK_TO_SETTLE, min_iterations=100)
    best = trials.best(losses or screened)
    while untried := {start, best - 1, best, best + 1} & set(range(len(_LADDER))) - set(losses):
        losses |= trials.losses(sorted(untried), _WORK_TO_SETTLE, min_iterations=100)
        best = trials.best(losses)
    if not trials.folds.gain(losses[best], losses[start]).exceeds(_CLEAR):
        return usual
    carries_over = trials.folds.gain(losses[best], trials.folds.losses_of_mean()).exceeds(_CLEAR)
    if not carries_over and trials.folds.repeats.familiarity:
        return usual  # a larger one would only erase what is known of the repeated rows
    # Rounding can swap values that score alike, so of those the nearest to the usual is taken.
    alike = [p for p in losses if not trials.folds.gain(losses[best], losses[p]).exceeds(1)]
    return _LADDER[min(alike, key=lambda place: (abs(place - start), -place))]


class _Trials:
    """Trainings with different decays on the folds of a sample."""

    def __init__(
        self,
        problem: Problem,
        sample: Table,
        objective: DecayObjective,
        holds_out_all: bool = False,
    ) -> None:
        if sample.is_sparse and sample.x.shape[1] > _MANY_WORDS:  # most do not occur in the sample
            sample = sample.with_inputs(sample.x[:, np.union1d(sample.x.indices, [0])])
        sample = sample.replace(targets=scores.standardized_targets(sample.y, sample.weights))
        whole = Problem.supervised(sample, problem.network.widths[1], problem.scaling.standardize)
        scalings = whole.scalings
        can_be_dense = not sample.is_sparse or math.prod(sample.x.shape) <= _MAX_DENSE_CELLS
        if can_be_dense:
            # The same rows must train to the same bits, whether they came dense or sparse.
            sample = sample.replace(x=sample.x.toarray()) if sample.is_sparse else sample
            sample = sample.map_inputs(lambda x: whole.scaling.apply(x).astype(np.float32))
            unchanged = Scaling(np.zeros(sample.x.shape[1]), whole.scaling.varies.astype(float))
            scalings = Scalings(unchanged, scalings.outputs)
        self.are_numeric, self._objective = isinstance(sample.y, Numbers), objective
        # The errors of numeric targets vary more, so all their rows are held out in turn.
        self.folds = InnerFolds(
            sample, _NUM_FOLDS, None if self.are_numeric or holds_out_all else _ENOUGH_HELD_OUT
        )
        sides = list(map(self.folds.sides, range(len(self.folds))))
        self._sides = [(Problem.of(whole.network, train, scalings), held) for train, held in sides]
        self._work = whole.network.num_parameters * sum(len(train) for train, _ in sides)

    def losses(self, places: list[int], work: float, min_iterations: int) -> dict[int, np.ndarray]:
        """The held-out rows' losses for these places on the ladder. Small data affords restarts."""
        iterations = int(np.clip(work / self._work, min_iterations, 100))
        restarts = int(np.clip(work / self._work / iterations, 1, 5))

        def at(place: int) -> np.ndarray:
            given = TrainingSettings(iterations, restarts, _LADDER[place], seed=0)
            return self.folds.losses(self.predictions(given))

        return dict(zip(places, thread_map(at, places), strict=True))

    def predictions(self, given: TrainingSettings) -> np.ndarray:
        """For the rows of `folds.held`."""
        # The loss is a sum over the rows, of which a fold trains on only a part.
        num_folds = self.folds.sample.relations.num_folds or _NUM_FOLDS
        given = given._replace(decay=float(given.decay) * (1 - 1 / num_folds))
        return self.folds.joined(self._predict(*sides, given) for sides in self._sides)

    def _predict(self, problem: Problem, held: Table, given: TrainingSettings) -> np.ndarray:
        reduction, train = Reduction(problem, given), problem.rows.prototype
        if self._objective is DecayObjective.PREDICTION:
            return reduction.predict(given.iterations, held.x)
        # KNN ignores scale, so it would judge a collapsed network by what rounding has left of it.
        hidden = reduction.networks(given.iterations)[0][0]
        is_idle = float(given.decay) > 1 and reduction.training.explained_share() < LEAST_EXPLAINED
        if is_idle or np.abs(hidden.kernel).max() < _COLLAPSED:
            # It counts as predicting the mean, which a smaller decay must then beat. A decay above
            # the usual ones must never win that way, since it would leave the layer nothing.
            mean = train.y.mean(train.weights)
            return mean if float(given.decay) <= 1 else mean + _DISQUALIFYING
        share = 0.999 if self._objective is DecayObjective.DIRECTIONS else None
        reduce = reduction.transformation(given.iterations, share).apply
        rows_per_class = len(train) // len(np.unique(train.y.strata()))
        k = int(np.clip(rows_per_class // 2, 1, 5))
        reduced = train.with_inputs(reduce(train.x))
        return next(votes.knn_predictions(reduced, reduce(held.x), [k]))

    def best(self, losses: dict[int, np.ndarray]) -> int:
        return min(losses, key=lambda place: self.folds.held.weights @ losses[place])

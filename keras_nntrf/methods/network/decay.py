"""Cross-validation of a network, to choose `decay="auto"` and to detect mere memorising.

The usual decay stays unless another value is clearly better. A few values are first screened
with short trainings on folds of a sample. Only if that is promising does the search climb along a
ladder of values with longer ones. The choice depends on the rows and the network alone, so every
seed, order of the rows and number of iterations gets the same decay.
"""

import dataclasses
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
from keras_nntrf.validation.significance import significance

_LADDER = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)


@dataclasses.dataclass(frozen=True)
class DecaySettings:
    """The constants of the search for a weight decay.

    Attributes:
        ladder: The decays to choose from.
        first_steps: The decays to screen, as steps along the ladder from the usual one.
        clear_gain: The standard errors by which another decay must be better.
        num_rows, rows_per_class, most_rows: The sample's least, per-class and greatest size.
        fewest_rows: The fewest distinct rows for a search. Fewer get the usual decay.
        rows_per_weight: The rows per parameter above which a network cannot memorise.
        beyond_chance: The standard errors from which held-out predictions are better than chance.
        many_words: The sparse width above which columns that the sample lacks are left out.
        most_dense_cells: A sparse sample of up to this size is made dense.
        collapsed: A network whose weights are all below this has been decayed to nothing.
        disqualifying: An error that rules a decay out, for targets that lie near 0 and 1.
        num_folds, enough_held_out: The folds, and the held-out rows after which to use no more.
        work_to_screen, work_to_settle: The rows times parameters times iterations for one decay,
            which take a few milliseconds and a fraction of a second.
    """

    ladder: tuple[float, ...] = _LADDER
    first_steps: tuple[int, ...] = (-3, 1, 2)
    clear_gain: float = 2.0
    num_rows: int = 2000
    rows_per_class: int = 40
    most_rows: int = 10_000
    fewest_rows: int = 15
    rows_per_weight: int = 2
    beyond_chance: float = 2.5
    many_words: int = 1000
    most_dense_cells: int = 500_000
    collapsed: float = 1e-3
    disqualifying: float = 1e3
    num_folds: int = 3
    enough_held_out: int = 400
    work_to_screen: float = 3e7
    work_to_settle: float = 3e8


SETTINGS = DecaySettings()


class DecayObjective(enum.Enum):
    """What a trained network will be used for, which decides how weight decays are scored."""

    PREDICTION = enum.auto()
    HIDDEN_LAYER = enum.auto()
    DIRECTIONS = enum.auto()
    SENSITIVITY = enum.auto()  # never searched: the selector's threshold assumes the usual decay


def choose_decay(problem: Problem, decay: float | str, objective: DecayObjective) -> float:
    """Return the weight decay `decay` if it is a number, or cross-validate one if it is "auto"."""
    if not isinstance(decay, str):
        return decay
    usual = 0.3 if objective is DecayObjective.DIRECTIONS else 1.0
    if objective is DecayObjective.SENSITIVITY or problem.rows.prototype.targets is None:
        return usual
    sample = _sample(problem)
    if len(sample) < SETTINGS.fewest_rows:
        return usual

    def search() -> float:
        trials = _Trials(problem, sample, objective)
        return _search(trials, usual) if len(trials.folds) else usual

    return problem.rows.team.first(search)


def has_only_memorized(problem: Problem, given: TrainingSettings) -> bool:
    """Tell whether a network is large for its rows and no better than chance on held-out ones."""
    rows, capacity = problem.rows, SETTINGS.rows_per_weight * problem.network.num_parameters
    groups = rows.relations.groups if isinstance(rows, Table) else None
    is_large = (rows.summary.num_rows if groups is None else len(np.unique(groups))) <= capacity
    if not is_large or len(sample := _sample(problem)) < SETTINGS.fewest_rows:
        return False

    def is_chance() -> bool:
        trials = _Trials(problem, sample, DecayObjective.PREDICTION, holds_out_all=True)
        # A short training usually shows a real pattern, and saves the full one.
        attempts = (given._replace(iterations=min(given.iterations, 20), restarts=1), given)
        found = (trials.predictions(attempt._replace(seed=0)) for attempt in attempts)
        return bool(len(trials.folds)) and all(
            significance(trials.folds, p) < SETTINGS.beyond_chance for p in found
        )

    return rows.team.first(is_chance)


def _sample(problem: Problem) -> Table:
    wanted = SETTINGS.rows_per_class * problem.rows.prototype.y.width
    count = int(np.clip(wanted, SETTINGS.num_rows, SETTINGS.most_rows))
    return sampling.sample_rows(problem.rows, count, seed=0)


def _search(trials: "_Trials", usual: float) -> float:
    """Return the best weight decay, by short trainings and then longer ones if they may pay."""

    def beats(own: np.ndarray, other: np.ndarray) -> bool:
        return trials.folds.gain(own, other).exceeds(SETTINGS.clear_gain)

    def settled(places: list[int]) -> dict[int, np.ndarray]:
        return trials.losses(places, SETTINGS.work_to_settle, min_iterations=100)

    start, ladder = SETTINGS.ladder.index(usual), set(range(len(SETTINGS.ladder)))
    places = [start, *(start + step for step in SETTINGS.first_steps)]
    screened = trials.losses(places, SETTINGS.work_to_screen, min_iterations=30)
    is_promising = any(beats(screened[place], screened[start]) for place in places)
    # Short trainings can miss a pattern that is found late, and numeric targets overfit late.
    has_learned = beats(screened[start], trials.folds.losses_of_mean())
    if has_learned and not is_promising and not trials.are_numeric:
        return usual
    losses = {} if has_learned else settled(places)
    best = trials.best(losses or screened)
    while untried := {start, best - 1, best, best + 1} & (ladder - set(losses)):
        losses |= settled(sorted(untried))
        best = trials.best(losses)
    if not beats(losses[best], losses[start]):
        return usual
    carries_over = beats(losses[best], trials.folds.losses_of_mean())
    if not carries_over and trials.folds.equal_rows.familiarity:
        return usual  # a larger one would only erase what is known of the repeated rows
    # Rounding can swap values that score alike, so take the one nearest to the usual.
    alike = [p for p in losses if not trials.folds.gain(losses[best], losses[p]).exceeds(1)]
    return SETTINGS.ladder[min(alike, key=lambda place: (abs(place - start), -place))]


class _Trials:
    """A network's trainings with different weight decays, on the folds of a sample."""

    def __init__(
        self,
        problem: Problem,
        sample: Table,
        objective: DecayObjective,
        holds_out_all: bool = False,
    ) -> None:
        if sample.is_sparse and sample.x.shape[1] > SETTINGS.many_words:
            # Most words do not occur in the sample.
            sample = sample.with_inputs(sample.x[:, np.union1d(sample.x.indices, [0])])
        sample = sample.replace(targets=scores.standardized_targets(sample.y, sample.weights))
        whole = Problem.supervised(sample, problem.network.widths[1], problem.scaling.standardize)
        scalings = whole.scalings
        if not sample.is_sparse or math.prod(sample.x.shape) <= SETTINGS.most_dense_cells:
            # The same rows must train to the same bits, whether they came dense or sparse.
            sample = sample.map_inputs(lambda x: x.toarray()) if sample.is_sparse else sample
            sample = sample.map_inputs(lambda x: whole.scaling.apply(x).astype(np.float32))
            unchanged = Scaling(np.zeros(sample.x.shape[1]), whole.scaling.varies.astype(float))
            scalings = Scalings(unchanged, scalings.outputs)
        self.are_numeric, self._objective = isinstance(sample.y, Numbers), objective
        # The errors of numeric targets vary more, so all their rows are held out in turn.
        enough = None if self.are_numeric or holds_out_all else SETTINGS.enough_held_out
        self.folds = InnerFolds(sample, SETTINGS.num_folds, enough)
        sides = list(map(self.folds.sides, range(len(self.folds))))
        self._sides = [(Problem.of(whole.network, train, scalings), held) for train, held in sides]
        self._work = whole.network.num_parameters * sum(len(train) for train, _ in sides)

    def losses(self, places: list[int], work: float, min_iterations: int) -> dict[int, np.ndarray]:
        """Return held-out rows' losses for each weight decay, by its index in `SETTINGS.ladder`."""
        iterations = int(np.clip(work / self._work, min_iterations, 100))
        restarts = int(np.clip(work / self._work / iterations, 1, 5))

        def at(place: int) -> np.ndarray:
            given = TrainingSettings(iterations, restarts, SETTINGS.ladder[place], seed=0)
            return self.folds.losses(self.predictions(given))

        return dict(zip(places, thread_map(at, places), strict=True))

    def predictions(self, given: TrainingSettings) -> np.ndarray:
        """Train a network on each fold with the `given` settings, and predict the held-out rows."""
        # The loss is a sum over the rows, of which a fold trains on only a part.
        num_folds = self.folds.sample.relations.num_folds or SETTINGS.num_folds
        given = given._replace(decay=float(given.decay) * (1 - 1 / num_folds))
        return self.folds.joined(self._predict(*sides, given) for sides in self._sides)

    def _predict(self, problem: Problem, held: Table, given: TrainingSettings) -> np.ndarray:
        reduction, train = Reduction(problem, given), problem.rows.prototype
        if self._objective is DecayObjective.PREDICTION:
            return reduction.predict(given.iterations, held.x)
        # KNN ignores scale, so it would judge a collapsed network by what rounding has left of it.
        hidden = reduction.networks(given.iterations)[0][0]
        is_idle = float(given.decay) > 1 and reduction.training.explained_share() < LEAST_EXPLAINED
        if is_idle or np.abs(hidden.kernel).max() < SETTINGS.collapsed:
            # It counts as predicting the mean, which a smaller decay must then beat. A decay above
            # the usual ones must never win that way, since it would leave the layer nothing.
            mean = train.y.mean(train.weights)
            return mean if float(given.decay) <= 1 else mean + SETTINGS.disqualifying
        share = 0.999 if self._objective is DecayObjective.DIRECTIONS else None
        reduce = reduction.transformation(given.iterations, share).apply
        rows_per_class = len(train) // len(np.unique(train.y.strata()))
        k = int(np.clip(rows_per_class // 2, 1, 5))
        reduced = train.with_inputs(reduce(train.x))
        return next(votes.knn_predictions(reduced, reduce(held.x), [k]))

    def best(self, losses: dict[int, np.ndarray]) -> int:
        return min(losses, key=lambda place: self.folds.held.weights @ losses[place])

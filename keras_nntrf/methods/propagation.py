"""Pseudo-labels for unlabelled rows, and a test of whether they help.

Labels spread over a nearest-neighbour graph by Poisson learning (Calder, Cook, Thorpe and Slepčev,
2020), which stays sharp with few labels. A logistic regression is blended in, for classes that are
no clusters. A second round adds the discriminant axes of the first round's guesses to the graph.
On a small graph, many steps on the graph alone are tried too, for classes such as rings.

Few labels cannot show whether the graph suits the classes, so its probabilities are scaled to the
class shares of a supervised fit, and averaged with that fit's. The guesses are dropped only if
held-out labelled rows clearly speak against them.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

from keras_nntrf import backend
from keras_nntrf.backend import sparse
from keras_nntrf.backend.chunking import map_chunks
from keras_nntrf.backend.warning import ignoring_library_warnings, quietly, warn
from keras_nntrf.data import sampling, sources
from keras_nntrf.data.relations import TRAINING, Relations, Upstream
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Targets
from keras_nntrf.methods import knn
from keras_nntrf.methods.kernel.predictor import PredictorFit, fit_predictor, prepare
from keras_nntrf.methods.kernel.settings import KernelSettings
from keras_nntrf.methods.map.layout import Predicted, lay_out
from keras_nntrf.methods.principal_axes import axes_by_products, discriminant_axes
from keras_nntrf.validation import calibration, scores
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import find_neighbors
from keras_nntrf.validation.significance import significance
from keras_nntrf.validation.votes import tallies


@dataclasses.dataclass(frozen=True)
class PropagationSettings:
    """The constants of label propagation.

    Attributes:
        most_unlabeled, most_labeled: The most rows of each kind in the graph.
        most_axes, num_neighbors: The graph's principal axes, and its neighbours per row.
        num_steps, num_long_steps: The steps of Poisson learning, usually and on the graph alone.
        most_work_per_long_step: The edges times classes up to which the graph alone is tried.
        clear_gain: The standard errors by which the graph alone must be better.
        logistic_share: The weight of the logistic regression beside the graph.
        most_columns_alone: The width above which the supervised fit gets principal components.
        fewest_to_judge: The labelled rows that a usual class needs for the guesses to be scored.
        least_significance: The normal deviate by which the guesses must then beat chance.
        clear_loss: The standard errors by which the guesses may trail the supervised fit.
        scaling_rounds: The rounds of Sinkhorn scaling to the supervised fit's class shares.
        num_outputs: The most outputs of the supervised fit's map.
        farthest: The clip on unlabelled rows in the supervised fit, in standard deviations.
    """

    most_unlabeled: int = 20_000
    most_labeled: int = 5000
    most_axes: int = 50
    num_neighbors: int = 10
    num_steps: int = 30
    num_long_steps: int = 400
    most_work_per_long_step: int = 10**6
    clear_gain: float = 1.5
    logistic_share: float = 0.5
    most_columns_alone: int = 1000
    fewest_to_judge: int = 3
    least_significance: float = 2.0
    clear_loss: float = 2.0
    scaling_rounds: int = 30
    num_outputs: int = 10
    farthest: float = 100.0


SETTINGS = PropagationSettings()


class Guesses(NamedTuple):
    rows: Table  # the labelled rows, and then the guessed ones
    held: Table  # labelled rows that were held out
    probabilities: np.ndarray  # out-of-fold, for `held`

    @property
    def held_out_score(self) -> float:
        scoring = scores.Scoring.for_task(None, "classification")
        return scoring.of_predictions(self.held.y, self.probabilities, self.held.weights)


def guess_labels(labeled: Table, unlabeled: Table) -> Guesses | None:
    """Guess the unlabelled rows' classes. Warn and return None if the guesses would not help."""
    found = _guesses_or_objection(labeled, unlabeled)
    if isinstance(found, Guesses):
        return found
    warn(f"The `unlabeled` rows are not used, since {found}.")
    return None


def _guesses_or_objection(labeled: Table, unlabeled: Table) -> Guesses | str:
    if not isinstance(labeled.y, Classes):
        return "they can help only with classes"
    labeled = labeled.without_absent_classes()
    sample = sampling.sample_rows(labeled, SETTINGS.most_labeled, seed=0, keep_shares=True)
    sample = sample.replace(upstream=None)
    points = _points(sample.with_inputs(sources.join([(sample.x,), (unlabeled.x,)])[0]))
    graph = _graph(points)
    folds = InnerFolds(sample, KernelSettings.num_folds)
    folds.require_some()
    held_out = _held_out_scores(folds, lambda known: _scores(graph, points, known, sample.y))
    follows_graph = False
    if graph.nnz * sample.y.width <= SETTINGS.most_work_per_long_step:
        far = _held_out_scores(folds, lambda known: _far_scores(graph, known, sample.y))
        follows_graph = _gain(folds, far, over=held_out).exceeds(SETTINGS.clear_gain)
        held_out = far if follows_graph else held_out
    can_judge = np.median(sample.class_sizes) >= SETTINGS.fewest_to_judge
    # The scores take the classes to be equally common. This puts in the shares of the labels.
    fitted = calibration.calibrate([held_out], folds.held, start=[1.0])
    probabilities = fitted.probabilities([held_out], "classification")
    if can_judge and significance(folds, held_out) < SETTINGS.least_significance:
        return "guessed labels are no better than chance on held-out labelled rows"
    alone = _fit_without_guesses(folds, unlabeled, points)
    if can_judge and _gain(folds, alone.held_out, over=probabilities).exceeds(SETTINGS.clear_loss):
        return "the labelled rows alone do better on held-out labelled rows"

    known = np.arange(len(sample))
    if follows_graph:
        found = _far_scores(graph, known, sample.y)[len(sample) :]
    else:
        first = _scores(graph, points, known, sample.y).argmax(axis=1)
        axes = discriminant_axes(points, first, shrinkage=0.3)[0][:, : sample.y.width - 1]
        graph = _graph(np.hstack([_unit_spread(points @ axes), _unit_spread(points)]))
        found = _scores(graph, points, known, sample.y)[len(sample) :]
    by_graph = scipy.special.softmax(max(fitted.slopes.mean(), 1.0) * found, axis=1)
    by_graph = _with_shares(by_graph, alone.unlabeled.mean(axis=0))
    guessed = (by_graph + alone.unlabeled).argmax(axis=1)
    held_out = (probabilities + alone.held_out) / 2
    return Guesses(_joined(labeled, unlabeled, guessed), folds.held, held_out)


def _with_shares(probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Scale probabilities, `(rows, classes)`, until their means are `shares` (Sinkhorn)."""
    for _ in range(SETTINGS.scaling_rounds):
        probabilities = probabilities * shares / (probabilities.mean(axis=0) + 1e-300)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    return probabilities


def _held_out_scores(
    folds: InnerFolds, scores_given: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    return np.concatenate([scores_given(train)[held] for train, held in folds.splits])


def _gain(folds: InnerFolds, found: np.ndarray, over: np.ndarray) -> scores.Gain:
    """Return the gain in accuracy of the held-out scores `found` over the scores `over`."""
    return folds.gain(scores.mistakes(folds.held.y, found), scores.mistakes(folds.held.y, over))


def _points(table: Table) -> np.ndarray:
    """Scale and project rows to the space of label propagation's nearest-neighbour graph."""
    table = Table(table.x, None, np.ones(table.x.shape[0]), encoded=table.encoded)
    with quietly():  # the fit itself will warn
        scaling = Scaling.for_network(table)
    x, num_columns = scaling.apply(table.x), table.x.shape[1]
    if not sparse.is_sparse(table.x) and scaling.shares_a_unit(table.summary.columns):
        x *= scaling.scale / scaling.pooled_scale
    elif not sparse.is_sparse(table.x):
        x = 3 * np.tanh(x / 3)  # so that no outlier takes an axis
    if sparse.is_sparse(table.x) or num_columns > SETTINGS.most_axes:
        x = x @ axes_by_products(x, num_columns, SETTINGS.most_axes, rounds=3)
    if table.is_sparse_by_nature:  # the lengths of texts must not decide which are neighbours
        x *= 5 / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-12)
    return x


def _unit_spread(points: np.ndarray) -> np.ndarray:
    return points / (np.sqrt(points.var(axis=0).sum()) or 1.0)


def _graph(points: np.ndarray) -> scipy.sparse.csr_array:
    """Build a symmetric KNN graph with Gaussian weights, scaled by each row's last neighbour."""
    count = min(SETTINGS.num_neighbors + 1, len(points))
    positions, squares = (part[:, 1:] for part in find_neighbors(points, points, count))
    weights = np.exp(-4 * squares / (squares[:, -1:] + 1e-12))
    starts = np.arange(len(points) + 1) * (count - 1)
    graph = scipy.sparse.csr_array((weights.ravel(), positions.ravel(), starts), (len(points),) * 2)
    return (graph + graph.T) / 2


def _potentials(
    graph: scipy.sparse.csr_array, known: np.ndarray, labels: Targets, steps: int
) -> np.ndarray:
    """Run Poisson learning: each label is a source for its class and a sink for the others."""
    given, degrees = labels.take(known), graph.sum(axis=1)[:, None]
    sizes = np.bincount(given.values, minlength=labels.width)
    centered = given.matrix() - (sizes > 0) / (sizes > 0).sum()
    sources_and_sinks = np.zeros((graph.shape[0], labels.width))
    sources_and_sinks[known] = centered / sizes[given.values, None]
    potentials = np.zeros_like(sources_and_sinks)
    for _ in range(steps):
        potentials = (sources_and_sinks + graph @ potentials) / degrees
    return _in_deviations(potentials)


def _in_deviations(values: np.ndarray) -> np.ndarray:
    return values / (values.std() or 1.0)


def _far_scores(graph: scipy.sparse.csr_array, known: np.ndarray, labels: Targets) -> np.ndarray:
    return _potentials(graph, known, labels, SETTINGS.num_long_steps)


def _scores(
    graph: scipy.sparse.csr_array, points: np.ndarray, known: np.ndarray, labels: Targets
) -> np.ndarray:
    """Return all rows' class scores by Poisson learning and logistic regression on `known` rows."""
    from sklearn.linear_model import LogisticRegression

    given, potentials = labels.values[known], _potentials(graph, known, labels, SETTINGS.num_steps)
    linear = np.zeros_like(potentials)
    if len(np.unique(given)) > 1:
        with ignoring_library_warnings():  # a rough fit is enough
            model = LogisticRegression(class_weight="balanced").fit(points[known], given)
        found = np.log(model.predict_proba(points) + 1e-30)
        linear[:, model.classes_] = found - found.mean(axis=1, keepdims=True)
    blend = potentials + SETTINGS.logistic_share * _in_deviations(linear)
    smoothed = graph @ blend / graph.sum(axis=1)[:, None]
    return smoothed - smoothed.mean(axis=0)


class _Probabilities(NamedTuple):
    held_out: np.ndarray  # for `folds.held`
    unlabeled: np.ndarray


def _fit_without_guesses(folds: InnerFolds, unlabeled: Table, points: np.ndarray) -> _Probabilities:
    """Return class probabilities from kernel ridge regression and KNN, fitted on labelled rows."""
    sample, x, settings = folds.sample.without_class_weights()[0], unlabeled.x, KernelSettings()
    if sample.is_sparse or unlabeled.is_sparse or x.shape[1] > SETTINGS.most_columns_alone:
        sample, x = sample.with_inputs(points[: len(sample)]), points[len(sample) :]
    with quietly():
        scaling = Scaling.for_kernel(sample)
        fit = fit_predictor(prepare(sample, scaling, settings), 0, settings, lambda: None)
    held_out = np.zeros((len(sample), sample.y.width))
    held_out[fit.folds.held_positions] = fit.predictor.from_scores(fit.held_out)
    x = scaling.apply(x).clip(-SETTINGS.farthest, SETTINGS.farthest).astype(np.float32)
    by_kernel = map_chunks(backend.NUMPY, fit.predictor.predict, x)
    return _Probabilities(held_out[folds.held_positions], (by_kernel + _by_neighbors(fit, x)) / 2)


def _by_neighbors(fit: PredictorFit, x: np.ndarray) -> np.ndarray:
    """Predict classes by KNN in a kernel ridge's embedding, which can be far better on few rows."""
    sample, predictor = fit.folds.sample, fit.predictor
    held = predictor.from_scores(fit.held_out)
    predicted = Predicted(fit.folds, predictor.predict(sample.x), held, held, fit.trust)
    layout, held_out, _ = lay_out(predicted, SETTINGS.num_outputs, 0.5, may_hold_rows=True)

    def outputs(rows: np.ndarray) -> np.ndarray:
        return layout.apply(predictor.predict(rows), rows)

    own = outputs(sample.x)
    as_new, is_judged = own.copy(), np.isin(np.arange(len(own)), fit.folds.held_positions)
    as_new[fit.folds.held_positions] = held_out
    upstream = Upstream(held_out=as_new, is_judged=is_judged)
    choice = knn.choose(sample.with_inputs(own).replace(upstream=upstream), weightings=[False])
    queries = map_chunks(backend.NUMPY, outputs, x)
    neighbors = find_neighbors(choice.rows.x, queries, choice.k)
    (tally,) = tallies(choice.rows, neighbors, [choice.k], None)
    return choice.smoothing.predict(tally, queries, "classification")


def _joined(labeled: Table, unlabeled: Table, guessed: np.ndarray) -> Table:
    """Append pseudo-labelled rows, each with its class's mean weight and in a group of its own."""
    assert isinstance(labeled.y, Classes)
    count, (groups, sides) = len(guessed), (labeled.relations.groups, labeled.relations.sides)
    usual_weights = labeled.y.totals(labeled.weights) / labeled.y.totals(labeled.observations)
    labels = Classes(guessed, labeled.y.classes)
    more = unlabeled.replace(targets=labels, weights=usual_weights[guessed], counts=np.ones(count))
    both = sampling.joined([labeled, more])
    relations = Relations(
        None if groups is None else np.append(groups, groups.max() + 1 + np.arange(count)),
        None if sides is None else np.pad(sides, [(0, count), (0, 0)], constant_values=TRAINING),
        labeled.relations.num_folds,
    )
    upstream = labeled.upstream and labeled.upstream.replace(capped=None)
    relations = relations.replace(fewest_holders=labeled.relations.fewest_holders)
    return both.replace(relations=relations, upstream=upstream, fold_inputs=None)

"""Guessing the classes of unlabelled rows, and judging whether that helps.

Labels spread over a graph of nearest neighbours by Poisson learning (Calder, Cook, Thorpe and
Slepčev, 2020), which stays sharp where label spreading goes flat with few labels. A logistic
regression on the labelled rows is blended in, for classes that are no clusters. A second round runs
on a graph that also knows the discriminant axes of the first round's guesses.

Classes that wind around each other, such as rings, need the graph alone, and many more steps on it.
On a graph that is small enough, that is tried too, and taken if it is clearly better.

The guesses are judged on labelled rows whose labels they were not given, beside a fit that has only
the labelled rows. Guessed labels are never the truth in that.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from keras_nntrf.backend import sparse
from keras_nntrf.data import sampling, sources
from keras_nntrf.data.relations import TRAINING, Relations
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Targets
from keras_nntrf.methods.kernel.predictor import fit_predictor, prepare
from keras_nntrf.methods.kernel.settings import KernelSettings
from keras_nntrf.methods.principal_axes import axes_by_products, discriminant_axes
from keras_nntrf.validation import calibration, scores
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import find_neighbors

MOST_UNLABELED = 20_000  # more add little, and the graph's cost grows faster than its rows
_MOST_LABELED = 5000  # in the graph
_MOST_AXES, _NEIGHBORS, _POISSON_STEPS = 50, 10, 30
_LOGISTIC_SHARE = 0.5
_LONG_POISSON_STEPS, _MOST_WORK_PER_LONG_STEP = 400, 10**6
_CLEAR_GAIN = 1.5  # standard errors
_MOST_COLUMNS_ALONE = 1000  # with more, the fit without guesses gets their principal components
_FEWEST_TO_JUDGE = 3  # labelled rows in a usual class
_LEAST_SIGNIFICANCE = 2.0


class Guesses(NamedTuple):
    rows: Table  # the labelled rows, and then the guessed ones
    held: Table  # labelled rows that were held out
    probabilities: np.ndarray  # for those, from guesses that did not have their labels

    @property
    def held_out_score(self) -> float:
        scoring = scores.Scoring.for_task(None, "classification")
        return scoring.of_predictions(self.held.y, self.probabilities, self.held.weights)


def guess_labels(labeled: Table, unlabeled: Table) -> Guesses | None:
    """None, with a warning, if the guesses would not help."""
    found = _guesses_or_objection(labeled, unlabeled)
    if isinstance(found, Guesses):
        return found
    warnings.warn(f"The `unlabeled` rows are not used, since {found}.", stacklevel=2)
    return None


def _guesses_or_objection(labeled: Table, unlabeled: Table) -> Guesses | str:
    if not isinstance(labeled.y, Classes):
        return "they can help only with classes"
    labeled = labeled.without_absent_classes()
    sample = sampling.sample_rows(labeled, _MOST_LABELED, seed=0, keep_shares=True)
    sample = sample.replace(upstream=None)
    points = _points(sample.with_inputs(sources.join([(sample.x,), (unlabeled.x,)])[0]))
    graph = _graph(points)
    folds = InnerFolds(sample, KernelSettings.num_folds)
    folds.require_some()
    held_out = _held_out_scores(folds, lambda known: _scores(graph, points, known, sample.y))
    follows_graph = False
    if graph.nnz * sample.y.width <= _MOST_WORK_PER_LONG_STEP:
        far = _held_out_scores(folds, lambda known: _far_scores(graph, known, sample.y))
        follows_graph = _gain(folds, far, over=held_out).exceeds(_CLEAR_GAIN)
        held_out = far if follows_graph else held_out
    can_judge = np.median(sample.class_sizes) >= _FEWEST_TO_JUDGE
    # The scores take the classes to be equally common. This puts in the shares of the labels.
    fitted = calibration.calibrate([held_out], folds.held, start=[1.0])
    probabilities = fitted.probabilities([held_out], "classification")
    if can_judge and folds.significance(held_out) < _LEAST_SIGNIFICANCE:
        return "guessed labels are no better than chance on held-out labelled rows"
    if can_judge and _labels_alone_do_better(folds, points, probabilities):
        return "the labelled rows alone do better on held-out labelled rows"

    known = np.arange(len(sample))
    if follows_graph:
        found = _far_scores(graph, known, sample.y)[len(sample) :]
    else:
        first = _scores(graph, points, known, sample.y).argmax(axis=1)
        axes = discriminant_axes(points, first, shrinkage=0.3)[0][:, : sample.y.width - 1]
        graph = _graph(np.hstack([_unit_spread(points @ axes), _unit_spread(points)]))
        found = _scores(graph, points, known, sample.y)[len(sample) :]
    log_shares = np.log(sample.y.mean(sample.without_class_weights()[0].weights))
    guessed = (max(fitted.slopes.mean(), 1.0) * found + log_shares).argmax(axis=1)
    return Guesses(_joined(labeled, unlabeled, guessed), folds.held, probabilities)


def _held_out_scores(
    folds: InnerFolds, scores_given: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    return np.concatenate([scores_given(train)[held] for train, held in folds.splits])


def _gain(folds: InnerFolds, found: np.ndarray, over: np.ndarray) -> scores.Gain:
    """The gain in accuracy of one set of scores for the held-out rows over another."""
    return folds.gain(scores.mistakes(folds.held.y, found), scores.mistakes(folds.held.y, over))


def _points(table: Table) -> np.ndarray:
    """The rows in the space in which the graph finds neighbours."""
    table = Table(table.x, None, np.ones(table.x.shape[0]), encoded=table.encoded)
    with warnings.catch_warnings(action="ignore"):  # the fit itself will give these
        scaling = Scaling.for_network(table)
    x, num_columns = scaling.apply(table.x), table.x.shape[1]
    if not sparse.is_sparse(table.x) and scaling.shares_a_unit(table.summary.columns):
        x *= scaling.scale / scaling.pooled_scale
    elif not sparse.is_sparse(table.x):
        x = 3 * np.tanh(x / 3)  # so that no outlier takes an axis
    if sparse.is_sparse(table.x) or num_columns > _MOST_AXES:
        x = x @ axes_by_products(x, num_columns, _MOST_AXES, rounds=3)
    if table.is_sparse_by_nature:  # the lengths of texts must not decide which are neighbours
        x *= 5 / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-12)
    return x


def _unit_spread(points: np.ndarray) -> np.ndarray:
    return points / (np.sqrt(points.var(axis=0).sum()) or 1.0)


def _graph(points: np.ndarray) -> scipy.sparse.csr_array:
    """Gaussian weights to each row's nearest rows, at a bandwidth that follows the farthest."""
    count = min(_NEIGHBORS + 1, len(points))
    positions, squares = (part[:, 1:] for part in find_neighbors(points, points, count))
    weights = np.exp(-4 * squares / (squares[:, -1:] + 1e-12))
    starts = np.arange(len(points) + 1) * (count - 1)
    graph = scipy.sparse.csr_array((weights.ravel(), positions.ravel(), starts), (len(points),) * 2)
    return (graph + graph.T) / 2


def _potentials(
    graph: scipy.sparse.csr_array, known: np.ndarray, labels: Targets, steps: int
) -> np.ndarray:
    """Poisson learning: each label is a source for its class and a sink for the others."""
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
    return _potentials(graph, known, labels, _LONG_POISSON_STEPS)


def _scores(
    graph: scipy.sparse.csr_array, points: np.ndarray, known: np.ndarray, labels: Targets
) -> np.ndarray:
    """A score per row and class, given the labels at the `known` positions."""
    from sklearn.linear_model import LogisticRegression

    given, potentials = labels.values[known], _potentials(graph, known, labels, _POISSON_STEPS)
    linear = np.zeros_like(potentials)
    if len(np.unique(given)) > 1:
        with warnings.catch_warnings(action="ignore"):  # a rough fit is enough
            model = LogisticRegression(class_weight="balanced").fit(points[known], given)
        found = np.log(model.predict_proba(points) + 1e-30)
        linear[:, model.classes_] = found - found.mean(axis=1, keepdims=True)
    blend = potentials + _LOGISTIC_SHARE * _in_deviations(linear)
    smoothed = graph @ blend / graph.sum(axis=1)[:, None]
    return smoothed - smoothed.mean(axis=0)


def _labels_alone_do_better(folds: InnerFolds, points: np.ndarray, guessed: np.ndarray) -> bool:
    """Whether the kernel method, on the same folds, is more accurate by a standard error."""
    sample, settings = folds.sample, KernelSettings()
    if sample.is_sparse or sample.x.shape[1] > _MOST_COLUMNS_ALONE:
        sample = sample.with_inputs(points[: len(sample)])
    with warnings.catch_warnings(action="ignore"):
        prepared = prepare(sample, Scaling.for_network(sample), settings)
        fit = fit_predictor(prepared, 0, settings, lambda: None)
    alone = np.zeros((len(sample), sample.y.width))
    alone[fit.folds.held_positions] = fit.predictor.from_scores(fit.held_out)
    return _gain(folds, alone[folds.held_positions], over=guessed).exceeds(1)


def _joined(labeled: Table, unlabeled: Table, guessed: np.ndarray) -> Table:
    """A guessed row weighs as much as a labelled one of its class, and is a group of its own."""
    assert isinstance(labeled.y, Classes)
    count, (groups, sides) = len(guessed), (labeled.relations.groups, labeled.relations.sides)
    usual_weights = labeled.y.totals(labeled.weights) / labeled.y.totals(labeled.repeats)
    more = unlabeled.replace(
        targets=Classes(guessed, labeled.y.classes),
        weights=usual_weights[guessed],
        counts=np.ones(count),
    )
    both = sampling.joined([labeled, more])
    relations = Relations(
        None if groups is None else np.append(groups, groups.max() + 1 + np.arange(count)),
        None if sides is None else np.pad(sides, [(0, count), (0, 0)], constant_values=TRAINING),
        labeled.relations.num_folds,
    )
    upstream = labeled.upstream and labeled.upstream.replace(capped=None)
    return both.replace(relations=relations, upstream=upstream)

"""Selecting columns, by a genetic algorithm or by sensitivity analysis.

Both are described by Addison, Wermter and Arevian (2003). The genetic algorithm is Holland's: masks
of columns are bred, with the fitter ones as the likelier parents. Sensitivity analysis trains a
network, and measures how much its error grows when a column is replaced by its mean.
"""

import dataclasses
import fractions
from collections.abc import Callable

import keras
import numpy as np
import scipy.special

from keras_nntrf.backend.warning import warn
from keras_nntrf.data import sampling
from keras_nntrf.data.checks import TooLittleData
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.methods.network.architecture import LayerWeights, forward, to_predictions
from keras_nntrf.methods.network.training import Problem
from keras_nntrf.validation import scores, votes
from keras_nntrf.validation.inner_folds import InnerFolds


@dataclasses.dataclass(frozen=True)
class SelectionSettings:
    """The constants of feature selection by a genetic algorithm or by sensitivity analysis.

    Attributes:
        starting_columns: The most columns in a mask of the first generation, on average.
        error_floor: A term added to both errors, so that their ratio stays finite.
        most_folds: The verification rows are some of up to this many folds.
        judged_rows, ks: The rows and numbers of neighbours with which KNN judges a selection.
        notable_cost, clear_cost: The accuracy or R², and the standard errors, that a selection
            may cost without a warning.
    """

    starting_columns: int = 30
    error_floor: float = 1e-3
    most_folds: int = 20
    judged_rows: int = 2000
    ks: tuple[int, ...] = (1, 5, 15)
    notable_cost: float = 0.02
    clear_cost: float = 1.5


SETTINGS = SelectionSettings()


@dataclasses.dataclass(frozen=True)
class Breeding:
    population: int
    generations: int
    crossover: float
    mutation: float | None
    elite: int


@dataclasses.dataclass(frozen=True)
class Evolved:
    best: np.ndarray
    frequencies: np.ndarray  # each position's share in the last generation
    evaluations: int


def evolve(
    fitness: Callable[[np.ndarray], float],
    length: int,
    breeding: Breeding,
    generator: np.random.Generator,
    verbose: int = 0,
) -> Evolved:
    """Search by a genetic algorithm for the fittest non-empty mask. None is evaluated twice."""
    cache: dict[bytes, float] = {}

    def assess(masks: np.ndarray) -> np.ndarray:
        empty = np.flatnonzero(~masks.any(axis=1))
        masks[empty, generator.integers(length, size=len(empty))] = True
        for mask in masks:
            if mask.tobytes() not in cache:
                cache[mask.tobytes()] = value = float(fitness(mask.copy()))
                if not np.isfinite(value):
                    raise ValueError(f"`fitness` must return a finite number. Received: {value}")
        return np.array([cache[mask.tobytes()] for mask in masks])

    bar = keras.utils.Progbar(
        breeding.generations, verbose=verbose, stateful_metrics=["fitness"], unit_name="generation"
    )
    density = min(0.5, SETTINGS.starting_columns / length)
    masks = generator.random((breeding.population, length)) < density
    values = assess(masks)
    for generation in range(breeding.generations):
        masks = _offspring(masks, values, breeding, generator)
        values = assess(masks)
        bar.update(generation + 1, [("fitness", max(cache.values()))])
    best = max(cache, key=lambda key: (cache[key], -key.count(1)))
    return Evolved(np.frombuffer(best, bool), masks.mean(axis=0), len(cache))


def selection_odds(values: np.ndarray) -> np.ndarray:
    """Return a genetic algorithm's parent probabilities, in proportion to fitness above mean - std.

    Without a floor, errors that differ by a percent would be picked almost equally often.
    """
    excess = np.maximum(values - (values.mean() - values.std()), 0)
    return excess / excess.sum() if excess.any() else np.full(len(values), 1 / len(values))


def _offspring(
    masks: np.ndarray, values: np.ndarray, breeding: Breeding, generator: np.random.Generator
) -> np.ndarray:
    count, length = len(masks) - breeding.elite, masks.shape[1]
    first, second = masks[generator.choice(len(masks), (2, count), p=selection_odds(values))]
    # Uniform crossover, since the order of a table's columns means nothing.
    is_crossed = generator.random((count, 1)) < breeding.crossover
    swapped = is_crossed & (generator.random(first.shape) < 0.5)
    rate = min(1 / length, 0.5) if breeding.mutation is None else breeding.mutation
    children = np.where(swapped, second, first) ^ (generator.random(first.shape) < rate)
    return np.concatenate([masks[np.argsort(-values, kind="stable")[: breeding.elite]], children])


def verification_split(
    table: Table, share: float, generator: np.random.Generator
) -> tuple[Table, Table]:
    """Split a table into training rows and about `share` of held-out rows."""
    num_folds = fractions.Fraction(share).limit_denominator(SETTINGS.most_folds).denominator
    shuffled = table.take(generator.permutation(len(table)))
    folds = InnerFolds(shuffled, num_folds if num_folds > 1 else SETTINGS.most_folds)
    has_no_class_twice = np.bincount(table.y.strata()).max() < 2
    if not len(folds) or has_no_class_twice:
        raise TooLittleData(
            f"{len(table)} rows are too few to hold {share:.0%} out for verification."
        )
    # The last folds, since those of a time series train on the most rows.
    count = np.clip(round(share * len(folds)), 1, max(len(folds) - 1, 1))
    folds = folds.merged([slice(-count, None)])
    return folds.sides(len(folds) - 1)


def error_ratios(
    problem: Problem, layers: list[LayerWeights], table: Table, groups: np.ndarray
) -> np.ndarray:
    """Return per column group a network's RMSE with that group at its mean, over its usual RMSE."""
    x, kernel = problem.scaling.apply(table.x), layers[0].kernel  # an unavailable column is zero
    is_numeric = problem.scalings.outputs is not None
    truth = problem.scalings.wanted_outputs(table) if is_numeric else table.y.matrix()
    full = forward(layers[:1], ["linear"], x)

    def error(sums: np.ndarray) -> float:
        outputs = forward(layers[1:], ["linear"], scipy.special.expit(sums))
        squares = ((to_predictions(problem.network.loss, outputs) - truth) ** 2).sum(axis=1)
        return SETTINGS.error_floor + float(np.sqrt(np.average(squares, weights=table.weights)))

    members = (np.flatnonzero(groups == group) for group in range(groups.max() + 1))
    errors = [error(full - x[:, own] @ kernel[own]) for own in members]
    return np.array(errors) / error(full)


def warn_if_costly(table: Table, scaling: Scaling, kept: np.ndarray) -> None:
    """Warn if KNN is clearly worse on the `kept` columns than on all, each at its best k."""
    sample = sampling.sample_rows(table, SETTINGS.judged_rows, seed=0)
    if len(sample) <= SETTINGS.ks[-1]:
        return
    x, weights = scaling.apply(sample.x), sample.weights
    targets = scores.standardized_targets(sample.y, weights)

    def fewest_mistakes(inputs: np.ndarray) -> np.ndarray:
        judged = Table(inputs, targets, weights)
        found = votes.leave_one_out_predictions(judged, SETTINGS.ks)
        return min((scores.mistakes(targets, shares) for shares in found), key=weights.dot)

    cost = scores.Gain.of(fewest_mistakes(x), fewest_mistakes(x[:, kept]), weights)
    if cost.mean > SETTINGS.notable_cost and cost.exceeds(SETTINGS.clear_cost):
        measure = "accuracy" if table.y.task == "classification" else "score"
        warn(
            f"Keeping {len(kept)} of the {x.shape[1]} columns costs {100 * cost.mean:.0f} points "
            f"of held-out {measure} under KNN. Keep more with `size`, `threshold` or `penalty`, or "
            "use `NNTrfLayer`, whose outputs draw on all columns."
        )

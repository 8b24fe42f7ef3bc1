"""Holland's genetic algorithm over masks."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import scipy.special

from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Targets
from keras_nntrf.methods.network.architecture import LayerWeights, forward, to_predictions
from keras_nntrf.methods.network.training import Problem

_STARTING_COLUMNS = 30  # at most, on average: a search over thousands must not start from half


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
    frequencies: np.ndarray  # of each position in the last generation
    evaluations: int


def evolve(
    fitness: Callable[[np.ndarray], float],
    length: int,
    breeding: Breeding,
    generator: np.random.Generator,
    verbose: int = 0,
) -> Evolved:
    """Search for the non-empty mask of highest fitness. No mask is evaluated twice."""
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
    masks = generator.random((breeding.population, length)) < min(0.5, _STARTING_COLUMNS / length)
    values = assess(masks)
    for generation in range(breeding.generations):
        masks = _offspring(masks, values, breeding, generator)
        values = assess(masks)
        bar.update(generation + 1, [("fitness", max(cache.values()))])
    best = max(cache, key=lambda key: (cache[key], -key.count(1)))
    return Evolved(np.frombuffer(best, bool), masks.mean(axis=0), len(cache))


def selection_odds(values: np.ndarray) -> np.ndarray:
    """Odds in proportion to the fitness above a floor, one standard deviation below the mean.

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
    swapped = (generator.random((count, 1)) < breeding.crossover) & (
        generator.random(first.shape) < 0.5
    )
    rate = min(1 / length, 0.5) if breeding.mutation is None else breeding.mutation
    children = np.where(swapped, second, first) ^ (generator.random(first.shape) < rate)
    return np.concatenate([masks[np.argsort(-values, kind="stable")[: breeding.elite]], children])


# Added to both errors, so that a full error of zero gives finite ratios.
_ERROR_FLOOR = 1e-3


def verification_rows(targets: Targets, share: float, generator: np.random.Generator) -> np.ndarray:
    """A random mask of that share of each class, which leaves each a row to train on."""
    count = len(targets.values)
    labels = targets.strata()
    held = np.zeros(count, bool)
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        held[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
    if not held.any():
        raise ValueError(f"{count} rows are too few to hold {share:.0%} out for verification.")
    return held


def error_ratios(
    problem: Problem, layers: list[LayerWeights], table: Table, groups: np.ndarray
) -> np.ndarray:
    """For each group of columns, the root mean square error without it, over that with all."""
    x, kernel = problem.scaling.apply(table.x), layers[0].kernel  # an unavailable column is zero
    truth = (
        table.y.matrix() if problem.units.outputs is None else problem.units.wanted_outputs(table)
    )
    full = forward(layers[:1], ["linear"], x)

    def error(sums: np.ndarray) -> float:
        outputs = forward(layers[1:], ["linear"], scipy.special.expit(sums))
        squares = ((to_predictions(problem.network.loss, outputs) - truth) ** 2).sum(axis=1)
        return _ERROR_FLOOR + float(np.sqrt(np.average(squares, weights=table.weights)))

    members = (np.flatnonzero(groups == group) for group in range(groups.max() + 1))
    errors = [error(full - x[:, own] @ kernel[own]) for own in members]
    return np.array(errors) / error(full)

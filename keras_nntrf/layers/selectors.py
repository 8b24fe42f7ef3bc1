"""The reducers that keep some of their columns as they are."""

from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
import pandas as pd

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data import checks, sampling
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table, read_numeric
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import FrozenLayer, Weights
from keras_nntrf.layers.schema import Facts, Schema, Selection, Shapes
from keras_nntrf.layers.trained import TrainedLayer
from keras_nntrf.methods.network.decay import DecayObjective
from keras_nntrf.methods.network.training import Problem
from keras_nntrf.methods.selection import (
    Breeding,
    error_ratios,
    evolve,
    verification_split,
    warn_if_costly,
)
from keras_nntrf.validation.votes import LeaveOneOut


def column_groups(table: Table) -> np.ndarray:
    """Return a group id per column, shared by the columns that encode one original column."""
    if table.sources is None:
        return np.arange(table.x.shape[1])
    return pd.factorize(np.array(table.sources, object))[0]


class Selector(FrozenLayer):
    """A reducer that outputs selected columns unchanged, with training means for missing values.

    In `adapt_pipeline` and `compare`, an encoded categorical column is kept or dropped whole.
    """

    @property
    def selected(self) -> np.ndarray:
        """The indices of the kept columns, in increasing order."""
        self._require_adapted()
        return self.indices.numpy().astype(int)

    @property
    def selected_names(self) -> list[str] | None:
        """The kept columns' names, if known. After a `TableEncoder`, the original table's names."""
        known = self._require_adapted()
        names = known.facts.sources or known.names
        return None if names is None else list(dict.fromkeys(names[i] for i in self.selected))

    @property
    def scores(self) -> np.ndarray:
        """The feature selector's score for each input column. Higher is more useful."""
        self._require_adapted()
        return self.column_scores.numpy()

    @property
    def judges_held_out_rows(self) -> bool:
        return True

    def _selection(self) -> Selection:
        selection = self._require_adapted().facts.selection
        assert selection is not None
        return selection

    def _selecting(
        self, table: Table, scaling: Scaling, keep: np.ndarray, scores: np.ndarray
    ) -> tuple[int, dict[str, np.ndarray]]:
        """Return a feature selector's output count and weights, for the columns to `keep`."""
        groups = column_groups(table)
        indices = np.flatnonzero(keep[groups])
        if not keep.all():
            warn_if_costly(table, scaling, indices)
        weights = {"indices": indices, "mean": scaling.fill, "column_scores": scores[groups]}
        return len(indices), weights

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        x = ops.cast(x, self.variable_dtype)
        filled = ops.where(ops.isnan(x), weights["mean"], x)
        return ops.take(filled, ops.cast(weights["indices"], "int32"), axis=1)

    def transform_table(self, x: Any) -> Table:
        known, kept = self._require_adapted(), self.selected
        table = read_numeric(x, known.names)
        names = known.names and tuple(known.names[i] for i in kept)
        encoded = table.encoded and tuple(table.encoded[i] for i in kept)
        values = table.x[:, kept].toarray() if table.is_sparse else table.x[..., kept]
        filled = np.where(np.isnan(values), self.mean.numpy()[kept], values)
        return table.with_inputs(filled, names, encoded)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class GeneticSelectionLayer(Selector):
    """A feature selector that searches masks of columns with Holland's genetic algorithm.

    A mask's fitness is minus the sum of a Parzen-window PNN's leave-one-out error and `penalty`
    per kept column. `scores` is the share of the last generation that has each column.

    Args:
        population: The number of masks in a generation.
        generations: The number of generations.
        crossover: The probability that a child mixes two parents, and does not copy one.
        mutation: The probability that each position flips. None is one position per child.
        elite: The number of fittest masks that go on unchanged.
        penalty: The error that a column must save to be worth keeping.
        fitness: A function `(x, y) -> float` to maximise instead. It gets the standardised
            candidate columns and the labels. It is not saved with the layer.
        max_rows: Above this many rows, a random sample of this many is used.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes the search.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(300, num_noise=4, seed=0)
    >>> layer = nntrf.GeneticSelectionLayer(seed=0)
    >>> layer.adapt(x, y, verbose=0)
    >>> layer.selected.tolist()
    [0, 1]
    """

    def __init__(
        self,
        *,
        population: int = 50,
        generations: int = 40,
        crossover: float = 0.9,
        mutation: float | None = None,
        elite: int = 2,
        penalty: float = 0.001,
        fitness: Callable[[np.ndarray, np.ndarray], float] | None = None,
        max_rows: int = 1000,
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.elite = checks.count("elite", elite, minimum=0)
        self.population = checks.count("population", population, minimum=max(2, elite + 1))
        self.generations = checks.count("generations", generations)
        self.crossover = checks.probability("crossover", crossover)
        self.mutation = None if mutation is None else checks.probability("mutation", mutation)
        self.penalty = checks.amount("penalty", penalty)
        if fitness is not None and not callable(fitness):
            raise ValueError(f"`fitness` must be a function or None. Received: {fitness!r}")
        self.fitness = fitness
        self.max_rows = checks.count("max_rows", max_rows, minimum=2)
        self.task = checks.task(task)
        self.seed = checks.seed(seed)

    def get_settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().get_settings().items() if name != "fitness"}

    def unadapted_copy(self, **changes: Any) -> Self:
        return super().unadapted_copy(**{"fitness": self.fitness, **changes})

    @property
    def evaluations(self) -> int:
        """How many different subsets of columns the genetic algorithm evaluated."""
        return self._selection().evaluations

    def _learn(self, table: Table, options: FitOptions, /) -> Fit:
        generator = np.random.default_rng(checks.draw_seed(self.seed))
        scaling, groups, sample = Scaling.of(table), column_groups(table), table
        if len(table.x) > self.max_rows:
            count, seed = self.max_rows + table.y.width, int(generator.integers(2**32))
            sample = sampling.sample_rows(table, count, seed, keep_shares=True)
            # The classes' quotas are rounded, so the largest classes give up the excess.
            by_rank = np.argsort(sampling.ranks_in_groups(sample.y.strata()), kind="stable")
            sample = sample.take(by_rank[: self.max_rows])
            if (sample.y.values == sample.y.values[0]).all():
                raise checks.TooLittleData(
                    f"A sample of `max_rows={self.max_rows}` rows has only one value of `y`. "
                    "Raise `max_rows`, or drop rows of the commonest class."
                )
        fitness = self._fitness_on(sample.map_inputs(scaling.apply), groups)
        breeding = Breeding(
            self.population, self.generations, self.crossover, self.mutation, self.elite
        )
        found = evolve(fitness, groups.max() + 1, breeding, generator, options.verbose)
        facts = Facts(selection=Selection(evaluations=found.evaluations))
        return Fit(*self._selecting(table, scaling, found.best, found.frequencies), facts)

    def _fitness_on(self, table: Table, groups: np.ndarray) -> Callable[[np.ndarray], float]:
        if (custom := self.fitness) is not None:
            labels = table.y.as_given()
            return lambda mask: custom(table.x[:, mask[groups]], labels.copy())
        # A category's columns together weigh as much as one number.
        scales = np.sqrt(np.bincount(groups))[groups]
        x, queries = ((rows.x / scales).astype(np.float32) for rows in (table, table.as_new_rows()))
        judge = LeaveOneOut(table, len(table))

        def fitness(mask: np.ndarray) -> float:
            count = int(mask.sum())
            smoothing = len(x) ** (-1 / (count + 4))  # Scott's rule
            (error,) = judge.errors(x[:, mask[groups]], queries[:, mask[groups]], [smoothing])
            return -float(error) - self.penalty * count

        return fitness


@keras.saving.register_keras_serializable(package="keras_nntrf")
class SensitivitySelectionLayer(Selector, TrainedLayer):
    """A selector that keeps the columns without which a trained network's error grows most.

    Each column in turn is set to its training mean, and the network's root mean square error is
    divided by its error with all columns, on the training rows and on held-out verification rows.
    `scores` is the larger of the two ratios.

    Args:
        size: The number of best columns to keep, or their share. None uses `threshold`.
        threshold: A column is dropped if both ratios are below this. The best one always stays.
        verification: The share of the rows that is held out.
        hidden_size: The network's number of hidden units.
        iterations, restarts, decay, task: As in `NNTrfLayer`, but `decay="auto"` is always 1.
        seed: An integer that fixes the held-out rows and the starting weights.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(2000, num_noise=4, seed=0)
    >>> layer = nntrf.SensitivitySelectionLayer(seed=0)
    >>> layer.adapt(x, y, verbose=0)
    >>> layer.selected.tolist()
    [0, 1]
    """

    takes_streams = False

    def __init__(
        self,
        size: int | float | None = None,
        *,
        threshold: float = 1.05,
        verification: float = 0.25,
        hidden_size: int = 10,
        iterations: int = 100,
        restarts: int = 5,
        decay: float | str = "auto",
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(iterations, restarts, decay, seed, **kwargs)
        self.size = checks.size(size)
        self.threshold = checks.amount("threshold", threshold)
        self.verification = checks.share("verification", verification)
        self.hidden_size = checks.count("hidden_size", hidden_size)
        self.task = checks.task(task)

    @property
    def ratios(self) -> np.ndarray:
        """The error without each column over that with all, on training and held-out rows."""
        return np.array(self._selection().ratios)

    def _plan(self, num_features: int) -> Schema | None:
        if not isinstance(self.size, int):
            return None
        shapes: Shapes = dict.fromkeys(("mean", "column_scores"), (num_features,))
        return Schema(num_features, self.size, shapes | {"indices": (self.size,)})

    def _learn(self, table: Table, options: FitOptions, /) -> Fit:
        groups = column_groups(table)
        count = groups.max() + 1
        size = max(1, round(self.size * count)) if isinstance(self.size, float) else self.size
        if size is not None and size > count:
            raise ValueError(
                f"`size` is {size}, but there are only {count} columns to choose from."
            )
        table = table.without_absent_classes()
        generator = np.random.default_rng(options.backup.draw_seed(self.seed))
        parts = verification_split(table, self.verification, generator)
        problem = Problem.supervised(parts[0], self.hidden_size, standardize=True)
        reduction = self._train(problem, options, DecayObjective.SENSITIVITY)
        layers = reduction.training.layers()
        ratios = np.column_stack([error_ratios(problem, layers, part, groups) for part in parts])
        scores = ratios.max(axis=1)
        size = size or max(1, int((scores >= self.threshold).sum()))
        keep = np.isin(np.arange(count), np.argsort(-scores, kind="stable")[:size])
        outcome = self._selecting(table, Scaling.of(table), keep, scores)
        selection = Selection(ratios=ratios[groups].tolist())
        return self._trained(reduction, *outcome, selection=selection)

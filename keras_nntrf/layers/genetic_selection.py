"""Column selection by a genetic algorithm."""

from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np

from keras_nntrf import settings
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.layers.schema import Learned
from keras_nntrf.layers.selector import Selector, column_groups
from keras_nntrf.leave_one_out import LeaveOneOut
from keras_nntrf.observers.watching import Watching
from keras_nntrf.selection.genetic import Breeding, evolve


@keras.saving.register_keras_serializable(package="keras_nntrf")
class GeneticSelectionLayer(Selector):
    """Keeps the columns that Holland's genetic algorithm finds best for a PNN.

    A mask's fitness is minus the sum of a PNN's leave-one-out error on its columns and `penalty`
    for each of them. `scores` is the share of the last generation that has each column.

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
        self.elite = settings.count("elite", elite, minimum=0)
        self.population = settings.count("population", population, minimum=max(2, elite + 1))
        self.generations = settings.count("generations", generations)
        self.crossover = settings.probability("crossover", crossover)
        self.mutation = None if mutation is None else settings.probability("mutation", mutation)
        self.penalty = settings.amount("penalty", penalty)
        if fitness is not None and not callable(fitness):
            raise ValueError(f"`fitness` must be a function or None. Received: {fitness!r}")
        self.fitness = fitness
        self.max_rows = settings.count("max_rows", max_rows, minimum=2)
        self.task = settings.task(task)
        self.seed = settings.seed(seed)

    def _breeding(self) -> Breeding:
        return Breeding(
            self.population, self.generations, self.crossover, self.mutation, self.elite
        )

    def get_settings(self) -> dict[str, Any]:
        return {**vars(self._breeding()), **self._attributes("penalty", "max_rows", "task", "seed")}

    def unadapted_copy(self, **changes: Any) -> Self:
        return super().unadapted_copy(**{"fitness": self.fitness, **changes})

    @property
    def evaluations(self) -> int:
        """How many different masks the search evaluated."""
        return int(self._require_adapted().metadata["evaluations"])

    def _learn(self, table: Table, watching: Watching, /) -> Learned:
        generator = np.random.default_rng(settings.draw_seed(self.seed))
        scaling, groups, sample = Scaling.of(table), column_groups(table.features), table
        if len(table.x) > self.max_rows:
            sample = table.take(
                np.sort(generator.choice(len(table.x), self.max_rows, replace=False))
            )
            if (sample.y.values == sample.y.values[0]).all():
                raise ValueError(
                    f"A sample of `max_rows={self.max_rows}` rows has only one value of `y`. "
                    "Raise `max_rows`, or drop rows of the commonest class."
                )
        fitness = self._fitness_on(sample, scaling.apply(sample.x), groups)
        found = evolve(fitness, groups.max() + 1, self._breeding(), generator, watching.verbose)
        return self._selecting(
            table, scaling, found.best, found.frequencies, evaluations=found.evaluations
        )

    def _fitness_on(
        self, table: Table, x: np.ndarray, groups: np.ndarray
    ) -> Callable[[np.ndarray], float]:
        if (custom := self.fitness) is not None:
            labels = table.y.as_given()
            return lambda mask: custom(x[:, mask[groups]], labels.copy())
        # A category's columns together weigh as much as one number.
        x = (x / np.sqrt(np.bincount(groups))[groups]).astype(np.float32)
        judge = LeaveOneOut(table.y, table.weights, np.arange(len(x)))

        def fitness(mask: np.ndarray) -> float:
            count = int(mask.sum())
            smoothing = len(x) ** (-1 / (count + 4))  # Scott's rule
            return -float(judge.errors(x[:, mask[groups]], [smoothing])[0]) - self.penalty * count

        return fitness

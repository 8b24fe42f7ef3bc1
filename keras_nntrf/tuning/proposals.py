"""Which setting to try next: along the grid, or as one of KerasTuner's oracles suggests."""

import copy
from collections.abc import Mapping

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial

from keras_nntrf.tuning.space import Setting

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def setting_of(trial: Trial) -> Setting:
    return Setting.from_values(trial.hyperparameters.values)


class GridWalk:
    """Walks `limit` settings. Each worker keeps a family, so none is trained twice."""

    def __init__(self, grid: list[Setting], limit: int) -> None:
        # A part of the grid is spread over all of it, and a larger part holds every smaller one.
        spread = np.argsort(np.arange(len(grid)) * _GOLDEN_RATIO % 1)
        self._settings = [grid[index] for index in sorted(spread[:limit])]
        self._owners: dict[object, str] = {}

    def propose(self, worker: str, tried: Mapping[Setting, Trial]) -> Setting | None:
        for setting in self._settings:
            if setting not in tried and self._owners.setdefault(setting.family, worker) == worker:
                return setting
        return None


class Advice:
    """Asks a copy of a stock oracle. A repeat, or its giving up, draws an untried setting."""

    def __init__(
        self,
        oracle: keras_tuner.Oracle,
        space: keras_tuner.HyperParameters,
        grid: list[Setting],
    ) -> None:
        self._oracle, self._grid = copy.deepcopy(oracle), grid
        self._oracle.hyperparameters = space
        self._oracle.objective = keras_tuner.Objective("knn_score", "max")
        self._asked = 0

    def propose(self, worker: str, tried: Mapping[Setting, Trial]) -> Setting | None:
        values = None
        # After a resume it is asked for the earlier trials again, to reach the same state.
        while self._asked <= len(tried):
            earlier = list(tried.values())[: self._asked]
            self._oracle.trials = {t.trial_id: t for t in earlier if t.status == "COMPLETED"}
            values = self._oracle.populate_space(str(self._asked)).get("values")
            self._asked += 1
        untried = [setting for setting in self._grid if setting not in tried]
        if values and Setting.from_values(values) in untried:
            return Setting.from_values(values)
        generator = np.random.default_rng([self._oracle.seed, self._asked])
        return untried[generator.integers(len(untried))]

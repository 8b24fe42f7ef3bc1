"""Which setting to try next: along the grid, or as one of KerasTuner's oracles suggests."""

import copy
from collections.abc import Mapping

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial

from keras_nntrf.tuning.space import Setting

Proposal = tuple[str, Setting]  # a trial's id and its setting


def setting_of(trial: Trial) -> Setting:
    return Setting.from_values(trial.hyperparameters.values)


def _trial_id(index: int, grid: list[Setting]) -> str:
    return str(index).zfill(len(str(len(grid))))


class GridWalk:
    """Walks the first `limit` settings. Each worker keeps a family, so none is trained twice."""

    def __init__(self, grid: list[Setting], limit: int) -> None:
        self._proposals = [(_trial_id(i, grid), setting) for i, setting in enumerate(grid[:limit])]
        self._owners: dict[object, str] = {}

    def propose(self, worker: str, trials: Mapping[str, Trial]) -> Proposal | None:
        for trial_id, setting in self._proposals:
            if trial_id not in trials and self._owners.setdefault(setting.family, worker) == worker:
                return trial_id, setting
        return None


class Advice:
    """Asks a copy of a stock oracle. A repeat, or its giving up, draws an untried setting."""

    def __init__(
        self,
        oracle: keras_tuner.Oracle,
        space: keras_tuner.HyperParameters,
        grid: list[Setting],
        limit: int,
    ) -> None:
        self._oracle, self._grid, self._limit = copy.deepcopy(oracle), grid, limit
        self._oracle.hyperparameters = space
        self._oracle.objective = keras_tuner.Objective("knn_score", "max")
        self._asked = 0

    def propose(self, worker: str, trials: Mapping[str, Trial]) -> Proposal | None:
        while self._asked < self._limit:
            # After a resume it is asked for the earlier trials again, to reach the same state.
            trial_id = _trial_id(self._asked, self._grid)
            self._asked += 1
            self._oracle.trials = {
                key: trial
                for key, trial in sorted(trials.items())
                if key < trial_id and trial.status == "COMPLETED"
            }
            values = self._oracle.populate_space(trial_id).get("values")
            if trial_id in trials:
                continue
            tried = set(map(setting_of, trials.values()))
            untried = [setting for setting in self._grid if setting not in tried]
            if values and Setting.from_values(values) in untried:
                return trial_id, Setting.from_values(values)
            generator = np.random.default_rng([self._oracle.seed, self._asked])
            return trial_id, untried[generator.integers(len(untried))]
        return None

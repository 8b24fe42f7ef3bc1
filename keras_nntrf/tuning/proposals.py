"""Which setting to try next: along the grid, or as one of KerasTuner's oracles suggests."""

import copy
from collections.abc import Mapping
from typing import Any, Protocol

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial

from keras_nntrf.tuning.space import TrialSettings, knn_objective

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def setting_of(trial: Trial) -> TrialSettings:
    return TrialSettings.from_values(trial.hyperparameters.values)


class Proposer(Protocol):
    def propose(self, tried: Mapping[TrialSettings, Trial]) -> TrialSettings | None: ...


class GridWalk:
    """Walks `limit` settings, a training at a time."""

    def __init__(self, grid: list[TrialSettings], limit: int) -> None:
        # A part of the grid is spread over all of it, and a larger part holds every smaller one.
        spread = np.argsort(np.arange(len(grid)) * _GOLDEN_RATIO % 1)
        self._settings = [grid[index] for index in sorted(spread[:limit])]

    def propose(self, tried: Mapping[TrialSettings, Trial]) -> TrialSettings | None:
        return next((setting for setting in self._settings if setting not in tried), None)


class OracleProposer:
    """Asks a copy of a stock oracle. A repeat, or its giving up, draws an untried setting."""

    def __init__(
        self,
        oracle: keras_tuner.Oracle,
        space: keras_tuner.HyperParameters,
        grid: list[TrialSettings],
    ) -> None:
        self._oracle, self._grid = copy.deepcopy(oracle), grid
        self._oracle.hyperparameters = space
        self._oracle.objective = knn_objective()
        self._asked = 0

    def propose(self, tried: Mapping[TrialSettings, Trial]) -> TrialSettings | None:
        values = None
        # After a resume it is asked for the earlier trials again, to reach the same state.
        while self._asked <= len(tried):
            earlier = list(tried.values())[: self._asked]
            self._oracle.trials = {t.trial_id: t for t in earlier if t.status == "COMPLETED"}
            values = self._oracle.populate_space(str(self._asked)).get("values")
            self._asked += 1
        untried = [setting for setting in self._grid if setting not in tried]
        if values and TrialSettings.from_values(values) in untried:
            return TrialSettings.from_values(values)
        generator = np.random.default_rng([self._oracle.seed, self._asked])
        return untried[generator.integers(len(untried))]


def checked_oracle(oracle: Any) -> keras_tuner.Oracle | None:
    """The oracle that is to choose the trials, or None for the grid."""
    if oracle is None:
        return None
    if not isinstance(oracle, keras_tuner.Oracle):
        raise ValueError(f"`oracle` must be a `keras_tuner.Oracle`. Received: {oracle!r}")
    if isinstance(oracle, keras_tuner.oracles.HyperbandOracle):
        raise ValueError(
            "Hyperband does not apply: all iteration counts share one training already. Use the "
            "default grid, or a random or Bayesian oracle."
        )
    objective = (oracle.objective.name, oracle.objective.direction)
    if objective not in (("knn_score", "max"), ("default_objective", "min")):
        raise ValueError(f"The oracle's objective must be `hypermodel.objective`, not {objective}.")
    if oracle.hyperparameters.space:
        raise ValueError("The oracle has a space of its own. Set it in `NNTrfHyperModel` instead.")
    return None if isinstance(oracle, keras_tuner.oracles.GridSearchOracle) else oracle

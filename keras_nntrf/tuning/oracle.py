"""The oracle of `NNTrfTuner`: which setting to try next, and KerasTuner's view of the journal."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_nntrf.tuning.journal import Journal, Record
from keras_nntrf.tuning.space import Space, TrialSettings, knn_objective

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def setting_of(trial: Trial) -> TrialSettings:
    return TrialSettings.from_values(trial.hyperparameters.values)


class Proposer(Protocol):
    def propose(self, tried: Mapping[TrialSettings, Trial]) -> TrialSettings | None: ...


class GridWalk:
    """A grid search over `limit` hyperparameter settings, spread over the whole grid."""

    def __init__(self, grid: list[TrialSettings], limit: int) -> None:
        # A part of the grid is spread over all of it, and a larger part holds every smaller one.
        spread = np.argsort(np.arange(len(grid)) * _GOLDEN_RATIO % 1)
        self._settings = [grid[index] for index in sorted(spread[:limit])]

    def propose(self, tried: Mapping[TrialSettings, Trial]) -> TrialSettings | None:
        return next((setting for setting in self._settings if setting not in tried), None)


class OracleProposer:
    """A chooser of trials that asks a KerasTuner oracle, or draws one if it offers none new."""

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
    """Validate and return a user's KerasTuner oracle, or None for a plain grid search."""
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


class JournalOracle(keras_tuner.Oracle):
    """A KerasTuner oracle that saves only ended trials, as one line each in a log file.

    The stock bookkeeping rewrites its whole state several times a trial, cannot reload a file that
    a kill cut short, and keeps its lock after Ctrl-C.
    """

    def __init__(
        self, space: Space, journal: Journal, advisor: keras_tuner.Oracle | None, limit: int | None
    ) -> None:
        self._space, self._grid = space, space.grid()
        self._journal, self._advisor = journal, advisor
        self.learns = not isinstance(advisor, keras_tuner.oracles.RandomSearchOracle | None)
        max_trials = min(limit or len(self._grid), len(self._grid))
        super().__init__(knn_objective(), max_trials=max_trials, seed=1)
        space.declare(self.hyperparameters)
        self.on_trial_end: Callable[[Record], None] = lambda record: None
        self._proposer: Proposer = GridWalk(self._grid, self.max_trials)
        self._limit = self.max_trials
        self.reload()

    def _trial(self, trial_id: str, setting: TrialSettings) -> Trial:
        # The trials share the space, which never changes; a deep copy would double their cost.
        hyperparameters = copy.copy(self.hyperparameters)
        hyperparameters.values = self._space.to_values(setting)
        return Trial(hyperparameters, trial_id)

    def save(self) -> None:
        """Do nothing, since each tuning trial is saved as it ends."""

    def reload(self) -> None:
        self.trials: dict[str, Trial] = {}
        for record in self._journal.trials.values():
            self._close(record)

    def restart(self, proposer: Proposer | None = None) -> None:
        """Reset the oracle to its completed trials, so failed and unfinished ones run again."""
        self.reload()
        self.trials = {
            key: t for key, t in self.trials.items() if t.status == TrialStatus.COMPLETED
        }
        self._limit = self.max_trials
        if proposer is not None:  # the chief, whose limit counts
            self._proposer, self._limit = proposer, len(self._grid)
        elif self._advisor is None:
            self._proposer = GridWalk(self._grid, self.max_trials)
        else:
            self._proposer = OracleProposer(self._advisor, self.hyperparameters, self._grid)

    def next_trial(self) -> Trial | None:
        if len(self.trials) >= self._limit:
            return None
        tried = {self._grid[int(key)]: trial for key, trial in self.trials.items()}
        if (proposal := self._proposer.propose(tried)) is None:
            return None
        # A trial's id is its place in the grid, whichever oracle chose it.
        trial_id = str(self._grid.index(proposal)).zfill(len(str(len(self._grid))))
        self.trials[trial_id] = self._trial(trial_id, proposal)
        return self.trials[trial_id]

    def create_trial(self, tuner_id: str) -> Trial:
        return self.next_trial() or Trial(self.get_space(), "none", TrialStatus.STOPPED)

    def update_trial(self, trial_id: str, metrics: Mapping[str, float], step: int = 0) -> Trial:
        trial = self.trials[trial_id]
        for name, value in metrics.items():
            if not trial.metrics.exists(name):
                trial.metrics.register(name, "max" if name == self.objective.name else "min")
            trial.metrics.update(name, value, step)
        return trial

    def end_trial(self, trial: Trial) -> None:
        message, trial = trial.message, self.trials[trial.trial_id]
        metrics = metrics_of(trial)
        error = None
        if not math.isfinite(metrics.get("knn_score", math.nan)):
            error, metrics = message or "The trial gave no score.", {}
        values = setting_of(trial)._asdict()
        self.accept({"trial": trial.trial_id, "values": values, "metrics": metrics, "error": error})

    def accept(self, record: Record) -> None:
        """Log the result of an ended tuning trial, from this process or from a worker."""
        self._journal.add_trial(record)
        self._close(record)
        self.on_trial_end(record)

    def _close(self, record: Record) -> None:
        trial = self._trial(record["trial"], TrialSettings.from_values(record["values"]))
        self.trials[trial.trial_id] = trial
        self.update_trial(trial.trial_id, record["metrics"])
        trial.message = record["error"]
        trial.status = TrialStatus.COMPLETED if trial.message is None else TrialStatus.FAILED
        if trial.message is None:
            trial.score = float(record["metrics"]["knn_score"])
            trial.hyperparameters.values["k"] = int(record["metrics"]["k"])

    def get_best_trials(self, num_trials: int = 1) -> list[Trial]:
        """Return the best-scoring completed trials. Ties go to the smaller, cheaper network."""
        completed = [t for t in self.trials.values() if t.status == TrialStatus.COMPLETED]
        return sorted(completed, key=lambda t: (-t.score, setting_of(t).cost))[:num_trials]


def metrics_of(trial: Trial) -> dict[str, Any]:
    return {name: float(trial.metrics.get_last_value(name)) for name in trial.metrics.metrics}

"""The oracle of `NNTrfTuner`: KerasTuner's interface over the journal."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_nntrf.tuning.journal import Journal
from keras_nntrf.tuning.proposals import Advice, GridWalk, setting_of
from keras_nntrf.tuning.space import Setting, Space


class JournalOracle(keras_tuner.Oracle):
    """Records only ended trials, a line each.

    The stock bookkeeping rewrites its whole state several times a trial, cannot reload a file that
    a kill cut short, and keeps its lock after Ctrl-C.
    """

    def __init__(
        self, space: Space, journal: Journal, advisor: keras_tuner.Oracle | None, limit: int | None
    ) -> None:
        self._space, self._grid = space, space.grid()
        self._journal, self._advisor = journal, advisor
        super().__init__(
            keras_tuner.Objective("knn_score", "max"),
            max_trials=min(limit or len(self._grid), len(self._grid)),
            seed=1,
        )
        space.declare(self.hyperparameters)
        self.on_trial_end: Callable[[], None] = lambda: None
        self._proposer: GridWalk | Advice = GridWalk(self._grid, self.max_trials)
        self.reload()

    def _trial(self, trial_id: str, setting: Setting) -> Trial:
        # The trials share the space, which never changes; a deep copy would double their cost.
        hyperparameters = copy.copy(self.hyperparameters)
        hyperparameters.values = self._space.to_values(setting)
        return Trial(hyperparameters, trial_id)

    def save(self) -> None:
        """Nothing is left to save: each trial is written as it ends."""

    def reload(self) -> None:
        self.trials: dict[str, Trial] = {}
        for trial_id, record in self._journal.trials.items():
            self.trials[trial_id] = self._trial(trial_id, Setting.from_values(record["values"]))
            self.update_trial(trial_id, record["metrics"])
            self._close(self.trials[trial_id], record["error"])

    def restart(self) -> None:
        """Get ready for a search, in which trials that failed or never ended run again."""
        self.reload()
        self.trials = {
            key: t for key, t in self.trials.items() if t.status == TrialStatus.COMPLETED
        }
        self.ongoing_trials: dict[str, Trial] = {}
        self.tuner_ids: set[str] = set()
        if self._advisor is None:
            self._proposer = GridWalk(self._grid, self.max_trials)
        else:
            self._proposer = Advice(self._advisor, self.hyperparameters, self._grid)

    def create_trial(self, tuner_id: str) -> Trial:
        if tuner_id in self.ongoing_trials:
            return self.ongoing_trials[tuner_id]
        proposal = None
        if len(self.trials) < self.max_trials:
            tried = {self._grid[int(key)]: trial for key, trial in self.trials.items()}
            proposal = self._proposer.propose(tuner_id, tried)
        if proposal is None:
            self.tuner_ids.discard(tuner_id)
            return Trial(self.get_space(), "none", TrialStatus.STOPPED)
        self.tuner_ids.add(tuner_id)
        # A trial's id is its place in the grid, whichever oracle chose it.
        trial_id = str(self._grid.index(proposal)).zfill(len(str(len(self._grid))))
        trial = self._trial(trial_id, proposal)
        self.trials[trial.trial_id] = self.ongoing_trials[tuner_id] = trial
        return trial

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
        self._journal.add_trial(
            {"trial": trial.trial_id, "values": values, "metrics": metrics, "error": error}
        )
        self._close(trial, error)
        self.on_trial_end()
        self.ongoing_trials = {key: t for key, t in self.ongoing_trials.items() if t is not trial}

    def _close(self, trial: Trial, error: str | None) -> None:
        trial.status = TrialStatus.COMPLETED if error is None else TrialStatus.FAILED
        trial.message = error
        if error is None:
            metrics = metrics_of(trial)
            trial.score = metrics["knn_score"]
            trial.hyperparameters.values["k"] = int(metrics["k"])

    def get_best_trials(self, num_trials: int = 1) -> list[Trial]:
        """The best of the completed trials. Ties go to the smaller, cheaper setting."""
        completed = [t for t in self.trials.values() if t.status == TrialStatus.COMPLETED]
        return sorted(completed, key=lambda t: (-t.score, setting_of(t).cost))[:num_trials]


def metrics_of(trial: Trial) -> dict[str, Any]:
    return {name: float(trial.metrics.get_last_value(name)) for name in trial.metrics.metrics}

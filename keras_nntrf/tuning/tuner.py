"""`NNTrfTuner`, which runs a search alone, as a chief or as a worker."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import keras_tuner
import numpy as np
import pandas as pd
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_nntrf.backend import files
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import checks
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.reading import read_rows
from keras_nntrf.data.sources import Source
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import read_for_folds
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.methods.network.fitting import load_training_code
from keras_nntrf.pipeline.model import steps_of
from keras_nntrf.tuning import distributed
from keras_nntrf.tuning.distributed import Chief, Worker
from keras_nntrf.tuning.hypermodel import NNTrfHyperModel
from keras_nntrf.tuning.journal import Journal, Record
from keras_nntrf.tuning.oracle import JournalOracle, checked_oracle, metrics_of, setting_of
from keras_nntrf.tuning.space import TrialSettings
from keras_nntrf.tuning.study import Study

_OTHER_DATA = "other data, weights or folds (a splitter needs a `random_state`)"

# The smallest value of each setting. A winner there is not on an edge that could be moved.
_LEAST = {"size": 1, "iterations": 1, "decay": 0, "hidden_size": 1}


class NNTrfTuner(keras_tuner.Tuner):
    """A KerasTuner search of `NNTrfLayer` hyperparameters, scored by cross-validated KNN.

    Args:
        hypermodel: The space. By default that of the search in `directory`, or `NNTrfHyperModel()`.
        oracle: One of KerasTuner's random or Bayesian oracles, to choose the trials. By default the
            whole grid is walked. No setting is tried twice.
        max_trials: The most trials. By default the oracle's, or the whole grid. A part of the
            grid is spread over all of it.
        directory: Where to keep the search, so that it can resume. By default nothing is written.
        project_name: The folder within `directory`. The default is `"nntrf"`.
        overwrite: Whether `search` discards an earlier search in that folder. Other files stay.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> space = nntrf.NNTrfHyperModel(size=[1, 4], iterations=50, hidden_size=None)
    >>> tuner = nntrf.NNTrfTuner(space)
    >>> tuner.search(x, y, verbose=0)
    >>> tuner.get_best_layer().size
    4
    """

    def __init__(
        self,
        hypermodel: NNTrfHyperModel | None = None,
        *,
        oracle: keras_tuner.Oracle | None = None,
        max_trials: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        project_name: str | None = None,
        overwrite: bool = False,
    ) -> None:
        if not isinstance(hypermodel, NNTrfHyperModel | None):
            raise ValueError(f"`hypermodel` must be an `NNTrfHyperModel`. Received: {hypermodel!r}")
        advisor = checked_oracle(oracle)
        limit = checks.optional_count("max_trials", max_trials) or (oracle and oracle.max_trials)
        project_name = project_name or "nntrf"
        parent = files.local_folder("directory", directory)
        self._folder = None if parent is None else parent / project_name
        self._overwrite = checks.flag("overwrite", overwrite)
        self._journal = Journal(self._folder)
        self._study: Study | None = None
        self._failure: Exception | None = None
        if not overwrite:
            self._journal.read()
        header = self._journal.header
        if hypermodel is None:
            saved = header and NNTrfHyperModel.from_description(header["settings"])
            hypermodel = saved or NNTrfHyperModel()
        self._adopt_header(hypermodel)
        self._oracle = JournalOracle(hypermodel.space, self._journal, advisor, limit)
        super().__init__(self._oracle, hypermodel, directory=directory, project_name=project_name)
        # On a worker KerasTuner has put its client here, which hangs once the chief has left.
        self._client: Any = self.oracle
        self.oracle: keras_tuner.Oracle = self._oracle

    def _adopt_header(self, hypermodel: NNTrfHyperModel) -> None:
        header = self._journal.header
        if header is None:
            return
        if differing := hypermodel.differences_from(header["settings"]):
            raise self._conflict(f"other settings ({', '.join(differing)})")
        hypermodel.drawn_seed = header["seed"]

    def _conflict(self, what: str) -> ValueError:
        if distributed.role() == "worker":
            return ValueError(f"The chief's search has {what}. All processes need the same.")
        return ValueError(
            f"{self._folder} holds a search with {what}. Use another `directory` or "
            "`project_name`, or pass `overwrite=True` to discard that search."
        )

    @property
    def project_dir(self) -> str:
        """The folder in which the hyperparameter search is saved. `search` creates it."""
        return "(memory)" if self._folder is None else str(self._folder)

    def save(self) -> None:
        """Do nothing, since each tuning trial is saved as it ends."""

    def reload(self) -> None:
        """Read the search's saved trials again, as when another process is running them."""
        self._journal.read()
        self._adopt_header(self.hypermodel)
        self._oracle.reload()

    def search(
        self,
        x: Any,
        y: Any = None,
        *,
        validation_data: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        verbose: int | str = "auto",
        memory_budget: int | None = None,
        **others: Any,
    ) -> None:
        """Run the remaining hyperparameter trials, then refit the best on all rows of `x`.

        Under KerasTuner's chief and workers, every process makes this same call, and has all
        results once it returns.

        Args:
            x, y: As for `adapt`. A table may have text and categorical columns.
            validation_data: `(x, y)`, `(x, y, weight)` or a dataset to score on, in place of `cv`.
            groups: A group per row. No group is then on both sides of a fold.
            sample_weight: A weight per row, for training, the neighbours' votes and the score.
            class_weight: A dict from label to weight, or `"balanced"`, for training and the votes.
            verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.
            memory_budget: The most bytes of data to search on. Of larger data the search uses a
                seeded, stratified sample, and refits on all of it. The default is 2 GiB.
        """
        verbose = checks.verbosity(verbose)
        data = {"sample_weight": sample_weight, "class_weight": class_weight, **others}
        data |= {"validation_data": validation_data, "groups": groups}
        data["memory_budget"] = memory_budget

        def read() -> Study:
            return self.hypermodel.study(x, y, **data)

        if distributed.role() == "worker":
            self._work_for_chief(read)
        else:
            with files.locked(self._folder, "search"):
                self._lead(read, verbose)
        self._warn_of_failures()
        results = self.results().dropna(subset="knn_score")
        if self._study is not None and not results.empty:
            warn_if_on_edge(results, self._study.chosen_ks)

    def _lead(self, read: Callable[[], Study], verbose: int) -> None:
        """Run the hyperparameter search alone, or as the chief that directs the workers."""
        if not self._overwrite or self._journal.header is not None:
            self.reload()
        study, earlier = read(), (dict(vars(self._journal)), self._study)
        load_training_code(verbose)
        resumed = self._begin(study)
        try:
            self._show_progress(verbose)
            if distributed.role() == "chief":
                self.oracle = chief = Chief(self._oracle, self._journal)
                chief.serve(super().search, self._save_winner)
            else:
                with one_blas_thread:  # also for a Bayesian oracle's many small products
                    super().search()
                self._save_winner()
        except BaseException:
            if self._folder is None and earlier[1] is not None and not resumed:
                vars(self._journal).update(earlier[0])
                self._study = earlier[1]
                self._oracle.reload()
            raise
        finally:
            self.oracle = self._oracle
            study.release()

    def _work_for_chief(self, read: Callable[[], Study]) -> None:
        grid = self.hypermodel.space.grid()
        worker = Worker(self._client, self.tuner_id, grid, self._finished_journal)
        with worker.joined() as header:
            self._journal.mirror(header, [])
            self._adopt_header(self.hypermodel)
            study = read()
            if study.digest != header["data"]:
                raise self._conflict(_OTHER_DATA)
            self._study = study
            self._oracle.restart(worker)
            self._oracle.on_trial_end = worker.report
            try:
                super().search()
                self._journal.mirror(header, worker.all_records())
            finally:
                study.release()
                self._oracle.reload()

    def _finished_journal(self, time_is_up: bool) -> Journal | None:
        """Load the search's log if all trials succeeded, or ended and time is up. Else None."""
        journal = Journal(self._folder)
        if time_is_up or not self._overwrite:
            journal.read()
        ended = [trial for trial in journal.trials.values() if time_is_up or not trial["error"]]
        return journal if len(ended) >= self._oracle.max_trials else None

    def _begin(self, study: Study) -> bool:
        """Start the search's trial log, and return whether it resumes an earlier search."""
        header = self._journal.header
        same = header is not None and header["data"] == study.digest
        if header is not None and not same and self._folder and not self._overwrite:
            raise self._conflict(_OTHER_DATA)
        described = {"settings": self.hypermodel.describe(), "seed": self.hypermodel.drawn_seed}
        weights = study.class_weight
        if isinstance(weights, Mapping):  # as pairs, since JSON would turn the labels into text
            weights = [[np.array(label).item(), float(value)] for label, value in weights.items()]
        described |= {"class_weight": weights, "score": study.scoring.name}
        described |= {"data": study.digest}
        self._journal.begin(described, keep=same)
        self._study = study
        self._oracle.restart()
        return same

    def _show_progress(self, verbose: int) -> None:
        oracle, name = self._oracle, "best_knn_score"
        total = max(oracle.max_trials, len(oracle.trials))
        bar = keras.utils.Progbar(
            total, verbose=verbose, stateful_metrics=[name], unit_name="trial"
        )

        def update(record: Record | None = None) -> None:
            ended = [t for t in oracle.trials.values() if t.status != TrialStatus.RUNNING]
            scores = [trial.score for trial in ended if trial.score is not None]
            bar.update(len(ended), [(name, max(scores))] if scores else [])

        oracle.on_trial_end = update if verbose else lambda record: None
        update()

    def run_trial(self, trial: Trial, *args: Any, **kwargs: Any) -> dict[str, float]:
        assert self._study is not None
        try:
            return dict(self._study.score(setting_of(trial)))
        except Exception as error:
            # Raised from here, KerasTuner would print a traceback for every trial.
            trial.message = f"{type(error).__name__}: {error}"
            self._failure = error
            return {"knn_score": math.nan}

    def _failed_trials(self) -> list[Trial]:
        return [t for t in self._oracle.trials.values() if t.status == TrialStatus.FAILED]

    def _save_winner(self) -> None:
        if not (best := self._oracle.get_best_trials()):
            failed = self._failed_trials()
            message = f"All {len(failed)} trials failed. {failed[0].message}"
            raise RuntimeError(message) from self._failure
        assert self._study is not None
        (winner,) = best
        k_scores = self._k_scores(winner) or self._study.scores_by_k(setting_of(winner))
        self._journal.save_winner(winner.trial_id, self.load_model(winner), k_scores)

    def _k_scores(self, trial: Trial) -> list[Record] | None:
        """Return the saved score for each number of neighbours k, or None unless `trial` won."""
        saved = self._journal.winner or {}
        return saved.get("k_scores") if saved.get("winner") == trial.trial_id else None

    def _warn_of_failures(self) -> None:
        if failed := self._failed_trials():
            warn(
                f"{len(failed)} of {len(self._oracle.trials)} trials failed; see `results()`. "
                f"{failed[0].message}"
            )

    def _best_trials(self, count: int) -> list[Trial]:
        trials = self._oracle.get_best_trials(checks.count("the number of trials", count))
        if not trials:
            raise ValueError("No trial has completed. Call `search` first.")
        return trials

    def load_model(self, trial: Trial) -> keras.Model:
        model = self._journal.load_winner(trial.trial_id)
        if model is not None:
            return model
        if self._study is None:
            raise ValueError(
                "Only the winner of a finished search is saved, and its file must be unchanged. "
                "Call `search` with the same data first: it repeats no completed trial."
            )
        return self.hypermodel.refit(self._study, setting_of(trial), trial.hyperparameters["k"])

    def get_best_models(self, num_models: int = 1) -> list[keras.Model]:
        """Return the best pipelines, refitted on all rows: any encoder, the layer, then KNN."""
        return [self.load_model(trial) for trial in self._best_trials(num_models)]

    def get_best_hyperparameters(self, num_trials: int = 1) -> list[keras_tuner.HyperParameters]:
        """Return the best trials' hyperparameters, each with its best neighbour count `k`."""
        best = []
        for trial in self._best_trials(num_trials):
            best.append(copy.deepcopy(trial.hyperparameters))
            best[-1].values.update(setting_of(trial)._asdict())
        return best

    def get_best_layer(self, x: Any = None, y: Any = None) -> NNTrfLayer:
        """Return the best `NNTrfLayer`, refitted on the search's rows, or on `x` and `y` if given.

        The search's `class_weight` applies to `x` and `y` too.
        If the search used an encoder, the layer takes the outputs of the best model's encoder.
        """
        if x is None and y is not None:
            raise ValueError("`y` was given without `x`.")
        steps = steps_of(self.get_best_models()[0])
        layer = next(step for step in steps if isinstance(step, NNTrfLayer))
        if x is None:
            return layer
        by_class = (self._journal.header or {})["class_weight"]
        by_class = dict(by_class) if isinstance(by_class, list) else by_class
        source = Source(x, y, class_weight=by_class)
        layer = layer.unadapted_copy()
        if isinstance(steps[0], TableEncoder):
            table = read_for_folds(source, str(layer.task), keep_columns=True)
            rows: Rows = steps[0].transform_training_rows(table)
        else:
            rows = read_rows(source, layer.task)
        layer.fit_rows(rows, FitOptions())
        return layer

    def results(self) -> pd.DataFrame:
        """Return a row per ended trial, best first: setting, best `k`, score, `std` over folds."""
        trials = self._oracle.get_best_trials(len(self._oracle.trials)) + self._failed_trials()
        rows = [
            {
                "trial_id": trial.trial_id,
                **setting_of(trial)._asdict(),
                **metrics_of(trial),
                "status": trial.status,
                "error": trial.message,
            }
            for trial in trials
        ]
        names = ["trial_id", *TrialSettings._fields, "k", "knn_score", "std", "status", "error"]
        results = pd.DataFrame(rows, columns=names).astype({"k": "Int64", "hidden_size": "Int64"})
        header = self._journal.header or {}
        results.attrs["scoring"] = header.get("score") or header.get("settings", {}).get("scoring")
        if trials and (k_scores := self._k_scores(trials[0])):
            results.attrs["k_scores"] = k_scores
        return results


def warn_if_on_edge(results: pd.DataFrame, ks: Sequence[int]) -> None:
    """Warn if the best trial, first in `results`, is at an end of a hyperparameter's range."""
    winner, edges = results.iloc[0], []
    if len(ks) > 1 and winner["k"] in (ks[0], ks[-1]) and winner["k"] > 1:
        edges.append(_edge("k", winner["k"], ks[-1]))
    for name, least in _LEAST.items():
        values = pd.to_numeric(results[name], errors="coerce").astype(float)
        best = results["knn_score"].groupby(values).max()
        # Of two values, one always wins. Of equal scores, the cheaper one does.
        is_clear = len(best) > 2 and (best == winner["knn_score"]).sum() == 1
        value = values.iloc[0]
        if is_clear and value in best.index[[0, -1]] and value > least:
            edges.append(_edge(name, value, best.index[-1]))
    if edges:
        warn(
            f"The winner lies on the edge of the space: {', and '.join(edges)}. Values beyond that "
            "may score better. `plots.search` shows how much each setting matters."
        )


def _edge(name: str, value: float, largest: float) -> str:
    return f"{name}={value:g} is the {'largest' if value == largest else 'smallest'} tried"

"""The cross-validated score of KNN on the transformed rows, with training shared by trials."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_nntrf import neighbors
from keras_nntrf.backend.threads import one_blas_thread, side_by_side
from keras_nntrf.data import outliers
from keras_nntrf.data.table import Table, read_table
from keras_nntrf.method.decay import Use, choose_decay
from keras_nntrf.method.problem import Problem
from keras_nntrf.method.reduction import Reduction
from keras_nntrf.method.training import TrainingSettings
from keras_nntrf.scoring import Scoring
from keras_nntrf.tuning.space import Space, TrialSettings

_TRAININGS_KEPT = 16


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """What all trials of a search have in common."""

    space: Space
    restarts: int
    standardize: bool
    seed: int
    scoring: Scoring
    class_weight: Any
    has_default_k: bool


class Fold:
    """One split, with everything learned from its training side."""

    def __init__(self, train: Table, test: Table, config: SearchConfig) -> None:
        self._config, self._test = config, test
        weights = {"sample_weight": train.weights, "class_weight": config.class_weight}
        self.train = outliers.capped(
            read_table(train.inputs, train.y, task=train.y.task, **weights)
        )
        self._problem = Problem.supervised(
            self.train.without_absent_classes(), 1, config.standardize
        )
        self._reductions: dict[tuple[Any, ...], Reduction] = {}
        self._scores: dict[tuple[bytes, bool], np.ndarray] = {}

    def _reduction(self, trial: TrialSettings) -> Reduction:
        if trial.training_key not in self._reductions:
            if len(self._reductions) == _TRAININGS_KEPT:
                del self._reductions[next(iter(self._reductions))]
            problem, config = self._problem.with_hidden(trial.hidden_units), self._config
            use = Use.HIDDEN_LAYER if trial.hidden_size is None else Use.DIRECTIONS
            decay = choose_decay(problem, trial.decay, use)
            *earlier, most = config.space.iterations
            given = TrainingSettings(most, config.restarts, decay, config.seed)
            self._reductions[trial.training_key] = Reduction(problem, given, earlier)
        return self._reductions[trial.training_key]

    def scores(self, trial: TrialSettings, ks: Sequence[int]) -> np.ndarray:
        """The score for each k, from one query."""
        size = None if trial.hidden_size is None else trial.size
        transformation = self._reduction(trial).transformation(trial.iterations, size)
        # A run that has stopped has the same weights at every later count.
        key = hashlib.sha256(np.vstack(transformation.layer).tobytes()).digest(), trial.sigmoid
        if key not in self._scores:
            train, test = self.train, self._test
            # In float32 and centred, as the layers have them, so that the same rows become equal.
            rows, queries = (
                transformation.apply(side.x, trial.sigmoid).astype(np.float32)
                for side in (train, test)
            )
            center = (train.weights @ rows / train.weights.sum()).astype(np.float32)
            found = neighbors.nearest(rows - center, queries - center, max(ks))
            votes = neighbors.votes(train.y, train.weights, found, ks)
            score = self._config.scoring.of_predictions
            self._scores[key] = np.array([score(test.y, shares, test.weights) for shares in votes])
        return self._scores[key]


def cross_validate(
    trial: TrialSettings, splits: Sequence[Fold], ks: Sequence[int]
) -> list[dict[str, float]]:
    """For each k, the mean score over the folds and its spread. The folds train side by side."""
    with one_blas_thread:
        scores = np.array(list(side_by_side(lambda fold: fold.scores(trial, ks), splits)))
    # Rounded, so that the order of a sum does not decide a tie.
    return [
        {"knn_score": float(f"{mean:.12g}"), "k": k, "std": float(spread)}
        for k, mean, spread in zip(ks, scores.mean(axis=0), scores.std(axis=0), strict=True)
    ]

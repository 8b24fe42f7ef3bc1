"""The cross-validated score of KNN on the transformed rows, with training shared by trials."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_nntrf import neighbors
from keras_nntrf.backend.threads import one_blas_thread, side_by_side
from keras_nntrf.data import outliers
from keras_nntrf.data.table import Table, read_table
from keras_nntrf.method.problem import Problem
from keras_nntrf.method.reduction import Reduction
from keras_nntrf.method.training import TrainingSettings
from keras_nntrf.scoring import Scorer
from keras_nntrf.tuning.space import Space, TrialSettings

_TRAININGS_KEPT = 16


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """What all trials of a search have in common."""

    space: Space
    restarts: int
    standardize: bool
    seed: int
    scorer: Scorer
    class_weight: Any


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
        self._reductions: dict[tuple[int, float], Reduction] = {}
        self._scores: dict[tuple[bytes, bool], np.ndarray] = {}

    def _reduction(self, training_key: tuple[int, float]) -> Reduction:
        if training_key not in self._reductions:
            if len(self._reductions) == _TRAININGS_KEPT:
                del self._reductions[next(iter(self._reductions))]
            (units, decay), config = training_key, self._config
            *earlier, most = config.space.iterations
            given = TrainingSettings(most, config.restarts, decay, config.seed)
            self._reductions[training_key] = Reduction(
                self._problem.with_hidden(units), given, earlier
            )
        return self._reductions[training_key]

    def scores(self, trial: TrialSettings, ks: Sequence[int]) -> np.ndarray:
        """The score for each k, from one query."""
        size = None if trial.hidden_size is None else trial.size
        transformation = self._reduction(trial.training_key).transformation(trial.iterations, size)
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
            score = functools.partial(self._config.scorer, test.y.values)
            self._scores[key] = np.array([score(shares, test.weights) for shares in votes])
        return self._scores[key]


def cross_validate(
    trial: TrialSettings, splits: Sequence[Fold], ks: Sequence[int]
) -> dict[str, float]:
    """The best mean score over the folds, its k, and its spread. The folds train side by side."""
    with one_blas_thread:
        scores = np.array(list(side_by_side(lambda fold: fold.scores(trial, ks), splits)))
    # Rounded, so that the order of a sum does not decide a tie.
    means = np.array([float(f"{mean:.12g}") for mean in scores.mean(axis=0)])
    best = int(means.argmax())
    return {"knn_score": float(means[best]), "k": ks[best], "std": float(scores[:, best].std())}

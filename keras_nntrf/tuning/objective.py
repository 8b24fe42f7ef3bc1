"""The cross-validated score of KNN on the transformed rows, with training shared by trials."""

import concurrent.futures
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

from keras_nntrf import folds, neighbors
from keras_nntrf.data.pieces import row_chunks
from keras_nntrf.data.samples import Samples
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import read_table
from keras_nntrf.scoring import Scorer
from keras_nntrf.training.blocks import Blocks, reserve, to_blocks
from keras_nntrf.training.network import Dense
from keras_nntrf.training.problem import Problem
from keras_nntrf.training.projection import Projection
from keras_nntrf.training.resident import ResidentRuns
from keras_nntrf.training.restarts import ranked
from keras_nntrf.training.runs import Runs, restarts_of
from keras_nntrf.tuning.space import Setting, Space

_FAMILIES_KEPT = 16
_FOLDS_AT_ONCE = 6


@dataclasses.dataclass(frozen=True)
class Protocol:
    """What all trials of a search have in common."""

    space: Space
    restarts: int
    standardize: bool
    seed: int
    scorer: Scorer
    class_weight: Any
    num_rows: int  # of the final refit, which can then use the folds' programs


class _Trajectory:
    """One family's training on one fold, continued on demand, with its weights at each stop."""

    def __init__(self, problem: Problem, runs: Runs, stops: Sequence[int]) -> None:
        self.problem, self._runs, self._stops = problem, runs, stops
        self._snapshots: dict[int, list[list[Dense]]] = {}
        self._projections: dict[int, Projection] = {}

    def at(self, iterations: int) -> list[list[Dense]]:
        """The restarts' weights, best first."""
        for stop in self._stops:
            if stop <= iterations and stop not in self._snapshots:
                self._runs.advance(stop)
                self._snapshots[stop] = list(map(self._runs.layers, ranked(self._runs.losses)))
        return self._snapshots[iterations]

    def projection(self, iterations: int) -> Projection:
        if iterations not in self._projections:
            decay, restarts = self._runs.runs[0].decay, self.at(iterations)
            self._projections[iterations] = Projection(self.problem, restarts, decay, iterations)
        return self._projections[iterations]


class Fold:
    """One split, with everything learned from its training side."""

    def __init__(self, train: Samples, test: Samples, protocol: Protocol) -> None:
        self._protocol, self._test = protocol, test
        self._table = read_table(
            train.x,
            train.targets,
            task=train.targets.task,
            sample_weight=train.weights,
            class_weight=protocol.class_weight,
        )
        self.num_rows = len(self._table.x)
        self._frames: dict[int, tuple[Problem, Blocks]] = {}
        self._families: dict[tuple[int, float], _Trajectory] = {}
        self._scores: dict[tuple[bytes, bool], np.ndarray] = {}

    def _frame(self, size: int) -> tuple[Problem, Blocks]:
        if size not in self._frames:
            table, protocol = self._table.without_absent_classes(), self._protocol
            problem = Problem.supervised(table, size, protocol.standardize, size)
            reserve(problem.frame, protocol.num_rows)
            self._frames[size] = problem, to_blocks(problem, table)
        return self._frames[size]

    def trajectory(self, setting: Setting) -> _Trajectory:
        if setting.family not in self._families:
            if len(self._families) == _FAMILIES_KEPT:
                del self._families[next(iter(self._families))]
            (units, decay), protocol = setting.family, self._protocol
            frame, blocks = self._frame(protocol.space.frame_size(units))
            problem = dataclasses.replace(frame, network=frame.network.resized(units))
            runs = restarts_of(problem.network, decay, protocol.seed, protocol.restarts)
            stops = protocol.space.iterations
            self._families[setting.family] = _Trajectory(
                problem, ResidentRuns(problem, blocks, runs), stops
            )
        return self._families[setting.family]

    def hidden_layer(self, setting: Setting) -> Dense:
        trajectory = self.trajectory(setting)
        if setting.hidden_size is None:
            return trajectory.at(setting.iterations)[0][0]
        kernel, _ = trajectory.projection(setting.iterations).by_count(setting.size)
        return kernel, np.zeros(kernel.shape[1])

    def scores(self, setting: Setting, ks: Sequence[int]) -> np.ndarray:
        """The score for each k, from one query."""
        kernel, bias = self.hidden_layer(setting)
        # A run that has stopped has the same weights at every later count.
        key = hashlib.sha256(kernel.tobytes() + bias.tobytes()).digest(), setting.sigmoid
        if key not in self._scores:
            scaling = self.trajectory(setting).problem.scaling
            rows, queries = (
                _outputs(x, scaling, kernel, bias, setting.sigmoid)
                for x in (self._table.x, folds.matrix(self._test))
            )
            # `KNNLayer` centres in float32 too, so the same rows become equal in both.
            center = np.average(rows, axis=0, weights=self._table.weights).astype(np.float32)
            found = neighbors.nearest(rows - center, queries - center, max(ks))
            self._scores[key] = self._vote(found, ks)
        return self._scores[key]

    def _vote(self, found: np.ndarray, ks: Sequence[int]) -> np.ndarray:
        targets, test = self._table.y, self._test
        totals, mass = np.zeros((len(found), targets.width)), np.zeros((len(found), 1))
        scores = []
        for k, neighbor in enumerate(found.T, start=1):
            weight = self._table.weights[neighbor]
            mass[:, 0] += weight
            if targets.classes is None:
                totals += targets.values[neighbor] * weight[:, None]
            else:
                totals[np.arange(len(found)), targets.values[neighbor]] += weight
            if k in ks:
                scores.append(
                    self._protocol.scorer(test.targets.values, totals / mass, test.weights)
                )
        return np.array(scores)


def _outputs(
    x: np.ndarray, scaling: Scaling, kernel: np.ndarray, bias: np.ndarray, sigmoid: bool
) -> np.ndarray:
    """The layer's outputs in float32, in which a saturated sigmoid is exactly 1."""
    parts = [neighbors.product(scaling.apply(x[rows]), kernel) for rows in row_chunks(*x.shape)]
    z = (np.concatenate(parts) + bias).astype(np.float32)
    return scipy.special.expit(z) if sigmoid else z


def cross_validate(setting: Setting, splits: Sequence[Fold], ks: Sequence[int]) -> dict[str, float]:
    """The best mean score over the folds, its k, and its spread. The folds train side by side."""
    with concurrent.futures.ThreadPoolExecutor(_FOLDS_AT_ONCE) as pool:
        scores = np.array(list(pool.map(lambda fold: fold.scores(setting, ks), splits)))
    # Rounded, so that the order of a sum does not decide a tie.
    means = np.array([float(f"{mean:.12g}") for mean in scores.mean(axis=0)])
    best = int(means.argmax())
    return {"knn_score": float(means[best]), "k": ks[best], "std": float(scores[:, best].std())}

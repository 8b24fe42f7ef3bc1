"""Intervals and sets of classes that hold the truth as often as was asked (conformal prediction).

Each held-out row gets a score for how far its prediction missed. A new row is exchangeable with
those, so its own score stays below their quantile as often as that quantile says (Vovk, Gammerman
and Shafer).

For a class, the score is the probability that the true one got, which gives the smallest sets
(Sadinle, Lei and Wasserman). For several labels it is the least probability of a true one.

For a number, the score is the residual over its expected size (Papadopoulos). Small boosted trees
learn that size from the prediction and the columns, and are cross-fitted too. Each end of the
interval has its own quantile, so skewed residuals make it lopsided.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import map_rows
from keras_nntrf.data.columns import FLOAT32_MAX
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.methods.boosting import REPRODUCIBLE
from keras_nntrf.methods.trees import Trees, depth_for
from keras_nntrf.validation.cross_fitting import cross_fit


@dataclasses.dataclass(frozen=True)
class ConformalSettings:
    """The method's constants.

    Attributes:
        num_steps: The number of steps in which the scores' quantiles are kept.
        most_columns: The trees look at the first inputs of a step that are no wider than this.
        most_targets: With more, an interval has the same width in every row.
        least_size: Is added to each residual's size, as a share of their mean. No size is then 0.
        num_folds, num_rounds, num_leaves, parameters: Those of the trees.
        rounding: The share of a probability that another runtime's rounding may take.
    """

    num_steps: int = 1000
    most_columns: int = 500
    most_targets: int = 10
    least_size: float = 0.03
    num_folds: int = 4
    num_rounds: int = 120
    num_leaves: int = 8
    parameters: tuple[tuple[str, Any], ...] = (
        ("objective", "gamma"),
        ("eta", 0.08),
        ("min_data_in_leaf", 25),
        ("extra_trees", True),
    )
    rounding: float = 1e-6


SETTINGS = ConformalSettings()
_ROWS_PER_CHUNK = 512


class Scores(NamedTuple):
    """What the held-out rows have shown."""

    quantiles: np.ndarray  # with a column for each numeric target, or else one
    num_rows: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, rows: Table) -> "Scores":
        shares = np.linspace(0, 1, SETTINGS.num_steps + 1)
        found = np.zeros((len(shares), scores.shape[1]))
        if len(rows):
            found = np.quantile(scores, shares, 0, weights=rows.weights, method="inverted_cdf")
        return cls(found, np.array([len(rows)]))

    def thresholds(self, coverage: float, has_two_ends: bool) -> np.ndarray:
        """A row of the lowest and one of the highest scores that are accepted."""
        missed, count = (1 - coverage) / (1 + has_two_ends), int(self.num_rows[0])
        if not count:
            raise ValueError(
                "A coverage needs rows that the model has not learned from, but it could hold none "
                "out. Adapt on more rows that differ from each other."
            )
        if count < (needed := math.ceil(round(1 / missed, 6)) - 1):
            raise ValueError(
                f"A coverage of {coverage:g} needs {needed:,} held-out rows, but this model had "
                f"{count:,}. Ask for a lower coverage, or adapt on more distinct rows."
            )
        # The new row could be the most extreme of all, so it counts among them.
        rank = math.floor(round(missed * (count + 1), 6))
        step = max(math.ceil(rank / count * SETTINGS.num_steps) - 1, 0)
        return self.quantiles[[step, -1 - step]]


def fit_sets(held: Table, probabilities: np.ndarray) -> Scores:
    """For held-out rows and their predictions."""
    if isinstance(held.y, Classes):
        scores = np.take_along_axis(probabilities, held.y.values[:, None], axis=1)
    else:
        scores = np.where(held.y.values, probabilities, 1).min(axis=1, keepdims=True)
    return Scores.of(scores, held)


def label_sets(probabilities: Tensor, thresholds: Tensor) -> Tensor:
    return probabilities >= thresholds[0] * (1 - SETTINGS.rounding)


def fit_intervals(held: Table) -> tuple[Scores, Trees | None]:
    """The columns of the held-out rows begin with their predictions."""
    residuals = held.y.values - held.x[:, : held.y.width]
    if held.y.width > SETTINGS.most_targets or not len(held):
        return Scores.of(residuals, held), None
    usual = np.abs(residuals).mean(axis=0)
    sizes = np.abs(residuals) / np.where(usual > 0, usual, 1) + SETTINGS.least_size
    rows = held.replace(targets=Numbers(sizes), row_numbers=np.arange(len(held)))

    def fit(train: Table) -> Callable[[np.ndarray], np.ndarray]:
        trees = _fit_sizes(train)
        return lambda x: _sizes(trees, x)

    # A splitter may have held out only one set of rows, which then needs folds of its own.
    shuffled = rows.replace(relations=rows.relations.replace(sides=None))
    found = cross_fit(rows, fit, SETTINGS.num_folds) or cross_fit(shuffled, fit, SETTINGS.num_folds)
    if found is None:
        return Scores.of(residuals, held), None
    scores = residuals[found.row_numbers] / found.outputs
    return Scores.of(scores, held.take(found.row_numbers)), _fit_sizes(rows)


def limits_of(targets: np.ndarray) -> np.ndarray:
    """A row of the lowest and one of the highest ends, which keep the training targets' sign."""
    has_that_sign = [(targets < 0).any(axis=0), (targets > 0).any(axis=0)]
    return np.where(has_that_sign, [[-FLOAT32_MAX], [FLOAT32_MAX]], 0)


def interval(x: Tensor, thresholds: Tensor, limits: Tensor, trees: Trees | None) -> Tensor:
    """The lower ends and then the upper ones, for rows that begin with their predictions."""
    ops, predictions = backend.ops_for(x), x[:, : thresholds.shape[1]]
    sizes = 1.0 if trees is None else _sizes(trees, x)
    ends = (predictions + sizes * thresholds[end] for end in (0, 1))
    return ops.concatenate([ops.minimum(ops.maximum(v, limits[0]), limits[1]) for v in ends], 1)


def _fit_sizes(rows: Table) -> Trees:
    import lightgbm

    size = {"num_leaves": SETTINGS.num_leaves, "max_depth": depth_for(SETTINGS.num_leaves)}
    parameters = dict(SETTINGS.parameters) | REPRODUCIBLE | size
    models, weights = [], rows.weights / rows.weights.mean()
    for sizes in rows.y.values.T:
        data = lightgbm.Dataset(rows.x, sizes.astype(np.float32), weight=weights)
        booster = lightgbm.train(parameters, data, SETTINGS.num_rounds, keep_training_booster=True)
        models.append(booster.model_to_string())
    shape = rows.y.width, SETTINGS.num_rounds, SETTINGS.num_leaves
    return Trees.from_lightgbm(models, shape, np.full(rows.x.shape[1], np.nan))


def _sizes(trees: Trees, x: Tensor) -> Tensor:
    return backend.ops_for(x).exp(map_rows(trees.flattened().predict, x, _ROWS_PER_CHUNK))

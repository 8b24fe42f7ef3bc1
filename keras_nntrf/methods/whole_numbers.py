"""A test of whether whole numbers in `y` are amounts, such as prices, or the codes of classes.

A small forest learns the values as if they were classes, and is asked about held-out rows. If they
are amounts, it mistakes a row's value for the next one far more often than for a distant one. If
they are codes, their order means nothing, and its mistakes are spread without regard to it.
If it learns too little to tell, the values' frequencies decide: those of counts have one peak.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import find_neighbors


@dataclasses.dataclass(frozen=True)
class WholeNumberSettings:
    """The constants of the test of whether integer targets are quantities or class codes.

    Attributes:
        num_rows: The size of the sample.
        fewest_values: Fewer values are classes, as codes would too often look ordered by chance.
        most_single_rows: The share of the rows whose value may occur once, if they are classes.
        many_values: More values than this are amounts if nothing else tells.
        most_values: More values are tested by nearest neighbours, as a forest needs much memory.
        same_over_next, least_same: For codes, how many times as often a neighbour must have a
            row's own value as an adjacent one, and for what share of the rows.
        num_trees, rows_per_leaf, num_folds: The settings of the forest.
        num_shuffles, significance, centering_rounds: The settings of the permutation test.
        least_likeness, least_likeness_of_codes: The `_likeness` that amounts must exceed, and
            amounts that are numbered like codes.
        weak_kappa: Below this agreement beyond chance (Cohen's kappa), one peak means amounts.
        root_noise: How far the square roots of two equal frequencies can differ by chance.
    """

    num_rows: int = 4000
    fewest_values: int = 5
    most_single_rows: float = 0.1
    many_values: int = 30
    most_values: int = 300
    same_over_next: float = 5
    least_same: float = 0.1
    num_trees: int = 30
    rows_per_leaf: int = 3
    num_folds: int = 3
    num_shuffles: int = 500
    significance: float = 0.03
    centering_rounds: int = 3
    least_likeness: float = 0.35
    least_likeness_of_codes: float = 0.5
    weak_kappa: float = 0.1
    root_noise: float = 1.5


SETTINGS = WholeNumberSettings()


def are_amounts(sample: Table) -> bool:
    """Tell whether the integer targets of a shuffled `sample` are quantities, not class codes."""
    y = sample.y.values[:, 0]
    values, ranks, counts = np.unique(y, return_inverse=True, return_counts=True)
    if len(values) < SETTINGS.fewest_values:
        return False
    looks_like_codes = values[0] in (-1, 0, 1) and np.ptp(values) < 1.1 * len(values)
    if (counts == 1).sum() > SETTINGS.most_single_rows * len(sample):
        return True  # as classes, most of them could not be learned
    if len(values) > SETTINGS.most_values and not sample.is_sparse:
        return not _neighbors_share_values(sample, ranks)
    confusions = _confusions(sample, ranks)
    hits, lucky_hits = np.trace(confusions), np.trace(_by_chance(confusions))
    is_weak = hits - lucky_hits < SETTINGS.weak_kappa * (confusions.sum() - lucky_hits)
    if is_weak and np.ptp(values) < 2 * len(values) and _has_one_peak(values, counts):
        return True
    if _order_is_significant(confusions):
        least = SETTINGS.least_likeness_of_codes if looks_like_codes else SETTINGS.least_likeness
        return _likeness(confusions) > least
    # If `x` cannot predict the values, many that are not numbered like codes count as amounts.
    can_tell_apart = hits > 2 * lucky_hits
    return len(values) > SETTINGS.many_values and not looks_like_codes and not can_tell_apart


def _has_one_peak(values: np.ndarray, counts: np.ndarray) -> bool:
    """Tell whether the `counts` of the sorted `values` have a clear peak, and no clear dip."""
    roots = np.sqrt(np.bincount((values - values[0]).astype(int), counts))
    rims = np.minimum(np.maximum.accumulate(roots), np.maximum.accumulate(roots[::-1])[::-1])
    is_peaked = counts.max() > 2 * counts.min() and np.ptp(roots) > 2 * SETTINGS.root_noise
    return bool(is_peaked and (rims - roots).max() < SETTINGS.root_noise)


def _neighbors_share_values(sample: Table, ranks: np.ndarray) -> bool:
    """Tell whether a row's nearest neighbour has its value far more often than an adjacent one.

    Such values are class codes. Among amounts, an adjacent value is at least as common.
    """
    x = Scaling.of(sample).apply(sample.x)
    steps = [
        np.abs(ranks[train][find_neighbors(x[train], x[held], 1).positions[:, 0]] - ranks[held])
        for train, held in InnerFolds(sample, SETTINGS.num_folds).splits
    ]
    same, next_to = (sum(int((found == step).sum()) for found in steps) for step in (0, 1))
    return same > SETTINGS.same_over_next * (next_to + 1) and same > SETTINGS.least_same * len(x)


def _confusions(sample: Table, ranks: np.ndarray) -> np.ndarray:
    """Return a forest's out-of-fold confusion matrix of probabilities, `(values, values)`."""
    # Imported here, since it takes long and few programs need it.
    from sklearn.ensemble import ExtraTreesClassifier

    x: Any = sample.x.astype(np.float32)
    if sample.is_sparse:
        x = scipy.sparse.csr_matrix((np.nan_to_num(x.data), x.indices, x.indptr), x.shape)
    confusions = np.zeros((ranks.max() + 1,) * 2)
    for train, held in InnerFolds(sample, SETTINGS.num_folds).splits:
        forest = ExtraTreesClassifier(
            SETTINGS.num_trees, min_samples_leaf=SETTINGS.rows_per_leaf, random_state=0
        )
        forest.fit(x[train], ranks[train])
        places = np.ix_(ranks[held], forest.classes_)
        np.add.at(confusions, places, forest.predict_proba(x[held]))
    return confusions


def _by_chance(confusions: np.ndarray) -> np.ndarray:
    return np.outer(confusions.sum(axis=1), confusions.sum(axis=0)) / (confusions.sum() or 1.0)


def _steps_apart(order: np.ndarray) -> np.ndarray:
    return np.abs(order[:, None] - order)


def _order_is_significant(confusions: np.ndarray) -> bool:
    """Test by permutation whether a confusion matrix's errors favour numerically close classes."""
    chance, generator = _by_chance(confusions), np.random.default_rng(0)
    # On a log scale, so that rare values count too, and perfectly separate ones cannot dominate.
    excess = np.log((confusions + 0.1) / (chance + 0.1))
    is_mistake = 1 - np.eye(len(chance))
    # Centre the rows and columns, since some values are just mistaken more than others.
    for axis in (0, 1) * SETTINGS.centering_rounds:
        excess -= (excess * is_mistake).sum(axis, keepdims=True) / (len(chance) - 1)
    orders = [generator.permutation(len(chance)) for _ in range(SETTINGS.num_shuffles)]
    own, *others = ((excess * _steps_apart(o)).sum() for o in [np.arange(len(chance)), *orders])
    return bool(np.mean(np.array(others) <= own) < SETTINGS.significance)


def _likeness(confusions: np.ndarray) -> float:
    """Score how often adjacent classes are confused: 0 like distant ones, 1 like the true class.

    Codes are often sorted by kind, which makes their order significant. Their score stays low.
    """
    steps, chance = _steps_apart(np.arange(len(confusions))), _by_chance(confusions)
    own, near, far = (
        np.log((confusions[part].sum() + 0.1) / (chance[part].sum() + 0.1))
        for part in (steps == 0, steps == 1, steps >= 0.4 * len(steps))
    )
    return float((near - far) / max(own - far, 1e-9))

"""Telling whether whole numbers in `y` are amounts, such as prices, or the codes of classes.

A small forest learns the values as if they were classes, and is asked about held-out rows. If they
are amounts, it mistakes a row's value for the next one far more often than for a distant one. If
they are codes, their order means nothing, and its mistakes are spread without regard to it.
"""

from typing import Any

import numpy as np
import scipy.sparse

from keras_nntrf.data.table import Table
from keras_nntrf.validation.inner_folds import InnerFolds

SAMPLED_ROWS = 4000

_FEWEST_VALUES = 5  # of fewer, the codes of classes are too often in a telling order by chance
_MOST_SINGLE_ROWS = 0.1  # the share of the rows whose value may occur once, if they are classes
_MANY_VALUES = 30
_NUM_TREES, _ROWS_PER_LEAF, _NUM_FOLDS = 30, 3, 3
_NUM_SHUFFLES, _SIGNIFICANCE, _CENTERING_ROUNDS = 500, 0.03, 3
_LEAST_LIKENESS, _LEAST_LIKENESS_OF_CODES = 0.35, 0.5


def are_amounts(sample: Table) -> bool:
    """For rows in random order, whose targets are one column of whole numbers."""
    values, ranks, counts = np.unique(
        sample.y.values[:, 0], return_inverse=True, return_counts=True
    )
    if len(values) < _FEWEST_VALUES:
        return False
    looks_like_codes = values[0] in (-1, 0, 1) and np.ptp(values) < 1.1 * len(values)
    if (counts == 1).sum() > _MOST_SINGLE_ROWS * len(sample):
        return True  # as classes, most of them could not be learned
    confusions = _confusions(sample, ranks)
    if _order_is_significant(confusions):
        least = _LEAST_LIKENESS_OF_CODES if looks_like_codes else _LEAST_LIKENESS
        return _likeness(confusions) > least
    # If `x` cannot predict the values, many that are not numbered like codes count as amounts.
    can_tell_apart = np.trace(confusions) > 2 * np.trace(_by_chance(confusions))
    return len(values) > _MANY_VALUES and not looks_like_codes and not can_tell_apart


def _confusions(sample: Table, ranks: np.ndarray) -> np.ndarray:
    """For each value, the sum of its held-out rows' predicted probabilities for every value."""
    # Imported here, since it takes long and few programs need it.
    from sklearn.ensemble import ExtraTreesClassifier

    x: Any = sample.x.astype(np.float32)
    if sample.is_sparse:
        x = scipy.sparse.csr_matrix((np.nan_to_num(x.data), x.indices, x.indptr), x.shape)
    confusions = np.zeros((ranks.max() + 1,) * 2)
    for train, held in InnerFolds(sample, _NUM_FOLDS).splits:
        forest = ExtraTreesClassifier(_NUM_TREES, min_samples_leaf=_ROWS_PER_LEAF, random_state=0)
        forest.fit(x[train], ranks[train])
        places = np.ix_(ranks[held], forest.classes_)
        np.add.at(confusions, places, forest.predict_proba(x[held]))
    return confusions


def _by_chance(confusions: np.ndarray) -> np.ndarray:
    return np.outer(confusions.sum(axis=1), confusions.sum(axis=0)) / (confusions.sum() or 1.0)


def _steps_apart(order: np.ndarray) -> np.ndarray:
    return np.abs(order[:, None] - order)


def _order_is_significant(confusions: np.ndarray) -> bool:
    """A permutation test: do mistakes go to nearer values in their own order than in others?"""
    chance, generator = _by_chance(confusions), np.random.default_rng(0)
    # On a log scale, so that rare values count too, and perfectly separate ones cannot dominate.
    excess = np.log((confusions + 0.1) / (chance + 0.1))
    is_mistake = 1 - np.eye(len(chance))
    for axis in (0, 1) * _CENTERING_ROUNDS:  # some values are just mistaken more than others
        excess -= (excess * is_mistake).sum(axis, keepdims=True) / (len(chance) - 1)
    orders = [generator.permutation(len(chance)) for _ in range(_NUM_SHUFFLES)]
    own, *others = ((excess * _steps_apart(o)).sum() for o in [np.arange(len(chance)), *orders])
    return bool(np.mean(np.array(others) <= own) < _SIGNIFICANCE)


def _likeness(confusions: np.ndarray) -> float:
    """1 if the next value is predicted as readily as a row's own, and 0 if as a distant one.

    Codes are often sorted by kind, which makes their order significant. Their likeness stays low.
    """
    steps, chance = _steps_apart(np.arange(len(confusions))), _by_chance(confusions)
    own, near, far = (
        np.log((confusions[part].sum() + 0.1) / (chance[part].sum() + 0.1))
        for part in (steps == 0, steps == 1, steps >= 0.4 * len(steps))
    )
    return float((near - far) / max(own - far, 1e-9))

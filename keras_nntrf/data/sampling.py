"""Random samples and folds that depend on what the rows hold, not on their order or batches."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.data import sources
from keras_nntrf.data.hashing import content_hashes, row_hashes
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes

_FEWEST_PER_CLASS = 20


def shuffled_sample(rows: Rows, count: int, seed: int) -> Table:
    """About `count` rows in random order, with each class in proportion, and rare ones kept.

    Equal rows become one, with their weights added. So none is ever held out from its own copy.
    """
    quotas = _quotas(rows, count)

    def candidates(chunk: Table) -> Table:
        return _first_of_each_class(_distinct_shuffled(chunk, seed), quotas)

    def of_all(parts: Iterable[Table]) -> Table:
        return functools.reduce(lambda a, b: candidates(_joined(a, b)), parts, rows.layout)

    if isinstance(rows, Table):
        return candidates(rows)
    if rows.team.size == 1:
        return of_all(rows.map(lambda _, chunk: candidates(chunk)))
    found = rows.team.gather(lambda: _to_lists(of_all(rows.map(lambda _, c: candidates(c)))))
    return of_all(_from_lists(saved, rows.layout) for saved in found if len(saved[-1]))


def fold_numbers(shuffled: Table, num_folds: int) -> np.ndarray:
    """Each row's fold. Every class is dealt evenly over the folds."""
    folds = np.empty(len(shuffled), int)
    folds[np.argsort(shuffled.y.strata(), kind="stable")] = np.arange(len(folds)) % num_folds
    return folds


def _quotas(rows: Rows, count: int) -> np.ndarray:
    """The most rows to take from each class."""
    targets, num_rows = rows.layout.y, rows.summary.num_rows
    num_classes = targets.width if isinstance(targets, Classes) else 1
    if num_rows <= count or num_classes == 1:
        return np.full(num_classes, count)
    sizes = rows.total(lambda chunk: np.bincount(chunk.y.strata(), minlength=num_classes))
    return quotas_for(sizes, count)


def quotas_for(sizes: np.ndarray, count: int) -> np.ndarray:
    """The same for classes of known sizes."""
    return np.maximum(sizes * count // sizes.sum(), min(_FEWEST_PER_CLASS, count // len(sizes) + 1))


def _distinct_shuffled(table: Table, seed: int) -> Table:
    keys = np.concatenate([content_hashes(table.x[part], seed) for part in chunks_of(table.x)])
    labels = row_hashes(np.zeros((len(table), 1)), table.y.values, np.ones(len(table)))
    order = np.lexsort((labels, keys))
    keys, labels = keys[order], labels[order]
    starts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]) | (labels[1:] != labels[:-1])))
    weights = np.add.reduceat(table.weights[order], starts)
    return dataclasses.replace(table.take(order[starts]), weights=weights)


def _first_of_each_class(table: Table, quotas: np.ndarray) -> Table:
    if len(table) <= quotas.min():
        return table
    classes = table.y.strata()
    return table.take(pd.Series(classes).groupby(classes).cumcount().to_numpy() < quotas[classes])


def _with_rows(layout: Table, x: Any, targets: np.ndarray, weights: np.ndarray) -> Table:
    features = dataclasses.replace(layout.features, values=x)
    return Table(features, dataclasses.replace(layout.y, values=targets), weights)


def _joined(first: Table, second: Table) -> Table:
    parts = [(table.x, table.y.values, table.weights) for table in (first, second) if len(table)]
    return _with_rows(first, *sources.join(parts)) if parts else first


def _to_lists(table: Table) -> list[Any]:
    """For other workers. Dense rows also travel as their non-zeros."""
    x = scipy.sparse.csr_array(table.x)
    return [x.data, x.indices, x.indptr, table.y.values, table.weights]


def _from_lists(saved: list[Any], layout: Table) -> Table:
    *entries, targets, weights = map(np.array, saved)
    x = scipy.sparse.csr_array(tuple(entries), (len(weights), layout.x.shape[1]))
    return _with_rows(layout, x if layout.features.is_sparse else x.toarray(), targets, weights)

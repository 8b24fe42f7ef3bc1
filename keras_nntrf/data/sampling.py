"""Random samples of rows.

Every sample is drawn the same way: the rows are put in a random order, and each class takes its
quota from the front. Quotas follow the classes' sizes, but leave a rare class some rows.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.data import sources
from keras_nntrf.data.hashing import content_hashes, row_hashes
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes

_FEWEST_PER_CLASS = 20


def ranks_in_groups(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many of the same group come before it."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def take_quotas(order: np.ndarray, strata: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """The first positions in `order` from each stratum, up to its quota."""
    return order[ranks_in_groups(strata[order]) < quotas[strata[order]]]


def _quotas(sizes: np.ndarray, count: int) -> np.ndarray:
    return np.maximum(sizes * count // sizes.sum(), min(_FEWEST_PER_CLASS, count // len(sizes) + 1))


def sample_positions(
    weights: np.ndarray, count: int, seed: int = 0, strata: np.ndarray | None = None
) -> np.ndarray:
    """The positions of about `count` rows that have weight, in random order."""
    strata = np.zeros(len(weights), int) if strata is None else strata
    order = np.random.default_rng(seed).permutation(np.flatnonzero(weights))
    return take_quotas(order, strata, _quotas(np.bincount(strata[order]), count))


def sample_rows(rows: Rows, count: int, seed: int) -> Table:
    """About `count` distinct rows in a random order that depends only on what the rows hold.

    So a table and a stream of the same rows, in any order, give the same sample. Equal rows become
    one, with their weights added, so that none is ever held out from its own copy.
    """
    targets = rows.prototype.y
    num_classes = targets.width if isinstance(targets, Classes) else 1
    quotas = np.full(num_classes, count)
    if rows.summary.num_rows > count and num_classes > 1:
        sizes = rows.total(lambda chunk: np.bincount(chunk.y.strata(), minlength=num_classes))
        quotas = _quotas(sizes, count)

    def sample_of(table: Table) -> Table:
        table = _distinct_by_hash(table, seed)
        return table.take(take_quotas(np.arange(len(table)), table.y.strata(), quotas))

    def merged(samples: Iterable[Table]) -> Table:
        return functools.reduce(lambda a, b: sample_of(_joined(a, b)), samples, rows.prototype)

    if isinstance(rows, Table):
        return sample_of(rows)
    samples = rows.map(lambda _, chunk: sample_of(chunk))
    if rows.team.size == 1:
        return merged(samples)
    found = rows.team.gather(lambda: _to_lists(merged(samples)))
    return merged(_from_lists(saved, rows.prototype) for saved in found if len(saved[-1]))


def _distinct_by_hash(table: Table, seed: int) -> Table:
    keys = np.concatenate([content_hashes(table.x[part], seed) for part in chunks_of(table.x)])
    labels = row_hashes(np.zeros((len(table), 1)), table.y.values, np.ones(len(table)))
    order = np.lexsort((labels, keys))
    keys, labels = keys[order], labels[order]
    starts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]) | (labels[1:] != labels[:-1])))
    weights = np.add.reduceat(table.weights[order], starts)
    return table.take(order[starts]).replace(weights=weights)


def _with_rows(prototype: Table, x: Any, targets: np.ndarray, weights: np.ndarray) -> Table:
    labels = dataclasses.replace(prototype.y, values=targets)
    return prototype.replace(x=x, targets=labels, weights=weights)


def _joined(first: Table, second: Table) -> Table:
    parts = [(table.x, table.y.values, table.weights) for table in (first, second) if len(table)]
    return _with_rows(first, *sources.join(parts)) if parts else first


def _to_lists(table: Table) -> list[Any]:
    """A table in the form in which it is sent to other workers."""
    x = scipy.sparse.csr_array(table.x)
    return [x.data, x.indices, x.indptr, table.y.values, table.weights]


def _from_lists(saved: list[Any], prototype: Table) -> Table:
    *entries, targets, weights = map(np.array, saved)
    x = scipy.sparse.csr_array(tuple(entries), (len(weights), prototype.x.shape[1]))
    return _with_rows(prototype, x if prototype.is_sparse else x.toarray(), targets, weights)

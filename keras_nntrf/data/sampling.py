"""Stratified samples: each class takes a quota of the shuffled rows, and rare ones keep some."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from pandas.util import hash_array

from keras_nntrf.data import sources
from keras_nntrf.data.hashing import input_keys, label_keys, row_hashes
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes

_FEWEST_PER_CLASS = 20
_SHARE_FOR_RARE_CLASSES = 0.2
_SCORES_IN_MEMORY, _FEWEST_SCORED = 2**20, 300
_FEWEST_SAMPLED, _MOST_SAMPLED = 1000, 200_000


def ranks_in_groups(groups: np.ndarray) -> np.ndarray:
    """Count for each entry how many of the same group come before it."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def take_quotas(order: np.ndarray, strata: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Return a stratified sample: each stratum's first rows in `order`, up to its quota."""
    return order[ranks_in_groups(strata[order]) < quotas[strata[order]]]


def _quotas(sizes: np.ndarray, count: int, keep_shares: bool = False) -> np.ndarray:
    fewest = min(_FEWEST_PER_CLASS, count // len(sizes) + 1)
    if keep_shares:  # weights will make up for it, so rare classes can have more rows
        fewest = max(fewest, int(_SHARE_FOR_RARE_CLASSES * count / len(sizes)))
    return np.maximum(sizes * count // sizes.sum(), fewest)


def _corrections(sizes: np.ndarray, taken: np.ndarray, count: int) -> np.ndarray:
    """Return the factor on each class's weights that undoes its oversampling."""
    return np.minimum(sizes * min(1, count / sizes.sum()) / np.maximum(taken, 1), 1)


def sample_factors(strata: np.ndarray, count: int) -> np.ndarray:
    """Return a weight factor per shuffled row, 0 outside a stratified sample of `count`."""
    if len(strata) <= count:
        return np.ones(len(strata))
    sizes = np.bincount(strata)
    if len(sizes) > count:  # then not every class can have a row
        return 1.0 * (np.arange(len(strata)) < count)
    taken = np.minimum(_quotas(sizes, count, keep_shares=True), sizes)
    return (ranks_in_groups(strata) < taken[strata]) * _corrections(sizes, taken, count)[strata]


def rows_for_scores(most: int, width: int) -> int:
    """Return how many rows to evaluate on, up to `most`, so a `(rows, width)` array is small."""
    return min(most, max(_SCORES_IN_MEMORY // width, _FEWEST_SCORED))


def restoring_shares(table: Table, is_taken: np.ndarray) -> np.ndarray:
    """Return row weight factors that give the sample `is_taken` the table's class proportions."""
    strata = table.y.strata()
    totals, taken = (np.bincount(strata, table.weights * mask) for mask in (1, is_taken))
    return (totals / totals.sum() * taken.sum() / np.where(taken > 0, taken, 1))[strata]


def sample_positions(
    weights: np.ndarray, count: int, seed: int = 0, strata: np.ndarray | None = None
) -> np.ndarray:
    """Draw the shuffled indices of about `count` rows of non-zero weight, stratified if asked."""
    strata = np.zeros(len(weights), int) if strata is None else strata
    order = np.random.default_rng(seed).permutation(np.flatnonzero(weights))
    return take_quotas(order, strata, _quotas(np.bincount(strata[order]), count))


def rows_that_fit(rows: Stream, num_bytes: float) -> int:
    """Count how many of a stream's rows fit in `num_bytes`."""
    x, summary = rows.prototype.x, rows.summary
    cells = x.shape[1]
    if rows.prototype.is_sparse:  # a value and an index for each entry
        cells = 1 + 2 * (1 - summary.columns.zeros / summary.weight).sum()
    return int(num_bytes / (cells * x.dtype.itemsize))


def size_of_sample(rows: Stream) -> int:
    """Return how many rows to sample from streamed data for a method that works in memory."""
    return min(max(rows_that_fit(rows, rows.shard.budget), _FEWEST_SAMPLED), _MOST_SAMPLED)


def sample_rows(rows: Rows, count: int, seed: int, keep_shares: bool = False) -> Table:
    """Draw about `count` distinct rows, in a random order that depends only on their content.

    Equal rows of a group are merged, with their weights and counts added. With `keep_shares`, an
    oversampled class gets lighter weights, so that probabilities stay right.
    """
    targets = rows.prototype.y
    if isinstance(rows, Stream) and rows.table is not None:
        sample = sample_rows(rows.table.without_weightless_rows(), count, seed, keep_shares)
        sample = sample.with_caps(rows.caps)
        return sample.with_classes(targets.classes) if isinstance(targets, Classes) else sample
    num_classes = targets.width if isinstance(targets, Classes) else 1
    num_rows = len(rows) if isinstance(rows, Table) else rows.summary.num_rows
    if num_rows <= count or num_classes == 1:
        return _sample_by_quota(rows, np.full(num_classes, count), seed)
    sizes = rows.class_sizes
    quotas = _quotas(sizes, count, keep_shares)
    sample = _sample_by_quota(rows, quotas, seed)
    taken = np.bincount(sample.y.strata(), minlength=num_classes)
    if not keep_shares or (taken < quotas).all():
        return sample
    factors = _corrections(sizes, taken, count)
    return sample.replace(weights=sample.weights * factors[sample.y.strata()])


def _sample_by_quota(rows: Rows, quotas: np.ndarray, seed: int) -> Table:
    if isinstance(rows, Table):
        return _distinct_rows(rows, quotas, seed)
    # Once a class has its quota, a row that comes after all of those can be dropped at once.
    last_keys = np.full(len(quotas), np.iinfo(np.uint64).max)

    def contenders(_: int, chunk: Table) -> Table:
        return chunk.take(input_keys(chunk, seed) <= last_keys[chunk.y.strata()])

    def merged(parts: Iterable[Table]) -> Table:
        sample, waiting = rows.prototype, []
        for part in parts:
            waiting.append(part)
            if 2 * sum(map(len, waiting)) > len(sample):
                sample, waiting = _distinct_rows(joined([sample, *waiting]), quotas, seed), []
                strata = sample.y.strata()
                is_last = ranks_in_groups(strata) == quotas[strata] - 1
                if is_last.any():
                    last_keys[strata[is_last]] = input_keys(sample.take(is_last), seed)
        if waiting and len(sample):
            return _distinct_rows(joined([sample, *waiting]), quotas, seed)
        return sample

    if rows.team.size == 1:
        return merged(rows.map(contenders)).replace(caps=rows.caps)
    found = rows.team.gather(lambda: _to_lists(merged(rows.map(contenders))))
    parts = (_from_lists(saved, rows.prototype) for saved in found if len(saved[-1]))
    return merged(parts).replace(caps=rows.caps)


def _distinct_rows(table: Table, quotas: np.ndarray, seed: int) -> Table:
    keys, labels = input_keys(table, seed), label_keys(table)
    if table.fold_inputs is not None:  # or the many rows whose means are all 0 would be neighbours
        keys = hash_array(keys + table.relations.copies)
    if table.relations.restrict_folds:  # so that no group comes first among all equal rows
        labels = hash_array(labels + keys)
    order = np.lexsort((labels, keys))
    keys, labels = keys[order], labels[order]
    starts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]) | (labels[1:] != labels[:-1])))
    weights = np.add.reduceat(table.weights[order], starts)
    counts = np.add.reduceat(table.observations[order], starts)
    firsts = order[starts]
    judged_first = np.argsort(~table.can_be_judged[firsts], kind="stable")
    chosen = take_quotas(judged_first, table.y.strata()[firsts], quotas)
    return table.take(firsts[chosen]).replace(weights=weights[chosen], counts=counts[chosen])


def tie_order(table: Table) -> np.ndarray:
    """Return a row order, by content alone, that breaks ties in a nearest-neighbour search.

    Copies are spread evenly, so the first few of many equal inputs have typical class shares.
    """
    labels = row_hashes(np.zeros((len(table), 1)), table.y.values, table.weights.astype(np.float32))
    keys = hash_array(input_keys(table) + labels)
    _, kinds, copies = np.unique(keys, return_inverse=True, return_counts=True)
    return np.argsort((ranks_in_groups(kinds) + keys / 2.0**64) / copies[kinds], kind="stable")


def in_tie_order(table: Table) -> Table:
    """Sort a table's rows by content, so that their order cannot affect a neighbour search."""
    return table.take(tie_order(table))


def _per_row(table: Table) -> tuple[np.ndarray, ...]:
    return table.y.values, table.weights, table.observations, table.row_numbers


def _with_rows(prototype: Table, x: Any, *per_row: np.ndarray) -> Table:
    targets, weights, counts, row_numbers = per_row
    labels = dataclasses.replace(prototype.y, values=targets)
    return prototype.replace(
        x=x, targets=labels, weights=weights, counts=counts, row_numbers=row_numbers
    )


def joined(tables: Sequence[Table]) -> Table:
    """Concatenate tables that have the same columns and classes."""
    parts = [(table.x, *_per_row(table)) for table in tables if len(table)]
    return _with_rows(tables[0], *sources.join(parts))


def _to_lists(table: Table) -> list[Any]:
    """Convert a table to a list of arrays, to send to other workers."""
    x = scipy.sparse.csr_array(table.x)
    return [x.data, x.indices, x.indptr, *_per_row(table)]


def _from_lists(saved: list[Any], prototype: Table) -> Table:
    data, indices, starts, *per_row = map(np.array, saved)
    x = scipy.sparse.csr_array((data, indices, starts), (len(starts) - 1, prototype.x.shape[1]))
    return _with_rows(prototype, x if prototype.is_sparse else x.toarray(), *per_row)

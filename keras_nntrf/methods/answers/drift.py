"""Drift detection: whether a batch of rows differs from the training rows, column by column.

Each column is summed up by questions that a row answers with yes or no. Is the value missing? Is it
above this quantile? Is it this category, or one never seen? Does the text have this word? Only how
many rows said yes is kept.

A column's distance is the largest difference in such a share. For numbers, that is the statistic of
Kolmogorov and Smirnov on a few quantiles. Each difference gets a G-test, and Bonferroni's
correction for all the questions keeps a clean batch from raising an alarm.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.stats

from keras_nntrf.backend import sparse
from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.data import privacy
from keras_nntrf.data.columns import FLOAT32_MAX


@dataclasses.dataclass(frozen=True)
class DriftSettings:
    """The constants of the drift test.

    Attributes:
        levels: The quantiles of a numeric column. Each gives a question from just below and one
            from just above it, so that a value which many rows share is seen to move either way.
        rounding, gap_share: The distance of those questions from the quantile is the smaller of
            two shares: of its value, for float32's rounding, and of the quantiles' narrowest gap.
        resolution: The share of a value below which the stored thresholds cannot resolve it.
        rows_for_quantiles: The size of the sample that the quantiles are taken from.
        most_parts: Groups are pooled into this many parts, to see how much those differ.
        significance: The highest probability that a batch without drift has any column flagged.
    """

    levels: tuple[float, ...] = (0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.98)
    rounding: float = 2e-7
    gap_share: float = 0.01
    resolution: float = 1e-13
    rows_for_quantiles: int = 2000
    most_parts: int = 30
    significance: float = 0.05


SETTINGS = DriftSettings()


class Block(NamedTuple):
    """Columns that the drift test compares by the share of rows above a quantile, or flagged.

    Attributes:
        values: A dense or sparse matrix. A missing value is left out of the shares.
        sources: For each of its columns or for all, the position of the user's column.
        are_flags: Whether the values are 0 and 1, and so need no quantiles.
        has_unknown: Whether the flags are of categories, and the first is for unknown ones.
    """

    values: Any
    sources: np.ndarray | int
    are_flags: bool = False
    has_unknown: bool = False

    @property
    def shape_of_edges(self) -> tuple[int, int]:
        """The shape of the thresholds, `(edges, columns)`. Each threshold is one question."""
        count = 2 if sparse.is_sparse(self.values) else 2 * len(SETTINGS.levels)
        return 0 if self.are_flags else count, self.values.shape[1]


class Summary(NamedTuple):
    """The drift test's reference: thresholds, and counts of training rows above them, flattened."""

    edges: np.ndarray
    rests: np.ndarray  # what float32 has rounded off the edges, which matters at a large offset
    yes: np.ndarray  # for each question, the number of rows
    asked: np.ndarray

    @classmethod
    def of(
        cls, blocks: Sequence[Block], weights: np.ndarray, keys: np.ndarray, groups: Any = None
    ) -> "Summary":
        """Summarise training rows for later drift tests, given their weights, hashes and groups."""
        distinct = np.unique(privacy.holders_of(keys), return_index=True)[1]
        exact = np.concatenate([_edges(block, distinct).ravel() for block in blocks])
        edges = exact.astype(np.float32)
        rests = (exact - edges).astype(np.float32)
        # Unequal weights tell as much as fewer rows would (Kish).
        weights = weights * weights.sum() / (weights @ weights)
        parts = np.zeros(len(weights), int) if groups is None else pd.factorize(groups)[0]
        parts = parts % SETTINGS.most_parts
        by_part = np.where(parts == np.arange(parts.max() + 1)[:, None], weights, 0)
        return cls(edges, rests, *_answers(blocks, edges.astype(float) + rests, by_part)[:2])

    def compare(self, blocks: Sequence[Block]) -> tuple[np.ndarray, np.ndarray]:
        """Test a batch for drift. Return `distance` and `is_shifted` per column of the user."""
        edges = self.edges.astype(float) + self.rests
        yes, asked, sources = _answers(blocks, edges, np.ones((1, blocks[0].values.shape[0])))
        both_yes, both_asked = np.array([self.yes, yes]), np.array([self.asked, asked])
        # Any share of unknown values is ordinary between the training rows' and new rows'.
        for block in (block for block in blocks if block.has_unknown):
            first, *known = np.flatnonzero(sources == block.sources)
            own = self.asked[first] - both_yes[0, known].sum()
            found = self.asked[first] * yes[first] / asked[first]
            both_yes[0, first] = np.clip(found, own, self.yes[first])
        shares = both_yes / np.maximum(both_asked, 1e-9)
        # In NumPy, since pandas' `groupby` changes the warning filters of the whole process.
        sizes = np.bincount(sources)
        allowed = SETTINGS.significance / (len(sizes) * sizes[sources])
        distances = np.zeros(len(sizes))
        np.maximum.at(distances, sources, np.abs(shares[0] - shares[1]) * both_asked.all(axis=0))
        return distances, np.bincount(sources, _p_values(both_yes, both_asked) < allowed) > 0


def _edges(block: Block, distinct: np.ndarray) -> np.ndarray:
    """Choose the thresholds at which the drift test compares columns, from the rows `distinct`."""
    values = block.values
    if block.are_flags:
        return np.empty(block.shape_of_edges)
    if sparse.is_sparse(values):  # whether there is an entry, and whether it is above their mean
        entries = sparse.with_data(values, np.nan_to_num(values.data).astype(float))[distinct]
        counts = (entries != 0).sum(axis=0)
        means = entries.sum(axis=0) / np.where(counts < privacy.FEWEST_HOLDERS, np.inf, counts)
        return np.array([np.full(len(means), -FLOAT32_MAX), means * (1 + SETTINGS.rounding)])
    chosen = np.random.default_rng(0).permutation(distinct)[: SETTINGS.rows_for_quantiles]
    quantiles = np.nan_to_num(privacy.quantiles(values[chosen], SETTINGS.levels))
    least, most = np.multiply.outer([SETTINGS.resolution, SETTINGS.rounding], np.abs(quantiles))
    gaps = np.diff(quantiles, axis=0)
    narrowest = gaps.min(axis=0, where=gaps > least[1:], initial=np.inf)
    margin = np.clip(SETTINGS.gap_share * narrowest, least, most) + np.finfo(np.float32).tiny
    return np.vstack([quantiles - margin, quantiles + margin]).clip(-FLOAT32_MAX, FLOAT32_MAX)


def _answers(
    blocks: Sequence[Block], edges: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return per drift threshold or flag the weight of rows above it, of all rows, and its column.

    `weights` has a row per pool of groups. The sums are divided by the groups' design effect.
    """
    ends, found = np.cumsum([np.prod(block.shape_of_edges) for block in blocks]), []
    for block, own in zip(blocks, np.split(edges, ends[:-1]), strict=True):
        yes, asked = np.broadcast_arrays(*_count(block, own.reshape(block.shape_of_edges), weights))
        factors = _design_effects(yes, asked, is_one_column=np.ndim(block.sources) == 0)
        totals = (counts.sum(axis=1) / factors for counts in (yes, asked))
        found.append([part.ravel() for part in np.broadcast_arrays(*totals, block.sources)])
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def _design_effects(yes: np.ndarray, asked: np.ndarray, is_one_column: bool) -> Any:
    """Estimate Kish's design effect: how many grouped rows are worth one independent row."""
    if (num_parts := yes.shape[1]) == 1:
        return 1.0
    total = asked.sum(axis=1)
    shares = yes.sum(axis=1) / np.maximum(total, 1e-9)
    observed = ((yes - shares[:, None] * asked) ** 2).sum(axis=1) * num_parts / (num_parts - 1)
    axis = None if is_one_column else 0
    return np.maximum(observed.sum(axis) / ((total * shares * (1 - shares)).sum(axis) + 1e-6), 1)


def _count(block: Block, edges: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sum the row weights above each threshold, `(edges, parts, columns)`, and those not NaN."""
    values = block.values
    if sparse.is_sparse(values):
        answers = [(values.data != 0) & (values.data > edge[values.indices]) for edge in edges]
        flags = [values] if block.are_flags else [sparse.with_data(values, a) for a in answers]
        return np.array([weights @ part for part in flags]), weights.sum(axis=1, keepdims=True)
    asked = np.zeros((len(weights), values.shape[1]))
    yes = np.zeros((max(len(edges), 1), *asked.shape))
    for rows in chunks_of(values):
        part = values[rows]
        flags = [part] if block.are_flags else [part > edge for edge in edges]
        yes += [weights[:, rows] @ answers for answers in flags]
        asked += weights[:, rows] @ ~np.isnan(part)
    return yes, asked


def _p_values(yes: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Return G-test p-values that two samples' shares `yes / asked`, `(2, tests)`, are equal."""
    observed = np.array([yes, np.maximum(asked - yes, 0)], np.float64) + 1e-9
    totals = observed.sum(axis=(0, 1))
    expected = observed.sum(axis=0, keepdims=True) * observed.sum(axis=1, keepdims=True) / totals
    observed += np.clip(expected - observed, -0.5, 0.5)  # Yates's correction, for small counts
    cells = (table.reshape(4, -1) for table in (observed, expected))
    return scipy.stats.power_divergence(*cells, ddof=2, lambda_="log-likelihood").pvalue

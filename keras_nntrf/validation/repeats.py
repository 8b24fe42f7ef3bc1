"""Rows with equal inputs: whether they are copies or evidence, and how much they may weigh.

Copies come from joins, oversampling and replicate measurements. A method that has seen one knows
the others, so they must share a fold. But in a table of counts, equal rows are separate
observations, and new rows will equal them too. Such a table has discrete columns, and either
mixed labels among equal rows or so few possible rows that they must repeat. With other columns, it
takes mixed labels in sets that are too large for replicates.
"""

import functools

import numpy as np
import pandas as pd
import scipy.stats

from keras_nntrf.data.hashing import input_keys
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes

_HEAVIEST = 3  # times the usual number of equal rows
_HEAVIEST_SHARE = 0.01  # of all rows, if that is more
_NOTABLE_SHARE = 0.2  # of the rows, below which repeats need no treatment of their own
_MIXED_VARIANCE = 0.05  # as a share of the targets' variance
_MOST_UNSEEN = 20  # possible rows for each one that occurs
_MOST_REPLICATES = 30
_MANY_SETS = 20
_MAX_SPARSE_COLUMNS = 200


class Repeats:
    """The sets of equal rows in a table whose rows all have weight.

    Attributes:
        sets: For each row, the number of its set.
        sizes: For each set, the number of observations in it.
    """

    def __init__(self, table: Table) -> None:
        self._table, self._counts = table, table.repeats
        self.sets = pd.factorize(input_keys(table))[0]
        self.sizes = np.bincount(self.sets, self._counts)

    @property
    def exist(self) -> bool:
        return len(self.sizes) < len(self.sets)

    @functools.cached_property
    def leaders(self) -> np.ndarray:
        """For each row, the position of the first row of its set."""
        return np.unique(self.sets, return_index=True)[1][self.sets]

    def tempering(self, heaviest_share: float = _HEAVIEST_SHARE) -> np.ndarray:
        """A factor on each row's weight, which keeps one huge set from outweighing the others."""
        sizes = self.sizes[self.sets]
        # By class, since whole sample weights may be meant as class weights.
        by_set = pd.DataFrame({"size": sizes, "set": self.sets, "class": self._table.y.strata()})
        usual = by_set.drop_duplicates().groupby("class")["size"].median()
        usual = usual.reindex(by_set["class"]).to_numpy()
        limits = np.maximum(_HEAVIEST * usual, heaviest_share * self.sizes.sum())
        limit_of_set = np.zeros(len(self.sizes))
        np.maximum.at(limit_of_set, self.sets, limits)
        return np.minimum(limit_of_set / self.sizes, 1)[self.sets]

    @functools.cached_property
    def are_evidence(self) -> bool:
        """Whether equal rows are separate observations, and common enough to matter."""
        if self._table.relations.repeats_are_evidence:
            return True
        if self.sizes.max() <= 1:
            return False
        sizes = np.bincount(self.sets, self._counts * self.tempering())
        repeated = sizes[self.sizes > 1].sum()
        if repeated < _NOTABLE_SHARE * sizes.sum():
            return False
        are_mixed = bool(sizes[self._have_mixed_targets()].sum() > repeated / 2)
        if self.have_discrete_columns:
            return are_mixed or self._fill_a_grid()
        return are_mixed and bool(np.median(self.sizes) > _MOST_REPLICATES)

    def _have_mixed_targets(self) -> np.ndarray:
        targets, counts = self._table.y, self._counts
        if isinstance(targets, Classes):
            return np.bincount(self.sets, targets.values != targets.values[self.leaders]) > 0
        shares = []
        for column in targets.values.T:
            means = np.bincount(self.sets, counts * column) / self.sizes
            within = np.bincount(self.sets, counts * (column - means[self.sets]) ** 2) / self.sizes
            shares.append(within / (column.var() or 1.0))
        return np.mean(shares, axis=0) > _MIXED_VARIANCE

    @functools.cached_property
    def _tallies(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """Each column's values among the distinct rows, and their counts. None for sparse text."""
        x = self._table.x[np.unique(self.leaders)]
        if self._table.is_sparse:
            if len(used := np.unique(x.indices)) > _MAX_SPARSE_COLUMNS:
                return None
            x = x[:, used].toarray()
        return [np.unique(column, return_counts=True) for column in x.T]

    @functools.cached_property
    def have_discrete_columns(self) -> bool:
        """Whether each column's values recur among the distinct rows, or are evenly spaced."""

        def is_discrete(values: np.ndarray) -> bool:
            values = values[~np.isnan(values)]
            if len(values) <= max(2, len(self.sizes) / 2):
                return True
            return bool(3 * len(values) * np.diff(values).min() >= np.ptp(values))

        return self._tallies is not None and all(is_discrete(values) for values, _ in self._tallies)

    def _fill_a_grid(self) -> bool:
        """Whether the columns' values combine in so few ways that rows repeat by chance."""
        # The entropies of independent columns add up to the log of the number of likely rows.
        entropy = sum(scipy.stats.entropy(counts) for _, counts in self._tallies or ())
        # A factor that many sets have in common comes from copying the whole table.
        copies = np.gcd.reduce(self.sizes.astype(int)) if len(self.sizes) >= _MANY_SETS else 1
        num_rows = self.sizes.sum() * min(1, 3 / max(copies, 1))
        return bool(entropy <= np.log(min(num_rows, _MOST_UNSEEN * len(self.sizes))))

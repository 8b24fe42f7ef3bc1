"""Rows with equal inputs, which may be copies or separate observations.

The data cannot tell which, so both share a fold, and every score holds for unseen rows. A predictor
that keeps its rows also answers a seen row from its copies (`methods/copy_correction.py`).
"""

import dataclasses
import functools

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats

from keras_nntrf.data.hashing import input_keys, label_keys
from keras_nntrf.data.relations import Relations
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes


@dataclasses.dataclass(frozen=True)
class EqualRowSettings:
    """The constants for repeated rows.

    Attributes:
        heaviest, heaviest_share: A set weighs at most this many usual sets, or this share of all.
        fewest_distinct: Fewer distinct rows cannot show how a fit does on rows never seen.
        many_copies: Between these numbers of copies of a usual row, `familiarity` goes from 0 to 1.
        differing_share: The share of the sets of equal rows in which copies may differ in targets.
        significance: The p-value below which the targets differ between sets of equal rows.
    """

    heaviest: float = 3
    heaviest_share: float = 0.01
    fewest_distinct: int = 20
    many_copies: tuple[float, float] = (5, 15)
    differing_share: float = 0.1
    significance: float = 1e-3


SETTINGS = EqualRowSettings()


class EqualRows:
    """The sets of equal rows in a table whose rows all have weight.

    `sets` has each row's set number, and `sizes` each set's number of observations.
    """

    def __init__(self, table: Table) -> None:
        keys = table.relations.copies
        self._table = table
        self.sets = pd.factorize(input_keys(table) if keys is None else keys)[0]
        self.sizes = np.bincount(self.sets, table.observations)

    @property
    def exist(self) -> bool:
        return len(self.sizes) < len(self.sets)

    @functools.cached_property
    def leaders(self) -> np.ndarray:
        """The position of each row's first duplicate, which may be the row itself."""
        return np.unique(self.sets, return_index=True)[1][self.sets]

    @property
    def are_observations(self) -> bool:
        """Whether equal rows often differ in their targets, as mere copies would not."""
        labels = label_keys(self._table.replace(relations=Relations()))
        kinds = pd.Series(labels).groupby(self.sets).nunique()[np.bincount(self.sets) > 1]
        return bool((kinds > 1).mean() > SETTINGS.differing_share)

    def tempering(self, heaviest_share: float = SETTINGS.heaviest_share) -> np.ndarray:
        """Return factors on row weights, so that no much-duplicated row outweighs the rest."""
        sizes = self.sizes[self.sets]
        if sizes.min() == sizes.max():
            return np.ones(len(sizes))
        # By class, since whole sample weights may be meant as class weights.
        by_set = pd.DataFrame({"size": sizes, "set": self.sets, "class": self._table.y.strata()})
        usual = by_set.drop_duplicates().groupby("class")["size"].median()
        usual = usual.reindex(by_set["class"]).to_numpy()
        limits = np.maximum(SETTINGS.heaviest * usual, heaviest_share * self.sizes.sum())
        limit_of_set = np.zeros(len(self.sizes))
        np.maximum.at(limit_of_set, self.sets, limits)
        return np.minimum(limit_of_set / self.sizes, 1)[self.sets]

    @functools.cached_property
    def independent_counts(self) -> np.ndarray:
        """Each row's number of observations, where the equal rows of one group add up to one."""
        counts, groups = self._table.observations, self._table.relations.groups
        if groups is None:
            return counts
        return counts / pd.Series(counts).groupby([self.sets, groups]).transform("sum").to_numpy()

    def totals(self, row_weights: np.ndarray) -> scipy.sparse.csr_array:
        """Sum the weighted (one-hot) targets in each set of duplicate rows, `(sets, targets)`."""
        targets, rows = self._table.y, np.arange(len(self.sets))
        if isinstance(targets, Classes):
            shape = len(self.sizes), targets.width
            return scipy.sparse.csr_array((row_weights, (self.sets, targets.values)), shape)
        members = scipy.sparse.csr_array((row_weights, (self.sets, rows)))
        return scipy.sparse.csr_array(members @ targets.values)

    @functools.cached_property
    def _usual_copies(self) -> float:
        """The median number of copies of a row, taken over all observations."""
        counts = self.independent_counts
        sizes, weights = np.bincount(self.sets, counts)[self.sets], counts * self.tempering()
        return float(np.quantile(sizes, 0.5, weights=weights, method="inverted_cdf"))

    @property
    def are_exhaustive(self) -> bool:
        """Whether a few distinct rows each recur, as in a truth table, so none can be held out."""
        are_few = len(self.sizes) < SETTINGS.fewest_distinct
        return are_few and self._usual_copies > SETTINGS.many_copies[0]

    @functools.cached_property
    def familiarity(self) -> float:
        """How well the rows' targets are known from their own copies, from 0 to 1."""
        share = float(np.interp(self._usual_copies, SETTINGS.many_copies, [0, 1]))
        return share if share and self._differ_in_targets() else 0.0

    def _differ_in_targets(self) -> bool:
        """Test by chi-squared whether the sets of duplicate rows differ in their mean targets."""
        counts, targets = self.independent_counts, self._table.y
        sizes, mean = np.bincount(self.sets, counts), targets.mean(counts)
        variances = np.average((targets.matrix() - mean) ** 2, axis=0, weights=counts)
        between = sizes @ (self.totals(counts).toarray() / sizes[:, None] - mean) ** 2
        statistic = between.sum() / (variances.sum() or 1.0)
        return bool(scipy.stats.chi2.sf(statistic, len(sizes) - 1) < SETTINGS.significance)

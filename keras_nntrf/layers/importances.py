"""The importances of a layer's columns, over all rows and for each class."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pandas as pd

from keras_nntrf.data import sampling
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.layers.base import Learned
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.schema import (
    Importances,
)
from keras_nntrf.methods.kernel.regression import random_signs

Recorded = TypeVar("Recorded")

_SAMPLED_ROWS, _ROWS_PER_CLASS, _ROWS_FOR_SQUARES = 1000, 100, 400
_MOST_KEPT_PER_CLASS = 200  # columns, so that a vocabulary times many classes stays small


class WithImportances(FrozenLayer):
    """A layer that keeps each input's share as `reliance`, and whose `_learn` gives `gradients`."""

    def _fit(self, rows: Rows, options: FitOptions) -> tuple[Rows, Learned]:
        rows, learned = super()._fit(rows, options)
        assert learned.gradients is not None
        known = rows if self.keeps_absent_classes else rows.without_absent_classes()
        own = learned.facts.importances or Importances()
        facts = learned.facts.replace(importances=_completed(own, known, learned.gradients))
        return rows, learned.replace(facts=facts)

    def _importances(self) -> Importances:
        return self._recorded(self._require_adapted().facts.importances)

    def _recorded(self, value: Recorded | None) -> Recorded:
        if value is None:
            raise ValueError(
                f"Layer {self.name!r} has no record of these importances. They need training rows, "
                "which `from_model` never sees, and an earlier release did not keep them. Adapt "
                "a new layer."
            )
        return value

    @property
    def feature_importances(self) -> pd.Series:
        """How much the layer's prediction relies on each column, as shares that sum to 1.

        A column's share is in proportion to the root mean square change in the prediction per
        standard deviation of the column, over the training rows. The index has the columns' names
        where they are known, and their positions otherwise.
        """
        recorded = self._importances().shares
        shares = self._recorded(self.weight_values().get("reliance", recorded))
        names = self.schema.names and list(self.schema.names)
        return pd.Series(shares, index=names, dtype=np.float64, name="importance")

    @property
    def column_importances(self) -> pd.Series:
        """The importances of the original table's columns, behind a `TableEncoder` or `PCALayer`.

        The squares of a column's shares are added up, less what each further output would get by
        chance. So having many categories is no gain.
        """
        recorded = self._importances()
        if recorded.before_projection is not None:
            names, shares = zip(*recorded.before_projection, strict=True)
            return pd.Series(shares, list(names), name="importance")
        shares, sources = self.feature_importances, self.schema.facts.sources
        if sources is None:
            return shares
        squares = (shares**2).groupby(np.array(sources, object), sort=False)
        by_chance = (squares.size() - 1) * recorded.chance_share**2
        combined = (squares.sum() - by_chance).clip(lower=0) ** 0.5
        return combined / (combined.sum() or 1.0)

    @property
    def class_importances(self) -> pd.DataFrame:
        """The column importances per class: what the score for a class relies on in its rows.

        The frame has a column for each class. Beyond a class's 200 largest shares, the rest are 0.
        """
        if not (by_class := self._recorded(self._importances().by_class)):
            raise ValueError(f"Layer {self.name!r} was not adapted on classes.")
        index = self.column_importances.index
        shares = np.zeros((len(index), len(by_class)))
        for place, (_, positions, values) in enumerate(by_class):
            shares[positions, place] = values
        return pd.DataFrame(shares, index, [label for label, *_ in by_class])


def root_mean_squares(
    gradients: Callable[[Table, np.ndarray], np.ndarray], rows: Table
) -> np.ndarray:
    """Return the root mean square gradient per column, `(columns,)`. `rows` must be shuffled."""
    sample = rows.take(slice(_ROWS_FOR_SQUARES))
    signs = random_signs((len(sample), sample.y.width), np.random.default_rng(0))
    return np.sqrt(np.average(gradients(sample, signs) ** 2, axis=0, weights=sample.weights))


def _completed(
    own: Importances, rows: Rows, gradients: Callable[[Table, np.ndarray], np.ndarray]
) -> Importances:
    """Add the importances per class, and those of the columns before a `PCALayer`, to `own`."""
    prototype = rows.prototype
    projection = prototype.upstream.projection if prototype.upstream else None
    if projection is None and not isinstance(prototype.y, Classes):
        return dataclasses.replace(own, by_class=[])
    sample, names = sampling.sample_rows(rows, _SAMPLED_ROWS, seed=0), prototype.sources
    if projection is not None:
        names = projection.names

    def shares(part: Table, factors: np.ndarray) -> pd.Series:
        changes = gradients(part, factors)
        changes = changes if projection is None else changes @ projection.loadings.T
        squares = pd.Series(np.average(changes**2, axis=0, weights=part.weights))
        if names is not None:
            squares = squares.groupby(np.array(names, object), sort=False).sum()
        return squares**0.5 / ((squares**0.5).sum() or 1.0)

    by_class, before_projection = [], None
    if projection is not None:
        signs = random_signs((len(sample), sample.y.width), np.random.default_rng(0))
        before_projection = list(shares(sample, signs).to_dict().items())
    if isinstance(sample.y, Classes):
        present = np.unique(sample.y.values)
        for code in present:
            members = sample.take(np.flatnonzero(sample.y.values == code)[:_ROWS_PER_CLASS])
            against_others = members.y.matrix() - np.isin(
                np.arange(members.y.width), present
            ) / len(present)
            values = shares(members, against_others).to_numpy()
            kept = np.argsort(-values, kind="stable")[:_MOST_KEPT_PER_CLASS]
            entry = sample.y.names[code], kept.tolist(), values[kept].round(6).tolist()
            by_class.append(entry)
    return dataclasses.replace(own, by_class=by_class, before_projection=before_projection)

"""The importances of a layer's columns, over all rows and for each class."""

from typing import TypeVar

import numpy as np
import pandas as pd

from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.schema import Importances

Recorded = TypeVar("Recorded")


class WithImportances(FrozenLayer):
    """A mixin for feature importances. `_learn` must give `gradients` and each input's share."""

    has_importances = True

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
        """The feature importances of the original table's columns, before any encoding or PCA.

        The shares of a column's encoded outputs are combined as a root sum of squares, less what
        chance would give each further output. So a column gains nothing from many categories.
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
        """The column importances of each class's score on its own rows, `(columns, classes)`.

        Beyond a class's 200 largest shares, the rest are 0.
        """
        if not (by_class := self._recorded(self._importances().by_class)):
            raise ValueError(f"Layer {self.name!r} was not adapted on classes.")
        index = self.column_importances.index
        shares = np.zeros((len(index), len(by_class)))
        for place, (_, positions, values) in enumerate(by_class):
            shares[positions, place] = values
        return pd.DataFrame(shares, index, [label for label, *_ in by_class])

"""How much a layer relies on each column."""

import numpy as np
import pandas as pd

from keras_nntrf.layers.base import FrozenLayer


class WithImportances(FrozenLayer):
    """A layer that keeps each input's share in its weight `reliance`."""

    @property
    def feature_importances(self) -> pd.Series:
        """How much the layer's prediction relies on each column, as shares that sum to 1.

        A column's share is in proportion to the root mean square change in the prediction per
        standard deviation of the column, over the training rows. The index has the columns' names
        where they are known, and their positions otherwise.
        """
        schema = self._require_adapted()
        shares = self.reliance.numpy().astype(np.float64)
        if not shares.any() and not schema.metadata:
            raise ValueError("Importances need training rows, which `from_model` never sees.")
        return pd.Series(shares, index=schema.names and list(schema.names), name="importance")

    @property
    def column_importances(self) -> pd.Series:
        """`feature_importances` for each column of the table, where a `TableEncoder` came first.

        The squares of a column's shares are added up, less what each further output would get by
        chance. So having many categories is no gain.
        """
        shares, sources = self.feature_importances, self.schema.metadata.get("sources")
        if sources is None:
            return shares
        squares = (shares**2).groupby(np.array(sources, object), sort=False)
        by_chance = (squares.size() - 1) * self.schema.metadata.get("chance_share", 0.0) ** 2
        combined = (squares.sum() - by_chance).clip(lower=0) ** 0.5
        return combined / (combined.sum() or 1.0)

"""What the layers that keep some of their columns share."""

from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.layers.base import FrozenLayer, Weights
from keras_nntrf.layers.schema import Learned


def column_groups(features: Features) -> np.ndarray:
    """A number per column, the same for those that encode one categorical column."""
    if features.sources is None:
        return np.arange(features.values.shape[1])
    return pd.factorize(np.array(features.sources, object))[0]


class Selector(FrozenLayer):
    """Outputs the selected columns as they are, with gaps at their training mean.

    In `adapt_pipeline` and `compare`, an encoded categorical column is kept or dropped whole.
    """

    @property
    def selected(self) -> np.ndarray:
        """The indices of the kept columns, in increasing order."""
        self._require_adapted()
        return self.indices.numpy().astype(int)

    @property
    def selected_names(self) -> list[str] | None:
        """The kept columns' names, if known. After a `TableEncoder`, those of the table."""
        known = self._require_adapted()
        names = known.metadata.get("sources") or known.names
        return None if names is None else list(dict.fromkeys(names[i] for i in self.selected))

    @property
    def scores(self) -> np.ndarray:
        """A score for each input column. Higher is more useful."""
        self._require_adapted()
        return self.column_scores.numpy()

    def _selecting(
        self, table: Table, scaling: Scaling, keep: np.ndarray, scores: np.ndarray, **metadata: Any
    ) -> Learned:
        """The outcome for a mask and scores that have an entry per group of columns."""
        groups = column_groups(table.features)
        indices = np.flatnonzero(keep[groups])
        weights = {"indices": indices, "mean": scaling.mean, "column_scores": scores[groups]}
        return Learned(len(indices), weights, metadata)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        x = ops.cast(x, self.variable_dtype)
        filled = ops.where(ops.isnan(x), weights["mean"], x)
        return ops.take(filled, ops.cast(weights["indices"], "int32"), axis=1)

    def transform_table(self, x: Any) -> Features:
        known, kept = self._require_adapted(), self.selected
        values = read_features(x, known.names).values[..., kept]
        names, sources = (
            None if labels is None else tuple(labels[i] for i in kept)
            for labels in (known.names, known.metadata.get("sources"))
        )
        return Features(np.where(np.isnan(values), self.mean.numpy()[kept], values), names, sources)

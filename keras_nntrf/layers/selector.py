"""What the layers that keep some of their columns share."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf import evidence, leave_one_out
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data import sampling
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.layers.base import FrozenLayer, Weights
from keras_nntrf.layers.schema import Learned

_JUDGED_ROWS, _KS = 2000, (1, 5, 15)
_NOTABLE_COST, _CLEAR = 0.02, 1.5  # in accuracy or R², and in standard errors


def column_groups(features: Features) -> np.ndarray:
    """A number per column, the same for those that encode one categorical column."""
    if features.sources is None:
        return np.arange(features.values.shape[1])
    return pd.factorize(np.array(features.sources, object))[0]


def _warn_if_costly(table: Table, scaling: Scaling, kept: np.ndarray) -> None:
    """Compare KNN on the kept columns and on all, each with the k that suits it best."""
    sample = sampling.shuffled_sample(table, _JUDGED_ROWS, seed=0)
    if len(sample) <= _KS[-1]:
        return
    x, weights = scaling.apply(sample.x), sample.weights
    targets = evidence.comparable(sample.y, weights)

    def fewest_mistakes(columns: np.ndarray) -> np.ndarray:
        found = leave_one_out.knn_predictions(columns, targets, weights, np.arange(len(x)), _KS)
        return min((evidence.mistakes(targets, votes) for votes in found), key=weights.dot)

    cost = evidence.Gain.of(fewest_mistakes(x), fewest_mistakes(x[:, kept]), weights)
    if cost.mean > _NOTABLE_COST and cost.exceeds(_CLEAR):
        measure = "accuracy" if table.y.task == "classification" else "score"
        warnings.warn(
            f"Keeping {len(kept)} of the {x.shape[1]} columns costs {100 * cost.mean:.0f} points "
            f"of held-out {measure} under KNN. Keep more with `size`, `threshold` or `penalty`, or "
            "use `NNTrfLayer`, whose outputs draw on all columns.",
            stacklevel=6,
        )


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
        if not keep.all():
            _warn_if_costly(table, scaling, indices)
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

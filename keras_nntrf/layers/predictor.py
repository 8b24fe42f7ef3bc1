"""What the layers that predict share."""

from typing import Any

import numpy as np

from keras_nntrf.data.columns import to_array
from keras_nntrf.data.statistics import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.layers.base import FrozenLayer
from keras_nntrf.layers.schema import Learned


class Predictor(FrozenLayer):
    """A layer that gives one score per class, in the order of `classes`, or the targets."""

    @property
    def classes(self) -> np.ndarray | None:
        """The labels in the order of the outputs. None for regression."""
        labels = self._require_adapted().facts["classes"]
        return None if labels is None else np.array(labels)

    def decode(self, scores: Any) -> np.ndarray:
        """The label with the highest score in each row. Regression outputs stay as they are."""
        classes, scores = self.classes, to_array(scores, "`scores`")
        if scores.shape[-1:] != (self._known.num_outputs,):
            raise ValueError(
                f"`scores` must have this layer's {self._known.num_outputs} outputs on the last "
                f"axis. Received shape {scores.shape}."
            )
        return scores if classes is None else classes[scores.argmax(axis=-1)]

    def _predicting(self, table: Table, weights: dict[str, np.ndarray], **facts: Any) -> Learned:
        classes = None if table.y.classes is None else table.y.classes.tolist()
        return Learned(table.y.width, weights, {"classes": classes, **facts})

    def _stored_rows(self, table: Table, standardize: bool) -> dict[str, np.ndarray]:
        """The weights of a layer that keeps its rows, centred so that float32 resolves them."""
        scaling = Scaling.of(table) if standardize else Scaling.of(table).centering()
        return {
            **scaling.weights(self.variable_dtype),
            "rows": scaling.apply(table.x) + scaling.excess(self.variable_dtype),
            "row_targets": table.y.values,
            "row_weights": table.weights / table.weights.max(),
        }

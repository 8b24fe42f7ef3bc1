"""What the layers that predict share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_nntrf import settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.columns import to_array
from keras_nntrf.data.scaling import Scaling, standardized
from keras_nntrf.data.table import Table
from keras_nntrf.layers.base import FrozenLayer, Weights
from keras_nntrf.layers.schema import Learned
from keras_nntrf.neighbors import over_distances


class Predictor(FrozenLayer):
    """A layer that gives one score per class, in the order of `classes`, or the targets."""

    @property
    def classes(self) -> np.ndarray | None:
        """The classes or labels, in the order of the outputs. None for regression."""
        labels = self._require_adapted().metadata["classes"]
        return None if labels is None else np.array(labels)

    @property
    def learned_task(self) -> str:
        """What `task` turned out to be."""
        metadata = self.schema.metadata
        in_format_1 = "regression" if metadata["classes"] is None else "classification"
        return str(metadata.get("task", in_format_1))

    def decode(self, scores: Any) -> np.ndarray:
        """Each row's best class or, for several labels, 1 for each that scores above one half.

        Regression outputs stay as they are.
        """
        classes, scores = self.classes, to_array(scores, "`scores`")
        if scores.shape[-1:] != (self.schema.num_outputs,):
            raise ValueError(
                f"`scores` must have this layer's {self.schema.num_outputs} outputs on the last "
                f"axis. Received shape {scores.shape}."
            )
        if self.learned_task == "multilabel":
            return (scores > 0.5).astype(int)
        return scores if classes is None else classes[scores.argmax(axis=-1)]

    def _predicting(self, table: Table, weights: dict[str, np.ndarray], **metadata: Any) -> Learned:
        return Learned(
            table.y.width, weights, {"classes": table.y.names, "task": table.y.task, **metadata}
        )


class RowPredictor(Predictor):
    """A predictor that keeps its training rows, and lets those near a query vote."""

    def __init__(self, standardize: bool, task: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.standardize = settings.flag("standardize", standardize)
        self.task = settings.task(task)

    def _stored_rows(self, table: Table, votes: np.ndarray) -> dict[str, np.ndarray]:
        # Centred even if not standardised, so that float32 resolves them.
        scaling = Scaling.centered(table, self.standardize)
        return {
            **stored_points("rows", scaling.apply(table.x), scaling, self.variable_dtype),
            "row_targets": table.y.values,
            "row_weights": np.maximum(votes / votes.max(), np.finfo(np.float32).tiny),
        }

    def _as_votes(self, ops: Ops, targets: Tensor) -> Tensor:
        """Rows' targets with a last axis of one entry per output."""
        if self.learned_task != "classification":
            return targets
        classes = np.arange(self.schema.num_outputs, dtype=self.variable_dtype)
        return ops.cast(ops.equal(targets[..., None], classes), self.variable_dtype)


def stored_points(
    name: str, points: np.ndarray, scaling: Scaling, dtype: str
) -> dict[str, np.ndarray]:
    """The weights that `over_points` needs, for points in the units of `scaling.apply`."""
    shifted = (points + scaling.excess(dtype)) * scaling.varies
    return {**scaling.weights(dtype), "in_use": scaling.varies, name: shifted}


def as_queries(ops: Ops, weights: Weights, x: Tensor) -> Tensor:
    """Raw rows in the units of the stored points."""
    return standardized(ops, weights, x) * weights["in_use"]


def over_points(
    name: str, ops: Ops, weights: Weights, x: Tensor, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    """`reduce` of the squared distances from raw rows to the stored points."""
    return over_distances(ops, as_queries(ops, weights, x), weights[name], reduce)

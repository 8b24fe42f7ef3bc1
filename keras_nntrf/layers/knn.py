"""The k-nearest-neighbours predictor."""

from typing import Any

import keras
import numpy as np

from keras_nntrf import backend, neighbors, settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers, Targets
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.predictor import RowPredictor, as_queries
from keras_nntrf.layers.schema import Learned, Schema
from keras_nntrf.leave_one_out import choose_k
from keras_nntrf.observers.watching import Watching

_QUERIES_PER_TREE = 100  # fewer do not pay for building it


@keras.saving.register_keras_serializable(package="keras_nntrf")
class KNNLayer(RowPredictor):
    """Predicts from the `k` nearest training rows, by Euclidean distance.

    The outputs are the neighbours' shares of each class, or the mean of their targets. A row's
    weight is the weight of its vote. The layer keeps its training rows and their labels, and so
    does every file it is saved to.

    Args:
        k: The number of neighbours. Of rows at the same distance, earlier ones come first.
            `"auto"` chooses it from 1 to 500, by the leave-one-out log loss or squared error.
        standardize: Whether to bring each column to variance 1 before measuring distances.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> knn = nntrf.KNNLayer(k=1)
    >>> knn.adapt([[0.0], [1.0], [5.0]], ["low", "low", "high"])
    >>> knn.decode(knn([[4.0], [2.0]])).tolist()
    ['high', 'low']
    """

    def __init__(
        self, k: int | str = 5, *, standardize: bool = False, task: str = "auto", **kwargs: Any
    ) -> None:
        super().__init__(standardize, task, **kwargs)
        self.k = k if isinstance(k, str) and k == "auto" else settings.count("k", k)

    def get_settings(self) -> dict[str, Any]:
        return self._attributes("k", "standardize", "task")

    @property
    def chosen_k(self) -> int:
        """The number of neighbours in use, which is `k` unless that is `"auto"`."""
        self._require_adapted()
        return self._num_neighbors()

    def _num_neighbors(self) -> int:
        return int(self.schema.metadata["k"] if self.k == "auto" else self.k)

    def check_replaceable(self, schema: Schema) -> None:
        super().check_replaceable(schema)
        # Graphs that were traced with the earlier k would go on using it.
        if self.built and self.k == "auto" and schema.metadata["k"] != self._num_neighbors():
            raise self._reshaping_error(
                f"k={schema.metadata['k']} in place of {self._num_neighbors()}"
            )

    def _learn(self, table: Table, watching: Watching, /) -> Learned:
        weights = self._stored_rows(table, table.weights)
        if isinstance(self.k, str):
            k = choose_k(weights["rows"].astype(self.variable_dtype), table.y, table.weights)
            return self._predicting(table, weights, k=k)
        if self.k > len(table.x):
            raise ValueError(f"`k` is {self.k}, but there are only {len(table.x)} rows. Lower it.")
        return self._predicting(table, weights)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        k, targets, masses = self._num_neighbors(), weights["row_targets"], weights["row_weights"]

        def vote(distances: Tensor) -> Tensor:
            found = neighbors.nearest_by_distances(ops, distances, k)
            mass = ops.expand_dims(ops.take(masses, found, axis=0), -1)
            votes = self._as_votes(ops, ops.take(targets, found, axis=0))
            return ops.sum(votes * mass, axis=1) / ops.sum(mass, axis=1)

        queries = as_queries(ops, weights, x)
        is_traced = backend.is_symbolic(queries) or backend.is_symbolic(targets)
        if not is_traced and len(queries) >= _QUERIES_PER_TREE and np.isfinite(queries).all():
            return ops.convert_to_tensor(self._votes_by_tree(weights, np.asarray(queries)))
        return neighbors.over_distances(ops, queries, weights["rows"], vote)

    def _votes_by_tree(self, weights: Weights, queries: np.ndarray) -> np.ndarray:
        rows, values, masses = (
            np.asarray(weights[name]) for name in ("rows", "row_targets", "row_weights")
        )
        targets: Targets = Numbers(values)
        if self.learned_task == "classification":
            targets = Classes(values.astype(int), np.arange(self.schema.num_outputs))
        k = self._num_neighbors()
        (shares,) = neighbors.votes(targets, masses, neighbors.nearest(rows, queries, k), [k])
        return shares.astype(rows.dtype)

"""The k-nearest-neighbours predictor."""

from typing import Any

import keras

from keras_nntrf import settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.table import Table
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.predictor import RowPredictor, over_points
from keras_nntrf.layers.schema import Learned
from keras_nntrf.observers.watching import Watching


@keras.saving.register_keras_serializable(package="keras_nntrf")
class KNNLayer(RowPredictor):
    """Predicts from the `k` nearest training rows, by Euclidean distance.

    The outputs are the neighbours' shares of each class, or the mean of their targets. A row's
    weight is the weight of its vote. The layer keeps its training rows and their labels, and so
    does every file it is saved to.

    Args:
        k: The number of neighbours. Of rows at the same distance, earlier ones come first.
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
        self, k: int = 5, *, standardize: bool = False, task: str = "auto", **kwargs: Any
    ) -> None:
        super().__init__(standardize, task, **kwargs)
        self.k = settings.count("k", k)

    def get_settings(self) -> dict[str, Any]:
        return self._attributes("k", "standardize", "task")

    def _learn(self, table: Table, watching: Watching, /) -> Learned:
        if self.k > len(table.x):
            raise ValueError(f"`k` is {self.k}, but there are only {len(table.x)} rows. Lower it.")
        return self._predicting(table, self._stored_rows(table, table.weights))

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        def vote(distances: Tensor) -> Tensor:
            found = ops.top_k(-distances, self.k)[1]
            mass = ops.take(weights["row_weights"], found, axis=0)[:, :, None]
            votes = self._as_votes(ops, ops.take(weights["row_targets"], found, axis=0))
            return ops.sum(votes * mass, axis=1) / ops.sum(mass, axis=1)

        return over_points("rows", ops, weights, x, vote)

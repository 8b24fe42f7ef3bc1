"""The radial basis function network."""

from typing import Any

import keras
import numpy as np
import scipy.spatial.distance
import threadpoolctl

from keras_nntrf import settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.dense import dense
from keras_nntrf.layers.predictor import Predictor, over_points, stored_points
from keras_nntrf.layers.schema import Learned
from keras_nntrf.observers.watching import Watching

_MAX_DEFAULT_CENTERS = 200
_NEIGHBORS = 3
_RIDGES = np.logspace(-4, 3, 15)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class RBFLayer(Predictor):
    """Predicts by a weighted sum of Gaussian bumps around k-means centres.

    A bump's width is the root mean square distance to its three nearest centres. The sums are
    fitted by ridge least squares, so class scores add up to 1 but may leave the range 0-1.

    Args:
        size: The number of centres. None is four times the root of the number of rows, up to 200.
        ridge: The penalty on the squared output weights. `"auto"` chooses it by leave-one-out.
        standardize: Whether to bring each column to variance 1 before measuring distances.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes k-means.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> rbf = nntrf.RBFLayer(seed=0)
    >>> rbf.adapt(x, y)
    >>> rbf.decode(rbf([[0.5, 0.5], [0.5, 0.8]])).tolist()
    [0, 1]
    """

    def __init__(
        self,
        *,
        size: int | None = None,
        ridge: float | str = "auto",
        standardize: bool = True,
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = settings.optional_count("size", size, minimum=2)
        self.ridge = settings.amount_or_auto("ridge", ridge, positive=True)
        self.standardize = settings.flag("standardize", standardize)
        self.task = settings.task(task)
        self.seed = settings.seed(seed)

    def get_settings(self) -> dict[str, Any]:
        return self._attributes("size", "ridge", "standardize", "task", "seed")

    def _learn(self, table: Table, watching: Watching, /) -> Learned:
        from sklearn.cluster import KMeans
        from sklearn.linear_model import RidgeCV

        scaling = Scaling.centered(table, self.standardize)
        x = scaling.apply(table.x)
        distinct = len(np.unique(x.astype(np.float32), axis=0))
        size = self.size or min(round(4 * len(x) ** 0.5), _MAX_DEFAULT_CENTERS, max(distinct, 2))
        if size > distinct:
            raise ValueError(f"{size} centres need as many different rows, but `x` has {distinct}.")
        clustering = KMeans(size, random_state=settings.draw_seed(self.seed) % 2**32)
        # OpenMP's threads would hang in a forked process, and their number changes the rounding.
        with threadpoolctl.threadpool_limits(1, user_api="openmp"):
            centers = clustering.fit(x, sample_weight=table.weights).cluster_centers_
        gaps = np.sort(scipy.spatial.distance.cdist(centers, centers, "sqeuclidean"), axis=1)
        widths = np.sqrt(gaps[:, 1 : _NEIGHBORS + 1].mean(axis=1))
        bumps = np.exp(-scipy.spatial.distance.cdist(x, centers, "sqeuclidean") / (2 * widths**2))

        ridge = RidgeCV(_RIDGES if self.ridge == "auto" else [self.ridge])
        ridge.fit(bumps, table.y.matrix(), sample_weight=table.weights)
        weights = {
            **stored_points("centers", centers, scaling, self.variable_dtype),
            "widths": widths,
            "kernel": ridge.coef_.reshape(-1, size).T,
            "bias": np.atleast_1d(ridge.intercept_),
        }
        return self._predicting(table, weights)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        def combine(distances: Tensor) -> Tensor:
            return dense(weights, ops.exp(-distances / (2 * weights["widths"] ** 2)), "linear")

        return over_points("centers", ops, weights, x, combine)

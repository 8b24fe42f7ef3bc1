"""Principal components."""

from typing import Any

import keras
import numpy as np

from keras_nntrf import backend, settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.scaling import Scaling, scaling_shapes, standardized
from keras_nntrf.data.table import Table
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.dense import dense, network_weights
from keras_nntrf.layers.invertible import Invertible
from keras_nntrf.layers.schema import Learned, Schema
from keras_nntrf.method.network import LayerWeights
from keras_nntrf.observers.watching import Watching


@keras.saving.register_keras_serializable(package="keras_nntrf")
class PCALayer(Invertible):
    """Projects on the principal components, as fitted by scikit-learn. It needs no labels.

    Args:
        size: The number of components, or the share of the variance that they must explain.
            None is the number of columns, up to 10.
        standardize: Whether to bring each column to variance 1 first.

    Example:

    >>> import keras_nntrf as nntrf
    >>> pca = nntrf.PCALayer(0.9)
    >>> pca.adapt([[0.0, 0.0], [1.0, 2.0], [2.0, 4.1]])
    >>> pca.explained_variance_ratio.round(2).tolist()
    [1.0]
    """

    def __init__(
        self, size: int | float | None = None, *, standardize: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.size = settings.size(size)
        self.standardize = settings.flag("standardize", standardize)

    def get_settings(self) -> dict[str, Any]:
        return self._attributes("size", "standardize")

    @property
    def explained_variance(self) -> np.ndarray:
        """Each output's variance over the training rows."""
        self._require_adapted()
        return self.deviations.numpy().astype(np.float64) ** 2

    @property
    def explained_variance_ratio(self) -> np.ndarray:
        """Each output's share of the total variance."""
        self._require_adapted()
        return self.shares.numpy().astype(np.float64)

    def _plan(self, num_features: int) -> Schema | None:
        if isinstance(self.size, float):
            return None
        size = settings.resolve_size(self.size, num_features)
        shapes = {
            "kernel": (num_features, size),
            **dict.fromkeys(("bias", "deviations", "shares"), (size,)),
        }
        return Schema(num_features, size, scaling_shapes(num_features) | shapes)

    def _learn(self, table: Table, watching: Watching, /) -> Learned:
        from sklearn.decomposition import PCA

        size = (
            self.size
            if isinstance(self.size, float)
            else settings.resolve_size(self.size, table.x.shape[1])
        )
        if size > min(table.x.shape):
            raise ValueError(
                f"`size` is {size}, but {len(table.x)} rows of {table.x.shape[1]} columns have at "
                f"most {min(table.x.shape)} components. Lower it."
            )
        scaling = Scaling.centered(table, self.standardize)
        if not scaling.varies.any():
            raise ValueError("Every column of `x` is constant, so it has no components.")
        rows = scaling.apply(table.x) * np.sqrt(table.weights[:, None])
        # PCA takes no weights, and centres again. Rows with their mirror images have mean zero.
        copies = 1 if np.ptp(table.weights) == 0 else 2
        solver = "covariance_eigh" if len(rows) > rows.shape[1] else "full"
        pca = PCA(size, svd_solver=solver).fit(np.vstack([rows, -rows]) if copies == 2 else rows)

        total = table.weights.sum()
        freedom = total - 1 if total >= 2 else total
        hidden = LayerWeights(
            pca.components_.T * scaling.varies[:, None], np.zeros(pca.n_components_)
        )
        weights = network_weights(scaling, [hidden], self.variable_dtype)
        weights["shares"] = pca.explained_variance_ratio_
        weights["deviations"] = pca.singular_values_ / np.sqrt(copies * freedom)
        return Learned(int(pca.n_components_), weights)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        return dense(weights, standardized(ops, weights, x), "linear")

    def _reconstruct(self, ops: Ops, weights: Weights, z: Tensor) -> Tensor:
        return backend.matmul(ops, z, ops.transpose(weights["kernel"]))

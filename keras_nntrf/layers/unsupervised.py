"""The reducers that need no labels, and that can reconstruct their inputs."""

from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data import checks
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.relations import Projection
from keras_nntrf.data.scaling import Scaling, scaling_shapes, standardized
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, read_numeric, require_dense
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import FrozenLayer, Weights
from keras_nntrf.layers.schema import Schema, Shapes
from keras_nntrf.layers.trained import TrainedLayer, dense, network_shapes, network_weights
from keras_nntrf.methods.network.architecture import LayerWeights, Network, Scalings
from keras_nntrf.methods.network.training import Problem


class Invertible(FrozenLayer):
    """The base of the reducers that can reconstruct their input rows from their outputs."""

    def _reconstruct(self, ops: Ops, weights: Weights, z: Tensor) -> Tensor:
        """Map outputs `z`, `(rows, size)`, back to standardised rows, `(rows, columns)`."""
        raise NotImplementedError

    def inverse(self, z: Any) -> Tensor:
        """Reconstruct rows in their own units, `(..., columns)`, from outputs, `(..., size)`."""

        def in_units(ops: Ops, schema: Schema, weights: Weights, z: Tensor) -> Tensor:
            centered = self._reconstruct(ops, weights, ops.cast(z, self.variable_dtype))
            # Except in a tick-box column, `fill` is what the stored mean has lost to rounding.
            mean, fill = weights["mean"], weights["fill"]
            lost = ops.where(ops.abs(fill) < 1e-6 * ops.abs(mean), fill, 0 * fill)
            return centered * weights["scale"] + lost + mean

        require_dense(z, "`inverse`")
        z = z if backend.is_tensor(z) else backend.to_tensor(read_numeric(z).x)
        return self._on_rows(in_units, z, self.schema.num_outputs)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class PCALayer(Invertible):
    """A projection on the principal components, as fitted by scikit-learn. It needs no labels.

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
        self.size = checks.size(size)
        self.standardize = checks.flag("standardize", standardize)

    @property
    def explained_variance(self) -> np.ndarray:
        """Each principal component's variance over the training rows."""
        self._require_adapted()
        return self.deviations.numpy().astype(np.float64) ** 2

    @property
    def explained_variance_ratio(self) -> np.ndarray:
        """Each principal component's share of the total variance."""
        self._require_adapted()
        return self.shares.numpy().astype(np.float64)

    def projection(self, rows: Table) -> Projection:
        """Return the principal components' loadings on the columns of the training `rows`."""
        weights = self.weight_values()
        per_deviation = rows.summary.columns.deviation / weights["scale"]
        loadings = weights["kernel"] * per_deviation[:, None] / (weights["deviations"] + 1e-30)
        return Projection(loadings, rows.sources or rows.names)

    def _plan(self, num_features: int) -> Schema | None:
        if isinstance(self.size, float):
            return None
        size = checks.resolve_size(self.size, num_features)
        shapes: Shapes = dict.fromkeys(("bias", "deviations", "shares"), (size,))
        shapes["kernel"] = (num_features, size)
        return Schema(num_features, size, scaling_shapes(num_features) | shapes)

    def _learn(self, table: Table, options: FitOptions, /) -> Fit:
        from sklearn.decomposition import PCA

        size = self.size or checks.resolve_size(None, table.x.shape[1])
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
        kernel = pca.components_.T * scaling.varies[:, None]
        hidden = LayerWeights(kernel, np.zeros(pca.n_components_))
        weights = network_weights(scaling, [hidden], self.variable_dtype)
        weights["shares"] = pca.explained_variance_ratio_
        weights["deviations"] = pca.singular_values_ / np.sqrt(copies * freedom)
        return Fit(int(pca.n_components_), weights)

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        return dense(weights, standardized(ops, weights, x), "linear")

    def _reconstruct(self, ops: Ops, weights: Weights, z: Tensor) -> Tensor:
        return backend.matmul(ops, z, ops.transpose(weights["kernel"]))


@keras.saving.register_keras_serializable(package="keras_nntrf")
class AutoAssociativeLayer(TrainedLayer, Invertible):
    """The middle layer of a network that is trained to reproduce its inputs. It needs no labels.

    With one sigmoid hidden layer, the network can do no better than PCA. With `hidden_size`, a
    linear middle layer sits between two sigmoid ones, and can follow curves.

    Args:
        size: The number of outputs. None is the number of columns, up to 10.
        hidden_size: The width of the two further layers of the five-layer form.
        iterations, restarts, decay, seed: As in `NNTrfLayer`.
        standardize: Whether to bring each column to variance 1, so that all count the same.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, _ = nntrf.datasets.make_doughnut(200, num_noise=2, seed=0)
    >>> layer = nntrf.AutoAssociativeLayer(2, seed=0)
    >>> layer.adapt(x, verbose=0)
    >>> tuple(layer.inverse(layer(x)).shape)
    (200, 4)
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        hidden_size: int | None = None,
        iterations: int = 200,
        restarts: int = 5,
        decay: float | str = 0.0,
        standardize: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(iterations, restarts, decay, seed, **kwargs)
        self.size = checks.optional_size(size)
        self.hidden_size = checks.optional_count("hidden_size", hidden_size)
        self.standardize = checks.flag("standardize", standardize)

    def _network(self, width: int) -> Network:
        size, hidden = checks.resolve_size(self.size, width), self.hidden_size
        if hidden is None:
            return Network((width, size, width), "squared")
        return Network((width, hidden, size, hidden, width), "squared", linear=(1,))

    def _plan(self, num_features: int) -> Schema | None:
        size = checks.resolve_size(self.size, num_features)
        return Schema(num_features, size, network_shapes(self._network(num_features)))

    def _learn(self, rows: Rows, options: FitOptions, /) -> Fit:
        scaling = Scaling.centered(rows, self.standardize)
        if not scaling.varies.any():
            raise ValueError("Every column of `x` is constant, so there is nothing to learn.")
        network = self._network(rows.prototype.x.shape[1])
        problem = Problem.of(network, rows, Scalings(scaling, scaling))
        reduction = self._train(problem, options)
        layers = reduction.training.layers()
        # A constant column comes back exactly, not as the network's guess at zero.
        layers[-1] = LayerWeights(*(part * scaling.varies for part in layers[-1]))
        weights = network_weights(scaling, layers, self.variable_dtype)
        return self._trained(reduction, network.widths[len(layers) // 2], weights)

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        encoder = ["sigmoid"] if self.hidden_size is None else ["sigmoid", "linear"]
        return dense(weights, standardized(ops, weights, x), *encoder)

    def _reconstruct(self, ops: Ops, weights: Weights, z: Tensor) -> Tensor:
        decoder = ["linear"] if self.hidden_size is None else ["sigmoid", "linear"]
        return dense(weights, z, *decoder, first=len(decoder))

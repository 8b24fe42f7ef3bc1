"""`NNTrfLayer`, the frozen hidden layer of a trained network, and its trainable copy."""

from typing import Any, Self

import keras
import numpy as np

from keras_nntrf.backend import NUMPY, Ops, Tensor
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data import checks
from keras_nntrf.data.options import FitOptions, Guide
from keras_nntrf.data.scaling import no_limits, scaling_shapes, standardized
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import TrainableCopy, Weights
from keras_nntrf.layers.reducer import Arrays, Reducer
from keras_nntrf.layers.schema import Importances, Schema
from keras_nntrf.layers.trained import TrainedLayer, dense, network_weights
from keras_nntrf.methods.map.alignment import OutputMap
from keras_nntrf.methods.network.architecture import LayerWeights
from keras_nntrf.methods.network.decay import DecayObjective
from keras_nntrf.methods.network.fitting import train_network
from keras_nntrf.methods.network.keras_model import extract
from keras_nntrf.methods.network.reduction import Reduction, Transformation
from keras_nntrf.methods.network.training import Problem


@keras.saving.register_keras_serializable(package="keras_nntrf")
class NNTrfLayer(TrainedLayer, Reducer):
    """Supervised dimensionality reduction by the hidden layer of a three-layer network.

    `adapt` trains the network several times and keeps the hidden layer of the run with the lowest
    loss. The layer then computes `((x - mean) / scale) @ kernel + bias` on the last axis of raw
    rows, with a missing value at its training mean. A value far beyond the training rows counts as
    one just beyond them. Rows can be sparse, and then stay so.

    Args:
        size: The number of outputs. None is the number of columns, up to 10. With
            `hidden_size`, it can also be the share of the relevance to keep, such as 0.95.
        sigmoid: Whether to apply the sigmoid to the outputs. Training always uses it.
        iterations: The most full-batch quasi-Newton steps in each restart.
        restarts: The number of trainings from random weights.
        decay: The factor of the sum of squared weights that is added to the summed loss.
            `"auto"` is 1, or 0.3 with `hidden_size`, unless another value is clearly better on
            held-out rows. 0 is the paper's method.
        hidden_size: None trains `size` hidden units, as in the paper. A number trains that many,
            and keeps the `size` directions of the inputs that the prediction depends on most.
        standardize: Whether to bring each column to mean 0 and variance 1. Columns of 0 and 1 are
            only centred, and the mostly empty columns of a sparse matrix share one scale.
        rescale_output: Whether to map each output's training range to 0-1.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes the starting weights.

    Attributes:
        mean, scale: Weights of shape `(columns,)`.
        kernel, bias: Weights of shape `(columns, size)` and `(size,)`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, num_noise=8, seed=0)
    >>> layer = nntrf.NNTrfLayer(3, seed=0)
    >>> layer.adapt(x, y, verbose=0)
    >>> tuple(layer(x).shape)
    (500, 3)
    """

    takes_sparse = True

    def __init__(
        self,
        size: int | float | None = None,
        *,
        sigmoid: bool = False,
        iterations: int = 100,
        restarts: int = 5,
        decay: float | str = "auto",
        hidden_size: int | None = None,
        standardize: bool = True,
        rescale_output: bool = False,
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(iterations, restarts, decay, seed, **kwargs)
        self.size = checks.size(size)
        self.sigmoid = checks.flag("sigmoid", sigmoid)
        self.hidden_size = checks.optional_count("hidden_size", hidden_size)
        if self.hidden_size is None and isinstance(self.size, float):
            raise ValueError(f"`size` can be a share only with `hidden_size`. Received: {size!r}")
        if self.hidden_size is not None and self.sigmoid:
            raise ValueError(
                "`sigmoid=True` does not go with `hidden_size`, whose outputs are not hidden units."
            )
        if (self.size or 0) > (self.hidden_size or np.inf):
            raise ValueError(f"`size` is {size}, so `hidden_size` must be at least that.")
        self.standardize = checks.flag("standardize", standardize)
        self.rescale_output = checks.flag("rescale_output", rescale_output)
        self.task = checks.task(task)

    @classmethod
    def from_model(cls, model: keras.Model, *, sigmoid: bool = False) -> Self:
        """Copy the first Dense layer of a trained model, with the standardisation before it.

        Args:
            model: A `build_mlp` model, or a Sequential or functional model in which only a
                `Normalization` and dropout come before the first Dense layer.
            sigmoid: False gives that layer's pre-activation. True needs a sigmoid layer.
        """
        found = extract(model)
        num_features, size = found.weights["kernel"].shape
        double = found.weights["kernel"].dtype == np.float64
        layer = cls(size, sigmoid=sigmoid, dtype="float64" if double else None)
        if sigmoid and not found.is_sigmoid:
            raise ValueError(
                "`sigmoid=True` needs a first Dense layer with a sigmoid activation. "
                "Use `sigmoid=False` for its pre-activation."
            )
        weights = {**found.weights, "reliance": np.zeros(num_features)}
        weights["limits"] = no_limits(num_features)
        return layer.install(Fit(size, weights, num_features=num_features, names=found.names))

    def to_trainable(self) -> keras.Layer:
        """Return an independent copy whose `kernel` and `bias` train in `fit`.

        The copy takes the same raw rows. Its standardisation and its imputed values stay fixed.
        """
        self._require_adapted()
        return TrainableProjection.copy_of(self, sigmoid=self.sigmoid)

    @property
    def explained_relevance(self) -> np.ndarray:
        """Each output's share of the prediction's Fisher information. It needs `hidden_size`."""
        if "relevance" not in self._require_adapted().shapes:
            raise ValueError("`explained_relevance` needs a layer with `hidden_size`.")
        return self.relevance.numpy().astype(np.float64)

    def _count(self, num_features: int) -> int:
        assert not isinstance(self.size, float)
        return checks.resolve_size(self.size, min(num_features, self.hidden_size or num_features))

    def _plan(self, num_features: int) -> Schema | None:
        if isinstance(self.size, float):
            return None
        size = self._count(num_features)
        shapes = scaling_shapes(num_features) | {"limits": (2, num_features)}
        shapes |= {"kernel": (num_features, size), "bias": (size,), "reliance": (num_features,)}
        if self.hidden_size is not None:
            shapes["relevance"] = (size,)
        if self.rescale_output:
            shapes |= {"output_low": (size,), "output_span": (size,)}
        return Schema(num_features, size, shapes)

    def _learn(self, rows: Rows, options: FitOptions, /) -> Fit:
        size = self.size if isinstance(self.size, float) else self._count(rows.prototype.x.shape[1])
        is_wide, units = self.hidden_size is not None, self.hidden_size or int(size)
        problem = Problem.supervised(rows.without_absent_classes(), units, self.standardize)
        objective = DecayObjective.DIRECTIONS if is_wide else DecayObjective.HIDDEN_LAYER
        with one_blas_thread:
            settings, kept = self._training_settings(), size if is_wide else None
            reduction, found = train_network(problem, settings, objective, options, kept)
            weights = network_weights(problem.scaling, [found.layer], self.variable_dtype)
            weights["limits"] = problem.scaling.limits(rows, self.variable_dtype)
            weights["reliance"], by_chance = reduction.importances(self.iterations, pooled=is_wide)
            if found.relevance is not None:
                weights["relevance"] = found.relevance
            if self.rescale_output:
                weights |= self._output_range(rows, found)
        importances = Importances(chance_share=by_chance)
        return self._trained(reduction, len(found.layer.bias), weights, importances=importances)

    def _output_layer_for_fold(self, whole: Reduction, rows: Table) -> LayerWeights:
        """Return the output weights trained on all rows, so a fold's refit finds the same minimum.

        The output layer only holds where the classes lie. Single rows are memorised in the hidden
        layer, which starts afresh.
        """
        (kernel, bias), known = whole.training.layers()[-1], whole.problem.rows.prototype.y
        if not isinstance(known, Classes) or known.width == 2:
            return LayerWeights(kernel, bias)
        is_present = np.isin(known.classes, rows.y.as_given())
        return LayerWeights(kernel[:, is_present], bias[is_present])

    def _require_alignable(self, guide: Guide, num_features: int) -> None:
        if self.sigmoid or self.rescale_output:
            raise ValueError(
                "`align_to` turns the outputs, which `sigmoid` and `rescale_output` do not allow."
            )
        super()._require_alignable(guide, min(num_features, self.hidden_size or num_features))

    def _last_features(self, fit: Fit, x: Any) -> Any:
        return standardized(NUMPY, fit.weights, x)

    def _with_mapped_outputs(self, weights: Arrays, change: OutputMap) -> Arrays:
        is_used = weights["kernel"].any(axis=1, keepdims=True)
        kernel = weights["kernel"] @ change.rotation + change.kernel * is_used
        return weights | {"kernel": kernel, "bias": weights["bias"] @ change.rotation + change.bias}

    def _output_range(self, rows: Rows, transformation: Transformation) -> dict[str, np.ndarray]:
        def extremes(chunk: Table) -> np.ndarray:
            z = transformation.apply(chunk.x, self.sigmoid)
            return np.array([-z.min(axis=0), z.max(axis=0)])

        low, high = rows.total(extremes, np.maximum) * [[-1], [1]]
        # An output that varies only by rounding must not be stretched to 0-1.
        resolved = high - low > 1e-6 * np.maximum(np.abs(high), 1e-30)
        return {"output_low": low, "output_span": np.where(resolved, high - low, 1.0)}

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        return project(ops, weights, x, self.sigmoid)


def project(ops: Ops, weights: Weights, x: Tensor, sigmoid: bool) -> Tensor:
    z = dense(weights, standardized(ops, weights, x), "sigmoid" if sigmoid else "linear")
    if "output_low" in weights:
        z = (z - weights["output_low"]) / weights["output_span"]
    return z


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TrainableProjection(TrainableCopy):
    """A copy of an `NNTrfLayer` whose `kernel` and `bias` train in Keras's `fit`."""

    _trainable_names = ("kernel", "bias")

    def __init__(self, *, sigmoid: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sigmoid = sigmoid

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        return project(ops, weights, x, self.sigmoid)

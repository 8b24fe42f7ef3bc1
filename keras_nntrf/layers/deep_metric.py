"""`DeepMetricLayer`, the reducer for many rows, and its trainable copy."""

from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, sparse
from keras_nntrf.backend.chunking import map_chunks
from keras_nntrf.data import checks
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.stream import Rows
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import TrainableCopy, Weights, WithHeldOutScore
from keras_nntrf.layers.reducer import Arrays, Reducer
from keras_nntrf.layers.schema import Facts, Schema
from keras_nntrf.layers.trained import IterativeLayer
from keras_nntrf.methods.deep import fitting, network
from keras_nntrf.methods.deep.settings import DeepSettings, Schedule
from keras_nntrf.methods.map.alignment import OutputMap
from keras_nntrf.validation.cross_fitting import HeldOut


@keras.saving.register_keras_serializable(package="keras_nntrf")
class DeepMetricLayer(IterativeLayer, WithHeldOutScore, Reducer):
    """Supervised dimensionality reduction by a network that is trained for nearest neighbours.

    It keeps improving with more rows, and holds none of them. `adapt` trains the network under
    `SoftNeighborLoss` with Keras's `fit`, and keeps the epoch that does best on held-out rows. The
    outputs are centred and uncorrelated, and the first ones vary most. Rows can be sparse, and can
    be more than fit in memory.

    Args:
        size: The number of outputs. None is the number of columns, up to 10.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes the starting weights, the held-out rows and the batches.
        hidden_size: The width of the two hidden layers. `"auto"` follows from the columns.
        iterations: The most batches to train on. `"auto"` grows with the number of rows.
        batch_size: The number of rows in one iteration. They predict each other in up to 8 blocks.
        learning_rate: The highest rate of AdamW, which rises to it and then falls to 0.
        dropout: The share of the input features and first hidden units that training drops.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(2000, seed=0)
    >>> layer = nntrf.DeepMetricLayer(2, seed=0)
    >>> layer.adapt(x, y, verbose=0)
    >>> tuple(layer(x).shape), layer.held_out_score > 0.9
    ((2000, 2), True)
    """

    takes_sparse = True
    _deep_settings = DeepSettings()

    def __init__(
        self,
        size: int | None = None,
        *,
        task: str = "auto",
        seed: int | None = None,
        hidden_size: int | str = "auto",
        iterations: int | str = "auto",
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        dropout: float | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = checks.optional_size(size)
        self.task = checks.task(task)
        self.seed = checks.seed(seed)
        self.hidden_size = checks.count_or_auto("hidden_size", hidden_size)
        self.iterations = checks.count_or_auto("iterations", iterations)
        self.batch_size = checks.count_or_auto("batch_size", batch_size, minimum=8)
        self.learning_rate = checks.amount_or_auto("learning_rate", learning_rate, positive=True)
        self.dropout = checks.amount_or_auto("dropout", dropout)
        if not isinstance(self.dropout, str) and self.dropout >= 1:
            raise ValueError(f"`dropout` must be a share below 1. Received: {dropout!r}")

    def to_trainable(self) -> keras.Layer:
        """Return an independent layer with the same outputs, whose network trains in `fit`.

        The copy takes the same raw rows. Its scaling and its imputed values stay fixed.
        """
        self._require_adapted()
        return TrainableEmbedding.copy_of(self)

    def _plan(self, num_features: int) -> Schema:
        settings, size = self._deep_settings, checks.resolve_size(self.size, num_features)
        hidden_size = self.hidden_size
        if isinstance(hidden_size, str):
            hidden_size = settings.hidden_size(num_features)
        shapes = network.shapes(num_features, size, hidden_size, settings)
        return Schema(num_features, size, shapes | {"reliance": (num_features,)})

    def _learn(self, rows: Rows, options: FitOptions, /) -> Fit:
        rows = rows.without_absent_classes()
        plan = self._plan(rows.prototype.x.shape[1])
        schedule = Schedule(self.iterations, self.batch_size, self.learning_rate, self.dropout)
        settings, dtype = self._deep_settings, self.variable_dtype
        fit = fitting.fit(rows, plan.shapes, schedule, self.seed, settings, options, dtype)
        if not fit.has_learned:
            self._warn_of_no_signal("the principal components of `x`")
        weights = fit.weights | {"reliance": fit.column_effects / (fit.column_effects.sum() or 1.0)}
        facts = Facts(held_out_score=fit.held_out_score, training=fit.record)
        learned = Fit(plan.num_outputs, weights, facts, scored=fit.scored, gradients=fit.gradients)
        if (held := fit.held_out) is None or not options.hold_out:
            return learned
        return learned.replace(
            held_out=HeldOut(held.row_numbers, network.embed_array(fit.weights, held.x)),
            held_out_features=lambda: network.last_features(fit.weights, held.x),
            sample=fit.sample,
        )

    def _last_features(self, fit: Fit, x: Any) -> np.ndarray:
        return network.last_features(fit.weights, x)

    def _with_mapped_outputs(self, weights: Arrays, change: OutputMap) -> Arrays:
        turned = network.with_mapped_outputs(weights, 0 * change.bias, change.rotation)
        return network.with_added_outputs(turned, change.kernel, change.bias)

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        if backend.is_symbolic(x) or sparse.is_sparse(x):
            return network.embed(ops, weights, x)
        return map_chunks(ops, lambda part: network.embed(ops, weights, part), x)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TrainableEmbedding(TrainableCopy):
    """A copy of a `DeepMetricLayer` whose network trains in Keras's `fit`."""

    _trainable_names = tuple(network.TRAINED)

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        return network.embed(ops, weights, x)

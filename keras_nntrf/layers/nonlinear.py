"""`NonlinearLayer`, the reducer whose outputs need not be linear in its inputs."""

from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import map_chunks
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data import checks
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.stream import Rows
from keras_nntrf.layers.base import Learned
from keras_nntrf.layers.frozen import Weights, named_weights, stored_group, with_repeated_rows
from keras_nntrf.layers.kernel_ridge import (
    KernelLayer,
    capped_inputs,
    stored_predictor,
)
from keras_nntrf.layers.reducer import Arrays, Reducer
from keras_nntrf.methods.alignment import OutputMap
from keras_nntrf.methods.kernel.coordinates import (
    coordinates,
    places_probabilities,
    predicted,
    repeated_coordinates,
)
from keras_nntrf.methods.layout import Layout, lay_out


@keras.saving.register_keras_serializable(package="keras_nntrf")
class NonlinearLayer(KernelLayer, Reducer):
    """Supervised dimensionality reduction by a continuous, nonlinear map. It needs no tuning.

    It is `KernelRidgeLayer`'s predictor plus a layout. A row's outputs show its prediction and, at
    a smaller scale, how the row differs from others with the same one. The first outputs vary most.
    Labels that cannot be predicted on held-out rows have no effect.

    The layer keeps up to 3,600 training rows, without their labels, and so does every file it is
    saved to. It takes up to 5,000 dense columns, and 1,000 classes or targets.

    Args:
        size: The number of outputs. None is the number of columns, up to 10.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes the folds and the rows that are kept.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> layer = nntrf.NonlinearLayer(2, seed=0)
    >>> layer.adapt(x, y, verbose=0)
    >>> tuple(layer(x).shape), layer.held_out_score > 0.9
    ((500, 2), True)
    """

    _without_signal = "the principal components of `x`"

    def __init__(
        self, size: int | None = None, *, task: str = "auto", seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(task, seed, **kwargs)
        self.size = checks.optional_size(size)

    def _learn(self, rows: Rows, options: FitOptions, /) -> Learned:
        rows = rows.without_absent_classes()
        size = checks.resolve_size(self.size, rows.prototype.x.shape[1])
        fit, learned = self._fit_predictor(rows, options)
        with one_blas_thread:
            repeated = repeated_coordinates(fit)
            layout, held_out = lay_out(predicted(fit, repeated), size, self._kernel_settings)
        weights = learned.weights | named_weights({"layout": layout, "repeated": repeated})
        if not places_probabilities(fit.predictor, fit.held_out):
            weights = {k: value for k, value in weights.items() if not k.startswith("calibration")}
        features = coordinates(fit.predictor, fit.held_out), fit.folds.held.x
        return learned.replace(
            num_outputs=size,
            weights=weights,
            held_out=fit.held_out_as(held_out),
            held_out_features=lambda: np.hstack(features),
        )

    def _outputs(self, weights: Weights, x: Tensor) -> Tensor:
        return stored_group(weights, Layout, "layout").apply(self._coordinates(weights, x), x)

    def _last_features(self, weights: Arrays, x: Any) -> np.ndarray:
        x = capped_inputs(backend.NUMPY, weights, x)
        return np.hstack(
            [map_chunks(backend.NUMPY, lambda part: self._coordinates(weights, part), x), x]
        )

    def _with_mapped_outputs(self, weights: Arrays, change: OutputMap) -> Arrays:
        layout = stored_group(weights, Layout, "layout").mapped(change)
        return weights | named_weights({"layout": layout})

    def _coordinates(self, weights: Weights, x: Tensor) -> Tensor:
        """What the layout places, for standardised rows."""
        predictor = stored_predictor(weights, self.learned_target().task)
        found = predictor.blend.predict(x)
        if predictor.calibration is None and places_probabilities(predictor, found):
            return backend.ops_for(x).softmax(
                found
            )  # format 2 has calibrated the scores themselves
        return with_repeated_rows(weights, coordinates(predictor, found), x)

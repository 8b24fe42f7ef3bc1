"""`NonlinearLayer`, and the map that it shares with `StackedLayer`."""

from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.chunking import map_chunks
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data import checks
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.stream import Rows
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import Weights, corrected_by_copies, named_weights, stored_group
from keras_nntrf.layers.kernel_ridge import KernelLayer, capped_inputs, stored_predictor
from keras_nntrf.layers.reducer import Arrays, Reducer
from keras_nntrf.layers.schema import Schema
from keras_nntrf.methods.copy_correction import CopyCorrection
from keras_nntrf.methods.kernel.predictor import KernelPredictor, PredictorFit
from keras_nntrf.methods.map.alignment import OutputMap
from keras_nntrf.methods.map.layout import Layout, Map, Predicted, lay_out
from keras_nntrf.methods.map.unfolding import Unfolding
from keras_nntrf.validation.cross_fitting import HeldOut

_MAP_PARTS = {"space": Layout, "layout": Layout, "unfolding": Unfolding}


class WithMap(Reducer):
    """A reducer that computes a row's embedding from its prediction and its standardised inputs."""

    target_weight = 0.5  # for pickles from before this argument

    def _map_inputs(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> tuple:
        """Return what raw rows are embedded from: their predictions and standardised values."""
        raise NotImplementedError

    def _with_map(self, fit: Fit, found: Predicted, may_hold_rows: bool) -> Fit:
        """Fit the embedding, and add its weights and its out-of-fold coordinates to `fit`."""
        size = checks.resolve_size(self.size, found.folds.sample.x.shape[1])
        with one_blas_thread:
            placed = lay_out(found, size, self.target_weight, may_hold_rows)
        return fit.replace(
            num_outputs=size,
            weights=fit.weights | named_weights(placed.map._asdict()),
            held_out=HeldOut(found.folds.held.row_numbers, placed.held_out),
            held_out_features=placed.held_out_features,
        )

    def _last_features(self, fit: Fit, x: Any) -> np.ndarray:
        def features(part: np.ndarray) -> np.ndarray:
            inputs = self._map_inputs(backend.NUMPY, fit.schema, fit.weights, part)
            return stored_map(fit.weights).features(*inputs)

        return map_chunks(backend.NUMPY, features, x)

    def _with_mapped_outputs(self, weights: Arrays, change: OutputMap) -> Arrays:
        return weights | named_weights(stored_map(weights).changed(change)._asdict())


def stored_map(weights: Weights) -> Map:
    return Map(*(stored_group(weights, kind, name) for name, kind in _MAP_PARTS.items()))


@keras.saving.register_keras_serializable(package="keras_nntrf")
class NonlinearLayer(KernelLayer, WithMap):
    """Supervised dimensionality reduction by a continuous, nonlinear map. It needs no tuning.

    A row is placed by `KernelRidgeLayer`'s prediction, and by its columns as far as they bear on
    the label. So the kinds of row within a class stay apart. Two or three outputs unfold those
    neighbourhoods into a picture. Labels that held-out rows cannot predict have no effect.

    The layer keeps up to 5,600 training rows, without their labels, and so does every file it is
    saved to. It takes up to 5,000 dense columns, and 1,000 classes or targets.

    Args:
        size: The number of outputs. None is the number of columns, up to 10.
        target_weight: How much the labels shape the map: at 0 not at all, and at 1 it shows little
            but the prediction.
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

    _without_signal = "a map of the columns alone"

    def __init__(
        self,
        size: int | None = None,
        *,
        target_weight: float = 0.5,
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(task, seed, **kwargs)
        self.size = checks.optional_size(size)
        self.target_weight = checks.proportion("target_weight", target_weight)

    def _learn(self, rows: Rows, options: FitOptions, /) -> Fit:
        found, fit = self._fit_predictor(rows.without_absent_classes(), options)
        with one_blas_thread:
            correction = _correction(found)
            predicted = _predicted(found, correction)
        weights = fit.weights | named_weights({"repeated": correction})
        if not _places_probabilities(found.predictor, found.held_out):
            weights = {k: value for k, value in weights.items() if not k.startswith("calibration")}
        return self._with_map(fit.replace(weights=weights), predicted, may_hold_rows=True)

    def _outputs(self, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        return stored_map(weights).apply(_predictions(schema, weights, x), x)

    def _map_inputs(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> tuple:
        x = capped_inputs(ops, weights, x)
        return _predictions(schema, weights, x), x


def _predictions(schema: Schema, weights: Weights, x: Tensor) -> Tensor:
    """Compute the kernel ridge predictions from which standardised rows are embedded."""
    predictor = stored_predictor(weights, schema.target.task)
    found = predictor.blend.predict(x)
    if predictor.calibration is None and _places_probabilities(predictor, found):
        return backend.ops_for(x).softmax(found)  # format 2 has calibrated the scores themselves
    return corrected_by_copies(weights, _for_map(predictor, found), x)


def _places_probabilities(predictor: KernelPredictor, found: Tensor) -> bool:
    """Tell whether rows are embedded by class probabilities, as for three classes or more."""
    return predictor.task == "classification" and found.shape[1] > 2


def _for_map(predictor: KernelPredictor, found: Tensor) -> Tensor:
    return predictor.from_scores(found) if _places_probabilities(predictor, found) else found


def _correction(fit: PredictorFit) -> CopyCorrection:
    """Fit the shift of predictions to duplicate rows' targets, scaled by how much it helps."""
    found, trust = CopyCorrection.of(fit.rows), fit.trust.with_copies - fit.trust.for_new_rows
    targets = found.targets[:, -fit.held_out.shape[1] :]
    found = found._replace(targets=targets, shares=trust * found.shares)
    return found if trust else CopyCorrection(*map(np.zeros_like, found))


def _predicted(fit: PredictorFit, correction: CopyCorrection) -> Predicted:
    predictor, folds, x = fit.predictor, fit.folds, fit.folds.sample.x
    own = correction.correct(_for_map(predictor, predictor.blend.predict_in_chunks(x)), x)
    held_out = _for_map(predictor, fit.held_out)
    as_new = correction.correct(held_out, x[folds.held_positions])
    return Predicted(folds, own, held_out, as_new, fit.trust)

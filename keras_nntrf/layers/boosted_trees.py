"""`BoostedTreesLayer`, the predictor that LightGBM trains."""

import functools
from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.chunking import map_rows, row_chunks
from keras_nntrf.data import checks, columns, sampling
from keras_nntrf.data.columns import OutputKind
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.outliers import cap_outliers
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.layers.fit import Fit, root_mean_squares
from keras_nntrf.layers.frozen import (
    Weights,
    WithHeldOutScore,
    in_numpy_if_eager,
    named_weights,
    stored_group,
)
from keras_nntrf.layers.importances import WithImportances
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.schema import Facts, Schema
from keras_nntrf.methods.trees import boosting
from keras_nntrf.methods.trees.arrays import NODES_PER_CHUNK, ROWS_PER_CHUNK, Trees
from keras_nntrf.validation.calibration import Calibration
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.scores import Scoring

MAX_OUTPUTS = 100
_CYCLE_STEP, _CYCLE_ORIGIN, _STRETCH_OF_DAYS = 2**-10, -2, 1 + 1e-6


@keras.saving.register_keras_serializable(package="keras_nntrf")
class BoostedTreesLayer(WithHeldOutScore, WithImportances, Predictor):
    """Predicts calibrated probabilities or numbers by gradient-boosted trees, without tuning.

    LightGBM trains them, and folds choose their size and number. They then become weights, so
    loading, calling and exporting need no LightGBM. The layer holds no training rows. It takes
    dense rows, and up to 100 classes or targets.

    The trees learn where to send missing values. In a column that had none, one counts as the mean.
    A second `adapt` keeps the size and number of trees of the first.

    Args:
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes the folds, and the rows and columns that each tree sees.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> trees = nntrf.BoostedTreesLayer(seed=0)
    >>> trees.adapt(x, y, verbose=0)
    >>> trees.decode(trees([[0.5, 0.5], [0.5, 0.8]])).tolist()
    [0, 1]
    """

    def __init__(self, *, task: str = "auto", seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.task = checks.task(task)
        self.seed = checks.seed(seed)

    def _check_rows(self, rows: Rows) -> None:
        if problem := boosting.loading_problem():
            raise ImportError(f"BoostedTreesLayer cannot be adapted, since {problem}")
        super()._check_rows(rows)

    def _protected(self, rows: Rows) -> Rows:
        return cap_outliers(rows, inputs=False)  # a split goes only by the order of the values

    def _learn(self, table: Table, options: FitOptions, /) -> Fit:
        if table.y.width > MAX_OUTPUTS:
            raise ValueError(
                f"BoostedTreesLayer takes up to {MAX_OUTPUTS} classes or targets, since each needs "
                f"its own trees, but `y` has {table.y.width:,}. Use `KernelRidgeLayer`."
            )
        seed, task = checks.draw_seed(self.seed), table.y.task
        bar = keras.utils.Progbar(2, verbose=options.verbose)
        scaling = Scaling.of(table.without_class_weights()[0])
        origin = _origin(table, scaling, self.variable_dtype)
        as_inputs = functools.partial(_as_inputs, backend.NUMPY, origin)
        inputs = table.map_inputs(lambda x: as_inputs(_for_training(x, table, scaling)))
        sample = sampling.sample_rows(inputs, len(table), seed)
        rows, class_weights = sample.without_class_weights()
        fills = np.where(np.isnan(rows.x).any(axis=0), np.nan, as_inputs(scaling.fill))
        units = rows.summary.targets and Scaling.from_moments(rows.summary.targets)
        if units is not None:
            rows = rows.replace(targets=Numbers(units.apply(rows.y.values)))
        shape = None if self._schema is None else self._schema.shapes["trees_values"]
        settings = boosting.QUICK_SETTINGS if options.is_quick else boosting.SETTINGS
        fit = boosting.Boosting(rows, seed, settings, shape)
        bar.add(1)
        trees = fit.trees(fills)
        if units is None:
            calibration = fit.calibration().with_class_weights(class_weights)
        else:
            calibration = Calibration(units.spread[None], units.mean)

        def contributions(part: Table, factors: np.ndarray) -> np.ndarray:
            flat, x = trees.flattened(), part.x
            by_sum = factors[:, -flat.shape[0] :]
            chunks = row_chunks(len(x), flat.shape[0] * flat.shape[1], NODES_PER_CHUNK)
            return np.concatenate([flat.contributions(x[c], by_sum[c]) for c in chunks])

        held = sample.take(fit.folds.held_positions)
        predictions = boosting.predictions_from(fit.held_out, calibration, task)
        score = Scoring.for_task(None, task).of_predictions(held.y, predictions, held.weights)
        bar.add(1, [("held_out_score", score)])
        effects = root_mean_squares(contributions, sample)
        weights = {"origin": origin, "reliance": effects / (effects.sum() or 1.0)}
        held_out = HeldOut(held.row_numbers, predictions)
        return Fit(
            table.y.width,
            weights | named_weights({"trees": trees, "calibration": calibration}),
            Facts(held_out_score=score),
            held_out=held_out,
            scored=held_out,
            gradients=lambda part, factors: contributions(part.map_inputs(as_inputs), factors),
        )

    @in_numpy_if_eager
    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        trees, dtype = stored_group(weights, Trees, "trees").flattened(), weights["origin"].dtype
        x = ops.cast(_as_inputs(ops, weights["origin"], x), dtype)
        sums = map_rows(trees.predict, x, ROWS_PER_CHUNK)
        calibration = stored_group(weights, Calibration, "calibration")
        return boosting.predictions_from(sums, calibration, schema.target.task)


def _for_training(x: np.ndarray, table: Table, scaling: Scaling) -> np.ndarray:
    """Prepare inputs for boosted trees: fill tick-box blanks, and zero near-constant columns.

    A graph rounds date features otherwise than NumPy does. So they are moved a little, and no split
    threshold falls on a value that a date can have.
    """
    if scaling.blanks is not None:
        x = np.where(np.isnan(x), scaling.blanks, x)
    x = np.where(scaling.varies, x, 0)
    are_cycles = table.are_of_kind(OutputKind.CYCLE)
    x[:, are_cycles] = _CYCLE_STEP * np.floor(x[:, are_cycles] / _CYCLE_STEP + 0.25)
    x[:, table.are_of_kind(OutputKind.DAYS)] *= _STRETCH_OF_DAYS
    return x


def _origin(rows: Table, scaling: Scaling, dtype: str) -> np.ndarray:
    """Choose each column's offset for boosted trees: its mean, if float32 cannot resolve it.

    LightGBM always has a threshold at 0, so a date's sines and cosines are shifted clear of that.
    Other columns stay, and so fall on the same side of a threshold in float32 and float64.
    """
    is_fine = [columns.needs_float64(column) for column in rows.x.T]
    of_others = np.where(rows.are_of_kind(OutputKind.CYCLE), _CYCLE_ORIGIN, 0)
    return np.where(is_fine, scaling.mean, of_others).astype(dtype)


def _as_inputs(ops: Ops, origin: Tensor, x: Tensor) -> Tensor:
    return ops.cast(x - ops.cast(origin, backend.dtype_of(x)), "float32")

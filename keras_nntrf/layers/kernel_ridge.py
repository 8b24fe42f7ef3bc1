"""`KernelRidgeLayer`, and what `NonlinearLayer` shares with it."""

from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.chunking import map_rows
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import checks, sampling
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.scaling import Scaling, standardized
from keras_nntrf.data.sources import Source
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import num_scores
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import (
    Weights,
    WithHeldOutScore,
    corrected_by_copies,
    named_weights,
    stored_group,
)
from keras_nntrf.layers.importances import WithImportances
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.schema import Facts, Schema
from keras_nntrf.methods.kernel.blend import KernelBlend
from keras_nntrf.methods.kernel.linear import Linear
from keras_nntrf.methods.kernel.predictor import (
    KernelPredictor,
    PredictorFit,
    fit_predictor,
    prepare,
)
from keras_nntrf.methods.kernel.regression import KernelRidge, PiecewiseEncoding
from keras_nntrf.methods.kernel.settings import (
    EUCLIDEAN,
    MAHALANOBIS,
    PIECEWISE,
    QUICK_SETTINGS,
    KernelSettings,
)
from keras_nntrf.validation.calibration import Calibration

MAX_TARGETS, MAX_COLUMNS = 1000, 5000
_ROWS_PER_CHUNK = 256
_FARTHEST = 1e6  # in standard deviations, so that squared distances stay within float32
# The prefix of each regression's weight names in saved files.
_STORED_NAMES = {EUCLIDEAN: "plain", MAHALANOBIS: "turned", PIECEWISE: "ramps"}


class KernelLayer(WithHeldOutScore, WithImportances):
    """The base of the layers that fit a calibrated blend of kernel ridge regressions."""

    holds_rows = takes_streams = True
    _kernel_settings = KernelSettings()
    _without_signal: str  # what the outputs are if there is nothing to learn

    def __init__(self, task: str, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.task = checks.task(task)
        self.seed = checks.seed(seed)

    def adapt(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        steps: int | None = None,
        verbose: int | str = "auto",
        memory_budget: int | None = None,
        groups: Any = None,
        cv: Any = None,
        unlabeled: Any = None,
        align_to: keras.Layer | None = None,
    ) -> None:
        """Learn the layer's weights afresh. If this fails, the layer stays as it was.

        The arguments are those of `NNTrfLayer.adapt`. From data above `memory_budget`, the layer
        learns on a seeded sample, and says so in a warning.
        """
        source = Source(x, y, sample_weight, class_weight, steps, memory_budget, groups, cv)
        self._adapt(source, self._options_for(FitOptions(verbose), unlabeled, align_to))

    def _fit_predictor(self, rows: Rows, options: FitOptions) -> tuple[PredictorFit, Fit]:
        """Fit the kernel ridge ensemble. Return its results, and the layer's `Fit` of weights."""
        require_within_limits(rows.prototype, type(self).__name__)
        seed = rows.team.first(lambda: checks.draw_seed(self.seed))
        count = _rows_to_use(rows, type(self).__name__)
        table = sampling.sample_rows(rows, count, seed, keep_shares=True)
        scaling = Scaling.for_kernel(table.without_class_weights()[0])
        settings = QUICK_SETTINGS if options.is_quick else self._kernel_settings
        inputs = input_weights(table, scaling, self.variable_dtype)
        prepared = prepare(table, scaling, settings)
        bar = keras.utils.Progbar(len(settings.feature_maps) + 1, verbose=options.verbose)
        with one_blas_thread:
            fit = fit_predictor(prepared, seed, settings, lambda: bar.add(1))
        bar.add(1, [("held_out_score", fit.held_out_score)])
        if not fit.trust.with_copies:
            self._warn_of_no_signal(self._without_signal)
        spreads = fit.predictor.blend.feature_spreads(
            fit.folds.sample.x[: settings.rows_for_importances]
        )

        def gradients(part: Table, factors: np.ndarray) -> np.ndarray:
            x = scaling.apply(part.x).astype(np.float32)
            signs = factors[:, -num_scores(table.y) :].astype(np.float32)
            return fit.predictor.blend.gradients(x, signs, spreads)

        reliance = fit.column_effects / (fit.column_effects.sum() or 1.0)
        weights = {**inputs, "reliance": reliance, **predictor_weights(fit.predictor)}
        facts = Facts(held_out_score=fit.held_out_score)
        scored = fit.held_out_as(fit.predictor.from_scores(fit.held_out))
        return fit, Fit(
            table.y.width, weights, facts, scored=scored, sample=table, gradients=gradients
        )

    def _outputs(self, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        """Compute the kernel layer's predictions or embedding for standardised rows."""
        raise NotImplementedError

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        x = capped_inputs(ops, weights, x)
        return map_rows(lambda part: self._outputs(schema, weights, part), x, _ROWS_PER_CHUNK)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class KernelRidgeLayer(KernelLayer, Predictor):
    """A predictor of calibrated probabilities or numbers by kernel ridge regression.

    It blends three kernel regressions, two with learned metrics, and a linear one. Cross-validation
    tunes and calibrates them. The layer keeps up to 3,600 training rows, and so does every file it
    is saved to. It takes up to 5,000 dense columns, and 1,000 classes or targets.

    Args:
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes the folds and the rows that are kept.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> layer = nntrf.KernelRidgeLayer(seed=0)
    >>> layer.adapt(x, y, verbose=0)
    >>> layer.decode(layer([[0.5, 0.5], [0.5, 0.8]])).tolist()
    [0, 1]
    """

    _without_signal = "hardly more than the mean of `y`"

    def __init__(self, *, task: str = "auto", seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(task, seed, **kwargs)

    def _learn(self, rows: Rows, options: FitOptions, /) -> Fit:
        fit, learned = self._fit_predictor(rows, options)
        return learned.replace(
            weights=learned.weights | named_weights({"repeated": fit.repeated_predictions()}),
            held_out=fit.held_out_as(fit.predictor.from_scores(fit.held_out)),
        )

    def _outputs(self, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        predictions = stored_predictor(weights, schema.target.task).predict(x)
        return corrected_by_copies(weights, predictions, x)


def input_weights(table: Table, scaling: Scaling, dtype: str) -> dict[str, np.ndarray]:
    """Return the weights that standardise and clip a layer's inputs. Raise if all are constant."""
    if not scaling.varies.any():
        raise checks.TooLittleData("Every column of `x` is constant, so there is nothing to learn.")
    limits = {"excess": scaling.rounding_error(dtype), "limits": scaling.limits(table, dtype)}
    return scaling.weights(dtype) | limits


def capped_inputs(ops: Ops, weights: Weights, x: Tensor) -> Tensor:
    """Standardise raw rows, `(rows, columns)`, and clip extreme values, to measure distances."""
    return ops.clip(standardized(ops, weights, x) - weights["excess"], -_FARTHEST, _FARTHEST)


def predictor_weights(predictor: KernelPredictor) -> dict[str, np.ndarray]:
    blend = predictor.blend
    groups = {_STORED_NAMES[name]: fit for name, fit in blend.regressions.items()}
    rest = {"knots": blend.encoding, "linear": blend.linear, "calibration": predictor.calibration}
    return named_weights({**groups, **rest})


def stored_predictor(weights: Weights, task: str) -> KernelPredictor:
    found = {name: stored_group(weights, KernelRidge, key) for name, key in _STORED_NAMES.items()}
    regressions = {name: fit for name, fit in found.items() if fit is not None}
    encoding = stored_group(weights, PiecewiseEncoding, "knots")
    blend = KernelBlend(encoding, regressions, stored_group(weights, Linear, "linear"), task)
    return KernelPredictor(blend, stored_group(weights, Calibration, "calibration"))


def is_within_limits(prototype: Table) -> bool:
    return prototype.y.width <= MAX_TARGETS and prototype.x.shape[1] <= MAX_COLUMNS


def require_within_limits(prototype: Table, who: str) -> None:
    if not is_within_limits(prototype):
        raise ValueError(
            f"{who} takes up to {MAX_COLUMNS:,} columns and {MAX_TARGETS:,} classes or "
            f"targets, but the data has {prototype.x.shape[1]:,} and {prototype.y.width:,}. Use "
            "`DeepMetricLayer` or `NNTrfLayer`, which can also reduce the columns for this layer."
        )


def _rows_to_use(rows: Rows, who: str) -> int:
    num_rows = rows.summary.num_rows
    if isinstance(rows, Table):
        return num_rows
    count = sampling.size_of_sample(rows)
    if count < num_rows:
        warn(
            f"The data is not all held in memory, so {who} learns from a seeded sample of "
            f"about {count:,} of its {num_rows:,} rows."
        )
    return count

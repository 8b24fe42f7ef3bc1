"""One of this package's layers as a step of a chain."""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import keras
import numpy as np

from keras_nntrf.data import sampling
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.outliers import as_capped_upstream
from keras_nntrf.data.relations import Upstream
from keras_nntrf.data.sources import DEFAULT_MEMORY_BUDGET
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table, with_more_rows
from keras_nntrf.data.targets import read_targets
from keras_nntrf.layers.base import Fit
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.unsupervised import PCALayer
from keras_nntrf.methods.ridge import aligned
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.validation.cross_fitting import HeldOut, Transform, cross_fit

_REDUCER_FOLDS, _PREDICTOR_FOLDS = 3, 5
_MOST_REFITTED_ROWS, _MOST_PREDICTED_ROWS = 30_000, 10_000
_HARMLESS_GAP = 0.01  # between own and out-of-fold outputs, as a share of their variance
_FEWEST_SAMPLED, _NOTABLE_BYTES = 1000, 2e8


class LayerStep:
    """`position` names the layer's backup. `own_budget` is a `memory_budget` that the user gave.

    Attributes:
        outcome: After `fit`, what the layer can take on.
    """

    outcome: Fit

    def __init__(
        self, layer: FrozenLayer, position: int = 0, own_budget: int | None = None
    ) -> None:
        self.layer, self._position, self._own_budget = layer, position, own_budget

    @property
    def judges_held_out_rows(self) -> bool:
        return self.layer.judges_held_out_rows

    def fit(self, rows: Rows, options: FitOptions) -> FittedStep:
        layer, is_supervised = self.layer, self.layer.task is not None
        if isinstance(rows, Table):
            rows = _with_task(rows, layer)
        self.outcome = layer.learn(*self._as_the_layer_takes(rows, options))
        if isinstance(layer, TableEncoder):
            assert isinstance(rows, Table)
            return self._fitted_encoder(layer, rows, options)
        copy = layer.unadapted_copy().install(self.outcome)
        if isinstance(rows, Stream):
            # The layer's own sample has the rows that it held out.
            rows = self.outcome.learned.sample or sampling.sample_rows(
                rows, sampling.size_of_sample(rows), seed=0, keep_shares=True
            )
        return FittedStep(
            copy,
            rows,
            options,
            copy.transform_table,
            is_supervised,
            self._held_out(copy, rows) if is_supervised and options.hold_out else None,
            self.outcome.caps,
            copy.projection(flattened(rows)) if isinstance(copy, PCALayer) else None,
        )

    def with_target_means(self, planned: FittedStep, rows: Table) -> FittedStep:
        """For an encoder that was `planned` before the targets of its rows had been read."""
        assert isinstance(self.layer, TableEncoder)
        self.outcome = self.layer.with_target_means(self.outcome, rows)
        return self._fitted_encoder(self.layer, rows, planned.options)

    def outputs_as_of_new_rows(self, fitted: FittedStep) -> np.ndarray:
        """For a reducer's training rows, outputs that a model from elsewhere can learn from.

        Such a model knows of only one set of outputs, and would trust the tight clusters of the
        layer's own. So it gets the out-of-fold ones, unless those hardly differ.
        """
        if (part := self.outcome.learned.part) is not None:
            step, stack = LayerStep(self.layer), fitted.fitted.stack
            step.outcome = part
            changes = {"fitted": stack, "transform": stack.transform_table, "held_out": None}
            return step.outputs_as_of_new_rows(dataclasses.replace(fitted, **changes))
        rows, own = fitted.rows, fitted.outputs().x
        if not fitted.learns_from_labels:
            return own
        given = self.outcome.learned.held_out or fitted.held_out
        fitted = dataclasses.replace(fitted, held_out=given)
        is_meant = (rows.weights > 0) & (rows.relations.sides is None)
        if given is None or not fitted.held_out_by_row()[0][is_meant].all():
            fitted = dataclasses.replace(fitted, held_out=self._cross_fitted(fitted.fitted, rows))
        if fitted.held_out is not None:
            is_held, found = fitted.held_out_by_row()
            if ((found - own[is_held]) ** 2).mean() > _HARMLESS_GAP * own.var(axis=0).mean():
                own[is_held] = found
        return own

    def _fitted_encoder(self, layer: TableEncoder, rows: Table, options: FitOptions) -> FittedStep:
        copy = layer.unadapted_copy().install(self.outcome)
        as_sparse = copy.prefers_sparse(len(rows) + len(options.unlabeled or ()))
        return FittedStep(
            copy,
            rows,
            options,
            functools.partial(copy.transform_table, as_sparse=as_sparse),
            transform_training_rows=functools.partial(
                copy.transform_training_rows, as_sparse=as_sparse
            ),
        )

    def _as_the_layer_takes(self, rows: Rows, options: FitOptions) -> tuple[Rows, FitOptions]:
        layer, backup = self.layer, options.backup.part(str(self._position))
        options = options.replace(backup=backup)
        if not isinstance(rows, Table):
            return rows, options
        if layer.task is None:
            rows = flattened(with_more_rows(rows, options.unlabeled))
        if rows.is_sparse and rows.encoded and not layer.takes_sparse:
            rows = as_dense(rows, layer, self._own_budget)
            unlabeled = options.unlabeled and options.unlabeled.map_inputs(lambda x: x.toarray())
            options = options.replace(memory_budget=None, unlabeled=unlabeled)
        return rows, options

    def _held_out(self, copy: FrozenLayer, rows: Table) -> HeldOut | None:
        """Those that came with the fit, or else those of copies that are fitted on folds."""
        if self.outcome.learned.held_out is not None:
            return self.outcome.learned.held_out
        most_rows = None if copy.holds_rows else _MOST_REFITTED_ROWS
        return self._cross_fitted(copy, rows, most_rows)

    def _cross_fitted(
        self, copy: FrozenLayer, rows: Table, most_rows: int | None = None
    ) -> HeldOut | None:
        outcome = self.outcome
        rows, fit = rows.without_weightless_rows(), functools.partial(copy.fit_on_fold, outcome)
        if outcome.caps is not None:
            rows = as_capped_upstream(rows).with_caps(outcome.caps)
        if most_rows is not None and len(rows) > most_rows:
            rows = sampling.sample_rows(rows, most_rows, seed=0, keep_shares=True)
        if isinstance(copy, Predictor):
            most_judged = sampling.rows_for_scores(_MOST_PREDICTED_ROWS, rows.y.width)
            return cross_fit(rows, fit, _PREDICTOR_FOLDS, most_judged)
        return cross_fit_reducer(rows, fit, lambda x: copy.transform_array(x, copy.variable_dtype))


def cross_fit_reducer(
    rows: Table, fit: Callable[[Table], Transform], whole: Transform
) -> HeldOut | None:
    """Each fold's fit has axes of its own. A linear map takes them to those of the `whole` fit."""

    def fit_and_align(train: Table) -> Transform:
        transform = fit(train)
        return lambda x: aligned(transform(x), transform(train.x), whole(train.x))

    return cross_fit(rows, fit_and_align, _REDUCER_FOLDS)


def _with_task(rows: Table, layer: FrozenLayer) -> Table:
    """The rows with their targets read anew, if this layer names another task than the first."""
    if layer.task is not None and rows.x.ndim != 2:
        raise ValueError(
            f"Layer {layer.name!r} needs one row per label, but gets shape {rows.x.shape}. Put a "
            "pooling or `Flatten` before it."
        )
    if layer.task in (None, "auto") or layer.task == rows.y.task:
        return rows
    assert layer.task is not None
    return rows.replace(targets=read_targets(rows.y.as_given(), layer.task, (len(rows),)))


def flattened(rows: Table) -> Table:
    """A layer acts on the last axis, so every position on the others is a row to it."""
    if rows.needs_encoder or rows.x.ndim == 2:
        return rows
    x = rows.x.reshape(-1, rows.x.shape[-1])
    weights = rows.weights if len(rows) == len(x) else np.ones(len(x))
    return Table(x, None, weights, rows.names, upstream=rows.upstream and Upstream())


def as_dense(rows: Table, layer: keras.Layer, budget: int | None) -> Table:
    """An encoder's sparse outputs for a layer that needs them dense. It says what that costs.

    `budget` is the user's own. A layer that can learn from a sample then gets one that fits.
    """
    num_rows, width = rows.x.shape
    size, who = num_rows * width * rows.x.dtype.itemsize, type(layer).__name__
    cost = (
        f"{who} needs the encoder's {width:,} outputs dense, which takes {size / 1e6:,.0f} MB for "
        f"{num_rows:,} rows, and a few times that while it learns."
    )
    advice = (
        "Remove the columns with the most categories. With `adapt_pipeline`, you can also lower "
        "the encoder's `max_categories`, or put an `NNTrfLayer` or a `DeepMetricLayer` first, "
        "which take them sparse."
    )
    allowed = budget or DEFAULT_MEMORY_BUDGET
    if size > allowed and getattr(layer, "takes_streams", False) and rows.targets is not None:
        count = max(num_rows * allowed // size, _FEWEST_SAMPLED)
        rows = sampling.sample_rows(rows.without_weightless_rows(), count, 0, keep_shares=True)
        message = f"{cost} To keep to `memory_budget`, it learns from {len(rows):,} of them."
        warnings.warn(f"{message} {advice}", stacklevel=2)
    elif budget is not None and size > budget:
        raise ValueError(f"{cost} That is above `memory_budget`. {advice}")
    elif size > _NOTABLE_BYTES:
        warnings.warn(f"{cost} {advice}", stacklevel=2)
    return rows.map_inputs(lambda x: x.toarray())

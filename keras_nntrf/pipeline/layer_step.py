"""One of this package's layers as a step of a chain."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend.warning import warn
from keras_nntrf.data import sampling
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.outliers import as_capped_upstream
from keras_nntrf.data.relations import Upstream
from keras_nntrf.data.sources import DEFAULT_MEMORY_BUDGET
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table, with_more_rows
from keras_nntrf.data.targets import read_targets
from keras_nntrf.layers.fit import Fit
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
    """An adapter that fits one of this package's layers as a step of a pipeline.

    `position`, its index, keeps its checkpoint file apart. `own_budget` is any `memory_budget`.
    """

    def __init__(
        self, layer: FrozenLayer, position: int = 0, own_budget: int | None = None
    ) -> None:
        self.layer, self._position, self._own_budget = layer, position, own_budget
        self.judges_held_out_rows = layer.judges_held_out_rows

    def fit(self, rows: Rows, options: FitOptions) -> FittedStep:
        layer = self.layer
        if isinstance(rows, Table):
            rows = _with_task(rows, layer)
        fit = layer.learn(*self._as_the_layer_takes(rows, options))
        if isinstance(rows, Stream):
            # The layer's own sample has the rows that it held out.
            rows = fit.sample or sampling.sample_rows(
                rows, sampling.size_of_sample(rows), seed=0, keep_shares=True
            )
        step = step_of(layer, fit, rows, options)
        if not (step.learns_from_labels and options.hold_out):
            return step
        most_rows = None if layer.holds_rows else _MOST_REFITTED_ROWS
        return dataclasses.replace(step, held_out=fit.held_out or _cross_fitted(step, most_rows))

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


def step_of(layer: FrozenLayer, fit: Fit, rows: Table, options: FitOptions) -> FittedStep:
    """Wrap a layer's learned weights as a fitted pipeline step, without out-of-fold outputs."""
    # Keras's variables take milliseconds to make, and many steps never transform anything.
    copy: Any = functools.cache(lambda: layer.unadapted_copy().install(fit))
    step = FittedStep(layer, rows, options, lambda x: copy().transform_table(x), fit, caps=fit.caps)
    if isinstance(layer, TableEncoder):
        as_sparse = copy().prefers_sparse(len(rows) + len(options.unlabeled or ()))
        new = functools.partial(copy().transform_table, as_sparse=as_sparse)
        training = functools.partial(copy().transform_training_rows, as_sparse=as_sparse)
        return dataclasses.replace(step, transform=new, transform_training_rows=training)
    if isinstance(layer, PCALayer):
        return dataclasses.replace(step, projection=copy().projection(flattened(rows)))
    return dataclasses.replace(step, learns_from_labels=layer.task is not None)


def as_reducer(step: FittedStep) -> FittedStep:
    """Return a fitted pipeline step as a reducer, with its out-of-fold embedding if it has one."""
    assert step.fit is not None
    if step.fit.part is not None:
        step = step_of(step.layer.stack, step.fit.part, step.rows, step.options)
    of_fit = step.fit.held_out if step.fit else None
    return dataclasses.replace(step, held_out=step.held_out or of_fit)


def outputs_as_of_new_rows(step: FittedStep) -> np.ndarray:
    """Return a reducer's outputs for its training rows, for an outside model to learn from.

    The in-sample outputs cluster too tightly, so out-of-fold ones replace them if they differ.
    """
    step = as_reducer(step)
    rows, own = step.rows, step.outputs().x
    if not step.learns_from_labels:
        return own
    is_meant = (rows.weights > 0) & (rows.relations.sides is None)
    if step.held_out is None or not step.held_out_by_row()[0][is_meant].all():
        step = dataclasses.replace(step, held_out=_cross_fitted(step))
    if step.held_out is not None:
        is_held, found = step.held_out_by_row()
        if ((found - own[is_held]) ** 2).mean() > _HARMLESS_GAP * own.var(axis=0).mean():
            own[is_held] = found
    return own


def _cross_fitted(step: FittedStep, most_rows: int | None = None) -> HeldOut | None:
    """Fit a step's layer on each fold of up to `most_rows` rows, for out-of-fold outputs."""
    layer, whole, rows = step.layer, step.fit, step.rows.without_weightless_rows()
    fit = functools.partial(layer.fit_on_fold, whole)
    if step.caps is not None:
        rows = as_capped_upstream(rows).with_caps(step.caps)
    if most_rows is not None and len(rows) > most_rows:
        rows = sampling.sample_rows(rows, most_rows, seed=0, keep_shares=True)
    if isinstance(layer, Predictor):
        most_judged = sampling.rows_for_scores(_MOST_PREDICTED_ROWS, rows.y.width)
        return cross_fit(rows, fit, _PREDICTOR_FOLDS, most_judged)
    return cross_fit_reducer(rows, fit, functools.partial(layer.transform_with, whole))


def cross_fit_reducer(
    rows: Table, fit: Callable[[Table], Transform], whole: Transform
) -> HeldOut | None:
    """Cross-fit a reducer, and map each fold's outputs linearly to the axes of the `whole` fit."""

    def fit_and_align(train: Table) -> Transform:
        transform = fit(train)
        return lambda x: aligned(transform(x), transform(train.x), whole(train.x))

    return cross_fit(rows, fit_and_align, _REDUCER_FOLDS)


def _with_task(rows: Table, layer: FrozenLayer) -> Table:
    """Read the rows' targets again if `layer` names another task than they were read for."""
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
    """Reshape the inputs to `(rows, columns)`, since a layer acts on the last axis."""
    if rows.needs_encoder or rows.x.ndim == 2:
        return rows
    x = rows.x.reshape(-1, rows.x.shape[-1])
    weights = rows.weights if len(rows) == len(x) else np.ones(len(x))
    return Table(x, None, weights, rows.names, upstream=rows.upstream and Upstream())


def as_dense(rows: Table, layer: keras.Layer, budget: int | None) -> Table:
    """Make an encoder's sparse outputs dense for `layer`, and warn if that takes much memory.

    Above the user's `budget`, a layer that can learn from a sample gets one that fits.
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
        warn(f"{message} {advice}")
    elif budget is not None and size > budget:
        raise ValueError(f"{cost} That is above `memory_budget`. {advice}")
    elif size > _NOTABLE_BYTES:
        warn(f"{cost} {advice}")
    return rows.map_inputs(lambda x: x.toarray())

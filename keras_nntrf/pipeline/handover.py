"""Handing one step's outputs on to the next, together with what they will be like for new rows.

A supervised layer makes its training rows look cleaner than new rows will. A later layer may learn
from those outputs, but would fool itself if it also chose and calibrated on them. So each row also
gets an out-of-fold output, from a fit that did not see it, and later folds hold out that one.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_nntrf.data import sampling
from keras_nntrf.data.hashing import input_keys, label_keys, sums_of_words
from keras_nntrf.data.relations import Upstream
from keras_nntrf.data.sources import DEFAULT_MEMORY_BUDGET
from keras_nntrf.data.stream import Stream
from keras_nntrf.data.table import Caps, Table
from keras_nntrf.layers.base import FitReport, HeldOutOutputs
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.trained import TrainedLayer
from keras_nntrf.layers.unsupervised import PCALayer
from keras_nntrf.methods.ridge import aligned
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.repeats import Repeats

_NUM_FOLDS, _MOST_ROWS = 3, 30_000
_FEWEST_SAMPLED, _NOTABLE_BYTES = 1000, 2e8
_COMMON = 5  # equal rows, of which one more or less hardly changes a fit

Transform = Callable[[Any], np.ndarray]
Fitter = Callable[[Table], Transform]


def numbered(rows: Table) -> Table:
    """With the positions by which a layer can report out-of-fold outputs of its own."""
    return rows.replace(relations=rows.relations.replace(positions=np.arange(len(rows))))


def sample_for_later_layers(rows: Stream, report: FitReport | None) -> Table:
    """Rows of a stream that fit in memory. If the first layer has held some out, they are there."""
    sample = report and report.held_out and report.held_out.sample
    if sample is None:
        sample = sampling.sample_rows(rows, sampling.size_of_sample(rows), 0, keep_shares=True)
    if sample.repeats.sum() < rows.summary.num_rows:
        warnings.warn(
            "The data is not all held in memory. The first layer has read all "
            f"{rows.summary.num_rows:,} rows, and the later ones learn from a seeded sample of "
            f"{len(sample):,}.",
            stacklevel=4,
        )
    return sample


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
        "Lower the encoder's `max_categories`, or put an `NNTrfLayer` or a `DeepMetricLayer` "
        "first, which take them sparse."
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
    return rows.replace(x=rows.x.toarray())


def hand_on_layer(
    layer: FrozenLayer, rows: Table, report: FitReport | None, is_judged: bool
) -> Table:
    """The outputs of a layer that has been fitted on `numbered(rows)`.

    `is_judged` says whether a later step judges anything on held-out rows.
    """
    caps, held_out, _ = report or FitReport(Caps(), None)
    refit = _refitter(layer) if is_judged and layer.task is not None else None
    outputs = layer.transform_table(rows)
    outputs = hand_on(
        rows, outputs, _transform_of(layer), caps, refit, held_out if is_judged else None
    )
    if isinstance(layer, PCALayer) and outputs.upstream:
        upstream = outputs.upstream.replace(projection=layer.projection(rows))
        return outputs.replace(upstream=upstream)
    return outputs


def hand_on(
    rows: Table,
    outputs: Table,
    transform: Transform,
    caps: Caps,
    refit: Fitter | None = None,
    held_out: HeldOutOutputs | None = None,
) -> Table:
    """`outputs` with their `Upstream`. Without `held_out` or `refit`, the step needs no labels."""
    earlier = rows.upstream or Upstream()
    capped = rows.with_caps(caps).x if caps.inputs is not None else earlier.capped
    # Equal rows must stay equal, though their outputs can differ by rounding.
    x = outputs.x[_first_equal(sums_of_words(rows.x))]
    upstream = Upstream(is_examined=True, capped=None if capped is None else transform(capped))
    if held_out is None and refit is not None:
        protected = numbered(rows if capped is None else rows.replace(x=capped))
        held_out = _refitted_outputs(protected, x if capped is None else upstream.capped, refit)
    if held_out is not None:
        upstream = _with_held_out(upstream, held_out, rows, x)
    elif earlier.held_out is not None:
        upstream = upstream.replace(
            held_out=transform(earlier.held_out), is_judged=earlier.is_judged
        )
    relations = rows.relations.replace(positions=None)
    if (
        rows.targets is not None
        and (repeats := Repeats(rows.without_weightless_rows())).are_evidence
    ):
        # The outputs no longer show that the columns had only a few values.
        relations = relations.replace(repeats_are_evidence=True)
        if upstream.held_out is not None:
            # A new row will be one more copy, and get exactly the outputs of the others.
            is_common = np.zeros((len(rows), 1), bool)
            is_common[rows.weights > 0, 0] = repeats.sizes[repeats.sets] >= _COMMON
            upstream = upstream.replace(held_out=np.where(is_common, x, upstream.held_out))
    return outputs.replace(x=x, upstream=upstream, relations=relations, caps=Caps())


def _first_equal(keys: np.ndarray) -> np.ndarray:
    codes = pd.factorize(keys)[0]
    return np.unique(codes, return_index=True)[1][codes]


def _with_held_out(
    upstream: Upstream, found: HeldOutOutputs, rows: Table, x: np.ndarray
) -> Upstream:
    """A sample has one row for all that are equal, so each of those takes that one's output."""
    firsts = _first_equal(input_keys(rows) + label_keys(rows))
    outputs, is_judged = x.copy(), np.zeros(len(rows), bool)
    outputs[firsts[found.positions]], is_judged[firsts[found.positions]] = found.outputs, True
    return upstream.replace(held_out=outputs[firsts], is_judged=is_judged[firsts])


def _transform_of(layer: FrozenLayer) -> Transform:
    return lambda x: layer.transform_array(x, layer.variable_dtype)


def _refitter(layer: FrozenLayer) -> Fitter:
    """Fits copies of the layer. A network keeps the decay that it chose, and has one restart."""
    changes: dict[str, Any] = {"seed": 0} if getattr(layer, "seed", 0) is None else {}
    if isinstance(layer, TrainedLayer) and (result := layer.training_result) is not None:
        changes |= {"decay": result.decay * (1 - 1 / _NUM_FOLDS), "restarts": 1}
    return lambda train: layer.trial_fit(train, **changes)


def _refitted_outputs(rows: Table, outputs: Any, refit: Fitter) -> HeldOutOutputs | None:
    """Out-of-fold outputs by fitting the step again on each fold. None if no fold allows that.

    Each fit has axes of its own. A linear map that is learned on the fold's training rows takes its
    outputs to those of the real fit.
    """
    sample = sampling.sample_rows(rows.without_weightless_rows(), _MOST_ROWS, seed=0)
    folds, found = InnerFolds(sample, _NUM_FOLDS), []
    for train, held in map(folds.sides, range(len(folds))):
        # The real fit has warned already, and a fold can be too small for what that one could do.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
            transform = refit(train)
            wanted = outputs[train.relations.positions]
            found.append(
                (held.relations.positions, aligned(transform(held.x), transform(train.x), wanted))
            )
    if not found:
        return None
    positions, outputs = map(np.concatenate, zip(*found, strict=True))
    return HeldOutOutputs(positions, outputs)

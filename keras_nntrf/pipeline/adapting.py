"""`adapt_pipeline`, which adapts a list of layers and joins them in a model."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras

from keras_nntrf.backend.distribute import scope_of
from keras_nntrf.data import checks, columns
from keras_nntrf.data.sources import BeyondMemory
from keras_nntrf.layers.base import NEEDS_REDUCER
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.reducer import Reducer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.target_encoding import task_for_means
from keras_nntrf.pipeline.building import building
from keras_nntrf.pipeline.keras_layers import NamedColumns, takes_raw_columns


def adapt_pipeline(
    layers: Sequence[keras.Layer], x: Any, y: Any = None, **adapt_kwargs: Any
) -> keras.Model:
    """Fit each layer on the outputs of the one before, and join them in a Keras model.

    The layers are adapted in place, all or none. A layer of an earlier pipeline is refused. A
    `task` that one layer names applies to all. Each layer tunes and calibrates on the out-of-fold
    outputs of the supervised layers before it.

    Args:
        layers: Layers of this package and of Keras. One of Keras's is adapted only if it still
            lacks its vocabulary or statistics, and is never trained. A `TableEncoder` or a
            `FeatureSpace` can only come first.
        x, y: As for `adapt`. A dataset that fits in `memory_budget` is read once. Larger data is
            streamed through a first layer that can take it, and the later layers get a sample.
        **adapt_kwargs: `adapt`'s keywords, each passed to the layers that take it. `unlabeled` are
            raw rows like `x`, and `align_to` is an earlier model.

    Returns:
        A `keras.Model` with an input per column after a `TableEncoder` or `FeatureSpace`, or else
        one named `"text"` or `"features"`. It adds `embed`, `neighbors`, `novelty`, `explain`,
        `interval`, `label_sets`, `drift`, `held_out_predictions`, `held_out_embedding`,
        `held_out_score`, and its parts as `encoder`, `reducer` and `predictor`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> layers = [nntrf.NNTrfLayer(4, seed=0), nntrf.KNNLayer(5)]
    >>> model = nntrf.adapt_pipeline(layers, x, y, verbose=0)
    >>> model.output_shape, model.held_out_predictions.shape
    ((None, 2), (500, 2))
    """
    layers = _checked(layers)
    if adapt_kwargs.get("unlabeled") is not None or adapt_kwargs.get("align_to") is not None:
        _require_reducer_first(layers)
    strategy = next(filter(None, (getattr(layer, "strategy", None) for layer in layers)), None)
    ours, first = [layer for layer in layers if isinstance(layer, FrozenLayer)], layers[0]
    tasks = [layer.task for layer in ours if layer.task is not None]
    task = checks.shared_task(tasks) if tasks else None
    with scope_of(strategy), building(x, y, adapt_kwargs) as builder:
        try:
            builder.read_into_memory()
        except BeyondMemory:
            if not (isinstance(first, FrozenLayer) and first.takes_streams and first.task):
                raise
            stream = builder.stream(task)
            return builder.model(builder.fit(layers, stream), stream)
        is_named = columns.named_parts(builder.source.x) is not None
        if is_named and not isinstance(first, FrozenLayer) and not takes_raw_columns(first):
            layers.insert(0, NamedColumns())
        encodes_targets = isinstance(first, TableEncoder) and first.target_encoding
        count = 1 if encodes_targets else _count_before_labels(layers)
        builder.begin(layers, count)
        if count < len(layers) or encodes_targets:
            inputs = builder.outputs()
            if encodes_targets and task is None:
                task = task_for_means(builder.source, len(inputs))
            rows = builder.with_target_means(builder.labelled(inputs, task))
            if count < len(layers):
                return builder.model(builder.fit(layers[count:], rows), rows)
        return builder.model()


def _count_before_labels(layers: Sequence[keras.Layer]) -> int:
    """Count the layers through the last encoder or Keras layer before any supervised one."""
    unsupervised = itertools.takewhile(lambda layer: not getattr(layer, "task", None), layers)
    ends = (
        position + 1
        for position, layer in enumerate(unsupervised)
        if isinstance(layer, TableEncoder) or not isinstance(layer, FrozenLayer)
    )
    return max(ends, default=0)


def _require_reducer_first(layers: Sequence[keras.Layer]) -> None:
    first = next((layer for layer in layers if getattr(layer, "task", None)), layers[-1])
    if not isinstance(first, Reducer):
        raise ValueError(f"{type(first).__name__} {NEEDS_REDUCER}")


def _checked(layers: Any) -> list[keras.Layer]:
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"`layers` must be a list of at least one layer. Received: {layers!r}")
    for layer in layers:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"`layers` takes layers of keras_nntrf or Keras. Received: {layer!r}")
        if isinstance(layer, FrozenLayer):
            layer.require_free()
    if any(isinstance(layer, TableEncoder | keras.utils.FeatureSpace) for layer in layers[1:]):
        raise ValueError("A `TableEncoder` or `FeatureSpace` can only be the first layer.")
    if len({layer.name for layer in layers}) < len(layers):
        raise ValueError("A layer, or a layer's name, occurs twice in `layers`.")
    return list(layers)

"""Adapting several layers in turn.

Each layer is first adapted as a copy. Only when all copies have succeeded do the user's layers take
on their weights. The data is read and checked once, and the copies pass checked rows on.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import parallel
from keras_nntrf.backend.distribute import scope_of
from keras_nntrf.compat.rules import Rules
from keras_nntrf.data import checks, columns
from keras_nntrf.data.reading import validation_parts
from keras_nntrf.data.relations import Relations, Upstream
from keras_nntrf.data.sources import BeyondMemory, Source, read_source
from keras_nntrf.data.stream import Stream
from keras_nntrf.data.table import Table, read_matrix, read_numeric
from keras_nntrf.data.targets import read_targets, read_weights
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.methods.backup import backing_up
from keras_nntrf.methods.network.fitting import FitOptions
from keras_nntrf.pipeline import handover, keras_layers
from keras_nntrf.pipeline.keras_layers import NamedColumns, StandIn
from keras_nntrf.pipeline.model import model_of, require_servable
from keras_nntrf.validation.folds import read_related, with_relations

_Labeller = Callable[[FrozenLayer, Table], Table]


def adapt_pipeline(
    layers: Sequence[keras.Layer], x: Any, y: Any = None, **adapt_kwargs: Any
) -> keras.Model:
    """Adapt each layer on the output of the one before, and join them in a model.

    The layers are adapted in place, so an earlier model that holds one of them changes too. If any
    of them fails, all stay as they were. A `task` that one of them names applies to all. What a
    layer chooses or calibrates is judged on out-of-fold outputs of the supervised layers before it.

    Args:
        layers: Layers of this package and of Keras. One of Keras's is adapted only if it still
            lacks its vocabulary or statistics, and is never trained. A `TableEncoder` or a
            `FeatureSpace` can only come first.
        x, y: As for `adapt`. A dataset that fits in `memory_budget` is read once. Larger data is
            streamed through a first layer that can take it, and the later layers get a sample.
        **adapt_kwargs: `adapt`'s keywords, each passed to the layers that take it.

    Returns:
        A `keras.Model` with one input per column after a `TableEncoder` or `FeatureSpace`.
        Otherwise it has one input, named `"text"` or `"features"`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> layers = [nntrf.NNTrfLayer(4, seed=0), nntrf.KNNLayer(5)]
    >>> nntrf.adapt_pipeline(layers, x, y, verbose=0).output_shape
    (None, 2)
    """
    layers, backup_dir = _checked(layers), adapt_kwargs.pop("backup_dir", None)
    verbose, callbacks = adapt_kwargs.pop("verbose", "auto"), adapt_kwargs.pop("callbacks", None)
    validation_data = adapt_kwargs.pop("validation_data", None)
    if unknown := adapt_kwargs.keys() - Source._fields:
        raise TypeError(f"`adapt` takes no keyword {columns.listing(sorted(unknown))}.")
    parallel.must_avoid_backend()
    strategy = next(filter(None, (getattr(layer, "strategy", None) for layer in layers)), None)
    with scope_of(strategy), backing_up(backup_dir) as (backup, rules):
        source = _read(Source(x, y, **adapt_kwargs), layers, rules)
        options = FitOptions(verbose, callbacks, backup, validation_data, source.budget)
        x, first, inputs = source.x, layers[0], None
        if not isinstance(first, FrozenLayer):
            if columns.named_parts(x) is not None and not keras_layers.takes_raw_columns(first):
                layers.insert(0, NamedColumns())
            else:
                inputs = keras_layers.model_inputs(first, x)
        copies = _adapted_copies(layers, inputs, x, _labeller(source, rules), options)
        with contextlib.ExitStack() as changes:
            for layer, copy in zip(layers, copies, strict=True):
                if isinstance(copy, FrozenLayer):
                    layer.check_replaceable(copy.schema)
                    changes.enter_context(layer.installing(copy.schema, copy.weight_values()))
            # Keras's own layers come last, since adapting them cannot be undone.
            for copy in copies:
                if isinstance(copy, StandIn):
                    copy.commit()
            return model_of(layers, inputs)


def _shared_task(layers: Sequence[keras.Layer]) -> str:
    return checks.shared_task(layer.task for layer in layers if isinstance(layer, FrozenLayer))


def _read(source: Source, layers: Sequence[keras.Layer], rules: Rules) -> Source:
    """The data in memory or, if it is too large and the first layer can take that, a stream."""
    try:
        return read_source(source)
    except BeyondMemory:
        first = layers[0]
        if not (isinstance(first, FrozenLayer) and first.takes_streams and first.task):
            raise
    task = _shared_task(layers) if first.task == "auto" else first.task
    return source._replace(x=read_related(source, task, rules, may_stream=True))


def _labeller_from(sample: Table) -> _Labeller:
    """As `_labeller`, for the outputs of a sample that was drawn from a stream."""

    def labelled(layer: FrozenLayer, inputs: Table) -> Table:
        relations = sample.relations.replace(
            positions=None, repeats_are_evidence=inputs.relations.repeats_are_evidence
        )
        return inputs.replace(
            targets=layer.task and sample.targets,
            weights=sample.weights,
            counts=sample.counts,
            rules=sample.rules,
            relations=relations,
        )

    return labelled


def _labeller(source: Source, rules: Rules) -> _Labeller:
    """A function that gives a layer's inputs their targets and weights.

    Layers can name different tasks, and a Keras layer can pool rows. Unless they do, `y` and the
    weights are read only once.
    """
    _, y, sample_weight, class_weight, *_ = source
    relations_for: dict[int, Relations] = {}  # by the number of rows
    targets_for = functools.cache(
        lambda task, shape: read_targets(y, task, shape, sample_weight, rules, source.x)
    )
    weights_for = functools.cache(lambda num_rows: read_weights(sample_weight, num_rows))

    def labelled(layer: FrozenLayer, inputs: Table) -> Table:
        if inputs.needs_encoder:
            return inputs.replace(weights=weights_for(len(inputs)), rules=rules)
        table, row_shape = read_matrix(inputs)
        needs_labels = layer.task is not None or class_weight is not None
        targets = targets_for(layer.task or "auto", row_shape) if needs_labels else None
        table = table.replace(targets=targets, weights=weights_for(len(table)), rules=rules)
        if targets is not None:
            if len(table) not in relations_for:
                relations_for[len(table)] = with_relations(
                    table, source.groups, source.cv
                ).relations
            are_evidence = inputs.relations.repeats_are_evidence
            table = table.replace(
                relations=relations_for[len(table)].replace(repeats_are_evidence=are_evidence)
            )
        return table.replace(counts=None).with_class_weight(class_weight)

    return labelled


def _adapted_copies(
    layers: Sequence[keras.Layer], inputs: Any, x: Any, labelled: _Labeller, options: FitOptions
) -> list[FrozenLayer | StandIn]:
    task = _shared_task(layers)
    if not isinstance(layers[0], TableEncoder):
        names = ["features"] if inputs is None else [i.name for i in keras.tree.flatten(inputs)]
        _require_free_names(layers, names)
    successors = {
        index: layer.successor(**({"task": task} if layer.task == "auto" else {}))
        for index, layer in enumerate(layers)
        if isinstance(layer, FrozenLayer)
    }
    copies: list[FrozenLayer | StandIn] = []
    held = None if options.validation_data is None else validation_parts(options.validation_data)
    for index, (layer, following) in enumerate(zip(layers, [*layers[1:], None], strict=True)):
        copy: FrozenLayer | StandIn
        later = [successor for place, successor in successors.items() if place > index]
        is_judged = any(successor.judges_held_out_rows for successor in later)
        if isinstance(layer, FrozenLayer):
            copy = successors[index]
            backup = options.backup.part(str(index))
            own_options = dataclasses.replace(
                options, backup=backup, validation_data=held, is_judged=is_judged
            )
            if isinstance(x, Stream):
                report = copy.fit_rows(x, own_options)
                if following is not None:
                    x = rows = handover.sample_for_later_layers(x, report)
                    labelled = _labeller_from(rows)
            else:
                x = copy.read_columns(x) if isinstance(copy, TableEncoder) else read_numeric(x)
                rows = labelled(copy, x)
                # A Keras layer could still change the number of rows.
                if not rows.needs_encoder and len(later) == len(layers) - index - 1:
                    _refuse_reshaping(later, x, labelled)
                report = copy.fit_rows(handover.numbered(rows) if is_judged else rows, own_options)
        else:
            copy = StandIn(layer, x, None if index else inputs, following)
        copies.append(copy)
        if isinstance(copy, TableEncoder):
            require_servable(copy)
            _require_free_names(layers, copy.input_names.values())
        if following is not None:
            if isinstance(copy, StandIn):
                x = _through_keras_layer(copy, x)
            elif isinstance(copy, TableEncoder | NamedColumns):
                x = copy.transform_table(x)
            else:
                outputs = handover.hand_on_layer(copy, rows, report, is_judged)
                x = outputs.replace(x=outputs.x.reshape(*x.x.shape[:-1], -1))
            held = held and (copy.transform_table(held[0]), *held[1:])
    return copies


def _refuse_reshaping(layers: Sequence[FrozenLayer], x: Table, labelled: _Labeller) -> None:
    """Before an earlier layer trains in vain."""
    for layer in layers:
        layer.refuse_reshaping(labelled(layer, x).without_weightless_rows())


def _through_keras_layer(layer: StandIn, x: Any) -> Table:
    """Its outputs, which are not columns that the user knows."""
    values = layer.transform_table(x)
    outputs = Table(values, None, np.ones(math.prod(values.shape[:-1])), upstream=Upstream())
    if not (isinstance(x, Table) and x.upstream and x.x.ndim == values.ndim == 2):
        return outputs
    return outputs.replace(upstream=x.upstream.map(layer.transform_table), relations=x.relations)


def _require_free_names(layers: Sequence[keras.Layer], input_names: Iterable[str]) -> None:
    if taken := {layer.name for layer in layers}.intersection(input_names):
        raise ValueError(
            f"The model has inputs named {columns.listing(sorted(taken))}, so no layer can have "
            "that name. Give the layer another `name`."
        )


def _checked(layers: Any) -> list[keras.Layer]:
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"`layers` must be a list of at least one layer. Received: {layers!r}")
    for layer in layers:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"`layers` takes layers of keras_nntrf or Keras. Received: {layer!r}")
    if any(isinstance(layer, TableEncoder | keras.utils.FeatureSpace) for layer in layers[1:]):
        raise ValueError("A `TableEncoder` or `FeatureSpace` can only be the first layer.")
    if len({layer.name for layer in layers}) < len(layers):
        raise ValueError("A layer, or a layer's name, occurs twice in `layers`.")
    return list(layers)

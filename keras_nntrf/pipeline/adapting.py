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
from keras_nntrf.data import checks, columns, sources
from keras_nntrf.data.backup import backing_up
from keras_nntrf.data.options import FitOptions, Guide
from keras_nntrf.data.reading import validation_parts
from keras_nntrf.data.relations import Relations, Upstream
from keras_nntrf.data.sources import BeyondMemory, Source, read_source
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table, read_matrix, read_numeric
from keras_nntrf.data.targets import read_targets, read_weights
from keras_nntrf.layers.base import NEEDS_REDUCER
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.reducer import Reducer, guide_from, sample_of_unlabeled
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline import handover, keras_layers
from keras_nntrf.pipeline.keras_layers import NamedColumns, StandIn
from keras_nntrf.pipeline.model import PipelineModel, model_of
from keras_nntrf.pipeline.questions import Detector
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
        **adapt_kwargs: `adapt`'s keywords, each passed to the layers that take it. `unlabeled` are
            raw rows like `x`, and `align_to` is an earlier model.

    Returns:
        A `keras.Model` with one input per column after a `TableEncoder` or `FeatureSpace`.
        Otherwise it has one input, named `"text"` or `"features"`. Besides Keras's methods it has
        `embed`, `neighbors` and `novelty`, and its parts as `encoder`, `reducer` and `predictor`.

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
    unlabeled, earlier = adapt_kwargs.pop("unlabeled", None), adapt_kwargs.pop("align_to", None)
    if unlabeled is not None or earlier is not None:
        _require_reducer_first(layers)
    if unknown := adapt_kwargs.keys() - Source._fields:
        raise TypeError(f"`adapt` takes no keyword {columns.listing(sorted(unknown))}.")
    parallel.must_avoid_backend()
    strategy = next(filter(None, (getattr(layer, "strategy", None) for layer in layers)), None)
    with scope_of(strategy), backing_up(backup_dir) as backup:
        source = _read(Source(x, y, **adapt_kwargs), layers)
        options = FitOptions(verbose, callbacks, backup, validation_data, source.budget)
        x, first, inputs = source.x, layers[0], None
        if not isinstance(first, FrozenLayer):
            if columns.named_parts(x) is not None and not keras_layers.takes_raw_columns(first):
                layers.insert(0, NamedColumns())
            else:
                inputs = keras_layers.model_inputs(first, x)
        x, num_labeled = _with_unlabeled(x, sample_of_unlabeled(unlabeled))
        options = dataclasses.replace(options, align_to=_guide(earlier, layers, x))
        chain = _Chain(
            layers, inputs, _labeller(source), options, num_labeled, source.memory_budget
        )
        copies = chain.adapt(x)
        detector = chain.detector()
        with contextlib.ExitStack() as changes:
            for layer, copy in zip(layers, copies, strict=True):
                if isinstance(copy, FrozenLayer):
                    layer.check_replaceable(copy.schema)
                    changes.enter_context(layer.installing(copy.schema, copy.weight_values()))
            # Keras's own layers come last, since adapting them cannot be undone.
            for copy in copies:
                if isinstance(copy, StandIn):
                    copy.commit()
            return model_of(layers, inputs).with_detector(detector)


def _shared_task(layers: Sequence[keras.Layer]) -> str:
    return checks.shared_task(layer.task for layer in layers if isinstance(layer, FrozenLayer))


def _read(source: Source, layers: Sequence[keras.Layer]) -> Source:
    """The data in memory or, if it is too large and the first layer can take that, a stream."""
    try:
        return read_source(source)
    except BeyondMemory:
        first = layers[0]
        if not (isinstance(first, FrozenLayer) and first.takes_streams and first.task):
            raise
    task = _shared_task(layers) if first.task == "auto" else first.task
    return source._replace(x=read_related(source, task, may_stream=True))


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
            relations=relations,
        )

    return labelled


def _labeller(source: Source) -> _Labeller:
    """A function that gives a layer's inputs their targets and weights.

    Layers can name different tasks, and a Keras layer can pool rows. Unless they do, `y` and the
    weights are read only once.
    """
    _, y, sample_weight, class_weight, *_ = source
    relations_for: dict[int, Relations] = {}  # by the number of rows
    targets_for = functools.cache(
        lambda task, shape: read_targets(y, task, shape, sample_weight, source.x)
    )
    weights_for = functools.cache(lambda num_rows: read_weights(sample_weight, num_rows))

    def labelled(layer: FrozenLayer, inputs: Table) -> Table:
        if inputs.needs_encoder:
            return inputs.replace(weights=weights_for(len(inputs)))
        table, row_shape = read_matrix(inputs)
        needs_labels = layer.task is not None or class_weight is not None
        targets = targets_for(layer.task or "auto", row_shape) if needs_labels else None
        table = table.replace(targets=targets, weights=weights_for(len(table)))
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


def _require_reducer_first(layers: Sequence[keras.Layer]) -> None:
    first = next((layer for layer in layers if getattr(layer, "task", None)), layers[-1])
    if not isinstance(first, Reducer):
        raise ValueError(f"{type(first).__name__} {NEEDS_REDUCER}")


def _with_unlabeled(x: Any, unlabeled: Any) -> tuple[Any, int | None]:
    """`x` followed by those rows, for the layers that need no labels, and its own length."""
    if unlabeled is None:
        return x, None
    if isinstance(x, Stream):
        raise ValueError("`unlabeled` does not go with streamed rows. Pass a sample of those.")
    own = sources.read_part(x, "`x`")
    if isinstance(own, dict) != isinstance(unlabeled, dict):
        raise ValueError("`x` and `unlabeled` must both have named columns, or both have none.")
    try:
        return sources.join([(own,), (unlabeled,)])[0], sources.length(own)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`unlabeled` must have the columns of `x`. {error}") from error


def _guide(earlier: Any, layers: Sequence[keras.Layer], x: Any) -> Guide | None:
    if earlier is None:
        return None
    if not isinstance(earlier, PipelineModel):
        raise ValueError(
            f"`align_to` must be an earlier pipeline. Received: {type(earlier).__name__}"
        )
    earlier.require_reducer()
    if any(
        step is layer
        for step in earlier.pipeline_steps()
        for layer in layers
        if isinstance(layer, FrozenLayer)
    ):
        raise ValueError(
            "Adapting these layers would change `align_to`, which has them. Make new ones."
        )
    raw = None if isinstance(x, Stream) else sources.read_part(x, "`x`")

    def outputs(rows: Table) -> np.ndarray:
        assert rows.relations.origins is not None
        try:
            return earlier.embed(
                rows.x if raw is None else sources.cut(raw, rows.relations.origins)
            )
        except ValueError as error:
            raise ValueError(f"`align_to` cannot take these rows. {error}") from error

    classes = earlier.predictor and earlier.predictor.schema.metadata["classes"]
    return guide_from(earlier.reducer, outputs, classes)


class _Chain:
    """Adapts copies of the layers, each on the outputs of the one before.

    `num_labeled` is given if the rows after that many are unlabelled. Those go along as far as the
    first supervised layer. So does the guide in `options`.
    `own_budget` is the `memory_budget`, if the user has given one.
    """

    def __init__(
        self,
        layers: Sequence[keras.Layer],
        inputs: Any,
        labelled: _Labeller,
        options: FitOptions,
        num_labeled: int | None,
        own_budget: int | None,
    ) -> None:
        self._own_budget = own_budget
        self._layers, self._inputs, self._labelled = layers, inputs, labelled
        self._options, self._num_labeled, task = options, num_labeled, _shared_task(layers)
        self._successors = {
            index: layer.successor(**({"task": task} if layer.task == "auto" else {}))
            for index, layer in enumerate(layers)
            if isinstance(layer, FrozenLayer)
        }
        self._copies: list[FrozenLayer | StandIn] = []
        # For novelty: the first layer that gets the measurements, and its rows.
        self._watched: tuple[int, Rows] | None = None
        self._has_met_labels = False

    def adapt(self, x: Any) -> list[FrozenLayer | StandIn]:
        layers, given = self._layers, self._options.validation_data
        if not isinstance(layers[0], TableEncoder):
            inputs = self._inputs
            _require_free_names(
                layers,
                ["features"] if inputs is None else [i.name for i in keras.tree.flatten(inputs)],
            )
        held = None if given is None else validation_parts(given)
        for index, (layer, following) in enumerate(zip(layers, [*layers[1:], None], strict=True)):
            copy: FrozenLayer | StandIn
            if isinstance(layer, FrozenLayer):
                copy, x = self._successors[index], self._adapt_ours(index, x, held)
            else:
                if isinstance(x, Table) and x.is_sparse and x.sources:
                    x = handover.as_dense(x, layer, self._own_budget)
                copy = StandIn(layer, x, None if index else self._inputs, following)
                x = following and _through_keras_layer(copy, x)
                self._watched = self._watched if self._has_met_labels else None
            self._copies.append(copy)
            if following is not None:
                held = held and (copy.transform_table(held[0]), *held[1:])
        return self._copies

    def detector(self) -> Detector | None:
        return self._watched and Detector.fit(self._copies, *self._watched)

    def _adapt_ours(self, index: int, x: Any, held: Any) -> Table | None:
        """Fit one copy, and give its outputs if a layer follows."""
        copy, is_last = self._successors[index], index == len(self._layers) - 1
        later = [successor for place, successor in self._successors.items() if place > index]
        is_judged = any(successor.judges_held_out_rows for successor in later)
        backup = self._options.backup.part(str(index))
        options = dataclasses.replace(
            self._options, backup=backup, validation_data=held, hold_out=is_judged
        )
        if self._has_met_labels:
            options = dataclasses.replace(options, align_to=None)
        if isinstance(x, Stream):
            report = copy.fit_rows(x, options)
            if is_last:
                self._watched = index, x
                return None
            x = rows = handover.sample_for_later_layers(x, report)
            self._labelled = _labeller_from(rows)
        else:
            x = copy.read_columns(x) if isinstance(copy, TableEncoder) else read_numeric(x)
            if self._num_labeled is not None and copy.task is not None:
                x, unlabeled = (
                    x.with_origins().take(part)
                    for part in (slice(self._num_labeled), slice(self._num_labeled, None))
                )
                options, self._num_labeled = dataclasses.replace(options, unlabeled=unlabeled), None
            rows = self._rows_for(copy, x)
            # A Keras layer could still change the number of rows.
            if (
                not rows.needs_encoder
                and self._num_labeled is None
                and len(later) == len(self._layers) - index - 1
            ):
                _refuse_reshaping(later, x, self._labelled)
            given = handover.numbered(rows) if is_judged else rows
            if rows.is_sparse and rows.sources and not copy.takes_sparse:
                given = handover.as_dense(given, copy, self._own_budget)
                options = dataclasses.replace(
                    options,
                    memory_budget=None,
                    unlabeled=options.unlabeled
                    and handover.as_dense(options.unlabeled, copy, None),
                )
            report = copy.fit_rows(given, options)
        if isinstance(copy, TableEncoder):
            _require_free_names(self._layers, copy.input_names.values())
            return None if is_last else copy.transform_table(x, may_be_sparse=True)
        if isinstance(copy, NamedColumns):
            return None if is_last else copy.transform_table(x)
        self._watch(index, (report and report.guessed) or rows, copy.task is not None)
        if is_last:
            return None
        outputs = handover.hand_on_layer(copy, rows, report, is_judged)
        return outputs.replace(x=outputs.x.reshape(*x.x.shape[:-1], -1))

    def _rows_for(self, layer: FrozenLayer, x: Table) -> Table:
        if self._num_labeled is None:
            return self._labelled(layer, x).with_origins()
        labeled = self._labelled(layer, x.take(slice(self._num_labeled)))
        weights = np.pad(labeled.weights, (0, len(x) - len(labeled)), "mean")
        return x.replace(weights=weights).with_origins()

    def _watch(self, index: int, rows: Table, is_supervised: bool) -> None:
        """Novelty needs the labels, but looks at the inputs before any layer has reduced them."""
        if self._has_met_labels:
            return
        if self._watched is not None and is_supervised:
            index, first = self._watched
            assert isinstance(first, Table)
            inputs = first.x[rows.relations.origins]
            self._watched = index, rows.with_inputs(inputs, first.names, first.encoded)
        self._watched, self._has_met_labels = self._watched or (index, rows), is_supervised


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

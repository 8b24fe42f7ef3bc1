"""`auto_pipeline`: the layers that suit the data, chosen by a fixed rule and then adapted."""

import dataclasses
import functools
from typing import Any, NamedTuple

import keras

from keras_nntrf.auto import leaks, many_classes, report
from keras_nntrf.auto.task import Labelled, with_task
from keras_nntrf.backend.compiling import announced
from keras_nntrf.data import checks, columns, privacy, sources
from keras_nntrf.data.hashing import input_keys
from keras_nntrf.data.sources import BeyondMemory
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table, clipped, read_inputs
from keras_nntrf.data.targets import read_labels
from keras_nntrf.layers.deep_metric import DeepMetricLayer
from keras_nntrf.layers.default_encoder import default_encoder
from keras_nntrf.layers.frozen import FrozenLayer, holding_rows
from keras_nntrf.layers.kernel_ridge import MAX_COLUMNS, MAX_TARGETS
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.layers.predictors import MLPLayer
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.pipeline.building import PipelineBuilder, building
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.members import members_for
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.pipeline.stack_predictor import StackPredictor
from keras_nntrf.pipeline.stacked import StackedLayer

_BYTES_PER_CELL = 8
_OUTPUTS_FOR_WIDE_ROWS, _HIDDEN_UNITS = 32, 32


def auto_pipeline(
    x: Any,
    y: Any = None,
    *,
    size: int | None = None,
    target_weight: float = 0.5,
    keep_rows: bool | None = None,
    quick: bool = False,
    task: str = "auto",
    seed: int | None = None,
    **adapt_kwargs: Any,
) -> keras.Model:
    """Choose an encoder, a reducer and a predictor for the data, and adapt them.

    A table with text or dates gets a `TableEncoder`. Dense rows in memory get a `StackedLayer`,
    which gives both the scores and the embedding. Streams get `DeepMetricLayer`, and sparse or very
    wide rows `NNTrfLayer`, each followed by `KNNLayer("auto")`. Nothing is searched.

    Args:
        x, y: As for `adapt_pipeline`. `x` can also be one column of texts.
        size: The number of the reducer's outputs. None is up to 10, or 32 for `NNTrfLayer`.
        target_weight: How much the labels shape a stack's embedding: at 0 not at all, and at 1 it
            shows little but the prediction. It does not change the scores.
        keep_rows: If False, the model holds no training rows. It then has no `neighbors`, and
            stores no category, word or number that rests on fewer than five rows.
            None is True, unless `align_to` is such a model.
        quick: Whether to fit a rougher stack in a fraction of the time.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
            Whole numbers are then amounts if near values behave alike on held-out rows.
        seed: An integer that fixes the result.
        **adapt_kwargs: Those of `adapt_pipeline`. Unless `verbose=0`, a few lines say what became
            of the columns, what was chosen, and how well it does on held-out rows.

    Returns:
        The model, as from `adapt_pipeline`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> model = nntrf.auto_pipeline(x, y, seed=0, verbose=0)
    >>> model.predictor.decode(model([[0.5, 0.5], [0.5, 0.8]])).tolist()
    [0, 1]
    """
    request = Request(size, target_weight, keep_rows, quick, task, seed)
    return build_automatically(x, y, request, adapt_kwargs)[0]


class Request(NamedTuple):
    """The arguments of `auto_pipeline` that choose the layers."""

    size: int | None
    target_weight: float
    keep_rows: bool | None
    quick: bool
    task: str
    seed: int | None

    def completed(self, earlier: Any) -> "Request":
        """Check `auto_pipeline`'s arguments, and fill unset ones from an `earlier` model."""
        size, keep_rows, task = (
            checks.optional_size(self.size),
            self.keep_rows,
            checks.task(self.task),
        )
        if isinstance(earlier, PipelineModel) and earlier.reducer is not None:
            size = size or earlier.reducer.schema.num_outputs
            if task == "auto" and earlier.predictor is not None:
                task = earlier.predictor.learned_task
            if keep_rows is None and earlier.predictor is not None:
                keep_rows = bool(holding_rows(earlier.pipeline_steps()))
        keep_rows = keep_rows is None or checks.flag("keep_rows", keep_rows)
        weight, quick = (
            checks.proportion("target_weight", self.target_weight),
            checks.flag("quick", self.quick),
        )
        return Request(size, weight, keep_rows, quick, task, checks.seed(self.seed))


def build_automatically(
    x: Any, y: Any, request: Request, adapt_kwargs: dict[str, Any]
) -> tuple[keras.Model, FittedStep]:
    """Build `auto_pipeline`'s model, and return it with the step that has fitted its reducer."""
    request = request.completed(adapt_kwargs.get("align_to"))
    verbose = checks.verbosity(adapt_kwargs.pop("verbose", "auto"))
    unlabeled = adapt_kwargs["unlabeled"] = columns.named_if_text(adapt_kwargs.get("unlabeled"))
    with (
        building(x, y, {**adapt_kwargs, "verbose": 0}, request.quick) as builder,
        announced(verbose),
    ):
        try:
            builder.read_into_memory()
        except BeyondMemory as refusal:
            raw, labelled = None, _streamed_rows(builder, request.task, refusal)
        else:
            raw, labelled = _encoded_rows(builder, request.task, bool(request.keep_rows))
        rows = labelled.rows if request.keep_rows else _without_rare_values(labelled.rows)
        many_classes.refuse_too_many(rows)
        layers = _choose(rows, request, builder.source.budget)
        if verbose:
            encoder = builder.front[0].adapted_copy() if builder.front else None
            print(*report.describe_choice(labelled, encoder, layers), sep="\n", flush=True)
        chain, is_weighted = builder.fit(layers, rows), builder.source.class_weight is not None
        is_free = request.keep_rows and request.size is None and unlabeled is None
        if is_free and many_classes.plain_neighbors_beat(chain, rows, is_weighted):
            layers = many_classes.plain_layers(rows)
            if verbose:
                print(report.describe_plain_layers(layers), flush=True)
            chain = builder.fit(layers, rows)
        model = builder.model(chain, rows, is_automatic=True)
    if verbose:
        print(
            *report.describe_members(model),
            *report.describe_score(model, chain[-1].rows, is_weighted),
            sep="\n",
        )
        print(report.describe_rows_held(model))
    if raw is not None and model.held_out_score is not None:
        assert isinstance(rows, Table)
        rows = builder.with_raw_columns(rows)
        for suspect in leaks.suspects(raw, model.encoder, rows):
            leaks.warn_of_second_score(suspect, layers, rows, model, request.quick)
    return model, chain[0]


def _encoded_rows(builder: PipelineBuilder, task: str, keep_rows: bool) -> tuple[Table, Labelled]:
    """Return the raw columns, and the labelled rows as numbers, after an encoder if needed."""
    source = builder.source
    table, row_shape = read_inputs(source.x, keep_columns=False)
    labels = read_labels(source.y, row_shape, source.sample_weight, source.x)
    builder.source = source._replace(y=labels)
    fewest = None if keep_rows else privacy.FEWEST_HOLDERS
    if (encoder := default_encoder(source.x, table, fewest)) is None:
        builder.begin([], 0)
    else:
        builder.begin([encoder], 1, table.x, fewest or 1)
    rows_for = functools.partial(builder.labelled, builder.outputs())
    labelled = with_task(rows_for, labels.labels, task, source.class_weight)
    leaks.refuse_target_among(leaks.raw_columns(table), labelled.rows.prototype)
    assert isinstance(labelled.rows, Table)
    return table, labelled._replace(rows=builder.with_target_means(labelled.rows))


def _without_rare_values(rows: Rows) -> Rows:
    """Erase column values found in under 5 distinct rows or groups, and mark the rows private."""
    relations = rows.prototype.relations.replace(fewest_holders=privacy.FEWEST_HOLDERS)
    if isinstance(rows, Stream):
        return dataclasses.replace(rows, prototype=rows.prototype.replace(relations=relations))
    used = rows.without_weightless_rows()
    holders = privacy.holders_of(input_keys(used), used.relations.groups)
    limits = privacy.erasing_limits(used.x, holders)
    return rows.replace(relations=relations).map_inputs(lambda x: clipped(x, limits))


def _streamed_rows(builder: PipelineBuilder, task: str, refusal: BeyondMemory) -> Labelled:
    """Open data too large for memory as a labelled stream, with the task of its first batch."""
    source = builder.source
    x, y, weights = source.x, source.y, source.sample_weight
    if sources.has_batches(x):
        x, y, weights = next(iter(sources.DatasetBatches(x, source.steps)))
        if read_inputs(x, keep_columns=False)[0].needs_encoder:
            raise refusal
    labels = read_labels(y, (sources.length(x),), weights).labels
    return with_task(builder.stream, labels, task, source.class_weight)


def _choose(rows: Rows, request: Request, budget: int) -> list[FrozenLayer]:
    """Choose the reducer and the predictor for the rows, by the rule in `docs/choosing.md`."""
    table, size, keep_rows, seed = rows.prototype, request.size, request.keep_rows, request.seed
    task, num_columns = table.y.task, table.x.shape[1]
    is_wide = table.is_sparse_by_nature or num_columns > MAX_COLUMNS
    is_streamed = isinstance(rows, Stream) or len(table) * num_columns * _BYTES_PER_CELL > budget
    reducer: FrozenLayer
    if is_wide and keep_rows:
        reducer = NNTrfLayer(size or min(_OUTPUTS_FOR_WIDE_ROWS, num_columns), task=task, seed=seed)
    elif is_wide or is_streamed or table.y.width > MAX_TARGETS:
        reducer = DeepMetricLayer(size, task=task, seed=seed)
    else:
        members = "auto" if keep_rows else members_for(table, False, request.quick)
        weight = request.target_weight
        stack = StackedLayer(size, members=members, target_weight=weight, task=task, seed=seed)
        return [StackPredictor(stack, bool(keep_rows))]
    if keep_rows:
        return [reducer, KNNLayer("auto", task=task)]
    return [reducer, MLPLayer(_HIDDEN_UNITS, task=task, seed=seed)]

"""`auto_pipeline`: the layers that suit the data, chosen by a fixed rule and then adapted."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_nntrf.compat.rules import CURRENT_RULES
from keras_nntrf.data import checks, columns, sampling, sources
from keras_nntrf.data.sources import BeyondMemory, Source, read_source
from keras_nntrf.data.table import Table, read_inputs
from keras_nntrf.data.targets import read_labels, read_targets, read_weights
from keras_nntrf.layers.deep_metric import DeepMetricLayer
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.kernel_ridge import MAX_COLUMNS, MAX_TARGETS
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.layers.nonlinear import NonlinearLayer
from keras_nntrf.layers.predictors import MLPLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.methods import whole_numbers
from keras_nntrf.methods.network.fitting import FitOptions
from keras_nntrf.pipeline.adapting import adapt_pipeline
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.validation import scores
from keras_nntrf.validation.folds import read_related, with_relations

_MANY_ROWS = 15_000
_OUTPUTS_FOR_WIDE_ROWS, _HIDDEN_UNITS = 32, 32
_TEXT, _NAMES_SHOWN = "text", 5
_COLUMN_KINDS = {
    "number": "Numbers",
    "boolean": "Yes or no",
    "code": "Categories",
    "text": "Categories",
    "date": "Dates",
    "words": "Free text, by its words",
}
_SCORE_NAMES = {"classification": "accuracy", "multilabel": "macro F1", "regression": "R²"}
_TASK_NAMES = {"classification": "classes", "multilabel": "labels"}


@dataclasses.dataclass(frozen=True)
class _Survey:
    """What the choice of layers depends on.

    Attributes:
        sample: Some rows as the reducer will get them, with their targets.
        has_whole_numbers: Whether `y` could have been either amounts or classes.
    """

    sample: Table
    num_rows: int
    encoder: TableEncoder | None = None
    has_whole_numbers: bool = False
    is_streamed: bool = False


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """For the survey. `adapt_pipeline` then reads the same data, and gives the warnings."""
    with warnings.catch_warnings(action="ignore"):
        yield


def auto_pipeline(
    x: Any,
    y: Any = None,
    *,
    size: int | None = None,
    keep_rows: bool = True,
    task: str = "auto",
    seed: int | None = None,
    **adapt_kwargs: Any,
) -> keras.Model:
    """Choose an encoder, a reducer and a predictor for the data, and adapt them.

    A table with text or dates gets a `TableEncoder`. The reducer is `NonlinearLayer` for up to
    15,000 rows, `DeepMetricLayer` for more, and `NNTrfLayer` for sparse or very wide rows. The
    predictor is `KNNLayer("auto")`. Nothing is searched.

    Args:
        x, y: As for `adapt_pipeline`. `x` can also be one column of texts.
        size: The number of the reducer's outputs. None is up to 10, or 32 for `NNTrfLayer`.
        keep_rows: If False, the model holds no training rows. It is a `DeepMetricLayer` and an
            `MLPLayer`, and has no `neighbors`.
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
    size, keep_rows = checks.optional_count("size", size), checks.flag("keep_rows", keep_rows)
    task, seed = checks.task(task), checks.seed(seed)
    verbose = checks.verbosity(adapt_kwargs.pop("verbose", "auto"))
    earlier = adapt_kwargs.get("align_to")
    if isinstance(earlier, PipelineModel) and earlier.reducer is not None:
        size = size or earlier.reducer.schema.num_outputs
        if task == "auto" and earlier.predictor is not None:
            task = earlier.predictor.learned_task

    given = {name: adapt_kwargs.pop(name) for name in Source._fields if name in adapt_kwargs}
    text = [_TEXT] if columns.is_one_column_of_text(x) else "auto"
    adapt_kwargs["unlabeled"] = _named_if_text(adapt_kwargs.get("unlabeled"))
    source, survey = _read_and_survey(Source(_named_if_text(x), y, **given), task, text)
    layers = _choose(survey, size, keep_rows, seed)
    if verbose:
        print(*_describe_choice(survey, layers), sep="\n", flush=True)
    model = adapt_pipeline(layers, **source._asdict(), verbose=0, **adapt_kwargs)
    if verbose:
        print(_describe_score(survey, model))
    return model


def _named_if_text(x: Any) -> Any:
    return {_TEXT: x} if columns.is_one_column_of_text(x) else x


def _read_and_survey(source: Source, task: str, text: Any) -> tuple[Source, _Survey]:
    """The source is given back, since a dataset that fits in memory is read only once."""
    try:
        source = read_source(source)
    except BeyondMemory:
        if not sources.has_batches(source.x):
            return source, _survey_stream(source, source.y, source.sample_weight, task)
        x, y, weights = next(iter(sources.DatasetBatches(source.x, source.steps)))
        if read_inputs(x, keep_columns=False)[0].needs_encoder:
            raise
        return source, _survey_stream(source, y, weights, task)
    return source, _survey_table(source, task, text)


@_quietly()
def _survey_stream(source: Source, some_labels: Any, weights: Any, task: str) -> _Survey:
    """`some_labels` and their `weights` show what kind of labels the stream has."""

    def sample_for(task: str) -> Table:
        rows = read_related(source._replace(class_weight=None), task, CURRENT_RULES, True)
        sizes.append(rows.summary.num_rows)
        return sampling.sample_rows(rows, whole_numbers.SAMPLED_ROWS, seed=0, keep_shares=True)

    sizes: list[int] = []
    count = sources.length(sources.read_part(some_labels, "`y`"))
    is_open = task == "auto" and _could_be_either(some_labels, (count,), weights)
    sample = _with_task_settled(sample_for, source) if is_open else sample_for(task)
    return _Survey(sample, sizes[-1], None, is_open, is_streamed=True)


@_quietly()
def _survey_table(source: Source, task: str, text: Any) -> _Survey:
    table, row_shape = read_inputs(source.x, keep_columns=False)
    table = table.replace(weights=read_weights(source.sample_weight, len(table)))
    encoder = _adapted_encoder(table, text) if table.needs_encoder else None

    def sample_for(task: str) -> Table:
        targets = read_targets(source.y, task, row_shape, source.sample_weight, x=source.x)
        rows = with_relations(table.replace(targets=targets), source.groups, None).for_training()
        order = np.random.default_rng(0).permutation(len(rows))
        rows = rows.take(order[: whole_numbers.SAMPLED_ROWS])
        return rows if encoder is None else encoder.transform_table(rows, may_be_sparse=True)

    is_open = task == "auto" and _could_be_either(
        source.y, row_shape, source.sample_weight, source.x
    )
    sample = _with_task_settled(sample_for, source) if is_open else sample_for(task)
    return _Survey(sample, int(np.count_nonzero(table.weights)), encoder, is_open)


def _adapted_encoder(table: Table, text: Any) -> TableEncoder:
    encoder = TableEncoder(text=text, missing_indicators=True)
    try:
        encoder.fit_rows(table, FitOptions())
    except ValueError as error:
        if "`categorical=" in str(error) or "`drop=" in str(error):
            error.add_note(
                "`categorical=` and `drop=` are settings of a `TableEncoder`. With "
                '`auto_pipeline`, use the frame\'s own `astype("category")` or `drop`.'
            )
        raise
    return encoder


def _could_be_either(y: Any, row_shape: tuple[int, ...], weights: Any, x: Any = None) -> bool:
    """Whether `y` is one column of whole numbers that are not marked as categories."""
    labels = read_labels(y, row_shape, weights, CURRENT_RULES, x)[0]
    stats = labels.stats
    is_plain = not (stats.is_text or stats.is_categorical or stats.has_fractions)
    return is_plain and stats.num_columns == 1 and labels.values.dtype != bool


def _with_task_settled(sample_for: Callable[[str], Table], source: Source) -> Table:
    if source.class_weight is None and whole_numbers.are_amounts(
        sample := sample_for("regression")
    ):
        return sample
    return sample_for("classification")


def _choose(
    survey: _Survey, size: int | None, keep_rows: bool, seed: int | None
) -> list[FrozenLayer]:
    """The whole rule. `docs/choosing.md` has it as a table, with the measurements behind it."""
    sample, task = survey.sample, survey.sample.y.task
    is_wide = sample.is_sparse_by_nature or sample.x.shape[1] > MAX_COLUMNS
    is_large = survey.is_streamed or survey.num_rows > _MANY_ROWS or sample.y.width > MAX_TARGETS
    reducer: FrozenLayer
    if keep_rows and is_wide:
        size = size or min(_OUTPUTS_FOR_WIDE_ROWS, sample.x.shape[1])
        reducer = NNTrfLayer(size, task=task, seed=seed)
    elif keep_rows and not is_large:
        reducer = NonlinearLayer(size, task=task, seed=seed)
    else:
        reducer = DeepMetricLayer(size, task=task, seed=seed)
    predictor = (
        KNNLayer("auto", task=task) if keep_rows else MLPLayer(_HIDDEN_UNITS, task=task, seed=seed)
    )
    encoder = [] if survey.encoder is None else [survey.encoder.unadapted_copy()]
    return [*encoder, reducer, predictor]


def _describe_choice(survey: _Survey, layers: list[FrozenLayer]) -> Iterator[str]:
    sample, encoder = survey.sample, survey.encoder
    if encoder is None:
        yield f"Numbers: all {sample.x.shape[1]:,} columns"
    else:
        names = collections.defaultdict(list)
        for name, encoding in encoder.encodings().items():
            names[_COLUMN_KINDS[encoding.kind]].append(name)
        for kind, own in {**names, "Left out, as ids": encoder.dropped}.items():
            if own:
                yield f"{kind}: {columns.listing(own, _NAMES_SHOWN)}"
    target = (
        "amounts"
        if sample.y.task == "regression"
        else f"{sample.y.width:,} {_TASK_NAMES[sample.y.task]}"
    )
    if survey.has_whole_numbers and (sample.y.task == "regression" or sample.y.width > 2):
        other = "classification" if sample.y.task == "regression" else "regression"
        target = f'whole numbers, taken as {target} (if that is wrong, pass task="{other}")'
    yield f"Target: {target}"
    kinds = (type(layer).__name__ for layer in layers)
    yield f"Layers for {survey.num_rows:,} rows: {', '.join(kinds)}"


def _describe_score(survey: _Survey, model: PipelineModel) -> str:
    targets, weights = survey.sample.y, survey.sample.weights
    constant = np.tile(targets.mean(weights), (len(weights), 1))
    baseline = scores.Scoring.for_task(None, targets.task).of_predictions(
        targets, constant, weights
    )
    # `NNTrfLayer` has no score of its own, but the KNN has judged its out-of-fold outputs.
    records = (layer.schema.metadata for layer in (model.reducer, model.predictor))
    score = next(r["held_out_score"] for r in records if "held_out_score" in r)
    if score is None:
        return "There are too few distinct rows for a held-out score."
    name = _SCORE_NAMES[targets.task]
    return f"Held-out {name}: {score:.3f}, where a constant gets {abs(baseline):.3f}"

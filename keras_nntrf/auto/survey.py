"""A first look at the data: its size, its kinds of column, and its task."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_nntrf.data import columns, sampling, sources
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.sources import BeyondMemory, Source, read_source
from keras_nntrf.data.table import Table, read_inputs
from keras_nntrf.data.targets import RawLabels, read_labels, read_targets, read_weights
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.methods import whole_numbers
from keras_nntrf.validation.folds import read_related, with_relations

_TEXT = "text"  # the name that a plain list of texts gets as a column


@dataclasses.dataclass(frozen=True)
class Survey:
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


def named_if_text(x: Any) -> Any:
    return {_TEXT: x} if columns.is_one_column_of_text(x) else x


def read_and_survey(source: Source, task: str) -> tuple[Source, Survey]:
    """The source is given back, since a dataset that fits in memory is read only once."""
    try:
        source = read_source(source)
    except BeyondMemory:
        part = source.x, source.y, source.sample_weight
        if sources.has_batches(source.x):
            part = next(iter(sources.DatasetBatches(source.x, source.steps)))
            if read_inputs(part[0], keep_columns=False)[0].needs_encoder:
                raise
        look: Callable[[], Survey] = functools.partial(_survey_stream, source, part, task)
    else:
        text = [_TEXT] if columns.is_one_column_of_text(source.x) else "auto"
        source = source._replace(x=named_if_text(source.x))
        look = functools.partial(_survey_table, source, text, task)
    with warnings.catch_warnings(action="ignore"):  # `adapt_pipeline` will give the same ones
        return source, look()


def _survey_stream(source: Source, part: sources.Batch, task: str) -> Survey:
    """`part` shows what kind of labels the stream has."""
    x, y, weights = part

    def survey_as(task: str) -> Survey:
        rows = read_related(source._replace(class_weight=None), task, True)
        sample = sampling.sample_rows(rows, whole_numbers.SAMPLED_ROWS, seed=0, keep_shares=True)
        return Survey(sample, rows.summary.num_rows, is_streamed=True)

    labels = read_labels(y, (sources.length(x),), weights)[0]
    return _with_task(survey_as, labels, task, source.class_weight)


def _survey_table(source: Source, text: Any, task: str) -> Survey:
    table, row_shape = read_inputs(source.x, keep_columns=False)
    table = table.replace(weights=read_weights(source.sample_weight, len(table)))
    encoder = _adapted_encoder(table, text) if table.needs_encoder else None

    def survey_as(task: str) -> Survey:
        targets = read_targets(source.y, task, row_shape, source.sample_weight, x=source.x)
        rows = with_relations(table.replace(targets=targets), source.groups, None).for_training()
        order = np.random.default_rng(0).permutation(len(rows))
        sample = rows.take(order[: whole_numbers.SAMPLED_ROWS])
        if encoder is not None:
            sample = encoder.transform_table(sample, may_be_sparse=True)
        return Survey(sample, len(rows), encoder)

    labels = read_labels(source.y, row_shape, source.sample_weight, source.x)[0]
    return _with_task(survey_as, labels, task, source.class_weight)


def _with_task(
    survey_as: Callable[[str], Survey], labels: RawLabels, task: str, class_weight: Any
) -> Survey:
    """Only for one column of plain whole numbers does the task need a test."""
    stats = labels.stats
    if task != "auto":
        return survey_as(task)
    if stats.num_columns > 1:
        return survey_as("auto" if stats.is_binary else "regression")
    if stats.is_text or stats.is_categorical or stats.has_fractions:
        return survey_as("auto")
    if class_weight is not None or labels.values.dtype == bool:
        return survey_as("classification")
    survey = survey_as("regression")
    if not whole_numbers.are_amounts(survey.sample):
        survey = survey_as("classification")
    return dataclasses.replace(survey, has_whole_numbers=True)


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

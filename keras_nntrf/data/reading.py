"""Reading of training data as a `Table` if it is small and in one place, or else as a `Stream`.

A stream begins with one pass, the `Survey`, which finds its statistics and classes. The surveys of
chunks add up to that of a worker, and those of the workers to that of all the data.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from keras_nntrf.backend.distribute import Team, current_strategy
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import columns, sources
from keras_nntrf.data.hashing import fingerprint
from keras_nntrf.data.moments import Summary
from keras_nntrf.data.sources import Batch, Source, read_source
from keras_nntrf.data.stream import Reader, Rows, Shard, Stream, chunk_hashes
from keras_nntrf.data.table import Table, read_for_folds, read_numeric, read_table
from keras_nntrf.data.targets import (
    ALL_ZERO,
    NEEDS_CLASSES,
    Classes,
    Labels,
    LabelStats,
    Numbers,
    RawLabels,
    Targets,
    class_factors,
    warn_of_unlabeled_class,
)

MAX_CLASSES = 10_000


class Shape(NamedTuple):
    """A dataset's feature count, sparsity, names and label form, which its chunks must share."""

    num_features: int
    is_sparse: bool
    names: tuple[str, ...] | None
    label_columns: int
    text_labels: bool


class Survey(NamedTuple):
    shape: Shape
    is_double: bool  # whether any rows came in float64
    fingerprint: np.ndarray
    stats: LabelStats | None  # None without labels
    classes: dict[Any, float]  # each label's weight, as long as the labels could be classes
    summaries: dict[Any, Summary]  # one per label if there are class weights, else one under None

    @classmethod
    def of(cls, chunk: Table, task: str, by_class: bool) -> "Survey":
        x, labels, weights = chunk.x, chunk.targets, chunk.weights
        shape = Shape(x.shape[1], chunk.is_sparse, chunk.names, 0, False)
        groups, classes, stats, numbers = {None: weights > 0}, {}, None, None
        if isinstance(labels, RawLabels):
            stats = labels.stats
            shape = shape._replace(label_columns=labels.width, text_labels=labels.is_text)
            if stats.could_be_classes(task):
                found = labels.as_classes()
                classes = dict(zip(found.names, found.totals(weights).tolist(), strict=True))
                codes = np.where(weights > 0, found.values, -1)
                if by_class:
                    groups = {label: codes == code for code, label in enumerate(_limited(classes))}
            if not labels.is_text and task != "classification":
                numbers = labels.as_numbers().values  # a later chunk can still make them targets
        summaries = {
            label: Summary.of(x[rows], None if numbers is None else numbers[rows], weights[rows])
            for label, rows in groups.items()
            if rows.any()
        }
        sums = fingerprint(chunk_hashes(chunk))
        return cls(shape, x.dtype == np.float64, sums, stats, _limited(classes), summaries)

    def plus(self, other: "Survey") -> "Survey":
        pairs = zip(Shape._fields, self.shape, other.shape, strict=True)
        if differences := [f"{name} {a} and {b}" for name, a, b in pairs if a != b]:
            raise ValueError(
                f"The batches' or workers' rows differ in shape: {', '.join(differences)}."
            )
        could_be_classes = self.classes and other.classes
        classes = _merged(self.classes, other.classes, float.__add__) if could_be_classes else {}
        return Survey(
            self.shape,
            self.is_double or other.is_double,
            self.fingerprint + other.fingerprint,
            self.stats and other.stats and self.stats.plus(other.stats),
            _limited(classes),
            _merged(self.summaries, other.summaries, Summary.plus),
        )

    def to_lists(self) -> list[Any]:
        """Convert a dataset's statistics to lists for JSON, whose dict keys can only be text."""
        return [*self[:4], list(self.classes.items()), list(self.summaries.items())]

    @classmethod
    def from_lists(cls, saved: list[Any]) -> "Survey":
        shape, is_double, sums, stats, classes, summaries = saved
        num_features, is_sparse, names, *labels = shape
        return cls(
            Shape(num_features, is_sparse, names and tuple(names), *labels),
            is_double,
            np.array(sums),
            stats and LabelStats(*stats),
            dict(classes),
            {label: Summary.from_lists(summary) for label, summary in summaries},
        )


def _merged(first: dict[Any, Any], second: dict[Any, Any], add: Any) -> dict[Any, Any]:
    return first | {key: add(first[key], v) if key in first else v for key, v in second.items()}


def _limited(classes: dict[Any, float]) -> dict[Any, float]:
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"`y` has more than {MAX_CLASSES:,} different labels, which is the limit for streamed "
            'classes. If they are measurements, give the constructor task="regression".'
        )
    return classes


class _WorkerData:
    """One worker's training data, of which as much is preloaded as the memory budget allows."""

    def __init__(self, source: Source, reader: Reader) -> None:
        self._source, self.reader, self._dataset = source, reader, sources.open_dataset(source)
        self._first_pass: Iterable[Batch] = ()
        if self._dataset is not None:
            self._first_pass = sources.read_ahead(self._dataset, source.budget)
            self.fits = isinstance(self._first_pass, list)
            return
        if not isinstance(x := source.x, np.ndarray) or x.ndim < 2:  # arrays are checked by chunk
            self._source = source._replace(x=(x := read_numeric(x)))
        self.fits = sources.num_bytes(x.x if isinstance(x, Table) else x) <= source.budget

    def whole(self) -> Source:
        if self._dataset is None:
            return self._source
        read, self._first_pass = list(self._first_pass), ()
        return self._source.holding(sources.join(read))

    def _as_batch(self) -> Batch:
        """Return the in-memory data as one batch, `(x, y, weights)`, that can be sliced."""
        x, y, sample_weight, *_ = self._source
        if isinstance(x, Table):
            self.reader, x = dataclasses.replace(self.reader, names=x.names), x.x
        # A memmap must stay one, so that its pages are released.
        y, sample_weight = (
            part if isinstance(part, np.ndarray) else sources.read_part(part, name)
            for name, part in (("y", y), ("sample_weight", sample_weight))
        )
        return x, y, sample_weight

    def survey(self, task: str) -> Survey | None:
        """Gather column and label statistics in one pass over a worker's rows. None if empty."""
        if self._dataset is None:
            self._first_pass = [self._as_batch()]
        rest = iter(self._first_pass)
        first = next(rest, None)
        if first is None:
            return None

        def survey_of(_: int, chunk: Table) -> Survey:
            return Survey.of(chunk, task, by_class=self._source.class_weight is not None)

        with sources.finishing_pass_on_error(self._dataset):
            if isinstance(first[0], dict):
                self.reader = dataclasses.replace(self.reader, names=read_numeric(first[0]).names)
            parts = self.reader.map(survey_of, itertools.chain([first], rest))
            total = next(parts, None)
            return total and functools.reduce(Survey.plus, parts, total)

    def later_passes(self, all_fit: bool) -> Iterable[Batch]:
        return self._first_pass if all_fit or self._dataset is None else self._dataset


def read_rows(source: Source, task: str | None) -> Rows:
    """Read training data into memory, or as a stream if too large or spread over devices."""
    team, budget, class_weight = Team(current_strategy()), source.budget, source.class_weight
    pairs = class_weight.items() if isinstance(class_weight, Mapping) else [(class_weight, 0)]
    team.require_same({"task": task, "class_weight": sorted(f"{c}: {w}" for c, w in pairs)})
    reader = Reader(labelled=task is not None or class_weight is not None)
    # Opened on first use, so that one worker's bad input is reported to all.
    data = functools.cache(lambda: _WorkerData(source, reader))
    if team.is_one_replica and data().fits:
        return read_table(data().whole(), task)

    def look() -> tuple[bool, Any]:
        survey = data().survey(task or "auto")
        return data().fits, survey and survey.to_lists()

    fits, saved = zip(*team.gather(look), strict=True)
    surveys = [found and Survey.from_lists(found) for found in saved]
    # Workers that were given the same rows count them once, and divide the work.
    keys = [survey.fingerprint.tolist() if survey else [0, 0, 0] for survey in surveys]
    distinct = [s for rank, s in enumerate(surveys) if s and keys.index(keys[rank]) == rank]
    if not distinct:
        raise ValueError("The data has no rows.")
    mine = keys[team.rank]
    shard = Shard(
        # Workers read a distributed dataset together, so either all read it again or none does.
        data().later_passes(all(fits)),
        dataclasses.replace(data().reader, checked=True),
        np.array(mine),
        budget,
        all(fits),
        copies=keys.count(mine),
        copy=keys[: team.rank].count(mine),
    )
    return _to_stream(functools.reduce(Survey.plus, distinct), task, shard, team, class_weight)


def _to_stream(
    survey: Survey, task: str | None, shard: Shard, team: Team, class_weight: Any
) -> Stream:
    classes = factors = present = found_task = None
    stats, summaries = survey.stats, list(survey.summaries.values())
    if stats is not None:
        num_rows = int(survey.fingerprint[0])
        found_task = stats.choose_task(task or "auto", list(survey.classes), num_rows)
    if stats is not None and found_task == "classification":
        were_columns = stats.num_columns > 1
        labels = list(survey.classes) if were_columns else sorted(survey.classes)
        classes, totals = np.array(labels), np.array([survey.classes[label] for label in labels])
        warn_of_unlabeled_class(labels, totals)
        factors = np.ones(len(labels))
        if class_weight is not None:
            without_rows = Classes(classes[:0], classes, were_columns)
            factors = class_factors(class_weight, without_rows, totals)
            summaries = [
                survey.summaries[label].times(factor)
                for label, total, factor in zip(labels, totals, factors, strict=True)
                if total and factor
            ]
        present = np.flatnonzero(totals * factors)
    elif class_weight is not None:
        raise ValueError(NEEDS_CLASSES)
    if not summaries:
        raise ValueError(ALL_ZERO)
    summary = functools.reduce(Summary.plus, summaries)

    targets: Targets | None = None
    if task is not None and stats is not None:
        # A few targets stand for all of them, so that a constant `y` is refused as in a table.
        if classes is not None and present is not None:
            targets = Classes(present, classes)
        else:
            assert summary.targets is not None
            values = np.outer([0, 1], summary.targets.deviation)
            names = tuple(stats.names) if stats.names else None
            targets = Labels(values, names) if found_task == "multilabel" else Numbers(values)
        targets.require_variation()
        targets = targets.take(slice(0))
    x = np.empty((0, survey.shape.num_features), np.float64 if survey.is_double else np.float32)
    matrix = scipy.sparse.csr_array(x) if survey.shape.is_sparse else x
    prototype = Table(matrix, targets, np.empty(0), survey.shape.names)
    with_weight = None if classes is None else classes[present]
    return Stream(shard, team, prototype, summary, classes, factors, with_weight)


def stream_if_needed(table: Table, budget: int) -> Rows:
    """Return `table`, or a stream of its chunks if over `budget` bytes or on several devices."""
    if Team(current_strategy()).is_one_replica and sources.num_bytes(table.x) <= budget:
        return table
    y, task = (None, None) if table.targets is None else (table.y.as_given(), table.y.task)
    stream = read_rows(Source(table.x, y, table.weights, memory_budget=budget), task)
    assert isinstance(stream, Stream)
    return dataclasses.replace(stream, prototype=table.take(slice(0)), table=table)


def validation_parts(data: Any) -> Batch:
    """Read `validation_data` into memory as `(x, y, weights)`."""
    if isinstance(data, tuple | list) and len(data) not in (2, 3):
        raise ValueError("`validation_data` must be `(x, y)`, `(x, y, weight)` or a dataset.")
    return read_source(Source(*data) if isinstance(data, tuple | list) else Source(data))[:3]


def read_validation(data: Any, train: Table, if_unseen: str, dropped: Sequence[str] = ()) -> Table:
    """Read `validation_data` in the columns and classes of `train`. Unseen classes come last."""
    x, y, weights = validation_parts(data)
    is_matrix, names = not train.needs_encoder, train.names
    if names and (parts := columns.named_parts(x)) is not None:
        x = columns.pick(parts, [name for name in names if name in parts or name not in dropped])
    if isinstance(train.targets, Labels) and train.targets.is_named and columns.named_parts(y):
        y = columns.pick(columns.named_parts(y) or {}, list(map(str, train.targets.names)))
    try:
        if train.targets is None:
            held_out = read_table(Source(x, None, weights), None)
        else:
            x = read_numeric(x) if is_matrix else x
            held_out = read_for_folds(Source(x, y, weights), train.y.task, True)
    except ValueError as error:
        raise ValueError(f"In `validation_data`: {error}") from error
    if is_matrix:
        expected, found = train.x.shape[1], held_out.x.shape[1]
        if found != expected:
            raise ValueError(f"`x` has {expected} columns, but `validation_data` has {found}.")
    if not isinstance(held_out.targets, Classes):
        if held_out.targets is not None and held_out.y.width != train.y.width:
            raise ValueError("`validation_data` has another number of targets than `y`.")
        return held_out
    labels, given = train.y.names or [], held_out.targets.names
    if unseen := [label for label in given if label not in labels]:
        message = f"`validation_data` has classes that are not in `y`: {columns.listing(unseen)}."
        if len(unseen) == len(given):
            raise ValueError(message)
        warn(f"{message} Their rows {if_unseen}.")
    return held_out.with_classes(np.array(labels + unseen))

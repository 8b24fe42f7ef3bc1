"""The one pass that finds a stream's statistics and classes. Surveys of parts add up."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from keras_nntrf.backend.distribute import Team, current_strategy
from keras_nntrf.data import columns, sources
from keras_nntrf.data.hashing import fingerprint
from keras_nntrf.data.moments import Summary
from keras_nntrf.data.sources import Batch, read_source
from keras_nntrf.data.stream import Reader, Rows, Shard, Stream, hashes_of
from keras_nntrf.data.table import Features, Table, read_features, read_for_folds, read_table
from keras_nntrf.data.targets import (
    ALL_ZERO,
    NEEDS_CLASSES,
    Classes,
    Clues,
    Labels,
    Numbers,
    Targets,
    Undecided,
    class_factors,
)

MAX_CLASSES = 10_000


class Shape(NamedTuple):
    """What all chunks and all workers must have in common."""

    num_features: int
    is_sparse: bool
    names: tuple[str, ...] | None
    label_columns: int
    text_labels: bool


class Survey(NamedTuple):
    shape: Shape
    is_double: bool  # whether any rows came in float64
    fingerprint: np.ndarray
    clues: Clues | None  # None without labels
    classes: dict[Any, float]  # each label's weight, as long as the labels could be classes
    summaries: dict[Any, Summary]  # by label if class weights are still to come, else under None

    @classmethod
    def of(cls, chunk: Table, task: str, by_class: bool) -> "Survey":
        x, labels, weights = chunk.x, chunk.targets, chunk.weights
        shape = Shape(x.shape[1], chunk.features.is_sparse, chunk.features.names, 0, False)
        groups, classes, clues, numbers = {None: weights > 0}, {}, None, None
        if isinstance(labels, Undecided):
            clues = labels.clues
            shape = shape._replace(label_columns=labels.width, text_labels=labels.is_text)
            if clues.could_be_classes(task):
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
        sums = fingerprint(hashes_of(chunk))
        return cls(shape, x.dtype == np.float64, sums, clues, _limited(classes), summaries)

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
            self.clues and other.clues and self.clues.plus(other.clues),
            _limited(classes),
            _merged(self.summaries, other.summaries, Summary.plus),
        )

    def to_lists(self) -> list[Any]:
        """For JSON, whose keys could only be text."""
        return [*self[:4], list(self.classes.items()), list(self.summaries.items())]

    @classmethod
    def from_lists(cls, saved: list[Any]) -> "Survey":
        (num_features, is_sparse, names, *labels), is_double, sums, clues, classes, summaries = (
            saved
        )
        return cls(
            Shape(num_features, is_sparse, names and tuple(names), *labels),
            is_double,
            np.array(sums),
            clues and Clues(*clues),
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


class _Source:
    """One worker's data. A dataset is read ahead as far as the budget goes."""

    def __init__(
        self, given: Batch, task: str | None, by_class: bool, steps: Any, budget: int
    ) -> None:
        x, y, sample_weight = self._given = given
        self.task, self.reader = task, Reader(labelled=task is not None or by_class)
        self._by_class = by_class
        self.given_targets: Targets | None = None  # which know their names and absent classes
        self.table_columns: tuple[str, ...] | None = None  # as in `Features.sources`
        self._dataset = sources.open_dataset(x, y, sample_weight, steps)
        self._first_pass: Iterable[Batch] = ()
        if self._dataset is not None:
            self._first_pass = sources.read_ahead(self._dataset, budget)
            self.fits = isinstance(self._first_pass, list)
            return
        if not isinstance(x, np.ndarray) or x.ndim < 2:  # an array is checked chunk by chunk
            self._given = (x := read_features(x)), y, sample_weight
        self.fits = sources.num_bytes(x.values if isinstance(x, Features) else x) <= budget

    def whole(self) -> Batch:
        if self._dataset is None:
            return self._given
        read, self._first_pass = list(self._first_pass), ()
        return sources.join(read)

    def _as_batch(self) -> Batch:
        """Arrays that can be cut into chunks."""
        x, y, sample_weight = self._given
        if isinstance(x, Features):
            self.reader = dataclasses.replace(self.reader, names=x.names)
            self.table_columns, x = x.sources, x.values
        if isinstance(y, Targets):
            self.given_targets, self.task, y = y, self.task and y.task, y.as_given()
        # A memmap must stay one, so that its pages are released.
        y, sample_weight = (
            part if isinstance(part, np.ndarray) else sources.read_part(part, name)
            for name, part in (("y", y), ("sample_weight", sample_weight))
        )
        return x, y, sample_weight

    def survey(self) -> Survey | None:
        """The first pass. None if there are no rows."""
        if self._dataset is None:
            self._first_pass = [self._as_batch()]
        rest = iter(self._first_pass)
        first = next(rest, None)
        if first is None:
            return None

        def survey_of(_: int, chunk: Table) -> Survey:
            return Survey.of(chunk, self.task or "auto", self._by_class)

        with sources.in_step(self._dataset):
            if isinstance(first[0], dict):
                self.reader = dataclasses.replace(self.reader, names=read_features(first[0]).names)
            parts = self.reader.map(survey_of, itertools.chain([first], rest))
            total = next(parts, None)
            return total and functools.reduce(Survey.plus, parts, total)

    def later_passes(self, all_fit: bool) -> Iterable[Batch]:
        return self._first_pass if all_fit or self._dataset is None else self._dataset


def read_rows(
    x: Any,
    y: Any,
    *,
    task: str | None,
    sample_weight: Any = None,
    class_weight: Any = None,
    steps: int | None = None,
    memory_budget: int | None = None,
) -> Rows:
    """Like `read_table`, for code that can work a chunk at a time and on several replicas."""
    team, budget = Team(current_strategy()), sources.checked_budget(memory_budget)
    by_class = class_weight is not None
    pairs = class_weight.items() if isinstance(class_weight, Mapping) else [(class_weight, 0)]
    team.require_same({"task": task, "class_weight": sorted(f"{c}: {w}" for c, w in pairs)})
    # Opened on first use, so that one worker's bad input is reported to all.
    source = functools.cache(lambda: _Source((x, y, sample_weight), task, by_class, steps, budget))
    if team.is_one_replica and source().fits:
        x, y, sample_weight = source().whole()
        given = {"sample_weight": sample_weight, "class_weight": class_weight}
        return read_table(x, y, task=task, memory_budget=budget, **given)

    def look() -> tuple[bool, Any]:
        survey = source().survey()
        return source().fits, survey and survey.to_lists()

    fits, saved = zip(*team.gather(look), strict=True)
    surveys = [found and Survey.from_lists(found) for found in saved]
    # Workers that were given the same rows count them once, and divide the work.
    keys = [survey.fingerprint.tolist() if survey else [0, 0, 0] for survey in surveys]
    distinct = [s for rank, s in enumerate(surveys) if s and keys.index(keys[rank]) == rank]
    if not distinct:
        raise ValueError("The data has no rows.")
    mine = keys[team.rank]
    shard = Shard(
        # A distributed dataset is read in step, so either all workers read again or none does.
        source().later_passes(all(fits)),
        dataclasses.replace(source().reader, checked=True),
        np.array(mine),
        budget,
        all(fits),
        copies=keys.count(mine),
        copy=keys[: team.rank].count(mine),
    )
    return _to_stream(functools.reduce(Survey.plus, distinct), source(), shard, team, class_weight)


def _to_stream(
    survey: Survey, source: _Source, shard: Shard, team: Team, class_weight: Any
) -> Stream:
    classes = factors = present = task = None
    summaries, num_rows = list(survey.summaries.values()), int(survey.fingerprint[0])
    if survey.clues is not None:
        task = survey.clues.choose_task(source.task or "auto", list(survey.classes), num_rows)
    if task == "classification":
        assert survey.clues is not None
        were_columns = survey.clues.num_columns > 1
        labels = list(survey.classes) if were_columns else sorted(survey.classes)
        classes, totals = np.array(labels), np.array([survey.classes[label] for label in labels])
        factors = np.ones(len(labels))
        if class_weight is not None:
            factors = class_factors(
                class_weight, Classes(classes[:0], classes, were_columns), totals
            )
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

    x = np.empty((0, survey.shape.num_features), np.float64 if survey.is_double else np.float32)
    matrix = scipy.sparse.csr_array(x) if survey.shape.is_sparse else x
    layout = Table(Features(matrix, survey.shape.names, source.table_columns), None, np.empty(0))
    if source.task is not None:
        examples: Targets
        if classes is not None and present is not None:
            examples = Classes(present, classes)
        else:
            assert summary.targets is not None
            values = np.outer([0, 1], summary.targets.deviation)
            names = getattr(source.given_targets, "columns", survey.clues and survey.clues.names)
            examples = (
                Labels(values, tuple(names) if names else None)
                if task == "multilabel"
                else Numbers(values)
            )
        examples.require_variation()
        layout = dataclasses.replace(layout, targets=examples.take(slice(0)))
    with_weight = None if classes is None else classes[present]
    stream = Stream(shard, team, layout, summary, classes, factors, with_weight)
    given = source.given_targets if source.task else None
    return stream.with_classes(given.classes) if isinstance(given, Classes) else stream


def validation_parts(data: Any) -> Batch:
    """`(x, y, weights)` in memory."""
    if isinstance(data, tuple | list) and len(data) not in (2, 3):
        raise ValueError("`validation_data` must be `(x, y)`, `(x, y, weight)` or a dataset.")
    x, y, weights = (*data, None)[:3] if isinstance(data, tuple | list) else (data, None, None)
    return read_source(x, y, weights, steps=None)


def read_validation(data: Any, train: Table, if_unseen: str, dropped: Sequence[str] = ()) -> Table:
    """The rows in the columns and classes of `train`. Unseen classes come after those."""
    x, y, weights = validation_parts(data)
    is_matrix = isinstance(train.inputs, Features)
    names = train.inputs.names if isinstance(train.inputs, Features) else list(train.inputs)
    if names and (parts := columns.named_parts(x)) is not None:
        x = columns.pick(parts, [name for name in names if name in parts or name not in dropped])
    if isinstance(train.targets, Labels) and train.targets.is_named and columns.named_parts(y):
        y = columns.pick(columns.named_parts(y) or {}, list(map(str, train.targets.names)))
    try:
        if train.targets is None:
            held_out = read_table(x, task=None, sample_weight=weights)
        else:
            x = read_features(x) if is_matrix else x
            held_out = read_for_folds(x, y, train.y.task, weights, keep_columns=True)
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
        warnings.warn(f"{message} Their rows {if_unseen}.", stacklevel=2)
    return held_out.with_classes(np.array(labels + unseen))

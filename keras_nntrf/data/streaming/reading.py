"""What a training was given: as a table if it is small and in one place, otherwise as a stream."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import scipy.sparse

from keras_nntrf.backend.team import Team, current_strategy
from keras_nntrf.data import batches, sources, weights
from keras_nntrf.data.batches import Batch
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.moments import Summary
from keras_nntrf.data.streaming.chunks import Reader
from keras_nntrf.data.streaming.stream import Rows, Shard, Stream
from keras_nntrf.data.streaming.survey import Survey
from keras_nntrf.data.table import Table, read_table
from keras_nntrf.data.targets import Classes, Labels, Numbers, Targets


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
        self.fits = batches.num_bytes(x.values if isinstance(x, Features) else x) <= budget

    def whole(self) -> Batch:
        if self._dataset is None:
            return self._given
        read, self._first_pass = list(self._first_pass), ()
        return batches.join(read)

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
            part if isinstance(part, np.ndarray) else batches.read_part(part, name)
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
            factors = weights.class_factors(
                class_weight, Classes(classes[:0], classes, were_columns), totals
            )
            summaries = [
                survey.summaries[label].times(factor)
                for label, total, factor in zip(labels, totals, factors, strict=True)
                if total and factor
            ]
        present = np.flatnonzero(totals * factors)
    elif class_weight is not None:
        raise ValueError(weights.NEEDS_CLASSES)
    if not summaries:
        raise ValueError(weights.ALL_ZERO)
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

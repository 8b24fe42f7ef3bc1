"""The one pass that finds a stream's statistics and classes. Surveys of parts add up."""

from typing import Any, NamedTuple

import numpy as np

from keras_nntrf.data.hashing import fingerprint
from keras_nntrf.data.moments import Summary
from keras_nntrf.data.streaming.chunks import hashes_of
from keras_nntrf.data.table import Table
from keras_nntrf.data.task import Clues, Undecided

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

"""The one pass that finds a stream's statistics and classes. Surveys of parts add up."""

from typing import Any, NamedTuple

import numpy as np

from keras_nntrf.data import targets
from keras_nntrf.data.chunks import Chunk
from keras_nntrf.data.fingerprints import fingerprint
from keras_nntrf.data.moments import Summary

MAX_CLASSES = 10_000


class Layout(NamedTuple):
    """What all chunks and all workers must have in common."""

    num_features: int
    names: tuple[str, ...] | None
    label_columns: int
    text_labels: bool


class Survey(NamedTuple):
    layout: Layout
    double: bool  # whether any rows came in float64
    fingerprint: np.ndarray
    objection: str  # to the labels as classes, which is void if other rows show them to be targets
    classes: dict[Any, float] | None  # each label's weight; None for measurements or no labels
    summaries: dict[Any, Summary]  # by label if class weights are still to come, else under None

    @classmethod
    def of(cls, chunk: Chunk, task: str, by_class: bool) -> "Survey":
        x, labels, weights = chunk.features.values, chunk.labels, chunk.weights
        classes: dict[Any, float] | None = None
        groups, numbers, objection = [(None, np.flatnonzero(weights))], None, ""
        if labels is not None and not targets.are_measurements(labels, task):
            try:
                found = targets.as_classes(labels)
            except ValueError as error:
                classes, objection = {}, str(error)
            else:
                assert found.classes is not None
                totals = np.bincount(found.values, weights, minlength=found.width)
                classes = _limited(dict(zip(found.classes.tolist(), totals.tolist(), strict=True)))
                if by_class:
                    codes = np.where(weights > 0, found.values, -1)
                    groups = [(c, np.flatnonzero(codes == i)) for i, c in enumerate(classes)]
        if labels is not None and labels.kind != "text" and task != "classification":
            numbers = labels.numbers()  # a later chunk's fractions can still make them targets
        summaries = {
            label: Summary.of(x[rows], None if numbers is None else numbers[rows], weights[rows])
            for label, rows in groups
            if len(rows)
        }
        width, text = (
            (0, False) if labels is None else (labels.values.shape[1], labels.kind == "text")
        )
        layout = Layout(x.shape[1], chunk.features.names, width, text)
        sums = fingerprint(chunk.hashes())
        return cls(layout, x.dtype == np.float64, sums, objection, classes, summaries)

    def plus(self, other: "Survey") -> "Survey":
        pairs = zip(Layout._fields, self.layout, other.layout, strict=True)
        if differences := [f"{name} {a} and {b}" for name, a, b in pairs if a != b]:
            raise ValueError(
                f"The batches' or workers' rows differ in shape: {', '.join(differences)}."
            )
        classes = None
        if self.classes is not None and other.classes is not None:
            classes = _limited(_merged(self.classes, other.classes, float.__add__))
        return Survey(
            self.layout,
            self.double or other.double,
            self.fingerprint + other.fingerprint,
            self.objection or other.objection,
            classes,
            _merged(self.summaries, other.summaries, Summary.plus),
        )

    def to_lists(self) -> list[Any]:
        """For JSON, whose keys could only be text."""
        classes = None if self.classes is None else list(self.classes.items())
        return [*self[:4], classes, list(self.summaries.items())]

    @classmethod
    def from_lists(cls, saved: list[Any]) -> "Survey":
        (num_features, names, *labels), double, sums, objection, classes, summaries = saved
        return cls(
            Layout(num_features, names and tuple(names), *labels),
            double,
            np.array(sums),
            objection,
            None if classes is None else dict(classes),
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

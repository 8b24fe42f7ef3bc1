"""The rows of the interactive map: their outputs, labels, predictions and novelty."""

from typing import Any, NamedTuple

import numpy as np

from keras_nntrf.data import columns
from keras_nntrf.data.targets import Classes, read_labels, read_targets
from keras_nntrf.pipeline.model import PipelineModel

NOVEL = 0.95
SOURCES = ["other rows", "training, held out", "training, not held out", "query"]


class Rows(NamedTuple):
    """The embedding, label and prediction of each point of an interactive plot. NaN if unknown.

    Attributes:
        labels, predictions: Numbers, or indices into `classes`.
        is_training: Which rows the model has learned from.
        is_held_out: Which training rows have held-out predictions. The others show no error.
    """

    outputs: np.ndarray
    is_query: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    confidence: np.ndarray
    novelty: np.ndarray
    is_training: np.ndarray
    is_held_out: np.ndarray
    classes: np.ndarray | None

    @classmethod
    def of(cls, model: PipelineModel, parts: list[tuple[Any, Any]]) -> "Rows":
        """Embed and predict the rows to plot. `parts` has `(x, y)` pairs, any query's second."""
        known = model.predictor and model.predictor.learned_target()
        task, classes = (known.task, known.classes) if known else ("auto", None)
        classes = list(classes) if classes and task == "classification" else None
        found = []
        for place, (x, y) in enumerate(parts):
            outputs, predictions, confidence, *flags = _run(model, x, is_query=place > 0)
            labels = unknown = np.full(len(outputs), np.nan)
            if y is not None:
                columns.warn_of_other_order(x, y=y)
                labels, classes = _read_labels(y, len(outputs), task, classes, is_query=place > 0)
                task = "regression" if classes is None else "classification"
            novelty = model.novelty(x) if model.has_novelty() else unknown
            is_query = np.full(len(outputs), place > 0)
            found.append((outputs, is_query, labels, predictions, confidence, novelty, *flags))
        joined: Any = map(np.concatenate, zip(*found, strict=True))
        return cls._make([*joined, None if classes is None else np.array(classes, object)])

    @property
    def errors(self) -> np.ndarray:
        """Each row's prediction minus its label or, for classes, 1 where they differ."""
        gaps = self.predictions - self.labels
        gaps[self.is_training & ~self.is_held_out] = np.nan
        return gaps if self.classes is None else np.abs(np.sign(gaps))

    @property
    def mistake_sizes(self) -> np.ndarray:
        """Each row's absolute error, or the probability given to a wrong class. 0 if unknown."""
        return np.nan_to_num(np.abs(self.errors) * np.nan_to_num(self.confidence, nan=1))

    @property
    def sources(self) -> np.ndarray:
        """Each plotted row's origin: 0 other, 1 training (out-of-fold), 2 training, 3 query."""
        return np.select([self.is_held_out, self.is_training, self.is_query], [1, 2, 3])

    @property
    def targets(self) -> np.ndarray:
        """Each row's label if it has one, and otherwise its prediction."""
        return np.where(np.isnan(self.labels), self.predictions, self.labels)


def _read_labels(
    y: Any, num_rows: int, task: str, classes: list[Any] | None, is_query: bool
) -> tuple[np.ndarray, list[Any] | None]:
    """Read `y` as numbers or class indices, NaN if missing, and extend `classes` by new ones."""
    read = read_labels(y, (num_rows,), np.zeros(num_rows))  # so that some can be missing
    labels, blanks = read_targets(read, task, (num_rows,)), np.where(read.is_labelled, 0, np.nan)
    if not isinstance(labels, Classes):
        if labels.width > 1:
            raise ValueError(
                f"A colour shows one target, but `y` has {labels.width}. Leave it out."
            )
        return labels.values[:, 0] + blanks, None
    # By their text, so that a label 3 is the same as a label "3".
    by_text = {columns.as_text(name): name for name in classes or ()}
    given = {columns.as_text(name): name for name in labels.names}
    # A query can be all of new classes, but those would still be text or numbers like the others.
    could_be_new = is_query and {isinstance(name, str) for name in labels.names} == {
        isinstance(name, str) for name in by_text.values()
    }
    if by_text and not by_text.keys() & given.keys() and not could_be_new:
        raise ValueError(
            f"`y` has the labels {columns.listing(labels.names, 3)}, but the model's classes are "
            f"{columns.listing(classes or (), 3)}. Give the labels as they were in training."
        )
    by_text |= {text: name for text, name in given.items() if text not in by_text}
    places = {text: place for place, text in enumerate(by_text)}
    codes = np.array([places[columns.as_text(name)] for name in labels.names], float)
    return codes[labels.values] + blanks, list(by_text.values())


def _run(model: PipelineModel, x: Any, is_query: bool) -> tuple[np.ndarray, ...]:
    """Return each row's embedding, prediction, confidence, and training and out-of-fold flags."""
    outputs = model.embed(x)
    if outputs.ndim != 2 or not len(outputs):
        raise ValueError(
            f"`explore` needs some rows, but their outputs have shape {outputs.shape}."
        )
    unknown = np.full(len(outputs), np.nan)
    is_training, is_held = np.zeros((2, len(outputs)), bool)
    if (predictor := model.predictor) is None:
        return outputs, unknown, unknown, is_training, is_held
    end = model.pipeline_steps().index(predictor) + 1
    scores = np.array(model.through_steps(x, end), np.float64)
    if not is_query and has_held_out_rows(model):
        numbers = model.training_row_numbers(x)
        assert numbers is not None
        held_out, is_training = model.held_out_predictions[numbers], numbers >= 0
        is_held = is_training & ~np.isnan(held_out[:, 0])
        scores[is_held] = held_out[is_held]
        if (places := model.held_out_embedding) is not None:  # which an earlier release lacks
            outputs = np.where(is_held[:, None], places[numbers], outputs)
    if predictor.learned_task == "classification":
        return outputs, 1.0 * scores.argmax(axis=1), scores.max(axis=1), is_training, is_held
    return outputs, scores[:, 0] if scores.shape[1] == 1 else unknown, unknown, is_training, is_held


def has_held_out_rows(model: PipelineModel) -> bool:
    found = model.held_out_predictions
    return found is not None and not np.isnan(found).all()

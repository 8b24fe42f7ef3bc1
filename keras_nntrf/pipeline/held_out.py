"""A model's held-out predictions and their score, and the layer that keeps them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from keras_nntrf.data import sampling
from keras_nntrf.data.relations import HELD_OUT
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.layers.base import Learned
from keras_nntrf.layers.frozen import RecordLayer, as_digits, from_digits
from keras_nntrf.layers.schema import Facts
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.validation import repeats
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.repeats import Repeats
from keras_nntrf.validation.scores import Scoring


class Judged(NamedTuple):
    """The rows that a whole chain has held out.

    Attributes:
        is_held: Which of the last step's rows they are.
        rows: With the weights that they would have among new rows.
        score: None if they are too few, or if most had no other row of their class to go by.
    """

    is_held: np.ndarray
    rows: Table
    predictions: np.ndarray
    score: float | None

    @classmethod
    def of(cls, chain: Sequence[FittedStep], has_class_weights: bool) -> "Judged":
        rows = chain[-1].rows
        is_held, found = np.zeros(len(rows), bool), np.empty((0, rows.y.width), np.float32)
        if _is_cross_fitted(chain):
            is_held, found = chain[-1].held_out_by_row()
            found, is_held = found[rows.weights[is_held] > 0], is_held & (rows.weights > 0)
        held, score = rows.take(is_held), None
        if len(held):
            are_enough = _are_enough(rows.without_weightless_rows(), held)
            weights = _restored_weights(rows, is_held, has_class_weights)
            held = held.replace(weights=weights, counts=held.repeats)
            if are_enough:
                score = Scoring.for_task(None, rows.y.task).of_predictions(held.y, found, weights)
        return cls(is_held, held, found, score)


class _Unsaved:
    """Keeps arrays out of sight of Keras, which tracks a layer's tuples."""

    held_out: HeldOut | None = None


@keras.saving.register_keras_serializable(package="keras_nntrf")
class HeldOutRecord(RecordLayer):
    """What a chain that ends in a predictor has found for the `num_rows` rows that it was given.

    The predictions are weights only in a model that holds its rows anyway, since they tell much
    about the rows' labels. Otherwise they last as long as this object.
    """

    def __init__(self, num_rows: int, **kwargs: Any) -> None:
        super().__init__(**{"name": "held_out", **kwargs})
        self.num_rows = num_rows
        self._unsaved = _Unsaved()

    @classmethod
    def of(cls, judged: Judged, num_rows: int, holds_rows: bool) -> Self:
        held, width = judged.rows, judged.rows.y.width
        held_out = HeldOut(held.row_numbers, judged.predictions.astype(np.float32))
        facts = Facts(held_out_score=judged.score)
        weights = {"adapted": np.ones(1)}
        record = cls(num_rows)
        if holds_rows:
            weights |= {"numbers": as_digits(held_out.row_numbers), "outputs": held_out.outputs}
        else:
            record._unsaved.held_out = held_out
        return record.install(record.as_fit(Learned(width, weights, facts), width, None))

    def predictions(self) -> np.ndarray | None:
        held_out, weights = self._unsaved.held_out, self.weight_values()
        if "outputs" in weights:
            held_out = HeldOut(from_digits(weights["numbers"]), weights["outputs"])
        if held_out is None:
            return None
        found = np.full((self.num_rows, self.schema.num_outputs), np.nan, np.float32)
        found[held_out.row_numbers] = held_out.outputs
        return found


def _is_cross_fitted(chain: Sequence[FittedStep]) -> bool:
    """Whether no step has learned from the rows that the last one has held out."""
    has_folds = all(step.held_out is not None for step in chain if step.learns_from_labels)
    return has_folds and not Repeats(chain[-1].rows.without_weightless_rows()).are_exhaustive


def _restored_weights(rows: Table, is_held: np.ndarray, has_class_weights: bool) -> np.ndarray:
    """Those of the held-out rows, among which a rare class may have more than its share."""
    is_meant = rows.weights > 0
    if rows.relations.sides is not None:
        is_meant &= (rows.relations.sides == HELD_OUT).any(axis=1)
    is_meant |= is_held
    rows, is_held = rows.take(is_meant), is_held[is_meant]
    if has_class_weights:
        rows = rows.without_class_weights()[0]
    return (rows.weights * sampling.restoring_shares(rows, is_held))[is_held]


def _are_enough(rows: Table, held: Table) -> bool:
    if len(Repeats(held).sizes) < repeats.SETTINGS.fewest_distinct:
        return False
    if not isinstance(rows.y, Classes):
        return True
    class_sizes = rows.take(np.unique(Repeats(rows).leaders)).class_sizes
    return bool(np.median(class_sizes[held.y.values]) > 1)

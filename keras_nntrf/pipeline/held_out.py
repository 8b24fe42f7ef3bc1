"""A model's held-out predictions and their score, and the layer that keeps them."""

from collections.abc import Sequence
from typing import Any, Self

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
    def of(
        cls, chain: Sequence[FittedStep], num_rows: int, has_class_weights: bool, holds_rows: bool
    ) -> Self:
        rows, width = chain[-1].rows, chain[-1].rows.y.width
        is_held, found = np.zeros(len(rows), bool), np.empty((0, width), np.float32)
        if _is_cross_fitted(chain):
            is_held, found = chain[-1].held_out_by_row()
            found, is_held = found[rows.weights[is_held] > 0], is_held & (rows.weights > 0)
        held_out = HeldOut(rows.row_numbers[is_held], found.astype(np.float32))
        facts = Facts(held_out_score=_score(rows, is_held, found, has_class_weights))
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


def _score(
    rows: Table, is_held: np.ndarray, predictions: np.ndarray, has_class_weights: bool
) -> float | None:
    """None if too few rows were held out, or if most had no other row of their class to go by."""
    is_meant = rows.weights > 0
    if rows.relations.sides is not None:
        is_meant &= (rows.relations.sides == HELD_OUT).any(axis=1)
    if not is_held.any() or not _are_enough(rows.without_weightless_rows(), rows.take(is_held)):
        return None
    is_meant |= is_held
    rows, is_held = rows.take(is_meant), is_held[is_meant]
    if has_class_weights:
        rows = rows.without_class_weights()[0]
    # A sample may have held out more of a rare class than its share.
    weights = rows.weights * sampling.restoring_shares(rows, is_held)
    scoring = Scoring.for_task(None, rows.y.task)
    return scoring.of_predictions(rows.y.take(is_held), predictions, weights[is_held])


def _are_enough(rows: Table, held: Table) -> bool:
    if len(Repeats(held).sizes) < repeats.SETTINGS.fewest_distinct:
        return False
    if not isinstance(rows.y, Classes):
        return True
    class_sizes = rows.take(np.unique(Repeats(rows).leaders)).class_sizes
    return bool(np.median(class_sizes[held.y.values]) > 1)

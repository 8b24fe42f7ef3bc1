"""A model's held-out predictions and their score, and the layer that keeps them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import pandas as pd
from pandas.util import hash_array

from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.data import sampling
from keras_nntrf.data.hashing import content_hashes
from keras_nntrf.data.relations import HELD_OUT
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import RecordLayer, as_digits, from_digits
from keras_nntrf.layers.schema import Facts
from keras_nntrf.methods.copy_correction import leaving_one_out
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.validation import equal_rows
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.equal_rows import EqualRows
from keras_nntrf.validation.scores import Scoring

_KEY_BITS = 44  # as many as `as_digits` keeps in float32


class HeldOutRows(NamedTuple):
    """The training rows that every step of a pipeline held out, with predictions and a score.

    Attributes:
        is_held: A mask over the last step's rows.
        rows: The held-out rows, with the weights that they would have among new rows.
        score: None if the rows are too few, or if most are alone in their class.
    """

    is_held: np.ndarray
    rows: Table
    predictions: np.ndarray
    score: float | None

    @classmethod
    def of(cls, chain: Sequence[FittedStep], has_class_weights: bool) -> "HeldOutRows":
        rows = chain[-1].rows
        is_held, found = np.zeros(len(rows), bool), np.empty((0, rows.y.width), np.float32)
        if is_cross_fitted(chain):
            is_held, found = chain[-1].held_out_by_row()
            found, is_held = found[rows.weights[is_held] > 0], is_held & (rows.weights > 0)
        held, score = rows.take(is_held), None
        if len(held):
            are_enough = _are_enough(rows.without_weightless_rows(), held)
            weights = _restored_weights(rows, is_held, has_class_weights)
            held = held.replace(weights=weights, counts=held.observations)
            if are_enough:
                score = Scoring.for_task(None, rows.y.task).of_predictions(held.y, found, weights)
        return cls(is_held, held, found, score)

    def as_new_rows_repeat(self, last: FittedStep) -> "HeldOutRows":
        """Replace duplicate rows' out-of-fold predictions by those that a new duplicate gets.

        The folds hold equal rows out together. But if those are separate observations, as in a
        table of few categories, new rows will repeat them, and get far better predictions.
        """
        rows = last.rows.without_weightless_rows()
        equal, has_weight = EqualRows(rows), last.rows.weights > 0
        if rows.relations.restrict_folds or not equal.are_observations:
            return self
        is_held, judged = self.is_held[has_weight], self
        found = np.tile(rows.y.mean(rows.weights), (len(rows), 1))
        found[is_held] = self.predictions
        if equal.are_exhaustive:
            is_held, judged = ~is_held, self._replace(is_held=has_weight, rows=rows)
        fitted, has_copies = found.copy(), equal.sizes[equal.sets] > 1
        fitted[has_copies] = last.transform(rows.take(has_copies)).x
        return judged._replace(predictions=leaving_one_out(rows, equal, found, fitted)[is_held])


class _Unsaved:
    """A holder that hides arrays from Keras, which tracks a layer's dicts."""

    by_row: dict[str, np.ndarray] | None = None


@keras.saving.register_keras_serializable(package="keras_nntrf")
class HeldOutRecord(RecordLayer):
    """A layer that stores a pipeline's out-of-fold predictions or embedding of its training rows.

    They reveal the rows' labels, so they are saved only in a model that holds its rows anyway.
    """

    def __init__(self, num_rows: int, **kwargs: Any) -> None:
        super().__init__(**{"name": "held_out", **kwargs})
        self.num_rows = num_rows
        self._unsaved = _Unsaved()

    def holding(
        self,
        found: HeldOut,
        are_saved: bool,
        score: float | None = None,
        keys: HeldOut | None = None,
    ) -> Self:
        """Store out-of-fold outputs, as saved weights if `are_saved`. `keys` has row hashes."""
        arrays = {"numbers": as_digits(found.row_numbers), "outputs": found.outputs}
        if keys is not None:
            arrays |= {"keys": as_digits(keys.outputs), "key_numbers": as_digits(keys.row_numbers)}
        weights, width = {"adapted": np.ones(1)}, found.outputs.shape[1]
        if are_saved:
            weights |= arrays
        else:
            self._unsaved.by_row = arrays
        return self.install(Fit(width, weights, Facts(held_out_score=score), width))

    def _arrays(self) -> dict[str, np.ndarray] | None:
        weights = self.weight_values()
        return weights if "outputs" in weights else self._unsaved.by_row

    def by_row(self) -> np.ndarray | None:
        """Return the out-of-fold outputs per training row, with NaN if no fold held it out."""
        if (known := self._arrays()) is None:
            return None
        found = np.full((self.num_rows, self.schema.num_outputs), np.nan, np.float32)
        found[from_digits(known["numbers"])] = known["outputs"]
        return found

    def row_numbers(self, keys: np.ndarray) -> np.ndarray | None:
        """Look up the training row number for each row hash in `keys`, with -1 for a new row."""
        if (known := self._arrays()) is None:
            return None
        stored, firsts = np.unique(from_digits(known["keys"]), return_index=True)
        places = pd.Index(stored).get_indexer(keys)
        return np.where(places < 0, -1, from_digits(known["key_numbers"])[firsts[places]])


def row_keys(inputs: Any) -> np.ndarray:
    """Hash each row of a matrix, or of an encoder's `input_arrays`."""
    hashes = np.zeros(1, np.uint64)
    for part in inputs.values() if isinstance(inputs, dict) else [inputs]:
        if part.dtype.kind == "f":
            own = np.concatenate([content_hashes(part[rows], 0) for rows in chunks_of(part)])
        else:
            own = hash_array(part.ravel())
        hashes = hash_array(hashes) + own
    return (hashes >> np.uint64(64 - _KEY_BITS)).astype(np.int64)


def is_cross_fitted(chain: Sequence[FittedStep]) -> bool:
    """Tell whether a pipeline's held-out predictions come from steps that never saw those rows."""
    has_folds = all(step.held_out is not None for step in chain if step.learns_from_labels)
    return has_folds and not EqualRows(chain[-1].rows.without_weightless_rows()).are_exhaustive


def _restored_weights(rows: Table, is_held: np.ndarray, has_class_weights: bool) -> np.ndarray:
    """Reweight the held-out rows to the true class shares, as rare classes are oversampled."""
    is_meant = rows.weights > 0
    if rows.relations.sides is not None:
        is_meant &= (rows.relations.sides == HELD_OUT).any(axis=1)
    is_meant |= is_held
    rows, is_held = rows.take(is_meant), is_held[is_meant]
    if has_class_weights:
        rows = rows.without_class_weights()[0]
    return (rows.weights * sampling.restoring_shares(rows, is_held))[is_held]


def _are_enough(rows: Table, held: Table) -> bool:
    if len(EqualRows(held).sizes) < equal_rows.SETTINGS.fewest_distinct:
        return False
    if not isinstance(rows.y, Classes):
        return True
    class_sizes = rows.take(np.unique(EqualRows(rows).leaders)).class_sizes
    return bool(np.median(class_sizes[held.y.values]) > 1)

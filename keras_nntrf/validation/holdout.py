"""One set of held-out rows, for a method that is too costly to fit on several folds."""

import numpy as np

from keras_nntrf.data import sampling
from keras_nntrf.data.hashing import input_keys
from keras_nntrf.data.relations import TRAINING
from keras_nntrf.data.table import Table
from keras_nntrf.validation.inner_folds import InnerFolds

_NUM_FOLDS, _NUM_FOLDS_OF_MANY, _MANY_ROWS = 5, 10, 20_000
_SHARE, _FEWEST, _MOST = 0.05, 1000, 4000


class Holdout:
    """The last fold of a sample, or as much of it as is needed to judge a fit.

    That is a twentieth of the rows, but from 1,000 to 4,000 of them, with more of a rare class. The
    rest of the fold goes back to the training rows, as far as it is not related to the others.

    Attributes:
        folds: With that single fold.
        train, held: Its two sides.
    """

    def __init__(self, sample: Table, share: float = _SHARE) -> None:
        relations, sides = sample.relations, sample.relations.sides
        num_folds = _NUM_FOLDS if len(sample) < _MANY_ROWS else _NUM_FOLDS_OF_MANY
        num_folds = relations.num_folds or (num_folds if sides is None else sides.shape[1])
        share = 1 if num_folds == 1 else share  # such rows have been set aside for this
        wanted = int(np.clip(share * len(sample), _FEWEST, _MOST))
        wanted = sampling.rows_for_scores(wanted, sample.y.width)
        folds = InnerFolds(sample, num_folds, most_judged=wanted * num_folds)
        folds.require_some()
        self.folds = folds.merged([slice(-1, None)])
        self.train, self.held = self.folds.sides(0)

    def unrelated(self, table: Table) -> Table:
        """The rows of another sample of the same data that may be trained on."""
        if self.folds.repeats.are_exhaustive:
            return table
        relations = table.relations
        is_free = ~np.isin(
            input_keys(table), input_keys(self.folds.sample.take(self.folds.held_positions))
        )
        if relations.groups is not None and self.held.relations.groups is not None:
            is_free &= ~np.isin(relations.groups, self.held.relations.groups)
        if relations.sides is not None:
            is_free &= relations.sides[:, -1] == TRAINING
        rows, inputs = table.take(is_free), self.train.fold_inputs
        return rows.replace(x=inputs.of(rows.row_numbers), fold_inputs=inputs) if inputs else rows

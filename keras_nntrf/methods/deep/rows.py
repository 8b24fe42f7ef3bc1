"""The split of any number of rows into held-out rows and pools of rows to train on.

A pool is a sample of distinct rows that fits in memory. Usually one pool holds all the rows.
Otherwise a new one is drawn now and then, in a pass over the data. So the order of the rows does
not matter, and memory does not grow with their number.
"""

import math
from typing import Any

import numpy as np

from keras_nntrf.data import sampling
from keras_nntrf.data.hashing import input_keys
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.reading import read_validation
from keras_nntrf.data.relations import TRAINING
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.methods.deep.batches import Pool
from keras_nntrf.methods.deep.settings import DeepSettings, Run
from keras_nntrf.validation.inner_folds import InnerFolds


class TrainingRows:
    """The training and held-out rows of a `DeepMetricLayer`, with numeric targets standardised.

    Attributes:
        sample: All rows or a pool's worth of them, with their own targets. Workers share it.
        holdout: The split of that sample. None if the user's `validation_data` is all it needs.
        train, train_positions: The rows of the sample that may be trained on, and their indices.
        folds: One fold, whose held-out rows validate the training.
        num_rows: How many rows there are to train on.
    """

    def __init__(self, rows: Rows, settings: DeepSettings, options: FitOptions, seed: int) -> None:
        self._rows, self._settings, self._seed = rows, settings, seed
        self._pool_size = shared_size = self._rows_in(None)
        if rows.team.size > 1:
            shared_size = self._rows_in(DeepSettings.max_shared_bytes)
        self.sample = sampling.sample_rows(rows, shared_size, seed, keep_shares=True)
        self.train = sample = self._standardized(self.sample)

        self.holdout, self.train_positions = None, np.arange(len(sample))
        # A later layer needs held-out rows of its own, even if the user has given some.
        if options.validation_data is None or options.hold_out:
            self.holdout = self.folds = InnerFolds.single(sample)
            self.train = self.folds.sides(0)[0]
            self.train_positions = self.folds.splits[0][0]
        if options.validation_data is not None:
            self.folds = InnerFolds.all_held_out(self._given_rows(options.validation_data))

        self._is_whole = rows.summary.num_rows <= max(shared_size, sample.observations.sum())
        self.num_rows = len(self.train) if self._is_whole else rows.summary.num_rows
        self._pools: dict[int, Pool] = {}

    def _rows_in(self, num_bytes: float | None) -> int:
        """Return how many training rows to hold at once, within the budget and `num_bytes`."""
        rows, most = self._rows, self._settings.max_pool_rows
        if not isinstance(rows, Stream):
            return most
        allowed = min(rows.shard.budget / DeepSettings.copies_of_pool, num_bytes or math.inf)
        return int(np.clip(sampling.rows_that_fit(rows, allowed), DeepSettings.min_pool_rows, most))

    def _standardized(self, table: Table) -> Table:
        if not isinstance(table.y, Numbers):
            return table
        assert self._rows.summary.targets is not None
        units = Scaling.from_moments(self._rows.summary.targets)
        return table.replace(targets=Numbers(units.apply(table.y.values)))

    def _given_rows(self, validation_data: Any) -> Table:
        prototype = self._rows.prototype
        rows = read_validation(validation_data, prototype, "are left out of `val_loss`")
        if isinstance(prototype.y, Classes):
            rows = rows.take(rows.y.values < prototype.y.width).with_classes(prototype.y.classes)
        return self._standardized(rows.without_weightless_rows())

    def pool(self, epoch: int, run: Run) -> Pool:
        rows_per_epoch = run.epoch_length * run.batch_size
        epochs_per_pool = math.ceil(DeepSettings.uses_of_pool * self._pool_size / rows_per_epoch)
        number = 0 if self._is_whole else epoch // epochs_per_pool
        if number not in self._pools:
            self._pools.clear()
            # An error in one worker's data is raised on all, so that none is left waiting.
            run.team.gather(lambda: self._draw_pool(number))
        return self._pools[number]

    def _draw_pool(self, number: int) -> None:
        table = self.train
        if not self._is_whole and (number > 0 or self._rows.team.size > 1):
            own, seed = self._rows.of_this_worker(), self._seed + number
            drawn = sampling.sample_rows(own, self._pool_size, seed, keep_shares=True)
            drawn = self._without_held_out(drawn)
            if len(drawn):
                table = self._standardized(drawn)
                table = table if self._rows.team.size == 1 else self._with_shared_rows(table)
        self._pools[number] = Pool(table, self._settings)

    def _without_held_out(self, table: Table) -> Table:
        """Drop from a new training sample the rows that are held out, or related to those."""
        if self.holdout is None or self.holdout.equal_rows.are_exhaustive:
            return table
        relations, held = table.relations, self.holdout.sample.take(self.holdout.held_positions)
        is_free = ~np.isin(input_keys(table), input_keys(held))
        if relations.groups is not None and held.relations.groups is not None:
            is_free &= ~np.isin(relations.groups, held.relations.groups)
        if relations.sides is not None:
            is_free &= relations.sides[:, -1] == TRAINING
        rows, inputs = table.take(is_free), self.train.fold_inputs
        return rows.replace(x=inputs.of(rows.row_numbers), fold_inputs=inputs) if inputs else rows

    def _with_shared_rows(self, own: Table) -> Table:
        """Add the rows that all workers share to one worker's own, and restore the class shares."""
        both = sampling.joined([own, self.train])
        strata, width = both.y.strata(), both.y.width
        wanted = np.bincount(self.train.y.strata(), self.train.weights, width)
        factors = wanted[strata] / np.bincount(strata, both.weights)[strata]
        return both.replace(weights=both.weights * factors).without_weightless_rows()

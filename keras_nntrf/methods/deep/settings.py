"""The constants of `DeepMetricLayer`'s method, and the choice of its `"auto"` settings."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from keras_nntrf.backend.distribute import Team

_SMALLEST_BLOCK = 64


class Schedule(NamedTuple):
    """The training settings that a user can choose. Each is a number or `"auto"`."""

    iterations: int | str
    batch_size: int | str
    learning_rate: float | str
    dropout: float | str


@dataclasses.dataclass(frozen=True)
class DeepSettings:
    """The constants of `DeepMetricLayer`'s method.

    Attributes:
        num_cosines: How many cosines each numeric column gives.
        max_columns_with_cosines: Wider tables get none, since they would cost more than they earn.
        lowest_frequency, highest_frequency: The bounds of the starting frequencies, per
            interquartile range. Few rows get less than the highest, since they would overfit.
        spike_frequency_factor: The factor on the frequencies of a column that is mostly one value,
            whose standard deviation says little about the detail in its other values.
        binary_gain: Binary columns vary little, so their starting weights are this much larger.
        weight_decay, beta_2: The settings of AdamW.
        warmup_share: The share of the iterations in which the learning rate rises.
        num_epochs: How often the held-out rows are scored, and callbacks are called.
        patience: Training ends after this many epochs in a row that are clearly below the best.
        block_size: The rows in a block, which predict each other. A batch has up to 8 blocks.
        classmates: Rows of a class are drawn this many at a time.
        least_class_share: The share of a batch that a rare class gets.
        neighborhood_rows: For numeric targets, each block is a neighbourhood among this many rows.
        fewest_outputs_for_neighborhoods: Fewer outputs have no room for fine structure, and would
            lose their overall order by it. Their blocks are drawn at random.
        max_rows_with_dropout: With more rows than this, a table with cosines gets no dropout.
        max_pool_rows: The most rows that batches are drawn from at one time.
        least_significance: The z-score by which held-out predictions must beat chance.
        rows_for_importances: The rows that give the importances, or else principal components.
        neighbors_for_score: The neighbours whose votes give `held_out_score`.
        min_pool_rows: The fewest rows in a pool, whatever the memory budget.
        max_shared_bytes: The size of the sample that workers send each other.
        copies_of_pool: How many pools are in memory while the next one is drawn.
        uses_of_pool: How often a pool's row is drawn, on average, before the next pool.
        clear_loss: The standard errors by which an epoch is clearly below the best.
        exploded: Outputs this far apart let only the nearest row vote, so nothing is learned.
        num_voters, num_neighbors: The training rows that predict the held-out ones after an epoch,
            and how many vote on each.
    """

    num_cosines: int = 8
    max_columns_with_cosines: int = 200
    lowest_frequency: float = 0.4
    highest_frequency: float = 7.0
    spike_frequency_factor: float = 8.0
    binary_gain: float = 4.0
    weight_decay: float = 0.1
    beta_2: float = 0.99
    warmup_share: float = 0.15
    num_epochs: int = 20
    patience: int = 5
    block_size: int = 256
    classmates: int = 4
    least_class_share: float = 0.03
    neighborhood_rows: int = 2**15
    fewest_outputs_for_neighborhoods: int = 4
    max_rows_with_dropout: int = 20_000
    max_pool_rows: int = 2**18
    least_significance: float = 3.0

    rows_for_importances: int = 2000
    neighbors_for_score: int = 15

    min_pool_rows: int = 4096
    max_shared_bytes: int = 2**22
    copies_of_pool: int = 4
    uses_of_pool: int = 2

    clear_loss: float = 2
    exploded: float = 1e3
    num_voters: int = 4096
    num_neighbors: int = 64

    def cosines_per_column(self, num_features: int) -> int:
        return self.num_cosines if num_features <= self.max_columns_with_cosines else 0

    def frequencies(self, num_rows: int, task: str) -> np.ndarray:
        """Return cosine features' initial frequencies: lower for regression, which overfits."""
        highest = np.sqrt(num_rows) / (90 if task == "regression" else 45)
        highest = np.clip(highest, 4 * self.lowest_frequency, self.highest_frequency)
        return np.geomspace(self.lowest_frequency, highest, self.num_cosines)

    def hidden_size(self, num_features: int) -> int:
        return int(np.clip(32 * num_features, 64, 256))

    def schedule(
        self, given: Schedule, num_rows: int, is_binary: np.ndarray, task: str
    ) -> Schedule:
        """Choose any `"auto"` iterations, batch size, learning rate and dropout for the data."""
        iterations = np.clip(min(11 * np.sqrt(num_rows), 1200 + num_rows / 150), 100, 20_000)
        has_few_rows = num_rows <= self.max_rows_with_dropout
        batch_size, rate, dropout = 512, 0.02, 0.2 if has_few_rows else 0.0
        if len(is_binary) > self.max_columns_with_cosines:
            iterations, rate, dropout = 1.4 * iterations, 0.006, max(dropout, 0.1)
        elif is_binary.mean() > 0.5 and not has_few_rows:
            batch_size = 1024  # rules over several categories are lost in a small batch's noise
        if task == "regression":  # noise would hide the small distances in a neighbourhood
            rate, dropout = min(rate, 0.01), 0.0
        auto = Schedule(int(iterations), int(np.clip(num_rows, 8, batch_size)), rate, dropout)
        return auto._replace(**{k: v for k, v in given._asdict().items() if v != "auto"})


@dataclasses.dataclass(frozen=True)
class Run:
    """The fixed settings of one training of a `DeepMetricLayer`, with every `"auto"` resolved."""

    schedule: Schedule
    settings: DeepSettings
    task: str
    size: int
    keeps_sparse: bool
    team: Team
    seed: int

    @property
    def epoch_length(self) -> int:
        return math.ceil(int(self.schedule.iterations) / self.settings.num_epochs)

    @property
    def num_epochs(self) -> int:
        return math.ceil(int(self.schedule.iterations) / self.epoch_length)

    @property
    def num_steps(self) -> int:
        """The number of optimiser steps, rounded up to whole epochs."""
        return self.num_epochs * self.epoch_length

    @property
    def blocks_per_replica(self) -> int:
        batch_size = int(self.schedule.batch_size)
        wanted = int(np.clip(batch_size // self.settings.block_size, 2, 8))
        wanted = min(wanted, batch_size // _SMALLEST_BLOCK)
        return max(wanted // self.team.num_replicas, 1)

    @property
    def num_blocks(self) -> int:
        return self.blocks_per_replica * self.team.num_replicas

    @property
    def batch_size(self) -> int:
        """The batch size, rounded up so that a batch splits into `num_blocks` equal parts."""
        return self.num_blocks * math.ceil(int(self.schedule.batch_size) / self.num_blocks)

    @property
    def has_neighborhoods(self) -> bool:
        has_room = self.size >= self.settings.fewest_outputs_for_neighborhoods
        return self.task == "regression" and has_room

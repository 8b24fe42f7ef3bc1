"""The constants of the method behind `DeepMetricLayer`, and how `"auto"` follows from the data."""

import dataclasses
from typing import NamedTuple

import numpy as np


class Schedule(NamedTuple):
    """What a user can set of a training. Each is a number or `"auto"`."""

    iterations: int | str
    batch_size: int | str
    learning_rate: float | str
    dropout: float | str


@dataclasses.dataclass(frozen=True)
class DeepSettings:
    num_cosines: int = 8
    max_columns_with_cosines: int = 200
    frequency_scale: float = 2.0
    weight_decay: float = 0.01
    warmup_share: float = 0.15
    num_epochs: int = 20
    patience: int = 5
    classmates: int = 4
    least_class_share: float = 0.03
    max_pool_rows: int = 2**19
    least_significance: float = 3.0
    beta_2: float = 0.99

    def cosines_per_column(self, num_features: int) -> int:
        return self.num_cosines if num_features <= self.max_columns_with_cosines else 0

    def hidden_size(self, num_features: int) -> int:
        return 128 if self.cosines_per_column(num_features) else 256

    def schedule(self, given: Schedule, num_rows: int, num_features: int) -> Schedule:
        is_narrow = self.cosines_per_column(num_features) > 0
        auto = Schedule(
            int(np.clip(6 * np.sqrt(num_rows), 100, 20_000)),
            min(1024, num_rows),
            0.02 if is_narrow else 0.003,
            0.0,
        )
        return Schedule(*(a if g == "auto" else g for g, a in zip(given, auto, strict=True)))

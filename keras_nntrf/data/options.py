"""The options of a fit, apart from the rows to learn from."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_nntrf.data import checks
from keras_nntrf.data.backup import Backup
from keras_nntrf.data.table import Table


class Guide(NamedTuple):
    """An earlier fitted embedding, with its classes and size, to which a new one is aligned."""

    outputs: Callable[[Table], np.ndarray]
    classes: Sequence[Any] | None
    size: int


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The options of a layer's fit, apart from its training rows. Unused ones are ignored.

    Attributes:
        memory_budget: The size above which a table that is in memory is streamed.
        unlabeled: More rows for a reducer, which have no targets.
        align_to: The earlier layout that a reducer is to keep.
        hold_out: Whether to hold rows out even if there is `validation_data`, as a pipeline needs.
        is_quick: Whether to give up some accuracy for a much shorter fit.
        output_layer: The kernel and the bias from which a network's output layer is to start.
    """

    verbose: Any = 0
    callbacks: Sequence[keras.callbacks.Callback] | None = None
    backup: Backup = dataclasses.field(default_factory=Backup)
    validation_data: Any = None
    memory_budget: int | None = None
    unlabeled: Any = None
    align_to: Guide | None = None
    hold_out: bool = False
    is_quick: bool = False
    output_layer: tuple[np.ndarray, np.ndarray] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "verbose", checks.verbosity(self.verbose))
        callbacks = keras.tree.flatten(self.callbacks)
        if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks):
            raise ValueError(
                "`BackupAndRestore` cannot resume this training: it saves neither the solver's "
                "history nor the other restarts. Pass `backup_dir` instead."
            )

    def replace(self, **changes: Any) -> "FitOptions":
        return dataclasses.replace(self, **changes)

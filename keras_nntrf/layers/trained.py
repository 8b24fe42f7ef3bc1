"""The base of the layers that train a network."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from keras_nntrf import settings
from keras_nntrf.backend.team import scope_of
from keras_nntrf.data.streaming.reading import read_rows
from keras_nntrf.layers.base import FrozenLayer
from keras_nntrf.method.decay import Use
from keras_nntrf.method.network import LayerWeights
from keras_nntrf.method.problem import Problem
from keras_nntrf.method.training import Training, TrainingSettings
from keras_nntrf.observers.backup import backing_up
from keras_nntrf.observers.callbacks import check_callbacks
from keras_nntrf.observers.watching import Watching, report
from keras_nntrf.training.result import TrainingResult, result_from_json, result_to_json


class TrainedLayer(FrozenLayer):
    """A frozen layer whose `adapt` trains with restarts."""

    _read: Any = staticmethod(read_rows)

    def __init__(
        self, iterations: int, restarts: int, decay: float | str, seed: int | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        given = TrainingSettings.checked(iterations, restarts, decay, seed)
        self.iterations, self.restarts = given.iterations, given.restarts
        self.decay, self.seed = given.decay, given.seed

    def _training_settings(self) -> TrainingSettings:
        return TrainingSettings.checked(self.iterations, self.restarts, self.decay, self.seed)

    def _train(
        self, problem: Problem, watching: Watching, use: Use = Use.PREDICTION
    ) -> tuple[list[LayerWeights], dict[str, Any]]:
        """The best restart's weights, and the metadata to keep."""
        with watching.job(problem, self._training_settings(), use) as (given, train):
            training = Training.with_restarts(problem, given)
            train(training, given.iterations)
            return training.layers(), self._record(training)

    @staticmethod
    def _record(training: Training) -> dict[str, Any]:
        return {"training": result_to_json(report(training))}

    def adapt(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        steps: int | None = None,
        verbose: int | str = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        memory_budget: int | None = None,
        backup_dir: str | os.PathLike[str] | None = None,
        validation_data: Any = None,
    ) -> None:
        """Train the network afresh. If this fails, the layer stays as it was.

        Args:
            x: Rows of numbers, with NaN for gaps: an array, list, tensor, DataFrame or dict of
                columns. Or a `tf.data.Dataset` or `PyDataset` of `(x, y)` or `(x, y, weight)`.
            y: Classes (text, booleans, integers, one-hot rows), several labels as rows of 0 and 1,
                or numeric targets.
            sample_weight: A weight per row. A weight of 2 counts as the row given twice.
            class_weight: A dict from label to weight, or `"balanced"`.
            steps: The number of elements to read from a dataset. Needed if it is endless.
            verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.
            callbacks: Keras callbacks. An iteration is their epoch, and their model holds the
                best restart so far.
            memory_budget: The most bytes of data to keep. Larger data is streamed, or refused
                by a layer that must hold its rows. The default is 2 GiB.
            backup_dir: A folder to save the training in as it goes. If it is killed, the same
                call resumes it. The backup is deleted at the end.
            validation_data: `(x, y)`, `(x, y, weight)` or a dataset that fits in memory. Its loss
                is the `val_loss` of callbacks, of the progress bar and of `plots.losses`.
        """
        check_callbacks(callbacks)
        with scope_of(self.strategy), backing_up(backup_dir) as backup:
            self._adapt(
                x,
                y,
                Watching(settings.verbosity(verbose), callbacks, backup, validation_data),
                sample_weight=sample_weight,
                class_weight=class_weight,
                steps=steps,
                memory_budget=memory_budget,
            )

    @property
    def training_result(self) -> TrainingResult | None:
        """The record of the latest `adapt`. None if the weights did not come from one."""
        saved = self.schema.metadata.get("training") if self.is_adapted() else None
        return None if saved is None else result_from_json(saved)

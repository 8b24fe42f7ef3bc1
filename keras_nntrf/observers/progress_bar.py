"""The progress bar of a job."""

import keras

from keras_nntrf.method.training import Training
from keras_nntrf.observers.observer import Observer, logs


class ProgressBar(Observer):
    """It is full only once the job is done."""

    def __init__(self, epochs: int, verbose: int) -> None:
        self._bar = keras.utils.Progbar(
            epochs, verbose=verbose, stateful_metrics=["loss", "val_loss"], unit_name="iteration"
        )
        self._done, self._values = 0, [("loss", 0.0)]

    def after_step(self, training: Training, epoch: int) -> None:
        self._done, self._values = epoch + 1, list(logs(training).items())
        self._bar.update(min(self._done, self._bar.target - 1), self._values)

    def after_job(self) -> None:
        self._bar.target = max(self._done, 1)  # the runs may have ended early
        self._bar.update(self._bar.target, self._values)

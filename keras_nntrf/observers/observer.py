"""What a backup, the callbacks and the progress bar have in common."""

from keras_nntrf.method.training import Training


def logs(training: Training) -> dict[str, float]:
    """The latest losses, under Keras's names."""
    latest = {"loss": training.ranked()[0].loss}
    if training.validation_curve:
        latest["val_loss"] = training.validation_curve[-1]
    return latest


class Observer:
    """Is shown the trainings of one job, one after the other, as they advance in steps.

    An `epoch` counts the iterations of the whole job, from 0.
    """

    def before_training(self, training: Training) -> None:
        pass

    def before_step(self, epoch: int) -> None:
        pass

    def after_step(self, training: Training, epoch: int) -> None:
        """`epoch` is the last one that any run has completed."""

    def after_last_training(self) -> None:
        """Called before its outcome is used, if the job is known to need no further one."""

    def after_job(self) -> None:
        """Called only if the job has succeeded."""

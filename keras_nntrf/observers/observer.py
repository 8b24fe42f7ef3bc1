"""What a backup, the callbacks and the progress bar have in common."""

from keras_nntrf.method.training import Training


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

    def after_job(self) -> None:
        """Called only if the job has succeeded."""

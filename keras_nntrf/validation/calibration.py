"""Telling a real difference between two predictors from the luck of the held-out rows."""

from typing import NamedTuple

import numpy as np

from keras_nntrf.data.moments import Moments
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.targets import Classes, Numbers, Targets


class Gain(NamedTuple):
    """By how much one set of losses is lower than another on the same rows, on average."""

    mean: float
    standard_error: float

    @classmethod
    def of(cls, losses: np.ndarray, over: np.ndarray, row_weights: np.ndarray) -> "Gain":
        shares, gains = row_weights / row_weights.sum(), over - losses
        mean = float(shares @ gains)
        return cls(mean, float(np.linalg.norm(shares * (gains - mean))))

    def exceeds(self, standard_errors: float) -> bool:
        return self.mean > standard_errors * self.standard_error


def comparable(targets: Targets, row_weights: np.ndarray) -> Targets:
    """Numbers standardised, so that each target counts the same. Other kinds stay as they are."""
    if not isinstance(targets, Numbers):
        return targets
    scaling = Scaling.from_moments(Moments.of(targets.values, row_weights))
    return Numbers(scaling.apply(targets.values))


def squared_errors(targets: Targets, predictions: np.ndarray) -> np.ndarray:
    """For each row. With classes, this is the Brier score."""
    return ((predictions - targets.matrix()) ** 2).sum(axis=1)


def mistakes(targets: Targets, predictions: np.ndarray) -> np.ndarray:
    """For each row, whether its class is wrong, or else its mean squared error."""
    if isinstance(targets, Classes):
        return (predictions.argmax(axis=1) != targets.values).astype(float)
    return squared_errors(targets, predictions) / targets.width

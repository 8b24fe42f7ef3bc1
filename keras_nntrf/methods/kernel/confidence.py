"""How far to believe the scores, as judged on held-out rows."""

import numpy as np
import scipy.optimize
import scipy.special

from keras_nntrf.methods.kernel.ridge import Examples

# In standard errors. Choosing among many fits lifts pure chance to about the first of these.
_NO_TRUST, _FULL_TRUST = 3.0, 4.5
_OVERLAPPING, _APART = 0.7, 0.9  # in R²


def calibrate(held_out: np.ndarray, given: Examples) -> tuple[float, np.ndarray]:
    """Platt's scaling: the slope and shifts that give a softmax of the scores the least log loss.

    The shifts are the classes' log shares times one factor, so that rare classes cannot overfit.
    """
    num_rows, num_classes = held_out.shape
    # A little doubt about every label keeps the slope finite on classes that do not overlap.
    truth = (given.targets * num_rows + 1 / num_classes) / (num_rows + 1)
    prior = np.log(np.average(truth, axis=0, weights=given.weights))

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(point[0] * held_out + point[1] * prior, axis=1)
        misses = (np.exp(logs) - truth) * given.weights[:, None]
        gradient = np.array([(misses * held_out).sum(), misses.sum(axis=0) @ prior])
        return -given.weights @ (truth * logs).sum(axis=1), gradient

    slope, factor = scipy.optimize.minimize(
        loss_and_gradient, [5, 0.5], jac=True, bounds=[(0, 100), (0, 1)]
    ).x
    return slope, factor * prior


def evidence(held_out: np.ndarray, given: Examples) -> float:
    """The covariance of held-out scores and targets, in standard errors of shuffled targets."""
    shares = given.weights / given.weights.sum()
    scores, targets = held_out - shares @ held_out, given.targets - shares @ given.targets
    target_covariance = (targets.T * shares) @ targets
    variance = shares**2 @ ((scores @ target_covariance) * scores).sum(axis=1)
    return float(shares @ (scores * targets).sum(axis=1) / np.sqrt(variance + 1e-30))


def trust(held_out: np.ndarray, given: Examples) -> float:
    """0 if chance could explain the held-out scores, and up to 1 as it could not."""
    return float(np.interp(evidence(held_out, given), [_NO_TRUST, _FULL_TRUST], [0, 1]))


def separation(held_out: np.ndarray, given: Examples) -> float:
    """0 for classes that overlap, and up to 1 as the held-out scores explain nearly all of them."""
    mean = np.average(given.targets, axis=0, weights=given.weights)
    left, total = (given.weights @ ((given.targets - p) ** 2).sum(axis=1) for p in (held_out, mean))
    return float(np.interp(1 - left / (total + 1e-30), [_OVERLAPPING, _APART], [0, 1]))

"""How far to believe a predictor's scores, as judged on rows that it did not train on.

Each function takes the out-of-fold scores of a table whose targets have a column per score.
"""

import numpy as np
import scipy.optimize
import scipy.special

from keras_nntrf.data.table import Table
from keras_nntrf.validation import scores


def platt_scaling(held_out: np.ndarray, rows: Table) -> tuple[float, np.ndarray]:
    """The slope and shifts that give a softmax of class scores the least log loss, after Platt.

    The shifts are the classes' log shares times one factor, so that rare classes cannot overfit.
    """
    num_rows, num_classes = held_out.shape
    # A little doubt about every label keeps the slope finite on classes that do not overlap.
    truth = (rows.y.values * num_rows + 1 / num_classes) / (num_rows + 1)
    prior = np.log(np.average(truth, axis=0, weights=rows.weights))

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(point[0] * held_out + point[1] * prior, axis=1)
        errors = (np.exp(logs) - truth) * rows.weights[:, None]
        gradient = np.array([(errors * held_out).sum(), errors.sum(axis=0) @ prior])
        return -rows.weights @ (truth * logs).sum(axis=1), gradient

    slope, factor = scipy.optimize.minimize(
        loss_and_gradient, [5, 0.5], jac=True, bounds=[(0, 100), (0, 1)]
    ).x
    return slope, factor * prior


def significance(held_out: np.ndarray, rows: Table) -> float:
    """The covariance of the scores and the targets, in standard errors of shuffled targets."""
    shares = rows.weights / rows.weights.sum()
    found, targets = held_out - shares @ held_out, rows.y.values - shares @ rows.y.values
    target_covariance = (targets.T * shares) @ targets
    variance = shares**2 @ ((found @ target_covariance) * found).sum(axis=1)
    return float(shares @ (found * targets).sum(axis=1) / np.sqrt(variance + 1e-30))


def explained_share(held_out: np.ndarray, rows: Table) -> float:
    """The share of the targets' total variance that the scores explain."""
    mean = np.average(rows.y.values, axis=0, weights=rows.weights)
    left, total = (rows.weights @ scores.squared_errors(rows.y, p) for p in (held_out, mean))
    return float(1 - left / (total + 1e-30))

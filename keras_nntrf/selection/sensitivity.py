"""How much worse a trained three-layer network predicts without each input."""

import numpy as np
import scipy.special

from keras_nntrf.data.targets import Targets
from keras_nntrf.training.network import Dense, probabilities

# Added to both errors, so that a full error of zero gives finite ratios.
_ERROR_FLOOR = 1e-3


def verification_rows(targets: Targets, share: float, generator: np.random.Generator) -> np.ndarray:
    """A random mask of that share of each class, which leaves each a row to train on."""
    count = len(targets.values)
    labels = np.zeros(count, int) if targets.classes is None else targets.values
    held = np.zeros(count, bool)
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        held[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
    if not held.any():
        raise ValueError(f"{count} rows are too few to hold {share:.0%} out for verification.")
    return held


def error_ratios(
    layers: list[Dense],
    x: np.ndarray,
    targets: Targets,
    weights: np.ndarray,
    groups: np.ndarray,
) -> np.ndarray:
    """For each group of columns, the root mean square error without it, over that with all.

    `x` and numeric targets are standardised, so an unavailable column is zero.
    """
    (kernel, bias), (out_kernel, out_bias) = layers
    truth, full = targets.matrix(), x @ kernel + bias

    def error(z: np.ndarray) -> float:
        outputs = scipy.special.expit(z) @ out_kernel + out_bias
        misses = (outputs if targets.classes is None else probabilities(outputs)) - truth
        return _ERROR_FLOOR + float(np.sqrt(np.average((misses**2).sum(axis=1), weights=weights)))

    members = (np.flatnonzero(groups == group) for group in range(groups.max() + 1))
    errors = [error(full - x[:, own] @ kernel[own]) for own in members]
    return np.array(errors) / error(full)

"""How much worse a trained three-layer network predicts without each input."""

import numpy as np
import scipy.special

from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Targets
from keras_nntrf.method import losses
from keras_nntrf.method.network import LayerWeights, forward
from keras_nntrf.method.problem import Problem

# Added to both errors, so that a full error of zero gives finite ratios.
_ERROR_FLOOR = 1e-3


def verification_rows(targets: Targets, share: float, generator: np.random.Generator) -> np.ndarray:
    """A random mask of that share of each class, which leaves each a row to train on."""
    count = len(targets.values)
    labels = targets.strata()
    held = np.zeros(count, bool)
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        held[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
    if not held.any():
        raise ValueError(f"{count} rows are too few to hold {share:.0%} out for verification.")
    return held


def error_ratios(
    problem: Problem, layers: list[LayerWeights], table: Table, groups: np.ndarray
) -> np.ndarray:
    """For each group of columns, the root mean square error without it, over that with all."""
    x, kernel = problem.scaling.apply(table.x), layers[0].kernel  # an unavailable column is zero
    truth = (
        table.y.matrix() if problem.units.outputs is None else problem.units.wanted_outputs(table)
    )
    full = forward(layers[:1], ["linear"], x)

    def error(sums: np.ndarray) -> float:
        outputs = forward(layers[1:], ["linear"], scipy.special.expit(sums))
        squares = ((losses.predictions(problem.network.loss, outputs) - truth) ** 2).sum(axis=1)
        return _ERROR_FLOOR + float(np.sqrt(np.average(squares, weights=table.weights)))

    members = (np.flatnonzero(groups == group) for group in range(groups.max() + 1))
    errors = [error(full - x[:, own] @ kernel[own]) for own in members]
    return np.array(errors) / error(full)

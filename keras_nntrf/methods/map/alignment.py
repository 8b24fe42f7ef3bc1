"""Alignment of a newly fitted reducer's outputs with the layout of an earlier one.

Every reducer's outputs are linear in its last features: its columns, its predictions or its last
hidden layer. So a new fit can be moved onto the earlier layout without training again.

1. The outputs are turned, scaled and shifted onto the earlier ones (Procrustes analysis).
2. Each new class is given a free place near where that has put it.
3. A ridge regression on the last features finds the correction that takes out the rest.
4. As little of that correction is used as keeps the rows in place, and less if it costs accuracy.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from keras_nntrf.backend.warning import warn
from keras_nntrf.data.options import Guide
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.methods.ridge import RidgePath
from keras_nntrf.validation import scores
from keras_nntrf.validation.neighbors import find_neighbors, squared_distances


@dataclasses.dataclass(frozen=True)
class AlignmentSettings:
    """The constants for aligning a new embedding with an earlier one.

    Attributes:
        free_movement: A movement that needs no correction. Movements are root mean square
            distances, as a share of the earlier outputs' spread.
        slight_movement, slight_loss: Up to this movement, a correction may cost that much accuracy
            or R².
        clear_loss: The accuracy or R² that a correction may cost to avoid a larger movement.
        notable_movement: A larger movement gets a warning.
        num_rows, num_neighbors: The size of the sample, and the neighbours that predict each row.
        ridges: The penalties to choose from, as multiples of the features' mean sum of squares.
        ridge_slack: A ridge is safe up to this multiple of the least leave-one-out error.
        most_dense_features: More features get an iterative solver.
    """

    free_movement: float = 0.05
    slight_movement: float = 0.095
    slight_loss: float = 0.002
    clear_loss: float = 0.03
    notable_movement: float = 0.15
    num_rows: int = 6000
    num_neighbors: int = 5
    ridges: tuple[float, ...] = tuple(10.0**power for power in range(-7, 1))
    ridge_slack: float = 2
    most_dense_features: int = 2500


SETTINGS = AlignmentSettings()


class OutputMap(NamedTuple):
    """A linear change of an embedding: `outputs @ rotation + features @ kernel + bias`."""

    rotation: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray

    def apply(self, outputs: np.ndarray, features: Any) -> np.ndarray:
        return outputs @ self.rotation + features @ self.kernel + self.bias


def align(rows: Table, outputs: np.ndarray, features: Any, guide: Guide) -> OutputMap:
    """Fit a linear map of a new embedding's `outputs` and `features` onto `guide`'s earlier one."""
    earlier, is_old = guide.outputs(rows).astype(np.float64), _is_of_earlier_class(rows, guide)
    rotation, shift = _procrustes(outputs[is_old], earlier[is_old])
    turned = outputs @ rotation + shift
    wanted = earlier if is_old.all() else _with_free_places(earlier, turned, rows.y.values, is_old)
    kernel, bias = _regress(features, wanted - turned)
    correction = features @ kernel + bias
    spread = np.sqrt(earlier[is_old].var(axis=0).sum()) or 1.0

    def movement(share: float) -> float:
        offsets = (turned + share * correction - earlier)[is_old]
        return float(np.sqrt((offsets**2).sum(axis=1).mean()) / spread)

    shares, own_losses = np.linspace(1, 0, 41), _neighbor_losses(rows, turned)
    allowed = max(SETTINGS.free_movement, 1.02 * movement(1))
    least = min(share for share in shares if movement(share) <= allowed)
    # Training rows flatter the new fit, so only a clear loss justifies a notable movement.
    for share, further in itertools.pairwise([*shares[shares <= least], 0.0]):
        added = _neighbor_losses(rows, turned + share * correction) - own_losses
        tolerated = SETTINGS.slight_loss
        if movement(further) > SETTINGS.slight_movement:
            tolerated = SETTINGS.clear_loss + 2 * added.std() / np.sqrt(len(added))
        if added.mean() <= tolerated:
            break
    if movement(share) > SETTINGS.notable_movement and share < least:
        warn(
            f"The rows have moved by {movement(share):.0%} of their spread from where `align_to` "
            "has them. Keeping them closer would cost accuracy on this data."
        )
    return OutputMap(rotation, share * kernel, shift + share * bias)


def _is_of_earlier_class(rows: Table, guide: Guide) -> np.ndarray:
    if not isinstance(rows.y, Classes) or guide.classes is None:
        return np.ones(len(rows), bool)
    is_old = rows.y.among(np.array(guide.classes)).values >= 0
    # If the labels have all been renamed, the rows themselves still show the layout.
    return is_old if is_old.any() else ~is_old


def _procrustes(outputs: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scaled rotation and shift that best map `outputs` to `wanted`, at its spread."""
    own, other = outputs - outputs.mean(axis=0), wanted - wanted.mean(axis=0)
    scale = (np.linalg.norm(other) or 1.0) / (np.linalg.norm(own) or 1.0)
    rotation = scale * scipy.linalg.orthogonal_procrustes(own, other)[0]
    return rotation, wanted.mean(axis=0) - outputs.mean(axis=0) @ rotation


def _with_free_places(
    earlier: np.ndarray, turned: np.ndarray, labels: np.ndarray, is_old: np.ndarray
) -> np.ndarray:
    """Return the earlier embedding, with each new class placed a typical gap from the others."""
    centers = np.array([np.median(earlier[labels == c], axis=0) for c in np.unique(labels[is_old])])
    gap = 4 * np.sqrt(earlier[is_old].var(axis=0).sum())
    if len(centers) > 1:
        gap = np.sqrt(np.median(np.sort(squared_distances(centers, centers), axis=1)[:, 1]))
    directions = np.random.default_rng(0).normal(size=(64, earlier.shape[1]))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    steps = np.concatenate([length * directions for length in gap * np.linspace(0, 10, 81)])
    wanted = earlier.copy()
    for label in np.unique(labels[~is_old]):
        own = turned[labels == label]
        places = np.median(own, axis=0) + steps  # from near to far
        room = np.sqrt(squared_distances(places, centers).min(axis=1))
        step = steps[np.minimum(room, gap).argmax()]
        wanted[labels == label] = own + step
        centers = np.vstack([centers, np.median(own, axis=0) + step])
    return wanted


def _regress(features: Any, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a linear regression, iteratively if sparse or wide. Return its kernel and bias."""
    if isinstance(features, np.ndarray) and features.shape[1] <= SETTINGS.most_dense_features:
        features = features.astype(np.float64)
        path = RidgePath(Table(features, Numbers(targets), np.ones(len(targets))))
        ridges = np.array(SETTINGS.ridges) * (len(targets) * features.var(axis=0).mean() or 1.0)
        errors = np.array(path.leave_one_out_errors(ridges.tolist()))
        # The rows themselves are to stay in place, so take the weakest ridge that is safe.
        return path.solve(ridges[np.argmax(errors <= SETTINGS.ridge_slack * errors.min())])
    mean = np.full((1, len(targets)), 1 / len(targets)) @ features
    centered = scipy.sparse.linalg.LinearOperator(
        (len(targets), mean.shape[1]),
        matvec=lambda v: features @ v.reshape(-1, 1) - mean @ v.ravel(),
        rmatvec=lambda v: (v - v.mean()).reshape(1, -1) @ features,
    )
    solved = [scipy.sparse.linalg.lsqr(centered, t - t.mean(), iter_lim=100)[0] for t in targets.T]
    kernel = np.column_stack(solved)
    return kernel, targets.mean(axis=0) - mean[0] @ kernel


def _neighbor_losses(rows: Table, outputs: np.ndarray) -> np.ndarray:
    """Return each row's leave-one-out KNN loss, `(rows,)`, in units of accuracy or R²."""
    others = find_neighbors(outputs, outputs, min(SETTINGS.num_neighbors + 1, len(rows))).positions[
        :, 1:
    ]
    truth = rows.y.matrix()
    predicted = sum(truth[column] for column in others.T) / others.shape[1]
    if isinstance(rows.y, Classes):
        return (predicted.argmax(axis=1) != rows.y.values).astype(float)
    return (((predicted - truth) * scores.target_scales(rows.y, rows.weights)) ** 2).mean(axis=1)

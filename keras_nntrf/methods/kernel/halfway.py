"""A layout that keeps more of each row, for more classes than outputs.

Anchors gather every row at a known class, so they blur classes that were not in training. Here a
row moves only halfway to its predicted class's mean, and is shown on Fisher's discriminant axes.
"""

import numpy as np
import scipy.linalg
import scipy.spatial.distance

from keras_nntrf.methods.kernel.layout import Layout, Seen, in_order
from keras_nntrf.methods.kernel.metric import principal_axes

_AFFORDABLE_LOSS = 0.005  # of accuracy


def lay_out_halfway(seen: Seen, size: int, classes: np.ndarray) -> Layout | None:
    """None if the classes then overlap, so that held-out rows are placed worse than predicted."""
    means = seen.class_means()
    if size >= min(len(means) - 1, seen.x.shape[1] + 1):
        return None
    axes = _discriminant_axes(seen, means, size)
    layout = Layout(means @ axes / 2, axes / 2, np.zeros(size))
    places = layout.apply(seen.held_out, seen.x)
    nearest = scipy.spatial.distance.cdist(places, means @ axes).argmin(axis=1)
    predicted = seen.held_out.argmax(axis=1)
    loss = seen.shares @ (predicted == classes) - seen.shares @ (nearest == classes)
    return in_order(layout, seen) if loss <= _AFFORDABLE_LOSS else None


def _discriminant_axes(seen: Seen, means: np.ndarray, size: int) -> np.ndarray:
    """With the covariance within classes shrunk halfway to a sphere."""
    offsets = seen.centered(seen.x - seen.predictions @ means)
    within = offsets.T @ offsets
    within += (within.diagonal().mean() + 1e-6) * np.eye(len(within))
    root = scipy.linalg.cholesky(within, lower=True)
    class_shares = seen.shares @ seen.predictions
    between = (means - class_shares @ means) * np.sqrt(class_shares)[:, None]
    whitened = scipy.linalg.solve_triangular(root, between.T, lower=True).T
    return scipy.linalg.solve_triangular(root.T, principal_axes(whitened, size)[0])

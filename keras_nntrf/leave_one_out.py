"""Leave-one-out errors of Gaussian-kernel prediction, for choosing smoothings and columns."""

from collections.abc import Iterable

import numpy as np

from keras_nntrf.data.moments import Moments
from keras_nntrf.data.pieces import row_chunks
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.targets import Numbers, Targets

_SMALLEST_EXPONENT = -60  # below this a float32 exponential nears the slow, denormal range


class LeaveOneOut:
    """The error of predicting each of the `judged` rows from all the other rows.

    It is half the squared error of the class probabilities, which is the error rate when they are
    0 or 1, but tells near misses apart. For regression it is that of the standardised targets.
    """

    def __init__(self, targets: Targets, weights: np.ndarray, judged: np.ndarray) -> None:
        truth = targets.matrix()
        if isinstance(targets, Numbers):
            truth = Scaling.from_moments(Moments.of(truth, weights)).apply(truth) / np.sqrt(
                targets.width
            )
        weights = np.maximum(weights / weights.max(), 1e-10)
        self._votes = np.column_stack([truth, np.ones(len(truth))]) * weights[:, None]
        self._votes = self._votes.astype(np.float32)
        self._truth, self._judged = truth[judged], judged
        self._shares = weights[judged] / weights[judged].sum()

    def errors(self, x: np.ndarray, smoothings: Iterable[float]) -> np.ndarray:
        """The error for each kernel width, on centred rows."""
        smoothings = list(smoothings)
        # With this column, one product gives -|a - b|² / 2 up to a constant per row.
        rows = np.vstack([x.T, -np.einsum("ij,ij->i", x, x) / 2])
        totals = np.zeros(len(smoothings))
        for part in row_chunks(len(self._judged), len(x), cells=2**16 if len(x) < 4096 else 2**20):
            own = self._judged[part]
            closeness = np.column_stack([x[own], np.ones(len(own), x.dtype)]) @ rows
            closeness[np.arange(len(own)), own] = -np.inf
            closeness -= closeness.max(axis=1, keepdims=True)
            for index, smoothing in enumerate(smoothings):
                kernel = (closeness * float(smoothing) ** -2).astype(np.float32, copy=False)
                np.exp(np.maximum(kernel, _SMALLEST_EXPONENT, out=kernel), out=kernel)
                sums = kernel @ self._votes
                misses = sums[:, :-1] / sums[:, -1:] - self._truth[part]
                totals[index] += self._shares[part] @ np.einsum("ij,ij->i", misses, misses) / 2
        return totals

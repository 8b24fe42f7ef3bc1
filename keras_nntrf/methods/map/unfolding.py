"""Unfolding the neighbourhoods of a space into two or three outputs.

scikit-learn's t-SNE places a sample of the training rows. Any row then lies at the mean of those
places, weighted by a high power of its inverse distance to each (Shepard). That is a smooth
function, which needs no bandwidth and is made of plain tensor operations.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.sparse
import threadpoolctl
from sklearn.manifold import TSNE

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import map_rows
from keras_nntrf.data import privacy, sampling
from keras_nntrf.data.table import Table
from keras_nntrf.validation.equal_rows import EqualRows
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import find_neighbors, squared_distances


@dataclasses.dataclass(frozen=True)
class UnfoldingSettings:
    """The constants of the t-SNE embedding, and of its interpolation for new rows.

    Attributes:
        num_rows: The fewest rows that have neighbourhoods, and the most that t-SNE is given.
        perplexity, iterations, angle: The settings of t-SNE.
        power: The power of the inverse squared distance that weights a point.
        softening_neighbor: The usual squared distance to this neighbour is added to every squared
            distance, so that a new row lies between points, and not on the nearest one.
    """

    num_rows: tuple[int, int] = (30, 2000)
    perplexity: float = 30
    iterations: int = 300
    angle: float = 0.8
    power: float = 24
    softening_neighbor: int = 5


SETTINGS = UnfoldingSettings()
_NOWHERE, _LEAST_SOFTENING, _ROWS_PER_CHUNK = 1e9, 1e-3, 256


class Unfolding(NamedTuple):
    """A function that embeds new rows at a distance-weighted mean of stored t-SNE coordinates."""

    points: Tensor  # (points, axes)
    places: Tensor  # (points, outputs)
    softening: Tensor  # (1,)

    def shares(self, queries: Tensor) -> Tensor:
        """Return the stored points' inverse-distance weights per query, `(queries, points)`."""
        ops = backend.ops_for(queries)
        squares = squared_distances(queries, self.points) + self.softening
        return ops.softmax(-SETTINGS.power * ops.log(squares))

    def apply(self, queries: Tensor) -> Tensor:
        def place(part: Tensor) -> Tensor:
            return backend.matmul(backend.ops_for(part), self.shares(part), self.places)

        return map_rows(place, queries, _ROWS_PER_CHUNK)


class Unfolded:
    """The t-SNE fit of `rows`, which are in random order and have the t-SNE inputs `points`.

    Until `unfold` is called, map coordinates are 0. So shapes do not depend on whether it is used.
    Unless it `may_hold_rows`, each of its points is the mean of five rows or more.
    """

    def __init__(self, points: np.ndarray, rows: Table, size: int, may_hold_rows: bool) -> None:
        is_chosen = sampling.sample_factors(rows.y.strata(), SETTINGS.num_rows[1]) > 0
        self._chosen = np.flatnonzero(is_chosen)[-SETTINGS.num_rows[1] :]  # rare classes come last
        self._points = points[self._chosen]
        groups = None if may_hold_rows else rows.relations.groups
        self._holders = (EqualRows(rows).sets if groups is None else groups)[self._chosen]
        self._may_hold_rows = may_hold_rows
        self._capacity = min(len(rows), SETTINGS.num_rows[1])
        if not may_hold_rows:
            self._capacity = SETTINGS.num_rows[1] // privacy.FEWEST_HOLDERS
        self._store(np.zeros((len(self._chosen), size)), near_in=self._points)

    def unfold(self) -> bool:
        """Embed the sampled rows by t-SNE. Return False if distinct rows or groups are too few."""
        points, size = self._points, self.function.places.shape[1]
        if len(np.unique(self._holders)) < SETTINGS.num_rows[0]:
            return False
        start = points[:, :size] + np.random.default_rng(0).normal(0, 1e-3, (len(points), size))
        perplexity = min(SETTINGS.perplexity, len(points) / 5)
        settings = {"max_iter": SETTINGS.iterations, "angle": SETTINGS.angle, "random_state": 0}
        tsne = TSNE(size, perplexity=perplexity, init=1e-4 * start, **settings)
        # OpenMP's threads would hang in a forked process, and their number changes the rounding.
        with threadpoolctl.threadpool_limits(1, user_api="openmp"):
            places = tsne.fit_transform(points)
        self._store(places, near_in=places)
        return True

    def _store(self, places: np.ndarray, near_in: np.ndarray) -> None:
        owners = np.arange(len(places))  # for each row, the stored point that it is a part of
        if not self._may_hold_rows:
            for number, members in enumerate(privacy.near_rows(near_in, self._holders)):
                owners[members] = number
        shape = len(owners), self._capacity
        self._members = scipy.sparse.csr_array(
            (np.ones(shape[0]), (np.arange(shape[0]), owners)), shape
        )
        sizes = self._members.sum(axis=0)[:, None]
        points, means = (self._members.T @ v / np.maximum(sizes, 1) for v in (self._points, places))
        count = min(SETTINGS.softening_neighbor + 1, len(places))
        usual = np.median(find_neighbors(self._points, self._points, count).squares[:, -1])
        softening = np.array([usual + _LEAST_SOFTENING])
        self.function = Unfolding(np.where(sizes, points, _NOWHERE), means, softening)

    def held_out_shares(self, queries: np.ndarray, folds: InnerFolds) -> np.ndarray:
        """Return held-out rows' interpolation weights on their training fold's t-SNE points."""
        parts = []
        for (train, _), own in zip(folds.splits, folds.by_fold(queries), strict=True):
            points = np.where(np.isin(self._chosen, train)[:, None], self._points, _NOWHERE)
            shares = self.function._replace(points=points).shares(own)
            parts.append((shares @ self._members).astype(np.float32))
        return np.concatenate(parts)

    def held_out(self, queries: np.ndarray, folds: InnerFolds) -> np.ndarray:
        return self.held_out_shares(queries, folds) @ self.function.places

"""The predictors that keep their training rows and let them vote: KNN and the PNN."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.compat.readout import with_readout
from keras_nntrf.data import checks, sampling
from keras_nntrf.data.columns import label_as_text
from keras_nntrf.data.hashing import content_hashes
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.outliers import cap_outliers, without_outlying_inputs
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, read_numeric
from keras_nntrf.data.targets import Classes, Numbers, Targets, per_class
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import (
    Weights,
    as_digits,
    corrected_by_copies,
    from_digits,
    named_weights,
    stored_group,
)
from keras_nntrf.layers.predictors import DistancePredictor, as_queries, stored_points
from keras_nntrf.layers.schema import Facts, Schema
from keras_nntrf.methods import knn
from keras_nntrf.methods.copy_correction import CopyCorrection
from keras_nntrf.validation import neighbors, votes
from keras_nntrf.validation.votes import LeaveOneOut, Tally

_WEIGHTINGS = {None: (False, True), "uniform": (False,), "distance": (True,)}
_NOWHERE = 1e16  # farther than any row, with squared distances that float32 can still hold
_MANY_QUERIES = 100  # fewer do not pay for setting up the search
_FEW_QUERIES = 8  # the threshold in NumPy, which would otherwise sort all distances
_PNN_JUDGED_ROWS = 1000
_PNN_SMOOTHINGS = 2.0 ** np.arange(1, -7.1, -0.5)  # times the rows' root mean square length


class RowPredictor(DistancePredictor):
    """A predictor that keeps its training rows, and lets those near a query vote."""

    holds_rows = True

    def __init__(self, standardize: bool, task: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.standardize = checks.flag("standardize", standardize)
        self.task = checks.task(task)

    def neighbors(self, rows: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """Find each row's `k` nearest training rows. Return distances and positions, `(rows, k)`.

        The nearest comes first. Positions count in the data that `adapt` got, so they suit `iloc`.
        Copies of a row are separate neighbours, and rows of weight 0 are left out.
        """
        k, names = checks.count("k", k), self._require_adapted().names
        weights = self.weight_values()
        if "positions" not in weights:
            raise ValueError(
                f"Layer {self.name!r} is from an earlier release, which did not keep the positions "
                f"of its rows. Adapt again, with a new {type(self).__name__}."
            )
        if k > len(weights["positions"]):
            raise ValueError(f"`k` is {k}, but the layer holds {len(weights['positions'])} rows.")
        self._refuse_sparse(rows)
        x = read_numeric(rows, names).x
        self._check_width(x.shape, self.schema.num_features)
        queries = as_queries(backend.NUMPY, weights, x.reshape(-1, x.shape[-1]))
        found = _nearest_members(weights, queries, k)
        shape = (*x.shape[:-1], k)
        return found.squares.reshape(shape) ** 0.5, found.positions.reshape(shape)

    def _with_positions(self, weights: dict[str, np.ndarray], rows: Table) -> dict[str, np.ndarray]:
        """Add the training rows' positions to `weights`, grouped by the stored row they equal."""
        stored, firsts = np.unique(content_hashes(weights["rows"], 0), return_index=True)
        places = firsts[np.searchsorted(stored, content_hashes(rows.x, 0))]
        members = np.bincount(places, minlength=len(weights["rows"]))
        in_order = rows.row_numbers[np.lexsort((rows.row_numbers, places))]
        return weights | {"positions": as_digits(in_order), "row_members": members}

    def _storing(self, table: Table) -> tuple[Callable[[Table], Table], dict[str, np.ndarray]]:
        """Return a function that scales rows for storage, and the weights that scale queries."""
        scaling, dtype = self._scaling(table), self.variable_dtype

        def stored(x: np.ndarray) -> dict[str, np.ndarray]:
            return stored_points("rows", scaling.apply(x), scaling, dtype)

        def as_stored(rows: Table) -> Table:
            return rows.map_inputs(lambda x: stored(x)["rows"].astype(dtype))

        return as_stored, stored(table.x[:0])

    def _row_weights(self, rows: Table) -> dict[str, np.ndarray]:
        masses = np.maximum(rows.weights / rows.weights.max(), np.finfo(np.float32).tiny)
        return {"rows": rows.x, "row_targets": rows.y.values, "row_weights": masses}

    def _as_votes(self, ops: Ops, schema: Schema, targets: Tensor) -> Tensor:
        if schema.target.task != "classification":
            return targets
        classes = np.arange(schema.num_outputs, dtype=self.variable_dtype)
        one_hot = ops.equal(targets[..., None], ops.convert_to_tensor(classes))
        return ops.cast(one_hot, self.variable_dtype)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class KNNLayer(RowPredictor):
    """A predictor from the `k` nearest training rows, by Euclidean distance.

    The outputs are the neighbours' shares of each class, or the mean of their targets. A row's
    weight is the weight of its vote. The layer keeps its training rows and their labels, and so
    does every file it is saved to.

    Args:
        k: The number of neighbours. Rows at the same distance are taken in a fixed, random order.
            `"auto"` chooses it from 1 to 500 on held-out rows, and makes equal rows one neighbour.
            It also turns the shares into calibrated probabilities, none of which is 0.
            A second `adapt` keeps the k of the first.
        weights: `"uniform"`, or `"distance"` to divide each vote by its distance. None is uniform
            for a whole `k`, and chosen from the data for `"auto"`.
        standardize: Whether to bring each column to variance 1 before measuring distances.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> knn = nntrf.KNNLayer(k=1)
    >>> knn.adapt([[0.0], [1.0], [5.0]], ["low", "low", "high"])
    >>> knn.decode(knn([[4.0], [2.0]])).tolist()
    ['high', 'low']
    """

    _weighting: str | None = None  # for pickles from before `weights`

    def __init__(
        self,
        k: int | str = 5,
        *,
        weights: str | None = None,
        standardize: bool = False,
        task: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(standardize, task, **kwargs)
        self.k = checks.count_or_auto("k", k)
        if not isinstance(weights, str | None) or weights not in _WEIGHTINGS:
            raise ValueError(
                f'`weights` must be "uniform", "distance" or None. Received: {weights!r}'
            )
        self._weighting = weights

    def get_settings(self) -> dict[str, Any]:
        # The attribute `weights` is Keras's list of variables.
        return {**super().get_settings(), "weights": self._weighting}

    @property
    def judges_held_out_rows(self) -> bool:
        return self.k == "auto"

    @property
    def chosen_weights(self) -> str:
        """How the nearest neighbours' votes are weighted: `"uniform"` or `"distance"`."""
        self._require_adapted()
        return "distance" if self._weighs_by_distance(self.weight_values()) else "uniform"

    def _weighs_by_distance(self, weights: Weights) -> bool:
        if "by_distance" in weights:
            return bool(weights["by_distance"][0])
        return self._weighting == "distance"

    def _protected(self, rows: Rows) -> Rows:
        # An outlying target would spoil every mean that it enters. One neighbour takes no mean.
        return cap_outliers(rows, inputs=False, targets=self.k != 1)

    @property
    def chosen_k(self) -> int:
        """The number of neighbours in use, which is `k` unless that is `"auto"`."""
        return self._num_neighbors(self._require_adapted())

    def _num_neighbors(self, schema: Schema) -> int:
        return int(schema.facts.k or self.k)

    def _scaling(self, table: Table) -> Scaling:
        return super()._scaling(table.without_class_weights()[0] if self.k == "auto" else table)

    def _learn(self, table: Table, options: FitOptions, /) -> Fit:
        as_stored, for_queries = self._storing(table)
        rows = as_stored(table)
        if self._weighting == "distance" or self.k == "auto":
            for_queries["resolution"] = np.array([votes.resolution_of(rows)])
        if not isinstance(self.k, str):
            if self.k > len(rows):
                raise checks.TooLittleData(
                    f"`k` is {self.k}, but there are only {len(rows)} rows. Lower it."
                )
            weights = for_queries | self._row_weights(sampling.in_tie_order(rows))
            return Fit(rows.y.width, self._with_positions(weights, rows))

        def holding(choice: knn.Choice) -> Fit:
            weights = for_queries | _padded(self._row_weights(choice.rows), len(rows))
            weights |= named_weights({"smoothing": choice.smoothing, "repeated": choice.repeated})
            weights["by_distance"] = np.array([choice.by_distance])
            return Fit(rows.y.width, weights, Facts(k=choice.k))

        # Graphs that were traced with an earlier k would go on using it.
        kept_k = None if self._schema is None else self._schema.facts.k
        with one_blas_thread:
            choice = knn.choose(rows, _WEIGHTINGS[self._weighting], kept_k)
        learned = holding(choice)
        return learned.replace(
            weights=self._with_positions(learned.weights, rows),
            refit=lambda train: holding(choice.with_rows(as_stored(train))),
        )

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        queries = as_queries(ops, weights, x)
        is_traced = backend.needs_graph(queries) or backend.is_symbolic(weights["rows"])
        fewest = _FEW_QUERIES if ops is backend.NUMPY else _MANY_QUERIES
        search_pays = not is_traced and len(queries) >= fewest
        if search_pays and np.isfinite(values := backend.to_numpy(queries)).all():
            arrays = {name: backend.to_numpy(weight) for name, weight in weights.items()}
            found = ops.convert_to_tensor(self._tally_in_numpy(schema, arrays, values))
        else:
            tally_of = functools.partial(self._tally, ops, schema, weights)
            found = neighbors.over_distances(ops, queries, weights["rows"], tally_of)
        if "by_distance" not in weights:
            return found[:, :-1]
        smoothing = stored_group(weights, knn.Smoothing, "smoothing")
        tally, task = Tally(found[:, :-1], found[:, -1:]), schema.target.task
        predictions = with_readout(weights, smoothing.predict(tally, queries, task), queries, task)
        return corrected_by_copies(weights, predictions, queries)

    def _tally(self, ops: Ops, schema: Schema, weights: Weights, distances: Tensor) -> Tensor:
        """Return the k nearest neighbours' mean vote, then their effective sample size."""
        found, squares = neighbors.nearest_by_distances(ops, distances, self._num_neighbors(schema))
        masses, counts = ops.take(weights["row_weights"], found, axis=0), 1.0
        if "by_distance" in weights:  # a weight, so that a traced graph follows a second `adapt`
            by_distance = weights["by_distance"]
            masses = masses * (by_distance * _closeness(weights, squares) + (1 - by_distance))
            masses += 1e-30  # a query can be so far out that all its neighbours are padding
        elif self._weighting == "distance":
            masses = masses * _closeness(weights, squares)
        if "row_counts" in weights:  # format 3 counted each observation in a table of counts
            counts = ops.take(weights["row_counts"], found, axis=0)
        targets = self._as_votes(ops, schema, ops.take(weights["row_targets"], found, axis=0))
        total = ops.sum(masses, axis=1, keepdims=True)
        shares = ops.sum(targets * ops.expand_dims(masses, -1), axis=1) / total
        num_votes = 1 / ops.sum(ops.square(masses / total) / counts, axis=1, keepdims=True)
        return ops.concatenate([shares, num_votes], 1)

    def _tally_in_numpy(self, schema: Schema, weights: Weights, queries: np.ndarray) -> np.ndarray:
        """Return the k nearest neighbours' mean vote and effective count, by a NumPy search."""
        rows, values, masses = (weights[name] for name in ("rows", "row_targets", "row_weights"))
        targets: Targets = Numbers(values)
        if schema.target.task == "classification":
            targets = Classes(values.astype(int), np.arange(schema.num_outputs))
        counts = weights.get("row_counts", np.ones(len(rows)))
        padded = Table(rows, targets, masses.astype(np.float64), counts=counts)
        train = padded.without_weightless_rows()
        k = min(self._num_neighbors(schema), len(train))
        found = neighbors.find_neighbors(train.x, queries, k)
        by_distance, parts = self._weighs_by_distance(weights), []
        for part in row_chunks(len(queries), k):
            own = neighbors.Neighbors(found.positions[part], found.squares[part])
            kernel = functools.partial(_closeness, weights) if by_distance else None
            parts.append(np.hstack(next(votes.tallies(train, own, [k], kernel))))
        return np.concatenate(parts).astype(rows.dtype)


def _closeness(weights: Weights, squares: Tensor) -> Tensor:
    return votes.closeness(squares, weights.get("resolution", 0.0))


def _nearest_members(weights: Weights, queries: np.ndarray, k: int) -> neighbors.Neighbors:
    """Find the `k` nearest training rows, where one stored row can stand for several copies."""
    used = np.flatnonzero(weights["row_members"])
    sizes = weights["row_members"][used].astype(np.int64)
    positions = from_digits(weights["positions"])
    if not len(queries):
        return neighbors.Neighbors(np.empty((0, k), int), np.empty((0, k)))
    found = neighbors.find_neighbors(weights["rows"][used], queries, min(k, len(used)))
    # How many members each of the nearest stored rows gives, until there are k.
    ends = np.minimum(sizes[found.positions].cumsum(axis=1), k)
    counts = np.diff(ends, prepend=0).ravel()
    stored, squares, before = (
        np.repeat(v.ravel(), counts) for v in (*found, ends.ravel() - counts)
    )
    places = (sizes.cumsum() - sizes)[stored].reshape(-1, k) + np.arange(k) - before.reshape(-1, k)
    return neighbors.Neighbors(positions[places], squares.reshape(-1, k))


def _padded(per_row: dict[str, np.ndarray], num_rows: int) -> dict[str, np.ndarray]:
    """Pad a KNN's stored rows to `num_rows` with distant ones of weight 0, to fix its shapes."""
    fillers = {"rows": _NOWHERE, "row_targets": 0, "row_weights": 0}
    return {
        name: np.concatenate([v, np.full((num_rows - len(v), *v.shape[1:]), fillers[name])])
        for name, v in per_row.items()
    }


@keras.saving.register_keras_serializable(package="keras_nntrf")
class PNNLayer(RowPredictor):
    """A probabilistic neural network: a predictor with a Gaussian kernel on each training row.

    A class's probability is in proportion to its prior times its rows' mean kernel. With numeric
    targets it is the generalised regression network: their kernel-weighted mean. The layer keeps
    its training rows and their labels, and so does every file it is saved to.

    Args:
        smoothing: The kernel's standard deviation, in standardised units if `standardize`.
            `"auto"` chooses it by the leave-one-out error of up to 1,000 rows.
        priors: None for the classes' shares of the training weight, `"uniform"`, or a dict from
            every label to its prior.
        standardize: Whether to bring each column to variance 1 before measuring distances.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.

    Attributes:
        width: A weight that holds the smoothing in use.

    Example:

    >>> import keras_nntrf as nntrf
    >>> pnn = nntrf.PNNLayer(smoothing=0.5)
    >>> pnn.adapt([[0.0], [1.0], [5.0]], ["low", "low", "high"])
    >>> pnn.decode(pnn([[4.0], [-1000.0]])).tolist()
    ['high', 'low']
    """

    def __init__(
        self,
        *,
        smoothing: float | str = "auto",
        priors: Mapping[Any, float] | str | None = None,
        standardize: bool = True,
        task: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(standardize, task, **kwargs)
        self.smoothing = checks.amount_or_auto("smoothing", smoothing, positive=True)
        self._priors = _checked_priors(priors)

    @property
    def priors(self) -> dict[Any, float] | str | None:
        return dict(self._priors) if isinstance(self._priors, tuple) else self._priors

    def get_settings(self) -> dict[str, Any]:
        # As pairs, because JSON would turn a dict's labels into text.
        given = self._priors
        priors = [list(pair) for pair in given] if isinstance(given, tuple) else given
        return {**super().get_settings(), "priors": priors}

    def _with_priors(self, table: Table) -> Table:
        priors, targets = self.priors, table.y
        if priors is None:
            return table
        if not isinstance(targets, Classes):
            raise ValueError("`priors` needs class labels, one for each row.")
        totals = targets.totals(table.weights)
        shares = np.ones(targets.width)
        if isinstance(priors, dict):
            shares = per_class("priors", priors, targets, default=None)
        weights = table.weights / totals[targets.values] * shares[targets.values]
        return table.replace(weights=weights, counts=table.observations)

    @property
    def judges_held_out_rows(self) -> bool:
        return self.smoothing == "auto"

    def _learn(self, table: Table, options: FitOptions, /) -> Fit:
        if self.smoothing != "auto":
            return self._with_smoothing(table, float(self.smoothing))
        rows = self._with_priors(self._storing(table)[0](table))
        usual = without_outlying_inputs(rows).x.astype(np.float64)
        candidates = _PNN_SMOOTHINGS * (np.sqrt(usual.var(axis=0).sum()) or 1.0)
        x, queries = (part.x.astype(np.float64) for part in (rows, rows.as_new_rows()))
        errors = LeaveOneOut(rows, _PNN_JUDGED_ROWS).errors(x, queries, candidates)
        return self._with_smoothing(table, candidates[errors.argmin()])

    def _with_smoothing(self, table: Table, smoothing: float) -> Fit:
        as_stored, weights = self._storing(table)
        rows = self._with_priors(as_stored(table))
        weights |= {**self._row_weights(rows), "width": np.array([smoothing])}
        if self.smoothing == "auto":  # a width that suits new rows blurs repeated ones
            weights |= named_weights({"repeated": CopyCorrection.of(rows)})
        refit = functools.partial(self._with_smoothing, smoothing=smoothing)
        return Fit(rows.y.width, self._with_positions(weights, rows), refit=refit)

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        votes = self._as_votes(ops, schema, weights["row_targets"])
        log_mass = ops.log(weights["row_weights"])

        def average(distances: Tensor) -> Tensor:
            # In log space, so that a far query does not give 0 / 0.
            logits = log_mass - distances / (2 * weights["width"] ** 2)
            return backend.matmul(ops, ops.softmax(logits), votes)

        queries = as_queries(ops, weights, x)
        predictions = neighbors.over_distances(ops, queries, weights["rows"], average)
        return corrected_by_copies(weights, predictions, queries)


def _checked_priors(given: Any) -> tuple[tuple[Any, float], ...] | str | None:
    if given is None or (isinstance(given, str) and given == "uniform"):
        return given
    try:
        pairs = dict(given).items()
    except (TypeError, ValueError):
        message = f'`priors` must be None, "uniform" or a dict by label. Received: {given!r}'
        raise ValueError(message) from None
    return tuple(
        (label_as_text(np.array(c).item()), checks.amount("priors", p, positive=True))
        for c, p in pairs
    )

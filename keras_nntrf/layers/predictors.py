"""The layers that predict: KNN, and the PNN, RBF and MLP networks."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import threadpoolctl

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.compat import migrations
from keras_nntrf.data import checks, sampling
from keras_nntrf.data.columns import to_array
from keras_nntrf.data.scaling import Scaling, standardized
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers, Targets, per_class
from keras_nntrf.layers.base import Learned, Schema
from keras_nntrf.layers.frozen import FrozenLayer, Weights
from keras_nntrf.layers.trained import TrainedLayer, dense, network_weights
from keras_nntrf.methods.network.architecture import LayerWeights
from keras_nntrf.methods.network.fitting import FitOptions
from keras_nntrf.methods.network.training import Problem
from keras_nntrf.validation import neighbors
from keras_nntrf.validation.neighbors import LeaveOneOut, over_distances

_MANY_QUERIES = 100  # fewer do not pay for setting up the search
_PNN_JUDGED_ROWS = 1000
_PNN_SMOOTHINGS = 2.0 ** np.arange(1, -7.1, -0.5)  # times the rows' root mean square length
_RBF_MAX_CENTERS = 200
_RBF_NEIGHBORS = 3
_RBF_RIDGES = np.logspace(-4, 3, 15)


class Predictor(FrozenLayer):
    """A layer that gives one score per class, in the order of `classes`, or the targets."""

    @property
    def classes(self) -> np.ndarray | None:
        """The classes or labels, in the order of the outputs. None for regression."""
        labels = self._require_adapted().metadata["classes"]
        return None if labels is None else np.array(labels)

    @property
    def learned_task(self) -> str:
        """What `task` turned out to be."""
        return migrations.predictor_task(self.schema.metadata)

    def decode(self, scores: Any) -> np.ndarray:
        """Each row's best class or, for several labels, 1 for each that scores above one half.

        Regression outputs stay as they are.
        """
        classes, scores = self.classes, to_array(scores, "`scores`")
        if scores.shape[-1:] != (self.schema.num_outputs,):
            raise ValueError(
                f"`scores` must have this layer's {self.schema.num_outputs} outputs on the last "
                f"axis. Received shape {scores.shape}."
            )
        if self.learned_task == "multilabel":
            return (scores > 0.5).astype(int)
        return scores if classes is None else classes[scores.argmax(axis=-1)]

    def _predicting(self, table: Table, weights: dict[str, np.ndarray], **metadata: Any) -> Learned:
        return Learned(
            table.y.width, weights, {"classes": table.y.names, "task": table.y.task, **metadata}
        )


class RowPredictor(Predictor):
    """A predictor that keeps its training rows, and lets those near a query vote."""

    def __init__(self, standardize: bool, task: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.standardize = checks.flag("standardize", standardize)
        self.task = checks.task(task)

    def _stored_rows(self, table: Table, votes: np.ndarray) -> dict[str, np.ndarray]:
        # Centred even if not standardised, so that float32 resolves them.
        scaling = Scaling.centered(table, self.standardize)
        return {
            **stored_points("rows", scaling.apply(table.x), scaling, self.variable_dtype),
            "row_targets": table.y.values,
            "row_weights": np.maximum(votes / votes.max(), np.finfo(np.float32).tiny),
        }

    def _as_votes(self, ops: Ops, targets: Tensor) -> Tensor:
        """Rows' targets with a last axis of one entry per output."""
        if self.learned_task != "classification":
            return targets
        classes = np.arange(self.schema.num_outputs, dtype=self.variable_dtype)
        return ops.cast(ops.equal(targets[..., None], classes), self.variable_dtype)


def stored_points(
    name: str, points: np.ndarray, scaling: Scaling, dtype: str
) -> dict[str, np.ndarray]:
    """The weights that `over_points` needs, for points in the units of `scaling.apply`."""
    shifted = (points + scaling.rounding_error(dtype)) * scaling.varies
    return {**scaling.weights(dtype), "in_use": scaling.varies, name: shifted}


def as_queries(ops: Ops, weights: Weights, x: Tensor) -> Tensor:
    """Raw rows in the units of the stored points."""
    return standardized(ops, weights, x) * weights["in_use"]


def over_points(
    name: str, ops: Ops, weights: Weights, x: Tensor, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    """`reduce` of the squared distances from raw rows to the stored points."""
    return over_distances(ops, as_queries(ops, weights, x), weights[name], reduce)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class KNNLayer(RowPredictor):
    """Predicts from the `k` nearest training rows, by Euclidean distance.

    The outputs are the neighbours' shares of each class, or the mean of their targets. A row's
    weight is the weight of its vote. The layer keeps its training rows and their labels, and so
    does every file it is saved to.

    Args:
        k: The number of neighbours. Of rows at the same distance, earlier ones come first.
            `"auto"` chooses it from 1 to 500, by the leave-one-out log loss or squared error.
        standardize: Whether to bring each column to variance 1 before measuring distances.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> knn = nntrf.KNNLayer(k=1)
    >>> knn.adapt([[0.0], [1.0], [5.0]], ["low", "low", "high"])
    >>> knn.decode(knn([[4.0], [2.0]])).tolist()
    ['high', 'low']
    """

    def __init__(
        self, k: int | str = 5, *, standardize: bool = False, task: str = "auto", **kwargs: Any
    ) -> None:
        super().__init__(standardize, task, **kwargs)
        self.k = k if isinstance(k, str) and k == "auto" else checks.count("k", k)

    @property
    def chosen_k(self) -> int:
        """The number of neighbours in use, which is `k` unless that is `"auto"`."""
        self._require_adapted()
        return self._num_neighbors()

    def _num_neighbors(self) -> int:
        return int(self.schema.metadata["k"] if self.k == "auto" else self.k)

    def check_replaceable(self, schema: Schema) -> None:
        super().check_replaceable(schema)
        # Graphs that were traced with the earlier k would go on using it.
        if self.built and self.k == "auto" and schema.metadata["k"] != self._num_neighbors():
            raise self._reshaping_error(
                f"k={schema.metadata['k']} in place of {self._num_neighbors()}"
            )

    def _learn(self, table: Table, options: FitOptions, /) -> Learned:
        weights = self._stored_rows(table, table.weights)
        if isinstance(self.k, str):
            k = neighbors.choose_k(table.with_inputs(weights["rows"].astype(self.variable_dtype)))
            return self._predicting(table, weights, k=k)
        if self.k > len(table.x):
            raise ValueError(f"`k` is {self.k}, but there are only {len(table.x)} rows. Lower it.")
        return self._predicting(table, weights)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        k, targets, masses = self._num_neighbors(), weights["row_targets"], weights["row_weights"]

        def vote(distances: Tensor) -> Tensor:
            found = neighbors.nearest_by_distances(ops, distances, k)
            mass = ops.expand_dims(ops.take(masses, found, axis=0), -1)
            votes = self._as_votes(ops, ops.take(targets, found, axis=0))
            return ops.sum(votes * mass, axis=1) / ops.sum(mass, axis=1)

        queries = as_queries(ops, weights, x)
        is_traced = backend.is_symbolic(queries) or backend.is_symbolic(targets)
        if not is_traced and len(queries) >= _MANY_QUERIES and np.isfinite(queries).all():
            return ops.convert_to_tensor(self._votes_in_numpy(weights, np.asarray(queries)))
        return neighbors.over_distances(ops, queries, weights["rows"], vote)

    def _votes_in_numpy(self, weights: Weights, queries: np.ndarray) -> np.ndarray:
        rows, values, masses = (
            np.asarray(weights[name]) for name in ("rows", "row_targets", "row_weights")
        )
        targets: Targets = Numbers(values)
        if self.learned_task == "classification":
            targets = Classes(values.astype(int), np.arange(self.schema.num_outputs))
        k = self._num_neighbors()
        (shares,) = neighbors.knn_predictions(Table(rows, targets, masses), queries, [k])
        return shares.astype(rows.dtype)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class PNNLayer(RowPredictor):
    """Predicts from a Gaussian kernel around every training row.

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
        return table.replace(weights=weights)

    def _learn(self, table: Table, options: FitOptions, /) -> Learned:
        weighted = self._with_priors(table)
        weights = self._stored_rows(table, weighted.weights)
        smoothing = self.smoothing
        if smoothing == "auto":
            rows = weights["rows"] - weights["rows"].mean(axis=0)
            candidates = _PNN_SMOOTHINGS * (np.sqrt(rows.var(axis=0).sum()) or 1.0)
            judged = sampling.sample_positions(table.weights, _PNN_JUDGED_ROWS)
            errors = LeaveOneOut(table.y, weighted.weights, judged).errors(rows, candidates)
            smoothing = candidates[errors.argmin()]
        return self._predicting(table, {**weights, "width": np.array([smoothing])})

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        votes = self._as_votes(ops, weights["row_targets"])
        log_mass = ops.log(weights["row_weights"])

        def average(distances: Tensor) -> Tensor:
            # In log space, so that a far query does not give 0 / 0.
            logits = log_mass - distances / (2 * weights["width"] ** 2)
            return backend.matmul(ops, ops.softmax(logits), votes)

        return over_points("rows", ops, weights, x, average)


def _checked_priors(given: Any) -> tuple[tuple[Any, float], ...] | str | None:
    if given is None or (isinstance(given, str) and given == "uniform"):
        return given
    try:
        pairs = dict(given).items()
    except (TypeError, ValueError):
        message = f'`priors` must be None, "uniform" or a dict by label. Received: {given!r}'
        raise ValueError(message) from None
    return tuple((np.array(c).item(), checks.amount("priors", p, positive=True)) for c, p in pairs)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class RBFLayer(Predictor):
    """Predicts by a weighted sum of Gaussian bumps around k-means centres.

    A bump's width is the root mean square distance to its three nearest centres. The sums are
    fitted by ridge least squares, so class scores add up to 1 but may leave the range 0-1.

    Args:
        size: The number of centres. None is four times the root of the number of rows, up to 200.
        ridge: The penalty on the squared output weights. `"auto"` chooses it by leave-one-out.
        standardize: Whether to bring each column to variance 1 before measuring distances.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes k-means.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> rbf = nntrf.RBFLayer(seed=0)
    >>> rbf.adapt(x, y)
    >>> rbf.decode(rbf([[0.5, 0.5], [0.5, 0.8]])).tolist()
    [0, 1]
    """

    def __init__(
        self,
        *,
        size: int | None = None,
        ridge: float | str = "auto",
        standardize: bool = True,
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = checks.optional_count("size", size, minimum=2)
        self.ridge = checks.amount_or_auto("ridge", ridge, positive=True)
        self.standardize = checks.flag("standardize", standardize)
        self.task = checks.task(task)
        self.seed = checks.seed(seed)

    def _learn(self, table: Table, options: FitOptions, /) -> Learned:
        from sklearn.cluster import KMeans
        from sklearn.linear_model import RidgeCV

        scaling = Scaling.centered(table, self.standardize)
        x = scaling.apply(table.x)
        distinct = len(np.unique(x.astype(np.float32), axis=0))
        size = self.size or min(round(4 * len(x) ** 0.5), _RBF_MAX_CENTERS, max(distinct, 2))
        if size > distinct:
            raise ValueError(f"{size} centres need as many different rows, but `x` has {distinct}.")
        clustering = KMeans(size, random_state=checks.draw_seed(self.seed) % 2**32)
        # OpenMP's threads would hang in a forked process, and their number changes the rounding.
        with threadpoolctl.threadpool_limits(1, user_api="openmp"):
            centers = clustering.fit(x, sample_weight=table.weights).cluster_centers_
        squares = np.sort(neighbors.squared_distances(centers, centers), axis=1)
        widths = np.sqrt(squares[:, 1 : _RBF_NEIGHBORS + 1].mean(axis=1))
        bumps = np.exp(-neighbors.squared_distances(x, centers) / (2 * widths**2))

        ridge = RidgeCV(_RBF_RIDGES if self.ridge == "auto" else [self.ridge])
        ridge.fit(bumps, table.y.matrix(), sample_weight=table.weights)
        weights = {
            **stored_points("centers", centers, scaling, self.variable_dtype),
            "widths": widths,
            "kernel": ridge.coef_.reshape(-1, size).T,
            "bias": np.atleast_1d(ridge.intercept_),
        }
        return self._predicting(table, weights)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        def combine(distances: Tensor) -> Tensor:
            return dense(weights, ops.exp(-distances / (2 * weights["widths"] ** 2)), "linear")

        return over_points("centers", ops, weights, x, combine)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class MLPLayer(TrainedLayer, Predictor):
    """Predicts probabilities, or targets, with the network that `NNTrfLayer` trains.

    Args:
        size: The number of sigmoid hidden units.
        iterations, restarts, decay, standardize, task, seed: As in `NNTrfLayer`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> mlp = nntrf.MLPLayer(4, seed=0)
    >>> mlp.adapt(x, y, verbose=0)
    >>> tuple(mlp(x).shape)
    (500, 2)
    """

    takes_sparse = True

    def __init__(
        self,
        size: int = 10,
        *,
        iterations: int = 100,
        restarts: int = 5,
        decay: float | str = "auto",
        standardize: bool = True,
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(iterations, restarts, decay, seed, **kwargs)
        self.size = checks.count("size", size)
        self.standardize = checks.flag("standardize", standardize)
        self.task = checks.task(task)

    def _learn(self, rows: Rows, options: FitOptions, /) -> Learned:
        problem = Problem.supervised(rows, self.size, self.standardize)
        (hidden, (kernel, bias)), metadata = self._train(problem, options)
        if (units := problem.scalings.outputs) is not None:
            kernel, bias = kernel * units.spread, bias * units.spread + units.mean
        elif problem.network.has_two_classes:
            # A softmax of 0 and z is the logistic function of z.
            kernel, bias = kernel * [0, 1], bias * [0, 1]
        weights = network_weights(
            problem.scaling, [hidden, LayerWeights(kernel, bias)], self.variable_dtype
        )
        return self._predicting(rows.prototype, weights, **metadata)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        last = "sigmoid" if self.learned_task == "multilabel" else "linear"
        outputs = dense(weights, standardized(ops, weights, x), "sigmoid", last)
        return ops.softmax(outputs) if self.learned_task == "classification" else outputs

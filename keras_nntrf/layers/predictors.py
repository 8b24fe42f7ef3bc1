"""What all predicting layers share, and the RBF and MLP networks."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
import threadpoolctl

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.warning import warn
from keras_nntrf.compat.readout import with_readout
from keras_nntrf.data import checks, sampling
from keras_nntrf.data.columns import labels_as_given, to_array
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.outliers import cap_outliers, without_outlying_inputs
from keras_nntrf.data.scaling import Scaling, standardized
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import FrozenLayer, Weights
from keras_nntrf.layers.importances import WithImportances
from keras_nntrf.layers.schema import Importances, Schema
from keras_nntrf.layers.trained import TrainedLayer, dense, network_weights
from keras_nntrf.methods.network import decay as decay_choice
from keras_nntrf.methods.network.architecture import LayerWeights, forward
from keras_nntrf.methods.network.training import Problem
from keras_nntrf.methods.ridge import RidgePath, choose_ridge
from keras_nntrf.validation import calibration, neighbors
from keras_nntrf.validation.calibration import Calibration
from keras_nntrf.validation.equal_rows import EqualRows
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import over_distances
from keras_nntrf.validation.significance import significance

_COARSE_STEP = 0.1  # as a share of a target's standard deviation
_CALIBRATED_ROWS = 10_000


@dataclasses.dataclass(frozen=True)
class RBFSettings:
    """The constants of the radial basis function network, `RBFLayer`.

    Attributes:
        most_centers: The limit on the default `size`.
        num_neighbors: The nearest centres that give a bump its width.
        ridges, num_folds: The penalties to choose from, and the folds for that if rows are related.
        farthest: The clip on inputs, in typical row lengths, so that k-means keeps its precision.
    """

    most_centers: int = 200
    num_neighbors: int = 3
    ridges: tuple[float, ...] = tuple(np.logspace(-4, 3, 15))
    num_folds: int = 3
    farthest: float = 1e4


_RBF = RBFSettings()


class Predictor(FrozenLayer):
    """A layer that outputs a score per class, in the order of `classes`, or numeric targets."""

    keeps_absent_classes = True

    @property
    def classes(self) -> np.ndarray | None:
        """The classes or labels, in the order of the outputs. None for regression."""
        self._require_adapted()
        target = self.learned_target()
        return None if target.classes is None else labels_as_given(target.classes, target.given_as)

    @property
    def learned_task(self) -> str:
        """The task that `adapt` found: `"classification"`, `"multilabel"` or `"regression"`."""
        return self.learned_target().task

    def decode(self, scores: Any) -> np.ndarray:
        """Convert the layer's outputs, `(..., outputs)`, to each row's best class.

        With several labels, each that scores above one half is 1. Regression outputs are unchanged.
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

    def _check_rows(self, rows: Rows) -> None:
        if self.variable_dtype == "float32" and isinstance(rows.prototype.y, Numbers):
            _warn_of_rounded_targets(rows)


def _warn_of_rounded_targets(rows: Rows) -> None:
    targets = rows.summary.targets
    assert targets is not None
    steps, spreads = np.spacing(np.abs(targets.mean).astype(np.float32)), targets.deviation
    if (is_coarse := (steps > _COARSE_STEP * spreads) & (spreads > 0)).any():
        place = is_coarse.argmax()
        warn(
            f"`y` varies by only {spreads[place]:.3g} around {targets.mean[place]:.6g}, where "
            f"float32 has steps of {steps[place]:.3g}. Predictions will be rounded to those. "
            "Subtract the offset from `y`, and add it to the predictions."
        )


class DistancePredictor(Predictor):
    """The base of predictors that use distances between rows. Their scaling ignores outliers."""

    standardize: bool

    def _protected(self, rows: Rows) -> Rows:
        return cap_outliers(rows, inputs=False)

    def _scaling(self, table: Table) -> Scaling:
        # Centred even if not standardised, so that float32 resolves the points.
        return Scaling.centered(without_outlying_inputs(table), self.standardize)


def stored_points(
    name: str, points: np.ndarray, scaling: Scaling, dtype: str
) -> dict[str, np.ndarray]:
    """Return a layer's weights for input scaling, plus the standardised `points` under `name`."""
    shifted = (points + scaling.rounding_error(dtype)) * scaling.varies
    return {**scaling.weights(dtype), "in_use": scaling.varies, name: shifted}


def as_queries(ops: Ops, weights: Weights, x: Tensor) -> Tensor:
    """Scale raw rows like the stored training rows or RBF centres, to measure distances."""
    return standardized(ops, weights, x) * weights["in_use"]


@keras.saving.register_keras_serializable(package="keras_nntrf")
class RBFLayer(DistancePredictor):
    """A predictor that is a weighted sum of Gaussian bumps around k-means centres.

    A bump's width is the root mean square distance to its three nearest centres. The sums are
    fitted by ridge least squares, so class scores add up to 1 but may leave the range 0-1.

    Args:
        size: The number of centres. None is four times the root of the number of rows, up to 200.
        ridge: The penalty on the squared output weights. `"auto"` chooses it on held-out rows.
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

    @property
    def judges_held_out_rows(self) -> bool:
        return self.ridge == "auto"

    def _learn(self, table: Table, options: FitOptions, /) -> Fit:
        from sklearn.cluster import KMeans

        scaling = self._scaling(table)
        limit = _RBF.farthest * (np.linalg.norm(scaling.spread / scaling.scale) or 1.0)
        scaled = table.map_inputs(lambda x: np.clip(scaling.apply(x), -limit, limit))
        distinct = len(np.unique(scaled.x.astype(np.float32), axis=0))
        size = self.size or min(round(4 * len(table) ** 0.5), _RBF.most_centers, max(distinct, 2))
        if size > distinct:
            raise checks.TooLittleData(
                f"{size} centres need as many different rows, but `x` has {distinct}."
            )
        clustering = KMeans(size, random_state=checks.draw_seed(self.seed) % 2**32)
        # OpenMP's threads would hang in a forked process, and their number changes the rounding.
        with threadpoolctl.threadpool_limits(1, user_api="openmp"):
            centers = clustering.fit(scaled.x, sample_weight=table.weights).cluster_centers_
        squares = np.sort(neighbors.squared_distances(centers, centers), axis=1)
        widths = np.sqrt(squares[:, 1 : _RBF.num_neighbors + 1].mean(axis=1))

        def with_bumps(rows: Table) -> Table:
            return rows.map_inputs(
                lambda x: np.exp(-neighbors.squared_distances(x, centers) / (2 * widths**2))
            )

        ridge = self.ridge
        if isinstance(ridge, str):
            folds = InnerFolds(sampling.sample_rows(scaled, len(table), seed=0), _RBF.num_folds)
            ridge = choose_ridge(folds.mapped(with_bumps), _RBF.ridges)
        kernel, bias = RidgePath(with_bumps(scaled.replace(upstream=None))).solve(ridge)
        weights = stored_points("centers", centers, scaling, self.variable_dtype)
        weights |= {"widths": widths, "kernel": kernel, "bias": bias}
        return Fit(table.y.width, weights, refit=functools.partial(self._learn_with, ridge=ridge))

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        def combine(distances: Tensor) -> Tensor:
            return dense(weights, ops.exp(-distances / (2 * weights["widths"] ** 2)), "linear")

        return over_distances(ops, as_queries(ops, weights, x), weights["centers"], combine)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class MLPLayer(TrainedLayer, Predictor, WithImportances):
    """A predictor of probabilities or numbers by a network with one sigmoid hidden layer.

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
        self.size = checks.count("size", checks.optional_size(size))
        self.standardize = checks.flag("standardize", standardize)
        self.task = checks.task(task)

    def _learn(self, rows: Rows, options: FitOptions, /) -> Fit:
        problem = Problem.supervised(rows, self.size, self.standardize)
        reduction = self._train(problem, options)
        hidden, (kernel, bias) = reduction.training.layers()
        shares, by_chance = reduction.importances(self.iterations, pooled=False)
        if (units := problem.scalings.outputs) is not None:
            kernel, bias = kernel * units.spread, bias * units.spread + units.mean
        elif problem.network.has_two_classes:
            # A softmax of 0 and z is the logistic function of z.
            kernel, bias = kernel * [0, 1], bias * [0, 1]
        layers = [hidden, LayerWeights(kernel, bias)]
        weights = network_weights(problem.scaling, layers, self.variable_dtype)
        weights["limits"] = problem.scaling.limits(rows, self.variable_dtype)
        importances = Importances(shares.round(7).tolist(), by_chance)
        learned = self._trained(reduction, len(bias), weights, importances=importances)
        if self.judges_held_out_rows and rows.prototype.follows_supervised_layer and units is None:
            learned = _calibrated(learned, _calibration(problem, layers))
        return learned

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        task = schema.target.task
        last = "sigmoid" if task == "multilabel" else "linear"
        outputs = dense(weights, standardized(ops, weights, x), "sigmoid", last)
        outputs = ops.softmax(outputs) if task == "classification" else outputs
        return with_readout(weights, outputs, x, task)


def _calibration(problem: Problem, layers: list[LayerWeights]) -> Calibration:
    """Fit temperature scaling for an MLP on the previous pipeline layer's out-of-fold outputs."""
    sample = sampling.sample_rows(problem.rows, _CALIBRATED_ROWS, seed=0, keep_shares=True)
    held = sample.take(sample.can_be_judged).as_new_rows()
    logits = forward(layers, ["sigmoid", "linear"], problem.scaling.apply(held.x))
    folds = InnerFolds.all_held_out(held)
    threshold = decay_choice.SETTINGS.beyond_chance
    if EqualRows(sample).familiarity and significance(folds, logits) < threshold:
        # Nothing generalises, so calibrating would only erase what is known of repeated rows.
        return calibration.shared_slopes([1.0], held.y.width)
    return calibration.calibrate([logits], held, start=[0.5], among=sample)


def _calibrated(learned: Fit, found: Calibration) -> Fit:
    """Merge a probability calibration into an MLP's output weights, also in refits on folds."""
    weights, refit = dict(learned.weights), learned.refit
    assert refit is not None
    weights["kernel_2"] = weights["kernel_2"] * found.slopes
    weights["bias_2"] = found.logits([weights["bias_2"]])
    return learned.replace(weights=weights, refit=lambda rows: _calibrated(refit(rows), found))

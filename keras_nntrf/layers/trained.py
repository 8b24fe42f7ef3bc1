"""The layers whose `adapt` trains a network, and `fit_with_restarts` for a `build_mlp` model."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import Tensor
from keras_nntrf.backend.distribute import scope_of
from keras_nntrf.data import checks, columns
from keras_nntrf.data.backup import backing_up
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.outliers import cap_outliers
from keras_nntrf.data.scaling import Scaling, scaling_shapes
from keras_nntrf.data.sources import Source
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, require_dense
from keras_nntrf.data.targets import Classes
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import FrozenLayer, Weights
from keras_nntrf.layers.schema import Facts, Shapes
from keras_nntrf.methods.network.architecture import LayerWeights, Network, forward
from keras_nntrf.methods.network.decay import DecayObjective
from keras_nntrf.methods.network.fitting import train_network, warn_of_memorizing
from keras_nntrf.methods.network.keras_model import load_weights, task_of
from keras_nntrf.methods.network.reduction import Reduction
from keras_nntrf.methods.network.training import Problem, TrainingResult, TrainingSettings
from keras_nntrf.validation.folds import read_related


def _names(index: int) -> tuple[str, str]:
    suffix = f"_{index + 1}" if index else ""
    return f"kernel{suffix}", f"bias{suffix}"


def network_shapes(network: Network) -> Shapes:
    shapes = scaling_shapes(network.widths[0])
    for index, (units, row) in enumerate(network.shapes):
        shapes |= zip(_names(index), ((row - 1, units), (units,)), strict=True)
    return shapes


def network_weights(
    scaling: Scaling, layers: Sequence[LayerWeights], dtype: str
) -> dict[str, np.ndarray]:
    """Name a network's scaling and dense weights for storage. `layers` take scaled inputs."""
    weights, folded = scaling.fold(layers, dtype)
    for index, layer in enumerate(folded):
        weights |= zip(_names(index), layer, strict=True)
    return weights


def dense(weights: Weights, x: Tensor, *activations: str, first: int = 0) -> Tensor:
    """Pass `x` through one stored dense layer per activation, starting at layer `first`."""
    names = map(_names, range(first, first + len(activations)))
    layers = [LayerWeights(weights[kernel], weights[bias]) for kernel, bias in names]
    return forward(layers, activations, x)


def _checked(iterations: Any, restarts: Any, decay: Any, seed: Any) -> TrainingSettings:
    counts = checks.count("iterations", iterations), checks.count("restarts", restarts)
    return TrainingSettings(*counts, checks.amount_or_auto("decay", decay), checks.seed(seed))


class WithTrainingResult(FrozenLayer):
    """A mixin that reports the result of a layer's neural network training."""

    @property
    def training_result(self) -> TrainingResult | None:
        """The record of the layer's latest network training, or None if it has had none."""
        record = self.schema.facts.training if self.is_adapted() else None
        return None if record is None else record.result()


class IterativeLayer(WithTrainingResult):
    """A frozen layer whose `adapt` trains a network, with callbacks, validation and backups."""

    takes_streams = True

    def adapt(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        steps: int | None = None,
        verbose: int | str = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        memory_budget: int | None = None,
        backup_dir: str | os.PathLike[str] | None = None,
        validation_data: Any = None,
        groups: Any = None,
        cv: Any = None,
        unlabeled: Any = None,
        align_to: keras.Layer | None = None,
    ) -> None:
        """Train the network afresh. If this fails, the layer stays as it was.

        Args:
            x: Rows of numbers, with NaN for missing values: an array, list, tensor, DataFrame or
                dict of columns. Or a `tf.data.Dataset` or `PyDataset` of `(x, y)` or
                `(x, y, weight)`.
            y: Classes (text, booleans, integers, one-hot rows), several labels as rows of 0 and 1,
                or numeric targets.
            sample_weight: A weight per row. A weight of 2 counts as the row given twice.
            class_weight: A dict from label to weight, or `"balanced"`.
            steps: The number of elements to read from a dataset. Needed if it is endless.
            verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.
            callbacks: Keras callbacks. With restarts, an iteration is their epoch, and their
                model holds the best restart so far. `DeepMetricLayer` trains for 20 epochs.
            memory_budget: The most bytes of data to keep. Larger data is streamed, or refused
                by a layer that must hold its rows. The default is 2 GiB.
            backup_dir: A folder to save the training in as it goes. If it is killed, the same
                call resumes it. The backup is deleted at the end.
            validation_data: `(x, y)`, `(x, y, weight)` or a dataset that fits in memory. Its loss
                is the `val_loss` of callbacks, of the progress bar and of `plots.losses`.
                `DeepMetricLayer` also stops by it.
            groups: A group per row, such as its patient. The layer then holds out whole groups.
            cv: The folds that hold rows out: their number, or a splitter such as `TimeSeriesSplit`.
            unlabeled: For a reducer, more rows like `x` that have no labels. It guesses their
                classes and learns from those too, unless held-out labelled rows speak against it.
            align_to: For a reducer, an earlier one whose layout it is to keep.
        """
        with scope_of(self.strategy), backing_up(backup_dir) as backup:
            source = Source(x, y, sample_weight, class_weight, steps, memory_budget, groups, cv)
            options = FitOptions(verbose, callbacks, backup, validation_data)
            self._adapt(source, self._options_for(options, unlabeled, align_to))


class TrainedLayer(IterativeLayer):
    """A layer whose `adapt` trains a sigmoid network by quasi-Newton steps, with restarts."""

    def __init__(
        self, iterations: int, restarts: int, decay: float | str, seed: int | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        settings = _checked(iterations, restarts, decay, seed)
        self.iterations, self.restarts, self.decay, self.seed = settings

    def _training_settings(self) -> TrainingSettings:
        return _checked(self.iterations, self.restarts, self.decay, self.seed)

    @property
    def judges_held_out_rows(self) -> bool:
        return self.task is not None and self.decay == "auto"

    def _train(
        self,
        problem: Problem,
        options: FitOptions,
        objective: DecayObjective = DecayObjective.PREDICTION,
    ) -> Reduction:
        return train_network(problem, self._training_settings(), objective, options)[0]

    def _trained(
        self, reduction: Reduction, num_outputs: int, weights: dict[str, np.ndarray], **facts: Any
    ) -> Fit:
        """Package a trained network as a `Fit`. Refits keep its weight decay, and train once."""
        record, total_weight = reduction.training.record(), reduction.problem.rows.summary.weight

        def refit(rows: Table) -> Fit:
            # The loss is a sum over the rows, of which a fold has only a part.
            share = min(rows.weights.sum() / total_weight, 1)
            start = self._output_layer_for_fold(reduction, rows)
            return self._learn_with(rows, start, decay=record.decay * share, restarts=1)

        fit = Fit(num_outputs, weights, Facts(training=record, **facts), refit=refit)
        review = functools.partial(warn_of_memorizing, reduction)
        return fit.replace(gradients=reduction.gradients, review=review)

    def _output_layer_for_fold(self, whole: Reduction, rows: Table) -> LayerWeights | None:
        """Return the output layer from which a fold's training starts, or None for a random one."""
        return None


def fit_with_restarts(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    iterations: int = 100,
    restarts: int = 5,
    decay: float | str = "auto",
    seed: int | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    steps: int | None = None,
    verbose: int | str = "auto",
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    memory_budget: int | None = None,
    backup_dir: str | os.PathLike[str] | None = None,
    validation_data: Any = None,
    groups: Any = None,
    cv: Any = None,
) -> TrainingResult:
    """Train a `build_mlp` model several times from random weights, and leave the best in it.

    If training fails or is interrupted, the model keeps the weights it had. The arguments are
    those of `NNTrfLayer` and its `adapt`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> mlp = nntrf.build_mlp(2, 2, size=4)
    >>> result = nntrf.fit_with_restarts(mlp, x, y, restarts=3, seed=0, verbose=0)
    >>> result.losses.shape, mlp(x).shape[1]
    ((3,), 2)
    """
    given = _checked(iterations, restarts, decay, seed)
    task, strategy = task_of(model), getattr(model, "distribute_strategy", None)
    with scope_of(strategy), backing_up(backup_dir) as backup:
        options = FitOptions(verbose, callbacks, backup, validation_data)
        source = Source(x, y, sample_weight, class_weight, steps, memory_budget, groups, cv)
        rows = read_related(source, task, may_stream=True)
        rows = rows.for_training() if isinstance(rows, Table) else rows
        front = model.get_layer("standardize")
        size = model.get_layer("hidden").units
        problem = Problem.supervised(cap_outliers(_matched(rows, model)), size, front.enabled)
        weights, names = model.get_weights(), front.names
        try:
            objective = DecayObjective.HIDDEN_LAYER
            reduction, _ = train_network(problem, given, objective, options, model=model)
            warn_of_memorizing(reduction)
            result = reduction.training.record().result()
            load_weights(model, problem, reduction.training.layers())
        except BaseException:
            model.set_weights(weights)
            front.names = names
            raise
    return result


def _matched(rows: Rows, model: keras.Model) -> Rows:
    """Check that the rows fit the model's columns and outputs, and add any absent classes."""
    table = rows.prototype
    require_dense(table.x, "a `build_mlp` model")
    num_features, width = model.input_shape[-1], model.output_shape[-1]
    if table.x.shape[1] != num_features:
        raise ValueError(f"The model takes {num_features} columns, but `x` has {table.x.shape[1]}.")
    targets = table.y
    if targets.width == width:
        return rows
    if not isinstance(targets, Classes):
        raise ValueError(f"The model predicts {width} targets, but `y` has {targets.width}.")
    if set(targets.classes.tolist()) <= set(range(width)):
        # As in Keras, labels that are output indices need not all occur.
        return rows.with_classes(np.arange(width))
    raise ValueError(
        f"The model predicts {width} classes, but `y` has {targets.width}: "
        f"{columns.listing(targets.classes)}. Check `num_outputs` and `task` in `build_mlp`."
    )

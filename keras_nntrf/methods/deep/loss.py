"""The soft nearest-neighbour loss.

Each row is predicted by the other rows of its batch, whose votes fall off as `exp(-distance)`. This
is the objective of neighbourhood components analysis (Goldberger et al., 2004), with the plain
distances and the log loss of ModernNCA (Ye et al., 2025).
"""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_nntrf.backend import Tensor
from keras_nntrf.data import checks
from keras_nntrf.validation.neighbors import squared_distances

LEAST_PROBABILITY = 1e-7  # added before taking a log, as in Keras's cross-entropies
_LEAST_SQUARE = 1e-12  # the square root has no gradient at 0
_EXCLUDED = -1e30


class Batch(NamedTuple):
    """A batch of embedded rows, with their targets, weights and groups."""

    points: Tensor
    targets: Tensor  # (rows, targets)
    weights: Tensor
    units: Tensor  # a group id per row. Rows of one group do not vote for each other


def row_losses(rows: Batch, task: str) -> Tensor:
    """Return the loss of predicting each row from the others, `(rows,)`, or 0 if none can."""
    points = rows.points - ops.stop_gradient(ops.mean(rows.points, axis=0))  # centred for precision
    squares = squared_distances(points, points)
    distances = ops.sqrt(ops.maximum(squares, _LEAST_SQUARE))
    has_weight = rows.weights > 0
    may_vote = ops.logical_and(rows.units[:, None] != rows.units, has_weight)
    log_weights = ops.log(ops.where(has_weight, rows.weights, 1.0))
    logits = ops.where(may_vote, log_weights - distances, _EXCLUDED)
    votes = ops.exp(logits - ops.stop_gradient(ops.max(logits, axis=1, keepdims=True)))
    totals = ops.sum(votes, axis=1, keepdims=True)

    def for_classes() -> Tensor:
        is_classmate = ops.equal(_labels(rows.targets)[:, None], _labels(rows.targets))
        shares = ops.sum(ops.where(is_classmate, votes, 0.0), axis=1) / totals[:, 0]
        has_classmate = ops.any(ops.logical_and(is_classmate, may_vote), axis=1)
        return ops.where(has_classmate, -ops.log(shares + LEAST_PROBABILITY), 0.0)

    def for_labels() -> Tensor:
        shares = ops.matmul(votes, rows.targets) / totals
        right = ops.clip(ops.where(rows.targets > 0.5, shares, 1 - shares), 0.0, 1.0)
        return -ops.mean(ops.log(right + LEAST_PROBABILITY), axis=1)

    def for_numbers() -> Tensor:
        errors = ops.matmul(votes, rows.targets) / totals - rows.targets
        return ops.mean(ops.square(errors), axis=1)

    if task == "auto":
        are_classes, are_labels = _kind_of(rows.targets)
        others = ops.where(are_labels, for_labels(), for_numbers())
        losses = ops.where(are_classes, for_classes(), others)
    else:
        by_task = {"classification": for_classes, "multilabel": for_labels}
        losses = by_task.get(task, for_numbers)()
    if task == "classification":
        return losses
    return ops.where(ops.any(may_vote, axis=1), losses, 0.0)


def _labels(targets: Tensor) -> Tensor:
    """Return each row's class, `(rows,)`, from a column of classes or from one-hot rows."""
    return targets[:, 0] if targets.shape[1] == 1 else ops.argmax(targets, axis=1)


def _kind_of(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return two flags: whether the targets are classes, and whether they are all 0 or 1."""
    are_binary = ops.all(ops.logical_or(ops.equal(targets, 0), ops.equal(targets, 1)))
    if targets.shape[1] == 1:
        return ops.all(ops.equal(targets, ops.round(targets))), are_binary
    return ops.logical_and(are_binary, ops.all(ops.equal(ops.sum(targets, axis=1), 1))), are_binary


@keras.saving.register_keras_serializable(package="keras_nntrf")
class SoftNeighborLoss(keras.losses.Loss):
    """A loss that trains any model's outputs for nearest-neighbour prediction.

    Each row is predicted by the other rows of its batch. Their votes are in proportion to
    `weight * exp(-distance)`, with Euclidean distances between the outputs. A row's loss is the log
    loss of that prediction, or for numbers its squared error. A row without a classmate in its
    batch has a loss of 0. So shuffle the rows, and take batches several times as large as the
    number of classes.

    Args:
        task: `"classification"` for class indices or one-hot rows, `"multilabel"` for rows of 0 and
            1, or `"regression"`. `"auto"` tells from each batch, and takes a column of whole
            numbers as classes.
        reduction, name, dtype: As for Keras's losses.

    Example:

    >>> import keras
    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> model = keras.Sequential([keras.layers.Dense(32, "silu"), keras.layers.Dense(2)])
    >>> model.compile("adam", nntrf.SoftNeighborLoss())
    >>> history = model.fit(x, y, batch_size=250, epochs=2, verbose=0)
    """

    def __init__(
        self,
        task: str = "auto",
        *,
        reduction: str | None = "sum_over_batch_size",
        name: str = "soft_neighbor_loss",
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.task = checks.task(task)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        # Keras passes `call` no weights, but the votes need them, so they travel with `y`.
        targets = ops.cast(ops.convert_to_tensor(y_true), self.dtype)
        if len(targets.shape) == 1:
            targets = targets[:, None]
        if len(targets.shape) != 2 or len(ops.shape(ops.convert_to_tensor(y_pred))) != 2:
            raise ValueError(
                "`SoftNeighborLoss` needs outputs of shape (rows, size), and `y` of shape (rows,) "
                "or (rows, targets). End the model with a pooling or `Flatten`, and a `Dense`."
            )
        weights = ops.ones_like(targets[:, 0])
        if sample_weight is not None:
            given = ops.cast(ops.convert_to_tensor(sample_weight), self.dtype)
            weights = sample_weight = weights * ops.reshape(given, (-1,))
        return super().__call__({"targets": targets, "weights": weights}, y_pred, sample_weight)

    def call(self, y_true: dict[str, Tensor], y_pred: Tensor) -> Tensor:
        rows = Batch(y_pred, y_true["targets"], y_true["weights"], ops.arange(ops.shape(y_pred)[0]))
        return row_losses(rows, self.task)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "task": self.task}


@keras.saving.register_keras_serializable(package="keras_nntrf")
class DrawnBatchLoss(SoftNeighborLoss):
    """The `SoftNeighborLoss` for the batches that `DeepMetricLayer` draws.

    The last column of `y` holds each row's group id, so that copies of a row and rows of one group
    cannot give away each other's label. A batch is cut into `num_blocks` equal parts, and rows
    vote within their part, which keeps the distance matrices in the CPU's cache.
    """

    def __init__(self, task: str, num_blocks: int = 1, **kwargs: Any) -> None:
        super().__init__(task, **kwargs)
        self.num_blocks = num_blocks

    def call(self, y_true: dict[str, Tensor], y_pred: Tensor) -> Tensor:
        targets, units = y_true["targets"][:, :-1], y_true["targets"][:, -1]
        fields = (y_pred, targets, y_true["weights"], units)
        blocks = map(Batch, *(ops.split(field, self.num_blocks) for field in fields))
        return ops.concatenate([row_losses(block, self.task) for block in blocks])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_blocks": self.num_blocks}

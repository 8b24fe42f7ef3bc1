"""The losses, and the predictions that go with them.

The processor's engine has the same losses, with their gradients derived by hand.
"""

import numpy as np
import scipy.special
from keras import ops

from keras_nntrf.backend import Tensor
from keras_nntrf.data.streaming.stream import Rows
from keras_nntrf.data.targets import Classes, Numbers


def per_row(loss: str, outputs: Tensor, y: Tensor) -> Tensor:
    """Each row's loss, as a column. For "softmax", `y` is a column of class indices."""
    if loss == "softmax":
        is_class = ops.equal(y, ops.arange(outputs.shape[-1], dtype="float32"))
        terms = ops.where(is_class, -ops.log_softmax(outputs), 0.0)
    elif loss == "logistic":
        terms = ops.softplus((1 - 2 * y) * outputs)
    else:
        terms = ops.square(outputs - y)
    return ops.sum(terms, axis=-1, keepdims=True)


def predictions(loss: str, outputs: np.ndarray) -> np.ndarray:
    """Standardised numbers, or a probability per class or label. One output gives two classes."""
    if loss == "softmax":
        return scipy.special.softmax(outputs, axis=1)
    if loss == "logistic":
        return scipy.special.expit(outputs * [-1, 1] if outputs.shape[1] == 1 else outputs)
    return outputs


def of_best_constant(rows: Rows) -> float:
    """The summed loss of predicting the same for every row."""
    targets, weight = rows.layout.y, rows.summary.weight
    if isinstance(targets, Numbers):  # which are standardised
        return weight * targets.width
    totals = rows.total(lambda chunk: chunk.weights @ chunk.y.matrix(), width=targets.width)
    shares = np.clip(totals / weight, 0, 1)
    outcomes = shares if isinstance(targets, Classes) else [shares, 1 - shares]
    return float(weight * scipy.special.entr(outcomes).sum())

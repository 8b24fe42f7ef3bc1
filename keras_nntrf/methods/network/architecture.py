"""A dense network: its shape, its parameters as one vector, its forward pass and its loss.

Valls, Aler, Galván and Camacho (2021) train `y = out(W2 S(W1 x + b1) + b2)`, where S is the
logistic sigmoid. As in R's `nnet`, which they use, the starting weights are uniform on ±0.7 and the
loss is a sum over the rows. `fused.py` has the same losses with their gradients derived by hand.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import scipy.special
from keras import ops

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers


def row_losses(loss: str, outputs: Tensor, y: Tensor) -> Tensor:
    """Return a network's loss per row, `(rows, 1)`. For "softmax", `y` holds class indices."""
    if loss == "softmax":
        is_class = ops.equal(y, ops.arange(outputs.shape[-1], dtype="float32"))
        terms = ops.where(is_class, -ops.log_softmax(outputs), 0.0)
    elif loss == "logistic":
        terms = ops.softplus((1 - 2 * y) * outputs)
    else:
        terms = ops.square(outputs - y)
    return ops.sum(terms, axis=-1, keepdims=True)


def to_predictions(loss: str, outputs: np.ndarray) -> np.ndarray:
    """Convert a network's logits to probabilities, except for regression. One gives two classes."""
    if loss == "softmax":
        return scipy.special.softmax(outputs, axis=1)
    if loss == "logistic":
        return scipy.special.expit(outputs * [-1, 1] if outputs.shape[1] == 1 else outputs)
    return outputs


def loss_of_best_constant(rows: Rows) -> float:
    """Return the summed loss of the best constant prediction."""
    targets, weight = rows.prototype.y, rows.summary.weight
    if isinstance(targets, Numbers):  # numeric targets are standardised
        return weight * targets.width
    totals = rows.total(lambda chunk: chunk.weights @ chunk.y.matrix(), width=targets.width)
    shares = np.clip(totals / weight, 0, 1)
    outcomes = shares if isinstance(targets, Classes) else [shares, 1 - shares]
    return float(weight * scipy.special.entr(outcomes).sum())


INITIAL_RANGE = 0.7


class LayerWeights(NamedTuple):
    kernel: Tensor  # (inputs, units), as in Keras
    bias: Tensor


def forward(layers: Sequence[LayerWeights], activations: Sequence[str], x: Tensor) -> Tensor:
    """Pass rows, dense or sparse, through layers that are "sigmoid" or "linear"."""
    ops = backend.ops_for(layers[0].kernel)
    for (kernel, bias), activation in zip(layers, activations, strict=True):
        x = backend.matmul(ops, x, kernel) + bias
        if activation == "sigmoid":
            x = ops.sigmoid(x)
    return x


class Network(NamedTuple):
    """A dense network's layer widths and its loss: "logistic", "softmax" or "squared".

    Hidden layers are sigmoid, except those whose indices are in `linear`. In the vector of
    parameters each layer has a row per unit, with the bias last.
    """

    widths: tuple[int, ...]
    loss: str
    linear: tuple[int, ...] = ()

    @classmethod
    def three_layer(cls, num_features: int, size: int, num_outputs: int, task: str) -> "Network":
        if task == "regression":
            return cls((num_features, size, num_outputs), "squared")
        if task == "multilabel":
            return cls((num_features, size, num_outputs), "logistic")
        if num_outputs == 2:
            return cls((num_features, size, 1), "logistic")
        return cls((num_features, size, num_outputs), "softmax")

    @property
    def has_two_classes(self) -> bool:
        """Whether a single output stands for the second of two classes."""
        return self.loss == "logistic" and self.widths[-1] == 1

    @property
    def num_free_outputs(self) -> int:
        """The outputs' degrees of freedom, which for a softmax over C classes are C - 1."""
        return self.widths[-1] - (self.loss == "softmax")

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(units, inputs + 1) for inputs, units in itertools.pairwise(self.widths)]

    @property
    def activations(self) -> list[str]:
        hidden = range(len(self.widths) - 2)
        return ["linear" if index in self.linear else "sigmoid" for index in hidden] + ["linear"]

    @property
    def num_parameters(self) -> int:
        return sum(units * width for units, width in self.shapes)

    def draw(self, seed: int, restart: int) -> np.ndarray:
        generator = np.random.default_rng([seed, restart])
        return generator.uniform(-INITIAL_RANGE, INITIAL_RANGE, self.num_parameters)

    def pack(self, layers: Sequence[LayerWeights]) -> np.ndarray:
        return np.concatenate([np.column_stack([k.T, bias]).ravel() for k, bias in layers])

    def unpack(self, parameters: Tensor) -> list[LayerWeights]:
        ops, layers, start = backend.ops_for(parameters), [], 0
        for units, width in self.shapes:
            rows = ops.reshape(parameters[start : start + units * width], (units, width))
            layers.append(LayerWeights(ops.transpose(rows[:, :-1]), rows[:, -1]))
            start += units * width
        return layers

    def predict(self, layers: Sequence[LayerWeights], x: np.ndarray) -> np.ndarray:
        return to_predictions(self.loss, forward(layers, self.activations, x))

    def summed_loss(self, parameters: Tensor, x: Tensor, y: Tensor, row_weights: Tensor) -> Tensor:
        """Return a network's weighted loss summed over rows, as a tensor, without weight decay."""
        outputs = forward(self.unpack(parameters), self.activations, x)
        return keras.ops.sum(row_weights * row_losses(self.loss, outputs, y))


@dataclasses.dataclass(frozen=True)
class Scalings:
    """The scalings of a network's inputs and of its targets."""

    inputs: Scaling
    outputs: Scaling | None = None  # only numbers are scaled

    def wanted_outputs(self, table: Table) -> np.ndarray:
        """Return a network's scaled targets as a matrix, or its inputs if the table has none."""
        values = table.x if table.targets is None else table.y.values.reshape(len(table), -1)
        return values if self.outputs is None else self.outputs.apply(values)

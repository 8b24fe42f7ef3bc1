"""A dense network: its shape, its parameters as one vector, and its forward pass."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.method import losses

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
    """Layer widths from inputs to outputs, and the loss: "logistic", "softmax" or "squared".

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
        """The probabilities of C classes can differ in only C - 1 ways."""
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
        return losses.predictions(self.loss, forward(layers, self.activations, x))

    def summed_loss(self, parameters: Tensor, x: Tensor, y: Tensor, row_weights: Tensor) -> Tensor:
        """The loss without decay, on tensors."""
        outputs = forward(self.unpack(parameters), self.activations, x)
        return keras.ops.sum(row_weights * losses.per_row(self.loss, outputs, y))

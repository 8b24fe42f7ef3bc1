"""A dense network as one flat vector of parameters."""

import dataclasses
import itertools

import numpy as np
import scipy.special

INITIAL_RANGE = 0.7

Dense = tuple[np.ndarray, np.ndarray]  # kernel (inputs, units) and bias, as in Keras


@dataclasses.dataclass(frozen=True)
class Network:
    """Layer widths from inputs to outputs, and the loss: "logistic", "softmax" or "squared".

    Hidden layers are sigmoid, except those whose indices are in `linear`. Each layer's parameters
    are stored as a row per unit, with the bias last.
    """

    widths: tuple[int, ...]
    loss: str
    linear: tuple[int, ...] = ()

    @classmethod
    def three_layer(cls, num_features: int, size: int, num_outputs: int, task: str) -> "Network":
        if task == "regression":
            return cls((num_features, size, num_outputs), "squared")
        if num_outputs == 2:
            return cls((num_features, size, 1), "logistic")
        return cls((num_features, size, num_outputs), "softmax")

    def resized(self, size: int) -> "Network":
        """This three-layer network with another number of hidden units."""
        return dataclasses.replace(self, widths=(self.widths[0], size, self.widths[-1]))

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(units, inputs + 1) for inputs, units in itertools.pairwise(self.widths)]

    @property
    def bounds(self) -> list[tuple[int, int]]:
        """Where each layer starts and ends in the vector."""
        ends = itertools.accumulate((units * row for units, row in self.shapes), initial=0)
        return list(itertools.pairwise(ends))

    @property
    def num_parameters(self) -> int:
        return self.bounds[-1][1]

    def draw(self, seed: int, restart: int) -> np.ndarray:
        generator = np.random.default_rng([seed, restart])
        return generator.uniform(-INITIAL_RANGE, INITIAL_RANGE, self.num_parameters)

    def pack(self, layers: list[Dense]) -> np.ndarray:
        return np.concatenate([np.column_stack([k.T, bias]).ravel() for k, bias in layers])

    def unpack(self, parameters: np.ndarray) -> list[Dense]:
        rows = [
            parameters[start:end].astype(np.float64).reshape(shape)
            for (start, end), shape in zip(self.bounds, self.shapes, strict=True)
        ]
        return [(layer[:, :-1].T, layer[:, -1]) for layer in rows]

    def positions_in(self, wider: "Network") -> np.ndarray:
        """Where this network's parameters sit in a wider one whose other units are idle."""
        positions = []
        for (units, row), (_, stride), (start, _) in zip(
            self.shapes, wider.shapes, wider.bounds, strict=True
        ):
            within = np.append(np.arange(row - 1), stride - 1)
            positions.append((start + stride * np.arange(units)[:, None] + within).ravel())
        return np.concatenate(positions)

    def in_use(self, varies: np.ndarray) -> np.ndarray:
        """A mask of all parameters but those that read a constant column."""
        mask = np.ones(self.num_parameters, bool)
        mask[: self.bounds[0][1]] = np.tile(np.append(varies, True), self.widths[1])
        return mask


def probabilities(logits: np.ndarray) -> np.ndarray:
    """One column per class, also from the single logit of two classes."""
    if logits.shape[1] == 1:
        return scipy.special.expit(logits * [-1, 1])
    return scipy.special.softmax(logits, axis=1)

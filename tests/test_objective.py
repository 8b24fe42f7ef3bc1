import numpy as np
import pytest
from helpers import close
from keras import ops
from scipy.special import expit, log_softmax

from keras_nntrf.data.features import Features
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Targets
from keras_nntrf.training.blocks import to_blocks
from keras_nntrf.training.network import Network
from keras_nntrf.training.objective import loss_and_gradient
from keras_nntrf.training.problem import Problem

NETWORKS = [
    Network((3, 4, 1), "logistic"),
    Network((3, 2, 5), "softmax"),
    Network((3, 4, 2), "squared"),
    Network((3, 4, 1, 4, 3), "squared", linear=(1,)),
]


def loss_by_hand(network, parameters, x, y, weights, decay):
    layers = network.unpack(parameters)
    for index, (kernel, bias) in enumerate(layers):
        x = x @ kernel + bias
        if index < len(layers) - 1 and index not in network.linear:
            x = expit(x)
    if network.loss == "squared":
        losses = ((x - y) ** 2).sum(axis=1)
    else:
        logits = np.hstack([0 * x, x]) if network.loss == "logistic" else x
        losses = -log_softmax(logits, axis=1)[np.arange(len(y)), y]
    return weights @ losses + decay * parameters @ parameters


@pytest.mark.parametrize("members", [(), (2,)])
@pytest.mark.parametrize("network", NETWORKS)
def test_loss_by_hand_and_gradient_by_finite_differences(network, members, rng):
    x, weights, outputs = rng.normal(size=(1100, 3)), rng.random(1100), network.widths[-1]
    if network.loss == "squared":
        y = rng.normal(size=(1100, outputs))
    else:
        y = rng.integers(max(outputs, 2), size=1100)
    points = rng.normal(size=(*members, network.num_parameters)).astype(np.float32)
    table = Table(Features(x), Targets(y), weights)
    units = Scaling(np.zeros(outputs), np.ones(outputs)) if network.loss == "squared" else None
    blocks = to_blocks(Problem(network, table, Scaling(np.zeros(3), np.ones(3)), units), table)
    losses, gradients = loss_and_gradient(
        network, blocks, ops.convert_to_tensor(points), 1.0, ops.full(members, 0.3)
    )

    def by_hand(point):
        return loss_by_hand(network, point.astype(float), x, y, weights, 0.3)

    for member in np.ndindex(members):
        point = points[member]
        close(np.asarray(losses)[member], by_hand(point))
        nudges = 1e-5 * np.eye(len(point))
        slopes = [(by_hand(point + nudge) - by_hand(point - nudge)) / 2e-5 for nudge in nudges]
        close(np.asarray(gradients)[member], slopes, 1e-3)


def test_starting_weights_are_uniform_and_differ_by_restart():
    network = Network((100, 20, 3), "softmax")
    first, second = network.draw(0, 0), network.draw(0, 1)
    assert 0.69 < np.abs(first).max() <= 0.7
    assert first.std() == pytest.approx(0.7 / 3**0.5, rel=0.05)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1

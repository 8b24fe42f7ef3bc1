from unittest import mock

import numpy as np
import pytest
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_softmax

from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.network import processor
from keras_nntrf.methods.network.architecture import Network, Scalings
from keras_nntrf.methods.network.engines import AcceleratorEngine
from keras_nntrf.methods.network.processor import ProcessorEngine

NETWORKS = [
    Network((3, 4, 1), "logistic"),
    Network((3, 2, 5), "softmax"),
    Network((3, 4, 2), "squared"),
    Network((3, 4, 1, 4, 3), "squared", linear=(1,)),
]


def loss_by_hand(network, parameters, x, y, weights):
    layers = network.unpack(parameters.astype(float))
    for index, (kernel, bias) in enumerate(layers):
        x = x @ kernel + bias
        if index < len(layers) - 1 and index not in network.linear:
            x = expit(x)
    if network.loss == "squared":
        losses = ((x - y) ** 2).sum(axis=1)
    else:
        logits = np.hstack([0 * x, x]) if network.loss == "logistic" else x
        losses = -log_softmax(logits, axis=1)[np.arange(len(y)), y]
    return weights @ losses


def random_case(network, num_rows, rng):
    """Rows for the network, as `loss_by_hand` takes them and as an engine does."""
    width, outputs = network.widths[0], network.widths[-1]
    x, weights = rng.normal(size=(num_rows, width)), rng.random(num_rows)
    if network.loss == "squared":
        y = rng.normal(size=(num_rows, outputs))
    else:
        y = rng.integers(max(outputs, 2), size=num_rows)
    scalings = Scalings(Scaling(np.zeros(width), np.ones(width)))
    return (x, y, weights), (Table(x, Numbers(y), weights), scalings)


def on_the_backend(table, scalings):
    return AcceleratorEngine(table, scalings, None)


@pytest.mark.parametrize("engine", [ProcessorEngine, on_the_backend])
@pytest.mark.parametrize("network", NETWORKS)
def test_loss_by_hand_and_gradient_by_finite_differences(network, engine, rng):
    rows, given = random_case(network, 1100, rng)
    points = rng.normal(size=(2, network.num_parameters)).astype(np.float32)
    for point, values in zip(points, engine(*given).evaluate(network, points), strict=True):
        close(values[0], loss_by_hand(network, point, *rows))
        rises = [
            loss_by_hand(network, point + nudge, *rows)
            - loss_by_hand(network, point - nudge, *rows)
            for nudge in 1e-5 * np.eye(len(point))
        ]
        close(values[1:], np.array(rises) / 2e-5, 1e-3)


@pytest.mark.parametrize("always_blas", [False, True])
@given(
    st.integers(1, 3000),
    st.lists(st.integers(1, 150), min_size=3, max_size=4),
    st.sampled_from(["softmax", "squared"]),
    st.sampled_from([0.1, 1, 30]),
)
def test_the_processor_is_right_for_any_shape_and_when_saturated(
    always_blas, num_rows, widths, loss, scale
):
    network, rng = Network((*widths[:-1], widths[-1] + 1), loss), np.random.default_rng(0)
    rows, given = random_case(network, num_rows, rng)
    point, slant = rng.normal(size=(2, network.num_parameters)).astype(np.float32)
    point, nudge = point * np.float32(scale), 1e-6 * slant.astype(float)
    with mock.patch.object(processor, "blas_is_quick_on_small_matrices", lambda: always_blas):
        (values,) = ProcessorEngine(*given).evaluate(network, point[None])
    close(values[0], loss_by_hand(network, point, *rows), 1e-4)
    rise = loss_by_hand(network, point + nudge, *rows) - loss_by_hand(network, point - nudge, *rows)
    assert values[1:] @ slant == pytest.approx(rise / 2e-6, abs=3e-3 * np.linalg.norm(values[1:]))


def test_starting_weights_are_uniform_and_differ_by_restart():
    network = Network((100, 20, 3), "softmax")
    first, second = network.draw(0, 0), network.draw(0, 1)
    assert 0.69 < np.abs(first).max() <= 0.7
    assert first.std() == pytest.approx(0.7 / 3**0.5, rel=0.05)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1

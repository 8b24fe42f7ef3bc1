"""PyTorch's tensors, loaders and modules. Run with KERAS_BACKEND=torch."""

import types
from unittest import mock

import keras
import numpy as np
import onnxruntime
import pytest
from helpers import LAYERS, REDUCERS, X, Y, adapted, close, make_table, pipeline_of, wrap

import keras_nntrf as nntrf
from keras_nntrf.backend import on_device_of, with_gradients

if keras.backend.backend() != "torch":
    pytest.skip("needs the PyTorch backend", allow_module_level=True)

import torch

pytestmark = pytest.mark.every_backend


@pytest.mark.parametrize("name", ["nntrf", "nonlinear", "knn"])
def test_tensors_and_loaders_give_what_arrays_do(name):
    expected = adapted(LAYERS[name](), X, Y)(X)
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    close(adapted(LAYERS[name](), x, y)(x), expected, 1e-4)
    rows = torch.utils.data.TensorDataset(x.detach(), y)
    for batch_size in (50, None):
        close(
            adapted(LAYERS[name](), torch.utils.data.DataLoader(rows, batch_size))(X),
            expected,
            1e-4,
        )


@pytest.mark.parametrize("name", REDUCERS)
def test_gradients_pass_through_a_frozen_layer_in_a_module(name):
    layer = adapted(LAYERS[name](), X, Y)
    module = torch.nn.Sequential(torch.nn.Identity(), layer)
    x = torch.tensor(X[:20], dtype=torch.float32, requires_grad=True)
    module(x)[:, 0].sum().backward()
    step = np.array([0.01, 0, 0, 0])
    by_differences = (layer(X[:20] + step) - layer(X[:20] - step))[:, 0] / 0.02
    assert np.median(np.abs(x.grad[:, 0] - by_differences)) < 0.02 * by_differences.abs().max()
    assert not any(parameter.requires_grad for parameter in module.parameters())


def test_a_search_and_compare_take_a_table_with_text():
    frame, y = make_table()
    space = nntrf.NNTrfHyperModel(size=2, iterations=30, sigmoid=False, decay=0.1, hidden_size=None)
    (tuner := nntrf.NNTrfTuner(space)).search(frame, y, verbose=0)
    (model,) = tuner.get_best_models()
    assert np.mean(model.predictor.decode(model.predict(frame)) == y) > 0.9
    methods = {"reducers": {"r": LAYERS["nonlinear"]()}, "predictors": {"p": nntrf.KNNLayer()}}
    assert nntrf.compare(frame, y, verbose=0, **methods).score.mean() > 0.85


def test_a_loader_is_predicted():
    model = pipeline_of([LAYERS["nntrf"](), LAYERS["mlp"]()], X, Y)
    rows = torch.utils.data.TensorDataset(torch.tensor(X, dtype=torch.float32), torch.tensor(Y))
    close(model.predict(torch.utils.data.DataLoader(rows, 50), verbose=0), model(X), 1e-4)


@pytest.mark.parametrize("name", [*REDUCERS, "knn", "pnn"])
def test_autocast_changes_no_output(name):
    layer, x = adapted(LAYERS[name](), X, Y), torch.tensor(X, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        inside = layer(x)
    close(inside, layer(x))


def test_the_deep_reducer_trains_without_the_callers_gradients():
    with torch.no_grad():
        inside = adapted(LAYERS["deep_metric"](), X, Y)
    close(inside(X), adapted(LAYERS["deep_metric"](), X, Y)(X), 1e-4)


@pytest.mark.parametrize("batch_size", [4, 50])
def test_a_loader_of_lists_gives_rows(batch_size):
    pairs = list(zip(X.tolist(), X[:, :2].tolist(), strict=True))
    layer = adapted(nntrf.KNNLayer(1), torch.utils.data.DataLoader(pairs, batch_size))
    close(layer(X), X[:, :2])


def test_inputs_follow_the_layer_to_its_device():
    layer = adapted(LAYERS["nntrf"](), X, Y)
    moved = on_device_of(types.SimpleNamespace(value=torch.empty(1, device="meta")), layer(X))
    assert moved.is_meta


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_traced_layer_follows_its_inputs_at_any_number_of_rows(name):
    layer, x = adapted(LAYERS[name](), X, Y), torch.tensor(X, dtype=torch.float32)
    traced = torch.jit.trace(torch.nn.Sequential(layer), x[:40], check_trace=False)
    for rows in (x[40:80], x[-3:], x.repeat(5, 1)):
        close(traced(rows), layer(rows), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_users_own_model_exports_to_onnx(name, tmp_path):
    model, x = wrap(adapted(LAYERS[name](), X, Y), keras.layers.Dense(2)), X.astype("float32")
    expected = model.predict(x, verbose=0)
    model.export(tmp_path / "own.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "own.onnx")
    close(session.run(None, {session.get_inputs()[0].name: x})[0], expected, 1e-3)


def test_training_turns_off_autocast_on_the_device_of_keras(monkeypatch):
    on_gpu = mock.Mock(torch.Tensor, is_meta=False, device=torch.device("cuda"))
    monkeypatch.setattr(keras.ops, "zeros", lambda _: on_gpu)
    torch.set_autocast_enabled("cuda", True)
    try:
        with with_gradients():
            assert not torch.is_autocast_enabled("cuda")
        assert torch.is_autocast_enabled("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)

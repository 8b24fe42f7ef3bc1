"""Each stage of the method, on a problem that goes well with it and poorly without it."""

import dataclasses

import numpy as np
import pytest
from helpers import adapted
from sklearn.metrics import average_precision_score, log_loss, r2_score

import keras_nntrf as nntrf
from keras_nntrf.methods.kernel.settings import EUCLIDEAN, MAHALANOBIS, PIECEWISE

SETTINGS = nntrf.KernelRidgeLayer._kernel_settings


def without_map(name):
    return {"feature_maps": tuple(pair for pair in SETTINGS.feature_maps if pair[0] != name)}


def with_and_without(problem, switched_off, **shared):
    """The median accuracy over three draws of a problem, with a stage and without."""

    def accuracy(seed, changes):
        x, y = problem(np.random.default_rng(seed))
        layer, half = nntrf.KernelRidgeLayer(task="classification", seed=seed), len(x) // 2
        layer._kernel_settings = dataclasses.replace(SETTINGS, **shared, **changes)
        found = adapted(layer, x[:half], y[:half]).transform_array(x[half:], "float32")
        return np.mean(found.argmax(axis=1) == y[half:])

    return [np.median([accuracy(seed, c) for seed in range(3)]) for c in ({}, switched_off)]


@pytest.mark.slow
def test_the_euclidean_map_finds_classes_that_differ_a_little_in_every_column():
    def wider_cloud(rng):
        y = np.arange(400) % 2
        return rng.normal(size=(400, 150)) * (1 + 0.3 * y[:, None]), y

    good, poor = with_and_without(wider_cloud, without_map(EUCLIDEAN))
    assert good > 0.9 > 0.85 > poor


@pytest.mark.parametrize("switched_off", [without_map(MAHALANOBIS), {"matrix_steps": 0}])
@pytest.mark.slow
def test_the_learned_metric_finds_a_few_directions_among_noise(switched_off):
    def rotated_doughnut(rng):
        return nntrf.datasets.make_doughnut(1000, num_noise=6, rotate=True, seed=rng.integers(99))

    good, poor = with_and_without(rotated_doughnut, switched_off)
    assert good > 0.85 > 0.75 > poor


@pytest.mark.slow
def test_the_piecewise_map_finds_thresholds_in_a_long_tailed_column():
    def bands(rng):
        logs = rng.uniform(-6, 6, (600, 3))
        return np.exp(logs), (logs[:, 0] // 3 % 2).astype(int)

    good, poor = with_and_without(bands, without_map(PIECEWISE))
    assert good > 0.95 > 0.9 > poor


@pytest.mark.slow
def test_error_weighted_centres_resolve_a_small_patch_of_fine_detail():
    def chessboard_in_a_corner(rng):
        x = rng.random((4000, 2))
        squares = (x * 12).astype(int).sum(axis=1) % 2
        is_corner = x.max(axis=1) < 1 / 3
        x[2000:], y = x[2000:] / 3, np.where(is_corner, squares, 0)
        y[2000:] = (x[2000:] * 12).astype(int).sum(axis=1) % 2
        return x, y

    few = {"num_centers": 60, "num_centers_in_folds": 60, "scale_centers": 60}
    good, poor = with_and_without(chessboard_in_a_corner, {"error_weighted_centers": False}, **few)
    assert good > poor + 0.03


def predicted_with_and_without(switched_off, x, y, new):
    layers = [nntrf.KernelRidgeLayer(seed=0) for _ in range(2)]
    layers[1]._kernel_settings = dataclasses.replace(SETTINGS, **switched_off)
    return [adapted(layer, x, y).transform_array(new, "float32") for layer in layers]


def test_calibration_makes_the_probabilities_of_many_classes_sure(rng):
    y = np.arange(800) % 20
    x = rng.normal(size=(20, 12))[y] + 0.5 * rng.normal(size=(800, 12))
    found = predicted_with_and_without({"calibrate": False}, x[:400], y[:400], x[400:])
    good, poor = (log_loss(y[400:], p) for p in found)
    assert 3 * good < poor


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.filterwarnings("ignore:The layer has learned")
def test_the_linear_member_finds_a_signal_in_a_faint_direction(seed):
    rng = np.random.default_rng(seed)
    amounts, shapes = rng.normal(size=(300, 7)), rng.normal(size=(7, 150))
    x = (amounts * [0.004, *[1] * 6]) @ shapes + 0.001 * rng.normal(size=(300, 150))
    found = predicted_with_and_without({"linear_ridges": None}, x[:100], amounts[:100, 0], x[100:])
    good, poor = (r2_score(amounts[100:, 0], p) for p in found)
    assert good > 0.95 > 0.5 > poor


@pytest.mark.slow
def test_scaling_a_rare_class_gives_it_a_say_in_the_metrics(rng):
    x = rng.normal(size=(6000, 16))
    y = np.where(
        np.linalg.norm(x[:, 1:3] - 1, axis=1) < 0.4, 2, x[:, 0] + 0.5 * rng.normal(size=6000) > 0
    )
    found = predicted_with_and_without({"scale_rare_classes": False}, x[:1500], y[:1500], x[1500:])
    good, poor = (average_precision_score(y[1500:] == 2, p[:, 2]) for p in found)
    assert good > poor + 0.1


@pytest.mark.slow
def test_rounds_of_the_metric_find_a_wavy_border_among_noise(rng):
    u = rng.uniform(-1, 1, (2500, 12))
    x, y = u @ np.linalg.qr(rng.normal(size=(12, 12)))[0], u[:, 1] > 0.5 * np.sin(6 * u[:, 0])
    found = predicted_with_and_without({"matrix_steps": 1}, x[:1500], y[:1500], x[1500:])
    good, poor = (np.mean(p.argmax(axis=1) == y[1500:]) for p in found)
    assert good > 0.93 > 0.9 > poor

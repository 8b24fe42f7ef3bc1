import numpy as np
import pytest
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Labels
from keras_nntrf.validation import calibration


def labelled(targets):
    return Table(np.empty((len(targets.values), 0)), targets, np.ones(len(targets.values)))


def drawn(logits, rng):
    y = (softmax(logits, axis=1).cumsum(axis=1) < rng.random((len(logits), 1))).sum(axis=1)
    return labelled(Classes(y, np.arange(logits.shape[1])))


@given(st.integers(0, 1000), st.sampled_from([0.5, 3]))
def test_it_recovers_the_slopes_that_drew_the_classes(seed, slope):
    rng = np.random.default_rng(seed)
    useful, noise = rng.normal(size=(2, 4000, 3))
    found = calibration.calibrate([useful, noise], drawn(slope * useful, rng), [1, 1])
    assert found.slopes[0] == pytest.approx([slope] * 3, rel=0.2)
    assert found.slopes[1].max() < 0.12


def test_it_recovers_the_slope_that_drew_several_labels(rng):
    scores = rng.normal(size=(4000, 2))
    rows = labelled(Labels(1.0 * (rng.random((4000, 2)) < expit(2 * scores))))
    found = calibration.calibrate([scores], rows, [1]).probabilities([scores], "multilabel")
    close(found, expit(2 * scores), 0.04)


def test_a_rare_class_with_timid_scores_gets_a_slope_of_its_own(rng):
    scores = np.pad(rng.normal(size=(5000, 2)), [(0, 0), (0, 1)], constant_values=-4.0)
    rows = drawn(scores - [0, 0, 50], rng)
    rows.y.values[:15], scores[:15, 2] = 2, -1
    found = calibration.calibrate([scores], rows, [1]).probabilities([scores], "classification")
    assert found[:15, 2].mean() > 0.7
    assert found[15:, 2].mean() < 0.002

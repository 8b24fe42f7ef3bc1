"""Measuring the loss on `validation_data`."""

from typing import Any

from keras_nntrf.data.targets import Classes
from keras_nntrf.data.validation import read_validation
from keras_nntrf.engines.choice import Engines
from keras_nntrf.method.problem import Problem
from keras_nntrf.method.training import Training
from keras_nntrf.observers.observer import Observer


class Validation(Observer):
    """Adds the best run's loss after every iteration to the training's `validation_curve`.

    It has no decay, and is scaled to the training rows' weight, so that both losses compare.
    """

    def __init__(self, data: Any, problem: Problem) -> None:
        layout = problem.rows.layout
        rows = read_validation(data, layout, "are left out of `val_loss`")
        if isinstance(layout.targets, Classes):
            rows = rows.take(rows.y.values < layout.y.width)
        rows = rows.without_weightless_rows()
        self._engines = Engines(rows, problem.units)
        self._factor = problem.rows.summary.weight / rows.weights.sum()

    def after_step(self, training: Training, epoch: int) -> None:
        if len(training.validation_curve) < max(len(run.curve) for run in training.runs) - 1:
            network, point = training.problem.network, training.ranked()[0].state.point
            totals = self._engines.choose(network, training.iterations).evaluate(
                network, point[None]
            )
            training.validation_curve.append(float(totals[0, 0] * self._factor))

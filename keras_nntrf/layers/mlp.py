"""The three-layer network as a predictor."""

from typing import Any

import keras

from keras_nntrf import settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.scaling import standardized
from keras_nntrf.data.stream import Rows
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.dense import dense, network_weights
from keras_nntrf.layers.predictor import Predictor
from keras_nntrf.layers.schema import Learned
from keras_nntrf.layers.trained import TrainedLayer
from keras_nntrf.training.problem import Problem


@keras.saving.register_keras_serializable(package="keras_nntrf")
class MLPLayer(TrainedLayer, Predictor):
    """Predicts class probabilities, or targets, with the network that `NNTrfLayer` trains.

    Args:
        size: The number of sigmoid hidden units.
        iterations, restarts, decay, standardize, task, seed: As in `NNTrfLayer`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> mlp = nntrf.MLPLayer(4, seed=0)
    >>> mlp.adapt(x, y, verbose=0)
    >>> tuple(mlp(x).shape)
    (500, 2)
    """

    def __init__(
        self,
        size: int = 10,
        *,
        iterations: int = 100,
        restarts: int = 5,
        decay: float | str = "auto",
        standardize: bool = True,
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(iterations, restarts, decay, seed, **kwargs)
        self.size = settings.count("size", size)
        self.standardize = settings.flag("standardize", standardize)
        self.task = settings.task(task)

    def _settings(self) -> dict[str, Any]:
        return {**self._attributes("size", "standardize", "task"), **vars(self._recipe())}

    def _learn(self, rows: Rows, verbose: int, /, **options: Any) -> Learned:
        problem = Problem.supervised(rows, self.size, self.standardize)
        trained, facts = self._train(problem, verbose, **options)
        hidden, (kernel, bias) = trained.layers
        if (units := problem.target_scaling) is not None:
            kernel, bias = kernel * units.spread, bias * units.spread + units.mean
        elif problem.network.loss == "logistic":
            # A softmax of 0 and z is the logistic function of z.
            kernel, bias = kernel * [0, 1], bias * [0, 1]
        weights = network_weights(problem.scaling, [hidden, (kernel, bias)], self.variable_dtype)
        return self._predicting(rows.head, weights, **facts)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        hidden = ops.sigmoid(dense(ops, weights, standardized(ops, weights, x)))
        outputs = dense(ops, weights, hidden, 1)
        return outputs if self._known.facts["classes"] is None else ops.softmax(outputs)

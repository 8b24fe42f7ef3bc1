"""The three-layer network as a predictor."""

from typing import Any

import keras

from keras_nntrf import settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.scaling import standardized
from keras_nntrf.data.streaming.stream import Rows
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.dense import dense, network_weights
from keras_nntrf.layers.predictor import Predictor
from keras_nntrf.layers.schema import Learned
from keras_nntrf.layers.trained import TrainedLayer
from keras_nntrf.method.network import LayerWeights
from keras_nntrf.method.problem import Problem
from keras_nntrf.observers.watching import Watching


@keras.saving.register_keras_serializable(package="keras_nntrf")
class MLPLayer(TrainedLayer, Predictor):
    """Predicts probabilities, or targets, with the network that `NNTrfLayer` trains.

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

    takes_sparse = True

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

    def get_settings(self) -> dict[str, Any]:
        return {
            **self._attributes("size", "standardize", "task"),
            **vars(self._training_settings()),
        }

    def _learn(self, rows: Rows, watching: Watching, /) -> Learned:
        problem = Problem.supervised(rows, self.size, self.standardize)
        (hidden, (kernel, bias)), metadata = self._train(problem, watching)
        if (units := problem.units.outputs) is not None:
            kernel, bias = kernel * units.spread, bias * units.spread + units.mean
        elif problem.network.has_two_classes:
            # A softmax of 0 and z is the logistic function of z.
            kernel, bias = kernel * [0, 1], bias * [0, 1]
        weights = network_weights(
            problem.scaling, [hidden, LayerWeights(kernel, bias)], self.variable_dtype
        )
        return self._predicting(rows.layout, weights, **metadata)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        last = "sigmoid" if self.learned_task == "multilabel" else "linear"
        outputs = dense(weights, standardized(ops, weights, x), "sigmoid", last)
        return ops.softmax(outputs) if self.learned_task == "classification" else outputs

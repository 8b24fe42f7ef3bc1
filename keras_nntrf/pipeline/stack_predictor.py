"""`StackPredictor`, with which a model gives a stack's own prediction and not its embedding."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.stream import Rows
from keras_nntrf.layers.base import Fit, Learned
from keras_nntrf.layers.frozen import Weights, in_numpy_if_eager
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.schema import Target
from keras_nntrf.pipeline.stacked import StackedLayer


@keras.saving.register_keras_serializable(package="keras_nntrf")
class StackPredictor(Predictor):
    """The predictor of `auto_pipeline`'s model. It takes the same rows as its `StackedLayer`.

    Args:
        stack: The model's reducer, which has all the weights.
        holds_rows: Whether the model may hold training rows.
    """

    def __init__(self, stack: StackedLayer, holds_rows: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stack, self.holds_rows, self.task = stack, holds_rows, stack.task

    def __repr__(self) -> str:
        return f"<StackPredictor of {self.stack!r}>"

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"stack": keras.saving.serialize_keras_object(self.stack)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        stack = keras.saving.deserialize_keras_object(config["stack"])
        return super().from_config(config | {"stack": stack})

    def unadapted_copy(self, **changes: Any) -> Self:
        return super().unadapted_copy(stack=self.stack.unadapted_copy(**changes))

    def learn(self, rows: Rows, options: FitOptions) -> Fit:
        self.require_free()
        self._check_rows(rows)
        of_stack, target = self.stack.learn(rows, options), Target.of(rows.prototype.y)
        schema, scored = of_stack.schema, of_stack.learned.scored
        assert scored is not None and schema.facts.target is not None
        outputs = _with_all_classes(scored.outputs, schema.facts.target, target)
        learned = Learned(
            outputs.shape[1],
            {},
            schema.facts.replace(target=target, members=None, training=None, importances=None),
            held_out=scored._replace(outputs=outputs),
            guessed=of_stack.learned.guessed,
            part=of_stack,
        )
        return self.as_fit(learned, schema.num_features, schema.names)._replace(caps=of_stack.caps)

    @contextlib.contextmanager
    def installing(self, fit: Fit) -> Iterator[None]:
        assert fit.learned.part is not None
        with self.stack.installing(fit.learned.part), super().installing(fit):
            yield

    def _variables_by_name(self) -> dict[str, keras.Variable]:
        return self.stack._variables_by_name()

    def _can_bear(self, dtype: str) -> bool:
        return self.stack._can_bear(dtype)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        scores = in_numpy_if_eager(self.stack.scores, ops, weights, x)
        return _with_all_classes(scores, self.stack.learned_target(), self.learned_target())


def _with_all_classes(scores: Tensor, known: Target, wanted: Target) -> Tensor:
    """Add a score of 0 for each class that the stack lacks, since its rows all had weight 0."""
    if known.classes is None or wanted.classes is None or known.classes == wanted.classes:
        return scores
    places = np.array([[own == other for other in wanted.classes] for own in known.classes])
    ops = backend.ops_for(scores)
    return backend.matmul(ops, scores, ops.cast(places.astype("float32"), backend.dtype_of(scores)))

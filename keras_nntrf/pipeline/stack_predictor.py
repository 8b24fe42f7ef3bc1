"""`StackPredictor`, with which a model gives a stack's own prediction and not its embedding."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, sparse
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import read_numeric
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import Weights, in_numpy_if_eager
from keras_nntrf.layers.nonlinear import stored_map
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.schema import LearnedTarget, Schema
from keras_nntrf.pipeline.stacked import StackedLayer, map_inputs, scores

_CELLS_PER_CALL = 2**18


@keras.saving.register_keras_serializable(package="keras_nntrf")
class StackPredictor(Predictor):
    """A layer that outputs a stacking ensemble's predictions in place of its embedding.

    The stack is the reducer, and has all the weights. `holds_rows` allows stored training rows.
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
        of_stack, target = self.stack.learn(rows, options), LearnedTarget.of(rows.prototype.y)
        assert of_stack.scored is not None
        outputs = _with_all_classes(of_stack.scored.outputs, of_stack.schema.target, target)
        return of_stack.replace(
            num_outputs=outputs.shape[1],
            weights={},
            facts=of_stack.facts.replace(
                target=target, members=None, training=None, importances=None
            ),
            held_out=of_stack.scored._replace(outputs=outputs),
            part=of_stack,
        )

    @contextlib.contextmanager
    def installing(self, fit: Fit) -> Iterator[None]:
        assert fit.part is not None
        with self.stack.installing(fit.part), super().installing(fit):
            yield

    def in_space(self, x: Any) -> np.ndarray:
        """Project rows into the space where a stacking ensemble looks for nearest neighbours."""
        x, stack = read_numeric(x, self.schema.names).x, self.stack
        stack.compute_output_shape(x.shape)  # which refuses another number of columns
        points = space_of(stack.schema, stack.weight_values(), x.reshape(-1, x.shape[-1]))
        return points.reshape(*x.shape[:-1], points.shape[-1])

    def _variables_by_name(self) -> dict[str, keras.Variable]:
        return self.stack._variables_by_name()

    def _can_bear(self, dtype: str) -> bool:
        return self.stack._can_bear(dtype)

    @in_numpy_if_eager
    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        found = scores(ops, self.stack.schema, weights, x)
        return _with_all_classes(found, self.stack.schema.target, schema.target)


def space_of(schema: Schema, weights: Weights, x: Any) -> np.ndarray:
    """Project raw rows on a stacking ensemble's learned distance and prediction axes."""
    space, parts = stored_map(weights).space, []
    for rows in list(row_chunks(x.shape[0], x.shape[1], _CELLS_PER_CALL)) or [slice(None)]:
        part = x[rows].toarray() if sparse.is_sparse(x) else x[rows]
        parts.append(space.apply(*map_inputs(backend.NUMPY, schema, weights, part)))
    return np.concatenate(parts)


def _with_all_classes(scores: Tensor, known: LearnedTarget, wanted: LearnedTarget) -> Tensor:
    """Add probability 0 for each class that an ensemble never saw, as its rows had weight 0."""
    if known.classes is None or wanted.classes is None or known.classes == wanted.classes:
        return scores
    places = np.array([[own == other for other in wanted.classes] for own in known.classes])
    ops = backend.ops_for(scores)
    return backend.matmul(ops, scores, ops.cast(places.astype("float32"), backend.dtype_of(scores)))

"""The layers behind a model's intervals and sets of classes."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data import checks
from keras_nntrf.data.targets import Numbers
from keras_nntrf.layers.base import Fit, Learned
from keras_nntrf.layers.frozen import FrozenLayer, RecordLayer, Weights, named_weights, stored_group
from keras_nntrf.layers.schema import Facts, Target
from keras_nntrf.methods import conformal
from keras_nntrf.methods.conformal import Scores
from keras_nntrf.methods.trees import Trees
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.records.held_out import Judged


@keras.saving.register_keras_serializable(package="keras_nntrf")
class CoverageRecord(RecordLayer):
    """How far the held-out predictions have missed, which serves for any coverage.

    An interval's width follows the inputs of the pipeline's step at `position`, if that is given.
    """

    def __init__(self, position: int | None, **kwargs: Any) -> None:
        super().__init__(**{"name": "coverage", **kwargs})
        self.position = position

    @classmethod
    def of(cls, chain: Sequence[FittedStep], start: int, judged: Judged) -> Self:
        """`start` is the position of the chain's first step."""
        held, x, position, names = judged.rows, judged.predictions, None, None
        if isinstance(held.y, Numbers):
            if (place := _first_with_narrow_inputs(chain)) is not None:
                inputs = chain[place].rows.as_new_rows().take(judged.is_held)
                x, position, names = np.hstack([x, inputs.x]), start + place, inputs.names
            scores, trees = conformal.fit_intervals(held.with_inputs(x.astype(np.float32)))
            weights = named_weights({"scores": scores, "trees": trees})
            weights["limits"] = conformal.limits_of(chain[-1].rows.y.values)
        else:
            weights = named_weights({"scores": conformal.fit_sets(held, x)})
        learned = Learned(held.y.width, weights, Facts(target=Target(held.y.task)))
        record = cls(position)
        return record.install(record.as_fit(learned, x.shape[1], names))

    @property
    def gives_intervals(self) -> bool:
        return self.learned_target().task == "regression"

    def fit_for(self, coverage: float) -> Fit:
        """What a `CoverageLayer` needs, which says nothing of single rows."""
        if not 0 < checks.amount("coverage", coverage) < 1:
            raise ValueError(
                f"`coverage` must be a share between 0 and 1, such as 0.9. Received: {coverage!r}"
            )
        known = self.weight_values()
        scores, trees = stored_group(known, Scores, "scores"), stored_group(known, Trees, "trees")
        weights = {"thresholds": scores.thresholds(coverage, self.gives_intervals)}
        if self.gives_intervals:
            weights |= {"limits": known["limits"], **named_weights({"trees": trees})}
        width = self.schema.num_outputs * (2 if self.gives_intervals else 1)
        return self.as_fit(Learned(width, weights), self.schema.num_features, None)


def _first_with_narrow_inputs(chain: Sequence[FittedStep]) -> int | None:
    for place, rows in enumerate(step.rows for step in chain):
        is_narrow = not rows.is_sparse and rows.x.shape[1] <= conformal.SETTINGS.most_columns
        if is_narrow and len(rows) == len(chain[-1].rows):
            return place
    return None


class CoverageLayer(FrozenLayer):
    """For one coverage, both ends of an interval, or 1 for each class in a set.

    It takes a model's predictions, followed by any inputs that its `CoverageRecord` asks for.
    """

    @classmethod
    def apply(cls, fit: Fit, x: np.ndarray) -> np.ndarray:
        """As a call, but without making Keras's variables."""
        return cls(name="coverage")._transform_with(fit)(x)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        x = ops.cast(x, "float32")
        if "limits" not in weights:
            return ops.cast(conformal.label_sets(x, weights["thresholds"]), "float32")
        trees = stored_group(weights, Trees, "trees")
        return conformal.interval(x, weights["thresholds"], weights["limits"], trees)


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """The inputs of a `CoverageLayer`."""
    ops = backend.ops_for(parts[0])
    return ops.concatenate([ops.cast(part, "float32") for part in parts], -1)

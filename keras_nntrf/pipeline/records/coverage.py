"""The layers behind a model's intervals and sets of classes."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data import checks
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Caps
from keras_nntrf.data.targets import Numbers
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import FrozenLayer, RecordLayer, Weights, named_weights, stored_group
from keras_nntrf.layers.schema import Facts, LearnedTarget, Schema
from keras_nntrf.methods.answers import conformal
from keras_nntrf.methods.answers.conformal import Scores
from keras_nntrf.methods.answers.error_sizes import Unseen
from keras_nntrf.methods.trees.arrays import Trees
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.records.held_out import HeldOutRows

_MOST_COLUMNS = 2000


@keras.saving.register_keras_serializable(package="keras_nntrf")
class CoverageRecord(RecordLayer):
    """The held-out nonconformity scores that give prediction intervals or sets at any coverage.

    An interval's width follows the inputs of the pipeline's step at `position`, if that is given.
    """

    def __init__(self, position: int | None, **kwargs: Any) -> None:
        super().__init__(**{"name": "coverage", **kwargs})
        self.position = position

    @classmethod
    def of(cls, chain: Sequence[FittedStep], start: int, judged: HeldOutRows) -> Self:
        """Calibrate conformal prediction on held-out rows, for pipeline steps from `start` on."""
        judged = judged.as_new_rows_repeat(chain[-1])
        held, x, position, names = judged.rows, judged.predictions, None, None
        if not isinstance(held.y, Numbers):
            scores, by_class = conformal.fit_sets(held, x)
            weights = named_weights({"scores": scores, "classes": by_class})
        else:
            weights = {"limits": conformal.limits_of(chain[-1].rows.y.values)}
            if (place := _step_with_inputs(chain)) is not None and len(held):
                inputs = chain[place].rows.as_new_rows().take(judged.is_held)
                inputs = inputs.map_inputs(lambda x: x.toarray()) if inputs.is_sparse else inputs
                weights |= named_weights({"unseen": _unseen(chain[place], judged)})
                x, position, names = np.hstack([x, inputs.x]), start + place, inputs.names
            scores, trees = conformal.fit_intervals(held.with_inputs(x.astype(np.float32)))
            weights |= named_weights({"scores": scores, "trees": trees})
        facts = Facts(target=LearnedTarget(held.y.task))
        return cls(position).install(Fit(held.y.width, weights, facts, x.shape[1], names))

    @property
    def gives_intervals(self) -> bool:
        return self.learned_target().task == "regression"

    def fit_for(self, coverage: float) -> Fit:
        """Return the weights for conformal intervals or sets at one coverage, with no row data."""
        if not 0 < checks.amount("coverage", coverage) < 1:
            raise ValueError(
                f"`coverage` must be a share between 0 and 1, such as 0.9. Received: {coverage!r}"
            )
        known = self.weight_values()
        scores, trees = stored_group(known, Scores, "scores"), stored_group(known, Trees, "trees")
        weights = {"thresholds": scores.thresholds(coverage, self.gives_intervals)}
        if self.gives_intervals:
            weights |= {"limits": known["limits"], **named_weights({"trees": trees})}
            weights |= named_weights({"unseen": stored_group(known, Unseen, "unseen")})
        elif (by_class := stored_group(known, Scores, "classes")) is not None:
            overall = weights["thresholds"][0, 0]
            weights["thresholds"] = by_class.thresholds_by_class(coverage, overall)[None]
        width = self.schema.num_outputs * (2 if self.gives_intervals else 1)
        return Fit(width, weights, num_features=self.schema.num_features)


def _step_with_inputs(chain: Sequence[FittedStep]) -> int | None:
    """Find the first pipeline step with few enough inputs to model prediction interval widths."""
    for place, rows in enumerate(step.rows for step in chain):
        is_narrow = not rows.is_sparse_by_nature and rows.x.shape[1] <= _MOST_COLUMNS
        if is_narrow and len(rows) == len(chain[-1].rows):
            return place
    return None


def _unseen(step: FittedStep, judged: HeldOutRows) -> Unseen:
    """Estimate the prediction error variance added by unseen categories, blanks or ranges."""
    rows, has_weight = step.rows.without_weightless_rows(), step.rows.weights > 0
    offsets = judged.predictions - judged.predictions.mean(axis=0, dtype=np.float64)
    spreads = conformal.usual_sizes(offsets)
    rows = rows.map_inputs(lambda x: x.toarray()) if rows.is_sparse else rows
    rows = rows.with_caps(step.caps or Caps())
    effects = step.fit.weights.get("reliance") if step.fit else None
    if effects is None:
        x = Scaling.from_moments(rows.summary.columns).apply(rows.x[judged.is_held[has_weight]])
        effects = np.linalg.norm(x.T @ (offsets / spreads), axis=1)
    errors = conformal.usual_sizes(judged.rows.y.values - judged.predictions)
    return Unseen.of(rows, effects, (spreads / errors) ** 2)


class CoverageLayer(FrozenLayer):
    """A layer that gives conformal prediction intervals, or sets of classes, at one coverage.

    It takes a model's predictions, followed by any features that the interval's width depends on.
    """

    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        x = ops.cast(x, "float32")
        if "limits" not in weights:
            return ops.cast(conformal.label_sets(x, weights["thresholds"]), "float32")
        parts = stored_group(weights, Trees, "trees"), stored_group(weights, Unseen, "unseen")
        return conformal.interval(x, weights["thresholds"], weights["limits"], *parts)


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors, such as predictions and features, as float32 along the last axis."""
    ops = backend.ops_for(parts[0])
    return ops.concatenate([ops.cast(part, "float32") for part in parts], -1)

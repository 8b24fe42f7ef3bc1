"""The members of a stack: which suit the data, and how one is described, fitted and applied."""

import functools
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import num_scores
from keras_nntrf.layers import kernel_ridge
from keras_nntrf.layers.boosted_trees import BoostedTreesLayer
from keras_nntrf.layers.deep_metric import DeepMetricLayer
from keras_nntrf.layers.frozen import FrozenLayer, Weights
from keras_nntrf.layers.importances import root_mean_squares
from keras_nntrf.layers.kernel_ridge import KernelRidgeLayer
from keras_nntrf.layers.predictors import MLPLayer, Predictor
from keras_nntrf.layers.schema import Schema
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.methods import boosting, stacking
from keras_nntrf.methods.network.training import TrainingRecord
from keras_nntrf.pipeline.chain import fit_steps
from keras_nntrf.pipeline.layer_step import LayerStep
from keras_nntrf.validation.cross_fitting import HeldOut

Member = list[FrozenLayer]
Gradients = Callable[[Table, np.ndarray], np.ndarray]

_FEW_TARGETS = 30  # more need too many trees, and more units than a small network has
_MOST_SPLIT_COLUMNS, _MOST_SPLIT_WORK = 300, 500  # numeric columns, and those times the trees
_HIDDEN_UNITS, _UNITS_AFTER_REDUCER = 16, 32
_DEEP_OUTPUTS = 10  # also for fewer columns, since fine detail needs room to unfold
_PROBED_ROWS = 100


def members_for(rows: Table, keep_rows: bool) -> list[Member]:
    """Those that can pay for their fit. `docs/choosing.md` has this rule as a table."""
    num_numeric = np.count_nonzero(rows.summary.columns.non_binary)
    has_few_targets = rows.y.width <= _FEW_TARGETS
    has_many_rows = np.count_nonzero(rows.weights) > stacking.SETTINGS.most_rows_in_folds
    suits_trees = (
        has_few_targets
        and num_numeric <= _MOST_SPLIT_COLUMNS
        and num_numeric * num_scores(rows.y) <= _MOST_SPLIT_WORK
    )
    if suits_trees and (problem := boosting.loading_problem()):
        warnings.warn(f"The fit goes on without boosted trees, since {problem}", stacklevel=2)
        suits_trees = False
    suits_kernel = keep_rows and kernel_ridge.is_within_limits(rows)
    members: list[Member] = []
    if suits_kernel:
        members.append([KernelRidgeLayer()])
    if suits_trees:
        members.append([BoostedTreesLayer()])
    if has_few_targets:
        members.append([MLPLayer(_HIDDEN_UNITS, restarts=1)])
    if has_many_rows or not (suits_kernel or suits_trees):
        last = KNNLayer("auto") if keep_rows else MLPLayer(_UNITS_AFTER_REDUCER, restarts=1)
        members.append([DeepMetricLayer(_DEEP_OUTPUTS), last])
    return members


def described(members: Any) -> list[str]:
    """The argument `members` as a text for each, which is how a file has it too."""
    if not isinstance(members, list | tuple) or not members:
        raise ValueError(f'`members` must be "auto" or a list of predictors. Received: {members!r}')
    return [member if isinstance(member, str) else _to_json(_checked(member)) for member in members]


def _checked(member: Any) -> Member:
    layers = list(member) if isinstance(member, list | tuple) else [member]
    are_ours = all(isinstance(layer, FrozenLayer) for layer in layers)
    if not (layers and are_ours and isinstance(layers[-1], Predictor)):
        raise ValueError(
            "A member must be one of this package's predictors, or a list of its layers that ends "
            f"in one. Received: {member!r}"
        )
    if any(isinstance(layer, TableEncoder) for layer in layers):
        raise ValueError("A `TableEncoder` cannot be part of a member. Put it before the stack.")
    return layers


def _to_json(layers: Member, schemas: Sequence[Schema] = ()) -> str:
    parts = [{"class": _class_name(layer), "settings": layer.get_settings()} for layer in layers]
    for part, schema in zip(parts, schemas, strict=False):
        part["schema"] = schema.to_json()
    return json.dumps(parts)


def _class_name(layer: FrozenLayer) -> str:
    name = str(keras.saving.get_registered_name(type(layer)))
    if keras.saving.get_registered_object(name) is None:
        raise ValueError(
            f"To be a member, {name} needs `keras.saving.register_keras_serializable`."
        )
    return name


def layers_of(member: str, dtype: str = "float32", seed: int | None = None) -> Member:
    """Layers without Keras's variables. Those of a fitted member know their shapes and facts."""
    layers = []
    for position, part in enumerate(json.loads(member)):
        kind, settings = keras.saving.get_registered_object(part["class"]), part["settings"]
        if settings.get("seed", 0) is None:
            settings["seed"] = seed
        layers.append(kind(**settings, name=f"member_layer_{position}", dtype=dtype))
        if "schema" in part:
            layers[-1]._schema = Schema.from_json(part["schema"], settings)
    return layers


_stand_ins = functools.lru_cache(32)(layers_of)


def name_of(member: str) -> str:
    return " + ".join(part["class"].rpartition(">")[2] for part in json.loads(member))


def holds_rows(member: str) -> bool:
    return any(layer.holds_rows for layer in _stand_ins(member))


def predict(member: str, dtype: str, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
    """`weights` are named as in `FittedMember`."""
    for position, layer in enumerate(_stand_ins(member, dtype)):
        own = {name: weights[f"{position}_{name}"] for name in layer.schema.shapes}
        x = layer._transform(ops, own, x)
    return x


class FittedMember(NamedTuple):
    """The names of its `weights` begin with their layer's position."""

    description: str
    weights: dict[str, np.ndarray]
    held_out: HeldOut
    training: TrainingRecord | None  # of its first network
    gradients: Gradients  # whose root mean squares have length 1


def fit_member(layers: Member, rows: Table, options: FitOptions) -> FittedMember:
    steps = [LayerStep(layer, position) for position, layer in enumerate(layers)]
    # The stack has said what is wrong with the rows. What a member alone fails at costs it weight.
    with warnings.catch_warnings(action="ignore"):
        chain = fit_steps(steps, rows, options.replace(hold_out=True))
    fits = [step.outcome for step in steps]
    weights = {f"{i}_{name}": v for i, fit in enumerate(fits) for name, v in fit.values.items()}
    held_out = chain[-1].held_out or HeldOut(np.empty(0, int), np.empty((0, rows.y.width)))

    def outputs(x: np.ndarray) -> np.ndarray:
        for step in chain:
            x = step.fitted.transform_array(x, step.fitted.variable_dtype)
        return x

    gradients = fits[0].learned.gradients or _differences(outputs, rows)
    length = functools.cache(
        lambda: np.linalg.norm(root_mean_squares(gradients, rows.take(slice(_PROBED_ROWS)))) or 1.0
    )
    training = next(filter(None, (fit.schema.facts.training for fit in fits)), None)
    description = _to_json(layers, [fit.schema for fit in fits])
    return FittedMember(
        description,
        weights,
        held_out,
        training,
        lambda part, factors: gradients(part, factors) / length(),
    )


def _differences(outputs: Callable[[np.ndarray], np.ndarray], rows: Table) -> Gradients:
    """For a member without gradients, the changes when a column takes another row's value."""

    def changes(part: Table, factors: np.ndarray) -> np.ndarray:
        found, x = np.zeros(part.x.shape), part.x[:_PROBED_ROWS]
        others = rows.x[np.random.default_rng(0).integers(len(rows), size=len(x))]
        usual = outputs(x)
        for column, is_changed in enumerate(np.eye(x.shape[1], dtype=bool)):
            change = outputs(np.where(is_changed, others, x)) - usual
            found[: len(x), column] = (change * factors[: len(x)]).sum(axis=1)
        return found

    return changes

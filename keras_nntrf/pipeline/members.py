"""The members of a stacking ensemble: which suit the data, and how one is saved, fitted and run."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.warning import quietly, warn
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import num_scores
from keras_nntrf.layers import kernel_ridge
from keras_nntrf.layers.boosted_trees import BoostedTreesLayer
from keras_nntrf.layers.deep_metric import DeepMetricLayer
from keras_nntrf.layers.fit import Fit, Gradients, root_mean_squares
from keras_nntrf.layers.frozen import FrozenLayer, Weights
from keras_nntrf.layers.kernel_ridge import KernelRidgeLayer
from keras_nntrf.layers.predictors import MLPLayer, Predictor
from keras_nntrf.layers.schema import Schema
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.methods.stack import stacking
from keras_nntrf.methods.trees import boosting
from keras_nntrf.pipeline.chain import FittedStep, fit_steps
from keras_nntrf.pipeline.layer_step import LayerStep

_FEW_TARGETS = 30  # more need too many trees, and more units than a small network has
_MOST_SPLIT_COLUMNS, _MOST_SPLIT_WORK = 300, 500  # numeric columns, and those times the trees
_HIDDEN_UNITS, _UNITS_AFTER_REDUCER = 16, 32
_DEEP_OUTPUTS = 10  # also for fewer columns, since fine detail needs room to unfold
_QUICK_NETWORK: dict[str, Any] = {"iterations": 40, "decay": 3.0}
_PROBED_ROWS = 100


def members_for(rows: Table, keep_rows: bool, is_quick: bool = False) -> list[list[FrozenLayer]]:
    """Choose a stacking ensemble's base models for the data, by the rule in `docs/choosing.md`."""
    num_numeric = np.count_nonzero(rows.summary.columns.non_binary)
    has_few_targets = rows.y.width <= _FEW_TARGETS
    has_many_rows = np.count_nonzero(rows.weights) > stacking.SETTINGS.most_rows_in_folds
    suits_trees = (
        has_few_targets
        and num_numeric <= _MOST_SPLIT_COLUMNS
        and num_numeric * num_scores(rows.y) <= _MOST_SPLIT_WORK
    )
    if suits_trees and (problem := boosting.loading_problem()):
        warn(f"The fit goes on without boosted trees, since {problem}")
        suits_trees = False
    suits_kernel = keep_rows and kernel_ridge.is_within_limits(rows)
    members: list[list[FrozenLayer]] = []
    if suits_kernel:
        members.append([KernelRidgeLayer()])
    if suits_trees:
        members.append([BoostedTreesLayer()])
    if has_few_targets:
        members.append(
            [MLPLayer(_HIDDEN_UNITS, restarts=1, **(_QUICK_NETWORK if is_quick else {}))]
        )
    if (has_many_rows and not is_quick) or not (suits_kernel or suits_trees):
        # A few classes need hundreds of neighbours, which a small network sums up far quicker.
        needs_neighbors = keep_rows and (rows.y.task == "regression" or not has_few_targets)
        last = KNNLayer("auto") if needs_neighbors else MLPLayer(_UNITS_AFTER_REDUCER, restarts=1)
        members.append([DeepMetricLayer(_DEEP_OUTPUTS), last])
    return members


def is_needless(member: "Member", fitted: Sequence["Chain"]) -> bool:
    """Tell whether a stack can skip its deep network, as boosting chose the smallest trees."""
    trees = [fit for chain in fitted for fit in fits_of(chain) if "trees_values" in fit.weights]
    most_nodes = 2 * min(boosting.SETTINGS.leaves)
    are_small = any(fit.weights["trees_values"].shape[2] < most_nodes for fit in trees)
    return are_small and isinstance(member.layers[0], DeepMetricLayer)


@dataclasses.dataclass(frozen=True)
class Member:
    """A base model of a stacking ensemble: a chain of layers that ends in a predictor.

    The layers only give their settings. The stack keeps their weights, under names that begin with
    their position, and a fitted member has the `schemas` that go with those.
    """

    layers: tuple[FrozenLayer, ...]
    schemas: tuple[Schema, ...] = ()

    @classmethod
    def of(cls, given: Any) -> "Member":
        """Make a stacking ensemble's base model from a predictor, a list of layers, or JSON."""
        if isinstance(given, Member | str):
            return given if isinstance(given, Member) else from_json(given)
        layers = tuple(given) if isinstance(given, list | tuple) else (given,)
        are_ours = all(isinstance(layer, FrozenLayer) for layer in layers)
        if not (layers and are_ours and isinstance(layers[-1], Predictor)):
            raise ValueError(
                "A member must be one of this package's predictors, or a list of its layers that "
                f"ends in one. Received: {given!r}"
            )
        if any(isinstance(layer, TableEncoder) for layer in layers):
            raise ValueError(
                "A `TableEncoder` cannot be part of a member. Put it before the stack."
            )
        return from_json(cls(layers).to_json())  # copies, which a file is then known to hold

    @property
    def name(self) -> str:
        return " + ".join(type(layer).__name__ for layer in self.layers)

    @property
    def holds_rows(self) -> bool:
        return any(layer.holds_rows for layer in self.layers)

    def to_json(self) -> str:
        parts = [{"class": _class_name(own), "settings": own.get_settings()} for own in self.layers]
        for part, schema in zip(parts, self.schemas, strict=False):
            part["schema"] = schema.to_json()
        return json.dumps(parts)

    def fit(self, rows: Table, options: FitOptions, dtype: str, seed: int | None) -> "Chain":
        """Fit copies of the layers of a stack's base model, keeping any earlier fit's shapes."""
        layers = _read_layers(self.to_json(), dtype, seed)
        steps = [LayerStep(layer, position) for position, layer in enumerate(layers)]
        # The stack has said what is wrong with the rows. What only a member fails at costs weight.
        with quietly():
            return fit_steps(steps, rows, options.replace(hold_out=True))

    def predict(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        for position, (layer, schema) in enumerate(zip(self.layers, self.schemas, strict=True)):
            own = {name: weights[f"{position}_{name}"] for name in schema.shapes}
            x = layer._transform(ops, schema, own, x)
        return x


Chain = list[FittedStep]  # of a member that has just been fitted


@functools.lru_cache(32)
def from_json(text: str, dtype: str = "float32") -> Member:
    layers = _read_layers(text, dtype, None)
    return Member(tuple(layers), tuple(own.schema for own in layers if own._schema is not None))


def _read_layers(text: str, dtype: str, seed: int | None) -> list[FrozenLayer]:
    layers = []
    for position, part in enumerate(json.loads(text)):
        kind, settings = keras.saving.get_registered_object(part["class"]), part["settings"]
        if settings.get("seed", 0) is None:
            settings["seed"] = seed
        layers.append(kind(**settings, name=f"member_layer_{position}", dtype=dtype))
        if "schema" in part:
            layers[-1]._schema = Schema.from_json(part["schema"], settings)
    return layers


def _class_name(layer: FrozenLayer) -> str:
    name = str(keras.saving.get_registered_name(type(layer)))
    if keras.saving.get_registered_object(name) is None:
        raise ValueError(
            f"To be a member, {name} needs `keras.saving.register_keras_serializable`."
        )
    return name


def fits_of(chain: Chain) -> list[Fit]:
    return [step.fit for step in chain if step.fit is not None]


def gradients_of(chain: Chain) -> Gradients:
    """Return a stack's base model's input gradients, scaled so their RMS vector has length 1."""
    rows, fits = chain[0].rows, fits_of(chain)

    def outputs(x: np.ndarray) -> np.ndarray:
        for step, fit in zip(chain, fits, strict=True):
            x = step.layer.transform_with(fit, x)
        return x

    gradients = fits[0].gradients or _differences(outputs, rows)
    length = np.linalg.norm(root_mean_squares(gradients, rows.take(slice(_PROBED_ROWS)))) or 1.0
    return lambda part, factors: gradients(part, factors) / length


def _differences(outputs: Callable[[np.ndarray], np.ndarray], rows: Table) -> Gradients:
    """Approximate a model's input gradients by giving each column in turn another row's value."""

    def changes(part: Table, factors: np.ndarray) -> np.ndarray:
        found, x = np.zeros(part.x.shape), part.x[:_PROBED_ROWS]
        others = rows.x[np.random.default_rng(0).integers(len(rows), size=len(x))]
        usual = outputs(x)
        for column, is_changed in enumerate(np.eye(x.shape[1], dtype=bool)):
            change = outputs(np.where(is_changed, others, x)) - usual
            found[: len(x), column] = (change * factors[: len(x)]).sum(axis=1)
        return found

    return changes

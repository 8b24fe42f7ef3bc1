"""Reading what earlier releases stored: old module paths in pickles, and older formats."""

import functools
import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

# A pickle names each class by the module that defined it when it was written.
# These are the modules of earlier releases, each with the module that now has its classes.
OLD_MODULES = {
    "layers.auto_associative": "layers.unsupervised",
    "layers.genetic_selection": "layers.selectors",
    "layers.knn": "layers.voting",
    "layers.mlp": "layers.predictors",
    "layers.named_columns": "pipeline.keras_layers",
    "layers.pca": "layers.unsupervised",
    "layers.pnn": "layers.voting",
    "layers.projection": "layers.nntrf",
    "layers.rbf": "layers.predictors",
    "layers.sensitivity_selection": "layers.selectors",
    "mlp.model_layers": "methods.network.keras_model",
    "pipeline": "pipeline.model",
    "training.model_layers": "methods.network.keras_model",
    "training.result": "methods.network.training",
    "tuning.trial_model": "pipeline.model",
    "wide_pipeline": "pipeline.model",
}


def register_old_modules() -> None:
    """Let each old path be imported. Its new module is loaded only when a name is asked for."""
    for old, new in OLD_MODULES.items():
        name = f"keras_nntrf.{old}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = functools.partial(_look_up, f"keras_nntrf.{new}")


def _look_up(module: str, name: str) -> type:
    # Tools ask every loaded module for names such as `__file__`, which must import nothing.
    if not name[:1].isupper():
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)


def predictor_task(metadata: Mapping[str, Any]) -> str:
    """Format 1 stored no task, since having classes or not told its two tasks apart."""
    in_format_1 = "regression" if metadata["classes"] is None else "classification"
    return str(metadata.get("task", in_format_1))


def encoding_fields(saved: Any, is_declared: bool) -> dict[str, Any]:
    """A column's encoding by field name. Format 1 stored a list of three fields."""
    if isinstance(saved, dict):
        return saved
    kind, categories, has_missing = saved
    if kind == "number":
        return {"kind": kind}
    fields = {"kind": kind, "categories": categories, "has_gaps": has_missing}
    return fields | {"is_declared": is_declared} if kind == "text" else fields


def snapshot(saved: dict[str, np.ndarray], backup_format: int) -> dict[str, np.ndarray]:
    """What a training can use of a backup.

    Before format 3 the loss could differ from today's, which makes the history of L-BFGS useless.
    Such a backup gives only the weights that each restart had reached.
    """
    if backup_format < 3 and "point" in saved:
        return {"starting_weights": saved["point"]}
    return saved


def hypermodel_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled hypermodel, which version 0.1.0 named differently."""
    if "_drawn_seed" in state:
        state |= {"drawn_seed": state.pop("_drawn_seed"), "_has_default_k": False}
    return state

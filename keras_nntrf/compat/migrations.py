"""Reading what earlier releases stored: old module paths in pickles, and format 1."""

import functools
import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

# A pickle names each class and function by the module that defined it when it was written.
# These are the modules of earlier releases, each with the module that now has its contents.
OLD_MODULES = {
    "adapting": "pipeline.adapting",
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
    "mlp.fitting": "layers.trained",
    "mlp.model": "methods.network.keras_model",
    "mlp.model_layers": "methods.network.keras_model",
    "pipeline": "pipeline.model",
    "plots.scores": "plots.results",
    "plots.training": "plots.results",
    "training.fitting": "layers.trained",
    "training.mlp": "methods.network.keras_model",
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


def _look_up(module: str, name: str) -> Any:
    if name.startswith("_"):  # tools ask every loaded module for names such as `__file__`
        raise AttributeError(name)
    package = sys.modules["keras_nntrf"]
    return getattr(package if name in package.__all__ else importlib.import_module(module), name)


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


def solver_state(saved: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A backup of format 1 has other names for the solver's arrays, and lacks the trial point."""
    step = saved["numbers"][:, [6]]
    return saved | {
        "trial": saved["point"] + step * saved["direction"],
        "trial_gradient": saved["gradient"],
        "step_history": saved["steps"],
        "grad_diff_history": saved["changes"],
        "curvature_history": saved["curvatures"],
        "alphas": saved["curvatures"],
        "scalars": saved["numbers"],
    }


def hypermodel_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled hypermodel, which version 0.1.0 named differently."""
    if "_drawn_seed" in state:
        state |= {"drawn_seed": state.pop("_drawn_seed"), "_has_default_k": False}
    return state

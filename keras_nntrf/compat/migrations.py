"""Readers for what earlier releases saved: old module paths in pickles, and older formats."""

import functools
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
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
    """Make earlier releases' module paths importable, so that their pickles still load."""
    for old, new in OLD_MODULES.items():
        name = f"keras_nntrf.{old}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = functools.partial(_look_up, f"keras_nntrf.{new}")


def _look_up(module: str, name: str) -> type:
    # Tools ask every loaded module for names such as `__file__`, which must import nothing.
    if not name[:1].isupper():
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)


def facts(schema: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved layer's fitted metadata, nested by topic. Up to format 3 it was flat."""
    old = schema["facts"]
    if schema["format"] >= 4:
        return old
    new = {
        name: old[name] for name in ("sources", "held_out_score", "k", "training") if name in old
    }
    new["is_sparse"] = old.get("sparse", False)
    if "classes" in old or "softmax" in old:
        # Format 1 marks classification by its classes, and format 2's layout by its softmax.
        has_classes = old.get("classes") is not None or old.get("softmax")
        new["target"] = {
            "task": old.get("task", "classification" if has_classes else "regression"),
            "classes": old.get("classes"),
            "given_as": old.get("labels_given_as"),
        }
    if "training" in old or "held_out_score" in old:
        new["importances"] = {
            "shares": old.get("reliance"),
            "chance_share": old.get("chance_share", 0.0),
            "by_class": old.get("class_importances"),
            "before_projection": old.get("before_projection"),
        }
    if selection := {name: old[name] for name in ("evaluations", "ratios") if name in old}:
        new["selection"] = selection
    if "encodings" in old:
        declared = settings.get("categorical") or ()
        pairs = zip(schema["names"], old["encodings"], strict=True)
        new["plan"] = {
            "encodings": [_encoding(saved, name in declared) for name, saved in pairs],
            "input_names": old["inputs"],
            "dropped": old.get("dropped", []),
        }
    return new


def _encoding(saved: Any, is_declared: bool) -> dict[str, Any]:
    """Return a column's saved encoding as a dict of fields. Format 1 stored a list of three."""
    if isinstance(saved, dict):
        return {"has_missing" if name == "has_gaps" else name: v for name, v in saved.items()}
    kind, categories, has_missing = saved
    if kind == "number":
        return {"kind": kind}
    fields = {"kind": kind, "categories": categories, "has_missing": has_missing}
    return fields | {"is_declared": is_declared} if kind == "text" else fields


def frequent_rows(weights: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """Read a format 3 model's weights that correct predictions for often repeated rows."""
    names = [f"frequent_{field}" for field in ("points", "targets", "trust", "reach")]
    return (None, *(weights[name] for name in names)) if names[0] in weights else None


def novelty_record(folder: str | None) -> tuple[int, dict[str, np.ndarray]] | None:
    """Read a `NoveltyLayer`'s position and weights from the assets of a format 3 model."""
    if folder is None or not (path := Path(folder, "novelty.npz")).exists():
        return None
    with np.load(path) as file:
        weights = dict(file)
    return int(weights.pop("about")[0]), weights


def drift_weights(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Fill in zero for the float32 rounding errors that a format 4 drift detector lacks."""
    return {"summary_rests": np.zeros(1)} | weights


def snapshot(saved: dict[str, np.ndarray], backup_format: int) -> dict[str, np.ndarray]:
    """Return the part of a checkpoint from which a network's training can resume.

    Before format 3 the loss could differ, which makes the history of L-BFGS useless. Such a
    backup gives only the weights that each restart had reached.
    """
    if backup_format < 3 and "point" in saved:
        return {"starting_weights": saved["point"]}
    return saved


def hypermodel_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Rename the attributes of a hypermodel that version 0.1.0 pickled."""
    if "_drawn_seed" in state:
        state |= {"drawn_seed": state.pop("_drawn_seed"), "_has_default_k": False}
    return state

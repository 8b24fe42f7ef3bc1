"""Supervised dimensionality reduction for Keras."""

import importlib as _importlib
import typing as _typing

from keras_nntrf import datasets
from keras_nntrf.adapting import adapt_pipeline
from keras_nntrf.layers.auto_associative import AutoAssociativeLayer
from keras_nntrf.layers.genetic_selection import GeneticSelectionLayer
from keras_nntrf.layers.knn import KNNLayer
from keras_nntrf.layers.mlp import MLPLayer
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.layers.nonlinear import NonlinearLayer
from keras_nntrf.layers.pca import PCALayer
from keras_nntrf.layers.pnn import PNNLayer
from keras_nntrf.layers.rbf import RBFLayer
from keras_nntrf.layers.sensitivity_selection import SensitivitySelectionLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.mlp.fitting import fit_with_restarts
from keras_nntrf.mlp.model import build_mlp
from keras_nntrf.pipeline import to_inputs
from keras_nntrf.training.result import TrainingResult

# Registered on import, so that a stock tuner's saved model loads without KerasTuner.
from keras_nntrf.tuning import trial_model as _trial_model  # noqa: F401

if _typing.TYPE_CHECKING:
    from keras_nntrf import plots as plots
    from keras_nntrf.comparison import compare
    from keras_nntrf.estimators import NNTrfTransformer, NonlinearTransformer
    from keras_nntrf.tuning.hypermodel import NNTrfHyperModel
    from keras_nntrf.tuning.tuner import NNTrfTuner

__version__ = "0.2.0"

__all__ = [
    "AutoAssociativeLayer",
    "GeneticSelectionLayer",
    "KNNLayer",
    "MLPLayer",
    "NNTrfHyperModel",
    "NNTrfLayer",
    "NNTrfTransformer",
    "NNTrfTuner",
    "NonlinearLayer",
    "NonlinearTransformer",
    "PCALayer",
    "PNNLayer",
    "RBFLayer",
    "SensitivitySelectionLayer",
    "TableEncoder",
    "TrainingResult",
    "adapt_pipeline",
    "build_mlp",
    "compare",
    "datasets",
    "fit_with_restarts",
    "to_inputs",
]

# These import KerasTuner, scikit-learn or matplotlib, which most programs never need.
_LAZY = {
    "compare": "comparison",
    "NNTrfHyperModel": "tuning.hypermodel",
    "NNTrfTransformer": "estimators",
    "NNTrfTuner": "tuning.tuner",
    "NonlinearTransformer": "estimators",
    "plots": "plots",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _importlib.import_module(f"{__name__}.{_LAZY[name]}")
    return module if name == _LAZY[name] else getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "plots", "__version__"]

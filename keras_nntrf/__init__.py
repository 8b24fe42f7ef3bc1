"""Supervised dimensionality reduction for Keras."""

import importlib as _importlib
import typing as _typing

from keras_nntrf import datasets
from keras_nntrf.auto import auto_pipeline
from keras_nntrf.compat import migrations as _migrations
from keras_nntrf.layers.boosted_trees import BoostedTreesLayer
from keras_nntrf.layers.deep_metric import DeepMetricLayer
from keras_nntrf.layers.kernel_ridge import KernelRidgeLayer
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.layers.nonlinear import NonlinearLayer
from keras_nntrf.layers.predictors import MLPLayer, RBFLayer
from keras_nntrf.layers.selectors import GeneticSelectionLayer, SensitivitySelectionLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.trained import fit_with_restarts
from keras_nntrf.layers.unsupervised import AutoAssociativeLayer, PCALayer
from keras_nntrf.layers.voting import KNNLayer, PNNLayer
from keras_nntrf.methods.deep.loss import SoftNeighborLoss
from keras_nntrf.methods.network.keras_model import build_mlp
from keras_nntrf.methods.network.training import TrainingResult
from keras_nntrf.pipeline.adapting import adapt_pipeline
from keras_nntrf.pipeline.model import to_inputs
from keras_nntrf.pipeline.stacked import StackedLayer

if _typing.TYPE_CHECKING:
    from keras_nntrf import plots as plots
    from keras_nntrf.comparison import compare
    from keras_nntrf.estimators import (
        AutoClassifier,
        AutoRegressor,
        DeepMetricTransformer,
        NNTrfTransformer,
        NonlinearTransformer,
    )
    from keras_nntrf.tuning.hypermodel import NNTrfHyperModel
    from keras_nntrf.tuning.tuner import NNTrfTuner

_migrations.register_old_modules()

__version__ = "0.5.0"

__all__ = [
    "AutoAssociativeLayer",
    "AutoClassifier",
    "AutoRegressor",
    "BoostedTreesLayer",
    "DeepMetricLayer",
    "DeepMetricTransformer",
    "GeneticSelectionLayer",
    "KNNLayer",
    "KernelRidgeLayer",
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
    "SoftNeighborLoss",
    "StackedLayer",
    "TableEncoder",
    "TrainingResult",
    "adapt_pipeline",
    "auto_pipeline",
    "build_mlp",
    "compare",
    "datasets",
    "fit_with_restarts",
    "to_inputs",
]

# These load on first use, so that other programs need neither KerasTuner nor matplotlib.
_LAZY = {
    "AutoClassifier": "estimators",
    "AutoRegressor": "estimators",
    "compare": "comparison",
    "DeepMetricTransformer": "estimators",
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

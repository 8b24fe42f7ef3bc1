"""Supervised dimensionality reduction for Keras."""

from keras_nntrf import datasets
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.training.mlp import build_mlp, fit_with_restarts
from keras_nntrf.training.restarts import TrainingResult

__version__ = "0.1.0"

__all__ = ["NNTrfLayer", "TrainingResult", "build_mlp", "datasets", "fit_with_restarts"]

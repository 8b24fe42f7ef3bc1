"""Plots of outputs, predictions and fits. All but `explore` return matplotlib's axes."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("The plots need matplotlib: install keras_nntrf's `plots` extra.") from error

from keras_nntrf.plots.interactive import explore
from keras_nntrf.plots.outputs import embedding
from keras_nntrf.plots.probabilities import calibration
from keras_nntrf.plots.results import comparison, importances, losses, search
from keras_nntrf.plots.shares import explanation

__all__ = [
    "calibration",
    "comparison",
    "embedding",
    "explanation",
    "explore",
    "importances",
    "losses",
    "search",
]

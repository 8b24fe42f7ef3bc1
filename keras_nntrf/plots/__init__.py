"""Pictures of outputs, trainings and searches. Each takes `ax=None` and returns the axes."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("The plots need matplotlib: install keras_nntrf's `plots` extra.") from error

from keras_nntrf.plots.outputs import embedding
from keras_nntrf.plots.scores import comparison, search
from keras_nntrf.plots.training import importances, losses

__all__ = ["comparison", "embedding", "importances", "losses", "search"]

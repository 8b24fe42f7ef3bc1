"""Pictures of outputs, trainings and searches. Each takes `ax=None` and returns the axes."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("The plots need matplotlib: install keras_nntrf's `plots` extra.") from error

from keras_nntrf.plots.outputs import embedding
from keras_nntrf.plots.results import comparison, importances, losses, search

__all__ = ["comparison", "embedding", "importances", "losses", "search"]

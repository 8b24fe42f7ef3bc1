"""For scikit-learn: the reducers as transformers, and `auto_pipeline` as estimators."""

from keras_nntrf.estimators.automatic import AutoClassifier, AutoRegressor
from keras_nntrf.estimators.transformers import (
    DeepMetricTransformer,
    NNTrfTransformer,
    NonlinearTransformer,
)

__all__ = [
    "AutoClassifier",
    "AutoRegressor",
    "DeepMetricTransformer",
    "NNTrfTransformer",
    "NonlinearTransformer",
]

"""The reducers as scikit-learn transformers, and `auto_pipeline` as scikit-learn estimators."""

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

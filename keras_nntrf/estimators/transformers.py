"""The supervised reducers as scikit-learn transformers."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_nntrf.backend import parallel
from keras_nntrf.data import columns
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import Table, read_inputs, read_numeric, with_labels
from keras_nntrf.estimators.conventions import (
    ARRAY_RULES,
    as_layers_read,
    as_table,
    column_names,
    restored_on_failure,
    seed_from,
)
from keras_nntrf.layers.deep_metric import DeepMetricLayer
from keras_nntrf.layers.default_encoder import default_encoder
from keras_nntrf.layers.nntrf import NNTrfLayer
from keras_nntrf.layers.nonlinear import NonlinearLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.layer_step import LayerStep, outputs_as_of_new_rows
from keras_nntrf.validation.folds import read_related, with_relations


def _encoded(source: Source, task: str) -> tuple[TableEncoder, Table] | tuple[None, None]:
    """Fit a table encoder if the inputs need one. Return it and the encoded rows, or two Nones."""
    if column_names(source.x) is None:
        return None, None
    table = read_inputs(source.x, keep_columns=False)[0]
    if (encoder := default_encoder(source.x, table)) is None:
        return None, None
    labelled = with_labels(table, (len(table),), source, task)
    labelled = with_relations(labelled, source.groups, source.cv)
    encoder.fit_rows(labelled, FitOptions())
    return encoder, encoder.transform_training_rows(labelled)


class _LayerTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The base of the scikit-learn transformers that wrap a supervised reducer's Keras layer."""

    _layer_class: ClassVar[Any]

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, cv: Any = None
    ) -> Self:
        """Fit the supervised dimensionality reduction. On failure, the transformer is unchanged.

        A frame with text, categories or dates is read as `auto_pipeline` reads it, by `encoder_`.
        The keywords are those of the layer's `adapt`. With scikit-learn's metadata routing, ask for
        them by `set_fit_request(groups=True)`.
        """
        self._fit(Source(X, y, sample_weight, groups=groups, cv=cv))
        return self

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, cv: Any = None
    ) -> np.ndarray:
        """Fit the reducer, and return the training rows' out-of-fold embedding, `(rows, size)`.

        The result differs from `fit(X, y).transform(X)`, where the training rows look cleaner than
        new rows will, which would make the next model overconfident.
        """
        fitted = self._fit(Source(X, y, sample_weight, groups=groups, cv=cv))
        return outputs_as_of_new_rows(fitted).astype(fitted.rows.x.dtype)

    def _fit(self, source: Source) -> FittedStep:
        settings, (x, y) = self.get_params(deep=False), source[:2]
        seed = seed_from(settings.pop("random_state"))
        step = LayerStep(self._layer_class(**settings, seed=seed))
        parallel.must_avoid_backend()
        with restored_on_failure(self):
            columns.warn_of_other_order(
                x, y=y, sample_weight=source.sample_weight, groups=source.groups
            )
            y_rule = None if y is None else "no_validation"
            self._columns = column_names(x)
            if self._columns is not None:
                validate_data(self, x, y_rule, skip_check_array=True)
            encoder, rows = _encoded(source, settings["task"])
            if rows is None:
                values = validate_data(self, as_layers_read(x), y_rule, **ARRAY_RULES)
                names = getattr(self, "feature_names_in_", None)
                table = read_numeric(values).replace(names=None if names is None else tuple(names))
                rows = read_related(source._replace(x=table), step.layer.task, False).prototype
            fitted = step.fit(rows, FitOptions(memory_budget=source.budget))
        self.layer_, self.encoder_ = fitted.adapted_copy(), encoder
        self._n_features_out = self.layer_.schema.num_outputs
        return fitted

    def transform(self, X: Any) -> np.ndarray:
        """Return the low-dimensional embedding of `X`, `(rows, size)`."""
        check_is_fitted(self)
        if (encoder := getattr(self, "encoder_", None)) is not None:  # older pickles have none
            x = encoder.transform_table(as_table(self, X)).x
        else:
            x = validate_data(self, as_layers_read(X), reset=False, **ARRAY_RULES)
        # In float64, so that a row's result does not depend on the rows around it.
        return self.layer_.transform_array(read_numeric(x).x, "float64").astype(x.dtype)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = self._layer_class.takes_sparse
        tags.target_tags.required = True
        tags.target_tags.multi_output = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class NNTrfTransformer(_LayerTransformer):
    """A scikit-learn transformer that reduces rows to a supervised network's hidden layer.

    The settings are those of `NNTrfLayer`, with `random_state` for `seed`.

    Attributes:
        layer_: The adapted `NNTrfLayer`, ready for a Keras model.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, num_noise=8, seed=0)
    >>> nntrf.NNTrfTransformer(3, random_state=0).fit_transform(x, y).shape
    (500, 3)
    """

    _layer_class = NNTrfLayer

    def __init__(
        self,
        size: int | float | None = None,
        *,
        sigmoid: bool = False,
        iterations: int = 100,
        restarts: int = 5,
        decay: float | str = "auto",
        hidden_size: int | None = None,
        standardize: bool = True,
        rescale_output: bool = False,
        task: str = "auto",
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.size = size
        self.sigmoid = sigmoid
        self.iterations = iterations
        self.restarts = restarts
        self.decay = decay
        self.hidden_size = hidden_size
        self.standardize = standardize
        self.rescale_output = rescale_output
        self.task = task
        self.random_state = random_state


class NonlinearTransformer(_LayerTransformer):
    """A scikit-learn transformer for supervised, nonlinear dimensionality reduction.

    It embeds rows by kernel ridge regression, with the settings of `NonlinearLayer`.

    Attributes:
        layer_: The adapted `NonlinearLayer`, ready for a Keras model.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, num_noise=2, seed=0)
    >>> nntrf.NonlinearTransformer(2, random_state=0).fit_transform(x, y).shape
    (500, 2)
    """

    _layer_class = NonlinearLayer
    target_weight = 0.5  # for pickles from before this argument

    def __init__(
        self,
        size: int | None = None,
        *,
        target_weight: float = 0.5,
        task: str = "auto",
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.size = size
        self.target_weight = target_weight
        self.task = task
        self.random_state = random_state


class DeepMetricTransformer(_LayerTransformer):
    """A scikit-learn transformer for supervised dimensionality reduction by deep metric learning.

    It trains a network for nearest neighbours, with the settings of `DeepMetricLayer`.

    Attributes:
        layer_: The adapted `DeepMetricLayer`, ready for a Keras model.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(2000, num_noise=2, seed=0)
    >>> nntrf.DeepMetricTransformer(2, iterations=200).fit(x, y).transform(x).shape
    (2000, 2)
    """

    _layer_class = DeepMetricLayer

    def __init__(
        self,
        size: int | None = None,
        *,
        task: str = "auto",
        hidden_size: int | str = "auto",
        iterations: int | str = "auto",
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        dropout: float | str = "auto",
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.size = size
        self.task = task
        self.hidden_size = hidden_size
        self.iterations = iterations
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.dropout = dropout
        self.random_state = random_state

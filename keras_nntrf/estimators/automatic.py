"""`auto_pipeline` as a scikit-learn classifier and regressor."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from keras_nntrf.auto import Request, build_automatically
from keras_nntrf.data import columns
from keras_nntrf.estimators.conventions import (
    ARRAY_RULES,
    as_layers_read,
    as_table,
    column_names,
    restored_on_failure,
    seed_from,
)
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.layer_step import outputs_as_of_new_rows


class _AutoEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The scikit-learn base of `AutoClassifier` and `AutoRegressor`, for arrays and tables."""

    target_weight, quick = 0.5, False  # for pickles from before these arguments

    def __init__(
        self,
        size: int | None = None,
        *,
        target_weight: float = 0.5,
        keep_rows: bool = True,
        quick: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.size = size
        self.target_weight = target_weight
        self.keep_rows = keep_rows
        self.quick = quick
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, cv: Any = None
    ) -> Self:
        """Choose and fit a pipeline for the data. On failure, the estimator stays as it was.

        With scikit-learn's metadata routing, ask for a keyword by `set_fit_request(groups=True)`.
        """
        self._fit(X, y, sample_weight=sample_weight, groups=groups, cv=cv)
        return self

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, cv: Any = None
    ) -> np.ndarray:
        """Fit the model, and return the training rows' out-of-fold embedding, `(rows, size)`."""
        step = self._fit(X, y, sample_weight=sample_weight, groups=groups, cv=cv)
        return outputs_as_of_new_rows(step).astype(np.float64)

    def _fit(self, x: Any, y: Any, **keywords: Any) -> FittedStep:
        with restored_on_failure(self):
            y_rule = None if y is None else "no_validation"
            self._columns = column_names(x)
            if self._columns is not None:
                validate_data(self, x, y_rule, skip_check_array=True)
            else:
                x = as_layers_read(x)
                x = validate_data(self, x, y_rule, ensure_min_samples=2, **ARRAY_RULES)
            y, task = self._read_targets(y)
            seed = seed_from(self.random_state)
            request = Request(self.size, self.target_weight, self.keep_rows, self.quick, task, seed)
            self.model_, step = build_automatically(x, y, request, {**keywords, "verbose": 0})
        self._n_features_out = self.model_.reducer.schema.num_outputs
        return step

    def _read_targets(self, y: Any) -> tuple[Any, str]:
        """Return the targets `y` ready for fitting, and the task, such as `"regression"`."""
        raise NotImplementedError

    def _rows(self, x: Any) -> Any:
        check_is_fitted(self)
        names = getattr(self, "feature_names_in_", None)
        if isinstance(x, pd.Series) and names is not None and set(names) <= set(x.index):
            return x.to_dict()  # one row of a frame
        if self.model_.encoder is None and column_names(x) is None:
            return validate_data(self, as_layers_read(x), reset=False, **ARRAY_RULES)
        return as_table(self, x)

    def _outputs(self, x: Any, part: str) -> np.ndarray:
        """Run the model through its reducer or predictor in float64, so batching has no effect."""
        x, model = self._rows(x), self.model_
        start = int(model.encoder is not None)
        steps = model.steps_up_to(part)[start:]

        def outputs(inputs: Any) -> np.ndarray:
            found = steps[0].read_rows(inputs)
            steps[0].compute_output_shape(found.shape)  # raises if the number of columns is wrong
            found = found[None] if found.ndim == 1 else found  # a single row, such as a dict
            for step in steps:
                found = step.transform_array(found, "float64")
            return found

        return model.through_steps(x, start, outputs)

    def transform(self, X: Any) -> np.ndarray:
        """Return the embedding of `X`, `(rows, size)`."""
        return self._outputs(X, "reducer")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


class AutoClassifier(ClassifierMixin, _AutoEstimator):
    """A scikit-learn classifier, also multilabel, that chooses and fits its own pipeline.

    It wraps `auto_pipeline`, so frames can have text and dates. Columns are picked by name.

    Args:
        size, target_weight, keep_rows, quick: As in `auto_pipeline`.
        random_state: As its `seed`.

    Attributes:
        model_: The Keras model, with its `label_sets`, `novelty`, `drift` and `export`.
        classes_: The classes, in the order of the columns of `predict_proba`. For exactly two
            labels it has a row `[0, 1]` for each, or scikit-learn would take them for two classes.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(300, seed=0)
    >>> nntrf.AutoClassifier(random_state=0).fit(x, y).predict([[0.5, 0.5], [0.5, 0.8]]).tolist()
    [0, 1]
    """

    def _read_targets(self, y: Any) -> tuple[Any, str]:
        values = np.asarray(y)
        if values.dtype.kind == "f" and not np.isnan(values).any():
            check_classification_targets(values)  # raises for continuous targets
        if values.ndim == 2 and values.shape[1] > 1:
            return y, "multilabel"
        flat = column_or_1d(values, warn=True)
        return y if columns.is_series(y) else flat, "classification"

    @property
    def classes_(self) -> np.ndarray:
        predictor = self.model_.predictor
        has_two_labels = predictor.learned_task == "multilabel" and len(predictor.classes) == 2
        return np.array([[0, 1], [0, 1]]) if has_two_labels else predictor.classes

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class or label, `(rows, classes)`."""
        found = self._outputs(X, "predictor")
        if self.model_.predictor.learned_task == "multilabel":
            return found
        return found / found.sum(axis=-1, keepdims=True)  # scikit-learn's metrics check the sum

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest class or, for several labels, 1 for each likely one."""
        probabilities = self.predict_proba(X)
        return self.model_.predictor.decode(probabilities)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class AutoRegressor(RegressorMixin, _AutoEstimator):
    """A scikit-learn regressor, also multi-output, that chooses and fits its own pipeline.

    It wraps `auto_pipeline`, so frames can have text and dates. Columns are picked by name.

    Args:
        size, target_weight, keep_rows, quick: As in `auto_pipeline`.
        random_state: As its `seed`.

    Attributes:
        model_: The Keras model, with its `interval`, `novelty`, `drift` and `export`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, _ = nntrf.datasets.make_doughnut(300, seed=0)
    >>> regressor = nntrf.AutoRegressor(random_state=0).fit(x, x.sum(axis=1))
    >>> regressor.predict([[0.5, 0.2]]).round(1).tolist()
    [0.7]
    """

    def _read_targets(self, y: Any) -> tuple[Any, str]:
        self._has_flat_targets = np.asarray(y).ndim == 1
        return y, "regression"

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets, `(rows,)` or `(rows, targets)` as `y` was in `fit`."""
        found = self._outputs(X, "predictor")
        return found[..., 0] if self._has_flat_targets else found

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

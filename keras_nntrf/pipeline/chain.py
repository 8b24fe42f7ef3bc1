"""Fitting steps in turn, each on the outputs of the one before.

A supervised step makes its training rows look cleaner than new rows will. So each step gives two
sets of outputs: in-sample ones for the next step to learn from, and out-of-fold ones to tune and
calibrate on. The last step's out-of-fold outputs are the model's held-out predictions.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd

from keras_nntrf.data.hashing import input_keys, label_keys, sums_of_words
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.relations import Projection, Upstream
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Caps, Table
from keras_nntrf.layers.fit import Fit
from keras_nntrf.validation.cross_fitting import HeldOut


class Step(Protocol):
    """A pipeline step: one of this package's layers, a Keras layer or a scikit-learn estimator."""

    @property
    def judges_held_out_rows(self) -> bool:
        """Whether the step needs the out-of-fold outputs of the steps before it."""

    def fit(self, rows: Rows, options: FitOptions) -> "FittedStep":
        """Fit a copy of the pipeline step. With `options.hold_out`, get out-of-fold outputs too."""


@dataclasses.dataclass(frozen=True)
class FittedStep:
    """The result of fitting one step of a pipeline.

    Attributes:
        layer: The user's own object, unchanged.
        rows, options: The training rows (a sample, if streamed), and the options of the fit.
        transform: A function from rows in any form to a table of outputs.
        fit: The weights and facts to install, for a layer of this package.
        commit: A function that irreversibly adapts the user's Keras layer.
        learns_from_labels: Whether the in-sample outputs flatter the training rows.
        held_out: The out-of-fold outputs. None if none were asked for, or no fold gave any.
        caps: The caps on outliers. None if the step has not looked for any.
        projection: The loadings, if the step gives principal components.
        transform_training_rows: An encoder's transform with ordered target means.
    """

    layer: Any
    rows: Table
    options: FitOptions
    transform: Callable[[Any], Table]
    fit: Fit | None = None
    commit: Callable[[], None] = lambda: None
    learns_from_labels: bool = False
    held_out: HeldOut | None = None
    caps: Caps | None = None
    projection: Projection | None = None
    transform_training_rows: Callable[[Table], Table] | None = None

    def adapted_copy(self) -> Any:
        """Return a copy of a step's layer with its learned weights, or if none the layer itself."""
        return self.layer if self.fit is None else self.layer.unadapted_copy().install(self.fit)

    def outputs(self) -> Table:
        """Return a pipeline step's outputs for its training rows, with out-of-fold ones too."""
        rows, outputs = self.rows, (self.transform_training_rows or self.transform)(self.rows)
        if self.caps is not None and rows.x.ndim == 2:
            # Equal rows must stay equal, though their outputs can differ by rounding.
            outputs = outputs.replace(x=outputs.x[_first_equal(sums_of_words(rows.x))])
        if self.learns_from_labels and rows.relations.copies is None:
            # Rows that only this step has made equal are no copies of each other.
            outputs = outputs.replace(relations=rows.relations.replace(copies=input_keys(rows)))
        if not self.learns_from_labels and rows.fold_inputs is not None:
            outputs = outputs.replace(fold_inputs=rows.fold_inputs.then(self._transform_matrix))
        return outputs.replace(upstream=self._upstream(outputs), caps=Caps())

    def _transform_matrix(self, x: Any) -> Any:
        rows = Table(x, None, np.ones(x.shape[0]), self.rows.names, self.rows.encoded)
        return self.transform(rows).x

    def _upstream(self, outputs: Table) -> Upstream | None:
        if outputs.encoded and self.caps is None and self.held_out is None:
            return None  # an encoder's outputs are still the user's own columns
        earlier = self.rows.upstream or Upstream()
        if self.caps is not None and self.caps.inputs is not None:
            earlier = earlier.replace(capped=self.rows.with_caps(self.caps).x)
        if self.held_out is not None:
            earlier = earlier.replace(held_out=None)
        upstream = earlier.map(self._transform_matrix).replace(
            is_examined=earlier.is_examined or self.caps is not None,
            has_target_means=self.rows.has_target_means,
            projection=self.projection,
        )
        if self.held_out is None:
            return upstream
        (is_judged, found), held_out = self.held_out_by_row(), outputs.x.copy()
        held_out[is_judged] = found
        return upstream.replace(held_out=held_out, is_judged=is_judged)

    def held_out_by_row(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the training rows held out by a fold, and their out-of-fold outputs."""
        assert self.held_out is not None
        alike = pd.factorize(input_keys(self.rows) + label_keys(self.rows))[0]
        return self.held_out.among(self.rows, alike)

    def next_options(self) -> FitOptions:
        """Return the next pipeline step's options, with unlabelled and validation rows mapped."""
        options = self.options
        if self.learns_from_labels:  # only the first supervised step uses these options
            options = options.replace(unlabeled=None, align_to=None)
        if options.unlabeled is not None:
            options = options.replace(unlabeled=self.transform(options.unlabeled))
        if options.validation_data is not None:
            x, *labels = options.validation_data
            options = options.replace(validation_data=(self.transform(x), *labels))
        return options


def fit_steps(steps: Sequence[Step], rows: Rows, options: FitOptions) -> list[FittedStep]:
    """Fit each pipeline step on the outputs of the one before, cross-fitting where needed."""
    fitted: list[FittedStep] = []
    last_holds_out = options.hold_out
    for position, step in enumerate(steps):
        if fitted:
            rows, options = fitted[-1].outputs(), fitted[-1].next_options()
        is_judged = any(later.judges_held_out_rows for later in steps[position + 1 :])
        fitted.append(step.fit(rows, options.replace(hold_out=is_judged or last_holds_out)))
    return fitted


def _first_equal(keys: np.ndarray) -> np.ndarray:
    codes = pd.factorize(keys)[0]
    return np.unique(codes, return_index=True)[1][codes]

"""A scikit-learn estimator as a step of a chain, which `compare` needs."""

import dataclasses
import functools
from typing import Any

import scipy.sparse
import sklearn.base

from keras_nntrf import backend
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.outliers import as_capped_upstream, cap_outliers
from keras_nntrf.data.relations import Upstream
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Caps, Table, read_matrix
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.layer_step import cross_fit_reducer
from keras_nntrf.validation.cross_fitting import Transform


class EstimatorStep:
    """A scikit-learn estimator as a pipeline step. `seed` fills every unset `random_state`."""

    judges_held_out_rows = False

    def __init__(self, estimator: Any, seed: int) -> None:
        self._estimator, self._seed = estimator, seed

    def fit(self, rows: Rows, options: FitOptions) -> FittedStep:
        assert isinstance(rows, Table)
        fitted, held_out = self._fitted(rows), None
        whole = functools.partial(_transformed, fitted)

        def transform(x: Any) -> Table:
            table = read_matrix(x)[0]
            return table.with_inputs(whole(table.x))

        def fit_on_fold(train: Table) -> Transform:
            examined = train.replace(upstream=Upstream(is_examined=True))
            return functools.partial(_transformed, self._fitted(examined))

        # Tags do not tell for sure whether a transformer learns from `y`, so every one is refitted.
        if options.hold_out and not scipy.sparse.issparse(whole(rows.x[:1])):
            held_out = cross_fit_reducer(as_capped_upstream(rows), fit_on_fold, whole)
        step = FittedStep(fitted, rows, options, transform, learns_from_labels=True)
        return dataclasses.replace(step, held_out=held_out, caps=Caps())

    def _fitted(self, rows: Table) -> Any:
        estimator = sklearn.base.clone(self._estimator)
        for name, value in estimator.get_params().items():
            if name.endswith("random_state") and value is None:
                estimator.set_params(**{name: self._seed % 2**32})
        # Copies, since an estimator may work in place on what the next one needs.
        rows = cap_outliers(rows)
        return estimator.fit(rows.x.copy(), rows.y.as_given().copy())


def _transformed(transformer: Any, x: Any) -> Any:
    outputs = transformer.transform(x.copy())
    if not scipy.sparse.issparse(outputs):
        outputs = backend.to_numpy(outputs)
    elif not scipy.sparse.issparse(x):
        outputs = outputs.toarray()
    return read_matrix(outputs)[0].x

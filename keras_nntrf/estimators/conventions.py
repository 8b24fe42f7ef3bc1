"""What all the estimators share: scikit-learn's seeds, and its checks of arrays."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from keras_nntrf.data import columns
from keras_nntrf.data.table import read_numeric

ARRAY_RULES: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.float64, np.float32],
    "ensure_all_finite": "allow-nan",
}


def seed_from(random_state: Any) -> int:
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


@contextlib.contextmanager
def restored_on_failure(estimator: BaseEstimator) -> Iterator[None]:
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


def column_names(x: Any) -> list[str] | None:
    """Return the names of a table's columns, or None if `x` is an array."""
    parts = columns.named_parts(columns.named_if_text(x))
    return None if parts is None else list(parts)


def as_table(estimator: BaseEstimator, x: Any) -> Any:
    """Give an array the column names of the table in `fit`, in order. A table stays as it is."""
    if column_names(x) is not None:
        return x
    # scikit-learn records only names that are all text, and older pickles have no others.
    names = getattr(estimator, "_columns", getattr(estimator, "feature_names_in_", None))
    frame = pd.DataFrame(x).infer_objects()
    if names is not None and frame.shape[1] != len(names):
        raise ValueError(f"X has {frame.shape[1]} columns, but `fit` had {columns.listing(names)}.")
    return frame if names is None else frame.set_axis(names, axis=1)


def as_layers_read(x: Any) -> Any:
    """Turn masked values into NaN and refuse dates, both of which scikit-learn would misread."""
    if np.ma.isMaskedArray(x):
        return read_numeric(x).x.astype(x.dtype if x.dtype == np.float32 else np.float64)
    parts = columns.named_parts(x)
    if parts is None and isinstance(x, np.ndarray) and x.dtype.kind in "mM":
        return read_numeric(x).x  # raises for dates
    if parts and (
        dates := {c.name: c for c in columns.read_columns(parts) if c.kind in ("date", "duration")}
    ):
        read_numeric(dates)  # raises for dates
    return x

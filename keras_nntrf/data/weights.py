"""Sample and class weights as one weight per row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_nntrf import settings
from keras_nntrf.data import columns
from keras_nntrf.data.features import FLOAT32_MAX
from keras_nntrf.data.targets import Classes, Targets

NEEDS_CLASSES = "`class_weight` needs class labels. Use `sample_weight` instead."
ALL_ZERO = "All weights are zero. At least some rows need a positive weight."


def read_sample_weights(sample_weight: Any, num_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(num_rows)
    column = columns.read_column("sample_weight", sample_weight)
    if column.kind not in ("number", "boolean"):
        raise ValueError(f"`sample_weight` must be numbers. It holds {column.kind} values.")
    weights = column.numbers().ravel()
    if len(weights) != num_rows:
        raise ValueError(
            f"`x` and `sample_weight` differ in length: {num_rows} rows and shape "
            f"{column.values.shape}."
        )
    bad = ~((weights >= 0) & (weights <= FLOAT32_MAX))
    if bad.any():
        raise ValueError(
            "`sample_weight` is negative, missing or infinite in rows "
            f"{columns.listing(np.flatnonzero(bad))}."
        )
    return weights


def read_weights(
    sample_weight: Any, class_weight: Any, targets: Targets | None, num_rows: int
) -> np.ndarray:
    weights = read_sample_weights(sample_weight, num_rows)
    if class_weight is not None:
        if not isinstance(targets, Classes):
            raise ValueError(NEEDS_CLASSES)
        totals = targets.totals(weights)
        weights = weights * class_factors(class_weight, targets, totals)[targets.values]
    if not weights.any():
        raise ValueError(ALL_ZERO)
    return weights


def class_factors(class_weight: Any, targets: Classes, totals: np.ndarray) -> np.ndarray:
    if isinstance(class_weight, str) and class_weight == "balanced":
        share = totals.sum() / max(np.count_nonzero(totals), 1)
        return np.divide(share, totals, out=np.zeros(len(totals)), where=totals > 0)
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            '`class_weight` must be a dict from label to weight, or "balanced". '
            f"Received: {class_weight!r}"
        )
    return per_class("class_weight", class_weight, targets, default=1.0)


def per_class(
    name: str, given: Mapping[Any, float], targets: Classes, default: float | None
) -> np.ndarray:
    """A dict's amounts in the order of the classes."""
    labels, given = targets.names, targets.by_label(given)
    if unknown := [label for label in given if label not in labels]:
        raise ValueError(
            f"`{name}` names labels that are not in `y`: {columns.listing(unknown)}. "
            f"The classes are {columns.listing(labels)}."
        )
    return np.array([settings.amount(f"{name}[{c!r}]", given.get(c, default)) for c in labels])

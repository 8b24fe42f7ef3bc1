"""Reading `validation_data`."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_nntrf.data import columns
from keras_nntrf.data.batches import Batch
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.sources import read_source
from keras_nntrf.data.table import Table, read_for_folds, read_table
from keras_nntrf.data.targets import Classes, Labels


def validation_parts(data: Any) -> Batch:
    """`(x, y, weights)` in memory."""
    if isinstance(data, tuple | list) and len(data) not in (2, 3):
        raise ValueError("`validation_data` must be `(x, y)`, `(x, y, weight)` or a dataset.")
    x, y, weights = (*data, None)[:3] if isinstance(data, tuple | list) else (data, None, None)
    return read_source(x, y, weights, steps=None)


def read_validation(data: Any, train: Table, if_unseen: str, dropped: Sequence[str] = ()) -> Table:
    """The rows in the columns and classes of `train`. Unseen classes come after those."""
    x, y, weights = validation_parts(data)
    is_matrix = isinstance(train.inputs, Features)
    names = train.inputs.names if isinstance(train.inputs, Features) else list(train.inputs)
    if names and (parts := columns.named_parts(x)) is not None:
        x = columns.pick(parts, [name for name in names if name in parts or name not in dropped])
    if isinstance(train.targets, Labels) and train.targets.is_named and columns.named_parts(y):
        y = columns.pick(columns.named_parts(y) or {}, list(map(str, train.targets.names)))
    try:
        if train.targets is None:
            held_out = read_table(x, task=None, sample_weight=weights)
        else:
            x = read_features(x) if is_matrix else x
            held_out = read_for_folds(x, y, train.y.task, weights, keep_columns=True)
    except ValueError as error:
        raise ValueError(f"In `validation_data`: {error}") from error
    if is_matrix:
        expected, found = train.x.shape[1], held_out.x.shape[1]
        if found != expected:
            raise ValueError(f"`x` has {expected} columns, but `validation_data` has {found}.")
    if not isinstance(held_out.targets, Classes):
        if held_out.targets is not None and held_out.y.width != train.y.width:
            raise ValueError("`validation_data` has another number of targets than `y`.")
        return held_out
    labels, given = train.y.names or [], held_out.targets.names
    if unseen := [label for label in given if label not in labels]:
        message = f"`validation_data` has classes that are not in `y`: {columns.listing(unseen)}."
        if len(unseen) == len(given):
            raise ValueError(message)
        warnings.warn(f"{message} Their rows {if_unseen}.", stacklevel=2)
    return held_out.with_classes(np.array(labels + unseen))

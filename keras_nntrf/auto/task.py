"""Reading the labels for `auto_pipeline`, which tests whether whole numbers are amounts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_nntrf.data import sampling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import RawLabels
from keras_nntrf.methods import whole_numbers

_ROWS_PER_VALUE = 4


class Labelled(NamedTuple):
    rows: Rows
    has_whole_numbers: bool = False  # whether `y` could have been either amounts or classes


def with_task(
    rows_for: Callable[[str], Rows], labels: RawLabels, task: str, class_weight: Any
) -> Labelled:
    """Infer classification or regression from the labels, and read rows by `rows_for(task)`."""
    stats = labels.stats
    if task != "auto":
        return Labelled(rows_for(task))
    if stats.num_columns > 1:
        return Labelled(rows_for("auto" if stats.is_binary else "regression"))
    if stats.is_text or stats.is_categorical or stats.has_fractions:
        return Labelled(rows_for("auto"))
    if class_weight is not None or labels.values.dtype == bool:
        return Labelled(rows_for("classification"))
    rows = rows_for("regression")
    if not whole_numbers.are_amounts(_sample(rows)):
        rows = rows_for("classification")
    return Labelled(rows, has_whole_numbers=True)


def _sample(rows: Rows) -> Table:
    count = whole_numbers.SETTINGS.num_rows
    if not isinstance(rows, Table):
        return sampling.sample_rows(rows, count, seed=0, keep_shares=True)
    # The order of the values is tested alike under any `cv`.
    rows = rows.for_training()
    rows = rows.replace(relations=rows.relations.replace(sides=None, num_folds=None))
    generator = np.random.default_rng(0)
    rows = rows.take(generator.permutation(len(rows)))
    values = pd.factorize(rows.y.values[:, 0])[0]
    if values.max() * _ROWS_PER_VALUE > count:
        # Take all rows of some values, or every value would seem to occur only once.
        in_sample = generator.permutation(values.max() + 1)[values]
        return rows.take(np.sort(np.argsort(in_sample, kind="stable")[:count]))
    return rows.take(slice(count))

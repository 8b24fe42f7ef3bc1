"""The target means of a `TableEncoder`: stored ones for new rows, and ordered ones for training."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.data import privacy
from keras_nntrf.data.columns import OutputKind
from keras_nntrf.data.columns.encodings import Encoding, TargetEncoded
from keras_nntrf.data.hashing import input_keys
from keras_nntrf.data.relations import HELD_OUT, TRAINING
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import Table
from keras_nntrf.data.target_means import Cells, FoldInputs, TargetMeans, averaged_values
from keras_nntrf.data.targets import read_labels
from keras_nntrf.layers.fit import Fit
from keras_nntrf.validation.equal_rows import EqualRows


def task_for_means(source: Source, num_rows: int) -> str:
    """Choose target encoding's task: classes for text or categorical labels, else regression."""
    stats = read_labels(source.y, (num_rows,), source.sample_weight).labels.stats
    return "classification" if stats.is_text or stats.is_categorical else "regression"


def lacks_target_means(fit: Fit) -> bool:
    planned = fit.schema.facts.plan.encodings if fit.schema.facts.plan else []
    return any(isinstance(found, TargetEncoded) and not found.num_means for found in planned)


def columns_with_means(planned: Mapping[str, Encoding]) -> dict[str, TargetEncoded]:
    return {name: found for name, found in planned.items() if isinstance(found, TargetEncoded)}


def target_means(planned: Mapping[str, Encoding], rows: Table) -> TargetMeans:
    """Collect the per-category target statistics of each target-encoded column of `rows`."""
    weights, sides = np.zeros(len(rows)), rows.relations.sides
    weights[rows.weights > 0] = rows.without_weightless_rows().without_class_weights()[0].weights
    units, cells = _ordered_units(rows), []
    for name, encoding in columns_with_means(planned).items():
        levels = encoding.level_of(backend.NUMPY, encoding.to_input(rows.x[name]))
        cells.append(Cells.of(levels, encoding.shape_of_weight[0], units))
    blocks = 0 * units if sides is None else np.unique(sides, axis=0, return_inverse=True)[1]
    blocks = blocks.ravel()  # NumPy 2.0.0 gives the inverse a second axis
    return TargetMeans(cells, averaged_values(rows.y), weights, units, blocks, weights.sum())


def stored(means: TargetMeans, cells: Cells, rows: Table) -> np.ndarray:
    """Return each category's log count and target means, with zeros if too rare to be private."""
    if (fewest := rows.relations.fewest_holders) == 1:
        return means.by_level(cells)
    holders = pd.Series(privacy.holders_of(input_keys(rows), rows.relations.groups))
    counts = holders.where(rows.weights > 0).groupby(cells.levels[cells.of_rows]).nunique()
    is_common = np.isin(np.arange(cells.num_levels), counts.index[counts >= fewest])
    return np.where(is_common[:, None], means.by_level(cells), 0)


def with_ordered_means(outputs: Table, planned: Mapping[str, Encoding], rows: Table) -> Table:
    """Target-encode training `rows` in `outputs` from earlier rows only, as CatBoost does.

    Dense outputs are changed in place, since they may be a file on disk.
    """
    places = np.zeros(rows.row_numbers.max() + 1, int)
    places[rows.row_numbers] = np.arange(len(rows))
    # Rows can be equal by their means alone, so the raw columns say which are copies.
    rows = rows.replace(relations=rows.relations.replace(copies=_copies(rows)))
    is_learned = outputs.are_of_kind(OutputKind.COUNT, OutputKind.TARGET_MEAN)
    inputs = FoldInputs(target_means(planned, rows), outputs.x, is_learned, places)
    x = inputs.with_means(outputs.x, rows.row_numbers)
    return outputs.replace(x=x, relations=rows.relations, fold_inputs=inputs)


def _ordered_units(rows: Table) -> np.ndarray:
    """Rank rows for ordered target encoding, by time or at random. Groups and duplicates tie."""
    groups, copies, sides = rows.relations.groups, rows.relations.copies, rows.relations.sides
    keys = groups if groups is not None else copies
    units = np.arange(len(rows)) if keys is None else pd.factorize(keys)[0]
    if sides is not None and _goes_forward(sides):
        return units
    first_rows = np.unique(units, return_index=True)[1]
    # A splitter by dates trains on the earliest rows most often.
    num_trainings = 0 * first_rows if sides is None else (sides[first_rows] == TRAINING).sum(axis=1)
    order = np.lexsort((np.random.default_rng(0).random(len(first_rows)), -num_trainings))
    return np.argsort(order)[units]


def _goes_forward(sides: np.ndarray) -> bool:
    """Tell whether there are several folds, each testing only on rows after its training rows."""
    return sides.shape[1] > 1 and all(
        np.flatnonzero(fold == TRAINING).max() < np.flatnonzero(fold == HELD_OUT).min()
        for fold in sides.T
    )


def _copies(rows: Table) -> np.ndarray:
    """Return a key per row, `(rows,)`, that is equal for duplicate rows.

    Equal rows whose targets often differ are separate observations, as in a table of few columns.
    Taking them for copies would hold out whole categories.
    """
    if len(rows.x) == 1 or EqualRows(rows.without_weightless_rows()).are_observations:
        return np.arange(len(rows), dtype=np.uint64)
    return input_keys(rows)

"""Checks for leaking columns: the target itself, an id that fixes it, and the date.

Shuffled folds overrate a model that will meet new ids or later dates. So where the targets follow
such a column, the layers are refitted without some ids or the last dates, for a second score.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_nntrf.auto.report import name_score
from keras_nntrf.backend.warning import quietly, warn
from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column
from keras_nntrf.data.columns.encodings import Dates, Encoding, Number
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.layers.default_encoder import encode_fold
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline.chain import fit_steps
from keras_nntrf.pipeline.layer_step import LayerStep
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.validation import scores
from keras_nntrf.validation.equal_rows import EqualRows


@dataclasses.dataclass(frozen=True)
class LeakSettings:
    """The thresholds for detecting id and date columns that leak the target.

    Attributes:
        fewest_rows: The number of rows below which a column can match the targets by chance.
        fewest_ids: The number of values below which a column is an ordinary category.
        fixed_share: The share of the targets' variance that an id must explain.
        own_share: How much more a numeric id must explain than its adjacent value does.
        serial_share: The share that the preceding row in time must explain.
        sorted_share: The share of the steps between rows that must go the same way in time.
        held_share: The share of the ids or dates that the second fit is scored on.
        clear_gap, clear_errors: The drop in score, and in standard errors, that gives a warning.
    """

    fewest_rows: int = 20
    fewest_ids: int = 20
    fixed_share: float = 0.8
    own_share: float = 0.2
    serial_share: float = 0.2
    sorted_share: float = 0.98
    held_share: float = 0.25
    clear_gap: float = 0.1
    clear_errors: float = 3


SETTINGS = LeakSettings()


class Suspect(NamedTuple):
    """An id or date column that may leak the target, and a mask of rows to hold out to test it."""

    name: Any
    is_date: bool
    is_held: np.ndarray


def raw_columns(table: Table) -> dict[Any, np.ndarray]:
    """Return the user's columns by name or position, before any encoder."""
    if table.needs_encoder:
        return {name: c.values for name, c in table.x.items() if c.kind != "vector"}
    if table.is_sparse:
        return {}
    return dict(zip(table.names or range(table.x.shape[1]), table.x.T, strict=True))


def refuse_target_among(raw: dict[Any, np.ndarray], rows: Table) -> None:
    """Raise if an input column equals the target, and warn if one only renames its classes."""
    targets = rows.y.as_given().reshape(len(rows), -1).T
    for name, values in raw.items():
        if any(_are_equal(values, target) for target in targets):
            message = (
                f"Column {name!r} of `x` equals `y`, so a model would only copy it. Remove it."
            )
            if len(rows) >= SETTINGS.fewest_rows:
                raise ValueError(message)
            warn(message)
    if isinstance(rows.y, Classes) and len(rows) >= max(SETTINGS.fewest_rows, 2 * rows.y.width):
        classes = pd.factorize(rows.y.values)[0]
        if renamed := [name for name, values in raw.items() if _splits_alike(values, classes)]:
            warn(
                f"Columns {columns.listing(renamed)} hold the classes of `y` under other names, so "
                "the model will only copy them. Remove them, unless new rows really have them."
            )


def _are_equal(values: np.ndarray, target: np.ndarray) -> bool:
    """Tell whether a mostly filled column equals the target where present, within float32."""
    is_present = ~pd.isna(values)
    if 2 * is_present.sum() <= len(values) or values.dtype.kind in "mM":
        return False
    values, target = values[is_present], target[is_present]
    if values.dtype.kind == target.dtype.kind == "f":
        values, target = values.astype(np.float32), target.astype(np.float32)
    # Checking the first rows alone rules out most columns quickly.
    parts = slice(SETTINGS.fewest_rows), slice(None)
    is_equal = all((values[part].astype(object) == target[part]).all() for part in parts)
    return is_equal and len(pd.unique(target)) > 1


def _splits_alike(values: np.ndarray, classes: np.ndarray) -> bool:
    parts = slice(SETTINGS.fewest_rows), slice(None)
    codes = (pd.factorize(values[part], use_na_sentinel=False)[0] for part in parts)
    return all(np.array_equal(found, classes[: len(found)]) for found in codes)


def suspects(table: Table, encoder: TableEncoder | None, rows: Table) -> Iterator[Suspect]:
    """Yield columns that may leak the target: the most predictive id, and a date in row order.

    `table` has the raw columns of the labelled `rows`.
    """
    if rows.relations.restrict_folds or len(rows) < 2 * SETTINGS.fewest_ids:
        return
    raw = raw_columns(table)
    dates = {} if encoder is None else _read_as(Dates, table.x, encoder)
    numbers = raw if encoder is None else _read_as(Number, table.x, encoder)
    ids = {name: _as_ids(values) for name, values in (raw | numbers).items()}
    sets = EqualRows(rows).sets
    shares = {name: _fixed_share(codes, rows, sets) for name, codes in ids.items() if len(codes)}
    shares = {
        name: share
        for name, share in shares.items()
        if share > SETTINGS.fixed_share
        and (name not in numbers or share - _next_share(numbers[name], rows) > SETTINGS.own_share)
    }
    if shares:
        name = max(shares, key=shares.__getitem__)
        places = np.random.default_rng(0).permutation(ids[name].max() + 1)
        yield Suspect(name, False, places[ids[name]] < SETTINGS.held_share * len(places))
    for name, seconds in dates.items():
        steps = np.sign(np.diff(seconds))
        is_sorted = min((steps < 0).mean(), (steps > 0).mean()) < 1 - SETTINGS.sorted_share
        if is_sorted and _serial_share(rows) > SETTINGS.serial_share:
            yield Suspect(name, True, seconds > np.quantile(seconds, 1 - SETTINGS.held_share))
            return


def _read_as(
    kind: type[Encoding], read: dict[str, Column], encoder: TableEncoder
) -> dict[str, np.ndarray]:
    planned = encoder.encodings().items()
    with quietly():  # the encoder has already warned
        return {name: e.to_input(read[name]) for name, e in planned if isinstance(e, kind)}


def _as_ids(values: np.ndarray) -> np.ndarray:
    """Code a column as integer ids, or return an empty array if it does not look like ids."""
    if values.dtype.kind == "f" and (values[: SETTINGS.fewest_rows] % 1 > 0).any():
        return np.empty(0, int)
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    return codes if SETTINGS.fewest_ids <= len(distinct) <= 0.6 * len(values) else codes[:0]


def _squared_gaps(rows: Table, first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean squared target difference between the rows at `first` and `second`."""
    values = rows.y.values
    if isinstance(rows.y, Classes):
        return float(np.mean(values[first] != values[second]))
    return float(np.mean(((values[first] - values[second]) / (values.std(axis=0) + 1e-300)) ** 2))


def _share_in_common(rows: Table, first: np.ndarray, second: np.ndarray) -> float:
    """Return the share by which paired rows' squared target gap is below that of random pairs."""
    by_chance = _squared_gaps(rows, first, np.random.default_rng(0).permutation(second))
    return 1 - _squared_gaps(rows, first, second) / by_chance if by_chance else 0.0


def _fixed_share(ids: np.ndarray, rows: Table, sets: np.ndarray) -> float:
    """Return the share of target variance that an id column explains, skipping duplicate rows."""
    # In random order, or the rows of a file that is sorted by its targets would always agree.
    order = np.lexsort((np.random.default_rng(0).random(len(ids)), ids))
    is_pair = (np.diff(ids[order]) == 0) & (np.diff(sets[order]) != 0)
    if is_pair.sum() < SETTINGS.fewest_ids:
        return 0.0
    return _share_in_common(rows, order[:-1][is_pair], order[1:][is_pair])


def _next_share(values: np.ndarray, rows: Table) -> float:
    """Return the share of target variance common to rows with adjacent `values` of a column."""
    order = np.lexsort((np.random.default_rng(0).random(len(values)), values))
    order = order[~np.isnan(values[order])]
    nexts = np.searchsorted(values[order], values[order], side="right")
    return _share_in_common(rows, order[nexts < len(order)], order[nexts[nexts < len(order)]])


def _serial_share(rows: Table) -> float:
    return _share_in_common(rows, np.arange(len(rows) - 1), np.arange(1, len(rows)))


def warn_of_second_score(
    suspect: Suspect,
    layers: Sequence[FrozenLayer],
    rows: Table,
    model: PipelineModel,
    is_quick: bool,
) -> None:
    """Refit without some ids or the last dates, and warn if their rows score clearly worse.

    The `rows` are raw, since an encoder's target means must not learn from the held-out ones.
    """
    held_out = model.held_out_predictions
    train = rows.take(~suspect.is_held).without_weightless_rows()
    new = rows.take(suspect.is_held).without_weightless_rows()
    has_shuffled = ~np.isnan(held_out[new.row_numbers, 0])
    if has_shuffled.sum() < SETTINGS.fewest_rows / 2 or (train.y.values == train.y.values[0]).all():
        return
    with quietly():  # the first fit has already warned
        steps = [LayerStep(layer.unadapted_copy()) for layer in layers]
        train, outputs = encode_fold(model.encoder, train, new)
        for step in fit_steps(steps, train, FitOptions(is_quick=is_quick)):
            outputs = step.transform(outputs)
    scoring, both = scores.Scoring.for_task(None, rows.y.task), new.take(has_shuffled)
    strict, shuffled = outputs.x[has_shuffled], held_out[both.row_numbers]
    gap = np.diff([scoring.of_predictions(both.y, p, both.weights) for p in (strict, shuffled)])[0]
    scales = scores.target_scales(rows.y, rows.weights)
    losses = [(((p - both.y.matrix()) * scales) ** 2).sum(axis=1) for p in (strict, shuffled)]
    excess = losses[0] - losses[1]
    is_clear = excess.mean() > SETTINGS.clear_errors * excess.std() / np.sqrt(len(excess))
    second = scoring.of_predictions(new.y, outputs.x, new.weights)
    if min(gap, model.held_out_score - second) > SETTINGS.clear_gap and is_clear:
        warn(_describe(suspect, name_score(model), second))


def _describe(suspect: Suspect, score: str, second: float) -> str:
    if suspect.is_date:
        return (
            f"The rows are in the order of {suspect.name!r}. The {score} is for dates among the "
            f"known ones. For later dates it is {second:z.3f}. If you will predict those, sort the "
            "rows from early to late, and pass scikit-learn's `cv=TimeSeriesSplit()`."
        )
    column = f"x[{suspect.name!r}]" if isinstance(suspect.name, str) else f"x[:, {suspect.name}]"
    return (
        f"Rows with the same {suspect.name!r} have similar targets. The {score} is for known "
        f"values of that column. For new ones it is {second:z.3f}. If you will predict those, pass "
        f"`groups={column}`."
    )

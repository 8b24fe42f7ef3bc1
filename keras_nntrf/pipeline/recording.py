"""Fitting what a new model stores besides its layers: held-out outputs, novelty, drift and more."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.relations import Upstream
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table, with_more_rows
from keras_nntrf.layers.frozen import FrozenLayer, holding_rows
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.methods.answers import novelty
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.keras_layers import NamedColumns
from keras_nntrf.pipeline.layer_step import as_reducer, flattened
from keras_nntrf.pipeline.records import Records
from keras_nntrf.pipeline.records.coverage import CoverageRecord
from keras_nntrf.pipeline.records.drift import DriftRecord
from keras_nntrf.pipeline.records.held_out import (
    HeldOutRecord,
    HeldOutRows,
    is_cross_fitted,
    row_keys,
)
from keras_nntrf.pipeline.records.novelty import NoveltyLayer
from keras_nntrf.pipeline.stack_predictor import StackPredictor, space_of
from keras_nntrf.validation.cross_fitting import HeldOut

Steps = Sequence[FittedStep]


def part_of(layer: keras.Layer) -> str | None:
    """Return a layer's role in a model: `"encoder"`, `"reducer"`, `"predictor"` or None."""
    if isinstance(layer, TableEncoder):
        return "encoder"
    if not isinstance(layer, FrozenLayer) or isinstance(layer, NamedColumns):
        return None
    return "predictor" if isinstance(layer, Predictor) else "reducer"


def records_of(front: Steps, chain: Steps, rows: Rows, has_class_weights: bool) -> Records:
    """Fit a pipeline's held-out, conformal, novelty, drift and neighbour data from its steps."""
    steps, num_rows = [*front, *chain], len(chain[0].rows)
    if isinstance(rows, Stream):
        num_rows = max(int(rows.shard.fingerprint[0]), int(chain[0].rows.row_numbers.max()) + 1)
    holds_rows = bool(holding_rows([step.layer for step in steps]))
    start, own, encoder = _own_columns(front, chain[0].rows)
    if isinstance(rows, Table):  # a new batch has no weights, but it would have the copies
        own = own.replace(weights=own.observations)
    if len(own) == len(chain[0].rows):
        own = own.replace(relations=chain[0].rows.relations)
    held_out, coverage, places = None, None, None
    if isinstance(chain[-1].layer, Predictor):
        judged = HeldOutRows.of(chain, has_class_weights)
        found = HeldOut(judged.rows.row_numbers, judged.predictions)
        keys = HeldOut(own.row_numbers, row_keys(own.x))
        held_out = HeldOutRecord(num_rows).holding(found, holds_rows, judged.score, keys)
        coverage = CoverageRecord.of(chain, len(front), judged)
    if (embedding := _held_out_embedding(chain)) is not None:
        places = HeldOutRecord(num_rows, name="places").holding(embedding, holds_rows)
    strangeness = _novelty(chain, len(front), holds_rows)
    drift = DriftRecord.of(start, own, encoder)
    return Records(strangeness, held_out, coverage, drift, _neighbors(steps), places)


def _own_columns(front: Steps, rows: Table) -> tuple[int, Table, TableEncoder | None]:
    """Return the index of the first pipeline step on raw columns, those columns, and any encoder.

    After a Keras layer, the preprocessing steps' outputs, `rows`, stand in for the columns.
    """
    if not (front and isinstance(front[0].layer, FrozenLayer)):
        return len(front), flattened(rows), None
    first = front[0]
    if not isinstance(first.layer, TableEncoder):
        return 0, flattened(first.rows), None
    encoder, raw = first.adapted_copy(), first.rows.replace(targets=None)
    return 0, raw.replace(x=encoder.input_arrays(raw)), encoder


def _held_out_embedding(chain: Steps) -> HeldOut | None:
    """Return the last reducer's outputs for the rows that every supervised step has held out."""
    ends = [
        place
        for place, step in enumerate(chain)
        if part_of(step.layer) == "reducer" or isinstance(step.layer, StackPredictor)
    ]
    if not ends:
        return None
    step = as_reducer(chain[ends[-1]])
    steps, has_weight = [*chain[: ends[-1]], step], step.rows.weights > 0
    is_supervised = any(own.learns_from_labels for own in steps)
    if step.rows.x.ndim != 2 or (is_supervised and not is_cross_fitted(steps)):
        return None
    if step.learns_from_labels:
        is_held, found = step.held_out_by_row()
    else:
        outputs = chain[ends[-1] + 1].rows if chain[ends[-1] + 1 :] else step.outputs()
        is_held, found = outputs.can_be_judged, outputs.as_new_rows().x[outputs.can_be_judged]
    return HeldOut(step.rows.row_numbers[is_held & has_weight], found[has_weight[is_held]])


def _novelty(chain: Steps, position: int, holds_rows: bool) -> NoveltyLayer | None:
    rows, unlabeled = chain[0].rows, chain[0].options.unlabeled
    if guessed := next(filter(None, (step.fit and step.fit.guessed for step in chain)), None):
        x = with_more_rows(rows, unlabeled).x[guessed.row_numbers]
        rows = guessed.with_inputs(x, rows.names, rows.encoded)
    with one_blas_thread:
        weights = novelty.fit(rows, holds_rows)
    return None if weights is None else NoveltyLayer.of(position, weights, rows.names)


def _neighbors(steps: Steps) -> KNNLayer | None:
    """Build a KNN index of the training rows, if a pipeline ends in a stack that may keep them."""
    *before, last = steps
    if not (last.fit and last.fit.part and last.layer.holds_rows):
        return None
    rows, stack = last.rows, last.fit.part
    if rows.fold_inputs is not None:  # a row is to be found where the model puts it
        rows = before[-1].transform(before[-1].rows)
    points = rows.with_inputs(space_of(stack.schema, stack.weights, rows.x).astype(np.float32))
    index = KNNLayer(1, task=rows.y.task, name="neighbors")
    index.fit_rows(points.replace(upstream=Upstream(is_examined=True)), FitOptions())
    return index

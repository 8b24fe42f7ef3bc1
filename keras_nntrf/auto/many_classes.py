"""The fallback to plain nearest neighbours, for many classes with few rows each."""

from collections.abc import Sequence

import numpy as np

from keras_nntrf.data import sampling
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.unsupervised import PCALayer
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.pipeline.chain import FittedStep
from keras_nntrf.pipeline.records.held_out import HeldOutRows
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import find_neighbors

MAX_CLASSES = 10_000
_FEW_CLASSES = 10  # whose probabilities fit in a reducer's usual outputs
_MOST_COMPONENTS, _NUM_FOLDS, _JUDGED_ROWS = 256, 5, 1000
_CLEAR_GAIN = 2  # standard errors


def refuse_too_many(rows: Rows) -> None:
    if (targets := rows.prototype.y).width > MAX_CLASSES:
        raise ValueError(
            f"`y` has {targets.width:,} classes or targets, but `auto_pipeline` takes up to "
            f'{MAX_CLASSES:,}. Merge the rare ones. If they are amounts, pass task="regression".'
        )


def plain_neighbors_beat(chain: Sequence[FittedStep], rows: Rows, has_class_weights: bool) -> bool:
    """Tell whether 1-NN on the inputs clearly beats a fitted pipeline's held-out accuracy."""
    if not isinstance(rows, Table) or rows.is_sparse or not isinstance(rows.y, Classes):
        return False
    if rows.y.width <= _FEW_CLASSES:
        return False
    if (score := HeldOutRows.of(chain, has_class_weights).score) is None:
        return False
    plain = rows.without_weightless_rows().without_class_weights()[0]
    sample = sampling.sample_rows(plain, len(plain), seed=0)
    scaled = sample.map_inputs(Scaling.of(sample).apply)
    folds = InnerFolds(scaled, _NUM_FOLDS, most_judged=_JUDGED_ROWS)
    if not len(folds):
        return False
    sides = map(folds.sides, range(len(folds)))
    nearest = [a.y.values[find_neighbors(a.x, b.x, 1).positions[:, 0]] for a, b in sides]
    is_wrong = np.concatenate(nearest) != folds.held.y.values
    return folds.gain(1.0 * is_wrong, np.full(len(is_wrong), 1 - score)).exceeds(_CLEAR_GAIN)


def plain_layers(rows: Rows) -> list[FrozenLayer]:
    """Return the fallback pipeline for many classes: a PCA, which keeps distances, and a KNN."""
    size = min(rows.prototype.x.shape[1], _MOST_COMPONENTS)
    return [PCALayer(size), KNNLayer("auto", task="classification")]

"""What callers of a `TableEncoder` must know about the columns that it encodes by their targets."""

from collections.abc import Iterator, Mapping

import numpy as np

from keras_nntrf import backend
from keras_nntrf.data.columns import OutputKind
from keras_nntrf.data.columns.encodings import Encoding, TargetEncoded
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import read_labels
from keras_nntrf.layers.base import Fit

LEARNED_KINDS = OutputKind.COUNT, OutputKind.TARGET_MEAN


def task_for_means(source: Source, num_rows: int) -> str:
    """Where no layer names a task, plain numbers are averaged as they are."""
    stats = read_labels(source.y, (num_rows,), source.sample_weight).labels.stats
    return "classification" if stats.is_text or stats.is_categorical else "regression"


def lacks_target_means(fit: Fit) -> bool:
    planned = fit.schema.facts.plan.encodings if fit.schema.facts.plan else []
    return any(isinstance(found, TargetEncoded) and not found.num_means for found in planned)


def target_levels(
    planned: Mapping[str, Encoding], rows: Table
) -> Iterator[tuple[int, str, TargetEncoded, np.ndarray]]:
    """For each column with target means, its position, name and encoding, and the rows' levels."""
    for position, (name, encoding) in enumerate(list(planned.items())):
        if isinstance(encoding, TargetEncoded):
            values = encoding.to_input(rows.x[name])
            yield position, name, encoding, encoding.level_of(backend.NUMPY, values)

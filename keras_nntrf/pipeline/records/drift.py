"""`DriftRecord`, in which a pipeline keeps a summary of each column that it was adapted on."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
import pandas as pd
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.backend import sparse, text
from keras_nntrf.compat import migrations
from keras_nntrf.data.columns import dates
from keras_nntrf.data.columns.encodings import Codes, Dates, Encoding, TargetEncoded, Words
from keras_nntrf.data.table import Table
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import RecordLayer, named_weights, stored_group
from keras_nntrf.layers.schema import Facts
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.methods.answers.drift import Block, Summary
from keras_nntrf.pipeline.records.held_out import row_keys


@keras.saving.register_keras_serializable(package="keras_nntrf")
class DriftRecord(RecordLayer):
    """The training distribution of each input of a pipeline's step, to test new rows for drift."""

    def __init__(self, position: int, **kwargs: Any) -> None:
        super().__init__(**{"name": "drift", **kwargs})
        self.position = position

    @classmethod
    def of(cls, position: int, rows: Table, encoder: TableEncoder | None) -> Self:
        """Summarise training columns for drift tests. `rows.x` must be any encoder's inputs."""
        rows = rows.without_weightless_rows()
        if rows.targets is not None:
            rows = rows.without_class_weights()[0]
        if encoder is None:
            blocks, names, width = list(_of_matrix(rows.x)), rows.names, rows.x.shape[1]
        else:
            least = encoder.min_frequency or 1
            least = np.ceil(least * len(rows)) if isinstance(least, float) else least
            blocks, names = _of_table(encoder, rows.x, least), encoder.schema.names
            width = encoder.schema.num_features
        summary = Summary.of(blocks, rows.weights, row_keys(rows.x), rows.relations.groups)
        weights = named_weights({"summary": summary})
        facts = Facts(is_sparse=rows.is_sparse)
        return cls(position).install(Fit(1, weights, facts, width, names))

    def compare(self, x: Any, encoder: TableEncoder | None) -> pd.DataFrame:
        """Test each column of a batch for drift. `x` is a matrix, or the encoder's inputs."""
        if encoder is not None:
            return self._compare(_of_table(encoder, x))
        if sparse.is_sparse(x) != self.schema.facts.is_sparse:
            x = x.toarray() if sparse.is_sparse(x) else scipy.sparse.csr_array(x)
        return self._compare(list(_of_matrix(x)))

    def _compare(self, blocks: Sequence[Block]) -> pd.DataFrame:
        if not blocks[0].values.shape[0]:
            raise ValueError("`drift` compares a batch of rows, but this one has none.")
        weights = migrations.drift_weights(self.weight_values())
        distances, flags = stored_group(weights, Summary, "summary").compare(blocks)
        order = np.lexsort((-distances, ~flags))
        names = pd.Index(self.schema.names or np.arange(len(order)), name="column")
        found = {"distance": distances[order], "is_shifted": flags[order]}
        return pd.DataFrame(found, names[order])


def _of_matrix(x: Any) -> Iterator[Block]:
    positions = np.arange(x.shape[1])
    yield Block(x, positions)
    if not sparse.is_sparse(x):
        yield Block(np.isnan(x), positions, are_flags=True)


def _of_table(
    encoder: TableEncoder, arrays: dict[str, np.ndarray], least_count: float | None = None
) -> list[Block]:
    """Make a table's features for drift tests. In training, a category needs `least_count` rows."""
    blocks: list[Block] = []
    for source, (name, encoding) in enumerate(encoder.encodings().items()):
        blocks += _of_column(arrays[name], encoding, source, least_count)
    return blocks


def _of_column(
    values: np.ndarray, encoding: Encoding, source: int, least_count: float | None
) -> Iterator[Block]:
    """Yield one column's features for drift tests: values, and flags such as for missing ones."""
    if isinstance(encoding, TargetEncoded):
        encoding = encoding.levels
    if isinstance(encoding, Codes):
        flags = _categories(values[:, 0], encoding, least_count)
        yield Block(flags, source, are_flags=True, has_unknown=True)
    elif isinstance(encoding, Words):
        yield Block(np.vectorize(len, [float])(values), source)
        yield Block(_words(values[:, 0], encoding), source, are_flags=True)
    elif isinstance(encoding, Dates):
        is_missing = values == dates.MISSING
        # Time goes on, so a batch of recent dates is no change.
        is_compared = ~(is_missing | encoding.are_recent(values))
        yield Block(np.where(is_compared, values - float(encoding.start), np.nan), source)
        yield Block(is_missing, source, are_flags=True)
    else:
        yield Block(values.astype(np.float64), source)
        yield Block(np.isnan(values).any(axis=1, keepdims=True), source, are_flags=True)


def _categories(
    values: np.ndarray, encoding: Codes, least_count: float | None
) -> scipy.sparse.csr_array:
    """Return indicators, `(rows, 2 + categories)`, for unknown, missing and each category."""
    levels = encoding.places(backend.NUMPY, values) + 1
    rows, shape = np.arange(len(levels)), (len(levels), len(encoding.categories) + 2)
    if least_count is not None:
        # As a new row, a training row would be unknown if its category needed it to be kept.
        is_needed = (levels > 1) & (np.bincount(levels)[levels] <= least_count)
        rows, levels = np.append(rows, rows[is_needed]), np.append(levels, 0 * levels[is_needed])
    return scipy.sparse.csr_array((np.ones(len(rows)), (rows, levels)), shape)


def _words(texts: np.ndarray, encoding: Words) -> scipy.sparse.csr_array:
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(analyzer=list, vocabulary=encoding.vocabulary, binary=True)
    return scipy.sparse.csr_array(counter.transform(text.split(texts, encoding.has_ngrams)))

"""Hashes that tell whether data is the same.

Backups and searches store these values to recognise their data, so they must never change.
"""

import hashlib
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from pandas.util import hash_array

from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.data import columns
from keras_nntrf.data.table import Table


def _factors(count: int) -> np.ndarray:
    return hash_array(np.arange(1, count + 1)) | np.uint64(1)


def sums_of_words(x: Any) -> np.ndarray:
    """Hash the bits of each row of `x` quickly, to 64-bit integers of shape `(rows,)`."""
    if scipy.sparse.issparse(x):
        entries = hash_array(hash_array(x.data.astype(np.float64)) + x.indices.astype(np.uint64))
        running = np.append(np.uint64(0), np.cumsum(entries * (x.data != 0)))
        return np.diff(running[x.indptr])
    words = np.ascontiguousarray(x).view(np.uint32)
    return np.einsum("ij,j->i", words, _factors(words.shape[1]))


def row_hashes(x: Any, labels: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
    """Hash each row to 64 bits that depend on every bit of its values, label and weight."""
    hashes = sums_of_words(x)
    for column in (weights, *([] if labels is None else labels.reshape(len(weights), -1).T)):
        plain = column.astype(object if column.dtype.kind in "OU" else np.float64)
        hashes = hash_array(hashes) + hash_array(plain)
    return hash_array(hashes)


def content_hashes(x: Any, seed: int) -> np.ndarray:
    """Hash each row with a seed, alike for float32 and float64, sparse and dense, and any NaN."""
    if scipy.sparse.issparse(x):
        words = _canonical(x.data).view(np.uint32)
        running = np.append(np.uint64(0), np.cumsum(words * _factors(x.shape[1])[x.indices]))
        sums = np.diff(running[x.indptr])
    else:
        sums = sums_of_words(_canonical(x))
    return hash_array(hash_array(sums) + np.uint64(seed % 2**64))


def _canonical(values: np.ndarray) -> np.ndarray:
    single = values.astype(np.float32) + np.float32(0)  # adding 0 drops -0's sign
    return np.where(np.isnan(single), np.float32(np.nan), single)


def fingerprint(hashes: np.ndarray) -> np.ndarray:
    """Reduce row hashes to an order-free checksum, a count and two sums, additive over chunks."""
    return np.array([len(hashes), (hashes >> 40).sum(), (hashes & 0xFFFFFF).sum()], np.int64)


def training_fingerprint(table: Table) -> np.ndarray:
    """Return a checksum of a table that ignores the row order, batching and float type."""
    labels = None if table.targets is None else table.y.as_given()
    # Class weights depend on the order of a sum, in float64's last digits.
    weights = table.weights.astype(np.float32)
    return fingerprint(row_hashes(table.x.astype(np.float64), labels, weights))


def ordered_digest(table: Table) -> str:
    """Return a table's SHA-256 digest, which depends on the row order and the column names."""
    digest = hashlib.sha256()
    if table.needs_encoder:
        digest.update(repr([(c.name, c.kind, c.categorical) for c in table.x.values()]).encode())
        parts = [
            c.numbers() if c.kind in ("number", "boolean", "vector") else columns.as_texts(c)
            for c in table.x.values()
        ]
    else:
        digest.update(repr((table.names, table.x.shape)).encode())
        if table.is_sparse:
            digest.update(sums_of_words(table.x).tobytes())
        parts = [] if table.is_sparse else list(table.x.T)
    digest.update(repr(table.y.names).encode())
    for part in (*parts, table.y.values, table.weights):
        if part.dtype == object:
            digest.update(repr(part.tolist()).encode())
        else:
            digest.update(np.where(np.isnan(part), np.nan, part).astype(np.float64).tobytes())
    return digest.hexdigest()


def checksum(values: Any) -> int:
    """Sum the values' hashes, so that the checksums of parts add up to that of the whole."""
    flat = values.data if scipy.sparse.issparse(values) else np.asarray(values).ravel()
    return int((hash_array(flat) >> 32).sum())


def input_keys(table: Table, seed: int = 0) -> np.ndarray:
    """Hash the features of each row of a table, `(rows,)`, so equal rows get equal keys."""
    x = table.x
    if table.needs_encoder:
        x = np.column_stack(list(map(_distinct_numbers, x.values())))
    return np.concatenate([content_hashes(x[part], seed) for part in chunks_of(x)])


def _distinct_numbers(column: columns.Column) -> np.ndarray:
    is_vector = column.kind == "vector"
    return pd.factorize(content_hashes(column.values, 0) if is_vector else column.values.ravel())[0]


def label_keys(table: Table) -> np.ndarray:
    """Hash each row's targets with its group, fold assignment and duplicate id, `(rows,)`."""
    relations = table.relations
    known = [
        part for part in (relations.groups, relations.sides, relations.copies) if part is not None
    ]
    labels = np.column_stack([table.y.values, *known])
    return row_hashes(np.zeros((len(table), 1)), labels, np.ones(len(table)))

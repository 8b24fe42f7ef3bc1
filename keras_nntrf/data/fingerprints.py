"""Telling whether rows are the same, in whatever order and batches they come."""

import numpy as np
from pandas.util import hash_array


def row_hashes(x: np.ndarray, labels: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
    """64 bits per row, which depend on every bit of its values, its label and its weight."""
    words = np.ascontiguousarray(x).view(np.uint32)
    factors = hash_array(np.arange(1, words.shape[1] + 1)) | np.uint64(1)
    hashes = np.einsum("ij,j->i", words, factors)
    for column in (weights, *([] if labels is None else labels.reshape(len(x), -1).T)):
        plain = column.astype(object if column.dtype.kind in "OU" else np.float64)
        hashes = hash_array(hashes) + hash_array(plain)
    return hash_array(hashes)


def fingerprint(hashes: np.ndarray) -> np.ndarray:
    """The number of rows and two sums. Those of several chunks add up without overflow."""
    return np.array([len(hashes), (hashes >> 40).sum(), (hashes & 0xFFFFFF).sum()], np.int64)

"""Labelled rows that may still need encoding, ready to be split into folds."""

import dataclasses
import hashlib
import math
from typing import Any

import numpy as np

from keras_nntrf.data import categories, columns
from keras_nntrf.data.features import Features
from keras_nntrf.data.sources import read_source
from keras_nntrf.data.table import read_matrix
from keras_nntrf.data.targets import Targets, read_targets
from keras_nntrf.data.weights import read_weights

Inputs = Features | dict[str, columns.Column]


@dataclasses.dataclass(frozen=True)
class Samples:
    """Unlike in a `Table`, rows of zero weight are kept, so that users' indices stay right."""

    x: Inputs
    targets: Targets
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.weights)

    def take(self, rows: np.ndarray) -> "Samples":
        x: Inputs
        if isinstance(self.x, Features):
            x = dataclasses.replace(self.x, values=self.x.values[rows])
        else:
            x = {name: dataclasses.replace(c, values=c.values[rows]) for name, c in self.x.items()}
        return Samples(x, self.targets.take(rows), self.weights[rows])

    def digest(self) -> str:
        """A hash of the contents, whatever container or float type they came in."""
        digest = hashlib.sha256()
        if isinstance(self.x, Features):
            digest.update(repr((self.x.names, self.x.values.shape)).encode())
            parts = list(self.x.values.T)
        else:
            digest.update(repr([(c.name, c.kind, c.categorical) for c in self.x.values()]).encode())
            parts = [
                c.numbers() if c.kind in ("number", "boolean") else categories.texts(c)
                for c in self.x.values()
            ]
        classes = self.targets.classes
        digest.update(repr(None if classes is None else classes.tolist()).encode())
        for part in (*parts, self.targets.values, self.weights):
            if part.dtype == object:
                digest.update(repr(part.tolist()).encode())
            else:
                digest.update(np.where(np.isnan(part), np.nan, part).astype(np.float64).tobytes())
        return digest.hexdigest()


def read_samples(
    x: Any, y: Any, task: str, sample_weight: Any = None, keep_columns: bool = False
) -> Samples:
    """Read labelled rows. A table with text or categories is kept as columns."""
    x, y, sample_weight = read_source(x, y, sample_weight, steps=None)
    parts = columns.named_parts(x)
    read = [] if parts is None else columns.read_columns(parts)
    inputs: Inputs = {column.name: column for column in read}
    if read and (keep_columns or any(c.categorical or c.kind in ("text", "mixed") for c in read)):
        row_shape = columns.require_rows(read)
    else:
        inputs, row_shape = read_matrix(inputs if read else x)
    targets = read_targets(y, task, row_shape)
    return Samples(inputs, targets, read_weights(sample_weight, None, None, math.prod(row_shape)))

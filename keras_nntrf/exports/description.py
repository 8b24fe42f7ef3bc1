"""What a service needs to know besides the graph."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_nntrf.layers.base import FrozenLayer
from keras_nntrf.layers.predictor import Predictor
from keras_nntrf.layers.table_encoder import TableEncoder


def describe(model: keras.Model, steps: Sequence[keras.Layer]) -> dict[str, list[Any]]:
    """The `inputs`' names and, where they are known, the users' `columns` and the `classes`."""
    first, last = steps[0], steps[-1]
    description: dict[str, list[Any]] = {"inputs": [given.name for given in model.inputs]}
    if isinstance(first, TableEncoder):  # in the order of the columns
        description["inputs"] = list(first.input_names.values())
    if isinstance(first, FrozenLayer) and first.schema.names:
        description["columns"] = list(first.schema.names)
    if isinstance(last, Predictor) and last.classes is not None:
        description["classes"] = last.classes.tolist()
    return description

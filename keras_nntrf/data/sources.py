"""Reading a `tf.data.Dataset` or `PyDataset` in one pass, so that x and y stay aligned."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_nntrf import backend, settings
from keras_nntrf.data import columns

DEFAULT_MEMORY_BUDGET = 2 * 2**30

# A source of unknown length may be endless. Past these counts it is taken to be.
MAX_UNCOUNTED_BATCHES = 100_000
MAX_UNCOUNTED_ROWS = 1_000_000
_ROWS_PER_READ = 1000


def read_source(
    x: Any, y: Any, sample_weight: Any, steps: int | None, memory_budget: int | None = None
) -> tuple[Any, Any, Any]:
    """`(x, y, sample_weight)` in memory. Anything but a dataset is returned as it came."""
    steps = settings.optional_count("steps", steps)
    budget = settings.optional_count("memory_budget", memory_budget) or DEFAULT_MEMORY_BUDGET
    if not (backend.is_dataset(x) or isinstance(x, keras.utils.PyDataset)):
        if steps is not None:
            raise ValueError("`steps` applies to datasets only. Slice `x` and `y` instead.")
        return x, y, sample_weight
    if y is not None or sample_weight is not None:
        raise ValueError(
            "With a dataset, labels and weights must come in its elements, as `(x, y)` or "
            "`(x, y, weight)`. Passed separately they could not be matched to its rows."
        )
    batches, num_bytes = [], 0
    for element in _elements(x, steps):
        if not isinstance(element, tuple | list):
            element = (element,)
        if len(element) > 3:
            raise ValueError(
                "A dataset must yield `x`, `(x, y)` or `(x, y, weight)`. "
                f"Received {len(element)} parts."
            )
        batches.append([_to_arrays(part) for part in keras.utils.unpack_x_y_sample_weight(element)])
        first = batches[-1][0]
        if backend.is_dataset(x) and isinstance(first, np.ndarray) and first.ndim == 1:
            # A single row, from a generator that declares no shapes.
            batches[-1] = [None if part is None else part[None] for part in batches[-1]]
        num_bytes += sum(map(_size, batches[-1]))
        if num_bytes > budget:
            raise ValueError(
                f"The dataset is endless or exceeds the memory budget of {budget:,} bytes. "
                "Pass `steps` to read a part of it, or a larger `memory_budget` where the "
                "layer takes one."
            )
    if not batches:
        raise ValueError("The dataset has no rows.")
    x, y, sample_weight = (_join(parts) for parts in zip(*batches, strict=True))
    return x, y, sample_weight


def _elements(source: Any, steps: int | None) -> Iterator[Any]:
    if backend.is_dataset(source):
        length = backend.dataset_length(source)
        single = backend.yields_single_rows(source)
        elements = backend.dataset_batches(source, steps, _ROWS_PER_READ if single else None)
    else:
        length = math.inf if source.num_batches is None else source.num_batches
        single = False
        indices = itertools.count() if length == math.inf else range(source.num_batches)
        elements = map(source.__getitem__, itertools.islice(indices, steps))
    if steps is None and length == math.inf:
        raise ValueError("The dataset is endless. Pass `steps`, the number of batches to read.")
    limit = MAX_UNCOUNTED_ROWS // _ROWS_PER_READ if single else MAX_UNCOUNTED_BATCHES
    for index, element in enumerate(elements):
        if steps is None and length is None and index == limit:
            read = f"{MAX_UNCOUNTED_ROWS:,} rows" if single else f"{limit:,} batches"
            raise ValueError(
                f"The dataset has no known length and looks endless: it had not ended after "
                f"{read}. Pass `steps`, the most elements to read."
            )
        yield element


def _to_arrays(part: Any) -> Any:
    if part is None:
        return None
    named = columns.named_parts(part)
    # Copies, since a PyDataset may hand out the same buffer again.
    if named is None:
        return np.atleast_1d(columns.to_array(part, "The dataset")).copy()
    return {name: columns.read_column(name, value).values.copy() for name, value in named.items()}


def _size(part: Any) -> int:
    if isinstance(part, dict):
        return sum(map(_size, part.values()))
    return 0 if part is None else part.nbytes


def _join(parts: Any) -> Any:
    if parts[0] is None:
        return None
    if isinstance(parts[0], dict):
        picked = [columns.pick(part, list(parts[0])) for part in parts]
        return {name: _join([part[name] for part in picked]) for name in parts[0]}
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) > 1:
        raise ValueError(f"The dataset's rows differ in shape: {columns.listing(sorted(shapes))}.")
    return np.concatenate(parts)

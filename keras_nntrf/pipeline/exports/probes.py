"""Made-up rows for trying an export. They follow from the weights, and are never stored."""

from typing import Any

import keras
import numpy as np

from keras_nntrf.data.columns import DIGIT_DATES, dates
from keras_nntrf.data.columns.encodings import (
    Codes,
    Dates,
    Encoding,
    Quantity,
    TargetEncoded,
    Texts,
    Vector,
    Words,
)
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline.keras_layers import NamedColumns
from keras_nntrf.pipeline.questions import Questions

NUM_PROBES = 64
_MISSING_SHARE = 0.03


def probe_inputs(model: Questions) -> dict[str, np.ndarray]:
    """Make synthetic rows for each of a model's inputs, by name, to test an export on."""
    generator, (first, *rest) = np.random.default_rng(0), model.pipeline_steps()
    inputs = {given.name: given for given in model.as_functional().inputs}
    if isinstance(first, TableEncoder):
        matrix, found = _typical_rows(model, 1, first.schema.num_outputs, generator), {}
        for name, encoding in first.encodings().items():
            outputs, matrix = np.split(matrix, [len(encoding.outputs(name))], axis=1)
            values = _column(encoding, outputs, generator)
            found[first.input_names[name]] = values.reshape(NUM_PROBES, -1)
    elif isinstance(first, FrozenLayer):
        position = int(isinstance(first, NamedColumns))
        rows = _typical_rows(model, position, first.schema.num_features, generator)
        found = dict.fromkeys(inputs, rows)
    else:
        found = {name: _for_keras_layer(first, given, generator) for name, given in inputs.items()}
    if isinstance(first, FrozenLayer) and all(isinstance(step, FrozenLayer) for step in rest):
        for values in found.values():
            blank = {"f": np.nan, "i": dates.MISSING, "O": ""}[values.dtype.kind]
            # About as many rows have a missing value, however wide they are.
            share = _MISSING_SHARE * min(1, 10 / first.schema.num_features)
            values[generator.random(values.shape) < share] = blank
    return {
        name: values if values.dtype == object else values.astype(inputs[name].dtype)
        for name, values in found.items()
    }


def _typical_rows(
    model: Questions, position: int, width: int, generator: np.random.Generator
) -> np.ndarray:
    """Draw inputs, `(NUM_PROBES, width)`, like the training rows of the step at `position`."""
    noise, steps = generator.normal(size=(NUM_PROBES, width)), model.pipeline_steps()
    if model.has_novelty() and (novelty := model.require_novelty()).position == position:
        # Mix two centres, since rows far from all would get the same prediction.
        known = novelty.weight_values()
        first, second = generator.choice(known["centers"], (2, NUM_PROBES))
        share = generator.random((NUM_PROBES, 1)) ** 2
        scaled = (first + share * (second - first)) @ known["axes"].T + 0.1 * noise
        return scaled * known["scale"] + known["mean"].astype(np.float64)
    layer = steps[position] if position < len(steps) else None
    if isinstance(layer, keras.layers.Normalization):
        mean, variance = (
            np.ravel(keras.ops.convert_to_numpy(v)) for v in (layer.mean, layer.variance)
        )
        return noise * np.sqrt(variance) + mean
    known = layer.weight_values() if isinstance(layer, FrozenLayer) else {}
    return noise * known.get("scale", 1.0) + known.get("mean", 0.0)


def _column(encoding: Encoding, outputs: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Make a synthetic raw column whose encoded features are close to `outputs`."""
    if isinstance(encoding, Words):
        words = np.array(encoding.vocabulary)
        return np.array([" ".join(words[np.argsort(-row)[:5]]) for row in outputs], object)
    if isinstance(encoding, Vector):
        return outputs
    if isinstance(encoding, Quantity):
        places = generator.integers(-1, len(encoding.units), NUM_PROBES)
        return np.column_stack([outputs[:, 0], places])
    if isinstance(encoding, TargetEncoded):  # any category will do
        no_odds = np.zeros((NUM_PROBES, len(encoding.levels.categories)))
        return _column(encoding.levels, no_odds, generator)
    if isinstance(encoding, Codes):
        is_text = isinstance(encoding, Texts)
        unknown, dtype = ("?", object) if is_text else (-1, float)
        levels = np.array([*encoding.categories, unknown], dtype)
        odds = np.column_stack([outputs[:, : len(levels) - 1], np.zeros(len(outputs))])
        return levels[(odds + 0.2 * generator.gumbel(size=odds.shape)).argmax(axis=1)]
    if isinstance(encoding, Dates):
        seconds = encoding.start + 86_400 * outputs[:, 0]
        step = 86_400 if encoding.date_format == DIGIT_DATES else 1
        return seconds.astype(np.int64) // step * step
    return outputs[:, 0] + (getattr(encoding, "origin", None) or 0.0)


def _for_keras_layer(layer: keras.Layer, given: Any, generator: np.random.Generator) -> np.ndarray:
    shape = (NUM_PROBES, *(size or 8 for size in given.shape[1:]))
    layer = getattr(layer, "preprocessors", {}).get(given.name, layer)
    words = layer.get_vocabulary() if hasattr(layer, "get_vocabulary") else None
    if given.dtype == "string":
        count = 4 if isinstance(layer, keras.layers.TextVectorization) else 1
        chosen = generator.choice(words or ["a", "b"], (NUM_PROBES, count))
        return np.array([[" ".join(row)] for row in chosen], object)
    if "int" in given.dtype:
        return generator.choice(words or [0, 1], shape)
    return generator.normal(size=shape)

"""The Shapley values of a pipeline's raw columns, and their background.

The background is rebuilt from the centres of the novelty record, so nothing more is stored.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.data.columns import OutputKind, listing
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.methods.answers import shapley
from keras_nntrf.validation.neighbors import squared_distances

_FLAGS = np.array([OutputKind.CATEGORY, OutputKind.WORD, OutputKind.MISSING])
_NUMBERS = np.array([OutputKind.NUMBER, OutputKind.RANK])
_WIDE = 400  # with more columns, few orders are sampled, and the mean row is a better background
_NEARLY_WHOLE = 0.02  # as a share of a column's scale


class Explainer:
    """A calculator of Shapley values that split one of a model's outputs among its columns."""

    def __init__(self, model: Any, predict: Callable[[Any], Any], of: Any) -> None:
        first, record = model.pipeline_steps()[0], model.require_novelty()
        self._predict, self._output = predict, output_position(model.predictor, of)
        self._gives_numbers = model.predictor.classes is None
        names = record.schema.names or range(record.schema.num_features)
        kinds = (OutputKind.NUMBER,) * len(names)
        if isinstance(first, TableEncoder) and record.position == 1:
            _, names, kinds = zip(*first.encoded_columns(), strict=True)
        self._sources, self.names = pd.Index(names).factorize()
        self._background = None
        if record.position or not first.schema.facts.is_sparse:
            self._background = _background(record.weight_values(), self._sources, np.array(kinds))

    def shares(self, x: Any) -> np.ndarray:
        """Return the Shapley values and baselines, `(rows, columns + 1)`, for a float matrix."""
        found = np.zeros((x.shape[0], len(self.names) + 1))
        for number, shares in enumerate(found):  # one by one, so that no row affects another
            row = x[[number]].toarray()[0] if scipy.sparse.issparse(x) else x[number]
            if self._background is not None:
                shares[:] = self._values(row, self._background, self._sources)
                continue
            # A sparse row is compared with an empty one, so only its entries need a share.
            own = np.flatnonzero(row)
            places = scipy.sparse.eye_array(len(row), format="csr")[own]
            empty, sources = np.zeros((1, len(own))), np.arange(len(own))
            shares[[*own, -1]] = self._values(row[own], empty, sources, places)
        return found

    def _values(
        self, row: np.ndarray, background: np.ndarray, sources: np.ndarray, places: Any = None
    ) -> np.ndarray:
        def scores(x: np.ndarray) -> np.ndarray:
            inputs = x if places is None else scipy.sparse.csr_array(x) @ places
            return backend.to_numpy(self._predict(inputs)).astype(np.float64)

        output = scores(row[None]).argmax() if self._output is None else self._output
        is_direct = self._gives_numbers or sources.max(initial=0) < _WIDE
        method = shapley.shapley_values if is_direct else shapley.from_log_odds
        return method(lambda x: scores(x)[:, output], row, background, sources)


def output_position(predictor: Predictor, of: Any) -> int | None:
    """Return the output index of the class or target `of`, or None for the predicted class."""
    if of is None:
        return None if predictor.learned_task == "classification" else 0
    classes = predictor.classes
    names = list(range(predictor.schema.num_outputs)) if classes is None else classes.tolist()
    if np.ndim(of) or of not in names:
        kind = "positions of the targets" if classes is None else "classes or labels"
        raise ValueError(f"`of` must be one of the {kind}: {listing(names)}. Received: {of!r}")
    return names.index(of)


def _background(weights: dict[str, Any], sources: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Rebuild background rows for Shapley values from the novelty detector's stored centres."""
    mean, scale, centers = weights["mean"].astype(float), weights["scale"], weights["centers"]
    if sources.max() >= _WIDE:
        centers = np.zeros_like(centers[:1])
    elif len(centers) > (count := shapley.num_pairs(sources.max() + 1)):
        metrics = np.hstack([weights["euclidean_metric"], weights["fisher_metric"]])
        centers = centers[_typical(centers @ metrics, count)]
    x = mean + scale * (centers @ weights["axes"].T)

    # Centres are means or projections. But trees split at 0, and would take 0.01 for a set flag.
    x = np.where(np.abs(x - x.round()) < _NEARLY_WHOLE * scale, x.round(), x)
    # The record leaves a 0/1 column unscaled. Its mean and spread tell it from a standardised one.
    is_binary = (scale == 1) & (np.abs(mean - 0.5) < 0.499) & (x.std(axis=0) < 0.6)
    is_flag = np.isin(kinds, _FLAGS) | (is_binary & (np.bincount(sources)[sources] == 1))
    is_number, rng = np.isin(kinds, _NUMBERS), np.random.default_rng(0)
    for source in np.unique(sources[is_flag]):
        # Systematic sampling keeps a row's total of flags, which is one for a category.
        chances = x[:, flags := (sources == source) & is_flag]
        kept = chances.clip(0, 1)
        kept *= chances.sum(1, keepdims=True).clip(0) / kept.sum(1, keepdims=True).clip(1e-9)
        offsets = (rng.permutation(len(x))[:, None] + 0.5) / len(x)
        x[:, flags] = np.diff(np.floor(kept.cumsum(axis=1) + offsets), prepend=0).clip(0, 1)
        is_missing = x[:, flags & (kinds == OutputKind.MISSING)].any(axis=1)
        x[np.ix_(is_missing, (sources == source) & is_number)] = np.nan
    return x


def _typical(points: np.ndarray, count: int) -> list[int]:
    """Pick `count` representative points by kernel herding, and return their indices."""
    picks: list[int] = []
    distances = np.sqrt(squared_distances(points, points).clip(0))
    to_all = distances.mean(axis=1)
    for number in range(1, count + 1):
        picks.append(int(np.argmin(to_all - distances[picks].sum(axis=0) / number)))
    return picks

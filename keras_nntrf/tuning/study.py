"""One search's data, checked and split."""

import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_nntrf import editions, folds
from keras_nntrf.data import columns
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.hashing import ordered_digest
from keras_nntrf.data.sources import read_source
from keras_nntrf.data.table import Table, read_for_folds
from keras_nntrf.data.targets import Classes, Labels
from keras_nntrf.data.weights import read_weights
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline import require_servable
from keras_nntrf.tuning.fold_scores import Fold, SearchConfig, cross_validate
from keras_nntrf.tuning.space import TrialSettings


class Study:
    """Scores settings on given rows. Bad data is refused here, before any training."""

    def __init__(
        self,
        samples: Table,
        config: SearchConfig,
        encoder: TableEncoder | None,
        cv: Any,
        groups: Any,
        validation_data: Any,
    ) -> None:
        self.samples, self.class_weight = samples, config.class_weight
        self.edition = editions.current()
        weights = read_weights(samples.weights, self.class_weight, samples.y, len(samples))
        samples.y.take(weights > 0).require_variation()
        self.encoder = folds.vetted_encoder(encoder, samples)
        if self.encoder is not None:
            require_servable(self.encoder)

        digest = hashlib.sha256(ordered_digest(samples).encode() + weights.tobytes())
        if validation_data is None:
            splits = folds.split(cv, samples, groups, config.seed)
            for train, test in splits:
                digest.update(train.tobytes() + b"|" + test.tobytes())
            sides: Any = ((samples.take(train), samples.take(test)) for train, test in splits)
        elif groups is not None:
            raise ValueError("`groups` does not apply to `validation_data`, which makes no folds.")
        else:
            dropped = [] if self.encoder is None else self.encoder.dropped
            held_out = _read_validation(validation_data, samples, dropped)
            digest.update(ordered_digest(held_out).encode())
            sides = [(samples.without_weightless_rows(), held_out.without_weightless_rows())]
        self.digest = digest.hexdigest()
        self.folds = [Fold(*folds.encode_fold(self.encoder, *pair), config) for pair in sides]

        fewest = min(len(fold.train) for fold in self.folds)
        self._ks = [k for k in config.space.k if k <= fewest]
        if len(self._ks) < len(config.space.k):
            message = f"`k` goes up to {config.space.k[-1]}, but a fold trains on {fewest} rows."
            if not self._ks:
                raise ValueError(f"{message} Lower it.")
            warnings.warn(f"{message} The larger values are skipped.", stacklevel=2)

    def release(self) -> None:
        """Free the folds and their trainings. The rows stay, for refitting."""
        self.folds = []

    def score(self, setting: TrialSettings) -> Mapping[str, float]:
        return cross_validate(setting, self.folds, self._ks)


def _read_validation(data: Any, samples: Table, dropped: list[str]) -> Table:
    """Validation rows in the training rows' columns and classes."""
    if isinstance(data, tuple | list) and len(data) not in (2, 3):
        raise ValueError("`validation_data` must be `(x, y)`, `(x, y, weight)` or a dataset.")
    x, y, weights = (*data, None)[:3] if isinstance(data, tuple | list) else (data, None, None)
    x, y, weights = read_source(x, y, weights, steps=None)
    is_matrix = isinstance(samples.inputs, Features)
    names = samples.inputs.names if isinstance(samples.inputs, Features) else list(samples.inputs)
    if names and (parts := columns.named_parts(x)) is not None:
        x = columns.pick(parts, [name for name in names if name in parts or name not in dropped])
    if isinstance(samples.y, Labels) and samples.y.is_named and columns.named_parts(y):
        y = columns.pick(columns.named_parts(y) or {}, list(map(str, samples.y.names)))
    held_out = read_for_folds(
        read_features(x) if is_matrix else x, y, samples.y.task, weights, keep_columns=True
    )
    if is_matrix:
        expected, found = samples.x.shape[1], held_out.x.shape[1]
        if found != expected:
            raise ValueError(f"`x` has {expected} columns, but `validation_data` has {found}.")
    if not isinstance(held_out.y, Classes):
        if held_out.y.width != samples.y.width:
            raise ValueError("`validation_data` has another number of targets than `y`.")
        return held_out
    labels, given = samples.y.names or [], held_out.y.names
    if unseen := [label for label in given if label not in labels]:
        message = f"`validation_data` has classes that are not in `y`: {columns.listing(unseen)}."
        if len(unseen) == len(given):
            raise ValueError(message)
        warnings.warn(f"{message} Their rows count as errors.", stacklevel=2)
    return held_out.with_classes(np.array(labels + unseen))

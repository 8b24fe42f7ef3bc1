"""One search's data, checked and split."""

import dataclasses
import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_nntrf import folds
from keras_nntrf.data import columns
from keras_nntrf.data.features import Features, read_features
from keras_nntrf.data.samples import Samples, read_samples
from keras_nntrf.data.sources import read_source
from keras_nntrf.data.targets import Targets, require_variation
from keras_nntrf.data.weights import read_weights
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline import require_servable
from keras_nntrf.tuning.objective import Fold, Protocol, cross_validate
from keras_nntrf.tuning.space import Setting


class Study:
    """Scores settings on given rows. Bad data is refused here, before any training."""

    def __init__(
        self,
        samples: Samples,
        protocol: Protocol,
        encoder: TableEncoder | None,
        cv: Any,
        groups: Any,
        validation_data: Any,
    ) -> None:
        self.samples, self.class_weight = samples, protocol.class_weight
        weights = read_weights(samples.weights, self.class_weight, samples.targets, len(samples))
        require_variation(samples.targets.take(weights > 0))
        self.encoder = folds.vetted_encoder(encoder, samples)
        if self.encoder is not None:
            require_servable(self.encoder)

        digest = hashlib.sha256(samples.digest().encode() + weights.tobytes())
        if validation_data is None:
            splits = folds.split(cv, samples, groups, protocol.seed)
            for train, test in splits:
                digest.update(train.tobytes() + b"|" + test.tobytes())
            sides: Any = ((samples.take(train), samples.take(test)) for train, test in splits)
        elif groups is not None:
            raise ValueError("`groups` does not apply to `validation_data`, which makes no folds.")
        else:
            held_out = _read_validation(validation_data, samples)
            digest.update(held_out.digest().encode())
            sides = [(samples.take(samples.weights > 0), held_out.take(held_out.weights > 0))]
        self.digest = digest.hexdigest()
        self.folds = [Fold(*folds.encode_fold(self.encoder, *pair), protocol) for pair in sides]

        fewest = min(fold.num_rows for fold in self.folds)
        self._ks = [k for k in protocol.space.k if k <= fewest]
        if len(self._ks) < len(protocol.space.k):
            message = f"`k` goes up to {protocol.space.k[-1]}, but a fold trains on {fewest} rows."
            if not self._ks:
                raise ValueError(f"{message} Lower it.")
            warnings.warn(f"{message} The larger values are skipped.", stacklevel=2)

    def release(self) -> None:
        """Free the folds and their trainings. The rows stay, for refitting."""
        self.folds = []

    def score(self, setting: Setting) -> Mapping[str, float]:
        return cross_validate(setting, self.folds, self._ks)


def _read_validation(data: Any, samples: Samples) -> Samples:
    """Validation rows in the training rows' columns and classes."""
    if isinstance(data, tuple | list) and len(data) not in (2, 3):
        raise ValueError("`validation_data` must be `(x, y)`, `(x, y, weight)` or a dataset.")
    x, y, weights = (*data, None)[:3] if isinstance(data, tuple | list) else (data, None, None)
    x, y, weights = read_source(x, y, weights, steps=None)
    is_matrix = isinstance(samples.x, Features)
    names = samples.x.names if isinstance(samples.x, Features) else list(samples.x)
    if names and (parts := columns.named_parts(x)) is not None:
        x = columns.pick(parts, names)
    held_out = read_samples(
        read_features(x) if is_matrix else x, y, samples.targets.task, weights, keep_columns=True
    )
    if is_matrix:
        expected, found = folds.matrix(samples).shape[1], folds.matrix(held_out).shape[1]
        if found != expected:
            raise ValueError(f"`x` has {expected} columns, but `validation_data` has {found}.")
    known, given = samples.targets.classes, held_out.targets.classes
    if known is None or given is None:
        if held_out.targets.width != samples.targets.width:
            raise ValueError("`validation_data` has another number of targets than `y`.")
        return held_out
    labels = known.tolist()
    if unseen := [label for label in given.tolist() if label not in labels]:
        message = f"`validation_data` has classes that are not in `y`: {columns.listing(unseen)}."
        if len(unseen) == len(given):
            raise ValueError(message)
        warnings.warn(f"{message} Their rows count as errors.", stacklevel=2)
    labels += unseen
    codes = np.array([labels.index(label) for label in given.tolist()])[held_out.targets.values]
    return dataclasses.replace(held_out, targets=Targets(codes, np.array(labels)))

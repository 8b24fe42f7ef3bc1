"""One search's data, checked and split."""

import dataclasses
import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

from keras_nntrf import editions, folds
from keras_nntrf.data.hashing import ordered_digest
from keras_nntrf.data.table import Table
from keras_nntrf.data.validation import read_validation
from keras_nntrf.data.weights import read_weights
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline import require_servable
from keras_nntrf.tuning.fold_scores import Fold, SearchConfig, cross_validate
from keras_nntrf.tuning.oversized import Oversized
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
        whole: Oversized | None,
    ) -> None:
        """`whole` is the data that `samples` are drawn from, if they are not all of it."""
        self.samples, self.whole, self.class_weight = samples, whole, config.class_weight
        self.edition, self.score_name = editions.current(), config.scoring.name
        weights = read_weights(samples.weights, self.class_weight, samples.y, len(samples))
        samples.y.take(weights > 0).require_variation()
        self.encoder = folds.vetted_encoder(encoder, samples)
        if self.encoder is not None:
            require_servable(self.encoder)

        digest = hashlib.sha256(ordered_digest(samples).encode() + weights.tobytes())
        if trial_score := config.scoring.try_out(samples.y, samples.weights):
            digest.update(f"{trial_score:.9g}".encode())
        if whole is not None:
            digest.update(str(whole.checksum).encode())
        if validation_data is None:
            splits = folds.split(cv, samples, groups, config.seed)
            for train, test in splits:
                digest.update(train.tobytes() + b"|" + test.tobytes())
            sides: Any = ((samples.take(train), samples.take(test)) for train, test in splits)
        elif groups is not None:
            raise ValueError("`groups` does not apply to `validation_data`, which makes no folds.")
        else:
            dropped = [] if self.encoder is None else self.encoder.dropped
            held_out = read_validation(validation_data, samples, "count as errors", dropped)
            digest.update(ordered_digest(held_out).encode())
            sides = [(samples.without_weightless_rows(), held_out.without_weightless_rows())]
        self.digest = digest.hexdigest()
        self.folds = [Fold(*folds.encode_fold(self.encoder, *pair), config) for pair in sides]

        fewest = min(len(fold.train) for fold in self.folds)
        self.ks = [k for k in config.space.k if k <= fewest]
        if len(self.ks) < len(config.space.k) and not config.has_default_k:
            message = f"`k` goes up to {config.space.k[-1]}, but a fold trains on {fewest} rows."
            if not self.ks:
                raise ValueError(f"{message} Lower it.")
            warnings.warn(f"{message} The larger values are skipped.", stacklevel=2)

    def release(self) -> None:
        """Free the folds and their trainings. The rows stay, for refitting."""
        self.folds = []

    def scores_by_k(self, setting: TrialSettings) -> list[dict[str, float]]:
        with editions.using(self.edition):
            return cross_validate(setting, self.folds, self.ks)

    def score(self, setting: TrialSettings) -> Mapping[str, float]:
        """That of the best k, and of the smallest among equals."""
        return max(self.scores_by_k(setting), key=lambda scores: scores["knn_score"])

    def for_refitting(self, encoder_name: str) -> tuple[TableEncoder | None, Table]:
        """An encoder with the categories of all rows, if one is needed, and all rows as numbers."""
        samples, whole = self.samples, self.whole
        if self.encoder is None:
            return None, samples if whole is None else whole.table(None)
        if whole is not None:
            read = whole.categorical_columns(self.encoder)
            encoder = self.encoder.with_categories_of(read, encoder_name)
            return encoder, whole.table(encoder)
        encoder = self.encoder.relearned(samples.without_weightless_rows().inputs, encoder_name)
        return encoder, dataclasses.replace(samples, inputs=encoder.transform_table(samples.inputs))

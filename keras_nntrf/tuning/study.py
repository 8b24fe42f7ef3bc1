"""One search's data: checked, split into folds, and used to score trials.

A trial's score is that of KNN on the transformed rows, averaged over the folds. Trials that differ
only in their iterations, sigmoid or k share one training per fold. Data above the memory budget is
searched on a sample, and the winner is refitted on all of it.
"""

import collections
import hashlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_nntrf.backend.parallel import one_blas_thread, thread_map
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import columns, sampling, sources
from keras_nntrf.data.columns.encodings import Codes, TargetEncoded
from keras_nntrf.data.hashing import checksum, ordered_digest
from keras_nntrf.data.outliers import cap_outliers
from keras_nntrf.data.reading import read_validation
from keras_nntrf.data.sources import ChunkedInputs, Source
from keras_nntrf.data.table import Table, read_for_folds, read_inputs, read_numeric
from keras_nntrf.data.targets import read_targets, read_weights
from keras_nntrf.layers.default_encoder import encode_fold, encoder_for_folds
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.target_encoding import columns_with_means, with_ordered_means
from keras_nntrf.methods.network.decay import DecayObjective, choose_decay
from keras_nntrf.methods.network.reduction import Reduction, Transformation
from keras_nntrf.methods.network.training import Problem, TrainingSettings
from keras_nntrf.tuning.space import Space, TrialSettings
from keras_nntrf.validation import folds, votes
from keras_nntrf.validation.scores import Scoring

_TRAININGS_KEPT = 16
_FEWEST_SAMPLED, _MOST_SAMPLED = 300, 100_000


class SearchConfig(NamedTuple):
    """A hyperparameter search's space, cross-validation and scoring settings, and its seed."""

    seed: int
    has_default_k: bool
    space: Space
    restarts: int
    standardize: bool
    encoder: TableEncoder | None
    cv: Any
    scoring: Any
    task: str


class Fold:
    """One cross-validation split, with everything learned from its training rows."""

    def __init__(self, train: Table, test: Table, config: SearchConfig, class_weight: Any) -> None:
        self._config, self._test = config, test
        train = train.with_class_weight(class_weight).for_training()
        self.train = cap_outliers(train)
        # As in `KNNLayer`, the neighbours are the uncapped rows, in the order that breaks ties.
        self._neighbors = sampling.in_tie_order(self.train.replace(x=train.x))
        rows = self.train.without_absent_classes()
        self._problem = Problem.supervised(rows, 1, config.standardize)
        self._reductions: dict[tuple[Any, ...], Reduction] = {}
        self._scores: dict[tuple[bytes, bool], np.ndarray] = {}

    def _reduction(self, trial: TrialSettings) -> Reduction:
        if trial.training_key not in self._reductions:
            if len(self._reductions) == _TRAININGS_KEPT:
                del self._reductions[next(iter(self._reductions))]
            problem, config = self._problem.with_hidden(trial.hidden_units), self._config
            is_wide = trial.hidden_size is not None
            objective = DecayObjective.DIRECTIONS if is_wide else DecayObjective.HIDDEN_LAYER
            decay = choose_decay(problem, trial.decay, objective)
            *earlier, most = config.space.iterations
            given = TrainingSettings(most, config.restarts, decay, config.seed)
            self._reductions[trial.training_key] = Reduction(problem, given, earlier)
        return self._reductions[trial.training_key]

    def scores(self, trial: TrialSettings, ks: Sequence[int]) -> np.ndarray:
        """Return a trial's KNN validation score on this fold for each neighbour count in `ks`."""
        size = None if trial.hidden_size is None else trial.size
        transformation = self._reduction(trial).transformation(trial.iterations, size)
        # A run that has stopped has the same weights at every later count.
        key = hashlib.sha256(np.vstack(transformation.layer).tobytes()).digest(), trial.sigmoid
        if key not in self._scores:
            train, test = self._neighbors, self._test
            # In float32 and centred, as the layers have them, so that the same rows become equal.
            rows = transformation.apply(train.x, trial.sigmoid).astype(np.float32)
            queries = transformation.apply(test.x, trial.sigmoid).astype(np.float32)
            center = self._center(transformation, trial.sigmoid)
            reduced = train.with_inputs(rows - center)
            found = votes.knn_predictions(reduced, queries - center, ks)
            score = Scoring.for_task(self._config.scoring, train.y.task).of_predictions
            self._scores[key] = np.array([score(test.y, shares, test.weights) for shares in found])
        return self._scores[key]

    def _center(self, transformation: Transformation, sigmoid: bool) -> np.ndarray:
        rows = transformation.apply(self.train.x, sigmoid).astype(np.float32)
        return (self.train.weights @ rows / self.train.weights.sum()).astype(np.float32)


class Study:
    """A hyperparameter search's data and cross-validation folds, on which trials are scored."""

    def __init__(
        self, source: Source, config: SearchConfig, groups: Any, validation_data: Any
    ) -> None:
        # The class weights apply to each fold's training rows, but not to its score.
        self._groups, self._cv = groups, config.cv if validation_data is None else 3
        samples, whole, groups = _read_samples(source._replace(class_weight=None), config, groups)
        self.samples, self.whole, self.class_weight = samples, whole, source.class_weight
        self.scoring = Scoring.for_task(config.scoring, samples.y.task)
        self.budget = sources.DEFAULT_MEMORY_BUDGET if whole is None else source.budget
        weights = samples.with_class_weight(self.class_weight).weights
        samples.y.take(weights > 0).require_variation()
        self.encoder = encoder_for_folds(config.encoder, source.x, samples)

        digest = hashlib.sha256(ordered_digest(samples).encode() + weights.tobytes())
        if trial_score := self.scoring.try_out(samples.y, samples.weights):
            digest.update(f"{trial_score:.9g}".encode())
        if whole is not None:
            digest.update(str(_checksum(whole)).encode())
        if validation_data is None:
            splits = folds.split(config.cv, samples, groups, config.seed)
            for train, test in splits:
                digest.update(train.tobytes() + b"|" + test.tobytes())
            groups = None if groups is None else folds.read_groups(groups, len(samples))

            def training_side(train: np.ndarray) -> Table:
                return folds.nested(samples.take(train), sources.cut(groups, train), config.cv)

            sides: Any = ((training_side(train), samples.take(test)) for train, test in splits)
        elif groups is not None:
            raise ValueError("`groups` does not apply to `validation_data`, which makes no folds.")
        else:
            dropped = [] if self.encoder is None else self.encoder.dropped
            held_out = read_validation(validation_data, samples, "count as errors", dropped)
            digest.update(ordered_digest(held_out).encode())
            sides = [(samples.without_weightless_rows(), held_out.without_weightless_rows())]
        self.digest = digest.hexdigest()
        encoded = (encode_fold(self.encoder, train, test) for train, test in sides)
        self.folds = [Fold(train, test, config, self.class_weight) for train, test in encoded]

        fewest = min(len(fold.train) for fold in self.folds)
        self.ks = [k for k in config.space.k if k <= fewest]
        self.chosen_ks = [] if config.has_default_k else self.ks  # by the user
        if len(self.ks) < len(config.space.k) and not config.has_default_k:
            message = f"`k` goes up to {config.space.k[-1]}, but a fold trains on {fewest} rows."
            if not self.ks:
                raise ValueError(f"{message} Lower it.")
            warn(f"{message} The larger values are skipped.")

    def release(self) -> None:
        """Free the cross-validation folds and their networks. The rows stay, for refitting."""
        self.folds = []

    def scores_by_k(self, trial: TrialSettings) -> list[dict[str, float]]:
        """Return the mean and standard deviation over folds of a trial's KNN score, per k."""
        with one_blas_thread:
            by_fold = list(thread_map(lambda fold: fold.scores(trial, self.ks), self.folds))
        # Rounded, so that the order of a sum does not decide a tie.
        return [
            {"knn_score": float(f"{scores.mean():.12g}"), "k": k, "std": float(scores.std())}
            for k, scores in zip(self.ks, np.transpose(by_fold), strict=True)
        ]

    def score(self, setting: TrialSettings) -> Mapping[str, float]:
        """Return a trial's cross-validated KNN score at its best k, the smallest among equals."""
        return max(self.scores_by_k(setting), key=lambda scores: scores["knn_score"])

    def for_refitting(self, encoder_name: str) -> tuple[TableEncoder | None, Table]:
        """Return a table encoder fitted on all of a search's rows, if needed, and the rows."""
        encoder, whole = self.encoder, self.whole
        labelled = self.samples if whole is None else _with_many_categories(whole, encoder)
        labelled = folds.nested(labelled, self._groups, self._cv)
        if encoder is not None:
            read: Iterable[columns.Column] = (
                self.samples.without_weightless_rows().x.values()
                if whole is None
                else _categorical_columns(whole, encoder)
            )
            encoder = encoder.with_categories_of(read, labelled, encoder_name)
        if whole is None:
            rows = labelled if encoder is None else encoder.transform_training_rows(labelled)
        else:
            rows = _as_matrix_on_disk(whole, encoder).replace(relations=labelled.relations)
            if encoder is not None and columns_with_means(encoder.encodings()):
                rows = with_ordered_means(rows, encoder.encodings(), labelled)
        return encoder, rows.with_class_weight(self.class_weight)


def _read_samples(
    source: Source, config: SearchConfig, groups: Any
) -> tuple[Table, Table | None, Any]:
    """Return the rows to tune on, all rows if those are a sample (else None), and the groups."""
    keep_columns = config.encoder is not None
    # Folds that are given as indices refer to all rows, so those cannot be sampled.
    if not isinstance(config.cv, list):
        source = _chunked_if_too_large(source)
    if not isinstance(source.x, ChunkedInputs):
        return read_for_folds(source, config.task, keep_columns), None, groups
    sizes = [(sources.length(x), sources.num_bytes(x)) for x in source.x.chunks()]
    num_rows, num_bytes = map(sum, zip(*sizes, strict=True))
    targets = read_targets(source.y, config.task, (num_rows,), source.sample_weight)
    whole = Table(source.x, targets, read_weights(source.sample_weight, num_rows))
    count = np.clip(source.budget * num_rows // num_bytes, _FEWEST_SAMPLED, _MOST_SAMPLED)
    positions = sampling.sample_positions(whole.weights, count, config.seed, targets.strata())
    warn(
        f"The data exceeds the memory budget, so the search uses a seeded sample of "
        f"{len(positions):,} of its {num_rows:,} rows. The winner is refitted on all of them."
    )
    samples = whole.take(mask := np.isin(np.arange(num_rows), positions))
    inputs, _ = read_inputs(samples.x, keep_columns)
    groups = None if groups is None else folds.read_groups(groups, num_rows)[mask]
    return samples.with_inputs(inputs.x, inputs.names), whole, groups


def _chunked_if_too_large(source: Source) -> Source:
    if (dataset := sources.open_dataset(source)) is not None:
        batches = sources.read_ahead(dataset, source.budget)
        fits = isinstance(batches, list)
        return source.holding(sources.join(list(batches)) if fits else ChunkedInputs.spool(batches))
    x = source.x if isinstance(source.x, np.ndarray) else sources.read_part(source.x, "`x`")
    is_flat = isinstance(x, dict) or len(getattr(x, "shape", ())) == 2
    if is_flat and sources.num_bytes(x) > source.budget and sources.length(x) > _FEWEST_SAMPLED:
        return source._replace(x=ChunkedInputs.of(x))
    return source


def _checksum(whole: Table) -> int:
    of_inputs = sum(checksum(array) for x in whole.x.chunks() for array in sources.arrays_in(x))
    return of_inputs + checksum(whole.y.values) + checksum(whole.weights)


def _categorical_columns(whole: Table, encoder: TableEncoder) -> Iterator[columns.Column]:
    """Yield each categorical column of chunked data, rebuilt from one pass of value counts."""
    planned = encoder.encodings().items()
    names = [name for name, found in planned if isinstance(found, Codes | TargetEncoded)]
    counts = {name: collections.Counter[Any]() for name in names}
    for x in whole.x.masked_chunks(whole.weights > 0):
        for name in names:
            values = x[name].values.ravel()
            counts[name].update(np.where(pd.isna(values), None, values.astype(object)))
    for name in names:
        distinct = np.array(list(counts[name]), object)
        yield columns.read_column(name, distinct.repeat(list(counts[name].values())))


def _with_many_categories(whole: Table, encoder: TableEncoder | None) -> Table:
    """Load all rows of only the target-encoded columns into memory."""
    names = [] if encoder is None else list(columns_with_means(encoder.encodings()))
    if not names:
        return whole
    (x,) = sources.join([(columns.pick(chunk, names),) for chunk in whole.x.chunks()])
    return whole.with_inputs(x, tuple(names))


def _as_matrix_on_disk(whole: Table, encoder: TableEncoder | None) -> Table:
    """Encode chunked rows into a memory-mapped feature matrix, or in memory if sparse."""
    parts = map(read_numeric if encoder is None else encoder.transform_table, whole.x.chunks())
    first = next(parts)
    matrices = (part.x for part in itertools.chain([first], parts))
    if first.is_sparse:
        (matrix,) = sources.join([(values,) for values in matrices])
    else:
        with tempfile.TemporaryFile() as file:
            for values in matrices:
                values.astype(first.x.dtype).tofile(file)
            matrix = np.memmap(file, first.x.dtype, "r+", shape=(len(whole), first.x.shape[1]))
    return whole.with_inputs(matrix, first.names, first.encoded)

"""The cross-validated score of KNN on the transformed rows, with training shared by trials."""

import collections
import dataclasses
import hashlib
import itertools
import pickle
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_nntrf.backend import sparse
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.parallel import one_blas_thread, side_by_side
from keras_nntrf.compat import editions
from keras_nntrf.data import columns, sources
from keras_nntrf.data.encodings import Codes
from keras_nntrf.data.hashing import ordered_digest
from keras_nntrf.data.reading import read_validation
from keras_nntrf.data.sampling import quotas_for
from keras_nntrf.data.scaling import capped
from keras_nntrf.data.sources import Batch
from keras_nntrf.data.table import Features, Table, read_features, read_table
from keras_nntrf.data.targets import read_targets, read_weights
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.methods.network.decay import Use, choose_decay
from keras_nntrf.methods.network.reduction import Reduction
from keras_nntrf.methods.network.training import Problem, TrainingSettings
from keras_nntrf.pipeline.model import require_servable
from keras_nntrf.tuning.space import Space, TrialSettings
from keras_nntrf.validation import folds, neighbors
from keras_nntrf.validation.scores import Scoring

_TRAININGS_KEPT = 16


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """What all trials of a search have in common."""

    space: Space
    restarts: int
    standardize: bool
    seed: int
    scoring: Scoring
    class_weight: Any
    has_default_k: bool


class Fold:
    """One split, with everything learned from its training side."""

    def __init__(self, train: Table, test: Table, config: SearchConfig) -> None:
        self._config, self._test = config, test
        weights = {"sample_weight": train.weights, "class_weight": config.class_weight}
        self.train = capped(read_table(train.inputs, train.y, task=train.y.task, **weights))
        self._problem = Problem.supervised(
            self.train.without_absent_classes(), 1, config.standardize
        )
        self._reductions: dict[tuple[Any, ...], Reduction] = {}
        self._scores: dict[tuple[bytes, bool], np.ndarray] = {}

    def _reduction(self, trial: TrialSettings) -> Reduction:
        if trial.training_key not in self._reductions:
            if len(self._reductions) == _TRAININGS_KEPT:
                del self._reductions[next(iter(self._reductions))]
            problem, config = self._problem.with_hidden(trial.hidden_units), self._config
            use = Use.HIDDEN_LAYER if trial.hidden_size is None else Use.DIRECTIONS
            decay = choose_decay(problem, trial.decay, use)
            *earlier, most = config.space.iterations
            given = TrainingSettings(most, config.restarts, decay, config.seed)
            self._reductions[trial.training_key] = Reduction(problem, given, earlier)
        return self._reductions[trial.training_key]

    def scores(self, trial: TrialSettings, ks: Sequence[int]) -> np.ndarray:
        """The score for each k, from one query."""
        size = None if trial.hidden_size is None else trial.size
        transformation = self._reduction(trial).transformation(trial.iterations, size)
        # A run that has stopped has the same weights at every later count.
        key = hashlib.sha256(np.vstack(transformation.layer).tobytes()).digest(), trial.sigmoid
        if key not in self._scores:
            train, test = self.train, self._test
            # In float32 and centred, as the layers have them, so that the same rows become equal.
            rows, queries = (
                transformation.apply(side.x, trial.sigmoid).astype(np.float32)
                for side in (train, test)
            )
            center = (train.weights @ rows / train.weights.sum()).astype(np.float32)
            found = neighbors.nearest(rows - center, queries - center, max(ks))
            votes = neighbors.votes(train.y, train.weights, found, ks)
            score = self._config.scoring.of_predictions
            self._scores[key] = np.array([score(test.y, shares, test.weights) for shares in votes])
        return self._scores[key]


def cross_validate(
    trial: TrialSettings, splits: Sequence[Fold], ks: Sequence[int]
) -> list[dict[str, float]]:
    """For each k, the mean score over the folds and its spread. The folds train side by side."""
    with one_blas_thread:
        scores = np.array(list(side_by_side(lambda fold: fold.scores(trial, ks), splits)))
    # Rounded, so that the order of a sum does not decide a tie.
    return [
        {"knn_score": float(f"{mean:.12g}"), "k": k, "std": float(spread)}
        for k, mean, spread in zip(ks, scores.mean(axis=0), scores.std(axis=0), strict=True)
    ]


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
        whole: "Oversized | None",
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


_FEWEST_SAMPLED, _MOST_SAMPLED = 300, 100_000
_ROWS_PER_PART = 20_000


def read_within_budget(given: Batch, task: str, memory_budget: Any) -> "Batch | Oversized":
    """`(x, y, weights)` in memory, if they fit the budget."""
    x, y, weights = given
    budget, source = (
        sources.checked_budget(memory_budget),
        sources.open_dataset(x, y, weights, None),
    )
    if source is not None:
        found = sources.read_ahead(source, budget)
        return sources.join(found) if isinstance(found, list) else _spooled(found, task, budget)
    x = x if isinstance(x, np.ndarray | Features) else sources.read_part(x, "`x`")
    num_rows, is_flat = sources.length(x), isinstance(x, dict) or len(getattr(x, "shape", ())) == 2
    if not is_flat or sources.num_bytes(x) <= budget or num_rows <= _FEWEST_SAMPLED:
        return given
    slices = list(row_chunks(num_rows, 1, _ROWS_PER_PART))
    return Oversized(lambda: (sources.cut(x, s) for s in slices), y, weights, task, budget)


def _spooled(rest: Iterable[Batch], task: str, budget: int) -> "Oversized":
    """A dataset is copied to a temporary file, since it may change its order at each reading."""
    file, labels = tempfile.TemporaryFile(), []  # noqa: SIM115 (it lives as long as the result)
    for x, y, weights in rest:
        pickle.dump(x, file)
        labels.append((y, weights))

    def parts() -> Iterator[Any]:
        file.seek(0)
        batch_of = ((pickle.load(file),) for _ in labels)
        while group := list(itertools.islice(batch_of, per_part)):
            yield sources.join(group)[0]

    per_part = max(1, _ROWS_PER_PART // sources.length(x))
    weakref.finalize(parts, file.close)
    y, weights = sources.join(labels)
    return Oversized(parts, y, weights, task, budget)


class Oversized:
    """The labels and weights are in memory. `parts` gives the rows, always in the same order."""

    def __init__(
        self, parts: Callable[[], Iterator[Any]], y: Any, weights: Any, task: str, budget: int
    ) -> None:
        self._parts, self.budget = parts, budget
        num_rows = self._num_bytes = self.checksum = 0
        for x in parts():
            num_rows += sources.length(x)
            self._num_bytes += sources.num_bytes(x)
            self.checksum += sum(map(_checksum, sources.arrays_in(x)))
        self.targets = read_targets(y, task, (num_rows,), weights)
        self.weights = read_weights(weights, None, None, num_rows)
        self.checksum += _checksum(self.targets.values) + _checksum(self.weights)

    def _masked(self, mask: np.ndarray) -> Iterator[Any]:
        start = 0
        for x in self._parts():
            stop = start + sources.length(x)
            yield sources.cut(x, np.flatnonzero(mask[start:stop]))
            start = stop

    def sample(self, seed: int) -> tuple[Any, np.ndarray]:
        """Rows that fit the budget, with each class in proportion, and the mask that picks them."""
        num_rows, strata = len(self.weights), self.targets.strata()
        count = np.clip(self.budget * num_rows // self._num_bytes, _FEWEST_SAMPLED, _MOST_SAMPLED)
        order = np.random.default_rng(seed).permutation(np.flatnonzero(self.weights))
        ranks = pd.Series(order).groupby(strata[order]).cumcount().to_numpy()
        mask = np.zeros(num_rows, bool)
        mask[order] = ranks < quotas_for(np.bincount(strata[order]), count)[strata[order]]
        warnings.warn(
            f"The data exceeds the memory budget, so the search uses a seeded sample of "
            f"{mask.sum():,} of its {num_rows:,} rows. The winner is refitted on all of them.",
            stacklevel=2,
        )
        return sources.join([(x,) for x in self._masked(mask)])[0], mask

    def categorical_columns(self, encoder: TableEncoder) -> Iterator[columns.Column]:
        """The values of each such column, which are counted in one pass and made one at a time."""
        names = [name for name, found in encoder.encodings().items() if isinstance(found, Codes)]
        counts = {name: collections.Counter[Any]() for name in names}
        for x in self._masked(self.weights > 0):
            for name in names:
                values = x[name].values.ravel()
                counts[name].update(np.where(pd.isna(values), None, values.astype(object)))
        for name in names:
            distinct = np.array(list(counts[name]), object)
            yield columns.read_column(name, distinct.repeat(list(counts[name].values())))

    def table(self, encoder: TableEncoder | None) -> Table:
        """All rows as a matrix in a temporary file. Sparse ones are held in memory."""
        parts = map(read_features if encoder is None else encoder.transform_table, self._parts())
        first = next(parts)
        matrices = (part.values for part in itertools.chain([first], parts))
        if first.is_sparse:
            (matrix,) = sources.join([(values,) for values in matrices])
        else:
            dtype = first.values.dtype
            with tempfile.TemporaryFile() as file:
                for values in matrices:
                    values.astype(dtype).tofile(file)
                shape = len(self.weights), first.values.shape[1]
                matrix = np.memmap(file, dtype, "r", shape=shape)
        return Table(Features(matrix, first.names, first.sources), self.targets, self.weights)


def _checksum(values: Any) -> int:
    """Those of several parts add up to that of the whole."""
    flat = values.data if sparse.is_sparse(values) else np.asarray(values).ravel()
    return int((pd.util.hash_array(flat) >> 32).sum())

"""The method from end to end: hold some rows out, train on the others, and judge the outcome."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_nntrf.backend import parallel
from keras_nntrf.data import sampling
from keras_nntrf.data.reading import read_validation
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.methods.deep import network, training
from keras_nntrf.methods.deep.batches import Batches, Pool, pool_size
from keras_nntrf.methods.deep.network import Arrays
from keras_nntrf.methods.deep.settings import DeepSettings, Schedule
from keras_nntrf.methods.network.fitting import FitOptions
from keras_nntrf.validation import scores, votes
from keras_nntrf.validation.holdout import Holdout
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import find_neighbors
from keras_nntrf.validation.repeats import Repeats

_ROWS_FOR_QUANTILES, _ROWS_FOR_EFFECTS, _NUM_VOTERS = 20_000, 1000, 3000
_NEIGHBORS_FOR_SCORE = 15
_USES_OF_POOL = 2  # how often each of its rows is drawn, on average, before the next pool


class DeepFit(NamedTuple):
    weights: Arrays
    held_out_score: float
    has_learned: bool  # more than chance could explain
    column_effects: np.ndarray
    record: dict[str, Any]  # for a `TrainingResult`
    sample: Table  # of the rows, with the held-out ones among them
    held_out: np.ndarray | None  # their places in it


def fit(
    rows: Rows,
    shapes: Mapping[str, tuple[int, ...]],
    given: Schedule,
    given_seed: int | None,
    settings: DeepSettings,
    options: FitOptions,
    dtype: str,
) -> DeepFit:
    parallel.refuse_if_forked("Training a `DeepMetricLayer`")
    team, prototype = rows.team, rows.prototype
    seed = team.first(lambda: options.backup.draw_seed(given_seed))
    scaling = Scaling.for_network(rows)
    if not scaling.varies.any():
        raise ValueError("Every column of `x` is constant, so there is nothing to learn.")
    shared_size = pool_size(rows, settings, is_shared=True)
    raw_sample = sampling.sample_rows(rows, shared_size, seed, keep_shares=True)
    standardized = _target_scaler(rows)
    sample = standardized(raw_sample)

    # A later layer needs held-out rows of its own, even if the user has given some.
    is_needed = options.validation_data is None or options.is_judged
    holdout = Holdout(sample) if is_needed else None
    train = sample if holdout is None else holdout.train
    if options.validation_data is not None:
        folds = InnerFolds.all_held_out(
            standardized(_given_rows(options.validation_data, prototype))
        )
    else:
        assert holdout is not None
        folds = holdout.folds

    are_evidence = Repeats(sample).are_evidence
    is_whole = rows.summary.num_rows <= shared_size or are_evidence
    num_rows = (
        max(len(train), int(min(train.repeats.sum(), shared_size)) * are_evidence)
        if is_whole
        else rows.summary.num_rows
    )
    schedule = settings.schedule(given, num_rows, prototype.x.shape[1])
    per_epoch, batch_size = training.epoch_length(schedule, settings), int(schedule.batch_size)
    own_size = pool_size(rows, settings)
    epochs_per_pool = math.ceil(_USES_OF_POOL * own_size / (per_epoch * batch_size))

    @functools.lru_cache(maxsize=1)
    def pool(number: int) -> Pool:
        table = train
        if number or not (is_whole or team.size == 1):
            drawn = standardized(
                sampling.sample_rows(
                    rows.of_this_worker(), own_size, seed + number, keep_shares=True
                )
            )
            drawn = drawn if holdout is None else holdout.unrelated(drawn)
            table = drawn if len(drawn) else train
        return Pool(table, are_evidence, batch_size, settings)

    has_cosines = "frequency" in shapes
    batches = Batches(
        lambda epoch: pool(0 if is_whole else epoch // epochs_per_pool),
        per_epoch,
        [seed, team.rank],
        keeps_sparse=not has_cosines,
    )
    numeric = np.flatnonzero(scaling.varies & (rows.summary.columns.non_binary > 0))
    start = network.initial_weights(shapes, numeric, settings, seed)
    if "frequency" in start:
        start["numeric"] = numeric
    inputs = functools.partial(
        network.input_weights, scaling, train.take(slice(_ROWS_FOR_QUANTILES)), has_cosines
    )
    voters = sampling.sample_rows(train, _NUM_VOTERS, seed, keep_shares=True)
    validation = training.Validation(voters, folds, settings.patience)
    described = {
        **schedule._asdict(),
        "size": shapes["output_kernel"],
        "task": prototype.y.task,
        "seed": seed,
    }
    team.require_same({"backup_dir": options.backup.is_kept})
    saved = options.backup.resume(rows, described) if options.backup.is_kept else None
    weights = training.train(
        start | inputs("float32"),
        batches,
        validation,
        prototype,
        team,
        schedule,
        settings,
        seed,
        options,
        saved,
    )
    has_learned = folds.significance(validation.predictions(weights)) > settings.least_significance
    weights = network.with_all_cosines(weights, shapes) | inputs(dtype)
    if not has_learned:
        weights = network.as_principal_components(weights, voters)

    outputs = network.embed_array(weights, sample.x)
    score = _score(weights, train, folds.held)
    effects = network.column_effects(weights, voters.take(slice(_ROWS_FOR_EFFECTS)), scaling.spread)
    weights = network.with_mapped_outputs(weights, *_principal_axes(outputs, sample.weights))
    held_out = None if holdout is None else holdout.folds.held_positions
    return DeepFit(
        weights,
        score,
        has_learned,
        effects,
        _record(validation, prototype, schedule, per_epoch),
        raw_sample,
        held_out,
    )


def _target_scaler(rows: Rows) -> Callable[[Table], Table]:
    """A function that standardises numeric targets, so that the loss does not depend on their units."""
    if not isinstance(rows.prototype.y, Numbers):
        return lambda table: table
    assert rows.summary.targets is not None
    units = Scaling.from_moments(rows.summary.targets)
    return lambda table: table.replace(targets=Numbers(units.apply(table.y.values)))


def _given_rows(validation_data: Any, prototype: Table) -> Table:
    rows = read_validation(validation_data, prototype, "are left out of `val_loss`")
    if isinstance(prototype.y, Classes):
        rows = rows.take(rows.y.values < prototype.y.width).with_classes(prototype.y.classes)
    return rows.without_weightless_rows()


def _score(weights: Arrays, train: Table, held: Table) -> float:
    """That of nearest neighbours whose votes are weighted by distance."""
    points, queries = (network.embed_array(weights, rows.x) for rows in (train, held))
    k = min(_NEIGHBORS_FOR_SCORE, math.isqrt(len(train)))
    (tally,) = votes.tallies(train, find_neighbors(points, queries, k), [k], by_distance=True)
    return scores.Scoring.for_task(None, held.y.task).of_predictions(
        held.y, tally.shares, held.weights
    )


def _principal_axes(outputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre, and the rotation to uncorrelated outputs. Neither changes any distance."""
    center = np.average(outputs, axis=0, weights=weights)
    axes = np.linalg.eigh(((outputs - center).T * weights) @ (outputs - center))[1][:, ::-1]
    largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=0)[None], axis=0)
    return center, axes * np.sign(largest)


def _record(
    validation: training.Validation, prototype: Table, schedule: Schedule, per_epoch: int
) -> dict[str, Any]:
    state, names = validation.state, prototype.y.names
    has_run_all = len(state["loss"]) * per_epoch >= int(schedule.iterations)
    reason = "overfitting" if validation.has_overfitted else "callback"
    return {
        "losses": [float(state["loss"][state["best"]])],
        "classes": None if names is None else np.array(names).tolist(),
        "decay": 0.0,
        "loss_curves": [state["loss"].tolist()],
        "stop_reasons": ["iterations" if has_run_all else reason],
        "val_loss_curve": state["val_loss"].tolist(),
        "epoch_length": per_epoch,
    }

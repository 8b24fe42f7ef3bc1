"""The fit of a `DeepMetricLayer`: hold some rows out, train on the others, and score the result."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import parallel
from keras_nntrf.data import checks, sampling
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.methods.deep import network, training
from keras_nntrf.methods.deep.batches import Batches
from keras_nntrf.methods.deep.network import Arrays
from keras_nntrf.methods.deep.rows import TrainingRows
from keras_nntrf.methods.deep.settings import DeepSettings, Run, Schedule
from keras_nntrf.methods.network.training import TrainingRecord
from keras_nntrf.methods.principal_axes import principal_axes
from keras_nntrf.validation import scores, votes
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.neighbors import find_neighbors
from keras_nntrf.validation.significance import significance


class DeepFit(NamedTuple):
    weights: Arrays
    held_out_score: float
    scored: HeldOut | None  # for numeric targets, the predictions behind that score
    has_learned: bool  # whether the held-out predictions beat chance
    column_effects: np.ndarray
    gradients: Callable[[Table, np.ndarray], np.ndarray]  # as in `Fit`
    record: TrainingRecord
    sample: Table  # of the rows, with the held-out ones among them
    held_out: Table | None  # those rows, with the inputs that new rows would have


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
    training.refuse_rate_callbacks(options.callbacks)
    team, prototype, has_cosines = rows.team, rows.prototype, "frequency" in shapes
    seed = team.first(lambda: options.backup.draw_seed(given_seed))
    scaling = Scaling.for_network(rows)
    if not scaling.varies.any():
        raise checks.TooLittleData("Every column of `x` is constant, so there is nothing to learn.")
    data, task = TrainingRows(rows, settings, options, seed), prototype.y.task
    schedule = settings.schedule(given, data.num_rows, rows.summary.columns.non_binary == 0, task)
    size = shapes["output_kernel"][1]
    keeps_sparse = prototype.is_sparse and not has_cosines and not backend.on_torch()
    run = Run(schedule, settings, task, size, keeps_sparse, team, seed)

    team.require_same({"backup_dir": options.backup.is_kept})
    described = {**schedule._asdict(), "size": shapes["output_kernel"], "task": task, "seed": seed}
    saved = options.backup.resume(rows, described) if options.backup.is_kept else None
    start = network.initial_weights(shapes, scaling, data.train, data.num_rows, settings, seed)
    batches = Batches(lambda epoch: data.pool(epoch, run), run)
    validation = training.Validation(data.train, data.folds, run)
    with backend.with_gradients():
        weights = training.train(start, batches, validation, run, options, saved)

    beyond_chance = significance(data.folds, validation.predictions(weights))
    has_learned = beyond_chance > settings.least_significance
    weights = network.with_all_cosines(weights, shapes)
    weights |= network.input_weights(scaling, data.train, has_cosines, dtype)
    few_rows = sampling.sample_rows(
        data.train, DeepSettings.rows_for_importances, seed, keep_shares=True
    )
    if not has_learned:
        weights = network.as_principal_components(weights, few_rows)
    outputs = network.embed_array(weights, data.sample.x)
    held = data.folds.held
    votes_of_held = _votes(
        data.train.with_inputs(outputs[data.train_positions]), network.embed_array(weights, held.x)
    )
    score = scores.Scoring.for_task(None, task).of_predictions(held.y, votes_of_held, held.weights)
    scored = None
    if rows.summary.targets is not None and options.validation_data is None:
        units = Scaling.from_moments(rows.summary.targets)
        scored = HeldOut(held.row_numbers, votes_of_held * units.scale + units.center)

    # A class's score is how far a row lies towards that class, and likewise for other targets.
    targets = few_rows.y.matrix() - few_rows.y.matrix().mean(axis=0)
    towards = targets.T @ network.embed_array(weights, few_rows.x)
    towards /= np.linalg.norm(towards, axis=1, keepdims=True) + 1e-30
    return DeepFit(
        network.with_mapped_outputs(weights, *_center_and_rotation(outputs, data.sample.weights)),
        score,
        scored,
        has_learned,
        network.column_effects(weights, few_rows, scaling.spread),
        lambda rows, signs: network.gradients(weights, rows.x, signs @ towards, scaling.spread),
        _record(validation, prototype, run),
        data.sample,
        None if data.holdout is None else data.holdout.held_out(0),
    )


def _votes(train: Table, queries: np.ndarray) -> np.ndarray:
    """Predict `queries` by distance-weighted nearest neighbours, `(queries, targets)`."""
    k = min(DeepSettings.neighbors_for_score, math.isqrt(len(train)))
    (tally,) = votes.tallies(train, find_neighbors(train.x, queries, k), [k], votes.closeness)
    return tally.shares


def _center_and_rotation(outputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the outputs' weighted mean, and the rotation that decorrelates them."""
    center = np.average(outputs, axis=0, weights=weights)
    axes = principal_axes((outputs - center) * np.sqrt(weights)[:, None], outputs.shape[1])[0]
    largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=0)[None], axis=0)
    return center, axes * np.sign(largest)


def _record(validation: training.Validation, prototype: Table, run: Run) -> TrainingRecord:
    state, names = validation.state, prototype.y.names
    has_run_all = len(state["loss"]) == run.num_epochs
    reason = "overfitting" if validation.has_overfitted else "callback"
    return TrainingRecord(
        losses=[float(state["loss"][state["best"]])],
        classes=None if names is None else np.array(names).tolist(),
        decay=0.0,
        loss_curves=[state["loss"].tolist()],
        stop_reasons=["iterations" if has_run_all else reason],
        val_loss_curve=state["val_loss"].tolist(),
        epoch_length=run.epoch_length,
    )

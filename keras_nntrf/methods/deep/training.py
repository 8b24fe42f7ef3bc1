"""Training the network with Keras's `fit`, and the callbacks that watch over it."""

import math
from typing import Any

import keras
import numpy as np
import scipy.sparse

from keras_nntrf import backend
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.distribute import Team, outside_strategy
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.methods.backup import Backup, Snapshot
from keras_nntrf.methods.deep.batches import Batches
from keras_nntrf.methods.deep.loss import LEAST_PROBABILITY, DrawnBatchLoss
from keras_nntrf.methods.deep.network import TRAINED, Arrays, Network, embed_array
from keras_nntrf.methods.deep.settings import DeepSettings, Schedule
from keras_nntrf.methods.network.fitting import FitOptions
from keras_nntrf.validation import calibration
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import squared_distances

_MOST_STEPS_PER_EXECUTION = 25  # under a second, so that Ctrl-C is heard
_CLEAR = 2  # standard errors
_EXPLODED = 1e3  # outputs so far apart that only the nearest row votes, and nothing is learned
_SMALLEST_EXPONENT = -60  # below this a float32 exponential nears the slow, denormal range


def soft_predictions(voters: Table, queries: np.ndarray) -> np.ndarray:
    """The predictions that the loss judges, with a column per class or target."""
    targets, center = voters.y, voters.x.mean(axis=0)
    matrix: Any = targets.values
    if isinstance(targets, Classes):
        places = np.arange(len(voters)), targets.values
        matrix = scipy.sparse.csr_array(
            (np.ones(len(voters)), places), (len(voters), targets.width)
        )
    weights = (voters.weights / voters.weights.max()).astype(np.float32)
    weighted, points, parts = (
        (matrix * weights[:, None]).T.astype(np.float32),
        voters.x - center,
        [],
    )
    for part in row_chunks(len(queries), len(voters)):
        distances = np.sqrt(squared_distances(points, queries[part] - center))
        kernel = np.exp(np.maximum(distances.min(axis=0) - distances, _SMALLEST_EXPONENT))
        parts.append((weighted @ kernel / (weights @ kernel)).T)
    return np.concatenate(parts)


class Validation(keras.callbacks.Callback):
    """Adds `val_loss` to the logs, stops once the network overfits, and leaves the best weights.

    The best epoch is that with the least squared error. The log loss would end a training early,
    since it rises with overconfidence while the neighbours still get better.
    """

    def __init__(self, voters: Table, folds: InnerFolds, patience: int) -> None:
        super().__init__()
        self._voters, self._folds, self._patience = voters, folds, patience
        self.state: Snapshot = {"loss": np.empty(0), "val_loss": np.empty(0), "worse": np.array(0)}

    def predictions(self, weights: Arrays) -> np.ndarray:
        """For the held-out rows."""
        points = embed_array(weights, self._voters.x)
        if not np.abs(points - np.median(points, axis=0)).mean() < _EXPLODED:
            raise FloatingPointError(
                "The training diverged: the network's outputs have grown out of all bounds. Lower "
                "`learning_rate`."
            )
        queries = embed_array(weights, self._folds.held.x)
        return soft_predictions(self._voters.with_inputs(points), queries)

    def _loss(self, predictions: np.ndarray) -> float:
        held = self._folds.held
        if isinstance(held.y, Numbers):
            total = held.weights @ ((predictions - held.y.values) ** 2).sum(axis=1)
        else:
            total = calibration.log_loss(
                predictions.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY), held
            )
        return float(
            total / held.weights.sum() / (1 if isinstance(held.y, Classes) else held.y.width)
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        weights, state = self.model.arrays(), self.state
        with np.errstate(all="ignore"):
            predictions = self.predictions(weights)
        logs["val_loss"], errors = self._loss(predictions), self._folds.losses(predictions)
        for name in ("loss", "val_loss"):
            state[name] = np.append(state[name], logs[name])
        setback = self._folds.gain(state.get("errors", errors), over=errors)
        state["worse"] = np.array(state["worse"] + 1 if setback.exceeds(_CLEAR) else 0)
        if setback.mean <= 0:
            state |= {f"best_{name}": weights[name] for name in TRAINED if name in weights}
            state |= {"errors": errors, "best": np.array(epoch)}
        self.model.stop_training |= self.has_overfitted

    @property
    def has_overfitted(self) -> bool:
        return bool(self.state["worse"] >= self._patience)

    def on_train_end(self, logs: Any = None) -> None:
        weights = self.model.arrays()
        self.model.assign({name: self.state.get(f"best_{name}", v) for name, v in weights.items()})


class Progress(keras.callbacks.Callback):
    """Comes after all others: it turns to the next batches, saves the backup and moves the bar."""

    def __init__(
        self,
        batches: Batches,
        validation: Validation,
        team: Team,
        backup: Backup,
        bar: keras.utils.Progbar,
    ) -> None:
        super().__init__()
        self._batches, self._validation, self._team = batches, validation, team
        self._backup, self._bar, self._shown = backup, bar, (0, [])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batches.go_to(epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training = self._team.any(lambda: self.model.stop_training)
        self._backup.save(self._snapshot)
        steps = (epoch + 1) * self._batches.num_batches
        self._shown = steps, [(name, logs[name]) for name in ("loss", "val_loss")]
        self._bar.update(min(steps, self._bar.target - 1), self._shown[1])

    def on_train_end(self, logs: Any = None) -> None:
        self._bar.target = max(self._shown[0], 1)  # the training may have ended early
        self._bar.update(self._bar.target, self._shown[1])

    def _snapshot(self) -> Snapshot:
        values = {f"variable_{i}": v.numpy() for i, v in enumerate(_variables(self.model))}
        return {**self._validation.state, **values, "stopped": np.array(self.model.stop_training)}


def _variables(model: Network) -> list[keras.Variable]:
    """All that a resumed training needs: the weights, and the state of dropout and the optimiser."""
    return [*model.trainable_variables, *model.non_trainable_variables, *model.optimizer.variables]


def epoch_length(schedule: Schedule, settings: DeepSettings) -> int:
    return math.ceil(int(schedule.iterations) / settings.num_epochs)


def _compiled(
    start: Arrays,
    prototype: Table,
    team: Team,
    schedule: Schedule,
    settings: DeepSettings,
    seed: int,
) -> Network:
    model, steps = outside_strategy(Network), int(schedule.iterations)
    model.start_from(start, float(schedule.dropout), seed)
    warmup = int(settings.warmup_share * steps)
    rate = keras.optimizers.schedules.CosineDecay(
        schedule.learning_rate / 25,
        steps - warmup,
        warmup_target=schedule.learning_rate,
        warmup_steps=warmup,
    )
    optimizer = keras.optimizers.AdamW(
        rate, settings.weight_decay, beta_2=settings.beta_2, name="adamw"
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "frequency", "phase"])
    with backend.plain_variable_names():
        optimizer.build(model.trainable_variables)
    # On TensorFlow, XLA takes neither sparse rows nor an exchange between replicas.
    is_plain = team.is_one_replica and not (prototype.is_sparse and "frequency" not in start)
    at_once = min(epoch_length(schedule, settings), _MOST_STEPS_PER_EXECUTION)
    model.compile(
        optimizer,
        DrawnBatchLoss(prototype.y.task, dtype="float32"),
        steps_per_execution=at_once if is_plain else 1,
        jit_compile=is_plain or not backend.on_tensorflow(),
        auto_scale_loss=False,
    )
    return model


def train(
    start: Arrays,
    batches: Batches,
    validation: Validation,
    prototype: Table,
    team: Team,
    schedule: Schedule,
    settings: DeepSettings,
    seed: int,
    options: FitOptions,
    saved: Snapshot | None,
) -> Arrays:
    """The best weights. `saved` is the backup to go on from."""
    model = _compiled(start, prototype, team, schedule, settings, seed)
    epochs = math.ceil(int(schedule.iterations) / batches.num_batches)
    if saved is not None:
        for index, variable in enumerate(_variables(model)):
            variable.assign(saved.pop(f"variable_{index}"))
        epochs = len(saved["loss"]) if saved.pop("stopped") else epochs
        validation.state = saved
    done = len(validation.state["loss"])
    batches.go_to(min(done, epochs - 1))
    looks = {"stateful_metrics": ["loss", "val_loss"], "unit_name": "iteration"}
    bar = keras.utils.Progbar(epochs * batches.num_batches, verbose=options.verbose, **looks)
    progress = Progress(batches, validation, team, options.backup, bar)
    callbacks = [validation, *keras.tree.flatten(options.callbacks or []), progress]
    model.fit(
        batches, epochs=epochs, initial_epoch=done, callbacks=callbacks, shuffle=False, verbose=0
    )
    return model.arrays()

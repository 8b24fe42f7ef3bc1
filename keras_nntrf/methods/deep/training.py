"""The training of `DeepMetricLayer`'s network with Keras's `fit`, and its callbacks."""

from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend.distribute import Team, outside_strategy
from keras_nntrf.data import sampling
from keras_nntrf.data.backup import Backup, Snapshot
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.methods.deep.batches import Batches
from keras_nntrf.methods.deep.loss import LEAST_PROBABILITY, DrawnBatchLoss
from keras_nntrf.methods.deep.network import TRAINED, Arrays, Network, embed_array
from keras_nntrf.methods.deep.settings import DeepSettings, Run
from keras_nntrf.validation import calibration, votes
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.neighbors import find_neighbors

_STEPS_PER_EXECUTION = 25  # under a second, so that Ctrl-C is heard
_FEWEST_STEPS_FOR_GRAPH = 30


def soft_predictions(voters: Table, queries: np.ndarray) -> np.ndarray:
    """Predict `queries` from their nearest rows in `voters`, weighted by `exp(-distance)`."""
    found = find_neighbors(voters.x, queries, min(DeepSettings.num_neighbors, len(voters)))
    (tally,) = votes.tallies(
        voters, found, [DeepSettings.num_neighbors], kernel=_falling_exponentially
    )
    return tally.shares


def _falling_exponentially(squares: np.ndarray) -> np.ndarray:
    distances = np.sqrt(squares)
    return np.exp(distances[:, :1] - distances)


class Validation(keras.callbacks.Callback):
    """A callback that logs `val_loss`, stops early on overfitting and restores the best weights.

    The best epoch is the last one whose squared error is within a standard error of the least. The
    log loss would end a training early, since it rises with overconfidence while the neighbours
    still get better.
    """

    def __init__(self, train: Table, folds: InnerFolds, run: Run) -> None:
        super().__init__()
        # Outputs trained on neighbourhoods are judged among as many rows as those were cut from.
        count = run.settings.neighborhood_rows if run.has_neighborhoods else DeepSettings.num_voters
        self._voters = sampling.sample_rows(train, count, run.seed, keep_shares=True)
        self._folds, self._patience = folds, run.settings.patience
        self.state: Snapshot = {"loss": np.empty(0), "val_loss": np.empty(0), "worse": np.array(0)}

    def predictions(self, weights: Arrays) -> np.ndarray:
        """Predict held-out rows by KNN on the embedding of `weights`. Raise if it has diverged."""
        points = embed_array(weights, self._voters.x)
        if not np.abs(points - np.median(points, axis=0)).mean() < DeepSettings.exploded:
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
        state["worse"] = np.array(
            state["worse"] + 1 if setback.exceeds(DeepSettings.clear_loss) else 0
        )
        if setback.mean <= 0:
            state["errors"] = errors
        if not setback.exceeds(1):
            state |= {f"best_{name}": weights[name] for name in TRAINED if name in weights}
            state["best"] = np.array(epoch)
        self.model.stop_training |= self.has_overfitted

    @property
    def has_overfitted(self) -> bool:
        return bool(self.state["worse"] >= self._patience)

    def on_train_end(self, logs: Any = None) -> None:
        weights = self.model.arrays()
        self.model.assign({name: self.state.get(f"best_{name}", v) for name, v in weights.items()})


class Progress(keras.callbacks.Callback):
    """A callback that prepares each epoch's batches, saves a backup and shows the progress."""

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
        self._backup, self._bar = backup, bar
        self._shown: tuple[int, list[tuple[str, float]]] = 0, []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batches.go_to(epoch, self.model.arrays())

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
    """List the variables that resume a training: the weights, and dropout's and AdamW's state."""
    return [*model.trainable_variables, *model.non_trainable_variables, *model.optimizer.variables]


def _execution(run: Run) -> dict[str, Any]:
    """Choose `compile`'s execution options. A few steps run eagerly, as tracing takes a second."""
    if not backend.on_tensorflow():  # PyTorch's compiler would take longer than the training
        return {"jit_compile": backend.on_jax()}
    is_alone = run.team.is_one_replica
    if is_alone and run.num_steps < _FEWEST_STEPS_FOR_GRAPH:
        return {"run_eagerly": True, "jit_compile": False}
    # XLA takes neither sparse rows nor several replicas. "auto" leaves it off on a CPU, where it
    # earns no more than its compiling costs, and is slow at dropout.
    if not is_alone or run.keeps_sparse:
        return {"jit_compile": False}
    at_once = _STEPS_PER_EXECUTION if run.epoch_length >= _STEPS_PER_EXECUTION else 1
    return {"jit_compile": "auto", "steps_per_execution": at_once}


def _compiled(start: Arrays, run: Run) -> Network:
    schedule, settings = run.schedule, run.settings
    model, steps = outside_strategy(Network), run.num_steps
    model.start_from(start, float(schedule.dropout), run.seed)
    warmup = int(settings.warmup_share * steps)
    rate = keras.optimizers.schedules.CosineDecay(
        float(schedule.learning_rate) / 25,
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
    model.compile(
        optimizer,
        DrawnBatchLoss(run.task, run.blocks_per_replica, dtype="float32"),
        **_execution(run),
        auto_scale_loss=False,
    )
    return model


def refuse_rate_callbacks(callbacks: Any) -> None:
    """Raise for callbacks that set the learning rate, which would fail only after an epoch."""
    for callback in keras.tree.flatten(callbacks or []):
        if isinstance(
            callback, keras.callbacks.ReduceLROnPlateau | keras.callbacks.LearningRateScheduler
        ):
            raise ValueError(
                f"{type(callback).__name__} cannot set the learning rate, since `DeepMetricLayer` "
                "follows a schedule of its own. Remove that callback."
            )


def train(
    start: Arrays,
    batches: Batches,
    validation: Validation,
    run: Run,
    options: FitOptions,
    saved: Snapshot | None,
) -> Arrays:
    """Train an embedding network from `start`, or resume from `saved`. Return its best weights."""
    model, epochs = _compiled(start, run), run.num_epochs
    if saved is not None:
        for index, variable in enumerate(_variables(model)):
            variable.assign(saved.pop(f"variable_{index}"))
        epochs = len(saved["loss"]) if saved.pop("stopped") else epochs
        validation.state = saved
    done = len(validation.state["loss"])
    batches.go_to(min(done, epochs - 1), model.arrays())
    looks = {"stateful_metrics": ["loss", "val_loss"], "unit_name": "iteration"}
    bar = keras.utils.Progbar(epochs * batches.num_batches, verbose=options.verbose, **looks)
    progress = Progress(batches, validation, run.team, options.backup, bar)
    callbacks = [validation, *keras.tree.flatten(options.callbacks or []), progress]
    model.fit(
        batches.for_fit(),
        epochs=epochs,
        initial_epoch=done,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    )
    return model.arrays()

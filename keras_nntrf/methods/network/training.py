"""Training a network with restarts, and the record of it.

A network's loss has many local minima. So, as in Valls et al., it is trained several times from
random weights, and the run with the lowest loss is kept. The runs advance together in steps, after
each of which the training reports to its observers.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_nntrf.backend.parallel import thread_map
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import checks
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.network.architecture import (
    LayerWeights,
    Network,
    Scalings,
    loss_of_best_constant,
)
from keras_nntrf.methods.network.engines import Engines

if TYPE_CHECKING:
    from keras_nntrf.methods.network.lbfgs import Run

_NEGLIGIBLE_LOSS = 1e-4
_BESIDE_OUTPUT_LAYER = 0.1  # shrinks the first layer, so that a given output layer leads it
LEAST_EXPLAINED = 0.02  # as a share of the loss of a constant prediction
_WORK_PER_STEP = 4e9  # rows x parameters x evaluations: under a second, so that Ctrl-C is heard


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network with its training rows. Without targets, it learns to reproduce its inputs."""

    network: Network
    rows: Rows
    scalings: Scalings
    engines: Engines

    @classmethod
    def of(cls, network: Network, rows: Rows, scalings: Scalings) -> "Problem":
        return cls(network, rows, scalings, Engines(rows, scalings))

    @classmethod
    def supervised(cls, rows: Rows, size: int, standardize: bool) -> "Problem":
        """Set up the three-layer network of Valls et al. for the targets of `rows`."""
        targets, target_scaling = rows.prototype.y, None
        network = Network.three_layer(rows.prototype.x.shape[1], size, targets.width, targets.task)
        if isinstance(targets, Numbers) and rows.summary.targets:
            target_scaling = Scaling.from_moments(rows.summary.targets)
        scalings = Scalings(Scaling.for_network(rows, standardize), target_scaling)
        return cls.of(network, rows, scalings)

    @property
    def scaling(self) -> Scaling:
        return self.scalings.inputs

    def with_hidden(self, *widths: int, linear: tuple[int, ...] = ()) -> "Problem":
        """Return the problem with the same rows and hidden layers of the given widths."""
        inputs, *_, outputs = self.network.widths
        network = Network((inputs, *widths, outputs), self.network.loss, linear)
        return dataclasses.replace(self, network=network)


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingResult:
    """What happened in each restart of a training.

    Attributes:
        losses: The final loss of each restart, decay included. Infinite if it diverged.
        best_restart: The index of the restart that was kept.
        classes: The classes or labels, in the order of the network's outputs. None for regression.
        decay: The weight decay that was used.
        loss_curves: For each restart, its loss after each iteration.
        iterations: For each restart, the number of iterations it ran.
        stop_reasons: For each restart, `"iterations"` (it ran them all), `"negligible_loss"`,
            `"converged"`, `"line_search_failed"` (no step lowered the loss, although the gradient
            says that one should), `"callback"` or `"diverged"`.
        val_loss_curve: With `validation_data`, the `val_loss` after each iteration. That is the
            leading restart's mean loss on those rows, without decay, on the scale of `losses`.
        epoch_length: None, except for a `DeepMetricLayer`. That has one run, and its curves have
            the mean loss per row after each epoch of this many iterations. Its `decay` is 0, and
            it can also stop for `"overfitting"`.
    """

    losses: np.ndarray
    best_restart: int
    classes: np.ndarray | None
    decay: float
    loss_curves: tuple[np.ndarray, ...] = dataclasses.field(repr=False)
    iterations: tuple[int, ...]
    stop_reasons: tuple[str, ...]
    val_loss_curve: np.ndarray | None = dataclasses.field(default=None, repr=False)
    epoch_length: int | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class TrainingRecord:
    """The stored form of a `TrainingResult`, in JSON types."""

    losses: list[float | None]  # None for a restart that diverged
    classes: list[Any] | None
    decay: float
    loss_curves: list[list[float]]
    stop_reasons: list[str]
    val_loss_curve: list[float] | None = None
    epoch_length: int | None = None

    def result(self) -> TrainingResult:
        losses = np.array([np.inf if loss is None else loss for loss in self.losses])
        return TrainingResult(
            losses=losses,
            best_restart=int(losses.argmin()),
            classes=None if self.classes is None else np.array(self.classes),
            decay=self.decay,
            loss_curves=tuple(map(np.array, self.loss_curves)),
            iterations=tuple(len(curve) * (self.epoch_length or 1) for curve in self.loss_curves),
            stop_reasons=tuple(self.stop_reasons),
            val_loss_curve=np.array(self.val_loss_curve) if self.val_loss_curve else None,
            epoch_length=self.epoch_length,
        )


class TrainingSettings(NamedTuple):
    iterations: int
    restarts: int
    decay: float | str
    seed: int | None


class Training:
    """A network's L-BFGS training from several restarts, which can be paused and continued."""

    def __init__(
        self, problem: Problem, starts: Sequence[np.ndarray], decay: float, iterations: int
    ) -> None:
        self.problem, self.decay, self.iterations = problem, decay, iterations
        self.iteration = 0  # all runs have reached this one, unless they ended before
        self.is_stopped = False  # whether a callback stopped the training
        self.replacement: list[LayerWeights] | None = None  # weights that a callback restored
        self.validation_curve: list[float] = []  # the best run's, if anything measures it
        # Workers share the first one's starting points, which may be unseeded or rounded apart.
        self.start_from(problem.rows.team.first(lambda: starts))
        self._engine = problem.engines.choose(problem.network, len(starts) * iterations)
        self._jobs = [self._engine.compiled_job(problem.network) for _ in starts]

    def start_from(self, starts: Iterable[np.ndarray]) -> None:
        """Begin one restart of a network's training at each weight vector in `starts`."""
        from keras_nntrf.methods.network.lbfgs import Run  # imports Numba

        negligible_loss = _NEGLIGIBLE_LOSS * min(1.0, float(self.problem.rows.summary.heaviest))
        self.runs = [Run(np.asarray(start), self.decay, negligible_loss) for start in starts]

    @classmethod
    def with_restarts(
        cls,
        problem: Problem,
        given: TrainingSettings,
        output_layer: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> "Training":
        """Set up a network's restarts from random weights, apart from any given `output_layer`."""
        network, seed, starts = problem.network, checks.draw_seed(given.seed), []
        for restart in range(given.restarts):
            starts.append(network.draw(seed, restart))
            first, *_, last = network.unpack(starts[-1])
            # A constant column gets no gradient, so weights that start at zero stay there.
            first.kernel[~problem.scaling.varies] = 0
            if output_layer is not None and output_layer[0].shape == last.kernel.shape:
                last.kernel[:], last.bias[:] = output_layer
                first.kernel[:] *= _BESIDE_OUTPUT_LAYER
        return cls(problem, starts, float(given.decay), given.iterations)

    def run(self, until: int, observers: Sequence["Observer"], first_epoch: int) -> None:
        """Train a network's restarts to iteration `until`, and call `observers` between steps."""
        for observer in observers:
            observer.before_training(self)
        is_followed = any(observer.needs_every_iteration for observer in observers)
        stride = 1 if is_followed else self._stride()
        while self.iteration < until and not self.has_ended:
            for observer in observers:
                observer.before_step(first_epoch + self.iteration)
            pause = min(until, self.iteration + stride)
            self.advance(pause, ahead=pause if is_followed else until)
            for observer in observers:
                observer.after_step(self, first_epoch + self.completed - 1)

    def _stride(self) -> int:
        rows, network = self.problem.rows, self.problem.network
        if isinstance(rows, Stream):  # a stream's source may be slow
            return 1
        filled_rows = 1 + rows.x.size // rows.x.shape[1]  # of a sparse matrix, the non-zeros count
        work = filled_rows * network.num_parameters * len(self.runs)
        return int(np.clip(_WORK_PER_STEP // work, 1, 1000))

    @property
    def completed(self) -> int:
        """The training iterations done so far: below `iteration` if all restarts ended early."""
        return min(self.iteration, max(len(run.curve) for run in self.runs) - 1)

    def advance(self, until: int, ahead: int | None = None) -> None:
        """Run L-BFGS on every restart of a network's training, up to iteration `until`.

        On small data each restart has a thread. Otherwise one pass over the rows serves all, so
        a restart need not wait at `until`, and may go on as far as iteration `ahead`.
        """
        network, engine = self.problem.network, self._engine
        if self._jobs[0] is not None:
            pairs = list(zip(self.runs, self._jobs, strict=True))
            list(thread_map(lambda pair: pair[0].descend(pair[1], until), pairs))
        while any(run.is_short_of(until) for run in self.runs):
            active = [run for run in self.runs if run.is_short_of(ahead or until)]
            trials = np.array([run.state.trial for run in active])
            answers = list(zip(active, engine.evaluate(network, trials), strict=True))
            list(thread_map(lambda pair: pair[0].tell(pair[1]), answers))
        self.iteration = until

    @property
    def has_ended(self) -> bool:
        is_running = any(run.is_short_of(np.inf) for run in self.runs)
        return self.is_stopped or self.iteration >= self.iterations or not is_running

    def ranked(self) -> list["Run"]:
        """Return the training's restarts that did not diverge, best first. Raise if all did."""
        runs = sorted((run for run in self.runs if run.loss < np.inf), key=lambda run: run.loss)
        if not runs:
            raise FloatingPointError(
                "Every restart diverged: the loss or its gradient is beyond float32. Use "
                "`standardize=True`, and smaller sample weights or `decay`."
            )
        return runs

    def networks(self) -> list[list[LayerWeights]]:
        """Return the network's current layer weights in each restart, lowest loss first."""
        if self.replacement is not None:
            return [self.replacement]
        unpack = self.problem.network.unpack
        return [unpack(run.state.point.astype(np.float64)) for run in self.ranked()]

    def layers(self) -> list[LayerWeights]:
        return self.networks()[0]

    def record(self) -> TrainingRecord:
        """Summarise a network's training, and warn if restarts diverged or nothing was learned."""
        self._warn_if_nothing_is_learned()
        reasons = [run.stop_reason for run in self.runs]
        if self.is_stopped and self.iteration < self.iterations:
            reasons = ["callback" if reason == "iterations" else reason for reason in reasons]
        if diverged := reasons.count("diverged"):
            message = f"{diverged} of {len(reasons)} restarts diverged and were dropped."
            warn(message, RuntimeWarning)
        targets = self.problem.rows.prototype.targets
        names = None if targets is None else targets.names
        return TrainingRecord(
            losses=[run.loss if run.loss < np.inf else None for run in self.runs],
            classes=None if names is None else np.array(names).tolist(),
            decay=self.decay,
            loss_curves=[run.curve[1:] for run in self.runs],
            stop_reasons=reasons,
            val_loss_curve=self.validation_curve or None,
        )

    def explained_share(self) -> float:
        """Return the share of a constant prediction's training loss that the best restart saves."""
        best = self.ranked()[0]
        penalty = self.decay * float(best.state.point @ best.state.point)
        return 1 - (best.loss - penalty) / (loss_of_best_constant(self.problem.rows) or np.inf)

    def _warn_if_nothing_is_learned(self) -> None:
        rows, best = self.problem.rows, self.ranked()[0]
        # A run that was cut short says nothing about the data.
        if rows.prototype.targets is None or (best.is_short_of(np.inf) and len(best.curve) <= 20):
            return
        if self.explained_share() < LEAST_EXPLAINED:
            warn(
                f"The network has learned next to nothing: with decay={self.decay:g} it predicts "
                "`y` hardly better than a constant does. Check that `x` and `y` belong together. "
                "If they do, adapt a layer of your own with a smaller `decay` or "
                "`standardize=True`, or a `NonlinearLayer`."
            )


class Observer:
    """The base class of observers, which follow each network training of one `adapt` step by step.

    An `epoch` counts the iterations of all those trainings, from 0.
    """

    needs_every_iteration = False

    def begin(self, settings: TrainingSettings, epochs: int) -> None:
        """Prepare for up to `epochs` iterations, once the weight decay has been chosen."""

    def before_training(self, training: Training) -> None:
        pass

    def before_step(self, epoch: int) -> None:
        pass

    def after_step(self, training: Training, epoch: int) -> None:
        """Handle a pause in training. `epoch` is the last iteration that any restart completed."""

    def after_last_training(self) -> None:
        """Handle the end of a training that is known to be the last, before its result is used."""

    def end(self) -> None:
        """Finish after a successful fit. A fit that raises does not call this."""

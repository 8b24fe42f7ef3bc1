"""What a network is trained on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_nntrf.backend.parallel import side_by_side
from keras_nntrf.data import checks
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.network.architecture import LayerWeights, Network
from keras_nntrf.methods.network.engines import Engines, Units


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network with its rows. Where these have no targets, it learns to reproduce them."""

    network: Network
    rows: Rows
    units: Units
    engines: Engines

    @classmethod
    def of(cls, network: Network, rows: Rows, units: Units) -> "Problem":
        return cls(network, rows, units, Engines(rows, units))

    @classmethod
    def supervised(cls, rows: Rows, size: int, standardize: bool) -> "Problem":
        """The paper's three-layer network for the rows' targets."""
        targets, target_scaling = rows.layout.y, None
        network = Network.three_layer(rows.layout.x.shape[1], size, targets.width, targets.task)
        if isinstance(targets, Numbers) and rows.summary.targets:
            target_scaling = Scaling.from_moments(rows.summary.targets)
        return cls.of(network, rows, Units(Scaling.for_network(rows, standardize), target_scaling))

    @property
    def scaling(self) -> Scaling:
        return self.units.inputs

    def with_hidden(self, *widths: int, linear: tuple[int, ...] = ()) -> "Problem":
        """The same rows for a network with other hidden layers."""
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
    """

    losses: np.ndarray
    best_restart: int
    classes: np.ndarray | None
    decay: float
    loss_curves: tuple[np.ndarray, ...] = dataclasses.field(repr=False)
    iterations: tuple[int, ...]
    stop_reasons: tuple[str, ...]
    val_loss_curve: np.ndarray | None = dataclasses.field(default=None, repr=False)


def result_to_json(result: TrainingResult) -> dict[str, Any]:
    return {
        "losses": [loss if np.isfinite(loss) else None for loss in result.losses.tolist()],
        "classes": None if result.classes is None else result.classes.tolist(),
        "decay": result.decay,
        "loss_curves": [curve.tolist() for curve in result.loss_curves],
        "stop_reasons": list(result.stop_reasons),
        "val_loss_curve": None if result.val_loss_curve is None else result.val_loss_curve.tolist(),
    }


def result_from_json(saved: dict[str, Any]) -> TrainingResult:
    losses = np.array([np.inf if loss is None else loss for loss in saved["losses"]])
    return TrainingResult(
        losses=losses,
        best_restart=int(losses.argmin()),
        classes=None if saved["classes"] is None else np.array(saved["classes"]),
        decay=saved["decay"],
        loss_curves=tuple(map(np.array, saved["loss_curves"])),
        iterations=tuple(map(len, saved["loss_curves"])),
        stop_reasons=tuple(saved["stop_reasons"]),
        val_loss_curve=np.array(saved["val_loss_curve"]) if saved.get("val_loss_curve") else None,
    )


if TYPE_CHECKING:
    from keras_nntrf.methods.network.lbfgs import Run

_NEGLIGIBLE_LOSS = 1e-4


@dataclasses.dataclass(frozen=True)
class TrainingSettings:
    iterations: int
    restarts: int
    decay: float | str
    seed: int | None

    @classmethod
    def checked(cls, iterations: Any, restarts: Any, decay: Any, seed: Any) -> "TrainingSettings":
        return cls(
            checks.count("iterations", iterations),
            checks.count("restarts", restarts),
            checks.amount_or_auto("decay", decay),
            checks.seed(seed),
        )


class Training:
    """Runs that can be advanced to any iteration, and later on from there."""

    def __init__(
        self, problem: Problem, starts: Sequence[np.ndarray], decay: float, iterations: int
    ) -> None:
        from keras_nntrf.methods.network.lbfgs import (
            Run,  # imports Numba, which only a training needs
        )

        self.problem, self.decay, self.iterations = problem, decay, iterations
        self.iteration = 0  # which all runs have reached, unless they ended before
        self.is_stopped = False  # from outside
        self.replacement: list[LayerWeights] | None = None  # for its outcome, also from outside
        self.validation_curve: list[float] = []  # the best run's, if anything measures it
        negligible_loss = _NEGLIGIBLE_LOSS * min(1.0, float(problem.rows.summary.heaviest))
        self.runs = [Run(start, decay, negligible_loss) for start in starts]
        self._engine = problem.engines.choose(problem.network, len(starts) * iterations)
        self._jobs = [self._engine.compiled_job(problem.network) for _ in starts]

    @classmethod
    def with_restarts(cls, problem: Problem, given: TrainingSettings) -> "Training":
        """Runs from random weights. The decay must have been chosen."""
        network, seed, starts = problem.network, checks.draw_seed(given.seed), []
        for restart in range(given.restarts):
            starts.append(network.draw(seed, restart))
            # A constant column gets no gradient, so weights that start at zero stay there.
            network.unpack(starts[-1])[0].kernel[~problem.scaling.varies] = 0
        return cls(problem, starts, float(given.decay), given.iterations)

    def advance(self, until: int, ahead: int | None = None) -> None:
        """Take every run to iteration `until`.

        On small data each run has a thread. Otherwise one pass over the rows serves all runs, so
        a run need not wait at `until`, and may go on as far as `ahead`.
        """
        network, engine = self.problem.network, self._engine
        if self._jobs[0] is not None:
            pairs = list(zip(self.runs, self._jobs, strict=True))
            list(side_by_side(lambda pair: pair[0].descend(pair[1], until), pairs))
        while any(run.is_short_of(until) for run in self.runs):
            active = [run for run in self.runs if run.is_short_of(ahead or until)]
            trials = np.array([run.state.trial for run in active])
            answers = list(zip(active, engine.evaluate(network, trials), strict=True))
            list(side_by_side(lambda pair: pair[0].tell(pair[1]), answers))
        self.iteration = until

    @property
    def has_ended(self) -> bool:
        is_running = any(run.is_short_of(np.inf) for run in self.runs)
        return self.is_stopped or self.iteration >= self.iterations or not is_running

    def ranked(self) -> list["Run"]:
        """The runs that did not diverge, best first."""
        runs = sorted((run for run in self.runs if run.loss < np.inf), key=lambda run: run.loss)
        if not runs:
            raise FloatingPointError(
                "Every restart diverged: the loss or its gradient is beyond float32. Use "
                "`standardize=True`, and smaller sample weights or `decay`."
            )
        return runs

    def networks(self) -> list[list[LayerWeights]]:
        """The runs' current weights, best first."""
        if self.replacement is not None:
            return [self.replacement]
        unpack = self.problem.network.unpack
        return [unpack(run.state.point.astype(np.float64)) for run in self.ranked()]

    def layers(self) -> list[LayerWeights]:
        return self.networks()[0]


# Takes a training to an iteration: `Training.advance`, or something that watches it on the way.
Trainer = Callable[[Training, int], None]

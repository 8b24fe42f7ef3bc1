"""Training several runs of one network, and ranking them by their loss."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_nntrf import settings
from keras_nntrf.backend.threads import side_by_side
from keras_nntrf.method.network import LayerWeights
from keras_nntrf.method.problem import Problem

if TYPE_CHECKING:
    from keras_nntrf.method.descent import Run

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
            settings.count("iterations", iterations),
            settings.count("restarts", restarts),
            settings.amount_or_auto("decay", decay),
            settings.seed(seed),
        )


class Training:
    """Runs that can be advanced to any iteration, and later on from there."""

    def __init__(
        self, problem: Problem, starts: Sequence[np.ndarray], decay: float, iterations: int
    ) -> None:
        from keras_nntrf.method.descent import Run  # imports Numba, which only a training needs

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
        network, seed, starts = problem.network, settings.draw_seed(given.seed), []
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

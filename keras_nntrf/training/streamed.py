"""Training runs whose loss and gradient are summed over chunks, devices and workers."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_nntrf.backend import Tensor
from keras_nntrf.backend.programs import compiled_per_shape
from keras_nntrf.data.stream import Stream
from keras_nntrf.training import lbfgs
from keras_nntrf.training.passes import Passes
from keras_nntrf.training.problem import Problem
from keras_nntrf.training.runs import Run, Runs


@compiled_per_shape
def _solver(num_parameters: int, members: int) -> Callable[..., Any]:
    def step(state: lbfgs.State, *values: Tensor) -> tuple[lbfgs.State, Tensor]:
        state = lbfgs.tell(state, *values)
        return state, lbfgs.ask(state)

    return step


class StreamedRuns(Runs):
    """One pass and one reduction per evaluation serve all runs. Every worker runs the solver."""

    def __init__(self, problem: Problem, stream: Stream, runs: Sequence[Run]) -> None:
        super().__init__(problem, runs, stack=len(runs))
        self._team, self._passes = stream.team, Passes(problem, stream, len(runs))
        self._step = _solver(problem.frame.num_parameters, len(runs))
        self._asked: np.ndarray | None = None
        self._following = False

    def advance(self, until: int, ahead: int | None = None) -> None:
        while self._active(until).any():
            self._evaluate(ahead or until)
        self.iteration = until

    def _active(self, until: int) -> np.ndarray:
        return np.array([len(curve) <= until for curve in self.curves]) & self._running

    def _evaluate(self, until: int) -> None:
        state = self._states[0]
        if self._asked is None:
            self._asked = np.atleast_2d(self._tell(0.0, 0.0, until=-1)[1])
        points, wanted = self._asked, self._active(until)
        checksum, width = zlib.crc32(points.tobytes()), 1 + points.shape[1]
        packed = self._team.sum(
            lambda: np.append(self._passes.at(points, wanted), checksum), len(points) * width + 1
        )
        if packed[-1] == checksum * self._team.size:
            totals, exact = packed[:-1].reshape(-1, width), points.astype(np.float64)
            penalty = self._decays[:, None] * exact
            loss = totals[:, 0] + (penalty * exact).sum(axis=1)
            state, asked = self._tell(loss, (totals[:, 1:] + 2 * penalty) * self._masks, until)
            self._asked = np.atleast_2d(asked)
        else:
            # Unlike processors round differently. From here on the first worker's solver leads.
            self._following = True
        self._states[0] = self._follow(state) if self._following else state
        now = self._note(0)
        for curve, loss, reached in zip(self.curves, now.loss, now.iteration, strict=True):
            curve += [float(loss)] * (int(reached) + 1 - len(curve))

    def _tell(self, loss: Any, gradient: Any, until: int) -> tuple[lbfgs.State, Tensor]:
        with np.errstate(over="ignore"):
            loss = np.broadcast_to(loss, len(self.runs)).astype(np.float32)
            gradient = np.broadcast_to(gradient, self._masks.shape).astype(np.float32)
        values = self._by_stack(loss)[0], self._by_stack(gradient)[0]
        return self._step(self._states[0], *values, np.float32(until), self._negligible)

    def _follow(self, state: lbfgs.State) -> lbfgs.State:
        """Take over the first worker's next points, and all that is ever read from its state."""
        parts = [np.asarray(part) for part in (self._asked, state.point, state.numbers)]
        mine = np.concatenate([part.ravel() for part in parts])
        first = self._team.sum(lambda: np.zeros_like(mine) if self._team.rank else mine, len(mine))
        pieces = np.split(first.astype(np.float32), [parts[0].size, 2 * parts[0].size])
        self._asked, point, numbers = map(np.reshape, pieces, map(np.shape, parts))
        return state._replace(point=point, numbers=numbers)

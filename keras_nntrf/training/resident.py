"""Training runs on rows in memory, where the whole solver is one compiled program."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_nntrf.backend import Tensor
from keras_nntrf.backend.programs import compiled_per_shape, num_cores
from keras_nntrf.training import lbfgs, objective
from keras_nntrf.training.blocks import Blocks
from keras_nntrf.training.network import Network
from keras_nntrf.training.problem import Problem
from keras_nntrf.training.runs import Run, Runs, stack_size

_WORK_PER_CALL = 10**10  # rows x parameters x iterations: about a second, so Ctrl-C is heard


@compiled_per_shape
def _program(network: Network, members: int, capacity: int) -> Callable[..., Any]:
    def advance(
        state: lbfgs.State, blocks: Blocks, mask: Tensor, decay: Tensor, until: Tensor, tiny: Tensor
    ) -> tuple[lbfgs.State, Tensor]:
        return lbfgs.advance(
            lambda points: objective.loss_and_gradient(network, blocks, points, mask, decay),
            state,
            until,
            tiny,
        )

    return advance


class ResidentRuns(Runs):
    """Each stack of runs advances in its own thread."""

    def __init__(self, problem: Problem, blocks: Blocks, runs: Sequence[Run]) -> None:
        super().__init__(problem, runs, stack_size(problem.frame, len(runs)))
        self._blocks = blocks
        work = problem.rows.summary.num_rows * problem.frame.num_parameters * len(runs)
        self.stride = int(np.clip(_WORK_PER_CALL // work, 1, lbfgs.MAX_ADVANCE - 1))
        self._advance = _program(problem.frame, self._stack, blocks.x.shape[0])

    def advance(self, until: int, ahead: int | None = None) -> None:
        while self.iteration < until and not self.finished:
            self.iteration = min(until, self.iteration + self.stride)
            running = self._running.reshape(-1, self._stack).any(axis=1)
            if running.sum() == 1:
                self._advance_stack(int(running.argmax()))
                continue
            # More threads than cores, so that five restarts on two cores end together.
            with concurrent.futures.ThreadPoolExecutor(3 * num_cores()) as pool:
                list(pool.map(self._advance_stack, np.flatnonzero(running)))

    def _advance_stack(self, stack: int) -> None:
        self._states[stack], recent = self._advance(
            self._states[stack],
            self._blocks,
            self._by_stack(self._masks)[stack],
            self._by_stack(self._decays)[stack],
            np.float32(self.iteration),
            self._negligible,
        )
        reached = self._note(stack).iteration.astype(int)
        curves = self.curves[self._members(stack)]
        for curve, losses, last in zip(curves, np.atleast_2d(recent), reached, strict=False):
            curve += losses[np.arange(len(curve), last + 1) % lbfgs.MAX_ADVANCE].tolist()

"""Many training runs on the same rows, advanced together by the compiled solver."""

import concurrent.futures
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.training import lbfgs, objective
from keras_nntrf.training.blocks import Blocks, to_blocks
from keras_nntrf.training.network import Dense, Network
from keras_nntrf.training.problem import Problem

_NEGLIGIBLE_LOSS = 1e-4
_WORK_PER_CALL = 10**10  # rows x parameters x iterations: about a second, so Ctrl-C is heard
_STACK_FROM_FEATURES = 100
_MAX_STACK = 10

_lock = threading.Lock()  # or folds that start together would each compile the same program


@dataclasses.dataclass(frozen=True)
class Run:
    """One network to train from its starting parameters."""

    network: Network
    decay: float
    start: np.ndarray


def restarts_of(network: Network, decay: float, seed: int, count: int) -> list[Run]:
    return [Run(network, decay, network.draw(seed, restart)) for restart in range(count)]


@functools.lru_cache(maxsize=32)
def _program(network: Network, members: int, capacity: int) -> Callable[..., Any]:
    """One compiled program per shape, so that the least recently used can be freed."""

    def advance(
        state: lbfgs.State, blocks: Blocks, mask: Tensor, decay: Tensor, until: Tensor, tiny: Tensor
    ) -> tuple[lbfgs.State, Tensor]:
        return lbfgs.advance(
            lambda points: objective.loss_and_gradient(network, blocks, points, mask, decay),
            state,
            until,
            tiny,
        )

    return backend.compile_function(advance)


def _stack_size(network: Network, members: int) -> int:
    """How many runs share one program call.

    On a CPU a run per thread is fastest, until reading wide inputs once for all outweighs it.
    """
    if network.widths[0] < _STACK_FROM_FEATURES and not backend.has_accelerator():
        return 1
    stacks = -(-members // _MAX_STACK)
    return -(-members // stacks)


def blocks_of(problem: Problem) -> Blocks:
    table = problem.table
    return to_blocks(problem.frame, table.x, problem.scaling, problem.y, table.weights)


class Runs:
    """The runs' progress. They train in the problem's frame, with any spare units idle."""

    def __init__(self, problem: Problem, runs: Sequence[Run], blocks: Blocks | None = None) -> None:
        frame, scaling = problem.frame, problem.scaling
        x, weights = problem.table.x, problem.table.weights
        self.runs = runs
        self.iteration = 0
        self.curves: list[list[float]] = [[] for _ in runs]  # from the starting loss on
        self._blocks = blocks_of(problem) if blocks is None else blocks
        self._negligible = np.float32(_NEGLIGIBLE_LOSS * min(1.0, weights.max()))
        self._positions = [run.network.positions_in(frame) for run in runs]
        work = len(x) * frame.num_parameters * len(runs)
        self.stride = int(np.clip(_WORK_PER_CALL // work, 1, lbfgs.MAX_ADVANCE - 1))

        self._stack = _stack_size(frame, len(runs))
        with _lock:
            self._advance = _program(frame, self._stack, self._blocks.x.shape[0])
        padded = len(runs) + -len(runs) % self._stack
        points, masks = np.zeros((2, padded, frame.num_parameters), np.float32)
        decays = np.zeros(padded, np.float32)
        for index, (run, positions) in enumerate(zip(runs, self._positions, strict=True)):
            in_use = run.network.in_use(scaling.varies)
            masks[index, positions] = in_use
            points[index, positions] = run.start * in_use
            decays[index] = run.decay
        starts = self._by_stack(points)
        blank = keras.tree.map_structure(keras.ops.convert_to_tensor, lbfgs.start(starts[0]))
        self._states = [blank._replace(point=start) for start in starts]
        fixed = list(zip(self._by_stack(masks), self._by_stack(decays), strict=True))
        self._fixed = keras.tree.map_structure(keras.ops.convert_to_tensor, fixed)
        self._status = np.full(padded, lbfgs.RUNNING)

    def _by_stack(self, array: np.ndarray) -> np.ndarray:
        # A lone run goes without a members axis: XLA's CPU kernels are faster on plain matrices.
        return array if self._stack == 1 else array.reshape(-1, self._stack, *array.shape[1:])

    def advance(self, until: int) -> None:
        """Train every run up to iteration `until`, unless it stops before."""
        while self.iteration < until and not self.finished:
            self.iteration = min(until, self.iteration + self.stride)
            running = (self._status == lbfgs.RUNNING).reshape(-1, self._stack).any(axis=1)
            if running.sum() == 1:
                self._advance_stack(int(running.argmax()))
                continue
            # More threads than cores, so that five restarts on two cores end together.
            with concurrent.futures.ThreadPoolExecutor(3 * backend.num_cores()) as pool:
                list(pool.map(self._advance_stack, np.flatnonzero(running)))

    def _advance_stack(self, stack: int) -> None:
        state, recent = self._advance(
            self._states[stack],
            self._blocks,
            *self._fixed[stack],
            np.float32(self.iteration),
            self._negligible,
        )
        self._states[stack] = state
        members = slice(stack * self._stack, (stack + 1) * self._stack)
        now = state._replace(numbers=np.atleast_2d(state.numbers)).scalars
        self._status[members] = now.status
        for curve, losses, reached in zip(
            self.curves[members], np.atleast_2d(recent), now.iteration.astype(int), strict=False
        ):
            curve += losses[np.arange(len(curve), reached + 1) % lbfgs.MAX_ADVANCE].tolist()

    @property
    def finished(self) -> bool:
        return bool((self._status != lbfgs.RUNNING).all())

    @property
    def losses(self) -> np.ndarray:
        """Each run's current loss; infinite if it diverged."""
        return np.array(
            [
                np.inf if status == lbfgs.DIVERGED else curve[-1]
                for curve, status in zip(self.curves, self._status, strict=False)
            ]
        )

    @property
    def stop_reasons(self) -> list[str]:
        return [lbfgs.STOP_REASONS[int(status)] for status in self._status[: len(self.runs)]]

    def layers(self, index: int) -> list[Dense]:
        """The current weights of one run."""
        stack, member = divmod(index, self._stack)
        point = np.atleast_2d(self._states[stack].point)[member]
        return self.runs[index].network.unpack(point[self._positions[index]])

"""Many training runs on the same rows: their solver's state, and what is read from it."""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.training import lbfgs
from keras_nntrf.training.network import Dense, Network
from keras_nntrf.training.problem import Problem

_NEGLIGIBLE_LOSS = 1e-4
_STACK_FROM_FEATURES = 100
_MAX_STACK = 10
_STATE_NAMES = (*lbfgs.State._fields[:-1], *lbfgs.Memory._fields)

Snapshot = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Run:
    """One network to train from its starting parameters."""

    network: Network
    decay: float
    start: np.ndarray


def restarts_of(network: Network, decay: float, seed: int, count: int) -> list[Run]:
    return [Run(network, decay, network.draw(seed, restart)) for restart in range(count)]


def stack_size(network: Network, members: int, threaded: bool = True) -> int:
    """How many runs share one program call.

    On a CPU a run per thread is fastest, until reading wide inputs once for all outweighs it.
    Runs that are not `threaded` have nothing to gain from being apart.
    """
    if threaded and network.widths[0] < _STACK_FROM_FEATURES and not backend.has_accelerator():
        return 1
    stacks = -(-members // _MAX_STACK)
    return -(-members // stacks)


class Runs:
    """The runs' progress. They train in the problem's frame, with any spare units idle."""

    stride = 1  # the iterations to advance at a time

    def __init__(self, problem: Problem, runs: Sequence[Run], stack: int) -> None:
        self.runs = runs
        self.iteration = 0
        self.interrupted = False  # by a callback
        self.curves: list[list[float]] = [[] for _ in runs]  # from the starting loss on
        self._negligible = np.float32(_NEGLIGIBLE_LOSS * min(1.0, problem.rows.summary.heaviest))
        self._positions = [run.network.positions_in(problem.frame) for run in runs]
        self._stack = stack
        padded = len(runs) + -len(runs) % stack
        points, self._masks = np.zeros((2, padded, problem.frame.num_parameters), np.float32)
        self._decays = np.zeros(padded, np.float32)
        for index, (run, positions) in enumerate(zip(runs, self._positions, strict=True)):
            in_use = run.network.in_use(problem.scaling.varies)
            self._masks[index, positions] = in_use
            points[index, positions] = run.start * in_use
            self._decays[index] = run.decay
        starts = self._by_stack(points)
        blank = keras.tree.map_structure(keras.ops.convert_to_tensor, lbfgs.start(starts[0]))
        self._states = [blank._replace(point=start) for start in starts]
        self._status = np.full(padded, lbfgs.RUNNING)

    def advance(self, until: int, ahead: int | None = None) -> None:
        """Train every run up to iteration `until`, unless it stops before.

        Where waiting for the others would cost passes, a run may go on as far as `ahead`.
        """
        raise NotImplementedError

    def _by_stack(self, array: np.ndarray) -> np.ndarray:
        # A lone run goes without a members axis: XLA's CPU kernels are faster on plain matrices.
        return array if self._stack == 1 else array.reshape(-1, self._stack, *array.shape[1:])

    def _members(self, stack: int) -> slice:
        return slice(stack * self._stack, (stack + 1) * self._stack)

    def _note(self, stack: int) -> lbfgs.Scalars:
        """Read a stack's numbers after it has moved."""
        state = self._states[stack]
        now = state._replace(numbers=np.atleast_2d(state.numbers)).scalars
        self._status[self._members(stack)] = now.status
        return now

    @property
    def _running(self) -> np.ndarray:
        return self._status == lbfgs.RUNNING

    @property
    def finished(self) -> bool:
        return self.interrupted or not self._running[: len(self.runs)].any()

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
        reasons = [lbfgs.STOP_REASONS[int(status)] for status in self._status[: len(self.runs)]]
        return ["callback" if self.interrupted and r == "iterations" else r for r in reasons]

    def layers(self, index: int) -> list[Dense]:
        """The current weights of one run."""
        stack, member = divmod(index, self._stack)
        point = np.atleast_2d(self._states[stack].point)[member]
        return self.runs[index].network.unpack(point[self._positions[index]])

    def snapshot(self) -> Snapshot:
        """All progress, with the runs on the first axis however they are stacked."""
        join = np.stack if self._stack == 1 else np.concatenate
        leaves = zip(_STATE_NAMES, *map(keras.tree.flatten, self._states), strict=True)
        return {
            **{name: join(parts)[: len(self.runs)] for name, *parts in leaves},
            "curves": np.concatenate(self.curves),
            "curve_lengths": np.array([len(curve) for curve in self.curves]),
            "iteration": np.array(self.iteration),
            "interrupted": np.array(self.interrupted),
        }

    def restore(self, saved: Snapshot) -> None:
        # Copies of the last run fill the last stack.
        members = np.minimum(np.arange(len(self._status)), len(self.runs) - 1)
        self._masks[:], self._decays[:] = self._masks[members], self._decays[members]
        leaves = [self._by_stack(saved[name].astype(np.float32)[members]) for name in _STATE_NAMES]
        for stack, parts in enumerate(zip(*leaves, strict=True)):
            self._states[stack] = keras.tree.pack_sequence_as(self._states[stack], parts)
            self._note(stack)
        curves = np.split(saved["curves"], saved["curve_lengths"].cumsum()[:-1])
        self.curves = [curve.tolist() for curve in curves]
        self.iteration, self.interrupted = int(saved["iteration"]), bool(saved["interrupted"])

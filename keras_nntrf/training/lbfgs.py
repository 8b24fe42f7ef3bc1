"""L-BFGS for a batch of independent problems.

The caller evaluates: `ask` gives a point per member, and `tell` takes the losses and gradients
there. Members do not wait for each other, so one may shorten its step while another moves on.
Arrays have the members on their first axis, or lack that axis for a single problem.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_nntrf.backend import Tensor

HISTORY = 20
MAX_ADVANCE = 128  # iterations whose losses one `advance` can record

STOP_REASONS = ("iterations", "negligible_loss", "converged", "diverged")
RUNNING, NEGLIGIBLE, CONVERGED, DIVERGED = 0.0, 1.0, 2.0, 3.0

_SUFFICIENT_DECREASE = 1e-4
_CURVATURE = 0.9
_MAX_TRIALS = 16
_RELATIVE_TOLERANCE = 1e-8
_PATIENCE = 3  # in float32 a single step can look flat by rounding alone


class Scalars(NamedTuple):
    """A number per member. Kept as columns of one array, which compiles and calls faster."""

    loss: Tensor
    iteration: Tensor  # -1 until the starting point has been evaluated
    status: Tensor
    flat: Tensor  # iterations in a row without progress
    pairs: Tensor  # remembered since the last reset
    scale: Tensor  # of the initial inverse Hessian
    step: Tensor  # the line search's next trial
    low: Tensor  # its longest step that was too short, or 0
    trials: Tensor
    overshot: Tensor


class Memory(NamedTuple):
    """The latest steps s and gradient changes y, in a ring."""

    steps: Tensor
    changes: Tensor
    curvatures: Tensor  # s_i . y_i
    inverse: Tensor  # of the matrix of s_i . y_j for i no newer than j, zero elsewhere


class State(NamedTuple):
    point: Tensor
    gradient: Tensor
    direction: Tensor
    numbers: Tensor
    memory: Memory

    @property
    def scalars(self) -> Scalars:
        return Scalars(*(self.numbers[..., i] for i in range(len(Scalars._fields))))


def start(points: np.ndarray) -> State:
    """The state before the first evaluation, as NumPy arrays."""
    *members, size = points.shape

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros((*members, *shape), points.dtype)

    pairs = zeros(HISTORY, size)
    memory = Memory(pairs, pairs, zeros(HISTORY), zeros(HISTORY, HISTORY))
    state = State(points, zeros(size), zeros(size), zeros(len(Scalars._fields)), memory)
    state.scalars.iteration[...] = -1
    return state


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    if matrix.shape[-1] <= HISTORY:  # a short sum fuses with its neighbours, and compiles faster
        return ops.sum(matrix * vector[..., None, :], axis=-1)
    return ops.einsum("...ij,...j->...i", matrix, vector)


def _transposed_times(matrix: Tensor, vector: Tensor) -> Tensor:
    if matrix.shape[-1] <= HISTORY:
        return ops.sum(matrix * vector[..., None], axis=-2)
    return ops.einsum("...i,...ij->...j", vector, matrix)


def _remember(
    memory: Memory, slot: Tensor, step: Tensor, change: Tensor, curvature: Tensor
) -> Memory:
    """Store a pair where the mask `slot`, of shape (members, history), says."""
    steps = ops.where(slot[..., None], step[..., None, :], memory.steps)
    # The oldest pair leaves a triangular inverse with its row and column; the newest borders it.
    inverse = ops.where(slot[..., None] | slot[..., None, :], 0.0, memory.inverse)
    border = ops.where(slot, 1.0, -_times(inverse, _times(steps, change))) / curvature[..., None]
    return Memory(
        steps,
        ops.where(slot[..., None], change[..., None, :], memory.changes),
        ops.where(slot, curvature[..., None], memory.curvatures),
        ops.where(slot[..., None, :], border[..., None], inverse),
    )


def _direction(memory: Memory, scale: Tensor, gradient: Tensor) -> Tensor:
    """The two-loop recursion in matrix form, which compiles to a few products and no loop."""
    first = _times(memory.inverse, _times(memory.steps, gradient))
    scaled = scale[..., None] * (gradient - _transposed_times(memory.changes, first))
    second = memory.curvatures * first - _times(memory.changes, scaled)
    return -scaled - _transposed_times(memory.steps, _transposed_times(memory.inverse, second))


def _line_search(
    now: Scalars, start_slope: Tensor, loss: Tensor, slope: Tensor
) -> tuple[Tensor, Scalars]:
    """Whether a trial is good enough, and the search's next trial if not.

    The step grows while the slope stays steep, and shrinks until the loss falls enough.
    """
    expected = now.step * ops.minimum(start_slope, 0.0)
    decreased = loss <= now.loss + _SUFFICIENT_DECREASE * expected
    may_grow = (now.overshot == 0) & (now.trials < _MAX_TRIALS // 2)
    accepted = decreased & ~(may_grow & (slope < _CURVATURE * start_slope))
    parabola = -expected / (2 * (loss - now.loss - expected))
    shorter = now.step * ops.where(parabola > 0.1, ops.minimum(parabola, 0.5), 0.1)
    return accepted, now._replace(
        step=ops.where(decreased, 4 * now.step, ops.where(now.low > 0, now.low, shorter)),
        low=ops.where(decreased, now.step, 0.0),
        trials=now.trials + 1,
        overshot=ops.where(decreased, now.overshot, 1.0),
    )


def ask(state: State) -> Tensor:
    return state.point + state.scalars.step[..., None] * state.direction


def is_active(state: State, until: Tensor) -> Tensor:
    now = state.scalars
    return (now.status == RUNNING) & (now.iteration < until)


def tell(state: State, loss: Tensor, gradient: Tensor, until: Tensor, negligible: Tensor) -> State:
    """Take in the values at `ask(state)`. Members that stopped or reached `until` stay as is."""
    now, active = state.scalars, is_active(state, until)
    first = now.iteration < 0
    change = gradient - state.gradient
    vectors = ops.stack([change, state.gradient, state.direction], axis=-2)
    products = ops.einsum("...ip,...jp->...ij", vectors, vectors)
    squared, rise, start_slope = products[..., 0, 0], products[..., 0, 2], products[..., 1, 2]
    finite = ops.isfinite(loss) & ops.isfinite(squared)
    accepted, going = _line_search(
        now, start_slope, ops.where(finite, loss, np.inf), start_slope + rise
    )
    accepted = active & finite & (first | accepted)
    failed = active & ~accepted & (first | (going.trials >= _MAX_TRIALS))

    keep = accepted & (rise > 1e-4 * ops.abs(start_slope)) & (squared > 0)
    slot = ops.arange(HISTORY, dtype=loss.dtype) == now.pairs[..., None] % HISTORY
    step = now.step[..., None] * state.direction
    change = ops.where(keep[..., None], change, 0.0)
    memory = _remember(state.memory, slot & keep[..., None], step, change, now.step * rise)
    # A failed search gets one more try along the plain gradient.
    memory = memory._replace(inverse=ops.where(failed[..., None, None], 0.0, memory.inverse))
    # Before the first pair `change` is the whole gradient, and the step gets length 1.
    scale = ops.where(keep, now.step * rise / squared, now.scale)
    scale = ops.where(first, ops.rsqrt(ops.maximum(squared, 1e-30)), scale)
    gradient = ops.where(accepted[..., None], gradient, state.gradient)

    stalled = ~first & (now.loss - loss <= _RELATIVE_TOLERANCE * ops.abs(loss))
    flat = ops.where(stalled, now.flat + 1, 0.0)
    gave_up = failed & (now.pairs == 0)
    status = ops.where(gave_up | (accepted & (flat >= _PATIENCE)), CONVERGED, now.status)
    status = ops.where(gave_up & ~finite, DIVERGED, status)
    zero = ops.zeros_like(loss)
    fresh = Scalars(
        loss=ops.where(accepted, loss, now.loss),
        iteration=now.iteration + ops.cast(accepted, loss.dtype),
        status=ops.where(accepted & (loss < negligible), NEGLIGIBLE, status),
        flat=ops.where(accepted, flat, now.flat),
        pairs=ops.where(failed, 0.0, now.pairs + ops.cast(keep, loss.dtype)),
        scale=scale,
        step=zero + 1,
        low=zero,
        trials=zero,
        overshot=zero,
    )
    ended = (accepted | failed)[..., None]
    numbers = ops.where(active[..., None], ops.stack(going, axis=-1), state.numbers)
    return State(
        ops.where(accepted[..., None], ask(state), state.point),
        gradient,
        ops.where(ended, _direction(memory, scale, gradient), state.direction),
        ops.where(ended, ops.stack(fresh, axis=-1), numbers),
        memory,
    )


def advance(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    state: State,
    until: Tensor,
    negligible: Tensor,
) -> tuple[State, Tensor]:
    """Run every member to iteration `until`, or until it stops.

    Also returns the latest losses: that of iteration `i` is in column `i % MAX_ADVANCE`.
    """
    columns = ops.arange(MAX_ADVANCE, dtype=state.point.dtype)

    def proceed(state: State, curve: Tensor) -> tuple[State, Tensor]:
        state = tell(state, *evaluate(ask(state)), until, negligible)
        here = columns == state.scalars.iteration[..., None] % MAX_ADVANCE
        return state, ops.where(here, state.scalars.loss[..., None], curve)

    curve = state.scalars.loss[..., None] + ops.zeros_like(columns)
    state, curve = ops.while_loop(
        lambda state, _: ops.any(is_active(state, until)), proceed, (state, curve)
    )
    return state, curve

"""The solver: L-BFGS with weight decay, for one restart of a network's training.

L-BFGS is a quasi-Newton method that estimates the curvature from its latest steps. The caller
evaluates the loss and its gradient at `state.trial`, and passes them to `tell`, which sets the next
trial. Numbers in brackets refer to Nocedal and Wright, Numerical Optimization, 2nd edition.

All arithmetic here is done in a fixed order, so it gives the same bits on any processor. Numba's
cache misses changes in other files, so compiled code gets the engine's function as an argument.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from keras_nntrf.backend.compiling import compiled, inner
from keras_nntrf.methods.network import fused

HISTORY = 20

STOP_REASONS = ("iterations", "negligible_loss", "converged", "diverged", "line_search_failed")
RUNNING, NEGLIGIBLE, CONVERGED, DIVERGED, SEARCH_FAILED = range(5)

_SUFFICIENT_DECREASE, _CURVATURE = 1e-4, 0.9  # c1 and c2 of the Wolfe conditions (3.6)
_MAX_TRIALS = 16
_PATIENCE = 3  # a single step can look flat by rounding alone
_RESOLUTION = 2.0**-24  # the resolution of float32, in which the loss is computed
_LARGEST = float(np.finfo(np.float32).max)

SCALARS = np.dtype(
    [
        ("loss", float),  # at `point`, decay included
        ("iteration", int),  # -1 until the starting point has been evaluated
        ("status", int),
        ("flat_iterations", int),  # consecutive iterations in which the loss has not fallen
        ("num_pairs", int),  # remembered since the history was last cleared
        ("scale", float),  # the scale of the initial inverse Hessian
        ("step", float),  # the length of the current trial, as a multiple of `direction`
        ("short_step", float),  # the previous trial's, if that was too short, and otherwise 0
        ("num_trials", int),  # trials in the current line search
        ("has_overshot", int),  # whether any of them was too long
    ]
)


class State(NamedTuple):
    """The state of one L-BFGS run. The histories are ring buffers of the latest pairs."""

    point: np.ndarray
    gradient: np.ndarray
    direction: np.ndarray
    trial: np.ndarray  # point + step * direction
    trial_gradient: np.ndarray
    step_history: np.ndarray  # s: the moves from one point to the next
    grad_diff_history: np.ndarray  # y: the changes of the gradient
    curvature_history: np.ndarray  # s . y
    alphas: np.ndarray  # scratch for the two-loop recursion
    scalars: np.ndarray  # one record of SCALARS


def start(point: np.ndarray) -> State:
    vectors = np.zeros((5, len(point)), np.float32)
    histories = np.zeros((2, HISTORY, len(point)), np.float32)
    state = State._make([*vectors, *histories, *np.zeros((2, HISTORY)), np.zeros(1, SCALARS)])
    state.point[:] = state.trial[:] = point
    state.scalars["iteration"] = -1
    return state


@inner()
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    # Four sums that do not wait for each other, since the compiler may not reorder a single one.
    first = second = third = fourth = 0.0
    for quarter in range(len(a) // 4):
        i = 4 * quarter
        first += np.float64(a[i]) * b[i]
        second += np.float64(a[i + 1]) * b[i + 1]
        third += np.float64(a[i + 2]) * b[i + 2]
        fourth += np.float64(a[i + 3]) * b[i + 3]
    for i in range(len(a) // 4 * 4, len(a)):
        first += np.float64(a[i]) * b[i]
    return (first + second) + (third + fourth)


@inner()
def _assign(target: np.ndarray, factor: float, vector: np.ndarray) -> None:
    """Set `target[:] = factor * vector` in a loop, which Numba compiles seconds faster."""
    for i in range(len(target)):
        target[i] = np.float32(factor) * vector[i]


@inner()
def _add(target: np.ndarray, factor: float, vector: np.ndarray) -> None:
    """Add `factor * vector` to `target` in place."""
    for i in range(len(target)):
        target[i] += np.float32(factor) * vector[i]


@inner()
def _choose_direction(state: State, run: np.record) -> None:
    """Set the quasi-Newton search direction by the two-loop recursion (algorithm 7.4)."""
    direction, alphas, newest = state.direction, state.alphas, run.num_pairs - 1
    oldest = max(0, run.num_pairs - HISTORY)
    _assign(direction, -1.0, state.gradient)
    for pair in range(newest, oldest - 1, -1):
        slot = pair % HISTORY
        alphas[slot] = _dot(state.step_history[slot], direction) / state.curvature_history[slot]
        _add(direction, -alphas[slot], state.grad_diff_history[slot])
    _assign(direction, run.scale, direction)
    for pair in range(oldest, newest + 1):
        slot = pair % HISTORY
        beta = _dot(state.grad_diff_history[slot], direction) / state.curvature_history[slot]
        _add(direction, alphas[slot] - beta, state.step_history[slot])


@inner()
def _remember_pair(state: State, run: np.record, slope_rise: float) -> None:
    """Store the latest step and gradient change in L-BFGS's history, and rescale its Hessian."""
    slot = run.num_pairs % HISTORY
    grad_diff = state.grad_diff_history[slot]
    _assign(state.step_history[slot], run.step, state.direction)
    _assign(grad_diff, 1.0, state.trial_gradient)
    _add(grad_diff, -1.0, state.gradient)
    state.curvature_history[slot] = run.step * slope_rise
    run.scale = state.curvature_history[slot] / _dot(grad_diff, grad_diff)
    run.num_pairs += 1


@inner()
def _judge_trial(run: np.record, loss: float, start_slope: float, slope: float) -> bool:
    """Tell whether a line search's step meets the Wolfe conditions. If not, set the next one.

    The step grows while the slope stays steep. After an overshoot, enough decrease will do.
    """
    promised = -run.step * min(start_slope, 0.0)
    has_decreased = loss <= run.loss - _SUFFICIENT_DECREASE * promised
    may_grow = not run.has_overshot and run.num_trials < _MAX_TRIALS // 2
    if has_decreased and not (may_grow and slope < _CURVATURE * start_slope):
        return True
    run.num_trials += 1
    if has_decreased:
        run.short_step = run.step
        run.step *= 4
    elif run.short_step > 0:
        run.step, run.short_step, run.has_overshot = run.short_step, 0.0, 1
    else:
        # To the lowest point of the parabola through both losses (3.58), within safe bounds.
        share = promised / (2 * (loss - run.loss + promised))
        run.step *= min(share, 0.5) if share > 0.1 else 0.1
        run.has_overshot = 1
    return False


@inner()
def _is_at_minimum(state: State, run: np.record, start_slope: float) -> bool:
    """Tell whether a full L-BFGS step would change the loss or weights by little but rounding."""
    length, size = _dot(state.direction, state.direction), _dot(state.point, state.point)
    return abs(start_slope) <= 1e-5 * abs(run.loss) or length <= 1e-12 * size


@inner()
def _move_to_trial(
    state: State, run: np.record, loss: float, start_slope: float, slope: float
) -> None:
    if run.iteration < 0:
        # With no history, the first step gets length 1.
        run.scale = 1 / np.sqrt(max(_dot(state.trial_gradient, state.trial_gradient), 1e-30))
    else:
        # A pair without positive curvature (6.7) would make the next direction point uphill.
        if slope - start_slope > 1e-4 * abs(start_slope):
            _remember_pair(state, run, slope - start_slope)
        is_flat = run.loss - loss <= _RESOLUTION * abs(loss)
        run.flat_iterations = run.flat_iterations + 1 if is_flat else 0
    _assign(state.point, 1.0, state.trial)
    _assign(state.gradient, 1.0, state.trial_gradient)
    run.loss = loss
    run.iteration += 1


STATE = numba.typeof(start(np.zeros(2)))
TELL = numba.boolean(STATE, numba.float64[::1], numba.float64, numba.float64)


@compiled(TELL)
def tell(state: State, values: np.ndarray, decay: float, negligible_loss: float) -> bool:
    """Give L-BFGS the loss and gradient at `state.trial`. Return whether it accepted that point."""
    run = state.scalars[0]
    loss = values[0] + decay * _dot(state.trial, state.trial)
    for i in range(len(state.trial)):
        state.trial_gradient[i] = values[1 + i] + 2 * decay * state.trial[i]
    start_slope = _dot(state.gradient, state.direction)
    slope = _dot(state.trial_gradient, state.direction)
    if not (abs(loss) <= _LARGEST and abs(slope) < np.inf):
        loss = np.inf

    is_first = run.iteration < 0
    has_moved = loss < np.inf if is_first else _judge_trial(run, loss, start_slope, slope)
    is_too_short = run.has_overshot and run.step * abs(start_slope) < _RESOLUTION * abs(run.loss)
    has_failed = not has_moved and (is_first or is_too_short or run.num_trials >= _MAX_TRIALS)
    if has_moved:
        _move_to_trial(state, run, loss, start_slope, slope)

    if has_moved and loss < negligible_loss:
        run.status = NEGLIGIBLE
    elif has_failed and run.num_pairs == 0 and loss == np.inf:
        run.status = DIVERGED
    elif has_failed or run.flat_iterations >= _PATIENCE:
        if _is_at_minimum(state, run, start_slope):
            run.status = CONVERGED
        elif run.num_pairs == 0:
            run.status = SEARCH_FAILED
        run.num_pairs = run.flat_iterations = 0  # if still running, it tries the plain gradient

    if has_moved or has_failed:
        _choose_direction(state, run)
        run.step, run.short_step, run.num_trials, run.has_overshot = 1.0, 0.0, 0, 0
    _assign(state.trial, 1.0, state.point)
    _add(state.trial, run.step, state.direction)
    return has_moved


_FUNCTIONS = numba.types.FunctionType(fused.EVALUATE), numba.types.FunctionType(TELL)
_ARRAYS = numba.float32[:, ::1], numba.float64[:, ::1], numba.float64[::1]


@compiled((*_FUNCTIONS, fused.JOB, STATE, *_ARRAYS, numba.float64, numba.float64))
def _descend(
    evaluate: Any,
    tell: Any,
    job: fused.Job,
    state: State,
    trial: np.ndarray,
    values: np.ndarray,
    losses: np.ndarray,
    decay: float,
    negligible_loss: float,
) -> int:
    """Run L-BFGS until `losses` is full or it stops, and return the number of iterations."""
    run, count = state.scalars[0], 0
    while count < len(losses) and not run.status:
        for i in range(values.shape[1]):
            values[0, i] = 0
        evaluate(job, trial, values)
        if tell(state, values[0], decay, negligible_loss):
            losses[count] = run.loss
            count += 1
    return count


# Looking the types and addresses up on every call would take a millisecond.
_DESCEND = _descend.get_overload(_descend.signatures[0])
_EVALUATE, _TELL = (
    numba.types.CompileResultWAP(function.overloads[function.signatures[0]])
    for function in (fused.evaluate, tell)
)


class Run:
    """One L-BFGS run from a starting point."""

    def __init__(self, point: np.ndarray, decay: float, negligible_loss: float) -> None:
        self.state, self._limits = start(point), (decay, negligible_loss)
        self.curve: list[float] = []  # the loss at the start, and after each iteration

    def tell(self, values: np.ndarray) -> None:
        """Advance L-BFGS with `values`: the loss and then the gradient at `state.trial`."""
        if tell(self.state, values, *self._limits):
            self.curve.append(float(self.state.scalars["loss"][0]))

    def descend(self, job: fused.Job, until: int) -> None:
        """Run L-BFGS to iteration `until` in compiled code, as Python is slow on small data."""
        trial = self.state.trial[None]
        values = np.empty((1, 1 + trial.size))
        while self.is_short_of(until):
            losses = np.empty(min(until + 1 - len(self.curve), 1000))
            arrays = trial, values, losses
            count = _DESCEND(_EVALUATE, _TELL, job, self.state, *arrays, *self._limits)
            self.curve += losses[:count].tolist()

    def is_short_of(self, iteration: float) -> bool:
        return len(self.curve) <= iteration and self.stop_reason == "iterations"

    @property
    def stop_reason(self) -> str:
        return STOP_REASONS[self.state.scalars["status"][0]]

    @property
    def loss(self) -> float:
        return np.inf if self.stop_reason == "diverged" else self.curve[-1]

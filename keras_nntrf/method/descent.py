"""One run of the solver on an engine's evaluations."""

from typing import Any

import numba
import numpy as np

from keras_nntrf.backend.native import compiled
from keras_nntrf.engines import fused
from keras_nntrf.method import lbfgs

_FUNCTIONS = numba.types.FunctionType(fused.EVALUATE), numba.types.FunctionType(lbfgs.TELL)
_ARRAYS = numba.float32[:, ::1], numba.float64[:, ::1], numba.float64[::1]


# The two functions come as arguments, because Numba's cache would miss changes in their files.
@compiled((*_FUNCTIONS, fused.JOB, lbfgs.STATE, *_ARRAYS, numba.float64, numba.float64))
def _descend(
    evaluate: Any,
    tell: Any,
    job: fused.Job,
    state: lbfgs.State,
    trial: np.ndarray,
    values: np.ndarray,
    losses: np.ndarray,
    decay: float,
    negligible_loss: float,
) -> int:
    """Fill `losses` with those of the next iterations, and return how many there were."""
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
    for function in (fused.evaluate, lbfgs.tell)
)


class Run:
    """One descent from a starting point."""

    def __init__(self, point: np.ndarray, decay: float, negligible_loss: float) -> None:
        self.state, self._limits = lbfgs.start(point), (decay, negligible_loss)
        self.curve: list[float] = []  # the loss at the start, and after each iteration

    def tell(self, values: np.ndarray) -> None:
        """Take in the loss and the gradient at `state.trial`."""
        if lbfgs.tell(self.state, values, *self._limits):
            self.curve.append(float(self.state.scalars["loss"][0]))

    def descend(self, job: fused.Job, until: int) -> None:
        """Evaluate and tell up to that iteration. Python would take longer than small jobs do."""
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
        return lbfgs.STOP_REASONS[self.state.scalars["status"][0]]

    @property
    def loss(self) -> float:
        return np.inf if self.stop_reason == "diverged" else self.curve[-1]

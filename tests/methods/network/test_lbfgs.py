import numpy as np
import pytest
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import rosen, rosen_der

from keras_nntrf.methods.network import lbfgs
from keras_nntrf.methods.network.lbfgs import Run


def solve(evaluate, start, until, decay=0.0):
    run = start if isinstance(start, Run) else Run(np.array(start), decay, -np.inf)
    while run.is_short_of(until):
        with np.errstate(all="ignore"):
            run.tell(np.append(*evaluate(run.state.trial)).astype(float))
    return run


def rosenbrock(point):
    return rosen(point), rosen_der(point)


def random_quadratic(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(40, 40)))[0]
    matrix, center = scale * (basis * np.logspace(0, 2, 40)) @ basis.T, rng.normal(size=40)

    def evaluate(point):
        pull = matrix @ (point - center)
        return pull @ (point - center) / 2, pull

    return evaluate, matrix, center


@pytest.mark.parametrize("start", [[-1.2, 1], [2, -1], [0, 3]])
def test_reaches_rosenbrocks_minimum_and_never_rises(start):
    run = solve(rosenbrock, start, 120)
    close(run.state.point, np.ones(2), 1e-3)
    assert 10 < len(run.curve) < 120
    assert (np.diff(run.curve) <= 0).all()
    assert run.stop_reason == "converged"


def test_pausing_changes_nothing():
    run = [-1.2, 1]
    for until in range(1, 16):
        run = solve(rosenbrock, run, until)
    np.testing.assert_array_equal(run.state.point, solve(rosenbrock, [-1.2, 1], 15).state.point)


def test_a_start_beyond_float32_has_diverged():
    run = solve(rosenbrock, [1e30, 0], 15)
    assert (run.stop_reason, run.loss) == ("diverged", np.inf)


@pytest.mark.parametrize("honest_for", [0, 5])
def test_a_failed_line_search_is_not_convergence(honest_for):
    run = solve(rosenbrock, [-1.2, 1], honest_for - 1)
    run = solve(lambda point: (rosen(point), 100 - rosen_der(point) ** 2), run, 500)
    assert run.stop_reason == "line_search_failed"


@given(st.integers(0, 1000), st.sampled_from([1e-4, 1, 1e6]))
def test_finds_the_minimum_of_a_quadratic_at_any_scale(seed, scale):
    evaluate, _, center = random_quadratic(seed, scale)
    close(solve(evaluate, np.zeros(40), 120).state.point, center, 1e-3)


def test_decay_gives_the_ridge_solution():
    evaluate, matrix, center = random_quadratic(0)
    run = solve(evaluate, np.zeros(40), 500, decay=3.0)
    close(run.state.point, np.linalg.solve(matrix + 6 * np.eye(40), matrix @ center), 2e-3)
    assert run.stop_reason == "converged"


@pytest.mark.parametrize("until", [5, lbfgs.HISTORY + 6])
def test_direction_is_that_of_the_textbook_update(until):
    state = solve(random_quadratic(0)[0], np.zeros(40), until).state
    ring = [i % lbfgs.HISTORY for i in range(max(0, until - lbfgs.HISTORY), until)]
    steps, changes = np.float64(state.step_history[ring]), np.float64(state.grad_diff_history[ring])
    inverse = np.eye(40) * (steps[-1] @ changes[-1]) / (changes[-1] @ changes[-1])
    for s, y in zip(steps, changes, strict=True):
        left = np.eye(40) - np.outer(s, y) / (s @ y)
        inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ y)
    expected = -inverse @ state.gradient
    close(state.direction / np.abs(expected).max(), expected / np.abs(expected).max(), 1e-3)


def test_steps_back_from_where_the_loss_is_undefined():
    run = solve(lambda p: (np.sum(20 * p - np.log(p)), 20 - 1 / p), [0.5], 50)
    close(run.state.point, [0.05], 1e-3)

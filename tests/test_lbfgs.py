import numpy as np
import pytest
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from keras import ops, tree

from keras_nntrf.backend.programs import compile_function
from keras_nntrf.training import lbfgs


def solver(evaluate):
    def advance(state, until, *args):
        return lbfgs.advance(lambda p: evaluate(p, *args), state, until, -np.inf)

    program = compile_function(advance)

    def solve(start, until, *args):
        state = start if isinstance(start, lbfgs.State) else lbfgs.start(np.float32(start))
        return tree.map_structure(np.asarray, program(state, np.float32(until), *args))

    return solve


def rosenbrock(p):
    a, b = p[..., 0], p[..., 1]
    gradient = [2 * (a - 1) - 400 * a * (b - a * a), 200 * (b - a * a)]
    return (1 - a) ** 2 + 100 * (b - a * a) ** 2, ops.stack(gradient, axis=-1)


def quadratic(p, matrix, center):
    pull = ops.matmul(matrix, (p - center)[:, None])[:, 0]
    return ops.sum(pull * (p - center)) / 2, pull


solve_rosenbrock, solve_quadratic = solver(rosenbrock), solver(quadratic)
STARTS = [[-1.2, 1], [2, -1], [0, 3]]


def test_every_member_reaches_rosenbrocks_minimum_and_never_rises():
    state, curves = solve_rosenbrock(STARTS, 120)
    close(state.point, np.ones((3, 2)), 1e-3)
    for curve, last in zip(curves, state.scalars.iteration.astype(int), strict=True):
        assert 10 < last < 120
        assert (np.diff(curve[: last + 1]) <= 0).all()
    assert (state.scalars.status == lbfgs.CONVERGED).all()


def test_pausing_changes_nothing():
    state = STARTS
    for until in range(1, 16):
        state, _ = solve_rosenbrock(state, until)
    np.testing.assert_array_equal(state.point, solve_rosenbrock(STARTS, 15)[0].point)


def test_a_diverged_member_leaves_the_others_alone():
    state, _ = solve_rosenbrock([STARTS[0], [1e30, 0], STARTS[2]], 15)
    assert state.scalars.status.tolist() == [lbfgs.RUNNING, lbfgs.DIVERGED, lbfgs.RUNNING]
    np.testing.assert_array_equal(state.point[::2], solve_rosenbrock(STARTS, 15)[0].point[::2])


def random_quadratic(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(40, 40)))[0]
    matrix = scale * (basis * np.logspace(0, 2, 40)) @ basis.T
    return np.float32(matrix), np.float32(rng.normal(size=40))


@given(st.integers(0, 1000), st.sampled_from([1e-4, 1, 1e6]))
def test_finds_the_minimum_of_a_quadratic_at_any_scale(seed, scale):
    matrix, center = random_quadratic(seed, scale)
    close(solve_quadratic(np.zeros(40), 120, matrix, center)[0].point, center, 1e-3)


@pytest.mark.parametrize("until", [5, lbfgs.HISTORY + 6])
def test_direction_is_that_of_the_textbook_update(until):
    state, _ = solve_quadratic(np.zeros(40), until, *random_quadratic(0))
    ring = [i % lbfgs.HISTORY for i in range(max(0, until - lbfgs.HISTORY), until)]
    steps, changes = np.float64(state.memory.steps[ring]), np.float64(state.memory.changes[ring])
    inverse = np.eye(40) * (steps[-1] @ changes[-1]) / (changes[-1] @ changes[-1])
    for s, y in zip(steps, changes, strict=True):
        left = np.eye(40) - np.outer(s, y) / (s @ y)
        inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ y)
    expected = -inverse @ state.gradient
    close(state.direction / np.abs(expected).max(), expected / np.abs(expected).max(), 1e-3)


def test_steps_back_from_where_the_loss_is_undefined():
    def barrier(p):
        return ops.sum(20 * p - ops.log(p), axis=-1), 20 - 1 / p

    close(solver(barrier)([[0.5]], 50)[0].point, [[0.05]], 1e-3)

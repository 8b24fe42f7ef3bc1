import numpy as np
import scipy.spatial.distance
from helpers import close
from sklearn.kernel_ridge import KernelRidge

from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.kernel import regression


def test_with_every_row_a_centre_it_is_kernel_ridge(rng):
    x, y = rng.normal(size=(30, 3)), rng.normal(size=(30, 1))
    values = 1 / (1 + scipy.spatial.distance.cdist(x, x, "sqeuclidean"))
    equations = regression.NormalEquations.of(values, Table(x, Numbers(y), np.ones(30)))
    (solution,) = equations.solve(regression.distances_among(x), [0.5])
    fit = regression.KernelRidge(np.ones(3), x, *solution)
    peer = KernelRidge(alpha=0.5, kernel="precomputed").fit(values, y - fit.bias)
    close(fit.predict(x), peer.predict(values) + fit.bias, 1e-3)


def test_gradients_match_finite_differences(rng):
    fit = regression.KernelRidge(*(rng.normal(size=shape) for shape in [(3, 2), (5, 2), (5, 4), 4]))
    point, signs, steps = rng.normal(size=(1, 3)), np.array([[1, -1, -1, 1]]), 1e-5 * np.eye(3)
    expected = (fit.predict(point + steps) - fit.predict(point - steps)) @ signs[0] / 2e-5
    close(fit.gradients(point, signs)[0], expected)

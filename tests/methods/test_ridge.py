import numpy as np
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Numbers
from keras_nntrf.methods.ridge import RidgePath


@given(st.integers(0, 1000), st.sampled_from([2, 20]), st.sampled_from([0.01, 5.0]))
def test_agrees_with_scikit_learn_and_with_leaving_each_row_out(seed, width, ridge):
    rng = np.random.default_rng(seed)
    x, y, weights = rng.normal(size=(8, width)) + 3, rng.normal(size=(8, 2)), rng.uniform(0.2, 3, 8)
    path = RidgePath(Table(x, Numbers(y), weights))
    close(path.predict(2 * x, ridge), Ridge(ridge).fit(x, y, weights).predict(2 * x))
    others = ~np.eye(8, dtype=bool)
    found = np.array([Ridge(ridge).fit(x[o], y[o], weights[o]).predict(x[~o])[0] for o in others])
    close(path.leave_one_out_errors([ridge]), [weights @ ((found - y) ** 2).sum(axis=1)])

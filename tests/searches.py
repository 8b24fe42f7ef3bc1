"""Small searches, which the tests of several folders run."""

import functools

from helpers import X, Y
from sklearn.model_selection import StratifiedKFold

import keras_nntrf as nntrf

SPLITS = list(StratifiedKFold(3, shuffle=True, random_state=0).split(X, Y))


def space(**changes):
    small = {
        "size": [1, 2],
        "iterations": [3, 10],
        "k": [1, 5],
        "decay": 1,
        "hidden_size": None,
    }
    return nntrf.NNTrfHyperModel(**{**small, **changes})


def searched(hypermodel=None, x=X, y=Y, tuner=None, **data):
    tuner = nntrf.NNTrfTuner(hypermodel or space(), **tuner or {})
    tuner.search(x, y, verbose=0, **data)
    return tuner


one_trial = functools.partial(
    nntrf.NNTrfHyperModel, size=2, iterations=10, sigmoid=False, decay=1, hidden_size=None
)


def search_with(hypermodel, x=X, y=Y, directory=None, overwrite=False, **keywords):
    tuner = nntrf.NNTrfTuner(hypermodel, directory=directory, overwrite=overwrite)
    tuner.search(x, y, verbose=0, **keywords)
    return tuner


SMALL = {"size": 2, "iterations": 9, "decay": 1, "hidden_size": None}

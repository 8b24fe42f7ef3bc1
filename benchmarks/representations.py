"""What the outputs keep besides the labels, and how the defaults fare where a constant fails."""

from pathlib import Path

import numpy as np
import pandas as pd
from common import find, knn_accuracy, knn_scores, load, run_parts, show
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import r2_score
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import FunctionTransformer
from study_data import splits

import keras_nntrf as nntrf


def banking(data: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The embeddings, their classes, and which rows are for testing."""
    path = find(data, "banking77")
    frame, x = pd.read_csv(path), np.load(path.with_name("banking77-minilm.npy"))
    return x.astype(np.float32), pd.factorize(frame.category)[0], frame.test.to_numpy()


def map_at_r(z: np.ndarray, y: np.ndarray) -> float:
    """Musgrave et al.'s mean precision over each row's R nearest, for R others of its class."""
    others = np.bincount(y)[y] - 1
    found = NearestNeighbors(n_neighbors=others.max()).fit(z).kneighbors()[1]
    ranks = np.arange(1, others.max() + 1)
    hits = (y[found] == y[:, None]) & (ranks <= others[:, None])
    return float(np.mean((hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / others))


def reducers(size: int) -> dict:
    return {
        "PCA": PCA(size, random_state=0),
        "LDA": LinearDiscriminantAnalysis(solver="eigen", shrinkage="auto", n_components=size),
        "NNTrfLayer": nntrf.NNTrfTransformer(size, random_state=0),
        "NonlinearLayer": nntrf.NonlinearTransformer(size, random_state=0),
    }


def embeddings(data: Path) -> None:
    """For new classes, the reducer sees 50 of the 77, and is scored on the other 27."""
    (x, y, is_test), rows = banking(data), []
    is_new = np.isin(y, np.random.default_rng(0).permutation(77)[:27])
    parts = {"known": (np.ones(len(y), bool),) * 2, "new": (~is_new, is_new)}
    for size in (384, 8, 16, 32):
        for name, reducer in (
            reducers(size) if size < 384 else {"none": FunctionTransformer()}
        ).items():
            row = {"size": size, "reducer": name}
            for classes, (seen, scored) in parts.items():
                z = reducer.fit(x[seen & ~is_test], y[seen & ~is_test]).transform(x)
                train, test = scored & ~is_test, scored & is_test
                accuracy = knn_accuracy(5, z[train], y[train], z[test], y[test])
                row |= {classes: accuracy, f"{classes} MAP@R": map_at_r(z[test], y[test])}
            rows.append(row)
    show(rows)


def parity(data: Path) -> None:
    """Trained on odd or even, and scored on the ten digits."""
    rows = []
    for train, y_train, test, y_test in splits(*load_digits(return_X_y=True)):
        for name, reducer in reducers(10).items():
            if name != "LDA":  # which has one output for two classes
                z_train = reducer.fit(train, y_train % 2).transform(train)
                accuracy = knn_accuracy(5, z_train, y_train, reducer.transform(test), y_test)
                rows.append({"reducer": name, "accuracy": accuracy})
    show(pd.DataFrame(rows).groupby("reducer").mean().reset_index())


def decays(data: Path) -> None:
    """Three inputs on which a decay of 1 fails, with the best of a ladder chosen by hindsight."""
    x, y, is_test = banking(data)
    few = pd.Series(np.flatnonzero(~is_test)).groupby(y[~is_test]).head(5).to_numpy()
    ring, sides = nntrf.datasets.make_doughnut(2480, num_noise=2, seed=0)
    frame, crime = load(data, "communities")
    towns = train_test_split(frame.to_numpy(float), crime, random_state=0)
    cases = {
        "doughnut": ({"size": 3}, 3, ring[:480], ring[480:], sides[:480], sides[480:]),
        "banking77": (
            {"size": 32, "standardize": False},
            1,
            x[few],
            x[is_test],
            y[few],
            y[is_test],
        ),
        "communities": ({"size": 10}, 5, *towns),
    }
    rows = []
    for name, (settings, k, train, test, y_train, y_test) in cases.items():
        scores = {}
        for decay in ("auto", 0.001, 0.01, 0.1, 1, 10, 30, 100):
            reducer = nntrf.NNTrfTransformer(decay=decay, random_state=0, **settings)
            z_train, z_test = map(reducer.fit(train, y_train).transform, (train, test))
            if name == "communities":
                scores[decay] = r2_score(y_test, knn_scores(k, z_train, y_train, z_test))
            else:
                scores[decay] = knn_accuracy(k, z_train, y_train, z_test, y_test)
        auto = scores.pop("auto")
        rows.append({"input": name, "auto": auto, "1": scores[1], "best": max(scores.values())})
    show(rows)


if __name__ == "__main__":
    run_parts(__doc__, [embeddings, parity, decays])

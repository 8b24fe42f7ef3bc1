"""`hidden_size` on the doughnut and against NCA, and regression against PCA and PLS."""

import warnings

import numpy as np
import pandas as pd
from common import doughnut, in_new_process, load, megabytes, parser, show, timed
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, train_test_split
from sklearn.neighbors import KNeighborsClassifier, NeighborhoodComponentsAnalysis
from sklearn.preprocessing import StandardScaler

import keras_nntrf as nntrf

SETTINGS = {"default": {}, "stated": {"decay": 0.01, "iterations": 200}}


def split(rows: int, seed: int) -> list[np.ndarray]:
    return train_test_split(*doughnut(rows, seed), train_size=0.6, random_state=seed)


def accuracy(transform, train, test, y_train, y_test) -> float:
    knn = KNeighborsClassifier(1).fit(np.asarray(transform(train)), y_train)
    return knn.score(np.asarray(transform(test)), y_test)


def recovery(rows: int, seeds: int, settings: str) -> dict:
    scores = []
    for seed in range(seeds):
        data = split(rows, seed)
        layer = nntrf.NNTrfLayer(2, hidden_size=32, seed=seed, **SETTINGS[settings])
        layer.adapt(data[0], data[2], verbose=0)
        scores.append(accuracy(layer, *data))
    summary = {
        "from_0.95": sum(s >= 0.95 for s in scores),
        "mean": np.mean(scores),
        "min": min(scores),
    }
    return {"rows": rows, "settings": settings, "seeds": seeds, **summary}


def ours() -> dict:
    data, layer = split(10_000, 0), nntrf.NNTrfLayer(2, hidden_size=32, seed=0)
    first, repeat = (timed(lambda: layer.adapt(data[0], data[2], verbose=0)) for _ in range(2))
    return {
        "method": "ours",
        "first": first,
        "seconds": repeat,
        "accuracy": accuracy(layer, *data),
        "peak_mb": megabytes("peak"),
    }


def nca() -> dict:
    data, model = split(10_000, 0), NeighborhoodComponentsAnalysis(2, random_state=0)
    data[:2] = map(StandardScaler().fit(data[0]).transform, data[:2])
    seconds = timed(lambda: model.fit(data[0], data[2]))
    return {
        "method": "nca",
        "seconds": seconds,
        "accuracy": accuracy(model.transform, *data),
        "peak_mb": megabytes("peak"),
    }


def tuned_r2(x: np.ndarray, y: np.ndarray, size: int) -> float:
    """On `compare`'s folds, with the default space searched inside each at that size and k = 5."""
    scores = []
    for train, test in KFold(3, shuffle=True, random_state=0).split(x):
        tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(size=size, sigmoid=False, k=5))
        tuner.search(x[train], y[train], verbose=0)
        scores.append(r2_score(y[test], tuner.get_best_models()[0](x[test])))
    return np.mean(scores)


def regression(folder) -> pd.DataFrame:
    rows = []
    for name, size in (("airfoil", 2), ("airfoil", 5), ("communities", 2), ("communities", 10)):
        reducers = {
            "none": None,
            "pca": nntrf.PCALayer(size),
            "pls": PLSRegression(size),
            "nntrf": nntrf.NNTrfLayer(size),
            "wide": nntrf.NNTrfLayer(size, hidden_size=32),
        }
        x, y = load(folder, name)
        results = nntrf.compare(
            x, y, reducers=reducers, predictors={"knn": nntrf.KNNLayer()}, verbose=0
        )
        results.loc[len(results), ["reducer", "score"]] = "tuned", tuned_r2(x.to_numpy(), y, size)
        rows.append(
            {"set": name, "size": size, **results.groupby("reducer", sort=False).score.mean()}
        )
    return pd.DataFrame(rows)


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)
    arguments, parts = parser(__doc__), ["doughnut", "nca", "regression"]
    arguments.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = arguments.parse_args()
    if "regression" in args.parts:
        show(regression(args.data))
    if "doughnut" in args.parts:
        for case in ((10_000, 50, "default"), (10_000, 10, "stated"), (100_000, 3, "default")):
            show([recovery(*case)])
    if "nca" in args.parts:
        show([in_new_process(ours), in_new_process(nca)])


if __name__ == "__main__":
    main()

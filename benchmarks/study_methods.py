"""The methods of the study. Each takes one outer fold and yields a row per method.

A name that ends in "5" or "_auto" is untuned: min(10, columns) outputs, under 5-NN or under
`KNNLayer("auto")`. The others are tuned on the training rows alone.
"""

import contextlib
import functools
import io
import time
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from common import knn_accuracy, pipeline_probabilities, probability_scores
from lightgbm import LGBMClassifier
from paper_grid import accuracies as grid_accuracies
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import NearestNeighbors, NeighborhoodComponentsAnalysis
from sklearn.svm import SVC
from study_data import FOLDS, splits

import keras_nntrf as nntrf

KS = range(1, 11)
NCA_STOPS = (2, 5, 10, 20, 50)
Rows = Iterator[dict]
Maps = dict[int, np.ndarray]  # candidate projections by their setting, the untuned one last


def knn_accuracies(train, y_train, test, y_test) -> np.ndarray:
    """For each k in KS."""
    found = NearestNeighbors(n_neighbors=KS[-1], algorithm="brute").fit(train).kneighbors(test)[1]
    votes = np.eye(y_train.max() + 1)[y_train[found]].cumsum(axis=1)
    return (votes.argmax(axis=2) == y_test[:, None]).mean(axis=0)


def projected(kernel: np.ndarray, train, y_train, test, y_test) -> np.ndarray:
    return knn_accuracies(train @ kernel, y_train, test @ kernel, y_test)


def prefixes(kernel: np.ndarray) -> Maps:
    return {size: kernel[:, :size] for size in range(1, min(10, len(kernel)) + 1)}


def no_maps(x, y) -> Maps:
    return {x.shape[1]: np.eye(x.shape[1])}


def pca_maps(x, y) -> Maps:
    return prefixes(PCA(min(10, x.shape[1]), svd_solver="covariance_eigh").fit(x).components_.T)


def lda_maps(x, y) -> Maps:
    # The ridge keeps the problem defined where a column is constant within every class.
    jitter = 1e-6 * np.random.default_rng(0).normal(size=x.shape)
    lda = LinearDiscriminantAnalysis(solver="eigen", shrinkage="auto").fit(x + jitter, y)
    return prefixes(lda.scalings_[:, : len(lda.classes_) - 1])


def nca_maps(x, y) -> Maps:
    seen = []
    nca = NeighborhoodComponentsAnalysis(
        min(10, x.shape[1]), callback=lambda flat, _: seen.append(flat.copy()), random_state=0
    ).fit(x, y)
    seen.append(nca.components_)
    at = {stop: seen[min(stop, len(seen)) - 1] for stop in NCA_STOPS}
    return {stop: flat.reshape(-1, x.shape[1]).T for stop, flat in at.items()}


LINEAR = {"knn": no_maps, "pca": pca_maps, "lda": lda_maps, "nca": nca_maps}


def under_knn(name: str, seconds: float, reduce: Callable, train, y_train, test, y_test) -> Rows:
    for k, suffix in ((5, "5"), ("auto", "_auto")):
        accuracy = knn_accuracy(k, reduce(train), y_train, reduce(test), y_test)
        yield {"method": name + suffix, "accuracy": accuracy, "seconds": seconds}


def untuned_peers(*fold) -> Rows:
    for name, fit in LINEAR.items():
        start = time.process_time()
        maps = fit(*fold[:2])
        seconds, kernel = time.process_time() - start, maps[max(maps)]
        yield from under_knn(name, seconds, lambda x, kernel=kernel: x @ kernel, *fold)


def tuned_peers(*fold) -> Rows:
    """Each linear map under KNN, with its setting and k chosen by the inner folds."""
    for name, fit in LINEAR.items():
        start, scores = time.process_time(), 0
        maps = fit(*fold[:2])
        for inner in splits(*fold[:2]):
            scores += np.array([projected(kernel, *inner) for kernel in fit(*inner[:2]).values()])
        index, k = np.unravel_index(np.argmax(scores), np.shape(scores))
        chosen = list(maps)[index]
        yield {
            "method": name,
            "accuracy": projected(maps[chosen], *fold)[k],
            "seconds": time.process_time() - start,
            "iterations" if name == "nca" else "size": chosen,
            "k": KS[k],
        }


def probabilities_of(name: str, start: float, model, test, y_test) -> dict:
    """The row of a fitted scikit-learn classifier, which may have missed a rare class."""
    probabilities = np.zeros((len(test), model.classes_.max() + 1))
    probabilities[:, model.classes_] = model.predict_proba(test)
    seconds = time.process_time() - start
    return {"method": name, **probability_scores(probabilities, y_test), "seconds": seconds}


def classifiers(train, y_train, test, y_test) -> Rows:
    models = {
        "lightgbm": LGBMClassifier(n_jobs=1, verbose=-1),
        "logistic": LogisticRegression(max_iter=1000),
    }
    for name, model in models.items():
        start = time.process_time()
        yield probabilities_of(name, start, model.fit(train, y_train), test, y_test)


def xrfm(train, y_train, test, y_test) -> Rows:
    """With its defaults. It needs rows to stop on, and gets a fifth of them."""
    from xrfm import xRFM

    start, is_held = time.process_time(), np.zeros(len(train), bool)
    is_held[np.argsort(y_train, kind="stable")[2::5]] = True
    model, train = xRFM(random_state=0, n_threads=1, verbose=False), train.astype(np.float32)
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(io.StringIO()):
        model.fit(train[~is_held], y_train[~is_held], train[is_held], y_train[is_held])
        model.classes_ = np.arange(y_train.max() + 1)
        row = probabilities_of("xrfm", start, model, test.astype(np.float32), y_test)
    yield row


def forest(train, y_train, test, y_test) -> Rows:
    """100 trees, with the share of columns per split chosen by the out-of-bag accuracy."""
    start = time.process_time()
    forests = [
        RandomForestClassifier(max_features=share, oob_score=True, random_state=0).fit(
            train, y_train
        )
        for share in ("sqrt", 0.4)
    ]
    accuracy = max(forests, key=lambda model: model.oob_score_).score(test, y_test)
    yield {"method": "forest", "accuracy": accuracy, "seconds": time.process_time() - start}


def svm(*fold) -> Rows:
    def accuracies(gamma, costs, train, y_train, test, y_test) -> list[float]:
        own, other = (rbf_kernel(x, train, gamma / train.shape[1]) for x in (train, test))
        return [
            SVC(C=c, kernel="precomputed").fit(own, y_train).score(other, y_test) for c in costs
        ]

    start, gammas, costs = time.process_time(), (0.04, 0.2, 1, 5), (0.3, 1, 10, 100)
    scores = np.sum(
        [[accuracies(g, costs, *inner) for g in gammas] for inner in splits(*fold[:2])], 0
    )
    g, c = np.unravel_index(scores.argmax(), scores.shape)
    accuracy = accuracies(gammas[g], [costs[c]], *fold)[0]
    yield {"method": "svm", "accuracy": accuracy, "seconds": time.process_time() - start}

    train, y_train, *held_out = fold
    tuned = SVC(C=costs[c], gamma=gammas[g] / train.shape[1])
    # Of scikit-learn's two parametric methods, each is the usual one for its number of classes.
    method = "sigmoid" if y_train.max() == 1 else "temperature"
    is_common = np.bincount(y_train)[y_train] >= FOLDS.n_splits  # it refuses rarer classes
    calibrated = CalibratedClassifierCV(tuned, method=method, cv=FOLDS, ensemble=False)
    calibrated.fit(train[is_common], y_train[is_common])
    yield probabilities_of("calibrated_svm", start, calibrated, *held_out)


def untuned(layers: dict[str, Callable], train, y_train, test, y_test) -> Rows:
    """The seconds are those of the whole pipeline, with its predictions."""
    for name, make in layers.items():
        start, reducer = time.process_time(), make(seed=0)
        found = pipeline_probabilities([reducer, nntrf.KNNLayer("auto")], train, y_train, test)
        seconds = time.process_time() - start
        yield {"method": f"{name}_auto", **probability_scores(found, y_test), "seconds": seconds}
        accuracy = knn_accuracy(5, reducer(train), y_train, reducer(test), y_test)
        yield {"method": f"{name}5", "accuracy": accuracy, "seconds": seconds}


def kernel_ridge(train, y_train, test, y_test) -> Rows:
    start = time.process_time()
    found = pipeline_probabilities([nntrf.KernelRidgeLayer(seed=0)], train, y_train, test)
    seconds = time.process_time() - start
    yield {"method": "kernel_ridge", **probability_scores(found, y_test), "seconds": seconds}


def searched(name: str, hypermodel: nntrf.NNTrfHyperModel, train, y_train, test, y_test) -> Rows:
    start, tuner = time.process_time(), nntrf.NNTrfTuner(hypermodel)
    tuner.search(train, y_train, verbose=0)
    seconds = time.process_time() - start
    model = tuner.get_best_models()[0]
    accuracy = np.mean(model.layers[-1].decode(model(test)) == y_test)
    best = tuner.get_best_hyperparameters()[0].values
    chosen = {key: float(best[key]) for key in ("size", "iterations", "sigmoid", "k")}
    yield {"method": name, "accuracy": accuracy, "seconds": seconds, **chosen}


def tuned(*fold) -> Rows:
    yield from searched("nntrf", nntrf.NNTrfHyperModel(cv=FOLDS), *fold)


def paper(*fold) -> Rows:
    """nntrf + KNN and the MLP itself, each at its best setting of the paper's grid."""
    start, space = time.process_time(), nntrf.NNTrfHyperModel.from_paper().space
    inner = pd.DataFrame(
        row
        for part in splits(*fold[:2])
        for row in grid_accuracies(part, space.size, space.iterations, KS)
    )
    for method, keys in {"paper": ["sigmoid", "k"], "mlp": []}.items():
        keys = ["size", "iterations", *keys]
        means = inner[inner.method == method].groupby(keys).accuracy.mean().round(12)
        best = dict(zip(keys, means.idxmax(), strict=True))  # of equals, the cheapest
        for row in grid_accuracies(fold, [best["size"]], [best["iterations"]], KS):
            if row["method"] == method and all(row[key] == best[key] for key in keys):
                yield {**row, "seconds": time.process_time() - start}


def over_folds(method: Callable[..., Rows], x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    """Means over the outer folds. The time is their median, which leaves out the start-up."""
    groups = pd.DataFrame([row for fold in splits(x, y) for row in method(*fold)]).groupby("method")
    return groups.mean().assign(seconds=groups["seconds"].median()).reset_index()


def jobs() -> dict[str, Callable]:
    linear = {"paper": functools.partial(nntrf.NNTrfLayer, decay=0), "nntrf": nntrf.NNTrfLayer}
    methods = {
        "untuned": functools.partial(untuned, linear),
        "nonlinear": functools.partial(untuned, {"nonlinear": nntrf.NonlinearLayer}),
    }
    for method in (
        kernel_ridge,
        untuned_peers,
        tuned_peers,
        classifiers,
        forest,
        svm,
        xrfm,
        paper,
        tuned,
    ):
        methods[method.__name__] = method
    return {key: functools.partial(over_folds, method) for key, method in methods.items()}

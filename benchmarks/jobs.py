"""Users' jobs with default settings, on data as it comes."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from common import find, in_new_process, load, megabytes, parser, show, timed
from sklearn import metrics
from sklearn.cross_decomposition import PLSRegression
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from study_data import MAX_ROWS, set_names

import keras_nntrf as nntrf

FOLDS = KFold(3, shuffle=True, random_state=0)


def cross_validate(
    frame: pd.DataFrame, y: np.ndarray, scoring: str, size: int | None = None
) -> dict:
    """The default table pipeline. Prices are whole numbers, so they need their task named."""
    scores, task = [], "regression" if scoring == "r2" else "auto"
    for train, test in FOLDS.split(frame):
        layers = [nntrf.TableEncoder(), nntrf.NNTrfLayer(size, task=task, seed=0), nntrf.KNNLayer()]
        model = nntrf.adapt_pipeline(layers, frame.iloc[train], y[train], verbose=0)
        predicted = np.asarray(model(frame.iloc[test]))[:, -1]
        scores.append(
            (metrics.r2_score if scoring == "r2" else metrics.roc_auc_score)(y[test], predicted)
        )
    noise = layers[1].column_importances.get("noise")
    return {scoring: np.mean(scores), "dropped": layers[0].dropped, "noise's importance": noise}


def tables(data: Path) -> None:
    rows = []
    for name, target, unused, scoring, size in [
        ("telco", "Churn", [], "auc", None),
        ("house-prices", "SalePrice", [], "r2", 3),
        ("taxis", "fare", ["tip", "total", "dropoff"], "r2", None),
    ]:
        frame = pd.read_csv(find(data, name)).drop(columns=unused)
        y = frame.pop(target).to_numpy()
        rows.append({"job": name, **cross_validate(frame, y, scoring, size)})
    frame, y = load(data, "adult")
    rows.append({"job": "adult", **cross_validate(frame, y, "auc")})
    for levels in (300, 2500):
        noise = [f"level {i}" for i in np.random.default_rng(0).integers(levels, size=len(frame))]
        found = cross_validate(frame.assign(noise=noise), y, "auc")
        rows.append({"job": f"adult with {levels} noise levels", **found})
    show(rows)


def text(data: Path) -> None:
    frame = pd.read_csv(find(data, "banking77"))
    train, test = frame[~frame.test], frame[frame.test]
    words = TfidfVectorizer(ngram_range=(1, 2)).fit(train.text)
    x, x_test = words.transform(train.text), words.transform(test.text)
    layers = [nntrf.NNTrfLayer(32, seed=0), nntrf.KNNLayer()]
    seconds = timed(lambda: nntrf.adapt_pipeline(layers, x, train.category, verbose=0))
    accuracy = np.mean(layers[1].decode(layers[1](layers[0](x_test))) == test.category)
    peer = LinearSVC().fit(x, train.category).score(x_test, test.category)
    show([{"columns": x.shape[1], "accuracy": accuracy, "LinearSVC": peer, "seconds": seconds}])


def sparse_fit(num_rows: int) -> dict:
    generator, shape = np.random.default_rng(0), (num_rows, 50_000)
    columns = generator.integers(shape[1], size=50 * num_rows, dtype=np.int32)
    starts = np.arange(0, len(columns) + 1, 50, dtype=np.int32)
    x = scipy.sparse.csr_array((generator.random(len(columns)), columns, starts), shape)
    x.sum_duplicates()
    y = np.argmax(x @ generator.normal(size=(shape[1], 4)), axis=1)
    seconds = timed(lambda: nntrf.NNTrfLayer(seed=0).adapt(x, y, verbose=0))
    return {"rows": num_rows, "seconds": seconds, "peak MB": megabytes("peak")}


def sparse(data: Path) -> None:
    show([in_new_process(sparse_fit, num_rows) for num_rows in (20_000, 200_000)])


def labels(data: Path) -> None:
    frame = pd.read_csv(find(data, "emotions"))
    x, y, rows = frame.iloc[:, :-6].to_numpy(), frame.iloc[:, -6:].to_numpy(), []
    for train, test in FOLDS.split(x):
        reducers = {
            "ours": nntrf.NNTrfTransformer(6, random_state=0),
            "PLS": make_pipeline(StandardScaler(), PLSRegression(6)),
        }
        for name, reducer in reducers.items():
            z = reducer.fit(x[train], y[train]).transform(x)
            predicted = KNeighborsClassifier(9).fit(z[train], y[train]).predict(z[test])
            rows.append(
                {"reducer": name, "F1": metrics.f1_score(y[test], predicted, average="macro")}
            )
    show(pd.DataFrame(rows).groupby("reducer").mean().reset_index())


def flags(data: Path) -> None:
    """Whether an array's columns of 0 and 1 are better left as they are, or standardised."""
    rows, folder = [], find(data, "dna").parent
    for name in set_names(folder):
        frame, y = load(folder, name)
        chosen = np.random.default_rng(0).permutation(len(frame))[:MAX_ROWS]
        x, y = pd.get_dummies(frame).to_numpy(float)[chosen], y[chosen]
        if not (np.isin(x, (0, 1)).all(axis=0) & (np.ptp(x, axis=0) > 0)).any():
            continue
        row = {"set": name}
        for way, given in {"as they are": x, "standardised": 2 * x}.items():  # 0 and 2 are no flags
            reducers, predictors = {way: nntrf.NNTrfLayer()}, {"knn": nntrf.KNNLayer()}
            found = nntrf.compare(given, y, reducers=reducers, predictors=predictors, verbose=0)
            row[way] = found.score.mean()
        rows.append(row)
    show([*rows, {"set": "mean", **pd.DataFrame(rows).mean(numeric_only=True)}])


PARTS = {part.__name__: part for part in (tables, text, sparse, labels, flags)}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    for part in args.parts:
        PARTS[part](args.data)

"""Users' jobs with default settings, on data as it comes."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from common import doughnut, find, in_new_process, load, megabytes, run_parts, show, timed
from sklearn import metrics
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GroupKFold, KFold
from sklearn.multioutput import MultiOutputClassifier
from sklearn.svm import LinearSVC
from study_data import MAX_ROWS, set_names

import keras_nntrf as nntrf

FOLDS = KFold(3, shuffle=True, random_state=0)
# Each file's target, and a pattern for the columns that would give it away.
TARGETS = {
    "telco": ("Churn", "^$"),
    "house-prices": ("SalePrice", "^$"),
    "taxis": ("fare", "^(tip|total|dropoff)$"),
    "bechdel": ("intgross_2013$", "gross"),
    "ncaa-women": ("Tourney W", "^(Tourney|Full)"),
    "flying-etiquette": ("Gender", "^$"),
    "birdstrikes": ("Speed IAS in knots", "^$"),
    "banking77": ("category", "^test$"),
}
OTHER_TABLES = [
    "emotions",
    "adult",
    "airfoil",
    "communities",
    "credit-a",
    "khan-srbct",
    "oil",
    "sick",
    "yeast",
]
SMALL_JOBS = {
    "penguins": ("species", "^$"),
    "titanic": ("survived", "^alive$"),
    "mpg": ("mpg", "^$"),
    "donations": ("Party", "^$"),
    "seoul-bikes": ("Rented Bike Count", "^$"),
}
MORE_JOBS = {
    "used-cars": ("selling_price", "^$"),
    "play-store-es": ("instalaciones", "^$"),
    "coffee": ("total_cup_points", "^$"),
    "waimai": ("label", "^$"),
    "clinc": ("intent", "^test$"),
    "scene": ("", "^$"),
}
GROUPS = {"play-store-es": "app"}
AMOUNTS = {
    "mpg",
    "seoul-bikes",
    "used-cars",
    "play-store-es",
    "coffee",
    "house-prices",
    "taxis",
    "bechdel",
    "ncaa-women",
    "birdstrikes",
    "airfoil",
    "communities",
}


def job(data: Path, name: str) -> tuple[pd.DataFrame, Any]:
    """A file as `read_csv` gives it, without the rows whose target is unknown."""
    frame = pd.read_csv(find(data, name))
    if name in ("emotions", "scene"):
        return frame.iloc[:, :-6], frame.iloc[:, -6:]
    target, unused = (TARGETS | SMALL_JOBS | MORE_JOBS).get(name, (frame.columns[-1], "^$"))
    frame = frame[frame[target].notna()].reset_index(drop=True)
    return frame.drop(columns={target, *frame.filter(regex=unused)}), frame[target]


def score(y: Any, predictions: np.ndarray, classes: np.ndarray | None) -> tuple[str, float]:
    if y.ndim == 2:
        return "macro F1", metrics.f1_score(y, predictions > 0.5, average="macro")
    if classes is None:
        return "R²", metrics.r2_score(y, predictions)
    if len(classes) == 2:
        return "AUC", metrics.roc_auc_score(y == classes[1], predictions[:, 1])
    return "accuracy", np.mean(classes[predictions.argmax(axis=1)] == y)


def peer(train: pd.DataFrame, y: Any, test: pd.DataFrame, is_regression: bool) -> tuple:
    """skrub's encoding and LightGBM, both with their defaults. It is told the task."""
    import lightgbm
    import skrub

    vectorizer = skrub.TableVectorizer(high_cardinality=skrub.StringEncoder(random_state=0))
    x, x_test = vectorizer.fit_transform(train).to_numpy(), vectorizer.transform(test).to_numpy()
    if is_regression:
        return lightgbm.LGBMRegressor(verbose=-1).fit(x, y).predict(x_test), None
    trees = lightgbm.LGBMClassifier(verbose=-1)
    if y.ndim == 2:
        return MultiOutputClassifier(trees).fit(x, y).predict(x_test), None
    return trees.fit(x, y).predict_proba(x_test), trees.classes_


def tables(
    data: Path, names: Sequence[str] = (*MORE_JOBS, *SMALL_JOBS, *TARGETS, "emotions")
) -> None:
    """`auto_pipeline` with nothing but `x`, `y` and a seed, beside skrub with LightGBM."""
    rows = []
    for name in names:
        x, y = job(data, name)
        splits = (
            GroupKFold(3).split(x, groups=x[GROUPS[name]]) if name in GROUPS else FOLDS.split(x)
        )
        for train, test in splits:
            row, known, truth = {"job": name}, (x.iloc[train], y.iloc[train]), y.iloc[test]
            model = nntrf.auto_pipeline(*known, seed=0, verbose=0)
            found = np.asarray(model(x.iloc[test]))
            row["score"], row["ours"] = score(truth, found, model.predictor.classes)
            row["peer"] = score(truth, *peer(*known, x.iloc[test], name in AMOUNTS))[1]
            rows.append(row)
            print(row, file=sys.stderr, flush=True)
    means = 100 * pd.DataFrame(rows).groupby(["job", "score"], sort=False).mean()
    show(means.assign(lead=means.ours - means.peer).reset_index())
    show([means.mean()])


def held_out(data: Path) -> None:
    """`held_out_score` beside the same score on new rows, for the tables of up to 5,000 rows."""
    rows = []
    for name in (*TARGETS, *OTHER_TABLES, *SMALL_JOBS):
        x, y = job(data, name)
        for train, test in FOLDS.split(x) if len(x) <= 5000 else ():
            row, truth = {"job": name}, y.iloc[test]
            for way, keep_rows in {"": True, ", no rows": False}.items():
                model = nntrf.auto_pipeline(
                    x.iloc[train], y.iloc[train], keep_rows=keep_rows, seed=0, verbose=0
                )
                found = model.predictor.decode(model(x.iloc[test]))
                measure = (
                    metrics.r2_score if model.predictor.classes is None else metrics.accuracy_score
                )
                if y.ndim == 2:
                    measure = functools.partial(metrics.f1_score, average="macro")
                row[f"new{way}"] = measure(truth, found)
                row[f"gap{way}"] = (model.held_out_score or np.nan) - row[f"new{way}"]
            rows.append(row)
    means = 100 * pd.DataFrame(rows).groupby("job", sort=False).mean()
    show(means.reset_index())
    show([{"over jobs": "mean", **means.mean()}, {"over jobs": "mean size", **means.abs().mean()}])


def raw_table(num_rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    """30 columns: 18 of numbers with missing values, 10 of categories and 2 of dates as text."""
    generator = np.random.default_rng(0)
    x, y = make_classification(num_rows, 30, n_informative=12, random_state=0)
    frame = (
        pd.DataFrame(x[:, :18]).add_prefix("number ").mask(generator.random((num_rows, 18)) < 0.03)
    )
    for place, levels in enumerate([2, 3, 3, 4, 5, 6, 8, 12, 20, 50]):
        frame[f"kind {place}"] = [f"k{i}" for i in pd.qcut(x[:, 18 + place], levels, labels=False)]
    for place in (28, 29):
        days = pd.to_timedelta((100 * x[:, place]).round(), "D")
        frame[f"day {place}"] = (pd.Timestamp("2020-01-01") + days).strftime("%Y-%m-%d")
    return frame, y


def speed(data: Path) -> None:
    """The median of five fits on 10,000 rows, each with the predictions for 1,000 more."""
    frame, y = raw_table(11_000)
    train, y_train, test = frame[:10_000], y[:10_000], frame[10_000:]
    calls = {
        "ours": lambda: nntrf.auto_pipeline(train, y_train, verbose=0)(test),
        "peer": lambda: peer(train, y_train, test, is_regression=False),
    }
    seconds = pd.DataFrame([{way: timed(call) for way, call in calls.items()} for _ in range(6)])
    found = pd.DataFrame({"first": seconds.iloc[0], "median": seconds[1:].median()}).T
    show(found.assign(ratio=found.ours / found.peer).reset_index(names="call"))


def growth(data: Path) -> None:
    def seconds(num_rows: int) -> float:
        x, y = doughnut(num_rows)
        return timed(lambda: nntrf.NonlinearLayer(seed=0).adapt(x, y, verbose=0))

    show([{"rows": count, "seconds": seconds(count)} for count in (1000, 10_000, 100_000)])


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


if __name__ == "__main__":
    run_parts(__doc__, [tables, held_out, speed, growth, text, sparse, flags])

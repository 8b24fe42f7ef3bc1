"""The two reducers under `KNNLayer("auto")`, against LightGBM on whole tables."""

import functools
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import categorical_columns, doughnut, find, load, parser, show, timed
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import metrics
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from study_data import set_names

import keras_nntrf as nntrf

FOLDS = KFold(3, shuffle=True, random_state=0)
TARGETS = {"telco": "Churn", "house-prices": "SalePrice", "taxis": "fare"}
KNOWN_TOO_LATE = {"taxis": ["tip", "total", "dropoff"]}
SCORES = {
    "accuracy": lambda y, scores: np.mean(scores.argmax(axis=1) == y),
    "auc": lambda y, scores: metrics.roc_auc_score(y, scores[:, 1]),
    "r2": metrics.r2_score,
}


def read(data: Path, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    frame = pd.read_csv(find(data, name)).drop(columns=KNOWN_TOO_LATE.get(name, []))
    y = frame.pop(TARGETS.get(name, frame.columns[-1])).to_numpy()
    return frame, y


def predictions(train: np.ndarray, y: np.ndarray, test: np.ndarray, task: str) -> dict:
    found, is_regression = {}, task == "regression"
    for kind in (nntrf.NonlinearLayer, nntrf.NNTrfLayer):
        layers = [kind(task=task, seed=0), nntrf.KNNLayer("auto")]
        found[kind.__name__] = np.asarray(nntrf.adapt_pipeline(layers, train, y, verbose=0)(test))
    linear = Ridge() if is_regression else LogisticRegression(max_iter=1000)
    peers = {
        "LightGBM": (LGBMRegressor if is_regression else LGBMClassifier)(verbose=-1),
        "linear model": make_pipeline(SimpleImputer(), StandardScaler(), linear),
    }
    for name, model in peers.items():
        model.fit(train, y)
        found[name] = model.predict(test) if is_regression else model.predict_proba(test)
    return found


def cross_validate(data: Path, name: str, score: str, num_folds: int) -> dict:
    """All methods get the encoder's outputs."""
    (frame, y), rows = read(data, name), []
    task = "regression" if score == "r2" else "classification"
    for train, test in list(FOLDS.split(frame))[:num_folds]:
        encoder = nntrf.TableEncoder(categorical=categorical_columns(data, name))
        encoder.adapt(frame.iloc[train])
        x = np.asarray(encoder(frame))
        codes = y if score == "r2" else pd.Index(np.unique(y[train])).get_indexer(y)
        found = predictions(x[train], codes[train], x[test], task)
        rows.append({method: SCORES[score](codes[test], p) for method, p in found.items()})
    return {"set": name, **pd.DataFrame(rows).mean()}


def table(sets: list[str], score: str, data: Path, num_folds: int = 3) -> None:
    rows = [cross_validate(data, name, score, num_folds) for name in sets]
    show([*rows, {"set": f"mean {score}", **pd.DataFrame(rows).mean(numeric_only=True)}])


def large(data: Path) -> None:
    folder = find(data, "covtype").parent
    sets = [name for name in set_names(folder) if len(load(folder, name)[1]) >= 10_000]
    table(sets, "accuracy", data, num_folds=1)


def growth(data: Path) -> None:
    rows = []
    for num_rows in (1000, 10_000, 100_000):
        adapt = functools.partial(nntrf.NonlinearLayer(seed=0).adapt, *doughnut(num_rows))
        rows.append({"rows": num_rows, "seconds": timed(functools.partial(adapt, verbose=0))})
    show(rows)


PARTS = {
    "auc": functools.partial(table, ["adult", "telco", "sick", "credit-a", "credit-g"], "auc"),
    "r2": functools.partial(table, ["airfoil", "communities", "house-prices", "taxis"], "r2"),
    "large": large,
    "growth": growth,
}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    for part in args.parts:
        PARTS[part](args.data)

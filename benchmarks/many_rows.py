"""`DeepMetricLayer` under `KNNLayer("auto")` on large sets, against trees, a network and UMAP.

It resumes from its output. Run nothing else beside it, since it measures time.
"""

import argparse
import functools
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import keras
import large_sets
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import knn_scores, parser, show, timed
from large_sets import DEVELOPMENT, OTHERS, Split
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.preprocessing import StandardScaler

import keras_nntrf as nntrf

GROWTH_SETS = [
    "casp",
    "letter-26",
    "waves",
    "adult",
    "nursery",
    "covtype",
    "pendigits-10",
]


def reduced(kind: type, size: int, split: Split) -> np.ndarray:
    layers = [kind(size, task=split.task, seed=0), nntrf.KNNLayer("auto")]
    nntrf.adapt_pipeline(layers, split.train, split.y_train, verbose=0)
    return np.asarray(layers[1](layers[0](split.test)))


def trees(classifier: type, regressor: type, split: Split, **settings: object) -> np.ndarray:
    is_regression = split.task == "regression"
    model = (regressor if is_regression else classifier)(
        n_estimators=300, random_state=0, **settings
    )
    model.fit(split.train, split.y_train)
    return model.predict(split.test) if is_regression else model.predict_proba(split.test)


def boosting(split: Split) -> np.ndarray:
    """Without a ridge, LightGBM diverges on rare classes. A tree sees at most 150 columns."""
    share = min(1, 150 / split.train.shape[1])
    settings = {"num_leaves": 127, "reg_lambda": 1, "colsample_bytree": share, "verbose": -1}
    return trees(LGBMClassifier, LGBMRegressor, split, **settings)


def plain_network(split: Split) -> np.ndarray:
    """Three layers of 256 units, 20 epochs of AdamW with a cosine schedule, and its own output."""
    keras.utils.set_random_seed(0)
    scaler, y = StandardScaler().fit(split.train), split.y_train
    if split.task == "regression":
        y, output, loss = (y - y.mean()) / y.std(), keras.layers.Dense(1), "mse"
    else:
        y = np.unique(y, return_inverse=True)[1]
        output, loss = (
            keras.layers.Dense(int(y.max()) + 1, "softmax"),
            "sparse_categorical_crossentropy",
        )
    model = keras.Sequential([*(keras.layers.Dense(256, "silu") for _ in range(3)), output])
    rate = keras.optimizers.schedules.CosineDecay(0.003, 20 * len(y) // 256)
    model.compile(keras.optimizers.AdamW(rate), loss, steps_per_execution=32)
    model.fit(scaler.transform(split.train), y, batch_size=256, epochs=20, verbose=0)
    found = np.asarray(model(scaler.transform(split.test)))
    return found * split.y_train.std() + split.y_train.mean() if loss == "mse" else found


def umap(split: Split) -> np.ndarray:
    from umap import UMAP

    reducer = UMAP()
    points = reducer.fit_transform(split.train, split.y_train)
    return knn_scores("auto", points, split.y_train, reducer.transform(split.test))


METHODS: dict[str, Callable[[Split], np.ndarray]] = {
    "StackedLayer": functools.partial(reduced, nntrf.StackedLayer, 10),
    "DeepMetricLayer": functools.partial(reduced, nntrf.DeepMetricLayer, 10),
    "NonlinearLayer": functools.partial(reduced, nntrf.NonlinearLayer, 10),
    "LightGBM": boosting,
    "extra trees": functools.partial(trees, ExtraTreesClassifier, ExtraTreesRegressor, n_jobs=-1),
    "plain network": plain_network,
}
PICTURES = {
    "DeepMetricLayer(2)": functools.partial(reduced, nntrf.DeepMetricLayer, 2),
    "supervised UMAP": umap,
}


def measure(args: argparse.Namespace, part: str, jobs: list[tuple[str, int, str]]) -> pd.DataFrame:
    """Each job is a set, the most training rows, and a method."""
    columns, methods = ["part", "set", "rows", "method"], METHODS | PICTURES
    done = pd.read_csv(args.output) if args.output.exists() else pd.DataFrame(columns=columns)
    load = functools.lru_cache(1)(lambda name: large_sets.split_of(name, args.data, args.fashion))
    for name, most, method in jobs:
        if method not in args.methods or name not in args.sets:
            continue
        split = load(name)
        if most > len(split.train):
            continue
        split = split._replace(
            train=split.train[: most or None], y_train=split.y_train[: most or None]
        )
        key = [part, name, len(split.train), method]
        if key not in done[columns].to_numpy().tolist():
            start = time.perf_counter()
            row = dict(zip(columns, key, strict=True)) | {
                "score": split.score(methods[method](split))
            }
            done = pd.concat([done, pd.DataFrame([row | {"seconds": time.perf_counter() - start}])])
            done.to_csv(args.output, index=False, float_format="%.2f")
    return done[done.part == part]


def scores(args: argparse.Namespace) -> None:
    found = measure(args, "scores", [(s, 0, m) for s in DEVELOPMENT + OTHERS for m in METHODS])
    for value in ("score", "seconds"):
        table = found.pivot_table(value, "set", "method", sort=False)
        table.loc["mean"] = table.mean()
        print(table.round(2).to_string())


def growth(args: argparse.Namespace) -> None:
    """At how many rows the layer overtakes `NonlinearLayer`."""
    sizes, layers = (1000, 4000, 8000, 24_000), ("DeepMetricLayer", "NonlinearLayer")
    found = measure(args, "growth", [(s, n, m) for s in GROWTH_SETS for n in sizes for m in layers])
    table = found.pivot_table("score", ["set", "rows"], "method")
    leads = (table[layers[0]] - table[layers[1]]).unstack()
    print(pd.concat([leads, leads.agg(["mean", "median"])]).round(2).to_string())


def pictures(args: argparse.Namespace) -> None:
    show(measure(args, "pictures", [("fashion", 0, method) for method in PICTURES]))


def speed(args: argparse.Namespace) -> None:
    frame, y = large_sets.waves(100_000, 20)
    peer = LGBMClassifier(n_estimators=300, num_leaves=127, verbose=-1)
    ours = [
        timed(functools.partial(nntrf.DeepMetricLayer(seed=s).adapt, frame, y, verbose=0))
        for s in range(3)
    ]
    show(
        [
            {
                "first (s)": ours[0],
                "later (s)": np.mean(ours[1:]),
                "LightGBM (s)": timed(lambda: peer.fit(frame, y)),
            }
        ]
    )


def figure(args: argparse.Namespace) -> None:
    _, axes = plt.subplots(1, 2, figsize=(14, 6), layout="constrained")
    for name, ax in zip(("fashion", "casp"), axes, strict=True):
        split = large_sets.split_of(name, args.data, args.fashion)
        layer = nntrf.DeepMetricLayer(2, task=split.task, seed=0)
        layer.adapt(split.train, split.y_train, verbose=0)
        labels = np.array(large_sets.GARMENTS)[split.y_test] if name == "fashion" else split.y_test
        nntrf.plots.embedding(layer(split.test), labels, ax=ax)
        ax.set_title("Fashion-MNIST, test rows" if name == "fashion" else "casp, test rows")
    plt.savefig(args.output.with_suffix(".png"), dpi=80)


PARTS = {part.__name__: part for part in (scores, growth, pictures, speed, figure)}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--output", type=Path, required=True, help="the CSV to add results to")
    arguments.add_argument("--fashion", type=Path, default=large_sets.FASHION)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments.add_argument("--sets", nargs="+", default=DEVELOPMENT + OTHERS)
    arguments.add_argument("--methods", nargs="+", default=[*METHODS, *PICTURES])
    options = arguments.parse_args()
    warnings.simplefilter("ignore")
    for chosen in options.parts:
        PARTS[chosen](options)

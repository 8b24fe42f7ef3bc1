"""Time `NNTrfLayer.adapt` against R's nnet and scikit-learn, and check how it scales."""

import gc
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import (
    doughnut,
    has_r,
    in_new_process,
    load_or_make,
    megabytes,
    parser,
    run_r,
    show,
    timed,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

import keras_nntrf as nntrf

SIZES = {"sonar": 10, "vehicle": 10, "sat": 10, "dna": 10, "letter-26": 10}
SIZES |= {"doughnut-10000": 5, "doughnut-100000": 5}
Split = list[np.ndarray]


def split(x: np.ndarray, y: np.ndarray, seed: int = 0) -> Split:
    codes = np.unique(y, return_inverse=True)[1]
    train, test, *labels = train_test_split(x, codes, train_size=0.6, random_state=seed, stratify=y)
    scaler = StandardScaler().fit(train)
    return [scaler.transform(train), scaler.transform(test), *labels]


def accuracy(data: Split, kernel: np.ndarray) -> float:
    train, test, y_train, y_test = data
    return KNeighborsClassifier(1).fit(train @ kernel, y_train).score(test @ kernel, y_test)


def ours(data: Split, size: int, seeds: int) -> dict:
    x, y = data[0], data[2]

    def fit(seed: int, rows: int = len(x), iterations: int = 100) -> tuple[float, nntrf.NNTrfLayer]:
        layer = nntrf.NNTrfLayer(size, iterations=iterations, decay=0, seed=seed)
        return timed(lambda: layer.adapt(x[:rows], y[:rows], verbose=0)), layer

    before = megabytes("peak")
    first = fit(0)[0]
    times, layers = zip(*map(fit, range(seeds)), strict=True)
    return {
        "first": first,
        "seconds": np.median(times),
        "changed": fit(seeds, int(0.95 * len(x)), 90)[0],
        "peak_mb": megabytes("peak"),
        "added_mb": megabytes("peak") - before,
        "loss": np.mean([layer.training_result.losses.min() for layer in layers]),
        "accuracy": np.mean([accuracy(data, layer.kernel.numpy()) for layer in layers]),
    }


def nnet(data: Split, size: int, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        np.savetxt(path, np.column_stack([data[0], data[2]]), delimiter=",")
        seconds, loss, *weights = run_r("fit_nnet.R", path, size, seed)
    kernel = np.reshape(weights, (size, -1))[:, 1:].T
    return {"seconds": seconds, "loss": loss, "accuracy": accuracy(data, kernel)}


def sklearn(data: Split, size: int, seed: int) -> dict:
    warnings.simplefilter("ignore", ConvergenceWarning)
    models = [
        MLPClassifier(size, "logistic", solver="lbfgs", alpha=0, max_iter=100, random_state=state)
        for state in range(5 * seed, 5 * seed + 5)
    ]
    seconds = timed(lambda: [model.fit(data[0], data[2]) for model in models])
    best = min(models, key=lambda model: model.loss_)
    loss = best.loss_ * len(data[0])
    return {"seconds": seconds, "loss": loss, "accuracy": accuracy(data, best.coefs_[0])}


def against_peers(folder: Path, seeds: int) -> None:
    peers = [nnet, sklearn] if has_r("nnet") else [sklearn]
    rows = []
    for name, size in SIZES.items():
        data = split(*load_or_make(folder, name))
        rows.append({"set": name, "method": "ours", **in_new_process(ours, data, size, seeds)})
        for peer in peers:
            runs = pd.DataFrame([peer(data, size, seed) for seed in range(seeds)])
            summary = {**runs.mean(), "seconds": runs.seconds.median()}
            rows.append({"set": name, "method": peer.__name__, **summary})
    show(rows)
    table = pd.DataFrame(rows).pivot(index="set", columns="method")
    ratios = np.exp(np.log(table.seconds.div(table.seconds.ours, axis=0)).mean())
    show(pd.DataFrame({"time / ours": ratios, "accuracy": table.accuracy.mean()}).reset_index())


def at_scale(rows: int) -> dict:
    x, y = doughnut(rows)
    layer = nntrf.NNTrfLayer(5, decay=0, seed=0)
    layer.adapt(x[:1000], y[:1000], verbose=0)
    before = megabytes("now")
    times = [timed(lambda: layer.adapt(x, y, verbose=0)) for _ in range(3)]
    peak = megabytes("peak")
    return {
        "rows": rows,
        "seconds": min(times),
        "data_mb": x.nbytes / 2**20,
        "added_mb": peak - before,
    }


def many_calls() -> dict:
    x, y = doughnut(2000)
    marks = {}
    for call in range(1, 201):
        nntrf.NNTrfLayer(5, seed=call).adapt(x[call:], y[call:], verbose=0)
        if call in (20, 100, 200):
            gc.collect()
            marks[f"mb_after_{call}"] = megabytes("now")
    return marks


def recovery(rows: int, seeds: int) -> dict:
    scores = []
    for seed in range(seeds):
        data = split(*doughnut(rows, seed), seed)
        layer = nntrf.NNTrfLayer(3, seed=seed)
        layer.adapt(data[0], data[2], verbose=0)
        scores.append(accuracy(data, layer.kernel.numpy()))
    above = sum(score > 0.9 for score in scores)
    return {
        "rows": rows,
        "seeds": seeds,
        "above_0.9": above,
        "mean": np.mean(scores),
        "min": min(scores),
    }


def main() -> None:
    arguments = parser(__doc__)
    parts = ["peers", "scaling", "doughnut"]
    arguments.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments.add_argument("--seeds", type=int, default=3, help="timed repeats of each method")
    args = arguments.parse_args()
    if "peers" in args.parts:
        against_peers(args.data, args.seeds)
    if "scaling" in args.parts:
        show([in_new_process(at_scale, rows) for rows in (100_000, 1_000_000)])
        show([in_new_process(many_calls)])
    if "doughnut" in args.parts:
        show([recovery(10_000, 50), recovery(100_000, 10)])


if __name__ == "__main__":
    main()

"""Time `NNTrfLayer.adapt` against R's nnet and scikit-learn, and check how it scales."""

import gc
import os
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import threadpoolctl
from common import (
    add_release_option,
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


def against_peers(folder: Path, seeds: int, peer_seeds: int) -> None:
    peers = [nnet, sklearn] if has_r("nnet") else [sklearn]
    rows = []
    for name, size in SIZES.items():
        data = split(*load_or_make(folder, name))
        rows.append({"set": name, "method": "ours", **in_new_process(ours, data, size, seeds)})
        for peer in peers:
            runs = pd.DataFrame([peer(data, size, seed) for seed in range(peer_seeds)])
            summary = {**runs.mean(), "seconds": runs.seconds.median()}
            rows.append({"set": name, "method": peer.__name__, **summary})
    show(rows)
    table = pd.DataFrame(rows).pivot(index="set", columns="method")
    ratios = np.exp(np.log(table.seconds.div(table.seconds.ours, axis=0)).mean())
    show(pd.DataFrame({"time / ours": ratios, "accuracy": table.accuracy.mean()}).reset_index())


def with_defaults(data: Split) -> dict:
    layer = nntrf.NNTrfLayer(seed=0)
    first, *times = (timed(lambda: layer.adapt(data[0], data[2], verbose=0)) for _ in range(4))
    return {"first": first, "seconds": np.median(times)}


def defaults(folder: Path, release: Path | None) -> None:
    """`NNTrfLayer()` as users call it, which includes choosing the decay."""
    rows = []
    for name in SIZES:
        data = split(*load_or_make(folder, name))
        rows.append({"set": name, **in_new_process(with_defaults, data)})
        if release:
            rows[-1]["release"] = in_new_process(with_defaults, data, release=release)["seconds"]
    show(rows)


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


def growth() -> dict:
    """Megabytes added by many shapes, and then by many fits of one shape."""

    def fit(columns: int, size: int) -> None:
        nntrf.NNTrfLayer(size, iterations=10, seed=0).adapt(x[:, :columns], y, verbose=0)

    def added_by(shapes: list[tuple[int, int]]) -> float:
        gc.collect()
        before = megabytes("now")
        for shape in shapes:
            fit(*shape)
        gc.collect()
        return megabytes("now") - before

    x, y = doughnut(2000)
    fit(10, 11)
    shapes = [(columns, size) for columns in range(3, 11) for size in range(1, 11)]
    return {"80 shapes": added_by(shapes), "800 fits": added_by([(10, 5)] * 800)}


def first_fit() -> dict:
    x, y = doughnut(200)
    first, repeat = (timed(lambda: nntrf.NNTrfLayer().adapt(x, y, verbose=0)) for _ in range(2))
    return {"above a repeat": first - repeat}


def empty_numba_function() -> dict:
    """The least that any cached Numba code costs a process."""

    def load() -> None:
        import numba

        numba.njit("void()", cache=True)(nothing)

    return {"above a repeat": timed(load)}


def nothing() -> None:
    pass


def start_up(release: Path | None) -> None:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        rows = [{"what": "first fit after installing", **in_new_process(first_fit)}]
        rows.append({"what": "first fit of a process", **in_new_process(first_fit)})
        in_new_process(empty_numba_function)
        rows.append({"what": "an empty Numba function", **in_new_process(empty_numba_function)})
    if release:
        rows.append({"what": "the release", **in_new_process(first_fit, release=release)})
    show(rows)


def kernel_speed(folder: Path) -> None:
    """The products' operations per second of an evaluation, against a large product, on a core."""
    rows, square = [], np.ones((1500, 1500), np.float32)
    with threadpoolctl.threadpool_limits(1):
        peak = 2 * 1500**3 / min(timed(lambda: square @ square) for _ in range(10))
    for name, size in SIZES.items():
        x, _, y, _ = split(*load_or_make(folder, name))
        rows.append({"set": name, "GFLOP/s": evaluation_speed(x, y, size) / 1e9})
    show(pd.DataFrame(rows).assign(share=lambda table: 1e9 * table["GFLOP/s"] / peak))
    print(f"Peak: {peak / 1e9:.0f} GFLOP/s")


def evaluation_speed(x: np.ndarray, y: np.ndarray, size: int) -> float:
    # Imported here, since another release that is timed in this run lacks these modules.
    from keras_nntrf.backend.parallel import one_blas_thread
    from keras_nntrf.data.sources import Source
    from keras_nntrf.data.table import read_table
    from keras_nntrf.methods.network.processor import ProcessorEngine
    from keras_nntrf.methods.network.training import Problem

    problem = Problem.supervised(
        read_table(Source(x, y), task="classification"), size, standardize=True
    )
    network, engine = problem.network, ProcessorEngine(problem.rows, problem.units, threaded=False)
    points = np.float32([network.draw(0, restart) for restart in range(20)])
    with one_blas_thread:
        seconds = min(timed(lambda: engine.evaluate(network, points)) for _ in range(10))
    hidden, output = (units * width for units, width in network.shapes)
    return len(points) * len(x) * (4 * hidden + 6 * output) / seconds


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
    parts = ["peers", "defaults", "start", "kernel", "scaling", "doughnut"]
    arguments.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments.add_argument("--seeds", type=int, default=3, help="timed repeats of the layer")
    arguments.add_argument("--peer-seeds", type=int, default=1, help="and of each slow peer")
    add_release_option(arguments)
    args = arguments.parse_args()
    first_fit()  # compiles, if this install has not yet
    if "peers" in args.parts:
        against_peers(args.data, args.seeds, args.peer_seeds)
    if "defaults" in args.parts:
        defaults(args.data, args.release)
    if "start" in args.parts:
        start_up(args.release)
    if "kernel" in args.parts:
        kernel_speed(args.data)
    if "scaling" in args.parts:
        show([in_new_process(at_scale, rows) for rows in (100_000, 1_000_000)])
        show([in_new_process(growth)])
    if "doughnut" in args.parts:
        show([recovery(10_000, 50), recovery(100_000, 10)])


if __name__ == "__main__":
    main()

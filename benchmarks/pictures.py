"""Two outputs under held-out 5-NN, on digits and on every set with three classes or more."""

import functools
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import knn_accuracy, load, parser
from sklearn.decomposition import PCA
from study_data import prepared, run, set_names, splits
from study_methods import Rows, over_folds
from umap import UMAP

import keras_nntrf as nntrf

METHODS = {
    "PCA": lambda: PCA(2),
    "Supervised UMAP": lambda: UMAP(n_jobs=1, random_state=0),
    "NNTrfLayer": lambda: nntrf.NNTrfTransformer(2, hidden_size=32, random_state=0),
    "NonlinearLayer": lambda: nntrf.NonlinearTransformer(2, random_state=0),
}


def placed(name: str, train: np.ndarray, y_train: np.ndarray, test: np.ndarray) -> tuple:
    reducer = METHODS[name]().fit(train, y_train)
    return reducer.transform(train), reducer.transform(test)


def scored(name: str, train, y_train, test, y_test) -> Rows:
    start = time.process_time()
    z_train, z_test = placed(name, train, y_train, test)
    seconds = time.process_time() - start
    accuracy = knn_accuracy(5, z_train, y_train, z_test, y_test)
    yield {"method": name, "accuracy": accuracy, "seconds": seconds}


def draw(data: Path, sets: list[str], path: Path) -> None:
    """A row per set, and a last one for the first set with shuffled labels."""
    folds = {name: next(splits(*prepared(data, name, "original"))) for name in sets}
    train, y_train, test, y_test = folds[sets[0]]
    shuffle = np.random.default_rng(0).permutation
    folds["shuffled labels"] = train, shuffle(y_train), test, shuffle(y_test)
    names = ["PCA", "Supervised UMAP", "NonlinearLayer"]
    size = (12, 3.6 * len(folds))
    figure, axes = plt.subplots(len(folds), len(names), figsize=size, layout="constrained")
    for (title, (train, y_train, test, y_test)), row in zip(folds.items(), axes, strict=True):
        for name, ax in zip(names, row, strict=True):
            z_train, z_test = placed(name, train, y_train, test)
            nntrf.plots.embedding(z_train, y_train, held_out=(z_test, y_test), ax=ax)
            if ax is not row[-1] and ax.get_legend():
                ax.get_legend().remove()
            accuracy = knn_accuracy(5, z_train, y_train, z_test, y_test)
            ax.set(title=f"{name}: {accuracy:.0%} right", xlabel="", ylabel="")
            ax.set(xticks=[], yticks=[])
        row[0].set_ylabel(title, size="large")
    figure.savefig(path, dpi=80)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--output", type=Path, help="the CSV to add results to")
    arguments.add_argument("--workers", type=int, default=2)
    arguments.add_argument("--figure", type=Path, help="draw the first fold of --sets here")
    arguments.add_argument("--sets", nargs="+", default=["digits"])
    args = arguments.parse_args()
    if args.figure:
        draw(args.data, args.sets, args.figure)
    if args.output:
        sets = [n for n in [*set_names(args.data), "digits"] if len(set(load(args.data, n)[1])) > 2]
        jobs = {n: functools.partial(over_folds, functools.partial(scored, n)) for n in METHODS}
        results = run([(n, "original", jobs) for n in sets], args.data, args.output, args.workers)
        print(results.pivot(index="set", columns="method", values="accuracy").to_string())
        print(results.groupby("method")[["accuracy", "seconds"]].mean())


if __name__ == "__main__":
    main()

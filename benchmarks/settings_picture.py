"""Draw what each of `NNTrfLayer`'s settings does to a ring among noise columns."""

import sys
import warnings

import matplotlib.pyplot as plt
from common import knn_accuracy

import keras_nntrf as nntrf

ROWS = {
    "size": ({}, [2, 3, 6]),
    "decay": ({"size": 3}, [0.01, 1, 30]),
    "hidden_size": ({"size": 2}, [None, 3, 32]),
    "sigmoid": ({"size": 3}, [False, True]),
}


def main(path: str) -> None:
    warnings.simplefilter("ignore")
    x, y = nntrf.datasets.make_doughnut(3000, num_noise=8, rotate=True, seed=0)
    train, test, y_train, y_test = x[:1000], x[1000:], y[:1000], y[1000:]
    figure, axes = plt.subplots(len(ROWS), 3, figsize=(10, 12), layout="constrained")
    for (setting, (fixed, values)), row in zip(ROWS.items(), axes, strict=True):
        for value, ax in zip(values, row, strict=False):
            given = {**fixed, setting: value}
            reducer = nntrf.NNTrfTransformer(**given, random_state=0).fit(train, y_train)
            z_train, z_test = reducer.transform(train), reducer.transform(test)
            nntrf.plots.embedding(z_test, y_test, ax=ax).get_legend().remove()
            accuracy = knn_accuracy(5, z_train, y_train, z_test, y_test)
            shown = ", ".join(f"{name}={value}" for name, value in given.items())
            ax.set(title=f"{shown}: {accuracy:.0%}", xticks=[], yticks=[], xlabel="", ylabel="")
        row[0].set_ylabel(setting, size="x-large")
    axes[-1, -1].remove()
    figure.savefig(path, dpi=70)


if __name__ == "__main__":
    main(sys.argv[1])

"""Scores of the layer and of the network itself, which share their trainings."""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_table
from keras_nntrf.methods.network.reduction import Reduction
from keras_nntrf.methods.network.training import Problem, TrainingSettings
from keras_nntrf.validation import votes


def accuracies(
    fold: Sequence[np.ndarray],
    sizes: Sequence[int],
    counts: Sequence[int],
    ks: Sequence[int],
    restarts: int = 1,
    seed: int = 0,
) -> Iterator[dict]:
    """Without decay: a row per size and count for "mlp", and per sigmoid and k too for KNN."""
    train, y_train, test, y_test = fold
    table = read_table(Source(train, y_train), task="classification")
    problem = Problem.supervised(table, 1, standardize=True)

    def accuracy(scores: np.ndarray) -> float:
        return np.mean(table.y.classes[scores.argmax(axis=1)] == y_test)

    for size in sizes:
        settings = TrainingSettings(max(counts), restarts, 0.0, seed)
        reduction = Reduction(problem.with_hidden(size), settings, earlier=counts)
        for iterations in counts:
            setting = {"size": size, "iterations": iterations}
            yield {
                "method": "mlp",
                **setting,
                "accuracy": accuracy(reduction.predict(iterations, test)),
            }
            for sigmoid in (False, True):
                transformation = reduction.transformation(iterations)
                rows, queries = (
                    np.float32(transformation.apply(x, sigmoid)) for x in (train, test)
                )
                found = votes.knn_predictions(table.with_inputs(rows), queries, ks)
                for k, shares in zip(ks, found, strict=True):
                    knn = {"sigmoid": float(sigmoid), "k": k, "accuracy": accuracy(shares)}
                    yield {"method": "paper", **setting, **knn}

"""Probabilities where they are hard to get right: with rare classes, and on wide data."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import categorical_columns, load, parser, pipeline_probabilities, probability_scores
from lightgbm import LGBMClassifier
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from study_data import splits

import keras_nntrf as nntrf

IMBALANCED = ["ism", "oil", "sick", "boundary", "page-blocks-5", "yeast"]
WIDE_SHAPES = [
    (300, 200, 4),
    (100, 500, 2),
    (200, 1000, 3),
    (600, 300, 8),
]  # rows, columns, classes


def all_probabilities(train, y, test, class_weight=None) -> dict[str, np.ndarray]:
    ours = {
        "KernelRidgeLayer": [nntrf.KernelRidgeLayer(seed=0)],
        "NonlinearLayer": [nntrf.NonlinearLayer(seed=0), nntrf.KNNLayer("auto")],
        "NNTrfLayer": [nntrf.NNTrfLayer(seed=0), nntrf.KNNLayer("auto")],
    }
    peers = {
        "LightGBM": LGBMClassifier(n_jobs=1, verbose=-1, class_weight=class_weight),
        "logistic": LogisticRegression(max_iter=1000, class_weight=class_weight),
    }
    found = {
        name: pipeline_probabilities(layers, train, y, test, class_weight=class_weight)
        for name, layers in ours.items()
    }
    return found | {name: peer.fit(train, y).predict_proba(test) for name, peer in peers.items()}


def rare_class_scores(found: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Average precision is that of the rare class or, of more than two, the mean of all."""
    counts = np.bincount(y)
    labels = [counts.argmin()] if len(counts) == 2 else np.flatnonzero(counts)
    precisions = [average_precision_score(y == label, found[:, label]) for label in labels]
    return {
        "balanced_accuracy": balanced_accuracy_score(y, found.argmax(axis=1)),
        "average_precision": np.mean(precisions),
    }


def imbalanced(data: Path) -> None:
    rows = []
    for name in IMBALANCED:
        frame, labels = load(data, name)
        encoder = nntrf.TableEncoder(categorical=categorical_columns(data, name))
        encoder.adapt(frame)
        for train, y_train, test, y_test in splits(
            np.asarray(encoder(frame)), np.unique(labels, return_inverse=True)[1]
        ):
            train, test = np.nan_to_num(train), np.nan_to_num(test)  # the mean, once standardised
            for weights in (None, "balanced"):
                for method, found in all_probabilities(train, y_train, test, weights).items():
                    rows.append(
                        {
                            "set": name,
                            "weights": str(weights),
                            "method": method,
                            **rare_class_scores(found, y_test),
                        }
                    )
    for score in ("balanced_accuracy", "average_precision"):
        table = 100 * pd.DataFrame(rows).pivot_table(score, ["weights", "method"], "set")
        print(score, table.assign(mean=table.mean(axis=1)).round(1).to_string(), sep="\n")


def wide(data: Path) -> None:
    rows = []
    for num_rows, num_columns, num_classes in WIDE_SHAPES:
        for seed in range(3):
            x, y = make_classification(
                num_rows + 1000,
                num_columns,
                n_informative=10,
                n_classes=num_classes,
                random_state=seed,
            )
            for method, found in all_probabilities(
                x[:num_rows], y[:num_rows], x[num_rows:]
            ).items():
                rows.append({"method": method, **probability_scores(found, y[num_rows:])})
    results = pd.DataFrame(rows)
    gaps = (results.confidence - results.accuracy).abs().groupby(results.method)
    print(
        results.groupby("method")
        .mean()
        .assign(mean_gap=gaps.mean(), worst_gap=gaps.max())
        .round(3)
        .to_string()
    )


PARTS = {"imbalanced": imbalanced, "wide": wide}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    for part in args.parts:
        PARTS[part](args.data)

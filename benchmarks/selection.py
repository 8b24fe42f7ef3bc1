"""The selectors on data with noise columns, the genetic search's speed, and `compare`'s time."""

import numpy as np
import pandas as pd
from common import load, parser, show, timed
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import keras_nntrf as nntrf

NOISE = 20
SETS = {"wine": load_wine, "breast cancer": load_breast_cancer}


def split(name: str, seed: int) -> list[np.ndarray]:
    x, y = SETS[name](return_X_y=True)
    x = nntrf.datasets.add_noise_features(x, NOISE, rotate=False, seed=seed)
    train, test, *labels = train_test_split(x, y, test_size=0.3, stratify=y, random_state=seed)
    scaler = StandardScaler().fit(train)
    return [scaler.transform(train), scaler.transform(test), *labels]


def quality(name: str, seed: int) -> list[dict]:
    train, test, y_train, y_test = split(name, seed)
    kept = {"all columns": np.arange(train.shape[1])}
    for layer in (
        nntrf.GeneticSelectionLayer(seed=seed),
        nntrf.SensitivitySelectionLayer(seed=seed),
    ):
        layer.adapt(train, y_train, verbose=0)
        kept[type(layer).__name__] = layer.selected
    return [
        {
            "set": name,
            "method": method,
            "kept": len(columns),
            "noise_dropped": NOISE - np.sum(columns >= train.shape[1] - NOISE),
            "accuracy": KNeighborsClassifier()
            .fit(train[:, columns], y_train)
            .score(test[:, columns], y_test),
        }
        for method, columns in kept.items()
    ]


def speed(name: str) -> dict:
    x, _, y, _ = split(name, 0)
    layer = nntrf.GeneticSelectionLayer(seed=0)
    seconds = timed(lambda: layer.adapt(x, y, verbose=0))
    masks = np.random.default_rng(0).random((layer.evaluations, x.shape[1])) < 0.5
    peer = timed(lambda: [cross_val_score(KNeighborsClassifier(), x[:, m], y) for m in masks])
    return {
        "set": name,
        "evaluations": len(masks),
        "seconds": seconds,
        "peer_seconds": peer,
        "speed_up": peer / seconds,
    }


def main() -> None:
    x, y = load(parser(__doc__).parse_args().data, "sonar")
    show([{"compare_on_sonar_seconds": timed(lambda: nntrf.compare(x, y, verbose=0))}])
    rows = [row for name in SETS for seed in range(10) for row in quality(name, seed)]
    show(pd.DataFrame(rows).groupby(["set", "method"], sort=False).mean().reset_index())
    show([speed(name) for name in SETS])


if __name__ == "__main__":
    main()

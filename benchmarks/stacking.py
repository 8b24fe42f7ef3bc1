"""`StackedLayer` beside `NonlinearLayer` where that is at its best, and how its cost grows."""

from pathlib import Path

import numpy as np
import pandas as pd
from common import (
    doughnut,
    find,
    in_new_process,
    megabytes,
    probability_scores,
    run_parts,
    show,
    timed,
)
from study_data import prepared, set_names, splits

import keras_nntrf as nntrf


def scores(size: int | None, train, y_train, test, y_test) -> dict[str, float]:
    row = {}
    for kind in (nntrf.StackedLayer, nntrf.NonlinearLayer):
        layers = [kind(size, task="classification", seed=0), nntrf.KNNLayer("auto")]
        model = nntrf.adapt_pipeline(layers, train, y_train, verbose=0)
        probabilities = np.zeros((len(test), y_train.max() + 1))
        probabilities[:, model.predictor.classes] = model(test)
        found = probability_scores(probabilities, y_test)
        row[f"{kind.__name__} accuracy"] = 100 * found["accuracy"]
        row[f"{kind.__name__} log loss"] = found["log_loss"]
    return row


def on_the_study(data: Path, size: int | None, fewest_classes: int) -> None:
    rows, folder = [], find(data, "dna").parent
    for name in set_names(folder):
        x, y = prepared(folder, name, "original")
        if y.max() + 1 >= fewest_classes:
            rows.append({"set": name} | scores(size, *next(splits(x, y))))
    show([*rows, {"set": "mean", **pd.DataFrame(rows).mean(numeric_only=True)}])


def small_sets(data: Path) -> None:
    """The first fold of each of the study's sets."""
    on_the_study(data, None, 2)


def two_outputs(data: Path) -> None:
    on_the_study(data, 2, 3)


def embeddings(data: Path) -> None:
    path = find(data, "banking77")
    frame, x = pd.read_csv(path), np.load(path.with_name("banking77-minilm.npy")).astype("float32")
    y, is_test = pd.factorize(frame.category)[0], frame.test.to_numpy()
    show([scores(None, x[~is_test], y[~is_test], x[is_test], y[is_test])])


def one_fit(num_rows: int) -> dict:
    x, y = doughnut(num_rows)
    before = megabytes("now")
    seconds = timed(lambda: nntrf.auto_pipeline(x, y, seed=0, verbose=0))
    return {"rows": num_rows, "seconds": seconds, "added MB": megabytes("peak") - before}


def growth(data: Path) -> None:
    show([in_new_process(one_fit, num_rows) for num_rows in (2000, 20_000, 200_000)])


if __name__ == "__main__":
    run_parts(__doc__, [small_sets, two_outputs, embeddings, growth])

"""Switch off each stage of `NonlinearLayer` in turn, on the study's sets that were not
used in development. It resumes from its output.
"""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pandas as pd
from common import knn_accuracy, load, parser, pipeline_probabilities, probability_scores
from representations import banking
from sklearn.neighbors import NearestNeighbors
from study_data import FOLDS, NOISE_SCALES, development_half, prepared, run, set_names, splits

import keras_nntrf as nntrf
from keras_nntrf.methods.kernel.settings import FEATURE_MAPS, KernelSettings

FULL = KernelSettings()
without = functools.partial(dataclasses.replace, FULL)


def without_map(name: str) -> KernelSettings:
    return without(feature_maps=tuple(pair for pair in FULL.feature_maps if pair[0] != name))


STAGES = {
    "nothing": FULL,
    **{f"{name} map": without_map(name) for name in FEATURE_MAPS},
    "linear member": without(linear_ridges=None),
    "error-weighted centres": without(error_weighted_centers=False),
    "calibration": without(calibrate=False),
    "separation": without(offset_spreads=(FULL.offset_spreads[0],) * 2),
    "halfway layout": without(halfway_tolerance=None),
}


def layer_without(stage: str, size: int | None, seed: int = 0) -> nntrf.NonlinearLayer:
    # A class of its own, since a pipeline adapts copies of its layers.
    kind = type("Ablated", (nntrf.NonlinearLayer,), {"_kernel_settings": STAGES[stage]})
    return kind(size, task="classification", seed=seed)


def detail(outputs: np.ndarray, original: np.ndarray) -> float:
    """The share of a row's 10 nearest rows in the original columns that stay so in the outputs."""
    found, wanted = (
        NearestNeighbors(n_neighbors=10).fit(x).kneighbors()[1] for x in (outputs, original)
    )
    return float((found[:, :, None] == wanted[:, None]).any(axis=2).mean())


def measure(
    stage: str, seed: int, original: np.ndarray, x: np.ndarray, y: np.ndarray
) -> pd.DataFrame:
    rows = []
    for (train, y_train, test, y_test), (_, held) in zip(
        splits(x, y), FOLDS.split(x, y), strict=True
    ):
        layer = layer_without(stage, None, seed)
        found = pipeline_probabilities([layer, nntrf.KNNLayer("auto")], train, y_train, test)
        row = probability_scores(found, y_test) | {"detail": detail(layer(test), original[held])}
        if y.max() > 1 and x.shape == original.shape:
            layer = layer_without(stage, 2, seed)
            layer.adapt(train, y_train, verbose=0)
            row["picture"] = knn_accuracy(5, layer(train), y_train, layer(test), y_test)
        rows.append(row)
    return pd.DataFrame(rows).mean().to_frame().T.assign(without=stage)


def job(stage: str, seed: int, data: Path, name: str, x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    return measure(stage, seed, prepared(data, name, "original")[0], x, y)


def beyond_the_study(data: Path) -> None:
    """Two stages are for more rows, or more classes, than the study's sets have."""

    def accuracy(stage, size, x, y, seen, train, test) -> float:
        layer = layer_without(stage, size)
        layer.adapt(x[seen], y[seen], verbose=0)
        return 100 * knn_accuracy(5, layer(x[train]), y[train], layer(x[test]), y[test])

    frame, y = load(data, "letter-26")
    distinct = np.random.default_rng(0).permutation(np.flatnonzero(~frame.duplicated()))
    train, test = np.split(distinct, [2 * len(distinct) // 3])
    jobs = {"error-weighted centres": (None, frame.to_numpy(float), y, train, train, test)}
    x, y, is_test = banking(data)
    is_new = np.isin(y, np.random.default_rng(0).permutation(77)[:27])
    jobs["halfway layout"] = 16, x, y, ~is_new & ~is_test, is_new & ~is_test, is_new & is_test
    for stage, given in jobs.items():
        found = (accuracy(s, *given) for s in ("nothing", stage))
        print(stage, "with and without:", *(f"{value:.2f}" for value in found))


def report(results: pd.DataFrame) -> None:
    table = results.pivot_table(["accuracy", "picture", "detail", "log_loss"], "without", "variant")
    print(table.round(4).to_string())


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--output", type=Path, required=True, help="the CSV to add results to")
    arguments.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--workers", type=int, default=2)
    args = arguments.parse_args()
    names = set_names(args.data)
    sets = [
        (n, variant) for n in names if n not in development_half(names) for variant in NOISE_SCALES
    ]
    tasks = [
        (
            name,
            variant,
            {
                f"{s}, seed {args.seed}": functools.partial(job, s, args.seed, args.data, name)
                for s in args.stages
            },
        )
        for name, variant in sets
    ]
    report(run(tasks, args.data, args.output, args.workers))
    beyond_the_study(args.data.parent)


if __name__ == "__main__":
    main()

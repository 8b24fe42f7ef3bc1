"""Switch off each stage of `NonlinearLayer` in turn, on the study's sets and the picture sets.

It resumes from its output. Stages of the layout share one fit of the regressions.
"""

import dataclasses
import functools
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import knn_accuracy, load, parser
from representations import banking
from sklearn.neighbors import NearestNeighbors
from study_data import FOLDS, NOISE_SCALES, prepared, run, set_names, splits

import keras_nntrf as nntrf
from keras_nntrf.data.sampling import sample_rows
from keras_nntrf.data.scaling import Scaling, cap_outliers
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import read_table
from keras_nntrf.methods.kernel.blend import fit_blend
from keras_nntrf.methods.kernel.layout import lay_out
from keras_nntrf.methods.kernel.settings import FEATURE_MAPS, KernelSettings

FULL = KernelSettings()
without = functools.partial(dataclasses.replace, FULL)


def without_map(name: str) -> KernelSettings:
    return without(feature_maps=tuple(pair for pair in FULL.feature_maps if pair[0] != name))


OF_THE_FIT = {
    "nothing": FULL,
    **{f"{name} map": without_map(name) for name in FEATURE_MAPS},
    "error-weighted centres": without(error_weighted_centers=False),
}
OF_THE_LAYOUT = {
    "calibration": without(calibrate=False),
    "separation": without(offset_spreads=(FULL.offset_spreads[0],) * 2),
    "halfway layout": without(halfway_tolerance=None),
}


def detail(outputs: np.ndarray, original: np.ndarray) -> float:
    """The share of a row's 10 nearest rows in the original columns that stay so in the outputs."""
    found, wanted = (
        NearestNeighbors(n_neighbors=10).fit(x).kneighbors()[1] for x in (outputs, original)
    )
    return float((found[:, :, None] == wanted[:, None]).any(axis=2).mean())


def measure(
    stage: str, seed: int, original: np.ndarray, x: np.ndarray, y: np.ndarray
) -> pd.DataFrame:
    rows, layouts = [], {stage: OF_THE_FIT[stage], **(OF_THE_LAYOUT if stage == "nothing" else {})}
    for (train, y_train, test, y_test), (_, held) in zip(
        splits(x, y), FOLDS.split(x, y), strict=True
    ):
        start, table = time.process_time(), read_table(Source(train, y_train), "classification")
        table = sample_rows(cap_outliers(table), len(table), seed)
        scaling = Scaling.for_network(table)
        fit = fit_blend(table, scaling, seed, OF_THE_FIT[stage], lambda: None)
        seconds = time.process_time() - start
        for name, settings in layouts.items():
            row = {"without": name, "seconds": seconds}
            sizes = {"": (min(10, x.shape[1]), "auto")} | (
                {"picture_": (2, 5)} if y.max() > 1 else {}
            )
            for prefix, (size, k) in sizes.items():
                embed = lay_out(fit, size, settings).apply
                z_train, z_test = (embed(np.float32(scaling.apply(part))) for part in (train, test))
                row[f"{prefix}accuracy"] = 100 * knn_accuracy(k, z_train, y_train, z_test, y_test)
                row[f"{prefix}detail"] = 100 * detail(z_test, original[held])
            rows.append(row)
    return pd.DataFrame(rows).groupby("without").mean().reset_index()


def job(stage: str, seed: int, data: Path, name: str, x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    return measure(stage, seed, prepared(data, name, "original")[0], x, y)


def beyond_the_study(data: Path) -> None:
    """Two stages are for more rows, or more classes, than the study's sets have."""

    def accuracy(settings, size, x, y, seen, train, test) -> float:
        layer = nntrf.NonlinearLayer(size, task="classification", seed=0)
        layer._kernel_settings = settings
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
        found = (accuracy(s, *given) for s in (FULL, (OF_THE_FIT | OF_THE_LAYOUT)[stage]))
        print(stage, "with and without:", *(f"{value:.2f}" for value in found))


def report(results: pd.DataFrame) -> None:
    study = results[results["set"] != "digits"]
    table = study.pivot_table(["accuracy", "detail"], "without", "variant")
    pictures = results[results.variant == "original"].groupby("without")
    for column in ("picture_accuracy", "picture_detail", "seconds"):
        table[column, "original"] = pictures[column].mean()
    print(table.round(2).to_string())


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--output", type=Path, required=True, help="the CSV to add results to")
    arguments.add_argument("--stages", nargs="+", choices=OF_THE_FIT, default=list(OF_THE_FIT))
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--workers", type=int, default=2)
    args = arguments.parse_args()
    sets = [(name, variant) for name in set_names(args.data) for variant in NOISE_SCALES]
    tasks = [
        (
            name,
            variant,
            {
                f"{s}, seed {args.seed}": functools.partial(job, s, args.seed, args.data, name)
                for s in args.stages
            },
        )
        for name, variant in [*sets, ("digits", "original")]
    ]
    report(run(tasks, args.data, args.output, args.workers))
    beyond_the_study(args.data.parent)


if __name__ == "__main__":
    main()

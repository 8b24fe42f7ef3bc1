"""Switch off each stage of `KernelRidgeLayer` in turn, on the study's sets that were not
used in development. It resumes from its output.
"""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pandas as pd
from common import load, parser, probability_scores
from study_data import NOISE_SCALES, development_half, run, set_names, splits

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
}


def probabilities(stage: str, train: np.ndarray, y: np.ndarray, test: np.ndarray) -> np.ndarray:
    layer = nntrf.KernelRidgeLayer(task="classification", seed=0)
    layer._kernel_settings = STAGES[stage]
    layer.adapt(train, y, verbose=0)
    found = np.zeros((len(test), y.max() + 1))
    found[:, layer.classes] = layer(test)
    return found


def job(stage: str, x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    rows = [probability_scores(probabilities(stage, *fold[:3]), fold[3]) for fold in splits(x, y)]
    return pd.DataFrame(rows).mean().to_frame().T.assign(without=stage)


def beyond_the_study(data: Path) -> None:
    """The choice of centres is for more rows than the study's sets have."""
    frame, y = load(data, "letter-26")
    x, y = frame.to_numpy(float), pd.factorize(y)[0]
    distinct = np.random.default_rng(0).permutation(np.flatnonzero(~frame.duplicated()))
    train, test = np.split(distinct, [2 * len(distinct) // 3])
    for stage in ("nothing", "error-weighted centres"):
        found = probabilities(stage, x[train], y[train], x[test])
        print(f"letter-26 without {stage}: {np.mean(found.argmax(axis=1) == y[test]):.2%}")


def report(results: pd.DataFrame) -> None:
    print(results.pivot_table(["accuracy", "log_loss"], "without", "variant").round(4).to_string())


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--output", type=Path, required=True, help="the CSV to add results to")
    arguments.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    arguments.add_argument("--workers", type=int, default=2)
    args = arguments.parse_args()
    names = set_names(args.data)
    sets = [
        (n, variant) for n in names if n not in development_half(names) for variant in NOISE_SCALES
    ]
    jobs = {stage: functools.partial(job, stage) for stage in args.stages}
    tasks = [(name, variant, jobs) for name, variant in sets]
    report(run(tasks, args.data, args.output, args.workers))
    beyond_the_study(args.data.parent)


if __name__ == "__main__":
    main()

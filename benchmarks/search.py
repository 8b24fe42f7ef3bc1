"""Time the paper's whole grid against R's nnet and FNN, in a new process."""

import tempfile
import time
from pathlib import Path

import numpy as np
from common import (
    add_release_option,
    has_r,
    in_new_process,
    load_or_make,
    megabytes,
    parser,
    run_r,
    show,
    timed,
)
from sklearn.model_selection import StratifiedKFold

import keras_nntrf as nntrf

FOLDS = StratifiedKFold(3, shuffle=True, random_state=0)


class TimedTuner(nntrf.NNTrfTuner):
    """Splits the trial loop's time into the trials' own work and the rest."""

    working = 0.0

    def on_search_begin(self) -> None:
        self.looping = -time.perf_counter()

    def on_search_end(self) -> None:
        self.looping += time.perf_counter()

    def run_trial(self, trial):
        self.working -= time.perf_counter()
        result = super().run_trial(trial)
        self.working += time.perf_counter()
        return result


def ours(x: np.ndarray, y: np.ndarray) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        tuner = TimedTuner(nntrf.NNTrfHyperModel.from_paper(cv=FOLDS), directory=folder)
        seconds = timed(lambda: tuner.search(x, y, verbose=0))
    return {
        "seconds": seconds,
        "best": tuner.results().knn_score[0],
        "in_trials": tuner.working,
        "bookkeeping_ms": 1000 * (tuner.looping - tuner.working) / len(tuner.results()),
        "peak_mb": megabytes("peak"),
    }


def baseline(x: np.ndarray, y: np.ndarray) -> dict:
    fold = np.zeros(len(y))
    for index, (_, test) in enumerate(FOLDS.split(x, y)):
        fold[test] = index
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        codes = np.unique(y, return_inverse=True)[1]
        np.savetxt(path, np.column_stack([x, codes, fold]), delimiter=",")
        seconds, best = run_r("search_nnet.R", path)
    return {"r_seconds": seconds, "r_best": best}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--sets",
        nargs="+",
        default=["vehicle", "doughnut-10000"],
        help="files' names, or doughnut-ROWS",
    )
    arguments.add_argument(
        "--baseline", nargs="*", default=["vehicle"], help="the sets to run in R as well"
    )
    add_release_option(arguments)
    args = arguments.parse_args()
    with_r = args.baseline if args.baseline and has_r("nnet", "FNN") else []
    for name in args.sets:
        x, y = load_or_make(args.data, name)
        row = {"set": name, **in_new_process(ours, x, y)}
        if name in with_r:
            row |= baseline(x, y)
            row["speed_up"] = row["r_seconds"] / row["seconds"]
        if args.release:
            row["release_seconds"] = in_new_process(ours, x, y, release=args.release)["seconds"]
        show([row])


if __name__ == "__main__":
    main()

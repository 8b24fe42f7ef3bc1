"""What the benchmarks share: data files, R, timing and tables."""

import argparse
import concurrent.futures
import contextlib
import csv
import multiprocessing
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import keras_nntrf as nntrf


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--data", type=Path, required=True, help="a folder that holds NAME.csv[.gz] at any depth"
    )
    return result


def run_parts(description: str | None, parts: list[Callable[[Path], None]]) -> None:
    """A script's `main`: run the parts that `--parts` names, or all, on the folder of data."""
    arguments, by_name = parser(description), {part.__name__: part for part in parts}
    arguments.add_argument("--parts", nargs="+", choices=by_name, default=list(by_name))
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    for name in args.parts:
        by_name[name](args.data)


def find(data: Path, name: str) -> Path:
    paths = sorted([*data.rglob(f"{name}.csv"), *data.rglob(f"{name}.csv.gz")])
    if not paths:
        raise SystemExit(f"No {name}.csv or {name}.csv.gz under {data}.")
    return paths[0]


def load(data: Path, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """A file's columns, and its last one as the labels. "digits" is scikit-learn's."""
    if name == "digits":
        frame, y = load_digits(return_X_y=True, as_frame=True)
        return frame, y.to_numpy()
    frame = pd.read_csv(find(data, name))
    return frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy()


def doughnut(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    return nntrf.datasets.make_doughnut(rows, num_noise=8, rotate=True, seed=seed)


def load_or_make(data: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A numeric file, or the noisy rotated doughnut for a name like "doughnut-10000"."""
    if name.startswith("doughnut-"):
        return doughnut(int(name.removeprefix("doughnut-")))
    frame, y = load(data, name)
    return frame.to_numpy(float), y


def categorical_columns(data: Path, name: str) -> list[str]:
    """The columns that a manifest.csv in or above the folder marks as categories."""
    for path in (data / "manifest.csv", data.parent / "manifest.csv"):
        if path.exists():
            with path.open(encoding="utf-8") as file:
                for row in csv.DictReader(file):
                    if row["name"] == name:
                        return [
                            column for column in row["categorical_columns"].split("|") if column
                        ]
    return []


def knn_scores(k: int | str, train, y_train, test, task: str = "auto") -> np.ndarray:
    """The package's KNN, so that every reducer gets the same choice of k."""
    knn = nntrf.KNNLayer(k, task=task)
    knn.adapt(np.asarray(train), y_train)
    return np.asarray(knn(np.asarray(test)))


def knn_accuracy(k: int | str, train, y_train, test, y_test) -> float:
    chosen = knn_scores(k, train, y_train, test).argmax(axis=1)
    return float(np.mean(np.unique(y_train)[chosen] == y_test))


def has_r(*packages: str) -> bool:
    command = ["Rscript", "-e", "; ".join(f"library({package})" for package in packages)]
    if shutil.which("Rscript") and subprocess.run(command, capture_output=True).returncode == 0:
        return True
    print(f"Skipping R: Rscript with {' and '.join(packages)} was not found.")
    return False


def run_r(script: str, *args: object) -> list[float]:
    """The numbers that a script beside this file prints."""
    command = ["Rscript", str(Path(__file__).with_name(script)), *map(str, args)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [float(word) for word in output.split()]


def timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def megabytes(when: str) -> float:
    """This process's resident memory on Linux, "now" or at its "peak"."""
    key = {"now": "VmRSS:", "peak": "VmHWM:"}[when]
    return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) / 1024


def add_release_option(arguments: argparse.ArgumentParser) -> None:
    arguments.add_argument(
        "--release", type=Path, help="a checkout of another version, to time in the same run"
    )


def in_new_process(
    function: Callable[..., dict], *args: object, release: Path | None = None
) -> dict:
    """Run with nothing loaded yet and a peak memory of its own, on this version or on `release`."""
    with process_for(release) as pool:
        return pool.submit(function, *args).result()


@contextlib.contextmanager
def process_for(release: Path | None) -> Iterator[concurrent.futures.Executor]:
    """A new process that imports this version, or `release`."""
    context, before = multiprocessing.get_context("spawn"), list(sys.path)
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        sys.path[:0] = [str(release)] if release else []  # which the new process inherits
        try:
            pool.submit(int).result()
        finally:
            sys.path[:] = before
        yield pool


def show(rows: list[dict] | pd.DataFrame) -> None:
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format), flush=True)


def probability_scores(probabilities: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """How right and how honest the probabilities of class indices `y` are.

    The log loss clips probabilities at 0.0001, so that one row cannot decide a mean. The
    calibration error is the mean gap between confidence and accuracy in ten bins of confidence.
    """
    probabilities = np.pad(
        probabilities, [(0, 0), (0, 1 + max(y.max() - probabilities.shape[1], -1))]
    )
    confidence, is_right = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    gaps = np.bincount(np.minimum(10 * confidence, 9).astype(int), confidence - is_right)
    return {
        "accuracy": is_right.mean(),
        "log_loss": -np.log(probabilities[np.arange(len(y)), y].clip(1e-4)).mean(),
        "confidence": confidence.mean(),
        "calibration_error": np.abs(gaps).sum() / len(y),
    }


def pipeline_probabilities(layers: list, train, y_train, test, **keywords) -> np.ndarray:
    """With a column for every class index up to the highest in `y_train`."""
    nntrf.adapt_pipeline(layers, train, y_train, verbose=0, **keywords)
    for layer in layers:
        test = np.asarray(layer(test))
    probabilities = np.zeros((len(test), y_train.max() + 1))
    probabilities[:, layers[-1].classes] = test
    return probabilities

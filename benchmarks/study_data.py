"""The study's data sets, and running a job per set in resumable, single-core workers."""

import concurrent.futures
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from common import categorical_columns, load
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

import keras_nntrf as nntrf

MAX_ROWS = 3000
NOISE_SCALES = {"original": None, "noisy": 12**0.5}
FOLDS = StratifiedKFold(3, shuffle=True, random_state=0)
KEY = ["set", "variant", "job"]


def set_names(folder: Path) -> list[str]:
    paths = [*folder.glob("*.csv"), *folder.glob("*.csv.gz")]
    names = {path.name.removesuffix(".gz").removesuffix(".csv") for path in paths}
    return sorted(names - {"manifest"}, key=str.lower)


def development_half(names: list[str]) -> list[str]:
    """Every other set by name. Versions of one set, which start alike, stay on one side."""
    stems = sorted({name[:3].lower() for name in names})
    return [name for name in names if name[:3].lower() in stems[::2]]


def prepared(folder: Path, name: str, variant: str) -> tuple[np.ndarray, np.ndarray]:
    """Distinct rows, at most MAX_ROWS, one-hot and standardised, with the variant's noise."""
    frame, y = load(folder, name)
    distinct = np.flatnonzero(~frame.assign(_label=y).duplicated())
    rows = np.random.default_rng(0).permutation(distinct)[:MAX_ROWS]
    encoder = nntrf.TableEncoder(categorical=categorical_columns(folder, name), dtype="float64")
    encoder.adapt(frame.iloc[rows])
    x = np.nan_to_num(StandardScaler().fit_transform(np.asarray(encoder(frame.iloc[rows]))))
    if NOISE_SCALES[variant] is not None:
        x = nntrf.datasets.add_noise_features(x, 20, scale=NOISE_SCALES[variant], seed=0)
    return x, np.unique(y[rows], return_inverse=True)[1]


def splits(x: np.ndarray, y: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Training rows, their labels, test rows and theirs, standardised inside each fold."""
    for train, test in FOLDS.split(x, y):
        scaler = StandardScaler().fit(x[train])
        yield scaler.transform(x[train]), y[train], scaler.transform(x[test]), y[test]


def _work(jobs: dict[str, Callable], folder: Path, name: str, variant: str) -> pd.DataFrame:
    warnings.simplefilter("ignore")
    x, y = prepared(folder, name, variant)
    parts = [job(x, y).assign(set=name, variant=variant, job=key) for key, job in jobs.items()]
    return pd.concat(parts)


def run(
    tasks: list[tuple[str, str, dict[str, Callable]]], folder: Path, output: Path, workers: int
) -> pd.DataFrame:
    """Run each (set, variant, jobs) whose jobs `output` lacks, and add their rows to it."""
    results = pd.read_csv(output) if output.exists() else pd.DataFrame(columns=KEY)
    done = set(results[KEY].itertuples(index=False, name=None))
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
    os.environ.update(dict.fromkeys(threads, "1"))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        futures = []
        for name, variant, jobs in tasks:
            if left := {key: job for key, job in jobs.items() if (name, variant, key) not in done}:
                futures.append(pool.submit(_work, left, folder, name, variant))
        try:
            for count, future in enumerate(concurrent.futures.as_completed(futures), start=1):
                rows = future.result()
                results = pd.concat([results, rows]).sort_values(KEY, kind="stable")
                results.to_csv(output.with_suffix(".partial"), index=False, float_format="%.4g")
                output.with_suffix(".partial").replace(output)
                print(f"{count}/{len(futures)}", *rows[KEY[:2]].iloc[0], flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    return pd.read_csv(output)

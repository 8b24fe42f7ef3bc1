"""Kill searches, and start them together, in one folder. Count wrong models and stuck locks."""

import collections
import multiprocessing
import tempfile
import time
import warnings

import numpy as np

import keras_nntrf as nntrf

X, Y = nntrf.datasets.make_doughnut(600, num_noise=2, seed=0)
LABELS = Y, 1 - Y
TRIES = 20


def searched(folder: str | None, labels: int, overwrite: bool = False) -> np.ndarray:
    warnings.simplefilter("ignore")
    tuner = nntrf.NNTrfTuner(directory=folder, overwrite=overwrite)
    tuner.search(X, LABELS[labels], verbose=0)
    return np.asarray(tuner.get_best_models()[0](X))


def job(folder: str, labels: int, together, answers) -> None:
    together.wait()
    try:
        answers.put((labels, searched(folder, labels, overwrite=True)))
    except ValueError as error:
        if "Another search is running" not in str(error):
            raise
        answers.put((labels, None))


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["keras_nntrf.tuning.tuner"])
    right, counts = [searched(None, labels) for labels in (0, 1)], collections.Counter()

    def judge(what: str, labels: int, found: np.ndarray | None) -> None:
        is_right = found is not None and np.allclose(found, right[labels], atol=1e-5)
        counts[what, "refused" if found is None else "right" if is_right else "WRONG"] += 1

    def start(folder: str, all_labels: list[int]) -> tuple:
        together, answers = context.Barrier(len(all_labels) + 1), context.Queue()
        jobs = [
            context.Process(target=job, args=(folder, i, together, answers)) for i in all_labels
        ]
        for process in jobs:
            process.start()
        together.wait()
        return jobs, answers

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(TRIES):
            began = time.perf_counter()
            jobs, answers = start(folder, [0, 1])
            found = [answers.get(timeout=300) for _ in jobs]
            duration = time.perf_counter() - began
            for labels, outputs in found:
                judge("started together", labels, outputs)
            winner = next(labels for labels, outputs in found if outputs is not None)
            judge("reopened", winner, nntrf.NNTrfTuner(directory=folder).get_best_models()[0](X))
        searched(folder, 0, overwrite=True)
        for delay in np.linspace(0.05, 1, TRIES) * duration:
            (process,), _ = start(folder, [0])
            time.sleep(delay)
            process.kill()
            process.join()
            judge("resumed after a kill", 0, searched(folder, 0))
    print(dict(counts))


if __name__ == "__main__":
    main()

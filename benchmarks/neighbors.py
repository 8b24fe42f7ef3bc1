"""Time `KNNLayer` against FAISS's exact, flat index, and measure `NonlinearLayer`'s call."""

import argparse

import faiss
import numpy as np
from common import add_release_option, doughnut, in_new_process, megabytes, show, timed

import keras_nntrf as nntrf

NUM_ROWS, NUM_QUERIES, K = 100_000, 10_000, 5


def against_faiss(width: int) -> dict:
    """On Gaussian rows, with the best of three runs each. Both times include any index."""
    generator = np.random.default_rng(0)
    rows = generator.standard_normal((NUM_ROWS, width), np.float32)
    queries = generator.standard_normal((NUM_QUERIES, width), np.float32)
    targets = generator.standard_normal(NUM_ROWS)
    layer = nntrf.KNNLayer(K)
    layer.adapt(rows, targets)

    def peer() -> np.ndarray:
        index = faiss.IndexFlatL2(width)
        index.add(rows)
        return targets[index.search(queries, K)[1]].mean(axis=1)

    ours, theirs = (min(timed(run) for _ in range(3)) for run in (lambda: layer(queries), peer))
    agree = np.isclose(np.asarray(layer(queries))[:, 0], peer(), atol=1e-5).mean()
    return {
        "columns": width,
        "seconds": ours,
        "faiss": theirs,
        "ratio": ours / theirs,
        "agree": agree,
    }


def nonlinear_call() -> dict:
    """The memory that one call on 100,000 rows of 10 columns adds to the process's peak."""
    x, y = doughnut(NUM_ROWS)
    layer = nntrf.NonlinearLayer(seed=0)
    layer.adapt(x[:1500], y[:1500], verbose=0)
    layer(x[:10])
    before = megabytes("now")
    return {"seconds": timed(lambda: layer(x)), "added_mb": megabytes("peak") - before}


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--columns", type=int, nargs="+", default=[3, 10, 32])
    add_release_option(arguments)
    args = arguments.parse_args()
    for release in [None, args.release] if args.release else [None]:
        show([in_new_process(against_faiss, width, release=release) for width in args.columns])
        show([in_new_process(nonlinear_call, release=release)])

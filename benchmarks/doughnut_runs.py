"""Redraw the paper's figures 3 and 4: runs on the doughnut, by size, iterations and restarts."""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from common import doughnut
from paper_grid import accuracies

ITERATIONS = (10, 100, 1000)
METHODS = ("No sigmoid", "Sigmoid", "MLP")


def one_seed(rows: int, seed: int, restarts: int) -> pd.DataFrame:
    x, y = doughnut(rows)
    cut = int(0.6 * rows)
    fold = x[:cut], y[:cut], x[cut:], y[cut:]
    table = pd.DataFrame(accuracies(fold, range(1, 11), ITERATIONS, [1], restarts, seed))
    method = table.sigmoid.map({0: "No sigmoid", 1: "Sigmoid"}).fillna("MLP")
    return table.assign(method=method, seed=seed, restarts=restarts)


def draw(results: pd.DataFrame, path: Path) -> None:
    fig, axes = plt.subplots(3, 4, figsize=(12, 7), layout="constrained", sharex=True, sharey="col")
    panels = list(
        itertools.product(("Figure 3: runs above 80%", "Figure 4: mean accuracy"), (1, 5))
    )
    for method, row in zip(METHODS, axes, strict=True):
        for (title, restarts), ax in zip(panels, row, strict=True):
            runs = results[(results.method == method) & (results.restarts == restarts)]
            values = runs.accuracy > 0.8 if "above" in title else runs.accuracy
            means = 100 * values.groupby([runs["size"], runs.iterations]).mean().unstack()
            ax.plot(means, marker="o", markersize=3, label=[f"{n} iterations" for n in means])
            ax.set(xticks=means.index, ylabel=f"{method} (%)")
            if method == METHODS[0]:
                ax.set_title(f"{title}\nrestarts={restarts}")
    for ax in axes[-1]:
        ax.set_xlabel("size")
    axes[0, 2].legend(fontsize="small")
    fig.savefig(path, dpi=85)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--rows", type=int, default=10_000)
    arguments.add_argument("--seeds", type=int, default=10)
    arguments.add_argument(
        "--cache", type=Path, default=Path("build/doughnut"), help="to resume from"
    )
    arguments.add_argument("--figure", type=Path, default=Path("doughnut_runs.png"))
    args = arguments.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    parts = []
    for seed, restarts in itertools.product(range(args.seeds), (1, 5)):
        path = args.cache / f"{args.rows}-{seed}-{restarts}.csv"
        if not path.exists():
            one_seed(args.rows, seed, restarts).to_csv(path, index=False)
        parts.append(pd.read_csv(path))
    draw(pd.concat(parts, ignore_index=True), args.figure)


if __name__ == "__main__":
    main()

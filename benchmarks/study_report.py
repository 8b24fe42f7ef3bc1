"""Turn the study's CSV into tables, and redraw the paper's figures 5-7."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scipy.stats
from study_data import development_half

PEERS = {"knn": "KNN", "pca": "PCA + KNN", "mlp": "the MLP"}
DUELS = [("nonlinear_auto", "better"), ("nonlinear_auto", "lightgbm"), ("nntrf_auto", "nca_auto")]
DUELS += [("paper", peer) for peer in PEERS]
TIE = 0.5  # points of accuracy
VARIANTS = ["original", "noisy"]


def duel(first: pd.Series, second: pd.Series) -> dict:
    """The p is that of a two-sided Wilcoxon signed-rank test."""
    lead = (first - second).round(6)
    return {
        "lead": round(lead.mean(), 1),
        "wins": (lead > TIE).sum(),
        "losses": (lead < -TIE).sum(),
        "p": f"{scipy.stats.wilcoxon(lead).pvalue:.2g}",
        "worst": lead.nsmallest(4).round(1).to_dict(),
    }


def tables(results: pd.DataFrame, accuracy: pd.DataFrame) -> None:
    means = accuracy.groupby("variant").mean().T[VARIANTS]
    seconds = results[results.variant == "original"].groupby("method").seconds.mean()
    print(means.assign(seconds=seconds).round(2).to_string(), end="\n\n")

    sets = accuracy.index.get_level_values("set")
    half = np.where(sets.isin(development_half(list(sets))), "development", "confirmation")
    print(accuracy.groupby([half, "variant"]).mean().T.round(2).to_string(), end="\n\n")

    for variant in VARIANTS:
        for ours, peer in DUELS:
            found = duel(accuracy.loc[variant, ours], accuracy.loc[variant, peer])
            print(f"{variant}, {ours} against {peer}:", *(f"{k} {v}" for k, v in found.items()))

    chosen = results.groupby(["variant", "method"])[["k", "iterations", "size", "sigmoid"]].mean()
    print(chosen.dropna(how="all").round(2).to_string())


def probabilities(results: pd.DataFrame) -> None:
    scored = results.dropna(subset="log_loss")
    scored = scored.assign(overconfidence=scored.confidence - scored.accuracy)
    names = ["log_loss", "calibration_error", "overconfidence"]
    print(scored.pivot_table(names, "method", "variant").round(4).to_string(), end="\n\n")
    losses = scored.pivot(index=["variant", "set"], columns="method", values="log_loss")
    print("Sets on which kernel_ridge has the lower log loss:")
    print(losses.gt(losses.kernel_ridge, axis=0).groupby("variant").sum().T.to_string(), end="\n\n")


def figure(accuracy: pd.DataFrame, path: Path) -> None:
    fig, axes = plt.subplots(2, 3, figsize=(11, 7), layout="constrained", sharex=True, sharey=True)
    for variant, row in zip(VARIANTS, axes, strict=True):
        error = 100 - accuracy.loc[variant]
        for number, (peer, ax) in enumerate(zip(PEERS, row, strict=True), start=5):
            ax.axline((0, 0), slope=1, color="0.6", linewidth=1)
            ax.scatter(error[peer], error["paper"], s=22, label="the paper's grid")
            ax.scatter(error[peer], error["nonlinear_auto"], 22, marker="x", label="NonlinearLayer")
            ax.set(xlabel=f"error of {PEERS[peer]} (%)", title=f"Figure {number}, {variant} sets")
        row[0].set_ylabel("our error under KNN (%)")
    axes[0, 0].legend()
    fig.savefig(path, dpi=85)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("results", type=Path, help="the output of study.py")
    arguments.add_argument("--figure", type=Path, default=Path("errors.png"))
    args = arguments.parse_args()
    results = pd.read_csv(args.results)
    accuracy = 100 * results.pivot(index=["variant", "set"], columns="method", values="accuracy")
    accuracy["better"] = accuracy[["forest", "svm"]].max(axis=1)
    probabilities(results)
    tables(results, accuracy)
    figure(accuracy, args.figure)


if __name__ == "__main__":
    main()

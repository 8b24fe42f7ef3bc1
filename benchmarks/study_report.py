"""Turn the study's CSV into Markdown tables, and redraw the paper's figures 5-7."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scipy.stats
from study_data import development_half

NAMES = {
    "knn5": "5-NN, all columns",
    "pca5": "PCA + 5-NN",
    "lda5": "LDA + 5-NN",
    "nca5": "NCA + 5-NN",
    "paper5": "`NNTrfLayer(decay=0)` + 5-NN",
    "nntrf5": "**`NNTrfLayer()` + 5-NN**",
    "knn": "KNN, all columns",
    "pca": "PCA + KNN",
    "lda": "LDA + KNN",
    "nca": "NCA + KNN",
    "mlp": "MLP, the paper's grid",
    "paper": "nntrf + KNN, the paper's grid",
    "nntrf": "**`NNTrfTuner()`**",
    "forest": "Random forest",
    "svm": "RBF SVM",
    "better": "The better of forest and SVM on each set",
}
TIE = 0.5  # points of accuracy
VARIANTS = ["original", "noisy"]
# Tables 2 and 3 of the paper: the mean chosen k, iterations, size and share of sigmoid.
PUBLISHED = {
    "original": {
        "knn": "5.0 - - -",
        "mlp": "- 286 6.8 -",
        "paper": "5.3 318 7.2 0.30",
        "pca": "5.4 - 7.6 -",
    },
    "noisy": {
        "knn": "6.4 - - -",
        "mlp": "- 313 6.1 -",
        "paper": "5.9 259 7.2 0.32",
        "pca": "5.8 - 6.6 -",
    },
}


def markdown(header: list[str], rows: list[list[str]]) -> None:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    print("\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]), end="\n\n")


def duel(first: pd.Series, second: pd.Series) -> str:
    """The mean lead, wins-ties-losses, and the two-sided Wilcoxon signed-rank p."""
    lead = (first - second).round(6)
    counts = f"{(lead > TIE).sum()}-{(lead.abs() <= TIE).sum()}-{(lead < -TIE).sum()}"
    p = scipy.stats.wilcoxon(lead).pvalue if lead.any() else 1.0
    return f"{lead.mean():+.1f}, {counts}, " + ("p < 0.001" if p < 0.001 else f"p = {p:.2g}")


def tables(results: pd.DataFrame, accuracy: pd.DataFrame) -> None:
    means = accuracy.groupby("variant").mean().map("{:.1f}".format)
    seconds = results[results.variant == "original"].groupby("method").seconds.mean()
    for ours, tuned in (("nntrf5", False), ("nntrf", True)):
        variants = VARIANTS + ["weak_noise"] * (not tuned)
        rows = [
            [
                NAMES[method],
                *means.loc[variants, method],
                f"{seconds[method]:.2f}" if pd.notna(seconds.get(method)) else "",
                *(
                    duel(accuracy.loc[v, ours], accuracy.loc[v, method]) * (method != ours)
                    for v in VARIANTS
                ),
            ]
            for method in NAMES
            if method.endswith("5") != tuned
        ]
        header = [variant.replace("_", " ").capitalize() for variant in variants]
        markdown(["Method", *header, "Seconds", "Our lead, original", "Our lead, noisy"], rows)

    pairs = [("paper", "knn"), ("paper", "pca"), ("paper", "mlp")]
    rows = [
        [NAMES[b], *(duel(accuracy.loc[v, a], accuracy.loc[v, b]) for v in VARIANTS)]
        for a, b in pairs
    ]
    markdown(["The paper's nntrf + KNN against", "Original", "Noisy"], rows)

    digits = {"k": 1, "iterations": 0, "size": 1, "sigmoid": 2}
    chosen, rows = results.groupby(["variant", "method"])[list(digits)].mean(), []
    for variant, methods in PUBLISHED.items():
        for method, published in methods.items():
            cells = zip(
                chosen.loc[variant, method], digits.values(), published.split(), strict=True
            )
            rows.append(
                [
                    variant,
                    NAMES[method],
                    *(f"{ours:.{n}f} ({paper})" * (paper != "-") for ours, n, paper in cells),
                ]
            )
    markdown(["Sets", "Method", *digits], rows)

    sets = accuracy.index.get_level_values("set")
    half = np.where(sets.isin(development_half(list(sets))), "development", "confirmation")
    shown = ["nca5", "paper5", "nntrf5", "paper", "nntrf", "better"]
    halves = accuracy.groupby([half, "variant"])[shown].mean().map("{:.1f}".format)
    rows = [[*key, *row] for key, row in halves.iterrows() if key[1] in VARIANTS]
    markdown(["Half", "Sets", *(NAMES[method] for method in shown)], rows)

    for variant in VARIANTS:
        for ours, peer in (("nntrf5", "nca5"), ("nntrf", "better")):
            worst = (accuracy.loc[variant, ours] - accuracy.loc[variant, peer]).nsmallest(5)
            print(f"{variant}, {ours} against {peer}:", worst.round(1).to_dict())


def figure(accuracy: pd.DataFrame, path: Path) -> None:
    fig, axes = plt.subplots(2, 3, figsize=(11, 7), layout="constrained", sharex=True, sharey=True)
    for variant, row in zip(VARIANTS, axes, strict=True):
        error = 100 - accuracy.loc[variant]
        for number, (peer, ax) in enumerate(zip(("knn", "pca", "mlp"), row, strict=True), start=5):
            ax.axline((0, 0), slope=1, color="0.6", linewidth=1)
            ax.scatter(error[peer], error["paper"], s=22, label="the paper's grid")
            ax.scatter(error[peer], error["nntrf"], s=22, marker="x", label="NNTrfTuner()")
            ax.set(
                xlabel=f"error of {NAMES[peer].split(',')[0]} (%)",
                title=f"Figure {number}, {variant} sets",
            )
        row[0].set_ylabel("error of nntrf + KNN (%)")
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
    tables(results, accuracy)
    figure(accuracy, args.figure)


if __name__ == "__main__":
    main()

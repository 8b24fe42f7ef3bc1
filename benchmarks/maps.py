"""Questions to a map: spotting new classes, learning from few labels, and keeping a layout."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from common import find, load, run_parts, show, timed
from sklearn.datasets import make_blobs
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier, LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading
from study_data import set_names

import keras_nntrf as nntrf

# The methods were developed on the first group of each pair of lists, and not on the second.
NOVELTY_SETS = (
    [
        "digits",
        "banking77",
        "pendigits-10",
        "letter-26",
        "sat",
        "segment-7",
        "vowel",
        "zip",
        "yeast",
    ],
    ["glass", "vehicle", "page-blocks-5", "led-24"],
)
FEW_LABEL_SETS = (
    [
        "digits",
        "banking77",
        "pendigits-10",
        "sat",
        "segment-7",
        "zip",
        "dna",
        "waveform",
        "vehicle",
    ],
    ["spambase", "twonorm", "phoneme", "led-24", "ion"],
)
UPDATE_SETS = ["digits", "pendigits-10", "sat", "vehicle", "spambase"]
REDUCERS = [nntrf.NonlinearLayer, nntrf.NNTrfLayer, nntrf.DeepMetricLayer]


def prepared(data: Path, name: str, most: int = 3000) -> tuple[np.ndarray, np.ndarray]:
    """Distinct rows in random order, one-hot and standardised."""
    if name == "banking77":
        x = np.load(find(data, name).with_name("banking77-minilm.npy")).astype(float)
        y, most = pd.read_csv(find(data, name)).category.to_numpy(), len(x)
    else:
        frame, y = load(data, name)
        is_distinct = ~frame.duplicated().to_numpy()
        x, y = pd.get_dummies(frame[is_distinct]).to_numpy(float), y[is_distinct]
    rows = np.random.default_rng(0).permutation(len(x))[:most]
    return StandardScaler().fit_transform(x[rows]), np.unique(y[rows], return_inverse=True)[1]


def fitted(reducer: object, x: np.ndarray, y: np.ndarray, last: object = None, **keywords):
    steps = [reducer, last or nntrf.KNNLayer("auto")]
    return nntrf.adapt_pipeline(steps, x, y, verbose=0, **keywords)


def accuracy(model, x: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(model.predictor.decode(model(x)) == y))


def by_set(groups: tuple[list, list], trial: Callable[[str, int], dict], seeds: int) -> None:
    """Show each set's mean over the seeds, and then the means of the two groups and of all."""
    rows = [
        {"set": name, "developed on": not place, **trial(name, seed)}
        for place, names in enumerate(groups)
        for name in names
        for seed in range(seeds)
    ]
    means = pd.DataFrame(rows).groupby(["developed on", "set"], sort=False).mean()
    show(means.reset_index())
    show(means.groupby("developed on").mean().reset_index())
    show([means.mean()])


def novelty(data: Path) -> None:
    """A fifth of the classes are left out of training. The detector ignores the reducer's kind."""

    def trial(name: str, seed: int, noise: int) -> dict:
        x, y = prepared(data, name)
        if noise:
            x = nntrf.datasets.add_noise_features(x, noise, scale=12**0.5, seed=0)
        count = max(1, round((y.max() + 1) / 5))
        left_out = np.random.default_rng(0).permutation(y.max() + 1)[seed * count :][:count]
        is_train, is_new = np.arange(len(x)) < 0.7 * len(x), np.isin(y, left_out)
        train, labels = x[is_train & ~is_new], y[is_train & ~is_new]
        test, truth = x[~is_train], is_new[~is_train]
        quick = {"iterations": 5, "restarts": 1, "decay": 1.0, "task": "classification"}
        found = {
            "ours": fitted(nntrf.NNTrfLayer(**quick), train, labels, nntrf.KNNLayer()).novelty(
                test
            ),
            "no rows": fitted(
                nntrf.NNTrfLayer(**quick), train, labels, nntrf.MLPLayer(**quick)
            ).novelty(test),
            "nearest row": NearestNeighbors().fit(train).kneighbors(test, 1)[0][:, 0],
            "LOF": -LocalOutlierFactor(novelty=True).fit(train).score_samples(test),
            "forest": -IsolationForest(random_state=0).fit(train).score_samples(test),
        }
        flagged = {
            f"{way} flags": np.mean(found[way][~truth] > 0.95) for way in ("ours", "no rows")
        }
        return {way: roc_auc_score(truth, values) for way, values in found.items()} | flagged

    for noise in (0, 20):
        print(f"With {noise} noise columns")
        by_set(NOVELTY_SETS, lambda name, seed, noise=noise: trial(name, seed, noise), seeds=3)


def few_labels(data: Path) -> None:
    """Five labels per class. The score is on a third of the rows that no method has seen."""
    import umap

    def trial(name: str, seed: int) -> dict:
        x, y = prepared(data, name)
        x, y, test, y_test = (
            part[rows] for rows in np.split(np.arange(len(x)), [2 * len(x) // 3]) for part in (x, y)
        )
        order = np.random.default_rng(seed).permutation(len(x))
        known = np.concatenate([order[y[order] == c][:5] for c in np.unique(y)])
        partial = np.where(np.isin(np.arange(len(x)), known), y, -1)
        reducers = [nntrf.NonlinearLayer(seed=seed, task="classification") for _ in range(2)]
        ours = fitted(reducers[0], x[known], y[known], unlabeled=x[partial < 0])
        mapper = umap.UMAP(n_components=10, random_state=seed).fit(x, partial)
        on_map = KNeighborsClassifier(3).fit(mapper.embedding_[known], y[known])
        return {
            "ours": accuracy(ours, test, y_test),
            "its held-out score": ours.reducer.held_out_score,
            "labelled alone": accuracy(fitted(reducers[1], x[known], y[known]), test, y_test),
            "logistic": LogisticRegression(max_iter=500)
            .fit(x[known], y[known])
            .score(test, y_test),
            "LabelSpreading": LabelSpreading("knn", max_iter=100)
            .fit(x, partial)
            .score(test, y_test),
            "UMAP": on_map.score(mapper.transform(test), y_test),
        }

    by_set(FEW_LABEL_SETS, trial, seeds=3)


def harm_by_unlabeled(data: Path) -> None:
    """Six draws of four labels per class, on the study's sets with three classes or more."""
    folder, rows = find(data, "dna").parent, []
    for name in set_names(folder):
        x, y = prepared(folder, name)
        end = 2 * len(x) // 3
        for seed in range(12, 18) if y.max() > 1 else ():
            order = np.random.default_rng(seed).permutation(end)
            known = np.concatenate([order[y[order] == c][:4] for c in np.unique(y)])
            row = {"set": name}
            for way, more in {"alone": None, "helped": np.delete(x[:end], known, 0)}.items():
                reducer = nntrf.NonlinearLayer(seed=seed, task="classification")
                model = fitted(reducer, x[known], y[known], unlabeled=more)
                row[way] = 100 * accuracy(model, x[end:], y[end:])
            rows.append(row | {"gain": row["helped"] - row["alone"]})
    means = pd.DataFrame(rows).groupby("set").mean()
    show(means.assign(worst_draw=pd.DataFrame(rows).groupby("set").gain.min()).reset_index())
    show([means.mean()])


def unlabeled_cost(data: Path) -> None:
    x, y = make_blobs(100_050, 30, centers=10, cluster_std=8, random_state=0)

    def seconds(count: int) -> float:
        layer = nntrf.NonlinearLayer(seed=0)
        return timed(lambda: layer.adapt(x[:50], y[:50], unlabeled=x[50:][:count], verbose=0))

    seconds(100)
    show([{"rows": count, "seconds": seconds(count)} for count in (1000, 10_000, 100_000)])


def updates(data: Path) -> None:
    """A tenth more rows, with two outputs. Movement is a share of the earlier picture's spread."""
    rows = []
    for kind in REDUCERS:
        for name in UPDATE_SETS:
            x, y = prepared(data, name)
            old, new = 6 * len(x) // 10, 66 * len(x) // 100
            earlier = fitted(kind(2, seed=0), x[:old], y[:old])
            before, row = earlier.embed(x[:old]), {"reducer": kind.__name__, "set": name}
            row["earlier accuracy"] = accuracy(earlier, x[new:], y[new:])
            for way, guide in (("aligned", earlier), ("fresh", None)):
                model = fitted(kind(2, seed=1), x[:new], y[:new], align_to=guide)
                moved = ((model.embed(x[:old]) - before) ** 2).mean(axis=0).sum()
                row[f"{way} movement"] = np.sqrt(moved / before.var(axis=0).sum())
                row[f"{way} accuracy"] = accuracy(model, x[new:], y[new:])
            rows.append(row)
    show(rows)
    show(pd.DataFrame(rows).groupby("reducer").mean(numeric_only=True).reset_index())


if __name__ == "__main__":
    run_parts(__doc__, [novelty, few_labels, harm_by_unlabeled, unlabeled_cost, updates])

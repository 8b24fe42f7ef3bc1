"""Intervals, sets of classes, drift, and what a transformer does to the model after it."""

import sys
from collections.abc import Iterator
from pathlib import Path

import jobs
import lightgbm
import numpy as np
import pandas as pd
import skrub
import study_data
import tabarena
from common import find, probability_scores, run_parts, show
from sklearn.model_selection import TimeSeriesSplit, train_test_split
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf

COVERAGE = 0.9
MOST_ROWS = 10_000  # of a set's training rows
AMOUNTS = sorted(jobs.AMOUNTS - {"airfoil", "communities"})  # which are not among the jobs
CLASSES = ["titanic", "penguins", "telco", "flying-etiquette", "donations"]
ARENA_CLASSES = ["anneal", "credit-g", "MIC", "splice", "website_phishing"]


def tables(data: Path, job_names: list[str], arena_names: list[str]) -> Iterator[tuple]:
    """Each name with training rows, test rows, and their targets."""
    for name in [*job_names, *arena_names]:
        if name in job_names:
            x, new, y, truth = train_test_split(
                *jobs.job(data, name), test_size=1 / 3, random_state=0
            )
        else:
            (x, y), (new, truth) = tabarena.sides(data, name, develop=False)
        chosen = np.random.default_rng(0).permutation(len(x))[:MOST_ROWS]
        yield name, x.iloc[chosen], new, y.iloc[chosen], truth.to_numpy()


def for_peer(x: pd.DataFrame, y: pd.Series, new: pd.DataFrame) -> tuple:
    """skrub's encoding, with a quarter of the training rows set aside for calibrating."""
    vectorizer = skrub.TableVectorizer(high_cardinality=skrub.StringEncoder(random_state=0))
    parts = train_test_split(vectorizer.fit_transform(x).to_numpy(), y.to_numpy(), random_state=0)
    return *parts, vectorizer.transform(new).to_numpy()


def conformalized_quantiles(x: pd.DataFrame, y: pd.Series, new: pd.DataFrame) -> tuple:
    train, held, y_train, y_held, test = for_peer(x, y, new)
    low, high = (
        lightgbm.LGBMRegressor(objective="quantile", alpha=level, verbose=-1).fit(train, y_train)
        for level in ((1 - COVERAGE) / 2, (1 + COVERAGE) / 2)
    )
    misses = np.maximum(low.predict(held) - y_held, y_held - high.predict(held))
    margin = np.quantile(misses, COVERAGE * (1 + 1 / len(held)), method="inverted_cdf")
    return low.predict(test) - margin, high.predict(test) + margin


def interval_score(low: np.ndarray, high: np.ndarray, y: np.ndarray) -> float:
    """The width, plus a penalty for each miss (Gneiting and Raftery)."""
    misses = np.maximum(low - y, 0) + np.maximum(y - high, 0)
    return float(np.mean(high - low + 2 / (1 - COVERAGE) * misses))


def intervals(data: Path) -> None:
    manifest, rows = pd.read_csv(data / "tabarena/manifest.csv"), []
    in_arena = list(manifest.name[manifest.problem_type == "regression"])
    for name, x, new, y, truth in tables(data, AMOUNTS, in_arena):
        model = nntrf.auto_pipeline(x, y, task="regression", seed=0, verbose=0)
        (low, high), peer = model.interval(new, COVERAGE), conformalized_quantiles(x, y, new)
        is_inside = pd.Series((low <= truth) & (truth <= high))
        ranks = pd.Series(np.ravel(model.predict(new))).rank(method="first")
        thirds = is_inside.groupby(pd.qcut(ranks, 3, ["low", "middle", "high"])).mean()
        ratio = interval_score(low, high, truth) / interval_score(*peer, truth)
        rows.append({"set": name, "coverage": is_inside.mean(), **thirds, "score ratio": ratio})
        print(rows[-1], file=sys.stderr, flush=True)
    show([*rows, {"set": "mean", **pd.DataFrame(rows).mean(numeric_only=True)}])


def later_rows(data: Path) -> None:
    """The bike rentals are in the order of time. The last quarter is predicted."""
    x, y = jobs.job(data, "seoul-bikes")
    end, rows = 3 * len(x) // 4, []
    for name, cv in {"shuffled": None, "time": TimeSeriesSplit()}.items():
        model = nntrf.auto_pipeline(x[:end], y[:end], cv=cv, seed=0, verbose=0)
        low, high = model.interval(x[end:], COVERAGE)
        rows.append({"folds": name, "coverage": y[end:].between(low, high).mean()})
    show(rows)


def label_sets(data: Path) -> None:
    from mapie.classification import SplitConformalClassifier

    rows = []
    for name, x, new, y, truth in tables(data, CLASSES, ARENA_CLASSES):
        model = nntrf.auto_pipeline(x, y, task="classification", seed=0, verbose=0)
        train, held, y_train, y_held, test = for_peer(x, y, new)
        trees = lightgbm.LGBMClassifier(verbose=-1).fit(train, y_train)
        is_known = np.isin(y_held, trees.classes_)
        peer = SplitConformalClassifier(trees, COVERAGE).conformalize(
            held[is_known], y_held[is_known]
        )
        found = {
            "ours": (model.label_sets(new, COVERAGE), model.predictor.classes),
            "MAPIE": (peer.predict_set(test)[1][..., 0], trees.classes_),
        }
        rows.append({"set": name})
        for way, (sets, classes) in found.items():
            is_covered = pd.Series((sets & (truth[:, None] == classes)).any(axis=1))
            by_class = is_covered.groupby(truth).agg(["mean", "size"])
            print(name, way, *(f"{m:.0%} of {n:.0f}" for m, n in by_class.to_numpy()), sep=", ")
            rows[-1][f"{way} coverage"] = is_covered.mean()
            rows[-1][f"{way} by class"] = by_class["mean"][by_class["size"] >= 10].mean()
            rows[-1][f"{way} size"] = sets.sum(axis=1).mean()
    show([*rows, {"set": "mean", **pd.DataFrame(rows).mean(numeric_only=True)}])


def faults(batch: pd.DataFrame, name: str) -> Iterator[tuple[str, object]]:
    column = batch[name]
    if isinstance(column.iloc[0], np.ndarray):
        yield "dead embedding", column * 0
    elif column.notna().mean() > 0.5:
        yield "blank", None
        if column.value_counts(normalize=True).iloc[0] < 0.7:
            yield "constant", column.mode().iloc[0]
        if column.dtype.kind == "f" and (column != 0).mean() > 0.5:
            yield "unit", 100 * column
        if column.dtype.kind not in "biuf" and column.nunique() < 10:
            yield "new category", column.mask(np.arange(len(column)) % 10 == 0, "a new one")


def drift(data: Path) -> None:
    """Half of a table trains, and the batches are drawn from the other half."""
    path = find(data, "banking77")
    questions = pd.read_csv(path)[["text"]]
    questions["vector"] = list(np.load(path.with_name("banking77-minilm.npy")).astype("float32"))
    names = ["telco", "taxis", "house-prices", "used-cars", "birdstrikes", "adult"]
    frames = {name: jobs.job(data, name)[0] for name in names} | {"banking77": questions}
    frames["Amazon"] = tabarena.sides(data, "Amazon_employee_access", False)[0][0].astype(
        "category"
    )
    clean, changed = [], []
    for name, frame in frames.items():
        for seed in range(3):
            x, rest = train_test_split(frame, test_size=0.5, random_state=seed)
            layers = [
                nntrf.TableEncoder(text="auto", target_encoding=True),
                nntrf.NNTrfLayer(1, iterations=1, restarts=1, decay=1),
            ]
            model = nntrf.adapt_pipeline(layers, x, np.arange(len(x)) % 2, verbose=0)
            for size, count in {100: 10, 1000: 3, 10_000: 1}.items():
                for start in range(0, min(size * count, len(rest)), size):
                    found = model.drift(rest[start : start + size])
                    clean.append({"set": name, "rows": size, "flagged": found.is_shifted.any()})
        batch = rest[:100]
        for column, encoding in model.encoder.encodings().items():
            for fault, values in faults(batch, column):
                if fault != "new category" or encoding.kind == "text":
                    found = model.drift(batch.assign(**{column: values}))
                    is_first = found.index[0] == column and found.is_shifted.iloc[0]
                    changed.append({"fault": fault, "first": is_first})
    for key in ("set", "rows"):
        show(pd.DataFrame(clean).groupby(key).flagged.agg(["mean", "size"]).reset_index())
    show(pd.DataFrame(changed).groupby("fault")["first"].agg(["mean", "size"]).reset_index())


def transformers(data: Path) -> None:
    """The first fold of every third set of the study. The deep one is slow, and gets a few."""
    folder, rows = find(data, "dna").parent, []
    kinds = [nntrf.NonlinearTransformer, nntrf.NNTrfTransformer, nntrf.DeepMetricTransformer]
    for name in sorted({"sonar", *study_data.set_names(folder)[::3]}):
        x, y, new, truth = next(study_data.splits(*study_data.prepared(folder, name, "original")))

        def log_loss(train, test, y=y, truth=truth) -> float:
            trees = lightgbm.LGBMClassifier(verbose=-1).fit(train, y)
            return probability_scores(trees.predict_proba(test), truth)["log_loss"]

        raw = log_loss(x, new)
        for kind in kinds[: 3 if name in ("sonar", "car", "dna") else 2]:
            reducer = kind(task="classification", random_state=0)
            ways = {"out of fold": reducer.fit_transform(x, y), "own": reducer.transform(x)}
            row, test = (
                {"transformer": kind.__name__, "set": name, "raw": raw},
                reducer.transform(new),
            )
            for way, train in ways.items():
                row[f"{way}: log loss"] = log_loss(train, test)
                row[f"{way}: KNN"] = 100 * KNeighborsClassifier().fit(train, y).score(test, truth)
            rows.append(row)
    show(rows)
    show(pd.DataFrame(rows).groupby("transformer").mean(numeric_only=True).reset_index())


if __name__ == "__main__":
    run_parts(__doc__, [intervals, later_rows, label_sets, drift, transformers])

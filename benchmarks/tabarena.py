"""`auto_pipeline` on TabArena's sets, beside their published results. It resumes from `--output`.

Develop with `--develop`, which takes the manifest's development sets and leaves their test rows
alone. A quarter of their training rows stand in for those.
"""

import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from common import add_release_option, find, parser, process_for, show, timed
from sklearn import metrics

import keras_nntrf as nntrf

WAYS = ("ours", "quick", "no rows", "release")
KEYWORDS = {"quick": {"quick": True}, "no rows": {"keep_rows": False}}
ABLATIONS = ("without Kernel", "without Boosted", "without MLP", "without Deep")
CATBOOST = "CAT (default)"
SHOWN = (
    CATBOOST,
    "CAT (tuned + ensemble)",
    "GBM (default)",
    "GBM (tuned + ensemble)",
    "TA-TABPFN-3 (default)",
)


def sides(data: Path, name: str, develop: bool) -> list[tuple[pd.DataFrame, pd.Series]]:
    frame = pd.read_csv(find(data / "tabarena", name))
    is_test = frame.pop("is_test").astype(bool)
    if develop:
        frame = frame[~is_test]
        is_test = np.random.default_rng(0).random(len(frame)) < 0.25
    return [(part.iloc[:, :-1], part.iloc[:, -1]) for part in (frame[~is_test], frame[is_test])]


def error(y: pd.Series, predictions: np.ndarray, classes: np.ndarray | None) -> float:
    """TabArena's: the root mean square error, 1 - AUC for two classes, and log loss for more."""
    if classes is None:
        return metrics.root_mean_squared_error(y, predictions)
    if len(classes) == 2:
        return 1 - metrics.roc_auc_score(y == classes[1], predictions[:, 1])
    return metrics.log_loss(y, predictions, labels=classes)


def leaving_out(name: str):
    """A scope in which a stack has no member whose first layer's name begins so."""
    from keras_nntrf.pipeline import members

    def others(*given, usual=members.members_for):
        return [m for m in usual(*given) if not type(m[0]).__name__.startswith(name)]

    return mock.patch.object(members, "members_for", others)


def measure(data: Path, name: str, task: str, way: str, develop: bool) -> dict:
    warnings.simplefilter("ignore")
    (x, y), (x_test, y_test) = sides(data, name, develop)
    start = time.perf_counter()
    with leaving_out(way.removeprefix("without ")) if way in ABLATIONS else nullcontext():
        model = nntrf.auto_pipeline(x, y, task=task, seed=0, verbose=0, **KEYWORDS.get(way, {}))
    row = {"name": name, "way": way, "seconds": time.perf_counter() - start}
    row["error"] = error(y_test, np.asarray(model(x_test)), model.predictor.classes)
    if way != "ours":
        return row
    row["members"] = " ".join(f"{k[0]}={v:.2f}" for k, v in model.reducer.member_weights.items())
    return row | predicting_ratios(model, x, y, task)


def predicting_ratios(model, x: pd.DataFrame, y: pd.Series, task: str) -> dict:
    """The time of `predict` over that of skrub with LightGBM. Each is the least of three."""
    import lightgbm
    import skrub

    kind = lightgbm.LGBMRegressor if task == "regression" else lightgbm.LGBMClassifier
    vectorizer = skrub.TableVectorizer().fit(x)
    trees = kind(verbose=-1).fit(vectorizer.transform(x).to_numpy(), y)

    def peer(rows: pd.DataFrame) -> np.ndarray:
        return trees.predict(vectorizer.transform(rows).to_numpy())

    def ratio(rows: pd.DataFrame) -> float:
        ours = min(timed(lambda: model.predict(rows, verbose=0)) for _ in range(3))
        return ours / min(timed(lambda: peer(rows)) for _ in range(3))

    many = x.sample(10_000, replace=True, random_state=0).reset_index(drop=True)
    return {"predict_10000": ratio(many), "predict_1": ratio(many[:1])}


def run(args, manifest: pd.DataFrame) -> pd.DataFrame:
    rows = pd.read_csv(args.output).to_dict("records") if args.output.exists() else []
    with process_for(None) as ours, process_for(args.release) as release:
        for process in (ours, release):  # so that no time includes compiling
            process.submit(measure, args.data, "diabetes", "classification", "warm", True).result()
        for name, kind in manifest.problem_type.items():
            task = "regression" if kind == "regression" else "classification"
            for way in args.ways:
                is_done = any((row["name"], row["way"]) == (name, way) for row in rows)
                if not is_done and (way != "release" or args.release):
                    process = release if way == "release" else ours
                    job = process.submit(measure, args.data, name, task, way, args.develop)
                    rows.append(job.result())
                    pd.DataFrame(rows).to_csv(args.output, index=False, float_format="%.5g")
    return pd.DataFrame(rows)


def against_published(errors: pd.DataFrame, published: pd.DataFrame, use: pd.Series) -> None:
    """A place is by the mean rank among the published entries and that one alone."""
    published, rows = published.loc[errors.index], []
    for method, own in errors.join(published[list(SHOWN)]).items():
        ratios = own / published[CATBOOST]
        ranks = published.assign(**{method: own}).rank(axis=1).mean()
        means = {"all": ratios} | dict(list(ratios.groupby(use)))
        row = {"method": method} | {k: np.exp(np.log(v).mean()) for k, v in means.items()}
        rows.append(row | {"worst": ratios.max(), "place": ranks.rank()[method]})
    show(errors.div(published[CATBOOST], axis=0).reset_index())
    show(rows)


def main() -> None:
    arguments = parser(__doc__)
    add_release_option(arguments)
    arguments.add_argument("--output", type=Path, required=True)
    arguments.add_argument("--ways", nargs="+", choices=WAYS + ABLATIONS, default=WAYS)
    arguments.add_argument("--develop", action="store_true")
    args = arguments.parse_args()
    manifest = pd.read_csv(args.data / "tabarena/manifest.csv", index_col="name")
    results = run(args, manifest[manifest.use == "development"] if args.develop else manifest)
    errors = results.pivot(index="name", columns="way", values="error")
    if args.develop:
        show(errors.reset_index())
    else:
        published = pd.read_csv(args.data / "tabarena/published.csv")
        by_set = published.pivot(index="dataset", columns="method", values="metric_error")
        against_published(errors, by_set, manifest.use)
    show(results.groupby("way").seconds.sum().reset_index())
    ratios = results.reindex(columns=["predict_10000", "predict_1"]).dropna()
    show(ratios.agg(["min", "median", "max"]).reset_index())


if __name__ == "__main__":
    main()

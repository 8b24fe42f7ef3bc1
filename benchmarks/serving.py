"""From a table to a served model: the search, `compare`, every export, and a very wide table."""

import functools
import tempfile
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pandas as pd
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from common import add_release_option, doughnut, in_new_process, load, parser, show, timed
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import keras_nntrf as nntrf

FILES = {"keras": "m.keras", "tf_saved_model": "m", "onnx": "m.onnx", "litert": "m.tflite"}


def rare_positives(data: Path, seed: int) -> list:
    """12,000 rows of adult to train on and the rest to test, with 8% positives."""
    frame, y = load(data, "adult")
    is_positive = y == pd.Series(y).value_counts().idxmin()
    positives = np.random.default_rng(seed).permutation(np.flatnonzero(is_positive))
    rows = np.r_[np.flatnonzero(~is_positive), positives[: (~is_positive).sum() * 8 // 92]]
    y = is_positive[rows]
    return train_test_split(frame.iloc[rows], y, train_size=12_000, stratify=y, random_state=seed)


def search(args) -> None:
    rows = []
    for seed in range(3):
        train, test, y_train, y_test = rare_positives(args.data, seed)
        tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel(scoring="roc_auc"))
        seconds = timed(functools.partial(tuner.search, train, y_train, verbose=0))
        model = tuner.get_best_models()[0]
        encode = model.get_layer("table_encoder")
        peer = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression(max_iter=1000))
        peer.fit(np.asarray(encode(train)), y_train)
        found = {"ours": model(test), "logistic": peer.predict_proba(np.asarray(encode(test)))}
        aucs = {name: roc_auc_score(y_test, np.asarray(p)[:, 1]) for name, p in found.items()}
        rows.append({**aucs, "k": tuner.results().k[0], "seconds": seconds})
    show(rows)


def compare(args) -> None:
    def seconds(num_rows: int, size: int) -> float:
        methods = {"reducers": {"": nntrf.PCALayer(size)}, "predictors": {"": nntrf.KNNLayer()}}
        return timed(functools.partial(nntrf.compare, *doughnut(num_rows), verbose=0, **methods))

    seconds(1000, 2)
    show([{"size": s, **{n: seconds(n, s) for n in (10_000, 100_000)}} for s in (2, 5, 10)])


def loaded(path: Path, format: str) -> Callable[[dict], object]:
    if format == "keras":
        return keras.saving.load_model(path).predict_on_batch
    if format == "tf_saved_model":
        served = tf.saved_model.load(path)
        return lambda inputs: served.serve(inputs)
    if format == "onnx":
        return functools.partial(onnxruntime.InferenceSession(path).run, None)
    runner = Interpreter(model_path=str(path)).get_signature_runner("serving_default")
    return lambda inputs: runner(**inputs)


def one_row(model: keras.Model, row: pd.DataFrame, format: str) -> dict:
    inputs = nntrf.to_inputs(row, model, format=None if format == "keras" else format)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, FILES[format])
        model.save(path) if format == "keras" else model.export(path, format, False, keep_rows=True)
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        times = timeit.repeat(functools.partial(loaded(path, format), inputs), number=1, repeat=300)
    return {"format": format, "kB": size // 1000, "ms": 1000 * np.median(times)}


def exports(args) -> None:
    """LiteRT takes no text, so it gets the categories as codes."""
    frame, y = load(args.data, "adult")
    frame, _, y, _ = train_test_split(frame, y, stratify=y, random_state=0)
    words = list(frame.select_dtypes(exclude="number"))
    coded = frame.assign(**{name: pd.factorize(frame[name])[0] for name in words})
    for reducer, predictor in (
        (nntrf.NNTrfLayer, nntrf.KNNLayer),
        (nntrf.NonlinearLayer, nntrf.KNNLayer),
        (nntrf.NNTrfLayer, nntrf.MLPLayer),
        (nntrf.DeepMetricLayer, nntrf.MLPLayer),
    ):
        rows = []
        for table, declared, formats in (
            (frame, None, list(FILES)[:3]),
            (coded, words, ["litert"]),
        ):
            layers = [nntrf.TableEncoder(categorical=declared), reducer(seed=0), predictor()]
            model = nntrf.adapt_pipeline(layers, table, y, verbose=0)
            rows += [one_row(model, table[:1], format) for format in formats]
        show(pd.DataFrame(rows).assign(layers=f"{reducer.__name__}, {predictor.__name__}"))
    boosting(coded.to_numpy(), y, [coded.columns.get_loc(name) for name in words])


def boosting(x: np.ndarray, y: np.ndarray, categorical: list[int]) -> None:
    """LightGBM with its defaults, in its quickest form: a booster on one row of codes."""
    import lightgbm

    booster = (
        lightgbm.LGBMClassifier(verbose=-1).fit(x, y, categorical_feature=categorical).booster_
    )
    times = timeit.repeat(lambda: booster.predict(x[:1], num_threads=1), number=1, repeat=300)
    size = len(booster.model_to_string())
    show([{"format": "LightGBM", "kB": size // 1000, "ms": 1000 * np.median(times)}])


def wide_table() -> dict:
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 2000))).add_prefix("c")
    y, models = frame.c0 + frame.c1 > 0, []
    layers = [nntrf.TableEncoder(), nntrf.NNTrfLayer(seed=0), nntrf.KNNLayer()]
    adapt = timed(lambda: models.append(nntrf.adapt_pipeline(layers, frame, y, verbose=0)))
    with tempfile.TemporaryDirectory() as folder:
        models[0].save(path := Path(folder, "m.keras"))
        load = timed(lambda: models.append(keras.saving.load_model(path)))
    predict = timed(lambda: models[1].predict(frame, verbose=0))
    return {"version": nntrf.__version__, "adapt": adapt, "load": load, "first predict": predict}


def wide(args) -> None:
    versions = [None, args.release] if args.release else [None]
    show([in_new_process(wide_table, release=version) for version in versions])


PARTS = {part.__name__: part for part in (search, compare, exports, wide)}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add_release_option(arguments)
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    for part in args.parts:
        PARTS[part](args)

"""The processor time, memory and accuracy of `model.explain`."""

import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from common import load, run_parts, show

import keras_nntrf as nntrf
from keras_nntrf.methods.answers import shapley


def with_seconds(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def error(found: Any, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def against_shap(data: Path) -> None:
    """100 rows against 3 by `KernelExplainer` with 30 background rows.

    The errors are against 1,000 training rows as the background, each with a pair of orders.
    """
    import shap

    frame, y = load(data, "telco")
    frame = frame.drop(columns="customerID")
    train, rows = frame[:-100], frame[-100:]
    model = nntrf.auto_pipeline(train, y[:-100], seed=0, verbose=0)

    def probability(values: np.ndarray) -> np.ndarray:
        typed = pd.DataFrame(values, columns=frame.columns).astype(frame.dtypes)
        return np.asarray(model(typed))[:, 1]

    explainer = shap.KernelExplainer(probability, train.sample(30, random_state=0).to_numpy())
    theirs, slow = with_seconds(lambda: explainer.shap_values(rows[:3].to_numpy(), silent=True))
    ours, quick = with_seconds(lambda: model.explain(rows, of="Yes"))

    background = model.encoder.transform_table(train.sample(1000, random_state=1)).x
    sources = pd.factorize(np.array(model.encoder.output_sources))[0]
    expected = np.array(
        [
            shapley.shapley_values(
                lambda x: model.predictor.call_on_array(x)[:, 1], row, background, sources
            )[:-1]
            for row in model.encoder.transform_table(rows[:3]).x
        ]
    )
    times = {"explain_100_s": quick, "shap_3_s": slow, "ratio": quick / slow}
    errors = {"error": error(ours.iloc[:3, :-1], expected), "shap_error": error(theirs, expected)}
    show([times | errors])


def wide(data: Path) -> None:
    """Five rows of 2,308 columns. The first one's error is against 40 pairs of plain orders."""
    frame, y = load(data, "khan-srbct")
    model, fit = with_seconds(lambda: nntrf.auto_pipeline(frame, y, seed=0, verbose=0))
    found, seconds = with_seconds(lambda: model.explain(frame[:5]))
    tracemalloc.start()
    model.explain(frame[:5])
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    with mock.patch.multiple(
        shapley, from_log_odds=shapley.shapley_values, num_pairs=lambda num_columns: 40
    ):
        expected = model.explain(frame[:1]).to_numpy()[0, :-1]
    times = {"explain_5_s": seconds, "fit_s": fit, "ratio": seconds / fit}
    show([times | {"added_mb": peak, "error": error(found.iloc[0, :-1], expected)}])


if __name__ == "__main__":
    run_parts(__doc__, [against_shap, wide])

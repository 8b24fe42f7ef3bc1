"""How often `auto_pipeline` gives a second score, and whether its predictions keep the totals."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import run_parts, show
from jobs import MORE_JOBS, SMALL_JOBS, TARGETS, job

import keras_nntrf as nntrf
from keras_nntrf.auto import leaks
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.table import read_inputs
from keras_nntrf.data.targets import read_targets
from keras_nntrf.layers.default_encoder import default_encoder

SKEWED = ["play-store-es", "bechdel", "used-cars", "ncaa-women"]


def every_table(data: Path) -> Iterator[tuple[str, pd.DataFrame, Any]]:
    for name in (*TARGETS, *SMALL_JOBS, *MORE_JOBS, "emotions"):
        yield name, *job(data, name)
    for path in sorted((data / "tabarena").glob("*.csv.gz")):
        frame = pd.read_csv(path).drop(columns="is_test")
        yield path.name.removesuffix(".csv.gz"), frame.iloc[:, :-1], frame.iloc[:, -1]


def suspects(x: pd.DataFrame, y: Any) -> list[Any]:
    """The columns for which `auto_pipeline` would fit again. Finding them takes no fit."""
    raw = read_inputs(x, keep_columns=False)[0]
    if (encoder := default_encoder(x, raw)) is not None:
        encoder.fit_rows(raw, FitOptions())
    is_amount = y.ndim == 1 and pd.api.types.is_numeric_dtype(y) and y.nunique() > 5
    targets = read_targets(y, "regression" if is_amount else "auto", (len(x),))
    return [found.name for found in leaks.suspects(raw, encoder, raw.replace(targets=targets))]


def second_scores(data: Path) -> None:
    rows = []
    for name, x, y in every_table(data):
        row = {"table": name, "suspects": "", "warnings": ""}
        try:
            row["suspects"] = ", ".join(suspects(x, y))
        except ValueError as error:
            row["suspects"] = f"(refused: {str(error)[:60]})"
        else:
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always", UserWarning)
                if row["suspects"]:
                    nntrf.auto_pipeline(x, y, seed=0, verbose=0)
            messages = (str(warning.message) for warning in said)
            row["warnings"] = " ".join(m for m in messages if "If you will predict those" in m)
        rows.append(row)
    print(f"Of {len(rows)} tables:")
    show([row for row in rows if row["suspects"]])


def totals(data: Path) -> None:
    """The sum of the predictions for the training rows, over that of their targets."""
    rows = []
    for name in SKEWED:
        (x, y), row = job(data, name), {"table": name}
        for way, keep_rows in {"ours": True, "no rows": False}.items():
            model = nntrf.auto_pipeline(x, y, keep_rows=keep_rows, seed=0, verbose=0)
            row[way] = np.asarray(model(x), float).sum() / y.sum()
        rows.append(row)
    show(rows)


if __name__ == "__main__":
    run_parts(__doc__, [second_scores, totals])

"""Score many settings on the development half of the sets, as evidence for the defaults."""

from pathlib import Path

import numpy as np
import pandas as pd
from common import parser, show
from study_data import FOLDS, development_half, run, set_names

import keras_nntrf as nntrf

KS = (1, 3, 5, 10, 20)
SPACE = {
    "size": (3, 10),
    "iterations": (30, 100, 300),
    "decay": (0.01, 0.1, 0.3, 1.0, 3.0, 10.0),
    "hidden_size": (None, 32),
}


def scores(x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    """Each setting's accuracy for each fold and k, which only the tuner's internals give."""
    hypermodel = nntrf.NNTrfHyperModel(**SPACE, sigmoid=(False, True), k=KS, restarts=1, cv=FOLDS)
    rows = [
        {
            **setting._asdict(),
            "fold": index,
            **dict(zip(map(str, KS), fold.scores(setting, KS), strict=True)),
        }
        for index, fold in enumerate(hypermodel._study(x, y).folds)
        for setting in hypermodel.space.grid()
    ]
    return pd.DataFrame(rows).assign(rows=len(x), columns=x.shape[1], classes=y.max() + 1)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--output", type=Path, required=True, help="the CSV to add results to")
    arguments.add_argument("--workers", type=int, default=2)
    args = arguments.parse_args()
    names = development_half(set_names(args.data))
    tasks = [
        (name, variant, {"grid": scores}) for name in names for variant in ("original", "noisy")
    ]
    results = run(tasks, args.data, args.output, args.workers)
    show(results.head())


if __name__ == "__main__":
    main()

"""Score many settings on the development half of the sets, as evidence for the defaults."""

from pathlib import Path

import numpy as np
import pandas as pd
from common import parser, show
from sklearn.neighbors import KNeighborsClassifier
from study_data import development_half, run, set_names, splits

import keras_nntrf as nntrf

KS = (1, 3, 5, 10, 20)
SPACE = {
    "size": (3, 10),
    "iterations": (30, 100, 300),
    "decay": (0.01, 0.1, 0.3, 1.0, 3.0, 10.0),
    "hidden_size": (None, 32),
}


def scores(x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    """Each setting's accuracy for each fold and k."""
    rows = []
    for index, (train, y_train, test, y_test) in enumerate(splits(x, y)):
        for trial in nntrf.NNTrfHyperModel(**SPACE).space.grid():
            layer = nntrf.NNTrfLayer(**trial._asdict(), restarts=1, seed=0)
            layer.adapt(train, y_train, verbose=0)
            z_train, z_test = np.asarray(layer(train)), np.asarray(layer(test))
            by_k = {
                str(k): KNeighborsClassifier(k).fit(z_train, y_train).score(z_test, y_test)
                for k in KS
            }
            rows.append({**trial._asdict(), "fold": index, **by_k})
    return pd.DataFrame(rows).assign(rows=len(x), columns=x.shape[1], classes=y.max() + 1)


def decay_rules(results: pd.DataFrame, hidden_size: int) -> pd.DataFrame:
    """5-NN accuracy of the untuned layer by rule, interpolated between the decays that were run."""
    untuned = results.query("size == 10 and iterations == 100 and ~sigmoid")
    untuned = untuned[untuned.hidden_size == hidden_size]
    table = untuned.pivot_table("5", ["variant", "set", "rows", "columns"], "decay")
    shape = table.index.to_frame()
    rows, columns = shape["rows"] * 2 / 3, shape["columns"]
    rules = {str(decay): 0 * rows + decay for decay in table.columns}
    rules |= {"columns/100": columns / 100, "min(1,columns/30)": np.minimum(1, columns / 30)}
    rules["3*sqrt(columns/rows)"] = 3 * np.sqrt(columns / rows)
    found = {
        name: [
            np.interp(np.log(d), np.log(table.columns), row)
            for d, row in zip(decays, table.values, strict=True)
        ]
        for name, decays in rules.items()
    }
    return 100 * pd.DataFrame(found, table.index).groupby("variant").mean()


def tuned_accuracy(results: pd.DataFrame, condition: str) -> pd.Series:
    """Each fold's accuracy at the part of the space's best setting on the other two folds."""
    keys = ["variant", "set", *SPACE, "sigmoid"]
    table = results.query(condition).melt([*keys, "fold"], list(map(str, KS)), "k")
    table = table.pivot_table("value", [*keys, "k"], "fold")
    chosen = (table.drop(columns=f).mean(axis=1).groupby(keys[:2]).idxmax() for f in table)
    return (
        100
        * pd.concat(table.loc[best, f] for f, best in enumerate(chosen)).groupby("variant").mean()
    )


def report(results: pd.DataFrame) -> None:
    for hidden_size in (0, 32):
        show(decay_rules(results, hidden_size).assign(hidden_size=hidden_size).reset_index())
    parts = [
        "decay > 0",
        "decay in [0.01, 0.1, 1, 10]",
        "decay == 1",
        "hidden_size == 0",
        "iterations == 100",
    ]
    show([{"space": part, **tuned_accuracy(results, part)} for part in parts])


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
    report(results.fillna({"hidden_size": 0}))


if __name__ == "__main__":
    main()

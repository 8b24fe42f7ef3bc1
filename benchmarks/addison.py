"""Tables 3-6 of Addison, Wermter and Arevian (2003), with a row for NNTrfLayer.

Each seed splits the rows 70-20-10 into training, verification and test rows. Nothing is tuned.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from common import categorical_columns, load, parser
from sklearn.model_selection import train_test_split

import keras_nntrf as nntrf

PREDICTORS = ["RBF", "MLP", "PNN"]
TECHNIQUES = ["Normal", "PCA", "AAN", "Gen Alg", "Sen Anal"]
# Per technique: the inputs, then the verification accuracy of each predictor in percent.
PUBLISHED = {
    "abalone": [
        (8, 91, 92, 58),
        (4, 91, 92, 58),
        (2, 82, 82, 32),
        (1, 86, 87, 34),
        (3, 90, 91, 90),
    ],
    "horse-colic": [
        (27, 90, 88, 90),
        (6, 85, 90, 83),
        (3, 68, 60, 68),
        (21, 90, 90, 90),
        (3, 90, 92, 90),
    ],
    "pima": [(8, 62, 68, 70), (3, 82, 81, 80), (4, 60, 66, 69), (7, 67, 68, 79), (5, 76, 69, 72)],
    "sonar": [
        (60, 98, 95, 88),
        (10, 73, 75, 63),
        (3, 50, 82, 48),
        (47, 90, 98, 78),
        (47, 95, 98, 78),
    ],
}
LEAKS = ["hospital_number", "outcome", "lesion_1", "lesion_2", "lesion_3", "cp_data"]


def one_seed(frame: pd.DataFrame, y: np.ndarray, name: str, categorical: list[str], seed: int):
    train, rest = train_test_split(np.arange(len(y)), train_size=0.7, stratify=y, random_state=seed)
    held = train_test_split(rest, train_size=2 / 3, stratify=y[rest], random_state=seed)
    pca_size, aan_size = (PUBLISHED[name][row][0] for row in (1, 2))
    reducers = {
        "Normal": None,
        "PCA": nntrf.PCALayer(pca_size),
        "AAN": nntrf.AutoAssociativeLayer(aan_size, seed=seed),
        "Gen Alg": nntrf.GeneticSelectionLayer(seed=seed),
        "Sen Anal": nntrf.SensitivitySelectionLayer(seed=seed),
        "nntrf": nntrf.NNTrfLayer(pca_size, seed=seed),
    }
    for technique, reducer in reducers.items():
        layers = [nntrf.TableEncoder(categorical=categorical), *filter(None, [reducer])]
        z = np.asarray(nntrf.adapt_pipeline(layers, frame.iloc[train], y[train], verbose=0)(frame))
        selects = hasattr(reducer, "selected_names")
        inputs = (
            len(reducer.selected_names) if selects else z.shape[1] if reducer else frame.shape[1]
        )
        # Raw columns need a common scale. Extracted features keep their own.
        raw = selects or reducer is None
        predictors = [
            nntrf.RBFLayer(standardize=raw, seed=seed),
            nntrf.MLPLayer(seed=seed),
            nntrf.PNNLayer(standardize=raw),
        ]
        for label, predictor in zip(PREDICTORS, predictors, strict=True):
            predictor.adapt(z[train], y[train], verbose=0)
            right = predictor.decode(predictor(z)) == y
            yield {
                "technique": technique,
                "predictor": label,
                "inputs": inputs,
                "verification": 100 * right[held[0]].mean(),
                "test": 100 * right[held[1]].mean(),
            }


def table(results: pd.DataFrame, name: str) -> str:
    means = results.groupby(["technique", "predictor"])[["inputs", "verification", "test"]].mean()
    published = dict(zip(TECHNIQUES, PUBLISHED[name], strict=True))
    lines = ["| Technique | Inputs | RBF | MLP | PNN |", "|---|---|---|---|---|"]
    for technique in [*TECHNIQUES, "nntrf"]:
        rows = means.loc[technique].loc[PREDICTORS]
        cells = [f"{rows.inputs.mean():.0f}"]
        cells += [f"{row.verification:.0f} / {row.test:.0f}" for row in rows.itertuples()]
        if technique in published:
            cells = [
                f"{ours} ({paper})" for ours, paper in zip(cells, published[technique], strict=True)
            ]
        lines.append(f"| {technique} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=5)
    arguments.add_argument(
        "--cache", type=Path, default=Path("build/addison"), help="to resume from"
    )
    args = arguments.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    cases = [
        ("abalone", []),
        ("horse-colic", []),
        ("horse-colic", LEAKS),
        ("pima", []),
        ("sonar", []),
    ]
    for name, dropped in cases:
        frame, y = load(args.data, name)
        frame, title = frame.drop(columns=dropped), name + "-without-leaks" * bool(dropped)
        categorical = [column for column in categorical_columns(args.data, name) if column in frame]
        paths = [args.cache / f"{title}-{seed}.csv" for seed in range(args.seeds)]
        for seed, path in enumerate(paths):
            if not path.exists():
                pd.DataFrame(one_seed(frame, y, name, categorical, seed)).to_csv(path)
        print(f"\n{title}: verification / test (published)\n")
        print(table(pd.concat(map(pd.read_csv, paths)), name), flush=True)


if __name__ == "__main__":
    main()

"""How much of the structure inside the classes a map shows, beside supervised UMAP and PCA.

Nine sets have coarse labels, and a finer structure that no method is shown: the true kinds behind
merged classes, or the coordinates that the label depends on. Most have 20 further columns with a
structure of their own. A score is how well a new row's ten nearest training rows on the map predict
its label or its hidden structure, as an accuracy or an R², in percent.
"""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import find, load, run_parts, show
from jobs import job
from scipy.stats import special_ortho_group
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import scale

import keras_nntrf as nntrf

NAMES = ["ring", "causes", "friedman", "digits", "digits-clean", "pendigits-10", "segment-7"]
NAMES += ["sat", "banking"]
OTHERS = ["vowel", "vehicle", "letter-26", "zip", "led-24"]  # not used in choosing the defaults
NUM_ROWS = 2250


def nuisance(num_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Twenty columns of five batches and three factors."""
    batches = rng.normal(size=(5, 20))[rng.integers(5, size=num_rows)]
    factors = rng.normal(size=(num_rows, 3)) @ rng.normal(size=(3, 20))
    return scale(batches + factors / 2 + rng.normal(size=(num_rows, 20)) / 2)


def generated(name: str, rng: np.random.Generator) -> tuple:
    if name == "ring":
        u = rng.uniform(size=(NUM_ROWS, 10))
        radii = np.linalg.norm(u[:, :2] - 0.5, axis=1)
        turned = u @ special_ortho_group.rvs(10, random_state=0)
        return scale(turned), ((radii > 0.2) & (radii < 0.4)).astype(int), u[:, :2]
    if name == "causes":
        x = rng.normal(size=(NUM_ROWS, 10))
        causes = np.c_[x[:, 0] > 1.2, (x[:, 1] > 0.4) & (x[:, 2] < -0.4), abs(x[:, 3]) > 1.65]
        y = (causes.any(axis=1) != (rng.random(NUM_ROWS) < 0.05)).astype(int)
        hidden = causes.any(axis=1) * (1 + causes.argmax(axis=1))
    else:
        u = rng.uniform(size=(NUM_ROWS, 10))
        y = 10 * np.sin(np.pi * u[:, 0] * u[:, 1]) + 20 * (u[:, 2] - 0.5) ** 2
        y += 10 * u[:, 3] + 5 * u[:, 4] + rng.normal(size=NUM_ROWS)
        x, hidden = scale(u), u[:, :5]
    return np.hstack([x, nuisance(NUM_ROWS, rng)]), y, hidden


def problem(data: Path, name: str) -> tuple:
    """The rows, their labels and their hidden structure."""
    rng = np.random.default_rng(0)
    if name in NAMES[:3]:
        return generated(name, rng)
    if name == "banking":
        kinds = pd.read_csv(path := find(data, "banking77")).category.to_numpy()
        is_kept = np.isin(kinds, np.unique(kinds)[::4])
        x = np.load(path.with_name("banking77-minilm.npy"))
    else:
        frame, kinds = load(data, name.removesuffix("-clean"))
        x, is_kept = frame.to_numpy(float), ~frame.assign(kind=kinds).duplicated().to_numpy()
    chosen = rng.permutation(is_kept.sum())[:NUM_ROWS]
    x, kinds = scale(x[is_kept].astype(float))[chosen], kinds[is_kept][chosen]
    kinds = np.unique(kinds, return_inverse=True)[1]
    y = rng.permutation(kinds.max() + 1)[kinds] % {"banking": 4, "sat": 3}.get(name, 2)
    if name not in ("banking", "digits-clean"):
        x = np.hstack([x, nuisance(len(x), rng)])
    return x, y, kinds


def supervised_umap(size: int, x: np.ndarray, y: np.ndarray):
    from umap import UMAP

    metric = "l2" if y.dtype.kind == "f" else "categorical"
    return UMAP(n_components=size, target_metric=metric, random_state=0).fit(x, y).transform


def one_layer(size: int, x: np.ndarray, y: np.ndarray):
    layer = nntrf.NonlinearLayer(size, seed=0)
    layer.adapt(x, y, verbose=0)
    return layer


METHODS = {
    "auto_pipeline": lambda size, x, y: (
        nntrf.auto_pipeline(x, y, size=size, seed=0, verbose=0).embed
    ),
    "NonlinearLayer": one_layer,
    "UMAP": supervised_umap,
    "PCA": lambda size, x, y: PCA(size, random_state=0).fit(x).transform,
}


def measure(method: str, size: int, x: np.ndarray, y: np.ndarray, hidden: np.ndarray) -> dict:
    """Two thirds of the rows train. The seconds include placing all rows."""
    known, x, start = 2 * len(x) // 3, x.astype(np.float32), time.perf_counter()
    place = METHODS[method](size, x[:known], y[:known])
    old, new = np.asarray(place(x[:known])), np.asarray(place(x[known:]))
    row = {"method": method, "size": size, "seconds": time.perf_counter() - start}
    for name, truth in {"label": y, "hidden": hidden}.items():
        kind = KNeighborsRegressor if truth.dtype.kind == "f" else KNeighborsClassifier
        row[name] = 100 * kind(10).fit(old, truth[:known]).score(new, truth[known:])
    return row


def compare(data: Path, names: list[str]) -> None:
    for method in METHODS:  # so that no time includes compiling
        measure(method, 2, *(part[:450] for part in problem(data, "ring")))
    ways = [(method, 2) for method in METHODS] + [("auto_pipeline", 10), ("PCA", 10)]
    found = pd.DataFrame(
        {"set": name} | measure(*way, *problem(data, name)) for name in names for way in ways
    )
    for score in ("label", "hidden"):
        print(found.pivot(index="set", columns=["size", "method"], values=score).round(1))
    show(found.groupby(["size", "method"]).mean(numeric_only=True).reset_index())


def nine_sets(data: Path) -> None:
    compare(data, NAMES)


def other_sets(data: Path) -> None:
    compare(data, OTHERS)


def segments(data: Path) -> None:
    """Six clusters of the ten outputs, and the columns that they differ in.

    The measure is the share of a column's variance that the clusters explain, beside the same for
    six clusters of the prediction alone.
    """
    for name in ("telco", "house-prices"):
        x, y = job(data, name)
        model = nntrf.auto_pipeline(x, y, seed=0, verbose=0)
        columns = pd.DataFrame(np.asarray(model.encoder(x)), columns=model.encoder.output_names)
        columns = columns.fillna(columns.mean()).loc[:, columns.std() > 0]
        columns["<prediction>"], shares = model.predict(x)[:, -1], {}
        for way, z in {"map": model.embed(x), "prediction": columns[["<prediction>"]]}.items():
            means = columns.groupby(KMeans(6, random_state=0).fit_predict(z)).transform("mean")
            shares[way] = r2_score(columns, means, multioutput="raw_values")
        found = pd.DataFrame(shares, columns.columns)
        print(name, found.nlargest(10, "map").round(2), found.iloc[-1], found.mean(), sep="\n")


if __name__ == "__main__":
    run_parts(__doc__, [nine_sets, other_sets, segments])

"""The sets of 10,000 rows or more, each split once into training and test rows."""

import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import categorical_columns, load
from sklearn import metrics
from sklearn.datasets import make_friedman1
from sklearn.model_selection import train_test_split

import keras_nntrf as nntrf

FASHION = Path("/usr/share/datasets/fashion-mnist")  # from Debian's dataset-fashion-mnist
GARMENTS = [
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
]
# The defaults of `DeepMetricLayer` were developed on these sets, and not on the others.
DEVELOPMENT = ["casp", "letter-26", "waves", "fashion", "adult", "nursery", "rules"]
OTHERS = [
    "covtype",
    "ism",
    "letter",
    "pendigits",
    "pendigits-10",
    "shuttle",
    "doughnutRandRotated",
    "poker",
    "friedman",
]


class Split(NamedTuple):
    train: np.ndarray
    test: np.ndarray
    y_train: np.ndarray
    y_test: np.ndarray
    task: str = "classification"
    metric: str = "accuracy"

    def score(self, predictions: np.ndarray) -> float:
        """In percent, for numbers or for a column of probabilities per class."""
        if self.metric == "r2":
            return 100 * metrics.r2_score(self.y_test, predictions)
        if self.metric == "auc":
            return 100 * metrics.roc_auc_score(self.y_test, predictions[:, 1])
        return 100 * np.mean(np.unique(self.y_train)[predictions.argmax(axis=1)] == self.y_test)


def waves(num_rows: int = 100_000, num_columns: int = 10) -> tuple[pd.DataFrame, np.ndarray]:
    """A wavy boundary in five of the columns."""
    x = np.random.default_rng(0).uniform(-1, 1, (num_columns, num_rows))
    ripple = np.sin(6 * x[0]) * np.sin(6 * x[1]) * np.sin(3 * x[2])
    return pd.DataFrame(x.T), ripple + 0.3 * x[3] * x[4] > 0


def rules(num_rows: int = 100_000) -> tuple[pd.DataFrame, np.ndarray]:
    """Exact rules over six of eight categorical columns, with a random table among them."""
    generator = np.random.default_rng(0)
    x, table = generator.integers(8, size=(8, num_rows)), generator.integers(4, size=(8, 8, 8))
    cases = [x[0] == x[1], (x[2] + x[3]) % 4 == 0, x[4] > x[0]]
    y = np.select(cases, [4, x[5] % 4, table[x[1], x[2], x[3]]], (x[4] + x[5]) % 3)
    return pd.DataFrame(x.T).astype("category"), y


def poker(num_rows: int = 100_000) -> tuple[pd.DataFrame, np.ndarray]:
    """Random hands as suits and ranks. The class is how many pairs of cards share a rank."""
    cards = np.random.default_rng(0).random((num_rows, 52)).argsort(axis=1)[:, :5]
    suits, ranks = np.divmod(cards, 13)
    pairs = ((ranks[:, :, None] == ranks[:, None]).sum(axis=(1, 2)) - 5) // 2
    return pd.DataFrame(np.hstack([suits, ranks])).astype("category"), pairs


def friedman(num_rows: int = 40_000) -> tuple[pd.DataFrame, np.ndarray]:
    """A smooth numeric target under much noise."""
    x, y = make_friedman1(num_rows, 20, noise=3, random_state=0)
    return pd.DataFrame(x), y


def fashion(folder: Path) -> Split:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    images = [
        read(f"{part}-images-idx3", 16).reshape(-1, 784) / np.float32(255)
        for part in ("train", "t10k")
    ]
    return Split(*images, *(read(f"{part}-labels-idx1", 8) for part in ("train", "t10k")))


def split_of(name: str, data: Path, fashion_folder: Path = FASHION) -> Split:
    """A quarter of the rows is for testing. Every method gets a `TableEncoder`'s outputs.

    Sets of classes lose their repeated rows first, since those would be right for free.
    """
    if name == "fashion":
        return fashion(fashion_folder)
    made = {"waves": waves, "rules": rules, "poker": poker, "friedman": friedman}
    frame, y = made[name]() if name in made else load(data, name)
    is_first = ~frame.duplicated().to_numpy() | (name == "casp")
    train, test, *targets = train_test_split(frame[is_first], y[is_first], random_state=0)
    encoder = nntrf.TableEncoder(categorical=categorical_columns(data, name))
    encoder.adapt(train)
    kind = dict.fromkeys(("casp", "friedman"), ("regression", "r2")) | {
        "adult": ("classification", "auc")
    }
    return Split(
        np.asarray(encoder(train)), np.asarray(encoder(test)), *targets, *kind.get(name, ())
    )

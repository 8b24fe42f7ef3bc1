"""Training boosted trees with LightGBM. Folds choose their kind and how long to boost.

The final fit on all rows goes as far as the folds did, but in more and smaller steps. Each step
sees a sample of the rows and columns. So more steps average away noise, as several fits would.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.parallel import thread_map
from keras_nntrf.data import privacy
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, num_scores
from keras_nntrf.methods.trees.arrays import Trees, depth_for
from keras_nntrf.validation import calibration
from keras_nntrf.validation.calibration import Calibration
from keras_nntrf.validation.inner_folds import InnerFolds


@dataclasses.dataclass(frozen=True)
class BoostingSettings:
    """The constants of boosting.

    Attributes:
        leaves: The sizes of tree to choose from. The search starts at the second, and goes on to a
            larger one only if the smallest was worse.
        rows_per_leaf: The two larger sizes are tried only with this many rows for each leaf.
        rate, patience: The folds' learning rate, and the rounds without a gain that stop one.
        trial_rounds: The range of their limit on the rounds, which is otherwise twice their rows.
        least_gain: The share of the targets' variance that counts as a gain.
        final_rounds: The fewest and the most rounds of the final fit.
        final_steps: Within that range, its rounds for each round of the folds.
        most_trees: The limit for all outputs together.
        highest_rate: The limit on the final fit's learning rate.
        num_folds, folds_for_kind: The number of folds, and of those that choose the kind of tree.
        is_search_short: Whether to choose only between the two smaller sizes, with best splits.
        columns_if_random: The share of the columns that a node tries with random thresholds.
        fewest_in_leaf: The fewest rows in a leaf, unless the rows' `fewest_holders` is more.
        parameters: LightGBM's other parameters.
    """

    leaves: tuple[int, ...] = (8, 64, 128)
    rows_per_leaf: tuple[int, int] = (5, 20)
    rate: float = 0.1
    patience: int = 25
    least_gain: float = 2e-4
    trial_rounds: tuple[int, int] = (200, 1500)
    final_rounds: tuple[int, int] = (150, 800)
    final_steps: float = 3
    most_trees: int = 4000
    highest_rate: float = 0.25
    num_folds: int = 5
    folds_for_kind: int = 3
    is_search_short: bool = False
    columns_if_random: float = 0.7
    fewest_in_leaf: int = 3
    parameters: tuple[tuple[str, Any], ...] = (
        ("min_data_in_bin", 1),
        ("feature_fraction_bynode", 0.35),
        ("bagging_fraction", 0.8),
        ("bagging_freq", 1),
        ("lambda_l2", 3.0),
    )


SETTINGS = BoostingSettings()
QUICK_SETTINGS = BoostingSettings(
    rate=0.16,
    patience=12,
    final_rounds=(100, 400),
    most_trees=1500,
    folds_for_kind=1,
    is_search_short=True,
)
# OpenMP's threads would hang in a forked process, so the folds get a thread each.
REPRODUCIBLE = {"num_threads": 1, "deterministic": True, "force_row_wise": True, "verbosity": -1}


def loading_problem() -> str | None:
    """Say why LightGBM cannot be loaded and what to install, or return None if it can."""
    try:
        import lightgbm  # noqa: F401
    except OSError as error:
        return (
            "LightGBM cannot be loaded. It needs the system's OpenMP library: run `brew install "
            f"libomp` on macOS, or `apt-get install libgomp1` on Debian or Ubuntu. Cause: {error}"
        )
    return None


def predictions_from(sums: Tensor, found: Calibration, task: str) -> Tensor:
    """Turn boosted trees' raw scores into probabilities, or into numbers in the targets' units."""
    if task == "regression":
        return found.logits([sums])
    return found.probabilities([logits_of(sums, task)], task)


def logits_of(sums: Tensor, task: str) -> Tensor:
    if task == "classification" and sums.shape[1] == 1:
        return backend.ops_for(sums).concatenate([-sums / 2, sums / 2], 1)
    return sums


class Kind(NamedTuple):
    """A tree's number of leaves, and whether its thresholds are random, for a smoother fit."""

    leaves: int
    has_random_thresholds: bool = False


class Trial(NamedTuple):
    """The boosters trained with one tree setting on one fold, and their held-out loss."""

    boosters: list[Any]
    loss: float

    def sums(self, x: np.ndarray, rounds: int) -> np.ndarray:
        settings = {"raw_score": True, "num_iteration": rounds, "num_threads": 1}
        return np.column_stack([booster.predict(x, **settings) for booster in self.boosters])


class Boosting:
    """The training of boosted trees. Its constructor runs the folds, and `trees` the final fit.

    The rows are in random order, with float32 inputs and standardised numeric targets. `shape` is
    that of the trees of an earlier fit, if this one must have the same.

    Attributes:
        held_out: The trees' sums for the rows of `folds.held`.
    """

    def __init__(
        self, rows: Table, seed: int, settings: BoostingSettings, shape: tuple[int, ...] | None
    ) -> None:
        self._settings = settings
        rows = rows.replace(weights=rows.weights / np.median(rows.weights))
        self.folds, self._seed = InnerFolds(rows, settings.num_folds), seed % 2**31
        self.folds.require_some()
        self._most_rounds = max(settings.most_trees // num_scores(rows.y), 1)
        self._rate = settings.rate * max(1, settings.final_rounds[1] / self._most_rounds) ** 0.5
        self._try = functools.cache(self._try_on_fold)
        self._kind = self._best_kind(None if shape is None else (shape[2] + 1) // 2)
        trials = self._trials(self._kind, len(self.folds))
        self._rounds = int(np.mean([b.best_iteration for t in trials for b in t.boosters]))
        wanted = int(np.clip(settings.final_steps * self._rounds, *settings.final_rounds))
        self._final_rounds = min(wanted, self._most_rounds) if shape is None else shape[1]
        sums = thread_map(
            lambda fold: trials[fold].sums(self.folds.held_out(fold).x, self._rounds),
            range(len(trials)),
        )
        self.held_out = np.concatenate(list(sums))

    def _trials(self, kind: Kind, num_folds: int) -> list[Trial]:
        return list(thread_map(functools.partial(self._try, kind), range(num_folds)))

    def _loss(self, kind: Kind) -> float:
        count = min(self._settings.folds_for_kind, len(self.folds))
        return sum(trial.loss for trial in self._trials(kind, count))

    def _best_of(self, *kinds: Kind) -> Kind:
        return kinds[int(np.argmin(list(thread_map(self._loss, list(kinds)))))]

    def _best_kind(self, leaves: int | None) -> Kind:
        """Choose the leaves per tree, unless `leaves` fixes them, and random or best splits."""
        small, usual, large = self._settings.leaves
        fewest_rows = np.array([usual, large]) * self._settings.rows_per_leaf
        fills_usual, fills_large = len(self.folds.sample) >= fewest_rows
        is_short = self._settings.is_search_short
        if leaves is None:
            leaves = self._best_of(Kind(small), Kind(usual)).leaves if fills_usual else small
            if leaves == usual and fills_large and not is_short:
                return self._best_of(Kind(usual), Kind(usual, True), Kind(large))
        if is_short or not fills_usual:
            return Kind(leaves)
        return self._best_of(Kind(leaves), Kind(leaves, True))

    def _try_on_fold(self, kind: Kind, fold: int) -> Trial:
        import lightgbm

        train, held = self.folds.sides(fold)
        boosters, loss = [], 0.0
        for own, validation in zip(_datasets(train), _datasets(held), strict=True):
            least_gain = self._settings.least_gain * min(np.var(own.label), 1)
            stopping = lightgbm.early_stopping(self._settings.patience, False, False, least_gain)
            booster = lightgbm.train(
                self._parameters(kind, self._rate),
                own,
                min(
                    int(np.clip(2 * len(train), *self._settings.trial_rounds)),
                    2 * self._most_rounds,
                ),
                valid_sets=[validation.set_reference(own)],
                callbacks=[stopping],
                keep_training_booster=True,
            )
            boosters.append(booster.free_dataset())
            loss += sum(booster.best_score["valid_0"].values()) * held.weights.sum()
        return Trial(boosters, loss)

    def _parameters(self, kind: Kind, rate: float) -> dict[str, Any]:
        sample = self.folds.sample
        objective: dict[str, Any] = {"objective": "binary"}
        if sample.y.task == "regression":
            objective = {"objective": "l2"}
        elif isinstance(sample.y, Classes) and sample.y.width > 2:
            objective = {"objective": "multiclass", "num_class": sample.y.width}
        size: dict[str, Any] = {"num_leaves": kind.leaves, "max_depth": depth_for(kind.leaves)}
        if kind.has_random_thresholds:
            size |= {
                "extra_trees": True,
                "feature_fraction_bynode": self._settings.columns_if_random,
            }
        own = {"eta": rate, "seed": self._seed}
        own["min_data_in_leaf"] = max(
            self._settings.fewest_in_leaf, sample.relations.fewest_holders
        )
        if min(len(train) for train, _ in self.folds.splits) == 1:
            own["bagging_freq"] = 0  # or a tree would get no row
        return dict(self._settings.parameters) | REPRODUCIBLE | objective | size | own

    def boosters(self) -> list[Any]:
        """Return boosters trained on all rows, with the cross-validated tree size and rounds."""
        import lightgbm

        rate = min(self._rate * self._rounds / self._final_rounds, self._settings.highest_rate)
        train = functools.partial(
            lightgbm.train,
            self._parameters(self._kind, rate),
            num_boost_round=self._final_rounds,
            keep_training_booster=True,
        )
        rows = self.folds.sample  # pooled, since a threshold lies halfway between two values
        x = np.apply_along_axis(privacy.pooled, 0, rows.x, rows.relations.fewest_holders)
        # Never in the caller's thread, where LightGBM would keep our verbosity for later calls.
        return list(thread_map(train, iter(_datasets(rows.replace(x=x)))))

    def trees(self, fills: np.ndarray) -> Trees:
        models = [booster.model_to_string() for booster in self.boosters()]
        shape = num_scores(self.folds.sample.y), self._final_rounds, self._kind.leaves
        return Trees.from_lightgbm(models, shape, fills)

    def calibration(self) -> Calibration:
        """Fit the calibration of boosted trees' probabilities on their out-of-fold raw scores."""
        held = self.folds.held
        logits = logits_of(self.held_out, held.y.task)
        return calibration.calibrate([logits], held, start=[1.0], among=self.folds.sample)


def _datasets(rows: Table) -> list[Any]:
    """Make LightGBM's dataset for the classes, or one for each label or numeric target."""
    import lightgbm

    targets = rows.y.values.reshape(len(rows), -1).T
    return [lightgbm.Dataset(rows.x, np.array(y, np.float32), weight=rows.weights) for y in targets]

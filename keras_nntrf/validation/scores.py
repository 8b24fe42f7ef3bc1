"""Scoring predictions, and telling a real difference between two scores from luck.

Any of scikit-learn's scorers can be used. The common ones are computed here, under the same names,
because a search scores thousands of small predictions and scikit-learn's input checks would cost
more than the training.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import sklearn.base
import sklearn.metrics
from sklearn.utils.metaestimators import available_if

from keras_nntrf.data.moments import Moments
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.targets import Classes, Numbers, Targets

_FEWEST_TO_COUNT = 10
_USUAL_IMBALANCE = 4  # a class is not rare unless the largest is over this many times as large

# Gets class indices or targets, one column of predictions per class or target, and row weights.
ScoreFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], float]


def _totals(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Return per class the weight of its true positives, of its rows, and of its predictions."""
    predicted, width = scores.argmax(axis=1), max(scores.shape[1], y.max() + 1)
    pairs = ((y, weights * (predicted == y)), (y, weights), (predicted, weights))
    return [np.bincount(labels, mass, width) for labels, mass in pairs]


def _accuracy(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    return float(weights[scores.argmax(axis=1) == y].sum() / weights.sum())


def _balanced_accuracy(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    right, actual, _ = _totals(y, scores, weights)
    return float(np.mean(right[actual > 0] / actual[actual > 0]))


def _f1_macro(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    right, actual, predicted = _totals(y, scores, weights)
    either = actual + predicted
    return float(np.mean(2 * right[either > 0] / either[either > 0]))


def _roc_auc(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Return the one-vs-rest ROC AUC, averaged over the classes that occur."""
    present = np.unique(y)
    if len(present) < 2:
        raise ValueError("ROC AUC needs two classes among the validation rows of every fold.")
    areas = [
        sklearn.metrics.roc_auc_score(y == label, scores[:, label], sample_weight=weights)
        if label < scores.shape[1]
        else 0.5
        for label in (present[1:] if scores.shape[1] == len(present) == 2 else present)
    ]
    return float(np.mean(areas))


def _negative_log_loss(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Return minus the mean log loss. Unlike scikit-learn's, it accepts folds that lack a class."""
    if not are_probabilities(scores):
        raise ValueError("`neg_log_loss` needs a predictor that gives probabilities.")
    is_right = y[:, None] == np.arange(scores.shape[1])
    chances = np.maximum((scores * is_right).sum(axis=1), np.finfo(np.float64).eps)
    return float(np.average(np.log(chances), weights=weights))


def are_probabilities(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1 + 1e-5)


def _mean_square(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (errors**2 * weights[:, None]).sum(axis=0) / weights.sum()


def _r2(y: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float:
    if len(y) < 2:
        raise ValueError("R² needs two validation rows in every fold. Use fewer folds, or RMSE.")
    left = _mean_square(y - predicted, weights)
    total = _mean_square(y - np.average(y, axis=0, weights=weights), weights)
    return float(np.mean(1 - np.divide(left, total, out=np.sign(left), where=total > 0)))


def _negative_rmse(y: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float:
    return -float(np.mean(np.sqrt(_mean_square(y - predicted, weights))))


def _all_labels_right(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(((scores > 0.5) == y).all(axis=1), weights=weights))


def _f1_per_label(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    right, either = weights @ (y * (scores > 0.5)), weights @ (y + (scores > 0.5))
    return float(np.mean(2 * right / np.where(either > 0, either, 1)))


def _roc_auc_per_label(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Return the ROC AUC, averaged over the labels that have both values."""
    varies = np.ptp(y, axis=0) > 0
    auc = sklearn.metrics.roc_auc_score(y[:, varies], scores[:, varies], sample_weight=weights)
    return float(auc)


# The first for each task is its default.
BY_TASK: dict[str, dict[str, ScoreFunction]] = {
    "classification": {
        "accuracy": _accuracy,
        "balanced_accuracy": _balanced_accuracy,
        "f1_macro": _f1_macro,
        "roc_auc": _roc_auc,
        "roc_auc_ovr": _roc_auc,
        "neg_log_loss": _negative_log_loss,
    },
    "multilabel": {
        "f1_macro": _f1_per_label,
        "accuracy": _all_labels_right,
        "roc_auc": _roc_auc_per_label,
    },
    "regression": {"r2": _r2, "neg_root_mean_squared_error": _negative_rmse},
}
DEFAULT_NAMES = {"classification": "accuracy", "multilabel": "macro F1", "regression": "R²"}


# Parts of the names of scores that judge an order or probabilities, and of those for numbers.
_RANKING = re.compile("auc|average_precision|log_loss|brier|top_k")
_REGRESSION = re.compile("r2|error|deviance|explained_variance")


def checked(scoring: Any) -> Any:
    is_name = isinstance(scoring, str) and scoring in sklearn.metrics.get_scorer_names()
    is_metric = any(scoring is metric for metric in vars(sklearn.metrics).values())
    if not (scoring is None or is_name or (callable(scoring) and not is_metric)):
        raise ValueError(
            "`scoring` must be one of `sklearn.metrics.get_scorer_names()`, or a scorer such as "
            f"`make_scorer` gives. Received: {scoring!r}"
        )
    return scoring


def describe(scoring: Any) -> str | None:
    """Return a scorer's name without any memory address, so that it is alike in every process."""
    if scoring is None or isinstance(scoring, str):
        return scoring
    return re.sub(r" at 0x\w+", "", getattr(scoring, "__name__", None) or repr(scoring))


def from_description(text: str | None) -> Any:
    """Restore a scorer from its stored name. A custom one becomes a stand-in that raises."""
    if text is None or text in sklearn.metrics.get_scorer_names():
        return text

    def missing(*args: Any, **kwargs: Any) -> float:
        raise ValueError("a folder cannot hold a scorer. Pass the tuner its hypermodel again.")

    missing.__name__ = text
    return missing


def may_rank(scoring: Any) -> bool:
    """Tell whether a scorer may need probabilities or ranks, and not only the predicted labels."""
    if isinstance(scoring, str):
        return bool(_RANKING.search(scoring))
    return scoring is not None and "response_method='predict'" not in repr(scoring)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A scorer, or the name of one, that suits the task."""

    given: Any
    task: str

    @classmethod
    def for_task(cls, scoring: Any, task: str) -> "Scoring":
        default = next(iter(BY_TASK[task]))
        if isinstance(scoring, str) and bool(_REGRESSION.search(scoring)) != (task == "regression"):
            raise ValueError(
                f"`scoring={scoring!r}` does not apply to {task}. Use one that does, such as "
                f"{default!r}, or pass `task=`."
            )
        return cls(default if scoring is None else scoring, task)

    @property
    def name(self) -> str:
        return str(describe(self.given))

    def of_predictions(
        self,
        targets: Targets,
        scores: np.ndarray,
        weights: np.ndarray,
        decisions: np.ndarray | None = None,
    ) -> float:
        """Score the predictions `scores`, of shape `(rows, classes)` or `(rows, targets)`.

        `decisions`, of the same shape, are for a predictor that does not take the highest score.
        """
        is_name = isinstance(self.given, str)
        if is_name and (quick := BY_TASK[self.task].get(self.given)):
            return quick(targets.values, scores, weights)
        if is_name and isinstance(targets, Classes) and targets.classes.dtype.kind in "OU":
            # A name cannot say which text is the positive class, so it is the last one.
            targets = Classes(targets.values, np.arange(targets.width))
        weighting = {} if (weights == 1).all() else {"sample_weight": weights}
        kind = _Regressor if isinstance(targets, Numbers) else _Classifier
        answers = kind(targets, scores, scores if decisions is None else decisions)
        scorer = sklearn.metrics.get_scorer(self.given)
        row_numbers = np.arange(len(scores))[:, None]
        return float(scorer(answers, row_numbers, targets.as_given(), **weighting))

    def try_out(self, targets: Targets, weights: np.ndarray) -> float:
        """Score fixed random predictions, to check a scorer and to tell apart two of one name."""
        if isinstance(self.given, str) and self.given in BY_TASK[self.task]:
            return 0.0
        # Uneven chances, so that scorers for different classes do not tie.
        chances = np.linspace(1, 2, max(targets.width, 2))
        guesses = np.random.default_rng(0).dirichlet(chances, len(weights))
        try:
            return self.of_predictions(targets, guesses[:, : targets.width], weights)
        except Exception as error:
            raise ValueError(f"`scoring={self.name}` fails on this `y`: {error}") from error


class _Regressor(sklearn.base.RegressorMixin, sklearn.base.BaseEstimator):
    """A stand-in regressor that gives a scorer stored predictions. `X` holds row numbers."""

    def __init__(self, targets: Targets, scores: np.ndarray, decisions: np.ndarray) -> None:
        self.targets, self.scores, self.decisions = targets, scores, decisions

    def predict(self, X: np.ndarray) -> np.ndarray:
        return Numbers(self.decisions[X[:, 0]]).as_given()


class _Classifier(sklearn.base.ClassifierMixin, sklearn.base.BaseEstimator):
    """A stand-in classifier that gives a scorer stored predictions. `X` holds row numbers."""

    def __init__(self, targets: Targets, scores: np.ndarray, decisions: np.ndarray) -> None:
        self.targets, self.decisions = targets, decisions
        # Classes that only the validation rows have come last, and are never predicted.
        self.scores = np.pad(scores, [(0, 0), (0, targets.width - scores.shape[1])])
        if isinstance(targets, Classes):
            self.classes_: Any = targets.classes
        else:
            self.classes_ = [np.arange(2)] * targets.width

    def predict(self, X: np.ndarray) -> np.ndarray:
        decisions = self.decisions[X[:, 0]]
        if isinstance(self.targets, Classes):
            return self.classes_[decisions.argmax(axis=1)]
        return (decisions > 0.5).astype(int)

    # Scorers choose among the methods that are there.
    @available_if(lambda self: are_probabilities(self.scores))
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self.scores[X[:, 0]]

    @available_if(lambda self: not are_probabilities(self.scores))
    def decision_function(self, X: np.ndarray) -> np.ndarray:
        scores = self.scores[X[:, 0]]
        is_binary = isinstance(self.targets, Classes) and self.targets.width == 2
        return scores[:, 1] - scores[:, 0] if is_binary else scores


def standardized_targets(targets: Targets, row_weights: np.ndarray) -> Targets:
    """Standardise numeric targets, so that each counts the same. Other kinds stay as they are."""
    if not isinstance(targets, Numbers):
        return targets
    scaling = Scaling.from_moments(Moments.of(targets.values, row_weights))
    return Numbers(scaling.apply(targets.values))


def target_scales(targets: Targets, row_weights: np.ndarray) -> np.ndarray:
    """Return a factor on each class's or target's errors, so that rare ones count like others.

    The factor goes as one over the standard deviation of the class's indicator or of the target.
    Unlike row weights, it leaves the squared error least for the true probabilities.
    """
    if isinstance(targets, Numbers):
        return 1 / Scaling.from_moments(Moments.of(targets.values, row_weights)).scale
    shares = targets.mean(row_weights)
    # The errors in a class of a handful of rows are mostly luck.
    variances = np.maximum(shares * (1 - shares), _FEWEST_TO_COUNT / len(row_weights))
    return np.sqrt(1 + np.maximum(variances.max() / variances - _USUAL_IMBALANCE, 0))


def squared_errors(targets: Targets, predictions: np.ndarray) -> np.ndarray:
    """Return each row's squared error, `(rows,)`. With classes, this is the Brier score."""
    return ((predictions - targets.matrix()) ** 2).sum(axis=1)


def mistakes(targets: Targets, predictions: np.ndarray) -> np.ndarray:
    """Return each row's 0/1 loss for classes, or else its mean squared error, `(rows,)`."""
    if isinstance(targets, Classes):
        return (predictions.argmax(axis=1) != targets.values).astype(float)
    return squared_errors(targets, predictions) / targets.width


class Gain(NamedTuple):
    """A paired comparison: by how much one set of losses is lower than another on the same rows."""

    mean: float
    standard_error: float

    @classmethod
    def of(cls, losses: np.ndarray, over: np.ndarray, row_weights: np.ndarray) -> "Gain":
        shares, gains = row_weights / row_weights.sum(), over - losses
        mean = float(shares @ gains)
        return cls(mean, float(np.linalg.norm(shares * (gains - mean))))

    def exceeds(self, standard_errors: float) -> bool:
        return self.mean > standard_errors * self.standard_error

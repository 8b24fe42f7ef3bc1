"""Any of scikit-learn's scorers, on predictions that have already been made."""

import dataclasses
import re
from typing import Any

import numpy as np
import sklearn.base
import sklearn.metrics
from sklearn.utils.metaestimators import available_if

from keras_nntrf import quick_scores
from keras_nntrf.data.targets import Classes, Numbers, Targets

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
    """Text that is the same in every process."""
    if scoring is None or isinstance(scoring, str):
        return scoring
    return re.sub(r" at 0x\w+", "", getattr(scoring, "__name__", None) or repr(scoring))


def from_description(text: str | None) -> Any:
    """A name or, in place of a scorer, a function that asks for it."""
    if text is None or text in sklearn.metrics.get_scorer_names():
        return text

    def missing(*args: Any, **kwargs: Any) -> float:
        raise ValueError("a folder cannot hold a scorer. Pass the tuner its hypermodel again.")

    missing.__name__ = text
    return missing


def may_rank(scoring: Any) -> bool:
    """Whether it may judge more than each row's predicted class or number."""
    if isinstance(scoring, str):
        return bool(_RANKING.search(scoring))
    return scoring is not None and "response_method='predict'" not in repr(scoring)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A name or a scorer that suits the task."""

    given: Any
    task: str

    @classmethod
    def for_task(cls, scoring: Any, task: str) -> "Scoring":
        default = next(iter(quick_scores.BY_TASK[task]))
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
        """`scores` has a column per class or target. `decisions` are of the same shape, for a
        predictor that does not simply take the highest score."""
        is_name = isinstance(self.given, str)
        if is_name and (quick := quick_scores.BY_TASK[self.task].get(self.given)):
            return quick(targets.values, scores, weights)
        if is_name and isinstance(targets, Classes) and targets.classes.dtype.kind in "OU":
            # A name cannot say which text is the positive class, so it is the last one.
            targets = Classes(targets.values, np.arange(targets.width))
        weighting = {} if (weights == 1).all() else {"sample_weight": weights}
        kind = _Regressor if isinstance(targets, Numbers) else _Classifier
        answers = kind(targets, scores, scores if decisions is None else decisions)
        scorer = sklearn.metrics.get_scorer(self.given)
        return float(
            scorer(answers, np.arange(len(scores))[:, None], targets.as_given(), **weighting)
        )

    def try_out(self, targets: Targets, weights: np.ndarray) -> float:
        """The score of fixed, random predictions. It shows early whether a scorer works, and tells
        apart two that have one name."""
        if isinstance(self.given, str) and self.given in quick_scores.BY_TASK[self.task]:
            return 0.0
        # Uneven chances, so that scorers for different classes do not tie.
        chances = np.linspace(1, 2, max(targets.width, 2))
        guesses = np.random.default_rng(0).dirichlet(chances, len(weights))
        try:
            return self.of_predictions(targets, guesses[:, : targets.width], weights)
        except Exception as error:
            raise ValueError(f"`scoring={self.name}` fails on this `y`: {error}") from error


class _Regressor(sklearn.base.RegressorMixin, sklearn.base.BaseEstimator):
    """What a scorer gets as its estimator. The `X` that goes with it holds the rows' numbers."""

    def __init__(self, targets: Targets, scores: np.ndarray, decisions: np.ndarray) -> None:
        self.targets, self.scores, self.decisions = targets, scores, decisions

    def predict(self, X: np.ndarray) -> np.ndarray:
        return Numbers(self.decisions[X[:, 0]]).as_given()


class _Classifier(sklearn.base.ClassifierMixin, sklearn.base.BaseEstimator):
    """As `_Regressor`, for classes or several labels."""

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
    @available_if(lambda self: quick_scores.are_probabilities(self.scores))
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self.scores[X[:, 0]]

    @available_if(lambda self: not quick_scores.are_probabilities(self.scores))
    def decision_function(self, X: np.ndarray) -> np.ndarray:
        scores = self.scores[X[:, 0]]
        is_binary = isinstance(self.targets, Classes) and self.targets.width == 2
        return scores[:, 1] - scores[:, 0] if is_binary else scores

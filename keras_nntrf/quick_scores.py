"""The common scores, by scikit-learn's names.

A search scores thousands of small predictions, where scikit-learn's input checks would cost more
than the training.
"""

from collections.abc import Callable

import numpy as np
import sklearn.metrics

# Gets class indices or targets, one column of predictions per class or target, and row weights.
Scorer = Callable[[np.ndarray, np.ndarray, np.ndarray], float]


def _totals(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Per class, the weight that is right, that belongs to it, and that is predicted as it."""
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
    """Each class against the rest, averaged over the classes that occur."""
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
    """Unlike scikit-learn's, it takes folds that lack a class."""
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
    """Averaged over the labels that have both values."""
    varies = np.ptp(y, axis=0) > 0
    return float(
        sklearn.metrics.roc_auc_score(y[:, varies], scores[:, varies], sample_weight=weights)
    )


# The first for each task is its default.
BY_TASK: dict[str, dict[str, Scorer]] = {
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

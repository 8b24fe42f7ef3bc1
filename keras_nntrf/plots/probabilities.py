"""The reliability diagram of a predictor's probabilities."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
from matplotlib.axes import Axes

from keras_nntrf.data import checks, columns
from keras_nntrf.data.table import read_matrix
from keras_nntrf.data.targets import Classes, read_targets
from keras_nntrf.plots import style
from keras_nntrf.validation.scores import are_probabilities


def calibration(
    probabilities: Any, y: Any, *, classes: Any = None, bins: int = 10, ax: Axes | None = None
) -> Axes:
    """Draw a reliability diagram: how often predictions come true, against their probability.

    Of two classes it shows the second, of more classes each row's likeliest, and of several labels
    all. A dot is a bin of rows, with its 95% interval. Dots below the diagonal promise too much.

    Args:
        probabilities: A predictor's outputs for rows that it was not adapted on.
        y: Those rows' labels.
        classes: The predictor's `classes`. They are needed if `y` does not have exactly those.
        bins: The number of equal ranges of probability.
    """
    bins, found = checks.count("bins", bins), read_matrix(probabilities)[0].x
    if not are_probabilities(found):
        raise ValueError("`probabilities` must lie between 0 and 1, and have no missing values.")
    stated, came_true, (x_name, y_name) = _events(found, y, classes)
    by_bin = pd.DataFrame({"stated": stated, "true": came_true}).groupby(
        np.minimum(stated * bins, bins - 1).astype(int)
    )
    means, sizes = by_bin.mean(), by_bin.size()
    intervals = [
        scipy.stats.binomtest(int(hits), size).proportion_ci(method="wilson")
        for hits, size in zip(by_bin["true"].sum(), sizes, strict=True)
    ]

    ax = style.axes(ax, 5.2, 5.2)
    ax.plot([0, 1], [0, 1], color="0.6", linewidth=1, linestyle="--")
    ax.vlines(means["stated"], *np.transpose(intervals), linewidth=1)
    ax.plot(means["stated"], means["true"], color="C0", linewidth=1)
    ax.scatter(means["stated"], means["true"], 15 + 150 * sizes / sizes.max(), zorder=3)
    error = np.average(np.abs(means["stated"] - means["true"]), weights=sizes)
    note = (
        f"mean {stated.mean():.1%}, came true {came_true.mean():.1%}, calibration error {error:.1%}"
    )
    ax.set_xlabel(f"{x_name}\n{note}", **style.LITERAL)  # the title is left to the user
    ax.set_ylabel(y_name, **style.LITERAL)
    ax.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), aspect="equal")
    return ax


def _events(
    found: np.ndarray, y: Any, classes: Any
) -> tuple[np.ndarray, np.ndarray, tuple[str, str]]:
    """Return a calibration plot's predicted probabilities, true outcomes and axis labels."""
    add_up = found.shape[1] > 1 and np.allclose(found.sum(axis=1), 1, atol=1e-3)
    targets = read_targets(y, "classification" if add_up else "multilabel", (len(found),), None)
    if isinstance(targets, Classes) and classes is not None:
        targets = targets.among(columns.to_array(classes, "`classes`"))
        if (targets.values < 0).all():
            raise ValueError("No label in `y` is among `classes`.")
    if targets.width != found.shape[1]:
        raise ValueError(
            f"`probabilities` has {found.shape[1]} columns, but there are {targets.width} "
            "classes or labels. Pass the predictor's `classes`."
        )
    if not isinstance(targets, Classes):
        axis_labels = "probability of a label", "share that have it"
        return found.ravel(), targets.values.ravel() > 0, axis_labels
    if targets.width == 2:
        name = style.short(targets.names[1])
        return found[:, 1], targets.values == 1, (f"probability of {name}", f"share of {name}")
    is_right = found.argmax(axis=1) == targets.values
    return found.max(axis=1), is_right, ("probability of the likeliest class", "accuracy")

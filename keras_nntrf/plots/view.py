"""The choice of a map's two outputs, its axis limits and its class names."""

import itertools
from collections.abc import Sequence

import numpy as np

from keras_nntrf.data import sampling
from keras_nntrf.data.targets import Classes, Targets
from keras_nntrf.plots import style
from keras_nntrf.validation import neighbors

_JUDGED_ROWS, _JUDGED_OUTPUTS = 2000, 12
_MAX_TOLD_BY_COLOR, _MAX_NAMED = 10, 120
_LONGEST_TAG = 20


def most_telling(z: np.ndarray, targets: Targets | None) -> list[int]:
    """Choose two embedding dimensions: where neighbours' targets agree most, or that vary most."""
    if z.shape[1] <= 2:
        return list(range(z.shape[1]))
    if targets is None or len(z) < 3:
        return sorted(np.argsort(-z.var(axis=0))[:2].tolist())
    rows = sampling.sample_positions(np.ones(len(z)), _JUDGED_ROWS)
    z, values = z[rows] / (z.std(axis=0) + 1e-30), targets.values[rows]

    def disagreement(outputs: Sequence[int]) -> float:
        part = z[:, list(outputs)]
        near = values[neighbors.nearest(part, part, min(6, len(z)))]
        differences = near - values[:, None]
        return float(np.mean(differences != 0 if isinstance(targets, Classes) else differences**2))

    singles = sorted(range(z.shape[1]), key=lambda output: disagreement([output]))
    return list(min(itertools.combinations(sorted(singles[:_JUDGED_OUTPUTS]), 2), key=disagreement))


def class_centers(points: np.ndarray, targets: Classes) -> dict[int, np.ndarray]:
    """Return each class's densest point. Its median could lie between its clusters."""
    centers = {}
    for code in np.unique(targets.values):
        own = points[targets.values == code]
        own = own[:: 1 + len(own) // _JUDGED_ROWS]
        scaled = own / (points.std(axis=0) + 1e-30)
        reach = neighbors.find_neighbors(scaled, scaled, 1 + len(own) // 5).squares[:, -1]
        centers[code] = own[reach.argmin()]
    return centers


def within_view(
    points: np.ndarray, centers: dict[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Move a scatter plot's outliers to its edge. Return the points and a mask of those moved."""
    low, high = _limits(points, centers)
    is_outside = np.asarray(((points < low) | (points > high)).any(axis=1))
    inside = points[~is_outside]
    margin = 0.03 * np.ptp(inside, axis=0)
    return np.clip(points, inside.min(axis=0) - margin, inside.max(axis=0) + margin), is_outside


def _limits(points: np.ndarray, centers: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return a scatter plot's padded bounds, `(low, high)`, around class centres and inliers."""
    outermost = 0 if len(points) < 20 else 1 + len(points) // 100
    core = np.sort(points, axis=0)[[outermost, -1 - outermost]]
    core = np.vstack([core, *centers.values()])
    spare = np.where(np.ptp(core, axis=0) > 0, 0.5 * np.ptp(core, axis=0), np.inf)
    return core.min(axis=0) - spare, core.max(axis=0) + spare


def class_names(targets: Classes) -> tuple[dict[int, str], dict[int, str]]:
    """Return each class's in-plot label and legend entry. Many long names become numbers."""
    largest = np.argsort(-np.bincount(targets.values), kind="stable")[:_MAX_NAMED]
    names = {code: str(targets.classes[code]) for code in sorted(largest)}
    if targets.width <= _MAX_TOLD_BY_COLOR:
        return {code: style.short(name, _LONGEST_TAG) for code, name in names.items()}, names
    if max(map(len, names.values())) <= 3:
        return names, names
    tags = {code: str(number) for number, code in enumerate(names, start=1)}
    return tags, {code: f"{tags[code]}  {name}" for code, name in names.items()}

"""Telling a user that the best setting may lie outside the space."""

import warnings
from collections.abc import Sequence

import pandas as pd

# Below these there is nothing to try.
_LEAST = {"size": 1, "iterations": 1, "decay": 0, "hidden_size": 1}


def warn_if_on_edge(results: pd.DataFrame, ks: Sequence[int]) -> None:
    """For completed trials, best first. `ks` are those that each trial tried."""
    winner, edges = results.iloc[0], []
    if len(ks) > 1 and winner["k"] in (ks[0], ks[-1]) and winner["k"] > 1:
        edges.append(_edge("k", winner["k"], ks[-1]))
    for name, least in _LEAST.items():
        values = pd.to_numeric(results[name], errors="coerce").astype(float)
        best = results["knn_score"].groupby(values).max()
        # Of two values, one always wins. Of equal scores, the cheaper one does.
        is_clear = len(best) > 2 and (best == winner["knn_score"]).sum() == 1
        value = values.iloc[0]
        if is_clear and value in best.index[[0, -1]] and value > least:
            edges.append(_edge(name, value, best.index[-1]))
    if edges:
        warnings.warn(
            f"The winner lies on the edge of the space: {', and '.join(edges)}. Values beyond that "
            "may score better. `plots.search` shows how much each setting matters.",
            stacklevel=3,
        )


def _edge(name: str, value: float, largest: float) -> str:
    return f"{name}={value:g} is the {'largest' if value == largest else 'smallest'} tried"

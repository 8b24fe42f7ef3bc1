"""Specht's probabilistic neural network, and its form for regression."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_nntrf import backend, settings
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.data.weights import per_class
from keras_nntrf.layers.base import Weights
from keras_nntrf.layers.predictor import RowPredictor, over_points
from keras_nntrf.layers.schema import Learned
from keras_nntrf.leave_one_out import LeaveOneOut, judged_rows
from keras_nntrf.observers.watching import Watching

_JUDGED_ROWS = 1000
_CANDIDATES = 2.0 ** np.arange(1, -7.1, -0.5)  # times the rows' root mean square distance from 0


@keras.saving.register_keras_serializable(package="keras_nntrf")
class PNNLayer(RowPredictor):
    """Predicts from a Gaussian kernel around every training row.

    A class's probability is in proportion to its prior times its rows' mean kernel. With numeric
    targets it is the generalised regression network: their kernel-weighted mean. The layer keeps
    its training rows and their labels, and so does every file it is saved to.

    Args:
        smoothing: The kernel's standard deviation, in standardised units if `standardize`.
            `"auto"` chooses it by the leave-one-out error of up to 1,000 rows.
        priors: None for the classes' shares of the training weight, `"uniform"`, or a dict from
            every label to its prior.
        standardize: Whether to bring each column to variance 1 before measuring distances.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.

    Attributes:
        width: A weight that holds the smoothing in use.

    Example:

    >>> import keras_nntrf as nntrf
    >>> pnn = nntrf.PNNLayer(smoothing=0.5)
    >>> pnn.adapt([[0.0], [1.0], [5.0]], ["low", "low", "high"])
    >>> pnn.decode(pnn([[4.0], [-1000.0]])).tolist()
    ['high', 'low']
    """

    def __init__(
        self,
        *,
        smoothing: float | str = "auto",
        priors: Mapping[Any, float] | str | None = None,
        standardize: bool = True,
        task: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(standardize, task, **kwargs)
        self.smoothing = settings.amount_or_auto("smoothing", smoothing, positive=True)
        self._priors = _Priors.checked(priors)

    @property
    def priors(self) -> dict[Any, float] | str | None:
        given = self._priors.value
        return dict(given) if isinstance(given, list) else given

    def get_settings(self) -> dict[str, Any]:
        return {
            **self._attributes("smoothing", "standardize", "task"),
            "priors": self._priors.value,
        }

    def _with_priors(self, table: Table) -> Table:
        priors, targets = self.priors, table.y
        if priors is None:
            return table
        if not isinstance(targets, Classes):
            raise ValueError("`priors` needs class labels, one for each row.")
        totals = targets.totals(table.weights)
        shares = np.ones(targets.width)
        if isinstance(priors, dict):
            shares = per_class("priors", priors, targets, default=None)
        weights = table.weights / totals[targets.values] * shares[targets.values]
        return dataclasses.replace(table, weights=weights)

    def _learn(self, table: Table, watching: Watching, /) -> Learned:
        weighted = self._with_priors(table)
        weights = self._stored_rows(table, weighted.weights)
        smoothing = self.smoothing
        if smoothing == "auto":
            rows = weights["rows"] - weights["rows"].mean(axis=0)
            candidates = _CANDIDATES * (np.sqrt(rows.var(axis=0).sum()) or 1.0)
            judged = judged_rows(len(rows), _JUDGED_ROWS)
            errors = LeaveOneOut(table.y, weighted.weights, judged).errors(rows, candidates)
            smoothing = candidates[errors.argmin()]
        return self._predicting(table, {**weights, "width": np.array([smoothing])})

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        votes = self._as_votes(ops, weights["row_targets"])
        log_mass = ops.log(weights["row_weights"])

        def average(distances: Tensor) -> Tensor:
            # In log space, so that a far query does not give 0 / 0.
            logits = log_mass - distances / (2 * weights["width"] ** 2)
            return backend.matmul(ops, ops.softmax(logits), votes)

        return over_points("rows", ops, weights, x, average)


@dataclasses.dataclass(frozen=True)
class _Priors:
    """The setting as JSON can hold it: a dict becomes pairs, so that its labels keep their type."""

    value: list[list[Any]] | str | None

    @classmethod
    def checked(cls, given: Any) -> "_Priors":
        if given is None or (isinstance(given, str) and given == "uniform"):
            return cls(given)
        try:
            pairs = dict(given).items()
        except (TypeError, ValueError):
            raise ValueError(
                f'`priors` must be None, "uniform" or a dict by label. Received: {given!r}'
            ) from None
        return cls(
            [[np.array(c).item(), settings.amount("priors", p, positive=True)] for c, p in pairs]
        )

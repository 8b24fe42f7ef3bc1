"""Whether held-out predictions follow their targets beyond chance."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats

from keras_nntrf.validation.inner_folds import InnerFolds

# In standard errors. Choosing among many fits lifts pure chance to about the first.
_NO_TRUST, _FULL_TRUST = 3.0, 4.5


class Trust(NamedTuple):
    """The confidence, from 0 to 1, that out-of-fold predictions are better than chance."""

    for_new_rows: float
    with_copies: float  # if what equal rows say about each other counts too

    @classmethod
    def of(cls, folds: InnerFolds, predictions: np.ndarray) -> "Trust":
        share = float(np.interp(significance(folds, predictions), [_NO_TRUST, _FULL_TRUST], [0, 1]))
        return cls(share, share + (1 - share) * folds.equal_rows.familiarity)


def significance(folds: InnerFolds, predictions: np.ndarray) -> float:
    """Return a z-score for how far out-of-fold predictions follow their targets beyond chance.

    The test goes by the predictions' ranks, so that one lucky row of a rare class cannot decide.
    """
    shares = folds.held.weights / folds.held.weights.sum()
    ranks = scipy.stats.rankdata(predictions.astype(np.float32), axis=0)
    targets = folds.held.y.matrix() * folds.target_scales
    products, variances = _products(ranks - shares @ ranks, targets - shares @ targets, shares)
    overall = float(shares @ products / (folds.standard_error(products, variances) + 1e-6))
    if folds.sample.relations.groups is None:
        return overall
    # The standard error comes from the groups, of which there may be few.
    groups = pd.factorize(folds.units[folds.held_positions])[0]
    across = scipy.stats.norm.isf(scipy.stats.t.sf(overall, max(groups.max(), 1)))
    # But telling the rows of one group apart is evidence, however few groups there are.
    members = scipy.sparse.csr_array((shares, (groups, np.arange(len(groups)))))
    found, wanted = (
        v - (members @ v / members.sum(axis=1)[:, None])[groups] for v in (ranks, targets)
    )
    products, variances = _products(found, wanted, shares)
    return float(max(across, shares @ products / (np.sqrt(shares**2 @ variances) + 1e-6)))


def _products(
    found: np.ndarray, targets: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's dot product of centred predictions and targets, and its null variance."""
    variances = ((found @ ((targets.T * shares) @ targets)) * found).sum(axis=1).clip(0)
    return (found * targets).sum(axis=1), variances

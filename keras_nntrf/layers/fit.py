"""`Fit`, which holds all that a layer has learned before the layer itself is changed."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pandas as pd

from keras_nntrf.data import sampling
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Caps, Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.layers.schema import Facts, Importances, Schema
from keras_nntrf.methods.kernel.regression import random_signs
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.scores import Scoring

# Maps raw rows and factors, `(rows, targets)`, to the gradient of each row's `scores @ factors`
# per standard deviation of each column, `(rows, columns)`.
Gradients = Callable[[Table, np.ndarray], np.ndarray]

_SAMPLED_ROWS, _ROWS_PER_CLASS, _ROWS_FOR_SQUARES = 1000, 100, 400
_MOST_KEPT_PER_CLASS = 200  # columns, so that a vocabulary times many classes stays small


@dataclasses.dataclass(frozen=True)
class Fit:
    """The weights and metadata that a layer has learned, before they are set in the layer.

    Attributes:
        num_features, names: The number and the names of the input columns.
        caps: The limits that were put on outliers. None if the layer does not look for any.
        held_out: Out-of-fold outputs, if the fit produces them. If not, a pipeline cross-fits.
        refit: A replacement for `_learn` in cross-fitting, which keeps this fit's choices.
        scored: The out-of-fold predictions behind the layer's own `held_out_score`.
        sample: For streamed rows, a sample that includes the held-out ones.
        held_out_features: A function that gives a reducer's last features for the held-out rows.
        gradients: The function from which importances are computed.
        part: The fit of a nested layer.
        guessed: The training rows, if some of their labels were guessed.
        review: A function that warns if the fit is useless. It is too slow to run on folds.
    """

    num_outputs: int
    weights: dict[str, np.ndarray]
    facts: Facts = dataclasses.field(default_factory=Facts)
    num_features: int = 0
    names: tuple[str, ...] | None = None
    caps: Caps | None = None
    held_out: HeldOut | None = None
    refit: Callable[[Table], "Fit"] | None = None
    scored: HeldOut | None = None
    sample: Table | None = None
    held_out_features: Callable[[], np.ndarray] | None = None
    gradients: Gradients | None = None
    part: "Fit | None" = None
    guessed: Table | None = None
    review: Callable[[], None] = lambda: None

    def replace(self, **changes: object) -> "Fit":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def with_facts(self, **changes: object) -> "Fit":
        return self.replace(facts=self.facts.replace(**changes))

    @functools.cached_property
    def schema(self) -> Schema:
        shapes = {name: np.shape(value) for name, value in self.weights.items()}
        return Schema(self.num_features, self.num_outputs, shapes, self.names, self.facts)

    def with_score_on(self, rows: Rows) -> "Fit":
        """Score the held-out predictions against the uncapped targets, if the fit capped any."""
        given = rows if isinstance(rows, Table) else rows.table
        if self.caps is None or self.caps.targets is None or self.scored is None or given is None:
            return self
        found = self.scored.for_rows(given, np.arange(len(given)))
        held = given.take(is_held := ~np.isnan(found[:, 0]))
        score = Scoring.for_task(None, "regression").of_predictions
        return self.with_facts(held_out_score=score(held.y, found[is_held], held.weights))

    def with_importances(self, rows: Rows) -> "Fit":
        """Add feature importances per class, and for the original columns before any PCA."""
        own = self.facts.importances or Importances()
        prototype, gradients = rows.prototype, self.gradients
        assert gradients is not None
        projection = prototype.upstream.projection if prototype.upstream else None
        if projection is None and not isinstance(prototype.y, Classes):
            return self.with_facts(importances=dataclasses.replace(own, by_class=[]))
        sample, names = sampling.sample_rows(rows, _SAMPLED_ROWS, seed=0), prototype.sources
        if projection is not None:
            names = projection.names

        def shares(part: Table, factors: np.ndarray) -> pd.Series:
            changes = gradients(part, factors)
            changes = changes if projection is None else changes @ projection.loadings.T
            squares = pd.Series(np.average(changes**2, axis=0, weights=part.weights))
            if names is not None:
                squares = squares.groupby(np.array(names, object), sort=False).sum()
            return squares**0.5 / ((squares**0.5).sum() or 1.0)

        by_class, before_projection = [], None
        if projection is not None:
            signs = random_signs((len(sample), sample.y.width), np.random.default_rng(0))
            before_projection = list(shares(sample, signs).to_dict().items())
        if isinstance(sample.y, Classes):
            present = np.unique(sample.y.values)
            uniform = np.isin(np.arange(sample.y.width), present) / len(present)
            for code in present:
                members = sample.take(np.flatnonzero(sample.y.values == code)[:_ROWS_PER_CLASS])
                values = shares(members, members.y.matrix() - uniform).to_numpy()
                kept = np.argsort(-values, kind="stable")[:_MOST_KEPT_PER_CLASS]
                entry = sample.y.names[code], kept.tolist(), values[kept].round(6).tolist()
                by_class.append(entry)
        found = dataclasses.replace(own, by_class=by_class, before_projection=before_projection)
        return self.with_facts(importances=found)


def root_mean_squares(gradients: Gradients, rows: Table) -> np.ndarray:
    """Return each column's root mean square gradient of the prediction, on shuffled `rows`."""
    sample = rows.take(slice(_ROWS_FOR_SQUARES))
    signs = random_signs((len(sample), sample.y.width), np.random.default_rng(0))
    return np.sqrt(np.average(gradients(sample, signs) ** 2, axis=0, weights=sample.weights))

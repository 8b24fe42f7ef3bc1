"""A layer's fit: all that it has learned, before the layer itself is touched."""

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

# Takes raw rows and a factor per row and target. Gives the gradient of the sum of each row's scores
# times those factors, per standard deviation of each column.
Gradients = Callable[[Table, np.ndarray], np.ndarray]

_SAMPLED_ROWS, _ROWS_PER_CLASS, _ROWS_FOR_SQUARES = 1000, 100, 400
_MOST_KEPT_PER_CLASS = 200  # columns, so that a vocabulary times many classes stays small


@dataclasses.dataclass(frozen=True)
class Fit:
    """What a layer has learned. Its `_learn` must give the first two, and `learn` completes it.

    Attributes:
        num_features, names: The number of the input columns, and their names.
        caps: The limits that were put on outliers. None if the layer does not look for any.
        held_out: Out-of-fold outputs, if they come with the fit.
        refit: Otherwise a pipeline fits a copy of the layer on each fold. This takes the place of
            that copy's `_learn`, for a layer that has made choices which the folds should keep.
        scored: The out-of-fold predictions behind the layer's own `held_out_score`.
        sample: For streamed rows, a sample of them that has the held-out ones.
        held_out_features: For a reducer, its last features behind `held_out`.
        gradients: For a layer with importances, the function that those are computed from.
        part: The fit of a layer that this one holds.
        guessed: The rows that the layer has learned from, if some of their labels were guessed.
        review: Warns if the fit is of no use. It is too slow to run on folds.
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
        """Score the held-out predictions against the given targets, if the fit saw capped ones."""
        given = rows if isinstance(rows, Table) else rows.table
        if self.caps is None or self.caps.targets is None or self.scored is None or given is None:
            return self
        found = self.scored.for_rows(given, np.arange(len(given)))
        held = given.take(is_held := ~np.isnan(found[:, 0]))
        score = Scoring.for_task(None, "regression").of_predictions
        return self.with_facts(held_out_score=score(held.y, found[is_held], held.weights))

    def with_importances(self, rows: Rows) -> "Fit":
        """Add the importances per class, and those of the columns before a `PCALayer`."""
        own, prototype, gradients = (
            self.facts.importances or Importances(),
            rows.prototype,
            self.gradients,
        )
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
            for code in present:
                members = sample.take(np.flatnonzero(sample.y.values == code)[:_ROWS_PER_CLASS])
                against_others = members.y.matrix() - np.isin(
                    np.arange(members.y.width), present
                ) / len(present)
                values = shares(members, against_others).to_numpy()
                kept = np.argsort(-values, kind="stable")[:_MOST_KEPT_PER_CLASS]
                entry = sample.y.names[code], kept.tolist(), values[kept].round(6).tolist()
                by_class.append(entry)
        found = dataclasses.replace(own, by_class=by_class, before_projection=before_projection)
        return self.with_facts(importances=found)


def root_mean_squares(gradients: Gradients, rows: Table) -> np.ndarray:
    """Return the root mean square gradient per column, `(columns,)`. `rows` must be shuffled."""
    sample = rows.take(slice(_ROWS_FOR_SQUARES))
    signs = random_signs((len(sample), sample.y.width), np.random.default_rng(0))
    return np.sqrt(np.average(gradients(sample, signs) ** 2, axis=0, weights=sample.weights))

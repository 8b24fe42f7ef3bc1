"""What the three supervised reducers share: unlabelled rows, and keeping an earlier layout."""

import dataclasses
import warnings
from typing import Any, Self

import numpy as np

from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data import checks, sampling, sources
from keras_nntrf.data.options import FitOptions, Guide
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, read_matrix, read_numeric
from keras_nntrf.layers.base import Learned
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.importances import WithImportances
from keras_nntrf.methods import alignment, propagation
from keras_nntrf.methods.alignment import OutputMap
from keras_nntrf.validation.cross_fitting import HeldOut

Arrays = dict[str, np.ndarray]


class Reducer(WithImportances):
    """A subclass gives `_last_features` and `_with_mapped_outputs`, as `alignment` needs them."""

    size: Any

    def _last_features(self, weights: Arrays, x: Any) -> Any:
        raise NotImplementedError

    def _with_mapped_outputs(self, weights: Arrays, change: OutputMap) -> Arrays:
        raise NotImplementedError

    def _options_for(self, options: FitOptions, unlabeled: Any, align_to: Any) -> FitOptions:
        if align_to is not None and not isinstance(align_to, FrozenLayer):
            raise ValueError(
                "`align_to` must be an adapted reducer, such as an earlier model's `.reducer`. "
                f"`adapt_pipeline` takes the whole model. Received: {type(align_to).__name__}"
            )
        guide = align_to and guide_from(align_to, lambda rows: _outputs_by_name(align_to, rows))
        return dataclasses.replace(
            options, unlabeled=sample_of_unlabeled(unlabeled), align_to=guide
        )

    def _require_alignable(self, guide: Guide, num_features: int) -> None:
        size = (
            self.size
            if isinstance(self.size, float)
            else checks.resolve_size(self.size, num_features)
        )
        if size != guide.size:
            raise ValueError(
                f"`align_to` has {guide.size} outputs, so this layer needs `size={guide.size}`."
            )

    def _fit(self, rows: Rows, options: FitOptions) -> tuple[Rows, Learned]:
        if options.align_to is not None:
            self._require_alignable(options.align_to, rows.prototype.x.shape[1])
        guesses = _guesses(rows, options.unlabeled)
        uncapped = rows
        if guesses is not None:
            uncapped, options = guesses.rows, options.replace(hold_out=False)
        rows, learned = super()._fit(uncapped, options)
        if options.align_to is not None:
            learned = self._aligned(learned, uncapped, options.align_to)
        return rows, learned if guesses is None else self._judged_on_labels(learned, guesses)

    def _before_adapting(self, learned: Learned, rows: Table) -> tuple[Self, np.ndarray]:
        """A stand-in for the layer that has learned this, and its outputs for those rows."""
        copy = self._stand_in(self._fit_on(rows, learned))
        return copy, copy._transform_in_chunks(learned.weights, rows.x, "float64")

    def _aligned(self, learned: Learned, rows: Rows, guide: Guide) -> Learned:
        sample = sampling.sample_rows(rows, alignment.SETTINGS.num_rows, seed=0)
        copy, outputs = self._before_adapting(learned, sample)
        with one_blas_thread:
            features = copy._last_features(learned.weights, sample.x)
            change = alignment.align(sample, outputs, features, guide)
        if (held_out := learned.held_out) is not None:
            assert learned.held_out_features is not None
            moved = change.apply(held_out.outputs, learned.held_out_features())
            held_out = held_out._replace(outputs=moved)
        weights = self._with_mapped_outputs(learned.weights, change)
        return learned.replace(weights=weights, held_out=held_out)

    def _judged_on_labels(self, learned: Learned, guesses: propagation.Guesses) -> Learned:
        """The fit has held out guessed labels, which are no truth. So its verdicts are replaced.

        As its out-of-fold output, a labelled row moves from its own class to where the guesses
        without its label would have put it.
        """
        held, facts = guesses.held, learned.facts
        if facts.held_out_score is not None:
            facts = facts.replace(held_out_score=guesses.held_out_score)
        outputs, truth = self._before_adapting(learned, held)[1], held.y.matrix()
        means = truth.T @ outputs / np.maximum(truth.sum(axis=0), 1)[:, None]
        moves = means[guesses.probabilities.argmax(axis=1)] - means[held.y.values]
        held_out = HeldOut(held.row_numbers, outputs + moves)
        return learned.replace(facts=facts, held_out=held_out, guessed=guesses.rows)


def sample_of_unlabeled(unlabeled: Any) -> Any:
    """As many of the rows as are used, still unchecked. None if there are none."""
    if sources.has_batches(unlabeled):
        unlabeled = sources.read_source(sources.Source(unlabeled)).x
    rows = (
        unlabeled
        if isinstance(unlabeled, np.memmap)
        else sources.read_part(unlabeled, "`unlabeled`")
    )
    if not (count := sources.length(rows)):
        return None
    return sources.cut(
        rows,
        np.sort(sampling.sample_positions(np.ones(count), propagation.SETTINGS.most_unlabeled)),
    )


def _guesses(rows: Rows, unlabeled: Any) -> propagation.Guesses | None:
    if unlabeled is None:
        return None
    if not isinstance(rows, Table):
        message = "The `unlabeled` rows are not used, since the labelled ones are streamed."
        warnings.warn(message, stacklevel=2)
        return None
    try:
        more = read_matrix(read_numeric(unlabeled, rows.names))[0]
    except ValueError as error:
        raise ValueError(f"In `unlabeled`: {error}") from error
    if more.x.shape[1] != rows.x.shape[1]:
        raise ValueError(
            f"`x` has {rows.x.shape[1]} columns, but `unlabeled` has {more.x.shape[1]}."
        )
    with one_blas_thread:
        return propagation.guess_labels(rows, more)


def guide_from(earlier: FrozenLayer, outputs: Any, classes: Any = None) -> Guide:
    """`classes` are for a layer that has no record of its own."""
    facts = earlier._require_adapted().facts
    record = facts.target or facts.training
    return Guide(outputs, (record and record.classes) or classes, earlier.schema.num_outputs)


def _outputs_by_name(layer: FrozenLayer, rows: Table) -> np.ndarray:
    is_named = rows.names and layer.schema.names and not rows.is_sparse
    given = dict(zip(rows.names or (), rows.x.T, strict=True)) if is_named else rows.x
    try:
        return layer.transform_table(given).x
    except ValueError as error:
        raise ValueError(f"`align_to` cannot take these rows. {error}") from error

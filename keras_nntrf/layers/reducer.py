"""What the three supervised reducers share: unlabelled rows, and keeping an earlier layout."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data import checks, sampling, sources
from keras_nntrf.data.options import FitOptions, Guide
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, read_matrix, read_numeric
from keras_nntrf.layers.base import HeldOutOutputs, Learned
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.importances import WithImportances
from keras_nntrf.methods import alignment, propagation
from keras_nntrf.methods.alignment import OutputMap

Arrays = dict[str, np.ndarray]

_ALIGNED_ROWS = 6000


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
        if guesses is not None:
            options = options.replace(hold_out=False)
        uncapped = rows if guesses is None else guesses.rows
        rows, learned = super()._fit(uncapped, options)
        if options.align_to is not None:
            learned = self._aligned(learned, uncapped, options.align_to)
        return rows, learned if guesses is None else self._judged_on_labels(learned, guesses)

    def _aligned(self, learned: Learned, rows: Rows, guide: Guide) -> Learned:
        sample = sampling.sample_rows(rows, _ALIGNED_ROWS, seed=0)
        copy = self.unadapted_copy()._describe_as(learned, sample.x.shape[1])
        outputs = copy._transform_in_chunks(learned.weights, sample.x, "float64")
        with one_blas_thread:
            change = alignment.align(
                sample, outputs, copy._last_features(learned.weights, sample.x), guide
            )
        if (held_out := learned.held_out) is not None:
            assert held_out.last_features is not None
            held_out = held_out._replace(
                outputs=change.apply(held_out.outputs, held_out.last_features())
            )
        weights = self._with_mapped_outputs(learned.weights, change)
        return dataclasses.replace(learned, weights=weights, held_out=held_out)

    def _judged_on_labels(self, learned: Learned, guesses: propagation.Guesses) -> Learned:
        """The fit has held out guessed labels, which are no truth. So its verdicts are replaced.

        As its out-of-fold output, a labelled row moves from its own class to where the guesses
        without its label would have put it.
        """
        held, held_out = guesses.held, None
        if "held_out_score" in learned.metadata:
            learned.metadata["held_out_score"] = guesses.held_out_score
        if held.relations.positions is not None:
            copy = self.unadapted_copy()._describe_as(learned, held.x.shape[1])
            outputs, truth = (
                copy._transform_in_chunks(learned.weights, held.x, "float64"),
                held.y.matrix(),
            )
            means = truth.T @ outputs / np.maximum(truth.sum(axis=0), 1)[:, None]
            moves = means[guesses.probabilities.argmax(axis=1)] - means[held.y.values]
            held_out = HeldOutOutputs(held.relations.positions, outputs + moves)
        return dataclasses.replace(learned, held_out=held_out, guessed=guesses.rows)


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
        rows, np.sort(sampling.sample_positions(np.ones(count), propagation.MOST_UNLABELED))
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
    metadata = earlier._require_adapted().metadata
    own = metadata.get("classes") or metadata.get("training", {}).get("classes")
    return Guide(outputs, own or classes, earlier.schema.num_outputs)


def _outputs_by_name(layer: FrozenLayer, rows: Table) -> np.ndarray:
    is_named = rows.names and layer.schema.names and not rows.is_sparse
    given = dict(zip(rows.names or (), rows.x.T, strict=True)) if is_named else rows.x
    try:
        return layer.transform_table(given).x
    except ValueError as error:
        raise ValueError(f"`align_to` cannot take these rows. {error}") from error

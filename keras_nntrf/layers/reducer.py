"""What the supervised reducers share: learning from unlabelled rows, and keeping a layout."""

from typing import Any

import numpy as np

from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import checks, sampling, sources
from keras_nntrf.data.options import FitOptions, Guide
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, read_matrix, read_numeric
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.importances import WithImportances
from keras_nntrf.methods import propagation
from keras_nntrf.methods.map import alignment
from keras_nntrf.methods.map.alignment import OutputMap
from keras_nntrf.methods.propagation import Guesses
from keras_nntrf.validation.cross_fitting import HeldOut

Arrays = dict[str, np.ndarray]


class Reducer(WithImportances):
    """The base of supervised reducers, which can use unlabelled rows and align their embedding."""

    size: Any

    def _last_features(self, fit: Fit, x: Any) -> Any:
        """Return the features of rows `x` in which the embedding is linear, for aligning it."""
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
        return options.replace(unlabeled=sample_of_unlabeled(unlabeled), align_to=guide)

    def _require_alignable(self, guide: Guide, num_features: int) -> None:
        is_share = isinstance(self.size, float)
        size = self.size if is_share else checks.resolve_size(self.size, num_features)
        if size != guide.size:
            raise ValueError(
                f"`align_to` has {guide.size} outputs, so this layer needs `size={guide.size}`."
            )

    def _guess_labels(self, rows: Rows, options: FitOptions) -> Guesses | None:
        if options.unlabeled is None:
            return None
        if not isinstance(rows, Table):
            warn("The `unlabeled` rows are not used, since the labelled ones are streamed.")
            return None
        try:
            more = read_matrix(read_numeric(options.unlabeled, rows.names))[0]
        except ValueError as error:
            raise ValueError(f"In `unlabeled`: {error}") from error
        if more.x.shape[1] != rows.x.shape[1]:
            raise ValueError(
                f"`x` has {rows.x.shape[1]} columns, but `unlabeled` has {more.x.shape[1]}."
            )
        with one_blas_thread:
            return propagation.guess_labels(rows, more)

    def _usable(self, rows: Rows, options: FitOptions) -> Rows:
        if options.align_to is not None:
            self._require_alignable(options.align_to, rows.prototype.x.shape[1])
        return super()._usable(rows, options)

    def _revised(self, fit: Fit, rows: Rows, options: FitOptions, guesses: Guesses | None) -> Fit:
        fit = fit if options.align_to is None else self._aligned(fit, rows, options.align_to)
        return fit if guesses is None else self._judged_on_labels(fit, guesses)

    def _aligned(self, fit: Fit, rows: Rows, guide: Guide) -> Fit:
        sample = sampling.sample_rows(rows, alignment.SETTINGS.num_rows, seed=0)
        if sample.fold_inputs is not None:  # the rows are to stay where the whole model puts them
            sample = sample.replace(x=sample.fold_inputs.of(sample.row_numbers, are_ordered=False))
        outputs = self.transform_with(fit, sample.x).astype(np.float64)
        with one_blas_thread:
            change = alignment.align(sample, outputs, self._last_features(fit, sample.x), guide)
        if (held_out := fit.held_out) is not None:
            assert fit.held_out_features is not None
            moved = change.apply(held_out.outputs, fit.held_out_features())
            held_out = held_out._replace(outputs=moved)
        weights = self._with_mapped_outputs(fit.weights, change)
        return fit.replace(weights=weights, held_out=held_out)

    def _judged_on_labels(self, fit: Fit, guesses: Guesses) -> Fit:
        """Redo a semi-supervised fit's held-out score and outputs from truly labelled rows.

        A labelled row's out-of-fold output is its output, shifted from the mean of its own class to
        the mean of the class that is guessed without its label.
        """
        if fit.facts.held_out_score is not None:
            fit = fit.with_facts(held_out_score=guesses.held_out_score)
        held = guesses.held
        outputs, truth = self.transform_with(fit, held.x), held.y.matrix()
        means = truth.T @ outputs / np.maximum(truth.sum(axis=0), 1)[:, None]
        moves = means[guesses.probabilities.argmax(axis=1)] - means[held.y.values]
        held_out = HeldOut(held.row_numbers, outputs + moves)
        return fit.replace(held_out=held_out, guessed=guesses.rows)


def sample_of_unlabeled(unlabeled: Any) -> Any:
    """Sample the unlabelled rows to use, without checking them. Return None if there are none."""
    if sources.has_batches(unlabeled):
        unlabeled = sources.read_source(sources.Source(unlabeled)).x
    is_on_disk = isinstance(unlabeled, np.memmap)
    rows = unlabeled if is_on_disk else sources.read_part(unlabeled, "`unlabeled`")
    if not (count := sources.length(rows)):
        return None
    positions = sampling.sample_positions(np.ones(count), propagation.SETTINGS.most_unlabeled)
    return sources.cut(rows, np.sort(positions))


def guide_from(earlier: FrozenLayer, outputs: Any, classes: Any = None) -> Guide:
    """Describe an `earlier` reducer's embedding, to align to. `classes` serve if it has none."""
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

"""From one call's data to a chain of fitted steps, and from that chain to a model.

The chain fits copies. The user's layers take on their weights only when all copies have succeeded.
"""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import parallel
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data import columns, sources
from keras_nntrf.data.backup import backing_up
from keras_nntrf.data.options import FitOptions, Guide
from keras_nntrf.data.reading import validation_parts
from keras_nntrf.data.relations import Relations, Upstream
from keras_nntrf.data.sources import Source, read_source
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table, read_matrix, with_labels, with_more_rows
from keras_nntrf.data.targets import read_weights
from keras_nntrf.layers.frozen import FrozenLayer, holding_rows
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.reducer import guide_from, sample_of_unlabeled
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.target_encoding import lacks_target_means
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.methods import novelty
from keras_nntrf.pipeline import keras_layers
from keras_nntrf.pipeline.chain import FittedStep, fit_steps
from keras_nntrf.pipeline.keras_layers import KerasStep
from keras_nntrf.pipeline.layer_step import LayerStep, flattened
from keras_nntrf.pipeline.model import PipelineModel, model_of
from keras_nntrf.pipeline.records import Records
from keras_nntrf.pipeline.records.coverage import CoverageRecord
from keras_nntrf.pipeline.records.drift import DriftRecord
from keras_nntrf.pipeline.records.held_out import HeldOutRecord, Judged, RowKeys, row_keys
from keras_nntrf.pipeline.records.novelty import NoveltyLayer
from keras_nntrf.pipeline.stack_predictor import StackPredictor
from keras_nntrf.validation.folds import read_groups, read_related, with_relations

_OPTIONS = {"verbose", "callbacks", "backup_dir", "validation_data", "unlabeled", "align_to"}


@contextlib.contextmanager
def building(x: Any, y: Any, adapt_kwargs: dict[str, Any]) -> Iterator["PipelineBuilder"]:
    """A builder for a call with these arguments. Its backup is deleted if the block ends well."""
    if unknown := adapt_kwargs.keys() - _OPTIONS - set(Source._fields):
        raise TypeError(f"`adapt` takes no keyword {columns.listing(sorted(unknown))}.")
    source = Source(x, y, **{k: value for k, value in adapt_kwargs.items() if k not in _OPTIONS})
    given = adapt_kwargs.get
    parallel.must_avoid_backend()
    with backing_up(given("backup_dir")) as backup:
        validation_data = given("validation_data")
        options = FitOptions(
            given("verbose", "auto"),
            given("callbacks"),
            backup,
            None if validation_data is None else validation_parts(validation_data),
            source.budget,
        )
        unlabeled = sample_of_unlabeled(given("unlabeled"))
        yield PipelineBuilder(source, options, unlabeled, given("align_to"))


class PipelineBuilder:
    """Grows a pipeline. `begin` fits the layers that make rows of numbers, and `add` the others.

    Args:
        unlabeled: More raw rows, which have no labels.
        earlier: The model whose layout is to be kept.
        adapted: An encoder that has been adapted already, and raw rows that it has learned from.
    """

    def __init__(
        self,
        source: Source,
        options: FitOptions,
        unlabeled: Any = None,
        earlier: Any = None,
        adapted: tuple[TableEncoder, Table] | None = None,
    ) -> None:
        self.source, self._options, self._unlabeled = source, options, unlabeled
        self._earlier = earlier
        self._layers: list[keras.Layer] = []
        if adapted is not None:
            self._layers, self._first_rows = [adapted[0]], adapted[1]
        self._steps: list[LayerStep | KerasStep] = []
        self._inputs: Any = None  # the model's, if its first layer is one of Keras's
        self._row_shape: tuple[int, ...] = ()  # of the user's `x`, or of what Keras has made of it
        self._records = Records()
        self.fitted: list[FittedStep] = []

    def branch(self) -> "PipelineBuilder":
        """A builder that can go on from here with other layers."""
        other = copy.copy(self)
        other._layers, other._steps = list(self._layers), list(self._steps)
        other.fitted = list(self.fitted)
        return other

    @property
    def held_out_score(self) -> float | None:
        record = self._records.held_out
        return None if record is None else record.schema.facts.held_out_score

    def embedding_as_of_new_rows(self) -> np.ndarray:
        """Return the reducer's out-of-fold outputs for the rows of an automatic pipeline."""
        place = -1 if isinstance(self._layers[-1], StackPredictor) else -2
        step = self._steps[place]
        assert isinstance(step, LayerStep)
        return step.outputs_as_of_new_rows(self.fitted[place])

    def read_into_memory(self) -> None:
        """A dataset is read only here. Raises `BeyondMemory` if it can only be streamed."""
        self.source = read_source(self.source)

    def stream(self, task: str | None) -> Rows:
        if self._unlabeled is not None:
            raise ValueError("`unlabeled` does not go with streamed rows. Pass a sample of those.")
        self._options = self._options.replace(align_to=_guide(self._earlier, None))
        return read_related(self.source, task, may_stream=True)

    def begin(
        self, layers: Sequence[keras.Layer], count: int, x: Any = None, fewest_holders: int = 1
    ) -> None:
        """Read `x` as the first of the layers takes it, and fit that many, which need no labels.

        `x` is the source's own, if the caller has read it already. `fewest_holders` is as in
        `Relations`. Above 1, an encoder's `min_frequency` counts the source's groups, if any.
        """
        first, x = next(iter(layers), None), self.source.x if x is None else x
        if first is not None and not isinstance(first, FrozenLayer):
            self._inputs = keras_layers.model_inputs(first, x)
        self._first_rows = self._read_inputs(first, x)
        if fewest_holders > 1:
            groups, num_rows = self.source.groups, len(self._first_rows)
            groups = None if groups is None else read_groups(groups, num_rows)
            relations = Relations(groups, fewest_holders=fewest_holders)
            self._first_rows = self._first_rows.replace(relations=relations)
        if not isinstance(first, TableEncoder):
            names = [given.name for given in keras.tree.flatten(self._inputs) if given is not None]
            _require_free_names(layers, names or ["features"])
        self._fit(layers[:count], self._first_rows, following=layers[count:])
        if isinstance(first, TableEncoder) and count:
            _require_free_names(layers, self.fitted[0].fitted.input_names.values())

    def _read_inputs(self, first: keras.Layer | None, x: Any) -> Table:
        """The rows with their weights. The unlabelled ones are read too, and go in the options."""
        x, num_labeled = _with_unlabeled(x, self._unlabeled)
        self._options = self._options.replace(align_to=_guide(self._earlier, x))
        if isinstance(first, TableEncoder):
            table = first.read_columns(x)
        elif self._inputs is not None:
            table = Table(x, None, np.ones(sources.length(sources.read_part(x, "`x`"))))
        else:
            table, self._row_shape = read_matrix(x)
        if num_labeled is not None:
            end = num_labeled * math.prod(self._row_shape[1:])
            self._options = self._options.replace(unlabeled=table.take(slice(end, None)))
            table = table.take(slice(end))
            self._row_shape = self._row_shape and (num_labeled, *self._row_shape[1:])
        weights = self.source.sample_weight
        if self._inputs is not None and np.size(weights) != len(table):
            return table  # the weights are for the rows that Keras's layers will make
        return table.replace(weights=read_weights(weights, len(table)))

    def outputs(self) -> Table:
        """The training rows as the next layer will get them."""
        return self.fitted[-1].outputs() if self.fitted else self._first_rows

    def row_shape(self, inputs: Table) -> tuple[int, ...]:
        """The shape that `y` must begin with, for those `outputs`."""
        if not inputs.needs_encoder and inputs.x.ndim > 2:
            return inputs.x.shape[:-1]
        return self._row_shape or (len(inputs),)

    def labelled(self, inputs: Table, task: str | None) -> Table:
        """Those `outputs` with their targets, weights, groups and folds."""
        self._row_shape, source = self.row_shape(inputs), self.source
        table = with_labels(flattened(inputs), self._row_shape, source, task)
        return with_relations(table, source.groups, source.cv)

    def with_target_means(self, rows: Table) -> Table:
        """The `labelled` rows, once an encoder that needs their targets has learned from those."""
        first = next(iter(self._steps), None)
        if not (isinstance(first, LayerStep) and lacks_target_means(first.outcome)):
            return rows
        self.fitted[0] = first.with_target_means(self.fitted[0], self.with_raw_columns(rows))
        return self.outputs()

    def with_raw_columns(self, rows: Table) -> Table:
        """The `labelled` rows as they were before the encoder."""
        return rows.with_inputs(self._first_rows.x, self._first_rows.names)

    def add(self, layers: Sequence[keras.Layer], rows: Rows) -> None:
        """Fit the remaining layers on the labelled rows, and make the model's records of them."""
        is_predictor, position = isinstance(layers[-1], Predictor), len(self._layers)
        chain = self._fit(layers, rows, hold_out=is_predictor)
        num_rows = len(chain[0].rows)
        if isinstance(rows, Stream):
            num_rows = max(int(rows.shard.fingerprint[0]), int(chain[0].rows.row_numbers.max()) + 1)
            if len(chain) > 1:
                _warn_of_sample(rows, chain[0].rows)
        holds_rows = bool(holding_rows(self._layers))
        start, own, encoder = self._own_columns(chain[0].rows, position)
        if isinstance(rows, Table):  # a new batch has no weights, but it would have the repeats
            own = own.replace(weights=own.repeats)
        if len(own) == len(chain[0].rows):
            own = own.replace(relations=chain[0].rows.relations)
        held_out, coverage = None, None
        if is_predictor:
            judged = Judged.of(chain, has_class_weights=self.source.class_weight is not None)
            keys = RowKeys(row_keys(own.x), own.row_numbers)
            held_out = HeldOutRecord.of(judged, keys, num_rows, holds_rows)
            coverage = CoverageRecord.of(chain, position, judged)
        drift = DriftRecord.of(start, own, encoder)
        novelty, neighbors = self._novelty(chain, position, holds_rows), self._neighbors()
        self._records = Records(novelty, held_out, coverage, drift, neighbors)

    def _neighbors(self) -> KNNLayer | None:
        """Index the training rows' embedding, if it is no step on the way to the predictions."""
        *before, last = self.fitted
        if not (isinstance(last.fitted, StackPredictor) and last.fitted.holds_rows):
            return None
        rows = last.rows
        if rows.fold_inputs is not None:  # a row is to be found where `embed` puts it
            rows = before[-1].transform(before[-1].rows)
        embedded = last.fitted.stack.transform_table(rows)
        index = KNNLayer(1, task=rows.y.task, name="neighbors")
        index.fit_rows(embedded.replace(upstream=Upstream(is_examined=True)), FitOptions())
        return index

    def _fit(
        self,
        layers: Sequence[keras.Layer],
        rows: Rows,
        following: Sequence[keras.Layer] = (),
        hold_out: bool = False,
    ) -> list[FittedStep]:
        steps: list[LayerStep | KerasStep] = []
        budget = self.source.memory_budget
        for layer, after in zip(layers, [*layers[1:], *following, None], strict=False):
            if isinstance(layer, FrozenLayer):
                steps.append(LayerStep(layer, len(self._layers), budget))
            else:
                inputs = None if self._layers else self._inputs
                row_shape = () if self._inputs is None else self._row_shape
                steps.append(KerasStep(layer, inputs, after, row_shape, budget))
            self._layers.append(layer)
        options = self.fitted[-1].next_options() if self.fitted else self._options
        chain = fit_steps(steps, rows, options.replace(hold_out=hold_out))
        self._steps += steps
        self.fitted += chain
        return chain

    def _novelty(
        self, chain: Sequence[FittedStep], position: int, holds_rows: bool
    ) -> NoveltyLayer | None:
        """It needs the labels, but looks at the numbers before any layer has reduced them."""
        rows, unlabeled = chain[0].rows, chain[0].options.unlabeled
        outcomes = (step.outcome for step in self._steps if isinstance(step, LayerStep))
        if guessed := next(filter(None, (fit.learned.guessed for fit in outcomes)), None):
            x = with_more_rows(rows, unlabeled).x[guessed.row_numbers]
            rows = guessed.with_inputs(x, rows.names, rows.encoded)
        with one_blas_thread:
            weights = novelty.fit(rows, holds_rows)
        return None if weights is None else NoveltyLayer.of(position, weights, rows.names)

    def _own_columns(self, rows: Table, position: int) -> tuple[int, Table, TableEncoder | None]:
        """The user's own columns, with the position of their step and any encoder there.

        If a layer of Keras has read those, the `rows` at `position` stand in for them.
        """
        first = self._layers[0]
        if not isinstance(first, FrozenLayer):
            return position, flattened(rows), None
        if not isinstance(first, TableEncoder):
            return 0, flattened(self._first_rows if position else rows), None
        # An encoder that this builder has fitted takes on its weights only at the end.
        encoder = self.fitted[0].fitted if len(self.fitted) == len(self._layers) else first
        return 0, self._first_rows.replace(x=encoder.input_arrays(self._first_rows)), encoder

    def model(self, is_automatic: bool = False) -> keras.Model:
        """Let the user's layers take on what their copies have learned, and join them."""
        self._records.is_automatic = is_automatic
        with contextlib.ExitStack() as changes:
            for step in self._steps:
                if isinstance(step, LayerStep):
                    changes.enter_context(step.layer.installing(step.outcome))
            # Keras's own layers come last, since adapting them cannot be undone.
            for step in self._steps:
                if isinstance(step, KerasStep):
                    step.commit()
            return model_of(self._layers, self._inputs, self._records)


def _warn_of_sample(rows: Stream, sample: Table) -> None:
    if sample.repeats.sum() < rows.summary.num_rows:
        warnings.warn(
            "The data is not all held in memory. The first layer has read all "
            f"{rows.summary.num_rows:,} rows, and the later ones learn from a seeded sample of "
            f"{len(sample):,}.",
            stacklevel=4,
        )


def _with_unlabeled(x: Any, unlabeled: Any) -> tuple[Any, int | None]:
    """`x` followed by those rows, and its own length."""
    if unlabeled is None:
        return x, None
    own = sources.read_part(x, "`x`")
    if isinstance(own, dict) != isinstance(unlabeled, dict):
        raise ValueError("`x` and `unlabeled` must both have named columns, or both have none.")
    try:
        return sources.join([(own,), (unlabeled,)])[0], sources.length(own)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`unlabeled` must have the columns of `x`. {error}") from error


def _guide(earlier: Any, x: Any) -> Guide | None:
    """`x` are the raw rows. For a stream it is None, since its rows reach the reducer raw."""
    if earlier is None:
        return None
    if not isinstance(earlier, PipelineModel):
        raise ValueError(
            f"`align_to` must be an earlier pipeline. Received: {type(earlier).__name__}"
        )
    earlier.require_reducer()
    raw = sources.read_part(x, "`x`")

    def outputs(rows: Table) -> np.ndarray:
        try:
            return earlier.embed(rows.x if raw is None else sources.cut(raw, rows.row_numbers))
        except ValueError as error:
            raise ValueError(f"`align_to` cannot take these rows. {error}") from error

    target = earlier.predictor and earlier.predictor.learned_target()
    return guide_from(earlier.reducer, outputs, target and target.classes)


def _require_free_names(layers: Sequence[keras.Layer], input_names: Iterable[str]) -> None:
    if taken := {layer.name for layer in layers}.intersection(input_names):
        raise ValueError(
            f"The model has inputs named {columns.listing(sorted(taken))}, so no layer can have "
            "that name. Give the layer another `name`."
        )

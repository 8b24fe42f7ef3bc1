"""Building a model from one call's data. The user's layers change only if every fit succeeds."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_nntrf.backend import parallel
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import columns, sources
from keras_nntrf.data.backup import backing_up
from keras_nntrf.data.options import FitOptions, Guide
from keras_nntrf.data.reading import validation_parts
from keras_nntrf.data.relations import Relations
from keras_nntrf.data.sources import Source, read_source
from keras_nntrf.data.stream import Rows, Stream
from keras_nntrf.data.table import Table, read_matrix, with_labels
from keras_nntrf.data.targets import read_weights
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.reducer import guide_from, sample_of_unlabeled
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.target_encoding import lacks_target_means
from keras_nntrf.pipeline import keras_layers
from keras_nntrf.pipeline.chain import FittedStep, Step, fit_steps
from keras_nntrf.pipeline.keras_layers import KerasStep
from keras_nntrf.pipeline.layer_step import LayerStep, flattened, step_of
from keras_nntrf.pipeline.model import PipelineModel, model_of
from keras_nntrf.pipeline.recording import records_of
from keras_nntrf.pipeline.records import Records
from keras_nntrf.validation.folds import read_groups, read_related, with_relations

_OPTIONS = {"verbose", "callbacks", "backup_dir", "validation_data", "unlabeled", "align_to"}


@contextlib.contextmanager
def building(
    x: Any, y: Any, adapt_kwargs: dict[str, Any], is_quick: bool = False
) -> Iterator["PipelineBuilder"]:
    """Yield a `PipelineBuilder` for the data, and delete its training checkpoint on success."""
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
            is_quick=is_quick,
        )
        unlabeled = sample_of_unlabeled(given("unlabeled"))
        yield PipelineBuilder(source, options, unlabeled, given("align_to"))


class PipelineBuilder:
    """A builder that fits a pipeline's layers on one dataset and joins them, in this order.

    1. `begin` reads the inputs, and fits the `front` steps, which make rows of numbers.
    2. `labelled` attaches the targets, and `with_target_means` lets an encoder learn from them.
    3. `fit` fits copies of the other layers, so it can be tried with several lists.
    4. `model` makes the records, and installs the weights in the user's layers.

    `unlabeled` holds raw rows without labels, and `earlier` is the model to align the layout to.
    """

    def __init__(
        self, source: Source, options: FitOptions, unlabeled: Any = None, earlier: Any = None
    ) -> None:
        self.source, self._options, self._unlabeled = source, options, unlabeled
        self._earlier = earlier
        self._inputs: Any = None  # the model's, if its first layer is one of Keras's
        self._row_shape: tuple[int, ...] = ()  # of the user's `x`, or of what Keras has made of it
        self.front: list[FittedStep] = []

    def read_into_memory(self) -> None:
        """Read the training data into memory. Raise `BeyondMemory` if it can only be streamed."""
        self.source = read_source(self.source)

    def stream(self, task: str | None) -> Rows:
        if self._unlabeled is not None:
            raise ValueError("`unlabeled` does not go with streamed rows. Pass a sample of those.")
        self._options = self._options.replace(align_to=_guide(self._earlier, None))
        return read_related(self.source, task, may_stream=True)

    def begin(
        self, layers: Sequence[keras.Layer], count: int, x: Any = None, fewest_holders: int = 1
    ) -> None:
        """Read a pipeline's inputs, and fit its first `count` layers, which need no labels.

        `x` is the source's `x`, if the caller has read it already. With `fewest_holders` above 1
        (see `Relations`), an encoder's `min_frequency` counts groups, if there are any.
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
        self.front = self.fit(layers[:count], self._first_rows, following=layers[count:])
        if isinstance(first, TableEncoder) and count:
            _require_free_names(layers, self.front[0].adapted_copy().input_names.values())

    def _read_inputs(self, first: keras.Layer | None, x: Any) -> Table:
        """Read the training inputs with their weights, and set any unlabelled rows aside."""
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
        """Return the training rows as transformed by the pipeline's preprocessing steps."""
        return self.front[-1].outputs() if self.front else self._first_rows

    def row_shape(self, inputs: Table) -> tuple[int, ...]:
        """Return the leading axes that the targets must have to match preprocessed `inputs`."""
        if not inputs.needs_encoder and inputs.x.ndim > 2:
            return inputs.x.shape[:-1]
        return self._row_shape or (len(inputs),)

    def labelled(self, inputs: Table, task: str | None) -> Table:
        """Attach the targets, weights, groups and folds to the preprocessed training inputs."""
        self._row_shape, source = self.row_shape(inputs), self.source
        table = with_labels(flattened(inputs), self._row_shape, source, task)
        return with_relations(table, source.groups, source.cv)

    def with_target_means(self, rows: Table) -> Table:
        """Fit the encoder's target encoding on labelled `rows`, and return them encoded again."""
        first = next(iter(self.front), None)
        if first is None or first.fit is None or not lacks_target_means(first.fit):
            return rows
        raw = self.with_raw_columns(rows)
        fit = first.layer.with_target_means(first.fit, raw)
        self.front[0] = step_of(first.layer, fit, raw, first.options)
        return self.outputs()

    def with_raw_columns(self, rows: Table) -> Table:
        """Give labelled rows the columns that they had before the encoder."""
        return rows.with_inputs(self._first_rows.x, self._first_rows.names)

    def fit(
        self, layers: Sequence[keras.Layer], rows: Rows, following: Sequence[keras.Layer] = ()
    ) -> list[FittedStep]:
        """Fit copies of `layers` in turn on `rows`. `following` are the pipeline's later layers."""
        steps: list[Step] = []
        budget, afters = self.source.memory_budget, [*layers[1:], *following, None]
        pairs = zip(layers, afters, strict=False)
        for position, (layer, after) in enumerate(pairs, len(self.front)):
            if isinstance(layer, FrozenLayer):
                steps.append(LayerStep(layer, position, budget))
            else:
                inputs = None if position else self._inputs
                row_shape = () if self._inputs is None else self._row_shape
                steps.append(KerasStep(layer, inputs, after, row_shape, budget))
        options = self.front[-1].next_options() if self.front else self._options
        is_predictor = any(isinstance(layer, Predictor) for layer in layers[-1:])
        chain = fit_steps(steps, rows, options.replace(hold_out=is_predictor))
        if isinstance(rows, Stream) and len(chain) > 1:
            _warn_of_sample(rows, chain[0].rows)
        return chain

    def model(
        self, chain: Sequence[FittedStep] = (), rows: Rows | None = None, is_automatic: bool = False
    ) -> keras.Model:
        """Join the preprocessing steps and the `chain` of steps fitted on `rows` in a model."""
        steps, has_class_weights = [*self.front, *chain], self.source.class_weight is not None
        records = Records()
        if rows is not None:
            records = records_of(self.front, chain, rows, has_class_weights)
        records.is_automatic = is_automatic
        with contextlib.ExitStack() as changes:
            for step in steps:
                if step.fit is not None:
                    changes.enter_context(step.layer.installing(step.fit))
            # Keras's own layers come last, since adapting them cannot be undone.
            for step in steps:
                step.commit()
            return model_of([step.layer for step in steps], self._inputs, records)


def _warn_of_sample(rows: Stream, sample: Table) -> None:
    if sample.observations.sum() < rows.summary.num_rows:
        warn(
            "The data is not all held in memory. The first layer has read all "
            f"{rows.summary.num_rows:,} rows, and the later ones learn from a seeded sample of "
            f"{len(sample):,}."
        )


def _with_unlabeled(x: Any, unlabeled: Any) -> tuple[Any, int | None]:
    """Append the unlabelled rows to `x`, and also return the number of labelled rows."""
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
    """Describe the `earlier` pipeline's embedding, to align to. `x` is None for a stream."""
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

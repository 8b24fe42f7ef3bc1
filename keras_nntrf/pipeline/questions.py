"""A pipeline's methods besides prediction: embedding, neighbours, novelty and more."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import sparse
from keras_nntrf.compat import migrations
from keras_nntrf.data.table import read_numeric
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.voting import RowPredictor
from keras_nntrf.pipeline.explaining import Explainer
from keras_nntrf.pipeline.recording import part_of
from keras_nntrf.pipeline.records import Records
from keras_nntrf.pipeline.records.coverage import CoverageLayer, CoverageRecord, side_by_side
from keras_nntrf.pipeline.records.held_out import row_keys
from keras_nntrf.pipeline.records.novelty import NoveltyLayer
from keras_nntrf.pipeline.stack_predictor import StackPredictor
from keras_nntrf.validation.scores import DEFAULT_NAMES

PARTS = ("encoder", "reducer", "predictor")


# A mixin, since Keras rewrites the bases of every model class that a functional model comes from.
if TYPE_CHECKING:
    from keras import Model as _Base
else:
    _Base = object


class Questions(_Base):
    """A mixin that gives a pipeline embeddings, neighbours, novelty, explanations and intervals.

    Attributes:
        encoder, reducer, predictor: The model's parts, or None.
        held_out_predictions: The out-of-fold predictions, `(training rows, outputs)`, in the order
            of the data, with NaN where no fold held a row out. None without a predictor, and after
            loading a model that holds no rows.
        held_out_embedding: The out-of-fold outputs of `embed`, likewise. None without a reducer.
        held_out_score: The accuracy, R² or multilabel macro F1 of `held_out_predictions`. None
            without a predictor, or with too few rows.
    """

    _attached_records: Records  # a file stores its weights under this name

    def pipeline_steps(self) -> list[keras.Layer]:
        """List the pipeline's layers in the order in which they apply."""
        return [layer for layer in self.layers if not isinstance(layer, keras.layers.InputLayer)]

    def __getattr__(self, name: str) -> Any:
        # Not properties, since Keras reads all of those when it saves, and stores what it finds.
        if name in ("held_out_predictions", "held_out_score", "held_out_embedding"):
            return self._held_out(name)
        if name not in PARTS:
            fallback: Any = getattr(super(), "__getattr__", super().__getattribute__)
            return fallback(name)
        steps = self.steps_up_to(name)
        return steps[-1] if steps else None

    def __repr__(self) -> str:
        try:
            steps, predictor, score = self.pipeline_steps(), self.predictor, self.held_out_score
        except (AttributeError, ValueError):  # it is under construction, or an empty trial's
            return super().__repr__()
        facts = [", ".join(type(getattr(step, "stack", step)).__name__ for step in steps)]
        if predictor is not None and predictor.is_adapted():
            facts.append(task := predictor.learned_task)
            facts += [] if score is None else [f"held-out {DEFAULT_NAMES[task]} {score:.3f}"]
        return f"<{type(self).__name__} of {'; '.join(facts)}>"

    def steps_up_to(self, part: str) -> list[keras.Layer]:
        """List a pipeline's layers through its encoder, reducer or predictor, if it has one."""
        steps = self.pipeline_steps()
        if part == "reducer" and isinstance(steps[-1], StackPredictor):
            return [*steps[:-1], steps[-1].stack]
        ends = (place + 1 for place, step in enumerate(steps) if part_of(step) == part)
        return steps[: max(ends, default=0)]

    def through_steps(
        self,
        rows: Any,
        steps: Sequence[keras.Layer] | int,
        finish: Callable[[Any], Any] = backend.to_numpy,
    ) -> Any:
        """Pass raw rows through pipeline `steps`, or that many first ones, and then `finish`.

        After an encoder the rows go in blocks, so `finish` must give arrays that can be joined.
        """
        steps = self.pipeline_steps()[:steps] if isinstance(steps, int) else steps
        if not steps or not isinstance(steps[0], TableEncoder):
            is_ours = isinstance(self.pipeline_steps()[0], FrozenLayer)
            return finish(through(steps, rows if is_ours else self.in_order(rows)))
        parts = [finish(_through_on_host(steps[1:], block)) for block in steps[0].blocks(rows)]
        if len(parts) == 1:  # which may be a single row, without an axis to join on
            return parts[0]
        return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)

    def embed(self, rows: Any) -> np.ndarray:
        """Return the low-dimensional embedding of raw rows, with shape `(rows, outputs)`."""
        return self.through_steps(rows, self.require_reducer())

    def require_reducer(self) -> list[keras.Layer]:
        """List a pipeline's layers that embed raw rows, or raise if it has no reducer."""
        if not (steps := self.steps_up_to("reducer")):
            raise ValueError("This model has no reducer, so it has no embedding.")
        return steps

    def holder_of_neighbors(self) -> RowPredictor | None:
        voters = [step for step in self.pipeline_steps() if isinstance(step, RowPredictor)]
        return voters[-1] if voters else self.records().neighbors

    def neighbors(self, rows: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and positions, each `(rows, k)`, of the nearest training rows.

        Distance is in the prediction and the columns that bear on it, or in the inputs of the
        model's `KNNLayer`. `frame.iloc[positions[0]]` gives the first row's cases, nearest first.
        """
        if (holder := self.holder_of_neighbors()) is None:
            raise ValueError(
                "This model holds no rows that it could name as neighbours. End the pipeline with "
                "a `KNNLayer`, or search the outputs of `embed` yourself."
            )
        steps = self.pipeline_steps()
        if holder in steps:
            search = functools.partial(holder.neighbors, k=k)
            return self.through_steps(rows, steps.index(holder), search)
        in_space = steps[-1].in_space
        return self.through_steps(rows, steps[:-1], lambda x: holder.neighbors(in_space(x), k))

    def novelty(self, rows: Any) -> np.ndarray:
        """Score how unlike the training data each raw row is, from 0 to 1, to detect outliers.

        It is the share of held-out rows that are less unusual. Above 0.95, distrust the prediction.
        """
        layer = self.require_novelty()

        def judge(inputs: Any) -> np.ndarray:
            x = _read_for(layer, inputs)
            return layer.transform_array(_as_matrix(x), "float32").reshape(x.shape[:-1])

        return self.through_steps(rows, layer.position, judge)

    def require_novelty(self) -> NoveltyLayer:
        if (layer := self.records().novelty) is None or not layer.is_adapted():
            raise ValueError(
                "This model has no record of what ordinary rows look like. It is from an earlier "
                "release, or it had too few distinct rows. Adapt again, with new layers."
            )
        return layer

    def has_novelty(self) -> bool:
        layer = self.records().novelty
        return layer is not None and layer.is_adapted()

    def explain(self, rows: Any, *, of: Any = None) -> pd.DataFrame:
        """Split each raw row's prediction into a signed share per column, as Shapley values.

        Args:
            of: A class or label, or a numeric target's position. None is each row's predicted
                class, or the first label or target.

        Returns:
            A frame with the rows' index, a column per raw column that the model uses, and a last
            one, `"<baseline>"`, with the score of typical rows. A row adds up to its score.
        """
        if not isinstance((steps := self.pipeline_steps())[-1], Predictor):
            raise ValueError("`explain` needs a model that ends in a predictor.")
        start = (record := self.require_novelty()).position
        explainer = Explainer(self, functools.partial(_through_on_host, steps[start:]), of)
        found = self.through_steps(
            rows, start, lambda x: explainer.shares(_as_matrix(_read_for(record, x)))
        )
        index = rows.index if isinstance(rows, pd.DataFrame | pd.Series) else None
        if index is not None and len(index) != len(found):  # one row of a frame, as a series
            index = None if rows.name is None else [rows.name]
        return pd.DataFrame(found, index, [*explainer.names.tolist(), "<baseline>"])

    def interval(self, rows: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return prediction intervals, `(low, high)`, that cover a `coverage` share of new rows.

        Each end is `(rows,)` or `(rows, targets)`. They widen where similar rows had larger errors.
        """
        low, high = np.split(self._covering(rows, "interval", coverage), 2, axis=-1)
        return (low[..., 0], high[..., 0]) if low.shape[-1] == 1 else (low, high)

    def label_sets(self, rows: Any, coverage: float = 0.9) -> np.ndarray:
        """Return conformal prediction sets that hold the true class for a `coverage` share.

        They are booleans, `(rows, classes)`. Any size but 1 marks doubt, and 0 can occur if the
        accuracy exceeds `coverage`. With several labels, a set counts if it has all the true ones.
        """
        return self._covering(rows, "label_sets", coverage) > 0

    def _covering(self, rows: Any, question: str, coverage: float) -> np.ndarray:
        record = self.require_coverage(question)
        fit = record.fit_for(coverage)
        parts = [self.through_steps(rows, len(self.pipeline_steps()))]
        if record.position is not None:

            def read(inputs: Any) -> np.ndarray:
                x = read_numeric(inputs, record.schema.names).x
                return x.toarray() if sparse.is_sparse(x) else x

            parts.append(self.through_steps(rows, record.position, read))
        inputs = side_by_side(list(map(_as_matrix, parts)))
        found = CoverageLayer(name="coverage").transform_with(fit, inputs)
        return found.reshape(*parts[0].shape[:-1], found.shape[-1])

    def require_coverage(self, question: str) -> CoverageRecord:
        """Return a model's conformal calibration, or raise if it cannot answer `question`."""
        if not isinstance(self.pipeline_steps()[-1], Predictor):
            raise ValueError(f"`{question}` needs a model that ends in a predictor.")
        record = self.records().coverage
        if record is None or not record.is_adapted():
            raise _too_old("its held-out errors")
        if record.gives_intervals and question != "interval":
            raise ValueError("This model predicts numbers, not classes. Ask for its `interval`.")
        if not record.gives_intervals and question == "interval":
            raise ValueError("This model predicts classes, not numbers. Ask for its `label_sets`.")
        return record

    def drift(self, rows: Any) -> pd.DataFrame:
        """Compare a batch of raw rows with the training rows, in a frame with a row per column.

        `distance`, from 0 to 1, is the largest difference in the share of rows that are missing,
        above some value, in some category, or have some word. `is_shifted` says whether that is
        significant. Shifted columns come first, and then the most distant.
        """
        record = self.records().drift
        if record is None or not record.is_adapted():
            raise _too_old("its training columns")
        return record.compare(self._own_columns(rows), self.encoder)

    def _own_columns(self, rows: Any) -> Any:
        """Convert raw rows to the form in which a model summarised and hashed its training rows."""
        if self.encoder is not None:
            return self.encoder.input_arrays(rows)
        record = self.records().drift
        assert record is not None
        read = functools.partial(_read_for, record)
        return _as_matrix(self.through_steps(rows, record.position, read))

    def training_row_numbers(self, rows: Any) -> np.ndarray | None:
        """Return each row's index in the training data (-1 if new), or None if not recorded."""
        record = self.records().held_out
        if record is None or not record.is_adapted():
            return None
        return record.row_numbers(row_keys(self._own_columns(rows)))

    def _held_out(self, name: str) -> Any:
        records = self.records()
        record = records.places if name == "held_out_embedding" else records.held_out
        if record is None or not record.is_adapted():
            return None
        is_score = name == "held_out_score"
        return record.schema.facts.held_out_score if is_score else record.by_row()

    def records(self) -> Records:
        return self._attached_records

    def load_assets(self, dir_path: str | None) -> None:
        if (stored := migrations.novelty_record(dir_path)) is not None:
            position, weights = stored
            names = self.pipeline_steps()[position].schema.names
            self.records().novelty = NoveltyLayer.of(position, weights, names)


def _too_old(subject: str) -> ValueError:
    return ValueError(
        f"This model has no record of {subject}. It is from an earlier release, or has no layer "
        "after its encoder. Adapt again, with new layers."
    )


def _read_for(record: FrozenLayer, inputs: Any) -> Any:
    x = read_numeric(inputs, record.schema.names).x
    record.compute_output_shape(x.shape)  # which refuses another number of columns
    return x


def _as_matrix(x: Any) -> Any:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def through(steps: Sequence[keras.Layer], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


def _through_on_host(steps: Sequence[keras.Layer], x: np.ndarray) -> Any:
    if backend.has_accelerator() or not all(isinstance(step, FrozenLayer) for step in steps):
        return through(steps, x)
    for step in steps:
        x = step.call_on_array(x)
    return x

"""What a pipeline can be asked besides its prediction: a row's place, neighbours and novelty."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data import hashing
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import read_numeric
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.predictors import Predictor
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.voting import RowPredictor
from keras_nntrf.methods import novelty
from keras_nntrf.pipeline.keras_layers import NamedColumns

PARTS = ("encoder", "reducer", "predictor")

_NOVELTY_FILE = "novelty.npz"
_ROWS_PER_CALL = 1024

# A mixin, since Keras rewrites the bases of every model class that a functional model comes from.
if TYPE_CHECKING:
    from keras import Model as _Base
else:
    _Base = object


@dataclasses.dataclass(frozen=True)
class Detector:
    """A pipeline's novelty detector. It is no layer, so it is not among the model's weights.

    Attributes:
        position: That of the layer whose inputs it looks at.
        checksum: Of that layer's means, which tells if the layer has since been adapted again.
    """

    weights: dict[str, np.ndarray]
    position: int
    checksum: int

    @classmethod
    def fit(cls, steps: Sequence[keras.Layer], position: int, rows: Rows) -> "Detector | None":
        """For adapted steps, and the rows that the one at `position` has got."""
        holds_rows = any(getattr(step, "holds_rows", False) for step in steps)
        with one_blas_thread:
            weights = novelty.fit(rows, holds_rows)
        return None if weights is None else cls(weights, position, _checksum(steps[position]))

    def apply(self, ops: Ops, x: Tensor) -> Tensor:
        weights = {name: ops.convert_to_tensor(value) for name, value in self.weights.items()}
        return novelty.novelty(ops, weights, x)[:, 0]


def _checksum(layer: FrozenLayer) -> int:
    return hashing.checksum(layer.mean.numpy().astype(np.float32))


class Questions(_Base):
    """`encoder`, `reducer` and `predictor` are the pipeline's parts, or None."""

    _detector: Detector | None = None

    def pipeline_steps(self) -> list[keras.Layer]:
        """The layers in the order in which they apply."""
        return [layer for layer in self.layers if not isinstance(layer, keras.layers.InputLayer)]

    def __getattr__(self, name: str) -> Any:
        # Not properties, since Keras would then store those layers' weights under these names.
        if name not in PARTS:
            fallback: Any = getattr(super(), "__getattr__", super().__getattribute__)
            return fallback(name)
        position = self.position_of(name)
        return None if position is None else self.pipeline_steps()[position]

    def position_of(self, part: str) -> int | None:
        """Of several reducers or predictors, that of the last."""
        steps = enumerate(self.pipeline_steps())
        return max((position for position, step in steps if _part_of(step) == part), default=None)

    def through_steps(
        self, rows: Any, end: int, finish: Callable[[Any], Any] = backend.to_numpy
    ) -> Any:
        """`finish` of what the steps before `end` make of raw rows.

        After an encoder they go a block at a time, so `finish` must give arrays that can be joined.
        """
        steps = self.pipeline_steps()[:end]
        if not steps or not isinstance(steps[0], TableEncoder):
            is_ours = isinstance(self.pipeline_steps()[0], FrozenLayer)
            return finish(through(steps, rows if is_ours else self.in_order(rows)))
        parts = [finish(through(steps[1:], block)) for block in steps[0].blocks(rows)]
        if len(parts) == 1:  # which may be a single row, without an axis to join on
            return parts[0]
        return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)

    def embed(self, rows: Any) -> np.ndarray:
        """The reducer's outputs for raw rows."""
        return self.through_steps(rows, self.require_reducer() + 1)

    def require_reducer(self) -> int:
        if (position := self.position_of("reducer")) is None:
            raise ValueError("This model has no reducer, so it has no embedding.")
        return position

    def neighbors(self, rows: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """The distances and positions of each row's `k` nearest training rows, nearest first.

        They are nearest as the model's `KNNLayer` sees them. The positions count in the data as it
        was passed, so `frame.iloc[positions[0]]` has the cases that are most like the first row.
        """
        for position, step in reversed(list(enumerate(self.pipeline_steps()))):
            if isinstance(step, RowPredictor):
                return self.through_steps(rows, position, functools.partial(step.neighbors, k=k))
        raise ValueError(
            "This model holds no rows that it could name as neighbours. End the pipeline with a "
            "`KNNLayer`, or search the outputs of `embed` yourself."
        )

    def novelty(self, rows: Any) -> np.ndarray:
        """For each row, the share of ordinary held-out rows that look less strange.

        So a value above 0.95 flags one ordinary row in twenty. Do not trust such rows' predictions.
        """
        detector = self.require_detector()
        layer = self.pipeline_steps()[detector.position]

        def judge(inputs: Any) -> np.ndarray:
            x = read_numeric(inputs, layer.schema.names).x
            layer.compute_output_shape(x.shape)  # which refuses another number of columns
            matrix = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
            chunks = row_chunks(matrix.shape[0], 1, _ROWS_PER_CALL)
            parts = [detector.apply(backend.NUMPY, matrix[chunk]) for chunk in chunks]
            return np.concatenate([np.empty(0, np.float32), *parts]).reshape(x.shape[:-1])

        return self.through_steps(rows, detector.position, judge)

    def stored_detector(self) -> Detector | None:
        return self._detector

    def require_detector(self) -> Detector:
        detector = self.stored_detector()
        if detector is None:
            raise ValueError(
                "This model has no record of what ordinary rows look like. It is from an earlier "
                "release or from weights alone, or it had too few distinct rows. Adapt again with "
                "`adapt_pipeline`."
            )
        if detector.checksum != _checksum(self.pipeline_steps()[detector.position]):
            raise ValueError(
                "This model's layers have since been adapted on other rows, so its record of "
                "ordinary rows is out of date. Use the model that `adapt_pipeline` gave for those."
            )
        return detector

    def with_detector(self, detector: Detector | None) -> Any:
        self._detector = detector
        return self

    def save_assets(self, dir_path: str) -> None:
        if (detector := self._detector) is not None:
            arrays: dict[str, Any] = {"about": [detector.position, detector.checksum]}
            arrays |= detector.weights
            np.savez_compressed(Path(dir_path, _NOVELTY_FILE), **arrays)

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path is not None and (path := Path(dir_path, _NOVELTY_FILE)).exists():
            with np.load(path) as file:
                weights = dict(file)
            self._detector = Detector(weights, *weights.pop("about").tolist())


def through(steps: Sequence[keras.Layer], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


def _part_of(step: keras.Layer) -> str | None:
    if isinstance(step, TableEncoder):
        return "encoder"
    if not isinstance(step, FrozenLayer) or isinstance(step, NamedColumns):
        return None
    return "predictor" if isinstance(step, Predictor) else "reducer"

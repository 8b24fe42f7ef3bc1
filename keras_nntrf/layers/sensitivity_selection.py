"""Column selection by sensitivity analysis."""

from typing import Any

import keras
import numpy as np

from keras_nntrf import settings
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table, read_table
from keras_nntrf.layers.schema import Learned, Schema, Shapes
from keras_nntrf.layers.selector import Selector, column_groups
from keras_nntrf.layers.trained import TrainedLayer
from keras_nntrf.method.decay import Use
from keras_nntrf.method.problem import Problem
from keras_nntrf.observers.watching import Watching
from keras_nntrf.selection.sensitivity import error_ratios, verification_rows


@keras.saving.register_keras_serializable(package="keras_nntrf")
class SensitivitySelectionLayer(TrainedLayer, Selector):
    """Keeps the columns that a trained three-layer network misses when they are unavailable.

    Each column in turn is set to its training mean, and the network's root mean square error is
    divided by its error with all columns, on the training rows and on held-out verification rows.
    `scores` is the larger of the two ratios.

    Args:
        size: The number of best columns to keep, or their share. None uses `threshold`.
        threshold: A column is dropped if both ratios are below this. The best one always stays.
        verification: The share of the rows that is held out.
        hidden_size: The network's number of hidden units.
        iterations, restarts, decay, task: As in `NNTrfLayer`, but `decay="auto"` is always 1.
        seed: An integer that fixes the held-out rows and the starting weights.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(2000, num_noise=4, seed=0)
    >>> layer = nntrf.SensitivitySelectionLayer(seed=0)
    >>> layer.adapt(x, y, verbose=0)
    >>> layer.selected.tolist()
    [0, 1]
    """

    _read: Any = staticmethod(read_table)

    def __init__(
        self,
        size: int | float | None = None,
        *,
        threshold: float = 1.05,
        verification: float = 0.25,
        hidden_size: int = 10,
        iterations: int = 100,
        restarts: int = 5,
        decay: float | str = "auto",
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(iterations, restarts, decay, seed, **kwargs)
        self.size = settings.size(size)
        self.threshold = settings.amount("threshold", threshold)
        self.verification = settings.share("verification", verification)
        self.hidden_size = settings.count("hidden_size", hidden_size)
        self.task = settings.task(task)

    def get_settings(self) -> dict[str, Any]:
        own = self._attributes("size", "threshold", "verification", "hidden_size", "task")
        return {**own, **vars(self._training_settings())}

    @property
    def ratios(self) -> np.ndarray:
        """For each input column, the error ratio on the training and on the verification rows."""
        return np.array(self._require_adapted().metadata["ratios"])

    def _plan(self, num_features: int) -> Schema | None:
        if not isinstance(self.size, int):
            return None
        shapes: Shapes = {
            "indices": (self.size,),
            "mean": (num_features,),
            "column_scores": (num_features,),
        }
        return Schema(num_features, self.size, shapes)

    def _learn(self, table: Table, watching: Watching, /) -> Learned:
        groups = column_groups(table.features)
        count = groups.max() + 1
        size = max(1, round(self.size * count)) if isinstance(self.size, float) else self.size
        if size is not None and size > count:
            raise ValueError(
                f"`size` is {size}, but there are only {count} columns to choose from."
            )
        table = table.without_absent_classes()
        generator = np.random.default_rng(watching.backup.draw_seed(self.seed))
        held = verification_rows(table.y, self.verification, generator)
        kept = table.take(~held)
        problem = Problem.supervised(kept, self.hidden_size, standardize=True)
        layers, metadata = self._train(problem, watching, Use.SENSITIVITY)
        parts = kept, table.take(held)
        ratios = np.column_stack([error_ratios(problem, layers, part, groups) for part in parts])
        scores = ratios.max(axis=1)
        size = size or max(1, int((scores >= self.threshold).sum()))
        keep = np.isin(np.arange(count), np.argsort(-scores, kind="stable")[:size])
        metadata["ratios"] = ratios[groups].tolist()
        return self._selecting(table, Scaling.of(table), keep, scores, **metadata)

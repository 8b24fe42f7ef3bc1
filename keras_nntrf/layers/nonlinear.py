"""`NonlinearLayer`, the reducer whose outputs need not be linear in its inputs."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.chunking import map_chunks
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data import checks, sampling
from keras_nntrf.data.scaling import Scaling, standardized
from keras_nntrf.data.sources import Source
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table
from keras_nntrf.layers.base import Learned
from keras_nntrf.layers.frozen import Weights, WithImportances
from keras_nntrf.methods.kernel.blend import KernelBlend, fit_blend
from keras_nntrf.methods.kernel.layout import Embedding, Layout, lay_out
from keras_nntrf.methods.kernel.regression import KernelRidge, PiecewiseEncoding
from keras_nntrf.methods.kernel.settings import EUCLIDEAN, MAHALANOBIS, PIECEWISE, KernelSettings
from keras_nntrf.methods.network.fitting import FitOptions

_MAX_TARGETS, _MAX_COLUMNS = 1000, 5000
_FEWEST_SAMPLED, _MOST_SAMPLED = 1000, 200_000
_FARTHEST = 1e6  # in standard deviations, so that squared distances stay within float32
# The names of the weights in saved files begin with these.
_STORED_NAMES = {EUCLIDEAN: "plain", MAHALANOBIS: "turned", PIECEWISE: "ramps"}


@keras.saving.register_keras_serializable(package="keras_nntrf")
class NonlinearLayer(WithImportances):
    """Supervised dimensionality reduction by a continuous, nonlinear map. It needs no tuning.

    `adapt` learns to predict `y` from distances to some of the training rows. A row's outputs show
    that prediction and, at a smaller scale, how the row differs from others with the same one. The
    first outputs vary most. Labels that cannot be predicted on held-out rows have no effect.

    The layer keeps up to 3,600 training rows, without their labels, and so does every file it is
    saved to. It takes up to 5,000 dense columns, and 1,000 classes or targets.

    Args:
        size: The number of outputs. None is the number of columns, up to 10.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes the folds and the rows that are kept.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> layer = nntrf.NonlinearLayer(2, seed=0)
    >>> layer.adapt(x, y, verbose=0)
    >>> tuple(layer(x).shape), layer.held_out_score > 0.9
    ((500, 2), True)
    """

    takes_streams = True
    _kernel_settings = KernelSettings()

    def __init__(
        self, size: int | None = None, *, task: str = "auto", seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.size = checks.optional_count("size", size)
        self.task = checks.task(task)
        self.seed = checks.seed(seed)

    @property
    def held_out_score(self) -> float:
        """The cross-validated accuracy, R², or for several labels macro F1, of its prediction."""
        return float(self._require_adapted().metadata["held_out_score"])

    def adapt(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        steps: int | None = None,
        verbose: int | str = "auto",
        memory_budget: int | None = None,
    ) -> None:
        """Learn the map afresh. If this fails, the layer stays as it was.

        The arguments are those of `NNTrfLayer.adapt`. From data above `memory_budget`, the layer
        learns on a seeded sample, and says so in a warning.
        """
        source = Source(x, y, sample_weight, class_weight, steps, memory_budget)
        self._adapt(source, FitOptions(verbose))

    def _learn(self, rows: Rows, options: FitOptions, /) -> Learned:
        rows = rows.without_absent_classes()
        _require_within_limits(rows.prototype)
        seed = rows.team.first(lambda: checks.draw_seed(self.seed))
        table = sampling.sample_rows(rows, _rows_to_use(rows), seed)
        scaling = Scaling.for_network(table)
        if not scaling.varies.any():
            raise ValueError("Every column of `x` is constant, so there is nothing to learn.")
        settings, size = self._kernel_settings, checks.resolve_size(self.size, table.x.shape[1])
        bar = keras.utils.Progbar(len(settings.feature_maps) + 1, verbose=options.verbose)
        with one_blas_thread:
            found = fit_blend(table, scaling, seed, settings, lambda: bar.add(1))
            embedding = lay_out(found, size, settings)
        bar.add(1, [("held_out_score", found.held_out_score)])
        if not found.trust:
            warnings.warn(
                "The layer has learned next to nothing: on held-out rows it predicts `y` no better "
                "than chance could. Its outputs are the principal components of `x`. Check that "
                "`x` and `y` belong together, or add rows.",
                stacklevel=5,
            )
        weights = {
            **scaling.weights(self.variable_dtype),
            "excess": scaling.rounding_error(self.variable_dtype),
            "reliance": found.column_effects / (found.column_effects.sum() or 1.0),
            **_to_weights(embedding),
        }
        metadata = {"softmax": embedding.has_softmax, "held_out_score": found.held_out_score}
        return Learned(size, weights, metadata)

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        x = ops.clip(standardized(ops, weights, x) - weights["excess"], -_FARTHEST, _FARTHEST)
        embedding = _from_weights(weights, self.schema.metadata["softmax"])
        if backend.is_symbolic(x):  # in a graph, the size of a batch is the caller's choice
            return embedding.apply(x)
        return map_chunks(ops, embedding.apply, x)


def _to_weights(embedding: Embedding) -> dict[str, np.ndarray]:
    groups: dict[str, Any] = {"layout": embedding.layout, "knots": embedding.blend.encoding}
    groups |= {_STORED_NAMES[name]: fit for name, fit in embedding.blend.regressions.items()}
    return {
        f"{group}_{field}": value
        for group, values in groups.items()
        for field, value in values._asdict().items()
    }


def _from_weights(weights: Weights, has_softmax: bool) -> Embedding:
    def read(kind: Any, group: str) -> Any:
        return kind(*(weights[f"{group}_{field}"] for field in kind._fields))

    stored = {name: group for name, group in _STORED_NAMES.items() if f"{group}_bias" in weights}
    regressions = {name: read(KernelRidge, group) for name, group in stored.items()}
    blend = KernelBlend(read(PiecewiseEncoding, "knots"), regressions)
    return Embedding(blend, has_softmax, read(Layout, "layout"))


def _require_within_limits(prototype: Table) -> None:
    if prototype.y.width > _MAX_TARGETS or prototype.x.shape[1] > _MAX_COLUMNS:
        raise ValueError(
            f"NonlinearLayer takes up to {_MAX_COLUMNS:,} columns and {_MAX_TARGETS:,} classes or "
            f"targets, but the data has {prototype.x.shape[1]:,} and {prototype.y.width:,}. Use "
            "`NNTrfLayer`, which can also reduce the columns for this layer."
        )


def _rows_to_use(rows: Rows) -> int:
    num_rows = rows.summary.num_rows
    if isinstance(rows, Table):
        return num_rows
    fitting = rows.shard.budget // (rows.prototype.x.shape[1] * rows.prototype.x.itemsize)
    count = min(max(fitting, _FEWEST_SAMPLED), _MOST_SAMPLED)
    if count < num_rows:
        warnings.warn(
            f"The data is not all held in memory, so NonlinearLayer learns from a seeded sample of "
            f"about {count:,} of its {num_rows:,} rows.",
            stacklevel=6,
        )
    return count

"""The base class that adapts, saves and loads a layer.

`adapt` checks the data and takes two steps, which a pipeline also takes itself. `learn` computes
plain arrays without touching the layer, so a failure loses nothing. `installing` makes weights.
"""

import contextlib
import gc
import inspect
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import keras
import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import parallel
from keras_nntrf.backend.distribute import current_strategy, scope_of
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import columns
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.outliers import cap_outliers
from keras_nntrf.data.reading import stream_if_needed
from keras_nntrf.data.scaling import needs_float64
from keras_nntrf.data.sources import Source
from keras_nntrf.data.stream import Rows
from keras_nntrf.data.table import Table, require_dense
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.schema import Facts, LearnedTarget, Schema
from keras_nntrf.methods.propagation import Guesses
from keras_nntrf.validation.folds import read_related

NEEDS_REDUCER = (
    "takes neither `unlabeled` nor `align_to`. Those need a `NonlinearLayer`, `DeepMetricLayer` or "
    "`NNTrfLayer`, which in a pipeline must be the first layer that learns from labels."
)
_KERAS_ARGUMENTS = ("self", "name", "dtype", "args", "kwargs")


class _Given(keras.initializers.Initializer):
    """An initializer from an array. Keras's `Constant` would compute, which can hang in a fork."""

    def __init__(self, value: np.ndarray) -> None:
        self._value = value

    def __call__(self, shape: Any, dtype: Any = None) -> Any:
        return self._value.copy()


def _arguments_of(kind: Any) -> list[str]:
    names = inspect.signature(kind.__init__).parameters
    return [name for name in names if name not in _KERAS_ARGUMENTS]


def _is_set_by_parent() -> bool:
    """Tell whether `trainable` is being set by an enclosing Keras layer, as it is on loading."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is keras.Layer.trainable.fset.__code__ for frame, _ in frames)


def _of_first_worker(fit: Fit, rows: Rows) -> Fit:
    """Give all distributed workers the first one's learned weights, as rounding can differ."""
    if rows.team.size == 1:
        return fit
    width, weights, plain = rows.team.first(
        lambda: [fit.num_outputs, fit.weights, fit.facts.to_plain()]
    )
    return fit.replace(num_outputs=width, weights=weights, facts=Facts.from_plain(plain))


def _can_be_read(layer: keras.Layer, name: str) -> bool:
    try:
        return hasattr(layer, name)
    except ValueError:
        return False


class AdaptableLayer(keras.Layer):
    """A Keras layer that learns its weights from data in `adapt`, and never in Keras's `fit`.

    Its weights are NaN until it is adapted, a mark that survives cloning and `set_weights`.
    A subclass implements `_learn`, and `_plan` if its shapes follow from the number of columns.
    """

    task: str | None = None  # None for a layer that needs no labels
    holds_rows = False  # whether its weights contain training rows
    takes_sparse = False
    _trainable_names: tuple[str, ...] = ()
    takes_streams = False
    has_importances = False
    keeps_absent_classes = False  # whether it knows the classes whose rows all have weight 0

    def __init__(self, *, name: str | None = None, dtype: Any = None, **kwargs: Any) -> None:
        backend.require_supported()
        # Raw columns overflow half precision, so a global mixed policy is not followed.
        super().__init__(name=name, dtype=dtype or "float32", autocast=False, **kwargs)
        if self.variable_dtype not in ("float32", "float64"):
            raise ValueError(
                f"`dtype` must be float32, float64 or a mixed policy. Received: {dtype!r}"
            )
        if kwargs.get("trainable"):
            self.trainable = True
        self.supports_masking = True
        self._schema: Schema | None = None
        self._seen_adapted = False
        self.pipelines: weakref.WeakSet[keras.Model] = weakref.WeakSet()  # this layer's owners
        self.strategy = current_strategy()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable" and value and not (self._trainable_names or _is_set_by_parent()):
            warn(
                f"`trainable=True` has no effect: {type(self).__name__} learns only in `adapt`. "
                "For a layer that `fit` goes on training, use a reducer's `to_trainable()`."
            )
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        """List the attributes. `torch.jit.trace` reads all, so none may raise on PyTorch."""
        return [n for n in super().__dir__() if not backend.on_torch() or _can_be_read(self, n)]

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments by name, without those of Keras."""
        ours: Any = next(c for c in type(self).__mro__ if c.__module__.startswith("keras_nntrf."))
        names = _arguments_of(ours) or _arguments_of(type(self))
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self).__init__).parameters
        shown = [f"{k}={v!r}" for k, v in self.get_settings().items() if v != defaults[k].default]
        state = "not adapted"
        if self.is_adapted():
            state = f"adapted: {self.schema.num_features} columns to {self.schema.num_outputs}"
        return f"<{type(self).__name__}({', '.join(shown)}) name={self.name}, {state}>"

    def _plan(self, num_features: int) -> Schema | None:
        """Return the layer's shapes from the column count alone, or None if they need data."""
        return None

    def _learn(self, rows: Any, options: FitOptions, /) -> Fit:
        raise NotImplementedError

    def adapt(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        steps: int | None = None,
        verbose: int | str = "auto",
        groups: Any = None,
        cv: Any = None,
    ) -> None:
        """Learn the layer's weights afresh. If this fails, the layer stays as it was.

        Args:
            x: Rows of numbers, with NaN for missing values: an array, list, tensor, DataFrame or
                dict of columns. Or a `tf.data.Dataset` or `PyDataset` of `(x, y)` or
                `(x, y, weight)`.
            y: Classes (text, booleans, integers, one-hot rows), several labels as rows of 0 and 1,
                or numeric targets.
            sample_weight: A weight per row. A weight of 2 counts as the row given twice.
            class_weight: A dict from label to weight, or `"balanced"`.
            steps: The number of elements to read from a dataset. Needed if it is endless.
            verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.
            groups: A group per row, such as its patient. The layer then holds out whole groups.
            cv: The folds that hold rows out: their number, or a splitter such as `TimeSeriesSplit`.
        """
        source = Source(x, y, sample_weight, class_weight, steps, groups=groups, cv=cv)
        self._adapt(source, FitOptions(verbose))

    def _adapt(self, source: Source, options: FitOptions) -> None:
        parallel.must_avoid_backend()
        with scope_of(self.strategy):
            self.fit_rows(read_related(source, self.task, self.takes_streams), options)

    def fit_rows(self, rows: Rows, options: FitOptions) -> None:
        """Adapt the layer on rows that are already read and checked."""
        self.install(self.learn(rows, options))

    def learn(self, rows: Rows, options: FitOptions) -> Fit:
        """Learn the layer's weights from checked rows, and return them without setting them."""
        self.require_free()
        rows = self._usable(rows, options)
        if (guesses := self._guess_labels(rows, options)) is not None:
            rows, options = guesses.rows, options.replace(hold_out=False)
        capped = self._protected(rows)
        fit = self._described(self._learn(capped, options), capped).with_score_on(rows)
        if self.has_importances:
            fit = fit.with_importances(self._with_known_classes(capped))
        fit = self._revised(fit, rows, options, guesses)
        fit.review()
        fit = self.storable(_of_first_worker(fit, rows))
        self._require_same_shapes(fit.schema)
        return fit

    def _usable(self, rows: Rows, options: FitOptions) -> Rows:
        """Convert training rows to the form that the layer learns from, or raise."""
        if isinstance(rows, Table):
            rows = rows.replace(targets=None) if self.task is None else rows
            if self.takes_streams and options.memory_budget is not None:
                rows = stream_if_needed(rows, options.memory_budget)
        if isinstance(rows, Table):
            rows = rows.for_training()
        rows.team.require_same(self.get_settings())
        self._refuse_sparse(rows.prototype.x)
        self._check_rows(rows)
        return rows

    def _guess_labels(self, rows: Rows, options: FitOptions) -> Guesses | None:
        """Return pseudo-labels for the unlabelled rows, or None. Only reducers override this."""
        return None

    def _revised(self, fit: Fit, rows: Rows, options: FitOptions, guesses: Guesses | None) -> Fit:
        """Adjust a fit for an earlier embedding and pseudo-labels. Only reducers do so."""
        return fit

    def _with_known_classes(self, rows: Rows) -> Rows:
        is_whole = self.task is None or self.keeps_absent_classes
        return rows if is_whole else rows.without_absent_classes()

    def _described(self, fit: Fit, rows: Rows) -> Fit:
        """Record the training rows' columns, classes and outlier caps in `fit`."""
        rows = self._with_known_classes(rows)
        table = rows.prototype
        fit = fit.with_facts(
            is_sparse=table.is_sparse_by_nature,
            sources=table.sources and list(table.sources),
            target=table.targets and LearnedTarget.of(table.y),
        )
        if table.upstream is None and table.encoded is None and not table.is_sparse:
            has_missing = rows.summary.columns.weight < rows.summary.weight * (1 - 1e-9)
            incomplete = np.flatnonzero(has_missing).tolist()
            fit = fit.with_facts(incomplete=incomplete, takes_float64=needs_float64(rows))
        return fit.replace(num_features=table.x.shape[1], names=table.names, caps=rows.caps)

    def storable(self, fit: Fit) -> Fit:
        """Cast learned weights to this layer's dtype, and raise if any is then not finite."""
        with np.errstate(over="ignore"):
            weights = {k: np.asarray(v, self.variable_dtype) for k, v in fit.weights.items()}
        if beyond := [name for name, value in weights.items() if not np.isfinite(value).all()]:
            raise ValueError(
                f"The learned {columns.listing(beyond)} would be beyond {self.variable_dtype}. "
                "Rescale the data."
            )
        return fit.replace(weights=weights, names=fit.names and tuple(fit.names))

    def require_free(self) -> None:
        """Raise if the layer is adapted and in a pipeline, whose later layers rely on it."""
        if self.pipelines:
            gc.collect()  # a model that has been dropped lingers in reference cycles
        if self.pipelines and self.is_adapted():
            raise ValueError(
                f"Layer {self.name!r} is part of a model, whose answers would change if it were "
                "adapted again. Make new layers. To keep that model's layout in the new one, pass "
                "it as `align_to=` to `auto_pipeline` or `adapt_pipeline`."
            )

    def _options_for(self, options: FitOptions, unlabeled: Any, align_to: Any) -> FitOptions:
        """Add unlabelled rows and an embedding to align to, to the options. Only reducers can."""
        if unlabeled is not None or align_to is not None:
            raise ValueError(f"{type(self).__name__} {NEEDS_REDUCER}")
        return options

    def _check_rows(self, rows: Rows) -> None:
        """Warn of anything in the rows that this kind of layer will get wrong."""

    def _protected(self, rows: Rows) -> Rows:
        """Return the rows to learn from, with the outliers capped that could ruin the fit."""
        return cap_outliers(rows)

    @property
    def judges_held_out_rows(self) -> bool:
        """Whether `adapt` chooses or calibrates anything on held-out rows."""
        return False

    def _refuse_sparse(self, x: Any) -> None:
        if not self.takes_sparse:
            require_dense(x, type(self).__name__)

    def _require_same_shapes(self, schema: Schema) -> None:
        if self._schema is not None and (difference := self._schema.first_difference(schema)):
            raise self._reshaping_error(*difference)

    def install(self, fit: Fit) -> Self:
        with self.installing(self.storable(fit)):
            return self

    @contextlib.contextmanager
    def installing(self, fit: Fit) -> Iterator[None]:
        """Set the layer's weights from `fit`, and restore the earlier ones if the block fails."""
        schema, values = fit.schema, fit.weights
        if self._schema is None:
            earlier = {name: np.full_like(value, np.nan) for name, value in values.items()}
        else:
            earlier = self.weight_values()
        earlier_schema = self._schema or schema
        try:
            self._assign(values, schema)
            yield
        except BaseException:
            self._assign(earlier, earlier_schema)
            raise
        self._seen_adapted = True

    def _assign(self, values: Mapping[str, np.ndarray], schema: Schema) -> None:
        self._schema = schema
        if self.built:
            for name, value in values.items():
                getattr(self, name).assign(value)
        else:
            self._add_weights(values)
            self.build((None, schema.num_features))

    def _add_weights(self, values: Mapping[str, np.ndarray]) -> None:
        parallel.note_use()
        # Files store weights by position, so the order must not depend on the code's.
        for name, value in sorted(values.items()):
            trainable = name in self._trainable_names
            with backend.plain_variable_names():
                weight = self.add_weight(
                    value.shape, _Given(value), trainable=trainable, autocast=False, name=name
                )
            setattr(self, name, weight)

    def _reshaping_error(self, built: str, needed: str) -> ValueError:
        return ValueError(
            f"Layer {self.name!r} is built for {built}, but this data needs {needed}. A built "
            f"layer cannot change shape: adapt a new {type(self).__name__}."
        )

    @property
    def schema(self) -> Schema:
        if self._schema is None:
            raise ValueError(self._unadapted_message())
        return self._schema

    def learned_target(self) -> LearnedTarget:
        return self.schema.target

    def _unadapted_message(self) -> str:
        return (
            f"{type(self).__name__} {self.name!r} has not been adapted. Call its `adapt` before "
            "using or exporting it."
        )

    def _variables_by_name(self) -> dict[str, keras.Variable]:
        return {name: getattr(self, name) for name in self.schema.shapes}

    def weight_values(self) -> dict[str, np.ndarray]:
        return {name: weight.numpy() for name, weight in self._variables_by_name().items()}

    def is_adapted(self) -> bool:
        return self._schema is not None and not any(map(backend.holds_nan, self.weights[:1]))

    def _require_adapted(self) -> Schema:
        if not self.is_adapted():
            raise ValueError(self._unadapted_message())
        return self.schema

    def unadapted_copy(self, **changes: Any) -> Self:
        """Return an unadapted layer with the same settings, apart from `changes`."""
        return type(self)(
            **{**self.get_settings(), **changes}, name=self.name, dtype=self.dtype_policy
        )

    def build(self, input_shape: Any) -> None:
        if self._schema is None:
            if input_shape[-1] is None:
                raise ValueError(f"The last axis must have a known size. Received: {input_shape}")
            self._schema = self._plan(input_shape[-1])
        if self._schema is None:
            raise ValueError(
                f"The shapes of {type(self).__name__} {self.name!r} depend on the data. Call its "
                "`adapt` before putting it in a model, or use `adapt_pipeline`."
            )
        if not self.weights:
            shapes, dtype = self._schema.shapes, self.variable_dtype
            self._add_weights({name: np.full(shapes[name], np.nan, dtype) for name in shapes})

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self._seen_adapted = self.is_adapted()

    def get_config(self) -> dict[str, Any]:
        schema = None if self._schema is None else self._schema.to_json()
        dtype = keras.dtype_policies.serialize(self.dtype_policy)
        keras_part = {"name": self.name, "trainable": self.trainable, "dtype": dtype}
        return {**keras_part, **self.get_settings(), "schema": schema}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        schema, trainable = config.pop("schema", None), config.pop("trainable", True)
        layer = cls(**config)
        if schema is not None:
            layer._schema = Schema.from_json(schema, config)
            layer.build((None, layer._schema.num_features))
        if not trainable:
            layer.trainable = False
        return layer

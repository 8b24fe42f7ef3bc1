"""Adapted layers as one Keras model, which takes frames by their columns' names.

Keras fixes per class whether a model is functional, so `PipelineModel` has three subclasses: the
functional `Pipeline`, `WidePipeline` for very many inputs, and `TrialModel` for unknown ones.
"""

import contextlib
import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import parallel, sparse, text
from keras_nntrf.backend.files import is_local, replacing
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import checks, columns, sources
from keras_nntrf.data.table import read_numeric, require_dense
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.methods.network.keras_model import Standardize
from keras_nntrf.pipeline import keras_layers
from keras_nntrf.pipeline.questions import Questions, through
from keras_nntrf.pipeline.records import Records
from keras_nntrf.pipeline.stack_predictor import StackPredictor

_MANY_COLUMNS = 300
_SPARSE_NEEDS_HOST = (
    "On PyTorch, Keras takes no sparse rows. A pipeline can `predict` them and be called on them. "
    "For the rest, apply the first layer to them, and go on from its outputs."
)
_OF_FUNCTIONAL_MODELS = ("inputs", "outputs", "input_shape", "output_shape")


class PipelineModel(Questions):
    """The base of the pipelines' Keras models, which pick a frame's columns by name."""

    def as_functional(self) -> "Pipeline":
        raise NotImplementedError

    def _hold_steps(self) -> None:
        """Keep a pipeline's layers from being fitted again for as long as the model exists."""
        for layer in steps_of(self):
            layer.pipelines.add(self)
            if isinstance(layer, StackPredictor):
                layer.stack.pipelines.add(self)

    def in_order(self, x: Any) -> Any:
        """Convert `x` to the model's inputs, picking named columns by name."""
        if self._needs_host(x):
            raise ValueError(_SPARSE_NEEDS_HOST if sparse.is_sparse(x) else text.NEEDS_TENSORFLOW)
        if isinstance(x, keras.utils.PyDataset):
            return InOrder(x, self)
        first = self.pipeline_steps()[0]
        if not isinstance(first, FrozenLayer):
            return keras_layers.as_model_input(x, self.input)
        named = columns.named_parts(x) is not None and not _is_wrapped(x, self)
        named |= isinstance(first, TableEncoder) and columns.is_one_column_of_text(x)
        # Off TensorFlow, Keras would cut large whole numbers to 32 bits.
        is_matrix = isinstance(x, np.ndarray) and not isinstance(first, TableEncoder)
        are_whole = is_matrix and x.dtype.kind in "iu"
        return to_inputs(x, self) if named or are_whole or sparse.is_sparse(x) else x

    def _needs_host(self, x: Any) -> bool:
        """Tell whether the first layer must run outside the graph, as the backend refuses `x`."""
        first = self.pipeline_steps()[0]
        if isinstance(first, TableEncoder):
            return not backend.on_tensorflow() and first.takes_text()
        return backend.on_torch() and sparse.is_sparse(x)

    def _predicts_on_host(self, x: Any) -> bool:
        """Tell whether Keras's `predict` would fail on `x`, or narrow inputs that need 64 bits."""
        first, narrowed = self.pipeline_steps()[0], {"float64"}
        if self._needs_host(x) or _is_empty(x):
            return True
        if not isinstance(first, FrozenLayer):
            return False
        if not backend.on_tensorflow():
            narrowed.add("int64")
        return bool(first.dtype == "float32" and narrowed & first.input_dtypes())

    def _is_quicker_on_host(self, x: Any) -> bool:
        steps = self.pipeline_steps()
        if backend.has_accelerator() or not all(isinstance(step, FrozenLayer) for step in steps):
            return False
        if isinstance(x, np.ndarray):
            return x.ndim == 2 and not isinstance(steps[0], TableEncoder)
        is_named = isinstance(x, pd.DataFrame) or columns.named_parts(x)
        return bool(steps[0].schema.names and is_named and _is_in_memory(x))

    def _predict_on_host(self, x: Any) -> np.ndarray:
        batches = sources.DatasetBatches(x, None) if sources.has_batches(x) else [(x,)]
        end = len(self.pipeline_steps())
        rows = (b[0]["features"] if _is_wrapped(b[0], self) else b[0] for b in batches)
        return np.concatenate([self.through_steps(part, end) for part in rows])

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Predict as Keras does. Rows in memory are not batched, unless an option needs batches."""
        parallel.refuse_if_forked("`predict`")
        needs_batches = bool(args or kwargs.keys() - {"verbose"})
        if self._predicts_on_host(x) or (not needs_batches and self._is_quicker_on_host(x)):
            return self._predict_on_host(x)
        return super().predict(self.in_order(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        if self._predicts_on_host(x):
            return self._predict_on_host(x)
        return super().predict_on_batch(self.in_order(x))

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self.in_order(x), *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(self.in_order(x), *args, **kwargs)

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(self.in_order(x), *args, **kwargs)

    def fit(self, x: Any = None, *args: Any, validation_data: Any = None, **kwargs: Any) -> Any:
        if isinstance(validation_data, tuple | list):
            validation_data = (self.in_order(validation_data[0]), *validation_data[1:])
        if validation_data is not None:
            kwargs["validation_data"] = validation_data
        return super().fit(self.in_order(x), *args, **kwargs)

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """Save the model as Keras does. On failure or interruption, an earlier file stays whole."""
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError("Keras cannot load a pipeline from `.h5`. Save it as `.keras`.")
        with _safely(filepath, overwrite, is_folder=zipped is False) as path:
            super().save(path, overwrite, zipped, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        with _safely(filepath, overwrite) as path:
            super().save_weights(path, overwrite, *args, **kwargs)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        outputs: Sequence[str] = ("scores",),
        keep_rows: bool = False,
        coverage: float = 0.9,
        **kwargs: Any,
    ) -> None:
        """Export the model as Keras does, with its class labels and column names.

        The file replaces an earlier one only if it matches this model on made-up rows.

        Args:
            outputs: Any of `"scores"`, `"embedding"`, `"novelty"`, `"interval"` and `"label_sets"`.
                They are returned by name, except for `"scores"` alone. An interval has all the
                targets' lower ends and then their upper ends.
            keep_rows: Whether the file may hold training rows. Not needed for the scores of a
                `KNNLayer` or `PNNLayer` that you or a search have put in the pipeline.
            coverage: The share of new rows that the intervals or label sets should cover.
        """
        # Imported here, since a model on another backend needs TensorFlow for nothing else.
        from keras_nntrf.pipeline import exports

        exports.export(
            self, filepath, format, input_signature, outputs, keep_rows, coverage, kwargs
        )
        if verbose is not False:
            print(f"Saved artifact at {str(filepath)!r}.")


@keras.saving.register_keras_serializable(package="keras_nntrf")
class Pipeline(PipelineModel, keras.Model):
    """A functional Keras model that applies a sequence of fitted layers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Keras reads this signature to decide that a subclass can be saved as a functional model.
        if isinstance(inputs := kwargs.get("inputs"), list) and len(inputs) == 1:
            kwargs["inputs"] = inputs[0]  # Keras 3.10 loads the only input as a list
        super().__init__(*args, **kwargs)
        records = (step for step in self.operations if isinstance(step, Records))
        self._attached_records = next(records, Records())
        self._hold_steps()

    @property
    def layers(self) -> list[keras.Layer]:
        """The pipeline's input and computing layers, without the one that stores statistics."""
        layers = (step for step in self.operations if isinstance(step, keras.Layer))
        return [layer for layer in layers if not isinstance(layer, Records)]

    @property
    def weights(self) -> list[keras.Variable]:
        return [*super().weights, *self.records().weights]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        if backend.on_torch():  # where Keras refuses a sparse input
            config = copy.deepcopy(config)
            for layer in config["layers"]:
                if layer["class_name"] == "InputLayer":
                    layer["config"]["sparse"] = False
        model = super().from_config(config, custom_objects)
        if model.records() in model.operations:
            return model
        # Before format 4 a model had no such layer. `load_assets` fills it.
        outputs = Records()(model.output)
        return cls(inputs=model.input, outputs=outputs, name=model.name, dtype=model.dtype)

    def as_functional(self) -> "Pipeline":
        return self

    @backend.without_autograph
    def __call__(self, inputs: Any, *labels: Any, **kwargs: Any) -> Any:
        steps = self.pipeline_steps()
        if not isinstance(steps[0], FrozenLayer):
            outputs = super().__call__(self.in_order(inputs), **kwargs)
        elif _suits_keras(inputs):
            outputs = super().__call__(inputs, **kwargs)
        elif isinstance(steps[0], TableEncoder) and steps[1:] and _is_in_memory(inputs):
            outputs = keras.ops.convert_to_tensor(self.through_steps(inputs, len(steps)))
        else:
            outputs = through(steps, inputs["features"] if _is_wrapped(inputs, self) else inputs)
        return (outputs, *labels) if labels else outputs


@keras.saving.register_keras_serializable(package="keras_nntrf")
class WidePipeline(PipelineModel, keras.Model):
    """A pipeline of very many columns, whose Keras inputs are made only on demand.

    Keras spends milliseconds per input whenever it builds, loads or first runs a functional model.
    """

    def __init__(self, steps: Sequence[keras.Layer], records: Records, **kwargs: Any) -> None:
        encoder, *rest = steps
        super().__init__(**{"dtype": encoder.dtype, **kwargs})
        self.steps, self.supports_jit = list(steps), not encoder.takes_text()
        matrix = keras.Input((encoder.schema.num_outputs,), dtype=encoder.dtype)
        # Held through functions, so that Keras does not save these models too.
        self._predict_encoded = assemble(rest, matrix).predict
        self._functional = functools.cache(functools.partial(assemble, tuple(steps)))
        self._attached_records, self.built = records, True
        self._hold_steps()

    @property
    def layers(self) -> list[keras.Layer]:
        return list(self.steps)

    def as_functional(self) -> Pipeline:
        return self._functional()

    def get_config(self) -> dict[str, Any]:
        steps = [keras.saving.serialize_keras_object(step) for step in self.steps]
        return {
            "steps": steps,
            "records": keras.saving.serialize_keras_object(self.records()),
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        steps = [keras.saving.deserialize_keras_object(step) for step in config["steps"]]
        records = keras.saving.deserialize_keras_object(config.get("records"))
        return cls(steps, records or Records(), name=config["name"])

    @backend.without_autograph
    def __call__(self, inputs: Any, *labels: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, list | tuple):
            return self._functional()(inputs, *labels, **kwargs)
        outputs = self.call(inputs, kwargs.get("training"))
        return (outputs, *labels) if labels else outputs

    @backend.without_autograph
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        for layer in self.steps:
            inputs = layer(inputs, training=training)
        return inputs

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = not (args or kwargs.keys() - {"verbose"}) and self._is_quicker_on_host(x)
        if is_plain or columns.named_parts(x) is None or _is_empty(x):
            return super().predict(x, *args, **kwargs)
        encoded = self.steps[0].transform_table(x).x.astype(self.dtype)
        return self._predict_encoded(encoded, *args, **kwargs)

    @property
    def input(self) -> Any:
        return self._functional().input

    @property
    def output(self) -> Any:
        return self._functional().output

    def __getattr__(self, name: str) -> Any:
        # Not properties, since Keras reads all of those when it saves or loads.
        if name in _OF_FUNCTIONAL_MODELS:
            return getattr(self._functional(), name)
        return super().__getattr__(name)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TrialModel(PipelineModel, keras.Model):
    """A pipeline whose shapes are known only after a tuner's trial.

    Its build config holds the whole pipeline, since a stock tuner reloads a trial from that config.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.pipeline: keras.Model | None = None

    def adopt(self, pipeline: keras.Model) -> None:
        self.pipeline = pipeline
        self.build(None)

    def build(self, input_shape: Any) -> None:
        self._adopted()

    def _adopted(self) -> keras.Model:
        if self.pipeline is None:
            raise ValueError("This model is empty. Get a fitted one from `get_best_models`.")
        return self.pipeline

    def pipeline_steps(self) -> list[keras.Layer]:
        return self._adopted().pipeline_steps()

    def as_functional(self) -> Pipeline:
        return self._adopted().as_functional()

    def records(self) -> Records:
        return self._adopted().records()

    def get_build_config(self) -> dict[str, Any]:
        return {"pipeline": keras.saving.serialize_keras_object(self._adopted())}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.adopt(keras.saving.deserialize_keras_object(config["pipeline"]))

    @backend.without_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._adopted()(*args, **kwargs)

    def call(self, inputs: Any) -> Any:
        return self._adopted()(inputs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._adopted().predict(*args, **kwargs)


class InOrder(keras.utils.PyDataset):
    """A dataset that converts another's batches to a model's inputs, picking columns by name."""

    def __init__(self, source: keras.utils.PyDataset, model: PipelineModel) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self._source, self._model = source, model
        self.on_epoch_begin, self.on_epoch_end = source.on_epoch_begin, source.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, index: int) -> Any:
        batch = self._source[index]
        x, *labels = batch if isinstance(batch, tuple | list) else [batch]
        return self._model.in_order(x), *labels


def _safely(
    filepath: Any, overwrite: bool, is_folder: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """Give a path that replaces `filepath` on success. Remote paths and prompts stay Keras's."""
    if not is_local(filepath) or (not overwrite and Path(filepath).exists()):
        return contextlib.nullcontext(filepath)
    return replacing(filepath, is_folder)


def _suits_keras(inputs: Any) -> bool:
    """Tell whether Keras's own call takes `inputs`. Only the layers take frames or single rows."""
    if backend.is_tensor(inputs) and not backend.is_foreign_graph_tensor(inputs):
        # Keras would widen half precision without a word, where the layers warn of it.
        is_half = backend.dtype_of(inputs) in backend.HALF_FLOATS
        return len(inputs.shape) == 2 and not is_half and not sparse.is_torchs(inputs)
    if isinstance(inputs, dict) and not sparse.is_sparse(inputs):
        inputs = list(inputs.values())
    is_sequence = isinstance(inputs, list | tuple)
    return is_sequence and any(isinstance(x, keras.KerasTensor) for x in inputs)


def _is_empty(x: Any) -> bool:
    """Tell whether `x` is a frame, dict or array without rows, on which Keras's `predict` fails."""
    if isinstance(x, pd.DataFrame):
        return not len(x)
    part = next(iter((columns.named_parts(x) or {"x": x}).values()))
    return getattr(part, "shape", ())[:1] == (0,) or (isinstance(part, list) and not part)


def _is_in_memory(inputs: Any) -> bool:
    if isinstance(inputs, pd.DataFrame):
        return True
    return not any(map(backend.is_tensor, (columns.named_parts(inputs) or {}).values()))


def _is_wrapped(x: Any, model: keras.Model) -> bool:
    """Tell whether `x` is a model's one input matrix wrapped as `{"features": matrix}`."""
    first = steps_of(model)[0]
    has_one_key = isinstance(x, dict) and not sparse.is_sparse(x) and list(x) == ["features"]
    is_a_column = isinstance(first, TableEncoder) or first.schema.names == ("features",)
    return has_one_key and not is_a_column


def steps_of(model: Any) -> list[FrozenLayer]:
    """List this package's layers in a model, in order."""
    if isinstance(model, FrozenLayer):
        return [model]
    return [step for layer in getattr(model, "layers", ()) for step in steps_of(layer)]


def assemble(
    layers: Sequence[keras.Layer], inputs: Any = None, records: Records | None = None
) -> keras.Model:
    """Join adapted layers in a functional model. A first layer of Keras needs `inputs`."""
    if isinstance(layers[0], keras.utils.FeatureSpace):
        inputs, outputs = layers[0].get_inputs(), layers[0].get_encoded_features()
    else:
        inputs = layers[0].model_inputs() if inputs is None else inputs
        outputs = layers[0](inputs)
    for layer in layers[1:]:
        outputs = layer(outputs)
    return Pipeline(inputs=inputs, outputs=(records or Records())(outputs), dtype=layers[0].dtype)


def to_inputs(frame: Any, model: keras.Model, *, format: str | None = None) -> Any:
    """Pick a frame's columns by name, in the form that `model` and its SavedModel take.

    Keras's own `predict` drops a frame's names, so it would misread reordered columns.

    Args:
        frame: A pandas or polars frame, or a dict of columns. Other columns are ignored.
        model: A model from `adapt_pipeline` or `build_mlp`, or one that starts with a layer of this
            package.
        format: `"onnx"` or `"litert"` for what that runtime takes: always a dict of dense NumPy
            arrays by input name, for `session.run(None, inputs)` or `runner(**inputs)`.

    Returns:
        After a `TableEncoder`, a dict from signature name to a `(rows, 1)` column of strings,
        floats, or integer seconds for dates. Otherwise one float matrix, sparse if `frame` is.
    """
    if format not in (None, "tf_saved_model"):
        checks.choice("format", format, ("onnx", "litert"))
        return _for_runtime(frame, model)
    if isinstance(model, Pipeline) and not isinstance(model.pipeline_steps()[0], FrozenLayer):
        return model.in_order(frame)
    steps = steps_of(model)
    fronts = [layer for layer in getattr(model, "layers", ()) if isinstance(layer, Standardize)]
    if not steps and not fronts:
        raise ValueError("`model` has no layer of keras_nntrf, so its columns' names are unknown.")
    names = fronts[0].names if fronts else steps[0].schema.names
    if names is None and columns.named_parts(frame) is not None:
        message = "The model was not adapted on named columns, so these are taken by position."
        warn(message)
    if fronts:
        require_dense(frame, "a `build_mlp` model")
        return read_numeric(frame, names).x.astype("float32")
    return steps[0].as_model_input(frame, for_export=format is not None)


def _for_runtime(frame: Any, model: keras.Model) -> dict[str, np.ndarray]:
    inputs = to_inputs(frame, model, format="tf_saved_model")
    if not isinstance(inputs, dict):
        model = model.as_functional() if isinstance(model, PipelineModel) else model
        inputs = {model.inputs[0].name: inputs}
    return {name: _as_plain_array(value) for name, value in inputs.items()}


def _as_plain_array(value: Any) -> np.ndarray:
    array = sparse.to_csr(value).toarray() if sparse.is_sparse(value) else backend.to_numpy(value)
    if array.dtype == object:
        return columns.per_value(columns.as_text, array, "")
    return np.atleast_2d(array)


def model_of(layers: Sequence[keras.Layer], inputs: Any, records: Records) -> keras.Model:
    """Join adapted layers in a model, which is a `WidePipeline` for very many columns."""
    first, *rest = layers
    is_wide = isinstance(first, TableEncoder) and first.schema.num_features > _MANY_COLUMNS
    return WidePipeline(layers, records) if is_wide and rest else assemble(layers, inputs, records)

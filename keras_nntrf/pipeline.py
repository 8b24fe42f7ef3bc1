"""Several adapted layers as one Keras model."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_nntrf import backend
from keras_nntrf.backend import sparse, text
from keras_nntrf.by_name import ByName
from keras_nntrf.data import columns
from keras_nntrf.data.features import read_features, require_dense
from keras_nntrf.exports.description import describe
from keras_nntrf.files import replacing
from keras_nntrf.layers import stock
from keras_nntrf.layers.base import FrozenLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.mlp.model_layers import Standardize


@keras.saving.register_keras_serializable(package="keras_nntrf")
class Pipeline(ByName, keras.Model):
    """A functional model of adapted layers, which also takes frames by their columns' names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Keras reads this signature to decide that a subclass can be saved as a functional model.
        if isinstance(inputs := kwargs.get("inputs"), list) and len(inputs) == 1:
            kwargs["inputs"] = inputs[0]  # Keras 3.10 loads the only input as a list
        super().__init__(*args, **kwargs)

    @backend.without_autograph
    def __call__(self, inputs: Any, *labels: Any, **kwargs: Any) -> Any:
        steps = _all_steps(self)
        if not isinstance(steps[0], FrozenLayer):
            outputs = super().__call__(self.in_order(inputs), **kwargs)
        elif _suits_keras(inputs):
            outputs = super().__call__(inputs, **kwargs)
        else:
            outputs = inputs["features"] if _is_wrapped(inputs, self) else inputs
            for layer in steps:
                outputs = layer(outputs)
        return (outputs, *labels) if labels else outputs

    def in_order(self, x: Any) -> Any:
        if isinstance(x, keras.utils.PyDataset):
            return InOrder(x, self)
        if not isinstance(_all_steps(self)[0], FrozenLayer):
            return stock.as_model_input(x, self.input)
        named = columns.named_parts(x) is not None and not _is_wrapped(x, self)
        return to_inputs(x, self) if named or sparse.is_sparse(x) else x

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_h5(filepath)
        return super().save(filepath, *args, **kwargs)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """As Keras's `export`, with the labels and names. What would not run is refused."""
        # Imported here, since a model on JAX needs TensorFlow for nothing else.
        from keras_nntrf.exports import graphs, litert, saved_model

        steps, path, verbose = _all_steps(self), Path(filepath), verbose is not False
        if format == "tf_saved_model":
            description = describe(self, steps)
            saved_model.write(self, description, filepath, input_signature, verbose, **kwargs)
            return
        if format not in ("onnx", "litert"):
            graphs.require_no_text(self, f"Format {format!r}")
            super().export(filepath, format, verbose, input_signature, **kwargs)
            return
        with replacing(path) as partial:
            if format == "litert":
                litert.write(self, partial, input_signature, **kwargs)
            else:
                from keras_nntrf.exports import onnx_file

                description = describe(self, steps)
                onnx_file.write(self, steps, description, partial, input_signature, **kwargs)
        if verbose:
            print(f"Saved artifact at {str(path)!r}.")


def refuse_h5(filepath: Any) -> None:
    if str(filepath).endswith((".h5", ".hdf5")):
        raise ValueError("Keras cannot load a pipeline from `.h5`. Save it as `.keras`.")


class InOrder(keras.utils.PyDataset):
    """Another dataset's batches, with their frames as the model's inputs."""

    def __init__(self, source: keras.utils.PyDataset, model: ByName) -> None:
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


def _suits_keras(inputs: Any) -> bool:
    """Whether Keras's own call takes these inputs. The layers also take frames and single rows."""
    if backend.is_tensor(inputs) and not backend.is_foreign_graph_tensor(inputs):
        return len(inputs.shape) == 2
    if isinstance(inputs, dict) and not sparse.is_sparse(inputs):
        inputs = list(inputs.values())
    return isinstance(inputs, list | tuple) and any(
        isinstance(x, keras.KerasTensor) for x in inputs
    )


def _is_wrapped(x: Any, model: keras.Model) -> bool:
    """Whether `x` is a matrix under its input's name, as Keras allows."""
    first = steps_of(model)[0]
    has_one_key = isinstance(x, dict) and not sparse.is_sparse(x) and list(x) == ["features"]
    is_a_column = isinstance(first, TableEncoder) or first.schema.names == ("features",)
    return has_one_key and not is_a_column


def _all_steps(model: Pipeline) -> list[keras.Layer]:
    return [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]


def steps_of(model: Any) -> list[FrozenLayer]:
    """This package's layers in a model, in order."""
    if isinstance(model, FrozenLayer):
        return [model]
    return [step for layer in getattr(model, "layers", ()) for step in steps_of(layer)]


def require_servable(encoder: TableEncoder) -> None:
    if encoder.takes_text() and not backend.on_tensorflow():
        raise ValueError(text.NEEDS_TENSORFLOW)


def assemble(layers: Sequence[keras.Layer], inputs: Any = None) -> keras.Model:
    """Adapted layers as one model. `inputs` are needed if the first is not of this package."""
    if isinstance(layers[0], keras.utils.FeatureSpace):
        inputs, outputs = layers[0].get_inputs(), layers[0].get_encoded_features()
    else:
        inputs = layers[0].model_inputs() if inputs is None else inputs
        outputs = layers[0](inputs)
    for layer in layers[1:]:
        outputs = layer(outputs)
    model = Pipeline(inputs=inputs, outputs=outputs, dtype=layers[0].dtype)
    # Keras's ONNX export refuses a model that was never called.
    keras.Model.__call__(model, inputs)
    return model


def to_inputs(frame: Any, model: keras.Model) -> Any:
    """Pick a frame's columns by name, in the form that `model` and its SavedModel take.

    Keras's own `predict` drops a frame's names, so it would misread reordered columns.

    Args:
        frame: A pandas or polars frame, or a dict of columns. Other columns are ignored.
        model: A model from `adapt_pipeline` or `build_mlp`, or one that starts with a layer of this
            package.

    Returns:
        After a `TableEncoder`, a dict from signature name to a `(rows, 1)` column of strings,
        floats, or integer seconds for dates. Otherwise one float matrix, sparse if `frame` is.
    """
    if isinstance(model, Pipeline) and not isinstance(_all_steps(model)[0], FrozenLayer):
        return model.in_order(frame)
    steps = steps_of(model)
    fronts = [layer for layer in getattr(model, "layers", ()) if isinstance(layer, Standardize)]
    if not steps and not fronts:
        raise ValueError("`model` has no layer of keras_nntrf, so its columns' names are unknown.")
    names = fronts[0].names if fronts else steps[0].schema.names
    if names is None and columns.named_parts(frame) is not None:
        warnings.warn(
            "The model was not adapted on named columns, so these are taken by position.",
            stacklevel=2,
        )
    if fronts:
        require_dense(frame, "a `build_mlp` model")
        return read_features(frame, names).values.astype("float32")
    return steps[0].as_model_input(frame)

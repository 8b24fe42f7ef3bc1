"""Several layers adapted in turn, as one Keras model."""

import contextlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_nntrf import backend, settings
from keras_nntrf.backend import exporting, sparse
from keras_nntrf.backend.team import scope_of
from keras_nntrf.by_name import ByName
from keras_nntrf.data import columns
from keras_nntrf.data.features import read_features, require_dense
from keras_nntrf.data.sources import read_source
from keras_nntrf.layers.base import FrozenLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.layers.trained import TrainedLayer
from keras_nntrf.mlp.model_layers import Standardize
from keras_nntrf.observers.backup import Backup, backing_up

_TRAINING_ONLY = ("callbacks", "memory_budget")


@keras.saving.register_keras_serializable(package="keras_nntrf")
class Pipeline(ByName, keras.Model):
    """A functional model of frozen layers, which also takes frames by their columns' names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Keras reads this signature to decide that a subclass can be saved as a functional model.
        if isinstance(kwargs.get("inputs"), list):  # Keras 3.10 loads the only input as a list
            (kwargs["inputs"],) = kwargs["inputs"]
        super().__init__(*args, **kwargs)

    @backend.without_autograph
    def __call__(self, inputs: Any, *labels: Any, **kwargs: Any) -> Any:
        if backend.is_tensor(inputs) and not backend.is_foreign_graph_tensor(inputs):
            # As a matrix it may lack the batch axis, which the layers allow and Keras does not.
            direct = len(inputs.shape) != 2
        else:
            direct = not any(isinstance(x, keras.KerasTensor) for x in _leaves(inputs))
        if direct:
            outputs = inputs["features"] if _is_wrapped(inputs, self) else inputs
            for layer in steps_of(self):
                outputs = layer(outputs)
        else:
            outputs = super().__call__(inputs, **kwargs)
        return (outputs, *labels) if labels else outputs

    def in_order(self, x: Any) -> Any:
        if isinstance(x, keras.utils.PyDataset):
            return _InOrder(x, self)
        named = columns.named_parts(x) is not None and not _is_wrapped(x, self)
        return to_inputs(x, self) if named or sparse.is_sparse(x) else x

    def export(
        self, filepath: Any, format: str = "tf_saved_model", *args: Any, **kwargs: Any
    ) -> Any:
        # These exports would succeed, and write a file that does not run.
        if format != "tf_saved_model" and _takes_text(steps_of(self)[0]):
            raise ValueError(
                f"Format {format!r} cannot hold the `TableEncoder`'s text columns. Export a "
                "SavedModel, or a model of the layers after the encoder."
            )
        takes_sparse = format == "tf_saved_model" and self.inputs[0].sparse
        if (
            takes_sparse
            and backend.on_tensorflow()
            and not args
            and not kwargs.get("input_signature")
        ):
            return exporting.export_for_sparse_rows(self, filepath, kwargs.get("verbose"))
        return super().export(filepath, format, *args, **kwargs)


class _InOrder(keras.utils.PyDataset):
    """Another dataset's batches, with their frames as the model's inputs."""

    def __init__(self, source: keras.utils.PyDataset, model: Pipeline) -> None:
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


def _leaves(inputs: Any) -> list[Any]:
    if columns.named_parts(inputs) is not None and isinstance(inputs, dict):
        return list(inputs.values())
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def _is_wrapped(x: Any, model: keras.Model) -> bool:
    """Whether `x` is a matrix under its input's name, as Keras allows."""
    first = steps_of(model)[0]
    if (
        not isinstance(x, dict)
        or sparse.is_sparse(x)
        or list(x) != ["features"]
        or isinstance(first, TableEncoder)
    ):
        return False
    return first.schema.names != ("features",)


def steps_of(model: Any) -> list[FrozenLayer]:
    """This package's layers in a model, in order."""
    if isinstance(model, FrozenLayer):
        return [model]
    return [step for layer in getattr(model, "layers", ()) for step in steps_of(layer)]


def _takes_text(first: FrozenLayer) -> bool:
    return isinstance(first, TableEncoder) and first.takes_text()


def require_servable(first: FrozenLayer) -> None:
    if _takes_text(first) and not backend.on_tensorflow():
        raise ValueError(
            "Text can enter a model on the TensorFlow backend only. On this one, apply the "
            "`TableEncoder` first, directly or with `dataset.map`, and go on from its outputs."
        )


def assemble(layers: Sequence[FrozenLayer]) -> keras.Model:
    """Adapted layers as one model."""
    outputs = inputs = layers[0].model_inputs()
    for layer in layers:
        outputs = layer(outputs)
    model = Pipeline(inputs=inputs, outputs=outputs, dtype=layers[0].dtype)
    # ONNX export refuses a model that was never called.
    keras.Model.__call__(model, inputs)
    return model


def adapt_pipeline(
    layers: Sequence[FrozenLayer], x: Any, y: Any = None, **adapt_kwargs: Any
) -> keras.Model:
    """Adapt each layer on the output of the one before, and join them in a model.

    The layers are adapted in place, so an earlier model that holds one of them changes too. If any
    of them fails, all stay as they were. A `task` that one of them names applies to all.

    Args:
        layers: Layers of this package. A `TableEncoder` can only come first.
        x, y: As for `adapt`. A dataset is read once.
        **adapt_kwargs: `adapt`'s keywords, each passed to the layers that take it.

    Returns:
        A `keras.Model` with one input per column after a `TableEncoder`, and otherwise one matrix
        named `"features"`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> layers = [nntrf.NNTrfLayer(4, seed=0), nntrf.KNNLayer(5)]
    >>> nntrf.adapt_pipeline(layers, x, y, verbose=0).output_shape
    (None, 2)
    """
    layers = _checked(layers)
    strategy = next((layer.strategy for layer in layers if layer.strategy), None)
    with scope_of(strategy), backing_up(adapt_kwargs.pop("backup_dir", None)) as backup:
        x, y, adapt_kwargs["sample_weight"] = read_source(
            x,
            y,
            adapt_kwargs.get("sample_weight"),
            adapt_kwargs.pop("steps", None),
            adapt_kwargs.get("memory_budget"),
        )
        trials = _adapted_copies(layers, x, y, backup, **adapt_kwargs)
        for layer, trial in zip(layers, trials, strict=True):
            layer.check_replaceable(trial.schema)
        with contextlib.ExitStack() as changes:
            for layer, trial in zip(layers, trials, strict=True):
                changes.enter_context(layer.installing(trial.schema, trial.weight_values()))
            return assemble(layers)


def _adapted_copies(
    layers: Sequence[FrozenLayer], x: Any, y: Any, backup: Backup, **options: Any
) -> list[FrozenLayer]:
    task = settings.shared_task(layer.task for layer in layers)
    copies = [
        layer.unadapted_copy(**({"task": task} if layer.task == "auto" else {})) for layer in layers
    ]
    common = {key: value for key, value in options.items() if key not in _TRAINING_ONLY}
    if not isinstance(copies[0], TableEncoder):
        _require_free_names(copies, ["features"])
    for index, layer in enumerate(copies):
        training = {**options, "backup_dir": backup.part(str(index))}
        layer.adapt(x, y, **(training if isinstance(layer, TrainedLayer) else common))
        if isinstance(layer, TableEncoder):
            require_servable(layer)
            _require_free_names(copies, layer.input_names.values())
        if layer is not copies[-1]:
            x = layer.transform_table(x)
    return copies


def _require_free_names(layers: Sequence[FrozenLayer], input_names: Iterable[str]) -> None:
    if taken := {layer.name for layer in layers}.intersection(input_names):
        raise ValueError(
            f"The model has inputs named {columns.listing(sorted(taken))}, so no layer can have "
            "that name. Give the layer another `name`."
        )


def _checked(layers: Any) -> list[FrozenLayer]:
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"`layers` must be a list of at least one layer. Received: {layers!r}")
    for layer in layers:
        if not isinstance(layer, FrozenLayer):
            raise ValueError(
                f"`layers` takes layers of keras_nntrf only. Received: {layer!r}. Add other "
                "layers around the returned model."
            )
    if any(isinstance(layer, TableEncoder) for layer in layers[1:]):
        raise ValueError("A `TableEncoder` can only be the first layer.")
    if len({layer.name for layer in layers}) < len(layers):
        raise ValueError("A layer, or a layer's name, occurs twice in `layers`.")
    return list(layers)


def to_inputs(frame: Any, model: keras.Model) -> Any:
    """Pick a frame's columns by name, in the form that `model` and its SavedModel take.

    Keras's own `predict` drops a frame's names, so it would misread reordered columns.

    Args:
        frame: A pandas or polars frame, or a dict of columns. Other columns are ignored.
        model: A model that starts with a layer of this package, or one from `build_mlp`.

    Returns:
        After a `TableEncoder`, a dict from signature name to a `(rows, 1)` column of strings,
        floats, or integer seconds for dates. Otherwise one float matrix, sparse if `frame` is.
    """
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

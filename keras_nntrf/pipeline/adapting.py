"""Adapting several layers in turn."""

import contextlib
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_nntrf.backend.distribute import scope_of
from keras_nntrf.data import checks, columns
from keras_nntrf.data.reading import validation_parts
from keras_nntrf.data.sources import read_source
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.methods.network.backup import Backup, backing_up
from keras_nntrf.pipeline import keras_layers
from keras_nntrf.pipeline.keras_layers import NamedColumns
from keras_nntrf.pipeline.model import model_of, require_servable

_NOT_FOR_ALL_LAYERS = ("callbacks", "memory_budget", "backup_dir", "validation_data")


def adapt_pipeline(
    layers: Sequence[keras.Layer], x: Any, y: Any = None, **adapt_kwargs: Any
) -> keras.Model:
    """Adapt each layer on the output of the one before, and join them in a model.

    The layers are adapted in place, so an earlier model that holds one of them changes too. If any
    of them fails, all stay as they were. A `task` that one of them names applies to all.

    Args:
        layers: Layers of this package and of Keras. One of Keras's is adapted only if it still
            lacks its vocabulary or statistics, and is never trained. A `TableEncoder` or a
            `FeatureSpace` can only come first.
        x, y: As for `adapt`. A dataset is read once.
        **adapt_kwargs: `adapt`'s keywords, each passed to the layers that take it.

    Returns:
        A `keras.Model` with one input per column after a `TableEncoder` or `FeatureSpace`.
        Otherwise it has one input, named `"text"` or `"features"`.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> layers = [nntrf.NNTrfLayer(4, seed=0), nntrf.KNNLayer(5)]
    >>> nntrf.adapt_pipeline(layers, x, y, verbose=0).output_shape
    (None, 2)
    """
    layers = _checked(layers)
    strategy = next(filter(None, (getattr(layer, "strategy", None) for layer in layers)), None)
    with scope_of(strategy), backing_up(adapt_kwargs.pop("backup_dir", None)) as backup:
        x, y, adapt_kwargs["sample_weight"] = read_source(
            x,
            y,
            adapt_kwargs.get("sample_weight"),
            adapt_kwargs.pop("steps", None),
            adapt_kwargs.get("memory_budget"),
        )
        first, inputs = layers[0], None
        if not isinstance(first, FrozenLayer):
            if columns.named_parts(x) is not None and not keras_layers.takes_raw_columns(first):
                layers.insert(0, NamedColumns())
            else:
                inputs = keras_layers.model_inputs(first, x)
        trials = _trials(layers, inputs, x, y, backup, **adapt_kwargs)
        with contextlib.ExitStack() as changes:
            for layer, trial in zip(layers, trials, strict=True):
                if isinstance(trial, FrozenLayer):
                    layer.check_replaceable(trial.schema)
                    changes.enter_context(layer.installing(trial.schema, trial.weight_values()))
            # Last, since it cannot be undone.
            for trial in trials:
                if isinstance(trial, keras_layers.Trial):
                    trial.commit()
            return model_of(layers, inputs)


def _trials(
    layers: Sequence[keras.Layer], inputs: Any, x: Any, y: Any, backup: Backup, **options: Any
) -> list[FrozenLayer | keras_layers.Trial]:
    """An adapted stand-in for each layer."""
    task = checks.shared_task(layer.task for layer in layers if isinstance(layer, FrozenLayer))
    if (held := options.get("validation_data")) is not None:
        held = validation_parts(held)
    if not isinstance(layers[0], TableEncoder):
        names = ["features"] if inputs is None else [i.name for i in keras.tree.flatten(inputs)]
        _require_free_names(layers, names)
    trials: list[FrozenLayer | keras_layers.Trial] = []
    for index, (layer, following) in enumerate(zip(layers, [*layers[1:], None], strict=True)):
        if isinstance(layer, FrozenLayer):
            trial = layer.unadapted_copy(**({"task": task} if layer.task == "auto" else {}))
            offered = {**options, "backup_dir": backup.part(str(index)), "validation_data": held}
            unwanted = set(_NOT_FOR_ALL_LAYERS) - set(inspect.signature(trial.adapt).parameters)
            trial.adapt(x, y, **{key: offered[key] for key in offered.keys() - unwanted})
            trials.append(trial)
        else:
            trials.append(keras_layers.Trial(layer, x, None if index else inputs, following))
        if isinstance(encoder := trials[-1], TableEncoder):
            require_servable(encoder)
            _require_free_names(layers, encoder.input_names.values())
        if following is not None:
            x = trials[-1].transform_table(x)
            held = held and (trials[-1].transform_table(held[0]), *held[1:])
    return trials


def _require_free_names(layers: Sequence[keras.Layer], input_names: Iterable[str]) -> None:
    if taken := {layer.name for layer in layers}.intersection(input_names):
        raise ValueError(
            f"The model has inputs named {columns.listing(sorted(taken))}, so no layer can have "
            "that name. Give the layer another `name`."
        )


def _checked(layers: Any) -> list[keras.Layer]:
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"`layers` must be a list of at least one layer. Received: {layers!r}")
    for layer in layers:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"`layers` takes layers of keras_nntrf or Keras. Received: {layer!r}")
    if any(isinstance(layer, TableEncoder | keras.utils.FeatureSpace) for layer in layers[1:]):
        raise ValueError("A `TableEncoder` or `FeatureSpace` can only be the first layer.")
    if len({layer.name for layer in layers}) < len(layers):
        raise ValueError("A layer, or a layer's name, occurs twice in `layers`.")
    return list(layers)

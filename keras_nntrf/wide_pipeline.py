"""A pipeline for tables of very many columns.

Keras spends milliseconds on each input whenever it builds, loads or first runs a functional model.
So this model makes its inputs only when something asks for them.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import keras

from keras_nntrf import backend
from keras_nntrf.by_name import ByName
from keras_nntrf.data import columns
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline import InOrder, assemble, refuse_h5

_MANY_COLUMNS = 300
_OF_FUNCTIONAL_MODELS = ("inputs", "outputs", "input_shape", "output_shape")


def model_of(layers: Sequence[keras.Layer], inputs: Any = None) -> keras.Model:
    """As `assemble`, but quick for any number of columns."""
    first, *rest = layers
    is_wide = isinstance(first, TableEncoder) and first.schema.num_features > _MANY_COLUMNS
    return WidePipeline(layers) if is_wide and rest else assemble(layers, inputs)


@keras.saving.register_keras_serializable(package="keras_nntrf")
class WidePipeline(ByName, keras.Model):
    """An adapted `TableEncoder` and the layers after it."""

    def __init__(self, steps: Sequence[keras.Layer], **kwargs: Any) -> None:
        encoder, *rest = steps
        super().__init__(**{"dtype": encoder.dtype, **kwargs})
        self.steps, self.supports_jit = list(steps), not encoder.takes_text()
        matrix = keras.Input((encoder.schema.num_outputs,), dtype=encoder.dtype)
        # Held through functions, so that Keras does not save these models too.
        self._predict_encoded = assemble(rest, matrix).predict
        self._functional = functools.cache(functools.partial(assemble, tuple(steps)))
        self.built = True

    def get_config(self) -> dict[str, Any]:
        steps = [keras.saving.serialize_keras_object(step) for step in self.steps]
        return {"steps": steps, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        steps = [keras.saving.deserialize_keras_object(step) for step in config["steps"]]
        return cls(steps, name=config["name"])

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

    def in_order(self, x: Any) -> Any:
        if isinstance(x, keras.utils.PyDataset):
            return InOrder(x, self)
        return x if columns.named_parts(x) is None else self.steps[0].as_model_input(x)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if columns.named_parts(x) is None:
            return super().predict(x, *args, **kwargs)
        encoded = self.steps[0].transform_table(x).values.astype(self.dtype)
        return self._predict_encoded(encoded, *args, **kwargs)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_h5(filepath)
        return super().save(filepath, *args, **kwargs)

    def export(self, *args: Any, **kwargs: Any) -> None:
        self._functional().export(*args, **kwargs)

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
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

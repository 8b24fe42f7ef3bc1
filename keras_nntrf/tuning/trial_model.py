"""The model that KerasTuner's stock tuners hold for a trial."""

from typing import Any

import keras

from keras_nntrf import backend
from keras_nntrf.by_name import ByName


@keras.saving.register_keras_serializable(package="keras_nntrf")
class TrialModel(ByName, keras.Model):
    """A pipeline whose shapes are known only after the trial.

    A stock tuner reloads a trial by building its model anew and applying the saved build config,
    so that config carries the whole pipeline.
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

    def get_build_config(self) -> dict[str, Any]:
        return {"pipeline": keras.saving.serialize_keras_object(self._adopted())}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.adopt(keras.saving.deserialize_keras_object(config["pipeline"]))

    @backend.without_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._adopted()(*args, **kwargs)

    def call(self, inputs: Any) -> Any:
        return self._adopted()(inputs)

    def in_order(self, x: Any) -> Any:
        return self._adopted().in_order(x)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._adopted().predict(*args, **kwargs)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        return self._adopted().export(*args, **kwargs)

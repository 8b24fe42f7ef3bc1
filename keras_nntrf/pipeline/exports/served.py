"""What an export computes: a pipeline's scores, and perhaps its answers to other questions."""

from typing import Any

import keras
import tensorflow as tf

from keras_nntrf.layers.frozen import FrozenLayer, holding_rows
from keras_nntrf.layers.voting import RowPredictor
from keras_nntrf.pipeline.questions import Questions
from keras_nntrf.pipeline.records.coverage import CoverageLayer, side_by_side

OUTPUTS = ("scores", "embedding", "novelty", "interval", "label_sets")


class Served:
    """A pipeline to export, with the outputs to include, such as predictions or the embedding."""

    def __init__(self, model: Questions, outputs: tuple[str, ...], coverage: float) -> None:
        self.model, self.outputs, self.coverage = model, outputs, coverage
        self._coverage_layer: CoverageLayer | None = None
        if "embedding" in self.outputs:
            self.model.require_reducer()
        if "novelty" in self.outputs:
            self.model.require_novelty()
        for question in {"interval", "label_sets"}.intersection(self.outputs):
            fit = model.require_coverage(question).fit_for(coverage)
            self._coverage_layer = CoverageLayer(name="keras_nntrf_coverage").install(fit)

    @property
    def covering_output(self) -> str | None:
        return next((name for name in self.outputs if name in ("interval", "label_sets")), None)

    @property
    def predicts(self) -> bool:
        return "scores" in self.outputs or self.covering_output is not None

    @property
    def steps(self) -> list[keras.Layer]:
        """The pipeline's layers that the exported outputs need. The others stay out of the file."""
        if self.predicts:
            return self.model.pipeline_steps()
        if "embedding" in self.outputs:
            return self.model.require_reducer()
        return self.model.pipeline_steps()[: self.model.require_novelty().position]

    def unrequested_holders_of_rows(self) -> list[str]:
        """Name an export's parts that hold training rows, unless the user chose a KNN or PNN."""
        every, is_automatic = self.model.pipeline_steps(), self.model.records().is_automatic
        holders = [type(step).__name__ for step in holding_rows(self.steps)]
        voters = [step for step in every if isinstance(step, RowPredictor)]
        if is_automatic is None:  # earlier files do not say, but `auto_pipeline` always used this
            is_automatic = any(getattr(step, "k", None) == "auto" for step in voters)
        if voters and not is_automatic and self.predicts:
            holders = []
        if "novelty" in self.outputs and holding_rows(every):
            holders.append("the centres behind `novelty`")
        return holders

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return self.model.as_functional().inputs

    @property
    def input_specs(self) -> Any:
        """The `tf.TensorSpec` of the exported model's input, or a dict of them by name."""
        given = self.model.as_functional().input
        return keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), given)

    @property
    def takes_text(self) -> bool:
        return any(given.dtype == "string" for given in self.inputs)

    @property
    def takes_64_bits(self) -> bool:
        return any(given.dtype.endswith("64") for given in self.inputs)

    @property
    def is_all_ours(self) -> bool:
        return all(isinstance(step, FrozenLayer) for step in self.steps)

    @property
    def has_named_outputs(self) -> bool:
        return self.outputs != ("scores",)

    def answers(self, x: Any, start: int = 0) -> Any:
        """Compute an export's outputs from `x`, the inputs of the pipeline step at `start`."""
        inputs = {start: x}  # of each step
        for position, step in list(enumerate(self.steps))[start:]:
            x = inputs[position + 1] = step(x)
        found = {"scores": x}
        if "embedding" in self.outputs:
            *before, reducer = self.model.require_reducer()
            is_step, position = reducer in self.steps, len(before)
            found["embedding"] = inputs[position + 1] if is_step else reducer(inputs[position])
        if "novelty" in self.outputs:
            novelty = self.model.require_novelty()
            found["novelty"] = novelty(inputs[novelty.position])[..., 0]
        if self._coverage_layer is not None:
            found[str(self.covering_output)] = self._covering(x, inputs)
        return {name: found[name] for name in self.outputs} if self.has_named_outputs else x

    def _covering(self, scores: Any, inputs: dict[int, Any]) -> Any:
        """Return conformal prediction sets as booleans, or intervals as lower then upper ends."""
        record, layer = self.model.require_coverage(str(self.covering_output)), self._coverage_layer
        assert layer is not None
        parts = [scores] if record.position is None else [scores, inputs[record.position]]
        found = layer(side_by_side(parts))
        return found if record.gives_intervals else found > 0

    def as_keras_model(self) -> keras.Model:
        model = self.model.as_functional()
        inputs = model.input
        # A new model, so that no record that was not asked for is among its weights.
        outputs = self.answers(inputs) if self.has_named_outputs else model.records().input
        model = keras.Model(inputs, outputs, dtype=model.dtype)
        # Keras's ONNX export refuses a model that was never called, as a loaded one is.
        keras.Model.__call__(model, inputs)
        return model

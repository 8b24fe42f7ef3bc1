"""Running a written export on probe rows, and comparing it with the model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nntrf import backend
from keras_nntrf.backend import text
from keras_nntrf.backend.warning import ignoring_library_warnings, quietly
from keras_nntrf.layers.voting import KNNLayer
from keras_nntrf.pipeline.exports.probes import NUM_PROBES, probe_inputs
from keras_nntrf.pipeline.exports.served import Served

Arrays = dict[str, np.ndarray]

_TOLERANCE = 0.005  # as a share of an output's range over the probes
_TOLERATED_ROWS = 0.05  # the share of the probes that may differ, since rounding can tip a vote
_JITTER, _NUM_JITTERS = 1e-3, 20  # as a share of the spread of a KNN's inputs


class Runner(NamedTuple):
    """An exported model, loaded for testing. `run` maps input arrays to outputs, both by name."""

    inputs: dict[str, tuple[Sequence[Any], Any]]  # the shape and type of each
    run: Callable[[Arrays], Arrays]


def _saved_model(path: Path) -> Runner:
    loaded = tf.saved_model.load(str(path))
    specs = loaded.signatures["serving_default"].structured_input_signature[1]
    if not all(isinstance(spec, tf.TensorSpec) for spec in specs.values()) or _is_sparse(specs):
        return Runner({}, lambda inputs: _by_name(loaded.serve(*inputs.values())))

    def run(inputs: Arrays) -> Arrays:
        tensors = {name: tf.constant(values, specs[name].dtype) for name, values in inputs.items()}
        return _by_name(loaded.signatures["serving_default"](**tensors))

    kinds = {name: (spec.shape, spec.dtype.as_numpy_dtype) for name, spec in specs.items()}
    return Runner(kinds, run)


def _is_sparse(specs: dict[str, tf.TensorSpec]) -> bool:
    """Tell whether a signature takes a sparse tensor, as its indices, values and shape."""
    return len(specs) == 3 and [spec.shape.rank for spec in specs.values()].count(1) == 2


def _onnx(path: Path) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    types = {"float": "float32", "double": "float64", "string": "object"}
    inputs = {
        given.name: (given.shape, types.get(kind := given.type[len("tensor(") : -1], kind))
        for given in session.get_inputs()
    }
    names = [output.name for output in session.get_outputs()]
    return Runner(inputs, lambda given: dict(zip(names, session.run(None, given), strict=True)))


def _litert(path: Path) -> Runner:
    with ignoring_library_warnings():  # TensorFlow calls this interpreter deprecated
        runner = tf.lite.Interpreter(model_content=path.read_bytes()).get_signature_runner()
    details = runner.get_input_details().items()
    inputs = {name: (d["shape_signature"], d["dtype"]) for name, d in details}
    return Runner(inputs, lambda given: runner(**given))


RUNNERS = {"tf_saved_model": _saved_model, "onnx": _onnx, "litert": _litert}


def _by_name(outputs: Any) -> Arrays:
    named = outputs if isinstance(outputs, dict) else {"scores": outputs}
    return {name: backend.to_numpy(values) for name, values in named.items()}


def require_match(served: Served, path: Path, format: str, options: list[str]) -> None:
    """Raise unless an exported file matches the model on test rows. The error names `options`."""
    probes, named = probe_inputs(served.model), ", ".join(f"`{name}`" for name in options)
    advice = "Export another format."
    if options:
        advice = f"Quantising ruins stored rows and means, for example. Export without {named}."
    try:
        found = _run(RUNNERS[format](path), probes)
    except Exception as error:
        raise ValueError(f"The exported file does not run, so it was not kept. {advice}") from error
    for name, variants in _expected(served, probes).items():
        own = next(iter(found.values())) if len(found) == 1 else found[name]
        is_encoded = served.model.pipeline_steps() == [served.model.encoder]
        count = _count_differing_rows(own, variants, is_encoded)
        if count > _TOLERATED_ROWS * NUM_PROBES:
            raise ValueError(
                f"The exported file does not match the model, so it was not kept: its output "
                f"{name!r} differs in {count} of {NUM_PROBES} probe rows. {advice}"
            )


def _count_differing_rows(found: np.ndarray, variants: list[np.ndarray], is_encoded: bool) -> int:
    """Count the rows where an export's output is outside the range of the model's own.

    `variants` are the model's outputs for jittered inputs, which can break a KNN's ties either way.
    An encoder's outputs have no common scale, so they get an absolute tolerance.
    """
    found = found.reshape(NUM_PROBES, -1).astype(np.float64)
    expected = np.reshape(variants, (len(variants), NUM_PROBES, -1))
    known = expected[np.isfinite(expected)]
    tolerance = 1e-3 if is_encoded or not known.size else _TOLERANCE * np.ptp(known) + 1e-6
    nearest = np.clip(found, expected.min(axis=0), expected.max(axis=0))
    is_close = np.isclose(found, nearest, rtol=1e-5, atol=tolerance)
    return int((~(is_close | (np.isnan(found) & np.isnan(expected[0])))).any(axis=1).sum())


def _run(runner: Runner, probes: Arrays) -> Arrays:
    """Run an exported model on test rows, matching its input names, types and batch size."""
    if not runner.inputs:
        return runner.run(probes)
    names = sorted(runner.inputs)
    own_names = names if set(names) <= probes.keys() else sorted(probes)
    size = next(iter(runner.inputs.values()))[0][0]
    size = int(size) if isinstance(size, int | np.integer) and size > 0 else NUM_PROBES
    parts = []
    for start in range(0, NUM_PROBES, size):
        rows = np.arange(start, start + size) % NUM_PROBES
        pairs = zip(names, own_names, strict=False)
        batch = {name: probes[own][rows].astype(runner.inputs[name][1]) for name, own in pairs}
        parts.append(runner.run(batch))
    return {name: np.concatenate([part[name] for part in parts])[:NUM_PROBES] for name in parts[0]}


def _expected(served: Served, probes: Arrays) -> dict[str, list[np.ndarray]]:
    """Compute the outputs that an export should give, with jittered variants for a KNN's ties."""
    model, steps = served.model, served.steps
    tensors = {name: text.to_tensor(v) if v.dtype == object else v for name, v in probes.items()}
    x = tensors if isinstance(served.input_specs, dict) else next(iter(tensors.values()))
    with quietly():  # probes have unseen values on purpose
        answers = {"embedding": model.embed, "novelty": model.novelty}
        answers["scores"] = lambda rows: model.through_steps(rows, len(steps))
        answers["label_sets"] = lambda rows: 1.0 * model.label_sets(rows, served.coverage)
        answers["interval"] = lambda rows: np.column_stack(model.interval(rows, served.coverage))
        expected = {name: [answers[name](x)] for name in served.outputs}
        if "scores" in expected and isinstance(steps[-1], KNNLayer):
            points = np.array(model.through_steps(x, len(steps) - 1), np.float64)
            spread = np.nan_to_num(np.nanstd(points, axis=0))
            noise = np.random.default_rng(0).normal(size=(_NUM_JITTERS, *points.shape))
            jittered = points + _JITTER * spread * noise
            expected["scores"] += list(backend.to_numpy(steps[-1](jittered)))
    return expected

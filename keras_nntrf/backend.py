"""Everything that depends on TensorFlow or JAX by name.

TensorFlow is imported only where it is already in use, so the JAX backend runs without it.
"""

import functools
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

Tensor = Any
Ops = Any  # `keras.ops`, or its stand-in from `ops_for`

_KEEPS_ENDLESS = (
    "(Parallel|Padded|Flat)?"
    "(Batch|Filter|Interleave|Map|Options|Prefetch|Repeat|Shuffle|Skip|Unbatch)Dataset"
)


def on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def _is_tf(value: Any, *type_names: str) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tuple(getattr(tf, name) for name in type_names))


class _TensorFlowProgram:
    """Traced once, even if several threads make the first call, and called with little overhead."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traced: Any = None
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        import tensorflow as tf

        flat = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(args)]
        with self._lock:
            if self._traced is None:
                self._traced = self._trace(keras.tree.map_structure(lambda _: 0, args), flat)
        return tf.nest.pack_sequence_as(self._outputs, self._traced(*flat))

    def _trace(self, inputs: Any, flat: list[Tensor]) -> Any:
        import tensorflow as tf

        def on_leaves(*leaves: Tensor) -> list[Tensor]:
            outputs = self._function(*tf.nest.pack_sequence_as(inputs, leaves))
            self._outputs = keras.tree.map_structure(lambda _: 0, outputs)
            return list(tf.nest.flatten(outputs))

        return tf.function(on_leaves, jit_compile=True, autograph=False).get_concrete_function(
            *flat
        )


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of nested tensors with XLA, for the shapes of its first call."""
    if on_tensorflow():
        return _TensorFlowProgram(function)
    if keras.backend.backend() != "jax":
        raise RuntimeError(
            "keras_nntrf trains on the TensorFlow and JAX backends, but Keras is using "
            f"{keras.backend.backend()!r}. Set KERAS_BACKEND before importing Keras."
        )
    import jax

    def at_full_precision(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args)

    return jax.jit(at_full_precision)


def without_autograph(function: Any) -> Any:
    """Keep TensorFlow from rewriting a function whose control flow is plain Python."""
    tf = sys.modules.get("tensorflow")
    return function if tf is None else tf.autograph.experimental.do_not_convert(function)


@functools.cache
def has_accelerator() -> bool:
    if on_tensorflow():
        import tensorflow as tf

        return bool(tf.config.get_visible_devices("GPU"))
    import jax

    return bool(jax.default_backend() != "cpu")


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def is_tensor(value: Any) -> bool:
    """Whether `value` can be computed on as it is."""
    return (
        isinstance(value, keras.KerasTensor)
        or keras.ops.is_tensor(value)
        or is_foreign_graph_tensor(value)
    )


def is_symbolic(value: Any) -> bool:
    """Whether `value` is being traced, so that it has no numbers to read."""
    if _is_tf(value, "Tensor"):
        return bool(sys.modules["tensorflow"].is_symbolic_tensor(value))
    jax = sys.modules.get("jax")
    return isinstance(value, keras.KerasTensor) or bool(jax and isinstance(value, jax.core.Tracer))


def to_text_tensor(values: np.ndarray) -> Tensor:
    import tensorflow as tf

    return tf.constant(values, tf.string)


def integers_as_text(values: Tensor) -> Tensor:
    import tensorflow as tf

    return tf.strings.as_string(values)


def widest_float() -> str:
    return "float64" if on_tensorflow() else "float32"


def to_tensor(values: np.ndarray) -> Tensor:
    """A float array as a tensor, in float64 if it is and the backend can."""
    return keras.ops.convert_to_tensor(values, widest_float() if values.itemsize == 8 else None)


def is_sparse(value: Any) -> bool:
    return _is_tf(value, "SparseTensor", "RaggedTensor")


def is_foreign_graph_tensor(value: Any) -> bool:
    """Whether `tf.data` is tracing `value` while Keras computes with another backend."""
    return not on_tensorflow() and _is_tf(value, "Tensor") and is_symbolic(value)


def ops_for(value: Any) -> Ops:
    """`keras.ops`, or TensorFlow's equivalents where Keras's own would fail on `value`."""
    return _tensorflow_ops() if is_foreign_graph_tensor(value) else keras.ops


@functools.cache
def _tensorflow_ops() -> Ops:
    import tensorflow as tf

    return types.SimpleNamespace(
        exp=tf.exp,
        log=tf.math.log,
        softmax=tf.nn.softmax,
        cast=tf.cast,
        equal=tf.equal,
        map=tf.map_fn,
        maximum=tf.maximum,
        minimum=tf.minimum,
        sum=tf.reduce_sum,
        take=tf.gather,
        top_k=tf.math.top_k,
        transpose=tf.transpose,
        zeros=tf.zeros,
        concatenate=tf.concat,
        convert_to_tensor=tf.convert_to_tensor,
        expand_dims=tf.expand_dims,
        isnan=tf.math.is_nan,
        matmul=tf.matmul,
        reshape=tf.reshape,
        shape=lambda x: tuple(tf.unstack(tf.shape(x))),
        sigmoid=tf.sigmoid,
        stack=tf.stack,
        where=tf.where,
    )


def holds_nan(variable: keras.Variable) -> bool | None:
    """Whether a weight is NaN now; None while a trace hides its value."""
    value = variable.value
    if not on_tensorflow():
        import jax

        return None if isinstance(value, jax.core.Tracer) else bool(np.isnan(value).any())
    import tensorflow as tf

    if not isinstance(value, tf.Variable):
        return None
    with tf.init_scope():
        return bool(np.isnan(value.numpy()).any())


def refuse_nan(variable: keras.Variable, x: Tensor, message: str) -> None:
    """Raise if `variable` is NaN when `x` is computed on or exported, but let shapes be inferred.

    Keras infers the shapes of a subclassed parent by tracing it before its weights are loaded.
    """
    if on_tensorflow():
        import tensorflow as tf

        if holds_nan(variable):
            # Shape inference runs in a stateless scope, where an assignment is only recorded.
            with tf.init_scope():
                variable.assign(variable.value.numpy())
            if isinstance(variable.value, tf.Variable):
                raise ValueError(message)
        return
    import jax

    def fail() -> None:
        raise ValueError(message)

    state = holds_nan(variable)
    if state is False:
        return
    if state and not isinstance(x, jax.core.Tracer):
        fail()
    is_nan = jax.numpy.isnan(variable.value).any()
    jax.lax.cond(is_nan, lambda: jax.debug.callback(fail), lambda: None)


def is_dataset(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.data.Dataset)


def _repeats_forever(dataset: Any) -> bool:
    """Whether an endless `repeat()` hides behind steps such as `filter`, which lose the length."""
    import tensorflow as tf

    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
        )
    except tf.errors.OpError:  # not every source can be written as a graph
        return False
    nodes = {node.name: node for node in tf.compat.v1.GraphDef.FromString(serialized.numpy()).node}
    node = next(node for node in nodes.values() if node.op == "_Retval")
    while re.match(_KEEPS_ENDLESS, (node := nodes[node.input[0].split(":")[0]]).op):
        if (
            node.op == "RepeatDataset"
            and tf.make_ndarray(nodes[node.input[1]].attr["value"].tensor) < 0
        ):
            return True
    return False


def dataset_length(dataset: Any) -> float | None:
    """The number of elements: infinite if endless, None if unknown."""
    import tensorflow as tf

    length = int(dataset.cardinality())
    if length == tf.data.UNKNOWN_CARDINALITY and _repeats_forever(dataset):
        return np.inf
    special = {tf.data.INFINITE_CARDINALITY: np.inf, tf.data.UNKNOWN_CARDINALITY: None}
    return special.get(length, length)


def yields_single_rows(dataset: Any) -> bool:
    spec = dataset.element_spec
    features = spec[0] if isinstance(spec, tuple) else spec
    if isinstance(features, dict):
        return any(column.shape.rank == 0 for column in keras.tree.flatten(features))
    return getattr(getattr(features, "shape", None), "rank", None) == 1


def dataset_batches(dataset: Any, steps: int | None, regroup: int | None) -> Iterator[Any]:
    """The first `steps` elements, `regroup` at a time if given."""
    if steps is not None:
        dataset = dataset.take(steps)
    return iter(dataset.batch(regroup) if regroup else dataset)

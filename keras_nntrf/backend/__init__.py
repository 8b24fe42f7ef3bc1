"""Helpers to inspect, convert and compute on the tensors of TensorFlow, JAX and PyTorch.

The layers write their arithmetic once, against an `ops` argument. That is `keras.ops` in a model,
and a stand-in with the same names on NumPy arrays or inside `tf.data`. TensorFlow is imported only
where it is already in use, so the other backends run without it.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import scipy.special

from keras_nntrf.backend.sparse import Standardized

Tensor = Any
Ops = Any  # `keras.ops`, `NUMPY` or `tensorflow_ops()`

# The relative rounding error and the largest value of each half-precision type.
HALF_FLOATS = {"float16": (2.0**-11, 65_504.0), "bfloat16": (2.0**-8, 3e38)}


def _top_k(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    if k == 1:
        indices = values.argmax(axis=-1, keepdims=True)
    else:
        indices = np.argsort(-values, axis=-1, kind="stable")[..., :k]
    return np.take_along_axis(values, indices, axis=-1), indices


_SAME_IN_BOTH = (
    "abs cos equal exp expand_dims floor matmul maximum minimum pad reshape round sin sqrt square "
    "transpose where"
)
_SAME_IN_NUMPY = f"{_SAME_IN_BOTH} arange clip concatenate isnan log min shape split sum take"
_SAME_IN_TENSORFLOW = f"{_SAME_IN_BOTH} cast convert_to_tensor sigmoid"

NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    cast=np.asarray,
    convert_to_tensor=np.asarray,
    map=lambda function, parts: np.stack([function(part) for part in parts]),
    sigmoid=scipy.special.expit,
    softmax=functools.partial(scipy.special.softmax, axis=-1),
    top_k=_top_k,
)


@functools.cache
def tensorflow_ops() -> Ops:
    import tensorflow as tf

    return types.SimpleNamespace(
        **{name: getattr(tf, name) for name in _SAME_IN_TENSORFLOW.split()},
        arange=tf.range,
        clip=tf.clip_by_value,
        concatenate=tf.concat,
        isnan=tf.math.is_nan,
        log=tf.math.log,
        map=functools.partial(tf.map_fn, fn_output_signature=tf.float32),
        min=tf.reduce_min,
        shape=lambda x: tuple(tf.unstack(tf.shape(x))),
        split=lambda x, ends, axis: tf.split(x, [*np.diff([0, *ends]).tolist(), -1], axis),
        softmax=tf.nn.softmax,
        sum=tf.reduce_sum,
        take=tf.gather,
        top_k=tf.math.top_k,
    )


@functools.cache
def _torch_onnx_ops() -> Ops:
    """Return `keras.ops` with a `take` and a `top_k` that PyTorch can export to ONNX."""

    def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]

    own = {"take": take, "top_k": sys.modules["torch"].topk}
    return types.SimpleNamespace(**vars(keras.ops) | own)


def require_supported() -> None:
    if keras.backend.backend() not in ("tensorflow", "jax", "torch"):
        raise RuntimeError(
            "keras_nntrf runs on the TensorFlow, JAX and PyTorch backends, but Keras is using "
            f"{keras.backend.backend()!r}. Set KERAS_BACKEND before importing Keras."
        )


def on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def on_jax() -> bool:
    return bool(keras.backend.backend() == "jax")


def on_torch() -> bool:
    return bool(keras.backend.backend() == "torch")


def is_torch_tensor(value: Any) -> bool:
    """Tell whether `value` is a PyTorch tensor, whichever backend Keras is using."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_tf(value: Any, *type_names: str) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tuple(getattr(tf, name) for name in type_names))


def without_autograph(function: Any) -> Any:
    """Keep TensorFlow from rewriting a function whose control flow is plain Python."""
    tf = sys.modules.get("tensorflow")
    return function if tf is None else tf.autograph.experimental.do_not_convert(function)


@functools.cache
def has_accelerator() -> bool:
    if on_tensorflow():
        import tensorflow as tf

        return bool(tf.config.get_visible_devices("GPU"))
    if on_torch():
        return False  # the package's own engines and products need nothing special there
    import jax

    return bool(jax.default_backend() != "cpu")


def matmul(ops: Ops, a: Tensor, b: Tensor) -> Tensor:
    """Multiply matrices in full float32, where a GPU would by default keep only three digits."""
    if isinstance(a, Standardized):
        return a @ b
    # What JAX traces on a processor may be exported to a GPU.
    if ops is NUMPY or not (has_accelerator() or (on_jax() and ops is keras.ops)):
        return ops.matmul(a, b)
    if on_tensorflow() or is_foreign_graph_tensor(a):
        # TensorFlow has only a global switch, which is the user's to set.
        if not sys.modules["tensorflow"].config.experimental.tensor_float_32_execution_enabled():
            return ops.matmul(a, b)
        return ops.cast(ops.matmul(ops.cast(a, "float64"), ops.cast(b, "float64")), a.dtype)
    import jax

    with jax.default_matmul_precision("highest"):
        return ops.matmul(a, b)


def is_tensor(value: Any) -> bool:
    """Tell whether `value` is a tensor of Keras or its backend, or one that `tf.data` traces."""
    is_of_keras = isinstance(value, keras.KerasTensor) or keras.ops.is_tensor(value)
    return is_of_keras or is_foreign_graph_tensor(value)


def is_symbolic(value: Any) -> bool:
    """Tell whether `value` is being traced, and so has no numbers to read."""
    if _is_tf(value, "SparseTensor"):
        value = value.values
    if _is_tf(value, "Tensor"):
        return bool(sys.modules["tensorflow"].is_symbolic_tensor(value))
    jax = sys.modules.get("jax")
    return isinstance(value, keras.KerasTensor) or bool(jax and isinstance(value, jax.core.Tracer))


def is_traced_by_torch(value: Any) -> bool:
    """Tell whether PyTorch is recording the operations on `value`, to export or compile them."""
    if not is_torch_tensor(value):
        return False
    torch = sys.modules["torch"]
    return bool(torch.jit.is_tracing() or torch.compiler.is_compiling())


def needs_graph(value: Any) -> bool:
    """Tell whether `value` is traced or tracked by autograd, so NumPy must not compute on it."""
    is_tracked = is_torch_tensor(value) and (value.requires_grad or value.is_meta)
    return is_tracked or is_symbolic(value) or is_traced_by_torch(value)


def dtype_of(value: Tensor) -> str:
    return str(keras.backend.standardize_dtype(value.dtype))


def plain_variable_names() -> contextlib.AbstractContextManager[Any]:
    """Return a scope in which TensorFlow names variables without their layer's unique name.

    It keeps 30 kB for every name that it has ever seen, so many fits would fill the memory.
    """
    if not on_tensorflow():
        return contextlib.nullcontext()

    def create(make: Any, name: str, **settings: Any) -> Any:
        return make(name=f"{name}/", **settings)  # the slash makes the name absolute

    return sys.modules["tensorflow"].variable_creator_scope(create)


def ignoring_autocast(value: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a scope that turns off PyTorch's autocast on the device of `value`."""
    torch = sys.modules.get("torch")
    if torch is None or not is_torch_tensor(value) or value.is_meta:
        return contextlib.nullcontext()
    return torch.autocast(value.device.type, enabled=False)


@contextlib.contextmanager
def with_gradients() -> Iterator[None]:
    """Let PyTorch train inside the block, even under `no_grad`, inference mode or autocast."""
    if not on_torch():
        yield
        return
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad(), ignoring_autocast(keras.ops.zeros(())):
        yield


def on_device_of(variable: keras.Variable, value: Tensor) -> Tensor:
    return value.to(variable.value.device) if on_torch() and is_torch_tensor(value) else value


def on_device_with(tensor: Tensor, values: np.ndarray) -> Tensor:
    found = to_tensor(values)
    return found.to(tensor.device) if is_torch_tensor(tensor) else found


def widest_float() -> str:
    return "float64" if on_tensorflow() else "float32"


def to_tensor(values: np.ndarray) -> Tensor:
    """Convert a float array to a tensor, keeping float64 if the backend supports it."""
    dtype = widest_float() if values.itemsize == 8 else values.dtype.name
    return keras.ops.convert_to_tensor(values.astype(dtype, copy=False), dtype)


def to_numpy(value: Any) -> np.ndarray:
    """Convert a tensor of any backend, on any device, to a NumPy array."""
    if not is_torch_tensor(value):
        return np.asarray(value.numpy() if _is_tf(value, "Tensor") else value)
    value = value.detach().cpu()
    return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()


def is_ragged(value: Any) -> bool:
    return _is_tf(value, "RaggedTensor")


def is_foreign_graph_tensor(value: Any) -> bool:
    """Tell whether `tf.data` is tracing `value` while Keras computes with another backend."""
    return not on_tensorflow() and _is_tf(value, "Tensor", "SparseTensor") and is_symbolic(value)


def ops_for(value: Any) -> Ops:
    """Return `keras.ops`, or a stand-in if `value` is a NumPy array or is traced outside Keras."""
    if isinstance(value, np.ndarray):
        return NUMPY
    if is_traced_by_torch(value) and sys.modules["torch"].onnx.is_in_onnx_export():
        return _torch_onnx_ops()
    return tensorflow_ops() if is_foreign_graph_tensor(value) else keras.ops


def value_now(variable: keras.Variable) -> np.ndarray | None:
    """Return a Keras variable's value as a NumPy array, or None while tracing hides it."""
    value = variable.value
    if not on_tensorflow():
        is_hidden = is_symbolic(value) or (on_torch() and value.is_meta)
        return None if is_hidden else to_numpy(value)
    import tensorflow as tf

    if not isinstance(value, tf.Variable):
        return None
    with tf.init_scope():
        return value.numpy()


def holds_nan(variable: keras.Variable) -> bool | None:
    """Tell whether a weight contains NaN, or return None while tracing hides its value."""
    value = value_now(variable)
    return None if value is None else bool(np.isnan(value).any())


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
    if on_torch():
        # Shape inference runs on PyTorch's meta device.
        if holds_nan(variable) and not x.is_meta:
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

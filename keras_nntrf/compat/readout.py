"""Support for files of format 4, whose predictor reads a stack's prediction from the embedding."""

from collections.abc import Mapping

from keras_nntrf import backend
from keras_nntrf.backend import Tensor


def with_readout(weights: Mapping[str, Tensor], own: Tensor, x: Tensor, task: str) -> Tensor:
    """Blend a predictor's `own` predictions with an older file's linear model of `x`, if any."""
    if "readout_kernel" not in weights:
        return own
    ops, limits, share = backend.ops_for(x), weights["readout_limits"], weights["readout_share"]
    x = ops.cast(x, backend.dtype_of(own))
    found = backend.matmul(ops, x, weights["readout_kernel"]) + weights["readout_bias"]
    found = ops.minimum(ops.maximum(found, limits[0]), limits[1])
    if task == "classification":
        found = found / ops.sum(found, axis=1, keepdims=True)
    return share * found + (1 - share) * own

"""Compiled CPU code for a network's loss and its gradient, a block of rows at a time.

A block is laid out as (units, rows). So every loop runs along the rows and is vectorised, and the
block stays in the cache from the first layer to the last gradient. Shapes are ordinary arguments,
so one compilation serves every network.

Numba's cache misses changes in other files, so this one imports no code or constant that it runs.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy import float32, int32

from keras_nntrf.backend.compiling import compiled, inner

LOSSES = ("logistic", "softmax", "squared")
_LOGISTIC, _SOFTMAX = LOSSES.index("logistic"), LOSSES.index("softmax")

# What the compiled code knows of a layer.
LAYER = np.dtype(
    [
        ("start", int),  # the offset of its parameters: a row per unit, with the bias last
        ("units", int),
        ("width", int),  # the length of such a row
        ("top", int),  # its first row among the activations of all layers
        ("is_sigmoid", int),
        ("uses_blas", int),  # whether BLAS computes its products, and not the loops below
    ]
)

# Sums may be reordered and fused, but NaN and infinity keep their meaning.
_FAST = {"contract", "reassoc", "nsz"}
_step = inner(fastmath=_FAST)

_ZERO, _ONE = float32(0), float32(1)
_GROUP = 8  # a constant, so that the compiler unrolls the loop over a group
_EXP_LIMIT = float32(30)  # beyond it, products would reach float32's slow denormal range
_LOG_2, _LOG2_E = float32(np.log(2)), float32(np.log2(np.e))
_EXP2_SERIES = tuple(float32(np.log(2) ** n / np.prod(range(1, n + 1))) for n in range(7))


@_step
def _exp(x: float32) -> float32:
    """Approximate exp(x) to 2e-6 for |x| up to 30, in a form that the compiler can vectorise."""
    x = -_EXP_LIMIT if x < -_EXP_LIMIT else x
    x = _EXP_LIMIT if x > _EXP_LIMIT else x
    power = x * _LOG2_E
    whole = np.rint(power)
    f = power - whole
    c0, c1, c2, c3, c4, c5, c6 = _EXP2_SERIES
    series = c0 + f * (c1 + f * (c2 + f * (c3 + f * (c4 + f * (c5 + f * c6)))))
    two_to_the_whole = int32((int32(whole) + 127) << 23).view(float32)
    return series * two_to_the_whole


@_step
def _log(x: float32) -> float32:
    """Approximate log(x) for x >= 1, from its binary exponent and a series for the mantissa."""
    bits = float32(x).view(int32)
    exponent = (bits >> 23) - 127
    mantissa = int32(bits - (exponent << 23)).view(float32)
    s = (mantissa - _ONE) / (mantissa + _ONE)
    t = s * s
    series = float32(2 / 7) + t * (float32(2 / 9) + t * float32(2 / 11))
    series = float32(2) + t * (float32(2 / 3) + t * (float32(2 / 5) + t * series))
    return float32(int32(exponent)) * _LOG_2 + s * series


@_step
def _squared_error(z: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float32:
    """Return the summed squared error, and overwrite `z`, `(units, rows)`, with its derivative."""
    total = _ZERO
    for unit in range(z.shape[0]):
        for row in range(z.shape[1]):
            error = z[unit, row] - y[unit, row]
            total += weights[row] * error * error
            z[unit, row] = weights[row] * (error + error)
    return total


@_step
def _logistic_loss(z: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float32:
    total = _ZERO
    for unit in range(z.shape[0]):
        for row in range(z.shape[1]):
            sign = _ONE - float32(2) * y[unit, row]
            margin = sign * z[unit, row]  # positive if the prediction is wrong
            odds = _exp(-abs(margin))
            total += weights[row] * (_log(_ONE + odds) + (_ZERO if margin < _ZERO else margin))
            wrong = (odds if margin < _ZERO else _ONE) / (_ONE + odds)
            z[unit, row] = sign * weights[row] * wrong
    return total


@_step
def _softmax_loss(z: np.ndarray, y: np.ndarray, weights: np.ndarray, spare: np.ndarray) -> float32:
    """Return the summed log loss of class indices `y`, and overwrite `z` with its derivative."""
    num_classes, num_rows = z.shape
    largest, sums, margins = spare[0], spare[1], spare[2]
    for row in range(num_rows):
        largest[row], sums[row], margins[row] = z[0, row], _ZERO, _ZERO
    for unit in range(num_classes):
        for row in range(num_rows):
            largest[row] = z[unit, row] if z[unit, row] > largest[row] else largest[row]
    for unit in range(num_classes):
        for row in range(num_rows):
            below = largest[row] - z[unit, row]
            margins[row] += below if y[0, row] == float32(unit) else _ZERO
            z[unit, row] = odds = _exp(-below)
            sums[row] += odds
    total = _ZERO
    for row in range(num_rows):
        total += weights[row] * (_log(sums[row]) + margins[row])
        sums[row] = weights[row] / sums[row]
    for unit in range(num_classes):
        for row in range(num_rows):
            weight = weights[row]
            z[unit, row] = z[unit, row] * sums[row] - (
                weight if y[0, row] == float32(unit) else _ZERO
            )
    return total


@_step
def _apply_sigmoid(z: np.ndarray) -> None:
    for unit in range(z.shape[0]):
        for row in range(z.shape[1]):
            z[unit, row] = _ONE / (_ONE + _exp(-z[unit, row]))


@_step
def _times_sigmoid_slope(delta: np.ndarray, hidden: np.ndarray) -> None:
    for unit in range(delta.shape[0]):
        for row in range(delta.shape[1]):
            delta[unit, row] *= hidden[unit, row] * (_ONE - hidden[unit, row])


@_step
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for unit in range(source.shape[0]):
        for row in range(source.shape[1]):
            target[unit, row] = source[unit, row]


@_step
def _kernel(point: np.ndarray, layer: np.record) -> np.ndarray:
    end = layer.start + layer.units * layer.width
    return point[layer.start : end].reshape(layer.units, layer.width)


@_step
def _multiply(kernel: np.ndarray, inputs: np.ndarray, result: np.ndarray) -> None:
    """Set `result = kernel @ inputs`, taking inputs in groups to save writes to `result`.

    Callers pass `kernel[::1]`, which has the same type when transposed, so this compiles once.
    """
    width, num_rows = inputs.shape
    num_groups = width // _GROUP
    for unit in range(len(result)):
        for row in range(num_rows):
            result[unit, row] = _ZERO
        for column in range(num_groups * _GROUP, width):
            weight = kernel[unit, column]
            for row in range(num_rows):
                result[unit, row] += weight * inputs[column, row]
    for group in range(num_groups):
        first = group * _GROUP
        for unit in range(len(result)):
            for row in range(num_rows):
                total = result[unit, row]
                for i in range(_GROUP):
                    total += kernel[unit, first + i] * inputs[first + i, row]
                result[unit, row] = total


@_step
def _add_gradient(delta: np.ndarray, inputs: np.ndarray, gradient: np.ndarray) -> None:
    """Add `delta @ inputs.T` to `gradient`, for two units and four inputs at a time.

    Their eight sums stay in registers. At an edge the last unit or input is repeated and ignored.
    """
    units, width = len(delta), len(inputs)
    for first in range(0, width, 4):
        second, third = min(first + 1, width - 1), min(first + 2, width - 1)
        fourth = min(first + 3, width - 1)
        for unit in range(0, units, 2):
            partner = min(unit + 1, units - 1)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = _ZERO
            for row in range(inputs.shape[1]):
                a, b = delta[unit, row], delta[partner, row]
                x0, x1 = inputs[first, row], inputs[second, row]
                x2, x3 = inputs[third, row], inputs[fourth, row]
                a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
                b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
            sums_a, sums_b = (a0, a1, a2, a3), (b0, b1, b2, b3)
            for i in range(min(4, width - first)):
                gradient[unit * width + first + i] += sums_a[i]
                if partner != unit:
                    gradient[partner * width + first + i] += sums_b[i]


@_step
def _add_gradient_by_blas(
    delta: np.ndarray, inputs: np.ndarray, gradient: np.ndarray, spare: np.ndarray
) -> None:
    """Add `delta @ inputs.T` to `gradient` with BLAS, in parts that fit in `spare`."""
    units, width = len(delta), len(inputs)
    step = len(spare) // units
    for first in range(0, width, step):
        count = min(step, width - first)
        product = spare[: units * count].reshape(units, count)
        np.dot(delta, inputs[first : first + count].T, product)
        for unit in range(units):
            part = gradient[unit * width + first :]
            for i in range(count):
                part[i] += product[unit, i]


class Job(NamedTuple):
    """A network's layers, rows and buffers for Numba. Each block of `x` ends in a row of ones."""

    x: np.ndarray  # (blocks, columns + 1, rows)
    y: np.ndarray  # (blocks, targets, rows)
    row_weights: np.ndarray  # (blocks, rows)
    layers: np.ndarray  # of LAYER
    loss: int  # an index into LOSSES
    activations: np.ndarray  # of all layers for one block, with a row of ones below each layer's
    deltas: np.ndarray  # the loss's derivatives with respect to those layers' sums
    spare: np.ndarray
    # With sparse rows, `x` holds the first layer's pre-activations and receives its deltas.
    has_first_sums: bool


_BLOCKS, _MATRIX = numba.float32[:, :, ::1], numba.float32[:, ::1]
_JOB_FIELDS = _BLOCKS, _BLOCKS, _MATRIX, numba.from_dtype(LAYER)[::1], numba.int64
JOB = numba.types.NamedTuple(
    [*_JOB_FIELDS, _MATRIX, _MATRIX, numba.float32[::1], numba.boolean], Job
)
EVALUATE = numba.void(JOB, _MATRIX, numba.float64[:, ::1])


@compiled(EVALUATE, fastmath=_FAST)
def evaluate(job: Job, points: np.ndarray, totals: np.ndarray) -> None:
    """Add a network's loss and then its gradient to `totals`, per weight vector in `points`."""
    layers, activations = job.layers, job.activations
    for block in range(len(job.x)):
        x, y, row_weights = job.x[block], job.y[block], job.row_weights[block]
        for run in range(len(points)):
            inputs = x
            for layer in layers:
                kernel = _kernel(points[run], layer)
                z = activations[layer.top : layer.top + layer.units]
                if job.has_first_sums and layer.top == 0:
                    _copy(x, z)
                elif layer.uses_blas:
                    np.dot(kernel, inputs, z)
                else:
                    _multiply(kernel[::1], inputs, z)
                if layer.is_sigmoid:
                    _apply_sigmoid(z)
                inputs = activations[layer.top : layer.top + layer.units + 1]

            if job.loss == _SOFTMAX:
                totals[run, 0] += _softmax_loss(z, y, row_weights, job.deltas)
            elif job.loss == _LOGISTIC:
                totals[run, 0] += _logistic_loss(z, y, row_weights)
            else:
                totals[run, 0] += _squared_error(z, y, row_weights)

            delta = z
            for index in range(len(layers) - 1, -1, -1):
                if job.has_first_sums and index == 0:
                    _copy(delta, x)
                    break
                layer = layers[index]
                kernel = _kernel(points[run], layer)
                inputs = activations[layer.top - layer.width : layer.top] if index else x
                gradient = totals[run, 1 + layer.start :]
                if layer.uses_blas:
                    _add_gradient_by_blas(delta, inputs, gradient, job.spare)
                else:
                    _add_gradient(delta, inputs, gradient)
                if index:
                    earlier = job.deltas[layer.top - layer.width : layer.top]
                    if layer.uses_blas:
                        np.dot(kernel.T, delta, earlier)
                    else:
                        _multiply(kernel.T[::1], delta, earlier)
                    delta = earlier[:-1]  # the row of ones has no inputs
                    if layers[index - 1].is_sigmoid:
                        _times_sigmoid_slope(delta, inputs)


@compiled((numba.types.Array(numba.float32, 2, "C", readonly=True), _MATRIX, _BLOCKS))
def standardize_into_blocks(rows: np.ndarray, terms: np.ndarray, blocks: np.ndarray) -> None:
    """Standardise `rows` into padded `blocks`, by each column's centre, factor, shift and fill."""
    block_size = blocks.shape[2]
    for block in range(len(blocks)):
        part = rows[block * block_size : (block + 1) * block_size]
        for column in range(rows.shape[1]):
            center, factor = terms[column, 0], terms[column, 1]
            shift, fill = terms[column, 2], terms[column, 3]
            for row in range(len(part)):
                value = part[row, column]
                is_missing = value != value
                standardized = (value - center) * factor + shift
                blocks[block, column, row] = fill if is_missing else standardized
            for row in range(len(part), block_size):
                blocks[block, column, row] = _ZERO

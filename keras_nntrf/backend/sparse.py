"""Operations on SciPy's sparse matrices and the backends' sparse tensors."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import scipy.sparse


def _is_tensorflows(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.SparseTensor)


def _is_jaxs(value: Any) -> bool:
    module = sys.modules.get("jax.experimental.sparse")
    return module is not None and isinstance(value, module.BCOO)


def is_torchs(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.layout != torch.strided


def is_sparse(value: Any) -> bool:
    if isinstance(value, keras.KerasTensor):
        return bool(value.sparse)
    return (
        scipy.sparse.issparse(value)
        or _is_tensorflows(value)
        or _is_jaxs(value)
        or is_torchs(value)
    )


def to_csr(value: Any) -> scipy.sparse.csr_array:
    """Convert to a float CSR matrix in canonical format, which may share the caller's memory."""
    if _is_tensorflows(value) or _is_jaxs(value):
        data = np.asarray(value.data if _is_jaxs(value) else value.values)
        value = scipy.sparse.coo_array(
            (data, tuple(np.asarray(value.indices).T)), tuple(value.shape)
        )
    if is_torchs(value):
        entries = value.detach().cpu().to_sparse_coo().coalesce()
        value = scipy.sparse.coo_array(
            (entries.values().numpy(), tuple(entries.indices().numpy())), tuple(value.shape)
        )
    if value.ndim == 1:  # a single row
        value = value.reshape(1, -1)
    if value.ndim != 2 or value.dtype.kind not in "biuf":
        raise ValueError(
            "A sparse `x` must be a matrix of real numbers. "
            f"Received shape {value.shape} and type {value.dtype}."
        )
    matrix = scipy.sparse.csr_array(value)
    if matrix.dtype not in (np.float32, np.float64):
        matrix = matrix.astype(np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def with_data(matrix: scipy.sparse.csr_array, data: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def to_tensorflow(matrix: scipy.sparse.csr_array) -> Any:
    entries = matrix.tocoo()
    indices = np.column_stack([entries.row, entries.col]).astype(np.int64)
    return sys.modules["tensorflow"].SparseTensor(indices, entries.data, matrix.shape)


def as_matrix(tensor: Any) -> Any:
    """Return a sparse tensor as a matrix, adding a row axis to a 1-D TensorFlow one."""
    if len(tensor.shape) == 1 and _is_tensorflows(tensor):
        return sys.modules["tensorflow"].sparse.expand_dims(tensor, 0)
    if len(tensor.shape) != 2:
        raise ValueError(f"A sparse input must be a matrix. Received shape {tuple(tensor.shape)}.")
    return tensor


def map_entries(matrix: Any, function: Callable[[Any, Any], Any]) -> Any:
    """Return `matrix` with its stored values replaced by `function(values, column_indices)`."""
    if scipy.sparse.issparse(matrix):
        return with_data(matrix, function(matrix.data, matrix.indices))
    if _is_jaxs(matrix):
        data = function(matrix.data, matrix.indices[:, 1])
        return type(matrix)((data, matrix.indices), shape=matrix.shape)
    return matrix.with_values(function(matrix.values, matrix.indices[:, 1]))


def fill_missing(ops: Any, matrix: Any, fill: Any) -> Any:
    """Return `matrix` with each NaN replaced by its column's value in `fill`, `(columns,)`."""
    if scipy.sparse.issparse(matrix):
        is_missing = np.isnan(matrix.data)
        if not is_missing.any():
            return matrix
        return with_data(matrix, np.where(is_missing, fill[matrix.indices], matrix.data))

    def filled(data: Any, columns: Any) -> Any:
        data = ops.cast(data, fill.dtype)
        return ops.where(ops.isnan(data), ops.take(fill, columns), data)

    return map_entries(matrix, filled)


def clipped(ops: Any, matrix: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """Clip a sparse matrix by column. Return the result as a sparse part plus one dense row."""
    offset = ops.minimum(ops.maximum(0 * low, low), high)  # what becomes of a zero

    def within(data: Any, columns: Any) -> Any:
        lows, highs, offsets = (ops.take(values, columns) for values in (low, high, offset))
        return ops.minimum(ops.maximum(data, lows), highs) - offsets

    return map_entries(matrix, within), offset


def _product(matrix: Any, dense: Any) -> Any:
    if _is_tensorflows(matrix):
        return sys.modules["tensorflow"].sparse.sparse_dense_matmul(matrix, dense)
    return matrix @ dense


def row_sums(matrix: Any, per_column: Any) -> Any:
    """Sum a sparse matrix's rows, `(rows, 1)`. `per_column` only gives the width and dtype."""
    return _product(matrix, 1 + 0 * per_column[:, None])


@dataclasses.dataclass(frozen=True)
class Standardized:
    """A lazy `(matrix - center) * factor` for use in products, which keeps the matrix sparse."""

    matrix: Any
    center: Any
    factor: Any
    __array_ufunc__ = None  # so that NumPy leaves `array @ self` to `__rmatmul__`

    def __matmul__(self, kernel: Any) -> Any:
        scaled = kernel * self.factor[:, None]
        return _product(self.matrix, scaled) - self.center[None] @ scaled

    def recentered(self) -> "Standardized":
        """Subtract `center` now from the sparse matrix's fully stored columns, for precision."""
        matrix = self.matrix
        is_full = np.bincount(matrix.indices, minlength=matrix.shape[1]) == matrix.shape[0]
        if not is_full.any():
            return self
        centered = with_data(matrix, matrix.data - (self.center * is_full)[matrix.indices])
        return Standardized(centered, self.center * ~is_full, self.factor)

    def squared_lengths(self) -> Any:
        """Return the squared Euclidean norm of each standardised row, `(rows, 1)`."""
        factors = (self.factor * self.factor)[:, None]
        squares = _product(map_entries(self.matrix, lambda values, _: values * values), factors)
        mixed = _product(self.matrix, self.center[:, None] * factors)
        return squares - 2 * mixed + (self.center * self.center)[None] @ factors

    def __rmatmul__(self, rows: np.ndarray) -> np.ndarray:
        return (rows @ self.matrix - np.outer(rows.sum(axis=1), self.center)) * self.factor


def weighted_sums(ops: Any, function: Callable[[Any, Any], Any], x: Any, kernel: Any) -> Any:
    """Compute `function(values, columns) @ kernel` over all cells of a sparse `x`, zeros too."""
    of_zeros = function(0 * kernel[:, 0], ops.arange(kernel.shape[0]))

    def beyond_a_zero(values: Any, columns: Any) -> Any:
        return function(values, columns) - ops.take(of_zeros, columns)

    return _product(map_entries(x, beyond_a_zero), kernel) + of_zeros[None] @ kernel

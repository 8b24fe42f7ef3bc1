"""Gradient-boosted trees as arrays, which plain tensor operations can follow.

All trees have the same number of nodes, and a leaf leads to itself. So every row takes the same
number of steps in every tree, and no step needs a branch.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.chunking import row_chunks
from keras_nntrf.data.columns import FLOAT32_MAX

_HIGHEST_THRESHOLD = 3e38  # only a missing value lies above it
NODES_PER_CHUNK = 2**16  # rows times trees, so that a step stays in the processor's cache
ROWS_PER_CHUNK = 512
_MISSING_GOES_LEFT = 2  # a bit of LightGBM's `decision_type`


def depth_for(num_leaves: int) -> int:
    """Return a tree's depth limit: balanced up to 64 leaves, and 5 deeper for longer rules."""
    balanced = (num_leaves - 1).bit_length()
    return balanced if num_leaves <= 64 else balanced + 5


class Trees(NamedTuple):
    """Boosted trees as arrays or tensors. All fields but `fills` are `(outputs, rounds, nodes)`.

    A row is followed as two copies side by side. Its missing values are very low in the first, and
    very high in the second, so a split sends them left or right by the copy that it reads.
    """

    fills: Tensor  # what stands for a missing value in the two copies
    features: Tensor  # the column that a node reads in the two copies
    thresholds: Tensor  # a row goes left up to this value
    children: Tensor  # with a last axis of left and right, as places among all nodes
    values: Tensor

    @classmethod
    def empty(cls, shape: tuple[int, int, int], fills: np.ndarray) -> "Trees":
        """Make trees that predict 0, for a `shape` of `(outputs, rounds, leaves)`.

        `fills` is NaN for a column whose missing values the trees will learn about.
        """
        nodes = *shape[:2], 2 * shape[2] - 1
        extremes = np.array([[-FLOAT32_MAX], [FLOAT32_MAX]])
        return cls(
            np.where(np.isnan(fills), extremes, fills),
            np.zeros(nodes, int),
            np.full(nodes, FLOAT32_MAX, np.float32),
            np.arange(np.prod(nodes)).reshape(*nodes, 1).repeat(2, axis=-1),
            np.zeros(nodes),
        )

    def copy_in(self, place: tuple[int, int], tree: Any, values: np.ndarray) -> None:
        """Copy a scikit-learn `tree_` and its node `values` into the arrays at (output, round)."""
        splits, root = np.flatnonzero(tree.children_left >= 0), self.children[place][0, 0]
        reads_high = tree.missing_go_to_left[splits] == 0
        self.values[place][: len(values)] = values
        self.features[place][splits] = tree.feature[splits] + self.fills.shape[1] * reads_high
        self.thresholds[place][splits] = _rounded_down(tree.threshold[splits])
        self.children[place][splits] = root + np.c_[tree.children_left, tree.children_right][splits]

    @classmethod
    def from_lightgbm(
        cls, models: Sequence[str], shape: tuple[int, int, int], fills: np.ndarray
    ) -> "Trees":
        """Parse LightGBM's `model_to_string` of one booster for all outputs, or of one for each."""
        trees = cls.empty(shape, fills)
        outputs_each = shape[0] // len(models)
        for first, model in enumerate(models):
            for number, text in enumerate(model.split("\nTree=")[1:]):
                round_, output = divmod(number, outputs_each)
                trees._fill((first + output, round_), dict(re.findall(r"(?m)^(\w+)=(.*)$", text)))
        return trees

    def _fill(self, tree: tuple[int, int], fields: dict[str, str]) -> None:
        """Copy a parsed LightGBM tree into the arrays. Its splits count from 0, leaves from -1."""

        def read(name: str, kind: type) -> np.ndarray:
            return np.array(fields[name].split(), kind)

        leaves = read("leaf_value", float)
        count, root = len(leaves) - 1, self.children[tree][0, 0]
        self.values[tree][count : 2 * count + 1] = leaves
        if not count:
            return
        self.values[tree][:count] = read("internal_value", float)
        reads_high = read("decision_type", int) & _MISSING_GOES_LEFT == 0
        self.features[tree][:count] = read("split_feature", int) + self.fills.shape[1] * reads_high
        self.thresholds[tree][:count] = _rounded_down(read("threshold", float))
        children = np.column_stack([read("left_child", int), read("right_child", int)])
        self.children[tree][:count] = root + np.where(children < 0, count - 1 - children, children)

    def flattened(self) -> "FlatTrees":
        ops = backend.ops_for(self.values)
        features, children = (
            ops.cast(ops.reshape(places, (-1,)), _index_type(ops))
            for places in (self.features, self.children)
        )
        thresholds, values = (ops.reshape(v, (-1,)) for v in (self.thresholds, self.values))
        return FlatTrees(
            self.fills, features, thresholds, children, values, tuple(map(int, self.values.shape))
        )


class FlatTrees(NamedTuple):
    """The arrays of `Trees` flattened to one node axis, for prediction."""

    fills: Tensor
    features: Tensor
    thresholds: Tensor
    children: Tensor
    values: Tensor
    shape: tuple[int, ...]

    def _walk(self, x: Tensor, trees: slice = slice(None)) -> Iterator[Tensor]:
        """Yield each row's node in each tree, `(rows, trees)`, at the roots and after each step."""
        ops, (num_outputs, num_rounds, num_nodes) = backend.ops_for(x), self.shape
        index = _index_type(ops)
        copies = [ops.where(ops.isnan(x), self.fills[side], x) for side in (0, 1)]
        cells = ops.reshape(ops.concatenate(copies, 1), (-1,))
        starts = ops.cast(ops.arange(ops.shape(x)[0]), index)[:, None] * (2 * x.shape[1])
        roots = num_nodes * np.arange(num_outputs * num_rounds, dtype=index)
        nodes = ops.convert_to_tensor(roots[None, trees])
        yield nodes
        for _ in range(depth_for((num_nodes + 1) // 2)):
            read = ops.take(cells, starts + ops.take(self.features, nodes))
            goes_right = ops.cast(read > ops.take(self.thresholds, nodes), index)
            nodes = ops.take(self.children, 2 * nodes + goes_right)
            yield nodes

    def _leaf_values(self, x: Tensor, trees: slice) -> Tensor:
        *_, leaves = self._walk(x, trees)
        return backend.ops_for(x).take(self.values, leaves)

    def predict(self, x: Tensor) -> Tensor:
        """Sum the leaf values of each output's trees, `(rows, outputs)`."""
        ops, blocks = backend.ops_for(x), [slice(None)]
        if ops is backend.NUMPY:  # a few trees at a time, whose nodes then stay in the cache
            blocks = list(row_chunks(self.shape[0] * self.shape[1], len(x) or 1, NODES_PER_CHUNK))
        values = ops.concatenate([self._leaf_values(x, trees) for trees in blocks], 1)
        return ops.sum(ops.reshape(values, (-1, *self.shape[:2])), axis=2)

    def contributions(self, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Attribute trees' outputs, weighted by `factors`, to input columns: `(rows, columns)`.

        A split's column gets the change in the mean value on the way to the next node (Saabas).
        """
        totals, starts = np.zeros(x.size), np.arange(len(x))[:, None] * x.shape[1]
        by_tree = factors.repeat(self.shape[1], axis=1)
        for before, after in itertools.pairwise(self._walk(x)):
            changes = (self.values[after] - self.values[before]) * by_tree
            cells = np.broadcast_to(starts + self.features[before] % x.shape[1], changes.shape)
            totals += np.bincount(cells.ravel(), changes.ravel(), x.size)
        return totals.reshape(x.shape)


def _index_type(ops: Ops) -> str:
    return "int64" if ops is backend.NUMPY else "int32"  # NumPy would convert any other


def _rounded_down(thresholds: np.ndarray) -> np.ndarray:
    """Round thresholds down to float32, so that every float32 value stays on its side."""
    thresholds = np.clip(thresholds, -_HIGHEST_THRESHOLD, _HIGHEST_THRESHOLD)
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)

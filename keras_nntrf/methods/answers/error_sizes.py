"""How large the error of a numeric prediction is likely to be, which sets an interval's width.

Small boosted trees learn the size of the held-out residuals from the prediction and the columns.
They cannot know of what the training rows lack: a blank in a complete column, a new category, or a
value beyond a column's range. The model does not know what such a value means for the target, so
the variance that the column usually explains is added to that of the error.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from sklearn.tree import ExtraTreeRegressor

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import map_rows
from keras_nntrf.data.columns import FLOAT32_MAX, OutputKind
from keras_nntrf.data.table import Table
from keras_nntrf.methods.answers.ranges import rounded_outwards
from keras_nntrf.methods.trees.arrays import ROWS_PER_CHUNK, Trees


@dataclasses.dataclass(frozen=True)
class SizeSettings:
    """The constants of the boosted trees that predict a regression's absolute error.

    Attributes:
        num_rounds, rate, depth: The number of trees, their learning rate, and their depth.
        rows_per_leaf: The fewest rows in a leaf. Anything that fewer rows have counts as unseen.
        rows_per_tree, columns_per_split: The sizes of the random samples that keep them quick.
        largest_ratio: A residual counts as at most this many times its expected size.
        linear_up_to: Beyond this many deviations of the predictions, a far value's effect grows
            only by its logarithm, since few relations stay linear that far.
    """

    num_rounds: int = 80
    rate: float = 0.12
    depth: int = 3
    rows_per_leaf: int = 25
    rows_per_tree: int = 3000
    columns_per_split: int = 40
    largest_ratio: float = 8
    linear_up_to: float = 5


SETTINGS = SizeSettings()


def fit_sizes(rows: Table) -> Trees:
    """Fit boosted trees for the log of the expected absolute error. `x` begins with predictions."""
    are_known = np.isnan(rows.x).sum(axis=0) >= SETTINGS.rows_per_leaf
    fills = np.where(are_known, np.nan, np.nan_to_num(np.ma.masked_invalid(rows.x).mean(0).data))
    x = np.where(np.isnan(rows.x), fills, rows.x).astype(np.float32)
    shape = rows.y.width, SETTINGS.num_rounds, 2**SETTINGS.depth
    trees, generator = Trees.empty(shape, fills), np.random.RandomState(0)
    for target, sizes in enumerate(rows.y.values.T):
        logs = np.zeros(len(rows))
        for round_ in range(SETTINGS.num_rounds):
            # The predictions say most about the size, and would be lost among many columns.
            inputs = x if round_ % 4 else x[:, : rows.y.width]
            sample = generator.permutation(len(rows))[: SETTINGS.rows_per_tree]
            ratios = np.minimum(sizes / np.exp(logs), SETTINGS.largest_ratio)
            tree = ExtraTreeRegressor(
                max_depth=SETTINGS.depth,
                min_samples_leaf=SETTINGS.rows_per_leaf,
                max_features=min(inputs.shape[1], SETTINGS.columns_per_split),
                random_state=generator,
            ).fit(inputs[sample], ratios[sample], rows.weights[sample])
            steps = SETTINGS.rate * np.log(tree.tree_.value.ravel())
            trees.copy_in((target, round_), tree.tree_, steps)
            logs += steps[tree.apply(inputs, check_input=False)]
    return trees


def expected_sizes(trees: Trees, x: Tensor) -> Tensor:
    """Predict each row's absolute regression error with boosted `trees`, `(rows, targets)`."""
    return backend.ops_for(x).exp(map_rows(trees.flattened().predict, x, ROWS_PER_CHUNK))


class Unseen(NamedTuple):
    """The error variance added by new categories, new blanks and values out of the training range.

    A share is a part of the predictions' variance.
    """

    ends: Tensor  # (2, columns): the range of the training values
    slopes: Tensor  # (columns,): the root of the share that each unit beyond that adds
    if_missing: Tensor  # (columns,): the share that a missing value adds
    members: Tensor  # (columns, sources): the outputs that are all 0 for a source's new category
    if_new: Tensor  # (sources,): the share that such a category adds
    variances: Tensor  # (targets,): of the predictions, in the units of the squared sizes

    @classmethod
    def of(cls, rows: Table, effects: np.ndarray, variances: np.ndarray) -> "Unseen":
        """Estimate what unseen values add to the error, from dense rows and column `effects`."""
        moments, shares = rows.summary.columns, effects**2 / ((effects**2).sum() or 1.0)
        is_number = rows.are_of_kind(OutputKind.NUMBER) | (rows.encoded is None)
        is_number &= moments.deviation > 0
        low, high = (np.where(is_number, end, 0) for end in (moments.low, moments.high))
        slopes = is_number * np.sqrt(shares) / np.where(is_number, moments.deviation, 1)

        sources = np.array(rows.sources or range(len(shares)), object)
        names_one = rows.are_of_kind(OutputKind.CATEGORY, OutputKind.COUNT)
        of_source = sources[:, None] == np.array([*dict.fromkeys(sources[names_one]), None])
        members = of_source & (names_one | rows.are_of_kind(OutputKind.MISSING))[:, None]
        num_new = (np.nan_to_num(rows.x) @ members == 0).sum(axis=0)
        is_rare = np.isnan(rows.x).sum(axis=0) < SETTINGS.rows_per_leaf
        if_new = shares @ of_source * (num_new < SETTINGS.rows_per_leaf)
        bounds = rounded_outwards(low, high)
        return cls(bounds, slopes, shares * is_rare, members, if_new, variances)

    def added_variance(self, x: Tensor) -> Tensor:
        """Return the error variance that each row's unseen values add, `(rows, targets)`."""
        ops = backend.ops_for(x)
        is_missing = ops.isnan(x)
        known = ops.where(is_missing, self.ends[0], x)
        beyond = ops.maximum(ops.maximum(self.ends[0] - known, known - self.ends[1]), 0.0)
        effects = ops.minimum(beyond * self.slopes, FLOAT32_MAX**0.25)
        bend = SETTINGS.linear_up_to
        effects = ops.minimum(effects, bend) + bend * ops.log(ops.maximum(effects / bend, 1.0))
        by_column = ops.square(effects) + ops.cast(is_missing, "float32") * self.if_missing
        is_new = ops.cast(ops.equal(backend.matmul(ops, known, self.members), 0.0), "float32")
        shares = ops.sum(by_column, axis=1) + ops.sum(is_new * self.if_new, axis=1)
        return shares[:, None] * self.variances

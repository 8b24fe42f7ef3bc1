"""What a `tf.data.Dataset` says about itself, and its elements."""

import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

import keras

from keras_nntrf.backend import forks

_KEEPS_ENDLESS = (
    "(Parallel|Padded|Flat)?"
    "(Batch|Filter|Interleave|Map|Options|Prefetch|Repeat|Shuffle|Skip|Unbatch)Dataset"
)
_MAY_BE_ENDLESS = "(Generator|Repeat|ShuffleAndRepeat|Random|DataService)Dataset"


def is_dataset(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.data.Dataset | tf.distribute.DistributedDataset)


def is_distributed(dataset: Any) -> bool:
    return not isinstance(dataset, sys.modules["tensorflow"].data.Dataset)


def ends(dataset: Any) -> bool | None:
    """Whether the dataset has a last element. None if only reading it can tell."""
    import tensorflow as tf

    length = int((dataset.cardinality or -2) if is_distributed(dataset) else dataset.cardinality())
    if length != tf.data.UNKNOWN_CARDINALITY:
        return length != tf.data.INFINITE_CARDINALITY
    if is_distributed(dataset):
        return None
    # Files, and steps such as `filter`, have no length. No bounded count could tell large files
    # from an endless repeat, but the pipeline's graph shows which it is.
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
        )
    except tf.errors.OpError:  # not every source can be written as a graph
        return None
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    if not graph.node:  # its data is beyond the 2 GB that a graph can hold
        return None
    nodes = {node.name: node for node in graph.node}
    node = next(node for node in nodes.values() if node.op == "_Retval")
    while re.match(_KEEPS_ENDLESS, (node := nodes[node.input[0].split(":")[0]]).op):
        if (
            node.op == "RepeatDataset"
            and tf.make_ndarray(nodes[node.input[1]].attr["value"].tensor) < 0
        ):
            return False
    every = itertools.chain(graph.node, *(function.node_def for function in graph.library.function))
    return None if any(re.match(_MAY_BE_ENDLESS, node.op) for node in every) else True


def yields_single_rows(dataset: Any) -> bool:
    if is_distributed(dataset):
        return False
    spec = dataset.element_spec
    features = spec[0] if isinstance(spec, tuple) else spec
    if isinstance(features, dict | tuple):
        return any(column.shape.rank == 0 for column in keras.tree.flatten(features))
    return getattr(getattr(features, "shape", None), "rank", None) == 1


def elements(dataset: Any, steps: int | None, regroup: int | None) -> Iterator[Any]:
    """The first `steps` elements, `regroup` at a time if given. If distributed, this worker's."""
    import tensorflow as tf

    forks.refuse_if_forked("Reading a `tf.data.Dataset`")
    if is_distributed(dataset):
        if not tf.distribute.has_strategy():
            raise ValueError("A distributed dataset needs the scope of the strategy that made it.")
        local = tf.distribute.get_strategy().experimental_local_results
        return itertools.chain.from_iterable(map(local, itertools.islice(dataset, steps)))
    if steps is not None:
        dataset = dataset.take(steps)
    return iter(dataset.batch(regroup) if regroup else dataset)

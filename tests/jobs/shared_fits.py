"""One of two workers. Writes what its fits gave to FOLDER/STAGE-RANK.pickle."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()

from helpers import CLASS_NAMES, X, Y, deep_layer, shared_layer, training_record  # noqa: E402

import keras_nntrf as nntrf  # noqa: E402
from keras_nntrf.data import stream  # noqa: E402

folder, stage, rank = Path(sys.argv[1]), sys.argv[2], strategy.cluster_resolver.task_id
small = (np.arange(120) < 40) & (Y != 0)  # the first worker lacks a class
mine = ~small if rank else small
shard = tf.data.Dataset.from_tensor_slices((X[mine], Y[mine])).shuffle(120).batch(16)
whole = tf.data.Dataset.from_tensor_slices((X, Y))
found = {}


def fit(name, *data, settings={}, **keywords):  # noqa: B006
    with strategy.scope():
        made = shared_layer(**settings)
    try:
        made.adapt(*data, verbose=0, **keywords)
        found[name] = training_record(made)
    except Exception as error:
        found[name] = f"{type(error).__name__}: {error}"


def on_epoch(number, action):
    def check(epoch, logs):
        if epoch == number:
            action(callback)

    callback = keras.callbacks.LambdaCallback(on_epoch_end=check)
    return [callback]


if stage == "first":
    fit("uneven shards", X[mine], Y[mine])
    fit("streamed", shard, memory_budget=1000 if rank else None)
    fit("the same rows", whole.shuffle(120).batch(16))
    fit("an empty shard", X[: 120 * rank], Y[: 120 * rank])
    fit("distributed dataset", strategy.experimental_distribute_dataset(whole.batch(50)))
    wide = {"size": 1, "hidden_size": 5, "rescale_output": True}
    fit("wide", X[mine], CLASS_NAMES[Y[mine]], settings=wide, class_weight="balanced")
    fit("unseeded", shard, settings={"seed": None})
    stop = on_epoch(2, lambda callback: setattr(callback.model, "stop_training", True))
    fit("one worker stops", shard, callbacks=stop * rank)
    fit("bad shard", X + (np.inf if rank else 0), Y)
    fit("other columns", X[:, rank:], Y)
    fit("other settings", shard, settings={"seed": rank})
    fit("other class weights", shard, class_weight={0: 1 + rank})
    spoilt = np.where(np.arange(120)[:, None] == 1, np.inf, X)
    long = tf.data.Dataset.from_tensor_slices((spoilt, Y)).batch(4)
    stream.MAX_ROWS, max_rows = 2, stream.MAX_ROWS  # so that one worker fails in mid-pass
    fit("bad distributed dataset", strategy.experimental_distribute_dataset(long), memory_budget=1)
    stream.MAX_ROWS = max_rows
    noisy = shard.map(lambda x, y: (x + rank * tf.random.normal((), dtype="float64"), y))
    fit("changing shard", noisy, memory_budget=100)
    # Each worker has one class only, and more rows than they share at the start.
    rows, ring = nntrf.datasets.make_doughnut(6000, num_noise=2, seed=0)
    with strategy.scope():
        deep = deep_layer()
    deep.adapt(rows[ring == rank], ring[ring == rank], memory_budget=10_000, verbose=0)
    found["deep"] = np.asarray(deep(rows)), deep.held_out_score
    with strategy.scope():
        model, knn = nntrf.build_mlp(4, 3, size=2), nntrf.KNNLayer()
    nntrf.fit_with_restarts(model, shard, iterations=8, restarts=3, seed=0, verbose=0)
    found["model"] = np.asarray(model(X))
    try:
        knn.adapt(X[mine], Y[mine])
    except ValueError as error:
        found["holds rows"] = str(error)
    (folder / f"{stage}-{rank}.pickle").write_bytes(pickle.dumps(found))

    def die(callback):
        found["died at"] = time.monotonic()
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)

    fit("killed", X[mine], Y[mine], callbacks=on_epoch(4, die), backup_dir=folder / str(rank))
    found["noticed after"] = time.monotonic() - found["died at"]
else:
    history = keras.callbacks.History()
    fit("other data", X[mine] + rank, Y[mine], backup_dir=folder / str(rank))
    fit("resumed", X[mine], Y[mine], callbacks=[history], backup_dir=folder / str(rank))
    found["epochs"] = history.epoch
(folder / f"{stage}-{rank}.pickle").write_bytes(pickle.dumps(found))

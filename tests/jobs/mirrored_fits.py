"""Fits on two logical devices, which must be set up before TensorFlow starts."""

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

from helpers import X, Y, adapted, close, deep_layer, make_table, same_training, shared_layer  # noqa: E402  # noqa: E402

import keras_nntrf as nntrf  # noqa: E402
from keras_nntrf.backend import compiling  # noqa: E402
from keras_nntrf.methods.network import engines  # noqa: E402

used, padded = set(), engines._padded


def spy(values):
    used.add((padded(values).device[-5:], len(values)))
    return padded(values)


order = np.argsort(Y)[1:]  # an odd number of rows, and each half lacks a class
x, y = X[order], Y[order]
expected = adapted(shared_layer(), x, y)
data = tf.data.Dataset.from_tensor_slices((x, y)).batch(50)
with strategy.scope():
    mirrored = adapted(shared_layer(), x, y)
    with pytest.MonkeyPatch.context() as patch:  # as if the devices were GPUs
        patch.setattr(compiling, "accelerator_in_use", lambda device: device)
        patch.setattr(engines, "MIN_WORK_PER_CALL", 0)
        patch.setattr(engines, "MIN_WORK", 0)
        patch.setattr(engines, "_padded", spy)
        same_training(adapted(shared_layer(), x, y), expected, X)
    assert used == {("CPU:0", 60), ("CPU:1", 59)}, used
    same_training(mirrored, expected, X)
    same_training(adapted(shared_layer(), data, memory_budget=100), expected, X)
    same_training(
        adapted(shared_layer(), strategy.experimental_distribute_dataset(data)), expected, X
    )

    frame, labels = make_table()
    pipeline = nntrf.adapt_pipeline(
        [nntrf.TableEncoder(), shared_layer(), nntrf.KNNLayer(1)], frame, labels
    )
    assert (pipeline.layers[-1].decode(pipeline(frame)) == labels).all()

    rows, ring = nntrf.datasets.make_doughnut(2000, num_noise=2, seed=0)
    deep = adapted(deep_layer(), rows, ring)
    assert deep.held_out_score > 0.93, deep.held_out_score
    words = scipy.sparse.hstack([np.eye(3)[Y], scipy.sparse.eye(120, 300)], format="csr")
    assert adapted(deep_layer(iterations=40), words, Y).held_out_score > 0.9

    model = keras.Sequential([keras.Input((4,)), mirrored, keras.layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
model.fit(X, Y, verbose=0)
model.save("model.keras")
close(keras.saving.load_model("model.keras").layers[0](X), expected(X), 5e-3)
# Each replica takes whole blocks, so the steps are those of a single device.
close(
    deep.training_result.loss_curves[0][:3],
    adapted(deep_layer(), rows, ring).training_result.loss_curves[0][:3],
    1e-2,
)
print("done")

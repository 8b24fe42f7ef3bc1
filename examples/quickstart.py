"""Recover a doughnut hidden in ten rotated columns, then ship the layer."""

import tempfile

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf

x, y = nntrf.datasets.make_doughnut(10_000, num_noise=8, rotate=True, seed=0)
x_train, x_test, y_train, y_test = train_test_split(x, y, train_size=0.6, random_state=0)

layer = nntrf.NNTrfLayer(size=3, seed=0)
layer.adapt(x_train, y_train)

views = {"raw": np.asarray, "PCA": PCA(3).fit(x_train).transform, "NNTrfLayer": layer}
figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
for ax, (name, transform) in zip(axes, views.items(), strict=True):
    knn = KNeighborsClassifier(1).fit(np.asarray(transform(x_train)), y_train)
    accuracy = knn.score(np.asarray(transform(x_test)), y_test)
    print(f"1-NN accuracy, {name}: {accuracy:.3f}")
    nntrf.plots.embedding(transform(x_test), y_test, ax=ax)
    ax.set_title(f"{name}: 1-NN accuracy {accuracy:.2f}")
figure.savefig("doughnut.png", dpi=90)
print("Wrote doughnut.png.")

dataset = tf.data.Dataset.from_tensor_slices((x_test, y_test)).batch(256).map(layer)
batch, labels = next(iter(dataset))
print(f"A mapped batch has shape {batch.shape}, with {len(labels)} labels.")

model = keras.Sequential([keras.Input((10,), name="features"), layer])
rows = x_test.astype("float32")
with tempfile.TemporaryDirectory() as folder:
    model.export(folder, verbose=False)
    served = tf.saved_model.load(folder)
    np.testing.assert_allclose(served.serve(rows), layer(rows), atol=1e-5)
print("The reloaded SavedModel gives the same outputs.")

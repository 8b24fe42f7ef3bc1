"""Train a small convolutional network under `SoftNeighborLoss`, and draw its two outputs."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_nntrf as nntrf

digits = load_digits()  # by Alpaydin and Kaynak
images = digits.images[..., None] / 16
x_train, x_test, y_train, y_test = train_test_split(images, digits.target, random_state=0)

keras.utils.set_random_seed(0)
network = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(16, 3, activation="silu"),
        keras.layers.Conv2D(32, 3, strides=2, padding="same", activation="silu"),
        keras.layers.Flatten(),
        keras.layers.Dense(64, activation="silu"),
        keras.layers.Dense(2),
    ]
)
# Rows predict each other within a batch, so a batch should hold several of each class.
network.compile(
    keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 440)),
    nntrf.SoftNeighborLoss(),
)
network.fit(x_train, y_train, batch_size=128, epochs=40, verbose=0)

knn = nntrf.KNNLayer(5)
knn.adapt(network(x_train), y_train)
points = network(x_test)
print(f"Held-out accuracy: {(knn.decode(knn(points)) == y_test).mean():.3f}")
nntrf.plots.embedding(points, y_test).figure.savefig("convolutional.png")

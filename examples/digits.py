"""Use the frozen layer before a Keras network, and on top of a network's embeddings."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier

import keras_nntrf as nntrf

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)

# 64 raw pixels become 10 numbers, and `fit` trains only the layers after them.
reducer = nntrf.NNTrfLayer(size=10, seed=0)
reducer.adapt(x_train, y_train)
embedder = keras.Sequential([keras.Input((64,)), reducer, keras.layers.Dense(64, "relu")])
model = keras.Sequential([embedder, keras.layers.Dense(10, "softmax")])
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x_train, y_train, epochs=15, verbose=0)
print(f"Network accuracy: {model.evaluate(x_test, y_test, verbose=0)[1]:.3f}")

# The same layer shrinks that network's 64-wide embeddings to 4.
shrink = nntrf.NNTrfLayer(size=4, seed=0)
shrink.adapt(embedder.predict(x_train, verbose=0), y_train)
compact = keras.Sequential([embedder, shrink])
knn = KNeighborsClassifier().fit(compact.predict(x_train, verbose=0), y_train)
print(f"5-NN accuracy in 4 dimensions: {knn.score(compact.predict(x_test, verbose=0), y_test):.3f}")

"""Reduce handwritten digits from 64 pixels to two numbers, and draw them beside PCA's."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_nntrf as nntrf

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0)

figure, axes = plt.subplots(1, 2, figsize=(12, 5), layout="constrained")
for reducer, ax in zip([nntrf.PCALayer(2), nntrf.NonlinearLayer(2, seed=0)], axes, strict=True):
    name, knn = type(reducer).__name__, nntrf.KNNLayer("auto")
    model = nntrf.adapt_pipeline([reducer, knn], x_train, y_train)
    accuracy = (knn.decode(model(x_test)) == y_test).mean()
    print(f"{name}: held-out accuracy {accuracy:.3f}")
    nntrf.plots.embedding(reducer(x_train), y_train, held_out=(reducer(x_test), y_test), ax=ax)
    ax.set_title(f"{name}: {accuracy:.0%}")
figure.savefig("digits.png", dpi=90)
print("Wrote digits.png.")

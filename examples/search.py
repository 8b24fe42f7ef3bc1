"""Search the layer's settings on breast cancer data, and test the winner on held-out rows."""

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import keras_nntrf as nntrf

x, y = load_breast_cancer(return_X_y=True, as_frame=True)
x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)

space = nntrf.NNTrfHyperModel(size=[1, 2, 4, 8], iterations=[5, 10, 30, 100], hidden_size=None)
tuner = nntrf.NNTrfTuner(space)
tuner.search(x_train, y_train)
print(tuner.results().head().drop(columns=["status", "error"]).to_string(index=False))

model = tuner.get_best_models()[0]
labels = model.layers[-1].decode(model.predict(nntrf.to_inputs(x_test, model), verbose=0))
print(f"Held-out accuracy: {(labels == y_test).mean():.3f}")
nntrf.plots.search(tuner).figure.savefig("search.png")

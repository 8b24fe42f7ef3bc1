"""From a frame of numbers, text and missing values to a reloaded SavedModel."""

import tempfile

import numpy as np
import pandas as pd
import tensorflow as tf

import keras_nntrf as nntrf

# Made-up customers, who tend to leave if they are new, on a monthly plan or often need support.
rng = np.random.default_rng(0)
frame = pd.DataFrame(
    {
        "months as customer": rng.integers(1, 72, 3000),
        "plan": rng.choice(["monthly", "yearly", "two years"], 3000),
        "support calls/year": rng.poisson(2, 3000),
        "región": rng.choice(np.array(["north", "south", "coast", None]), 3000),
        "bill": np.where(rng.random(3000) < 0.1, np.nan, rng.normal(60, 15, 3000)),
        "paperless": rng.random(3000) < 0.5,
    }
)
risk = (
    2 * (frame["plan"] == "monthly")
    + frame["support calls/year"]
    - frame["months as customer"] / 18
)
y = np.where(risk + rng.normal(0, 0.5, 3000) > 1.5, "leaves", "stays")
train, test = frame[:2400], frame[2400:]

encoder, reducer, knn = nntrf.TableEncoder(), nntrf.NNTrfLayer(2, seed=0), nntrf.KNNLayer(15)
model = nntrf.adapt_pipeline([encoder, reducer, knn], train, y[:2400])
scores = model.predict(nntrf.to_inputs(test, model), verbose=0)
print(f"Held-out accuracy: {np.mean(knn.decode(scores) == y[2400:]):.3f}")
print("Signature names:", encoder.input_names)
nntrf.plots.importances(reducer).figure.savefig("importances.png")

with tempfile.TemporaryDirectory() as folder:
    model.export(folder, verbose=False)
    served = tf.saved_model.load(folder)

np.testing.assert_allclose(served.serve(nntrf.to_inputs(test, model)), scores, atol=1e-5)
answer = served.signatures["serving_default"](
    months_as_customer=[[3.0]],
    plan=[["monthly"]],
    support_calls_year=[[4.0]],
    region=[[""]],
    bill=[[np.nan]],
    paperless=[[1.0]],
)
print("A new customer:", knn.classes[np.argmax(answer["output_0"])])

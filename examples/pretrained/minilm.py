"""Shrink a pretrained encoder's 384 numbers per text to 16, and classify with them.

    pip install sentence-transformers
    python minilm.py messages.csv

The file needs the columns `text` and `category`. The first run downloads the encoder.
"""

import sys

import pandas as pd
from sentence_transformers import SentenceTransformer
from sklearn.model_selection import train_test_split

import keras_nntrf as nntrf

messages = pd.read_csv(sys.argv[1])
encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
x, y = encoder.encode(messages["text"].tolist()), messages["category"]
x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)

for name, reducers in {
    "All 384 columns": [],
    "PCALayer(16)": [nntrf.PCALayer(16)],
    "NNTrfLayer(16)": [nntrf.NNTrfLayer(16, seed=0)],
    "NonlinearLayer(16)": [nntrf.NonlinearLayer(16, seed=0)],
}.items():
    knn = nntrf.KNNLayer("auto")
    model = nntrf.adapt_pipeline([*reducers, knn], x_train, y_train, verbose=0)
    print(f"{name}: held-out accuracy {(knn.decode(model(x_test)) == y_test).mean():.3f}")

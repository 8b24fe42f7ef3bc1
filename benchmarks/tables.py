"""The default table pipeline on adult, against scikit-learn."""

import tempfile
import warnings

import numpy as np
import tensorflow as tf
from common import load, parser, show, timed
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import keras_nntrf as nntrf


def encoding():
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    text = make_column_selector(dtype_exclude="number")
    return make_pipeline(
        make_column_transformer((one_hot, text), remainder="passthrough"), StandardScaler()
    )


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    frame, y = load(parser(__doc__).parse_args().data, "adult")
    train, test, y_train, y_test = train_test_split(frame, y, stratify=y, random_state=0)
    models = []

    def ours() -> None:
        layers = [nntrf.TableEncoder(), nntrf.NNTrfLayer(seed=0), nntrf.KNNLayer()]
        models.append(nntrf.adapt_pipeline(layers, train, y_train, verbose=0))

    def peer() -> None:
        x = encoding().fit_transform(train)
        for seed in range(5):
            MLPClassifier(10, "logistic", solver="lbfgs", max_iter=100, random_state=seed).fit(
                x, y_train
            )

    show([{"ours_first_s": timed(ours), "ours_repeat_s": timed(ours), "sklearn_s": timed(peer)}])
    model = models[0]
    inputs = nntrf.to_inputs(test, model)
    scores = model.predict(inputs, batch_size=1024, verbose=0)
    pca = make_pipeline(encoding(), PCA(10), KNeighborsClassifier()).fit(train, y_train)
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        served = tf.saved_model.load(folder)
        difference = np.abs(served.serve(inputs) - scores).max()
    accuracy = np.mean(model.layers[-1].decode(scores) == y_test)
    show(
        [
            {
                "accuracy": accuracy,
                "pca_accuracy": pca.score(test, y_test),
                "served_difference": difference,
            }
        ]
    )


if __name__ == "__main__":
    main()

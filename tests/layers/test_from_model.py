import keras
import numpy as np
import pandas as pd
import pytest
from helpers import adapted, close, make_rows
from keras import layers

import keras_nntrf as nntrf

X, Y = make_rows()


def sequential(*steps):
    return keras.Sequential([keras.Input((4,)), *steps])


def functional(body):
    inputs = keras.Input((4,))
    return keras.Model(inputs, body(inputs))


def normalization(**kwargs):
    layer = layers.Normalization(**kwargs)
    layer.adapt(X)
    return layer


@pytest.mark.parametrize("sigmoid", [False, True])
def test_step_by_step_equals_adapt(sigmoid):
    frame = pd.DataFrame(X, columns=list("abcd")).mask(np.eye(120, 4, dtype=bool))
    mlp = nntrf.build_mlp(4, 3, size=2)
    nntrf.fit_with_restarts(mlp, frame, Y, seed=0, verbose=0)
    layer = nntrf.NNTrfLayer.from_model(mlp, sigmoid=sigmoid)
    expected = adapted(nntrf.NNTrfLayer(2, sigmoid=sigmoid, seed=0), frame, Y)(frame)
    close(layer(frame[list("dcba")]), expected)
    assert len(mlp.trainable_weights) == 4
    mlp.set_weights([0 * weight for weight in mlp.get_weights()])
    close(layer(frame), expected)
    with pytest.raises(ValueError, match="need training rows"):
        _ = layer.feature_importances


FRONTS = {
    "nothing": lambda: [],
    "normalization": lambda: [normalization()],
    "one mean for all": lambda: [normalization(axis=None)],
    "given statistics": lambda: [layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 9, 1, 2])],
    "dropout": lambda: [normalization(), layers.Dropout(0.5)],
    "nested": lambda: [sequential(normalization())],
}


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("is_functional", [False, True])
def test_copies_the_pre_activation_of_a_users_network(front, is_functional):
    steps, first = FRONTS[front](), layers.Dense(5, "relu", bias_initializer="random_normal")
    model = sequential(*steps, first, layers.Dense(3, "tanh"), layers.Dense(1))
    if is_functional:
        model = keras.Model(model.inputs, model.outputs)
    x = X
    for step in steps:
        x = step(x)
    expected = np.asarray(x) @ first.kernel.numpy() + first.bias.numpy()
    close(nntrf.NNTrfLayer.from_model(model)(X), expected, 1e-4)


def test_sigmoid_needs_a_sigmoid():
    model = sequential(layers.Dense(2, use_bias=False), layers.Activation("sigmoid"))
    close(nntrf.NNTrfLayer.from_model(model, sigmoid=True)(X), model(X))
    with pytest.raises(ValueError, match="sigmoid activation"):
        nntrf.NNTrfLayer.from_model(sequential(layers.Dense(2, "relu")), sigmoid=True)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2)
        self(X)

    def call(self, x):
        return self.dense(x * 2)


def test_a_side_branch_is_not_mistaken_for_the_front():
    dense = layers.Dense(2)
    model = functional(lambda x: layers.concatenate([normalization()(x), dense(x)]))
    close(nntrf.NNTrfLayer.from_model(model)(X), dense(X))


UNFAITHFUL = {
    "BatchNormalization": lambda: sequential(layers.BatchNormalization(), layers.Dense(2)),
    "Multiply": lambda: functional(lambda x: layers.Dense(2)(x * 2)),
    "no single first": lambda: functional(lambda x: layers.Dense(2)(x) + layers.Dense(2)(x)),
    "first Dense": lambda: sequential(layers.Dropout(0.1)),
    "inverted": lambda: sequential(normalization(invert=True), layers.Dense(2)),
    "subclassed": Subclassed,
    "not built": lambda: keras.Sequential([layers.Dense(2)]),
    "Keras model": lambda: "model.keras",
}


@pytest.mark.parametrize("message", UNFAITHFUL)
def test_refuses_what_it_cannot_copy(message):
    with pytest.raises(ValueError, match=message):
        nntrf.NNTrfLayer.from_model(UNFAITHFUL[message]())

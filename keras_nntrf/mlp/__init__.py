"""The network as an ordinary Keras model."""

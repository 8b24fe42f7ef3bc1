"""The method: a network, its loss, its training, and the transformation taken from it."""

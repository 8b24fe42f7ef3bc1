"""Adapted layers joined in one Keras model."""

"""Searching the layer's settings with KerasTuner."""

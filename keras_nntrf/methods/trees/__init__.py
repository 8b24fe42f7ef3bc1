"""Boosted trees: training them with LightGBM, and following them as plain arrays."""

"""Holds `TrainingResult`, at the path by which pickles know it."""

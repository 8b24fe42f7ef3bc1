"""Searching `NNTrfLayer`'s settings with KerasTuner."""

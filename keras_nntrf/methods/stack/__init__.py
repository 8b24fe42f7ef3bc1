"""The mathematics of a stack: its weights, its calibration and its trend."""

"""Kernel ridge regression, the method of `KernelRidgeLayer` and `NonlinearLayer`."""

"""Engines give the loss and its gradient at given points, and do nothing else."""
